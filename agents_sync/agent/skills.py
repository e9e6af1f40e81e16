"""The things that an agent can be asked to do."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from agents_sync.compose.checks import check_name
from agents_sync.errors import ConfigurationError
from agents_sync.runtime.context import RunContext

Prompt = str | Callable[[RunContext], str]


@dataclass(frozen=True)
class Skill:
    """Code, if `implemented_by(input)` is given. Otherwise the model drives it.

    It has its own `prompt` and `tools` alone, or the agent's where it has none.
    `transform_output(text)` makes the output; a `ValueError` from it has the model try again.
    Both functions may take a `RunContext` too.
    """

    name: str
    description: str = ""
    _: KW_ONLY
    implemented_by: Callable[..., Any] | None = None
    prompt: Prompt | None = None
    tools: Sequence[Callable[..., Any]] | None = None
    transform_output: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        check_name("A Skill", self.name)
        check_prompt(self.prompt or "")
        if self.implemented_by and (self.prompt or self.tools or self.transform_output):
            raise ConfigurationError(
                f"Skill {self.name!r} is code, so no model sees a prompt, tools or "
                "transform_output. Leave those out, or implemented_by."
            )


def check_prompt(prompt: object) -> None:
    if not isinstance(prompt, str) and not callable(prompt):
        raise ConfigurationError(
            f"A prompt is text, or a function of a RunContext, not a {type(prompt).__name__}."
        )
