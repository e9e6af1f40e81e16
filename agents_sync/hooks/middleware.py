"""Code around an agent's turn, model calls and tool calls."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from agents_sync.errors import ConfigurationError
from agents_sync.frozen import frozen
from agents_sync.kernel.context import RunContext
from agents_sync.model import LlmRequest, LlmResponse, ModelClient

A = TypeVar("A")
R = TypeVar("R")

_wrapping: ContextVar[tuple["Middleware", ...]] = ContextVar("wrapping", default=())


@frozen()
class ModelCall:
    """A request and its client. Use `dataclasses.replace` to send a different one of either."""

    client: ModelClient
    request: LlmRequest


@frozen()
class ToolInvocation:
    """A call whose `arguments` have been validated, and converted to the tool's own types."""

    call_id: str
    name: str
    arguments: dict[str, Any]


class Middleware:
    """Code around an agent's turn, model calls or tool calls. Override the methods that you need.

    The first one in a list is outermost. One object serves all runs, on any thread.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in ("wrap_turn", "wrap_model", "wrap_tool"):
            if inspect.iscoroutinefunction(getattr(cls, name)):
                raise ConfigurationError(
                    f"{cls.__name__}.{name} cannot be `async def`: call_next blocks, even in an "
                    "async caller's run. Use a plain `def`."
                )

    def wrap_turn(self, ctx: RunContext, input: Any, call_next: Callable[[Any], Any]) -> Any:
        """Wrap the agent's part of a run. It is called again on resuming and recovering."""
        return call_next(input)

    def wrap_model(
        self, ctx: RunContext, call: ModelCall, call_next: Callable[[ModelCall], LlmResponse]
    ) -> LlmResponse:
        """Wrap a model call, inside its task. Each `call_next` is an attempt."""
        return call_next(call)

    def wrap_tool(
        self, ctx: RunContext, call: ToolInvocation, call_next: Callable[[ToolInvocation], Any]
    ) -> Any:
        """Wrap a tool call, inside its task and before any approval. Raise `Deny` to refuse it."""
        return call_next(call)


def chain(
    layers: Iterable[Callable[[RunContext, A, Callable[[A], R]], R]],
    ctx: RunContext,
    innermost: Callable[[A], R],
) -> Callable[[A], R]:
    def through(layer: Callable[..., R], call_next: Callable[[A], R], value: A) -> R:
        return layer(ctx, value, call_next)

    for layer in reversed(list(layers)):
        innermost = partial(through, layer, innermost)
    return innermost


def around_model(
    middleware: Sequence[Middleware],
    ctx: RunContext,
    attempt: Callable[[ModelCall], LlmResponse],
    call: ModelCall,
    on_enter: Callable[[ModelCall], object] = lambda call: None,
) -> LlmResponse:
    """Take a model call through `middleware`. `on_enter` sees the call that each one gets."""
    if not middleware:
        return attempt(call)
    on_enter(call)
    first, *others = middleware
    reset = _wrapping.set((*_wrapping.get(), first))
    try:
        call_next = partial(around_model, others, ctx, attempt, on_enter=on_enter)
        return first.wrap_model(ctx, call, call_next)
    finally:
        _wrapping.reset(reset)


def outside_own_call(middleware: Sequence[Middleware]) -> list[Middleware]:
    """Leave out middleware whose `wrap_model` is making this call, or it would recurse."""
    return [each for each in middleware if not any(each is other for other in _wrapping.get())]
