"""The things that an agent can be asked to do."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any

from agents_sync.agent.tools.toolset import ToolLike
from agents_sync.checks import check_name, check_prompt, check_text
from agents_sync.errors import ConfigurationError
from agents_sync.frozen import frozen
from agents_sync.kernel.context import RunContext

Prompt = str | Callable[[RunContext], str]


@frozen()
class Skill:
    """One kind of work for an agent. `implemented_by(input)` does it, or else the model does.

    Its `prompt` and `tools` replace the agent's. If one is left out, the agent's is used.
    `transform_output(text)` makes the output; if it raises `ValueError` or `AskAgain`, the model
    tries again. Both functions may take a `RunContext` too.
    """

    name: str
    description: str = ""
    _: KW_ONLY
    implemented_by: Callable[..., Any] | None = None
    prompt: Prompt | None = None
    tools: Sequence[ToolLike] | None = None
    transform_output: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        check_name("A Skill", self.name)
        check_text("A Skill's description", self.description)
        check_prompt("" if self.prompt is None else self.prompt)
        if self.implemented_by and (self.prompt or self.tools or self.transform_output):
            raise ConfigurationError(
                f"Skill {self.name!r} is code, so no model sees a prompt, tools or "
                "transform_output. Leave those out, or implemented_by."
            )
