"""Users' callbacks, adapted so that the runtime can call them all in one way."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_origin

from agents_sync.codec import alternatives
from agents_sync.errors import ConfigurationError
from agents_sync.frozen import frozen
from agents_sync.kernel.context import RunContext

#: A user's callback, made to take the context first and then one value.
Hook = Callable[[RunContext, Any], Any]


def is_context(parameter: inspect.Parameter) -> bool:
    annotation = parameter.annotation
    if isinstance(annotation, str):
        names = re.sub(r"RunContext\[.*\]", "RunContext", annotation).split("|")
        return any(name.strip(" '\"").split(".")[-1] == "RunContext" for name in names)
    return any(RunContext in (form, get_origin(form)) for form in alternatives(annotation))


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


@frozen()
class Guardrail:
    name: str
    phase: Literal["input", "output"]
    check: Hook


def guardrails(
    phase: Literal["input", "output"], functions: Iterable[Callable[..., Any]]
) -> tuple[Guardrail, ...]:
    return tuple(Guardrail(name_of(f), phase, hook(f"An {phase} guardrail", f)) for f in functions)
