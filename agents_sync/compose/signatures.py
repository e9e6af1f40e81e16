"""What the user's types and callbacks take."""

import inspect
from collections.abc import Callable
from enum import Enum, Flag
from typing import Annotated, Any, Literal, get_args, get_origin

from typing_extensions import is_typeddict

from agents_sync.codec import alternatives
from agents_sync.errors import ConfigurationError
from agents_sync.runtime.context import RunContext

#: A user's callback, made to take the context first and then one value.
Hook = Callable[[RunContext, Any], Any]


def is_context(parameter: inspect.Parameter) -> bool:
    annotation = parameter.annotation
    if isinstance(annotation, str):
        return any(
            part.strip(" '\"").split(".")[-1] == "RunContext" for part in annotation.split("|")
        )
    return any(form is RunContext for form in alternatives(annotation))


def name_of(function: object) -> str:
    function = getattr(function, "func", function)  # a functools.partial
    return getattr(function, "__name__", type(function).__name__)


def hook(role: str, function: Callable[..., Any]) -> Hook:
    """Adapt a function of a value. It may take a `RunContext` too: annotated, or else second."""
    if not callable(function):
        raise ConfigurationError(f"{role} must be a function, not a {type(function).__name__}.")
    if inspect.iscoroutinefunction(function):
        raise ConfigurationError(f"{role} cannot be `async def`: only tools can.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in such as int
        return lambda ctx, value: function(value)
    parameters = list(signature.parameters.values())
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    context = next((p for p in parameters if is_context(p)), None)
    if context is None and len(positional) > 1 and positional[1].default is positional[1].empty:
        context = positional[1]

    def arguments(ctx: object, value: object) -> tuple[tuple[object, ...], dict[str, object]]:
        if context is None:
            return (value,), {}
        if context in positional[:2]:
            return ((ctx, value) if context is positional[0] else (value, ctx)), {}
        return (value,), {context.name: ctx}

    def call(ctx: RunContext, value: Any) -> Any:
        args, keywords = arguments(ctx, value)
        return function(*args, **keywords)

    args, keywords = arguments(None, None)
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        raise ConfigurationError(
            f"{role} must take one value, and may take a RunContext; "
            f"{name_of(function)}{signature} does not."
        ) from error
    return call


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
