"""What is refused at construction."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agents_sync.codec import type_name
from agents_sync.compose.signatures import fits
from agents_sync.errors import ConfigurationError

if TYPE_CHECKING:
    from agents_sync.compose.runnable import Runnable

MAX_NAME_LENGTH = 200


def check_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise ConfigurationError(f"{what} needs a name, on one line; {name!r} is not one.")
    if len(name) > MAX_NAME_LENGTH:
        raise ConfigurationError(f"{what}'s name may have {MAX_NAME_LENGTH} characters at most.")
    return name


def common_input(members: Sequence["Runnable[Any, Any]"]) -> Any:
    """The input type of the member that is hardest to please, which all the others must take."""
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


def check_container(keyword: str, value: object, kind: type[list[Any] | dict[Any, Any]]) -> None:
    if not isinstance(value, Mapping if kind is dict else Sequence):
        raise ConfigurationError(
            f"{keyword} must be a {kind.__name__}, not a {type(value).__name__}."
        )


def check_limit(name: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise ConfigurationError(f"{name} must be a whole number from 1, not {value!r}.")
    return value


def check_flow(source: str, given: Any, target: "Runnable[Any, Any]") -> None:
    """Refuse to connect two runnables whose types do not fit."""
    if not fits(given, target.input_type):
        raise ConfigurationError(
            f"{source!r} gives {type_name(given)}, but {target.name!r} takes "
            f"{target._input.name}. Change one's output_type or the other's input_type."
        )
