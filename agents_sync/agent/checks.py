"""Checks of the texts and functions that agents, skills and tools are given."""

import inspect

from agents_sync.errors import ConfigurationError


def check_text(role: str, text: object) -> None:
    if not isinstance(text, str):
        raise ConfigurationError(f"{role} must be text, not a {type(text).__name__}.")


def check_prompt(prompt: object) -> None:
    if not isinstance(prompt, str):
        check_function("A prompt that is not text", prompt, "ctx")


def check_handler(on_error: object) -> None:
    if on_error is not None:
        check_function("on_error", on_error, "exception", "call")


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
