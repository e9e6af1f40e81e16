"""Whether the output of one runnable fits the input of another."""

from collections.abc import Sequence
from enum import Enum, Flag
from typing import Annotated, Any, Literal, get_args, get_origin

from typing_extensions import is_typeddict

from agents_sync.codec import alternatives, type_name
from agents_sync.compose.runnable import Runnable
from agents_sync.errors import ConfigurationError


def _plain(form: Any) -> Any:
    """A type without its aliases and annotations."""
    while True:
        if get_origin(form) is Annotated:
            form = get_args(form)[0]
        elif type(form).__name__ == "TypeAliasType":
            form = form.__value__
        else:
            return type(None) if form is None else form


def cases(form: Any) -> list[Any]:
    """A type split as far as it goes: a union's members, and each value as a `Literal`."""
    form = _plain(form)
    if len(members := alternatives(form)) > 1:
        return [case for member in members for case in cases(member)]
    if get_origin(form) is Literal:
        return [Literal[value] for value in get_args(form)]
    is_enum = isinstance(form, type) and issubclass(form, Enum) and not issubclass(form, Flag)
    if form is bool or (is_enum and len(form)):
        return [Literal[value] for value in ((True, False) if form is bool else form)]
    return [form]


def fits(given: Any, wanted: Any) -> bool:
    """Whether every value of type `given` is also of type `wanted`."""
    given, wanted = _plain(given), _plain(wanted)
    if given == wanted or given is Any or wanted in (Any, object):
        return True
    return all(any(_case_fits(one, other) for other in cases(wanted)) for one in cases(given))


def _case_fits(given: Any, wanted: Any) -> bool:
    if given == wanted or given is Any or wanted in (Any, object):
        return True
    if get_origin(given) is Literal:
        return _class_fits(type(get_args(given)[0]), get_origin(wanted) or wanted)
    if hasattr(given, "__supertype__"):  # a NewType
        return fits(given.__supertype__, wanted)
    origin = get_origin(wanted) or wanted
    if not _class_fits(get_origin(given) or given, origin):
        return False
    have, need = get_args(given), get_args(wanted)
    if not have or not need:
        return True
    if get_origin(given) is tuple and (origin is not tuple or need[-1] is ...):
        return all(fits(item, need[0]) for item in have if item is not ...)
    same_length = origin is not tuple or (len(have) == len(need) and have[-1] is not ...)
    return same_length and all(map(fits, have, need))


def _class_fits(given: Any, wanted: Any) -> bool:
    if (given, wanted) == (int, float):
        return True
    if is_typeddict(wanted):  # issubclass refuses these: they match by their keys
        if not is_typeddict(given) or not wanted.__required_keys__ <= given.__required_keys__:
            return False
        have, need = given.__annotations__, wanted.__annotations__
        pairs = [(have[key], need[key]) for key in have.keys() & need.keys()]
        # Only plain classes are compared: other annotations may be text, or refer back to these.
        return all(fits(*pair) for pair in pairs if all(type(each) is type for each in pair))
    try:
        return issubclass(given, wanted)
    except TypeError:  # not two classes
        return False


def common_input(members: Sequence[Runnable[Any, Any]]) -> Any:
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


def check_flow(source: str, given: Any, target: Runnable[Any, Any]) -> None:
    """Refuse to connect two runnables whose types do not fit."""
    if not fits(given, target.input_type):
        raise ConfigurationError(
            f"{source!r} gives {type_name(given)}, but {target.name!r} takes "
            f"{target._input.name}. Change one's output_type or the other's input_type."
        )
