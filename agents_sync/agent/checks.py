"""Checks of the texts and functions that agents, skills and tools are given."""

from agents_sync.checks import check_function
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
