"""Users' callbacks, adapted so that the runtime can call them all in one way."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_origin

from agents_sync.checks import check_function
from agents_sync.codec import alternatives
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


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # A built-in such as `int`, or no function at all.
        return []


def hook(role: str, function: Callable[..., Any]) -> Hook:
    """Adapt a function of a value. It may take a `RunContext` too: annotated, or else second."""
    parameters = _parameters(function)
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    context = next((p for p in parameters if is_context(p)), None)
    if context is None and len(positional) > 1 and positional[1].default is positional[1].empty:
        context = positional[1]

    def arguments(ctx: Any, value: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if context is None:
            return (value,), {}
        if context in positional[:2]:
            return ((ctx, value) if context is positional[0] else (value, ctx)), {}
        return (value,), {context.name: ctx}

    def call(ctx: RunContext, value: Any) -> Any:
        args, keywords = arguments(ctx, value)
        return function(*args, **keywords)

    args, keywords = arguments("ctx", "value")
    check_function(role, function, *args, **keywords)
    return call


@frozen()
class Guardrail:
    name: str
    phase: Literal["input", "output"]
    check: Hook
    #: Whether its annotation admits text. If so it reads text files, even beside a typed input.
    takes_text: bool


def guardrails(
    phase: Literal["input", "output"], functions: Iterable[Callable[..., Any]]
) -> tuple[Guardrail, ...]:
    return tuple(
        Guardrail(name_of(each), phase, hook(f"An {phase} guardrail", each), _takes_text(each))
        for each in functions
    )


def _takes_text(function: Callable[..., Any]) -> bool:
    values = [each.annotation for each in _parameters(function) if not is_context(each)]
    if values and isinstance(values[0], str):
        return any(name.strip() in ("str", "object", "Any") for name in values[0].split("|"))
    return bool(values) and any(form in (str, object, Any) for form in alternatives(values[0]))
