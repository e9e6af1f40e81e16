"""Whether the output of one runnable fits the input of another."""

from collections.abc import Sequence
from typing import Any

from agents_sync.codec import type_name
from agents_sync.compose.base import BaseRunnable
from agents_sync.compose.subtypes import fits
from agents_sync.errors import ConfigurationError


def common_input(members: Sequence[BaseRunnable[Any, Any]]) -> Any:
    """The narrowest of the members' input types. All the other members must take it too."""
    narrowest = members[0]
    for member in members:
        if narrowest.input_type is Any or not fits(narrowest.input_type, member.input_type):
            narrowest = member
    for member in members:
        if not fits(narrowest.input_type, member.input_type):
            raise ConfigurationError(
                f"{member.name!r} takes {member._input.name} and {narrowest.name!r} takes "
                f"{narrowest._input.name}, but both get the same input. Give them one input_type."
            )
    return narrowest.input_type


def check_flow(source: str, given: Any, target: BaseRunnable[Any, Any]) -> None:
    """Refuse to connect two runnables whose types do not fit."""
    if not fits(given, target.input_type):
        raise ConfigurationError(
            f"{source!r} gives {type_name(given)}, but {target.name!r} takes "
            f"{target._input.name}. Change one's output_type or the other's input_type."
        )
