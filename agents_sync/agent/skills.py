"""The things that an agent can be asked to do."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any

from agents_sync.agent.toolset import Toolset
from agents_sync.checks import check_name
from agents_sync.errors import ConfigurationError
from agents_sync.frozen import frozen
from agents_sync.runtime.context import RunContext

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
    tools: Sequence[Callable[..., Any] | Toolset] | None = None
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


def check_text(role: str, text: object) -> None:
    if not isinstance(text, str):
        raise ConfigurationError(f"{role} must be text, not a {type(text).__name__}.")


def check_prompt(prompt: object) -> None:
    if not isinstance(prompt, str):
        check_function("A prompt that is not text", prompt, "ctx")


def check_function(role: str, function: object, *parameters: str) -> None:
    """Refuse a callback that cannot be called with just these arguments."""
    wanted = f"{role} must be a plain function of ({', '.join(parameters)})"
    if not callable(function):
        raise ConfigurationError(f"{wanted}, not a {type(function).__name__}.")
    if inspect.iscoroutinefunction(function):
        raise ConfigurationError(f"{wanted}. Only tools can be `async def`.")
    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"{wanted}, and this one is not: {error}.") from error
