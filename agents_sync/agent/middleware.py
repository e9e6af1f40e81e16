"""Code around an agent's turn, model calls and tool calls."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from agents_sync.checks import check_limit
from agents_sync.compose.runnable import Runnable
from agents_sync.errors import ConfigurationError, ProviderError
from agents_sync.model import LlmRequest, LlmResponse, ModelClient
from agents_sync.runtime.concurrency.workers import logger
from agents_sync.runtime.context import RunContext
from agents_sync.runtime.execution.scope import Scope

A = TypeVar("A")
R = TypeVar("R")

_LONGEST_WAIT = 120.0


@dataclass(frozen=True)
class ModelCall:
    """Use `dataclasses.replace` to send another request, or to another client."""

    client: ModelClient
    request: LlmRequest


@dataclass(frozen=True)
class ToolInvocation:
    """A call whose `arguments` have been validated, and converted to the tool's own types."""

    call_id: str
    name: str
    arguments: dict[str, Any]


class Middleware:
    """Override what you need. The first registered is outermost. One object serves all runs."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in ("wrap_turn", "wrap_model", "wrap_tool"):
            if inspect.iscoroutinefunction(getattr(cls, name)):
                raise ConfigurationError(
                    f"{cls.__name__}.{name} cannot be `async def`: call_next blocks, even in an "
                    "async caller's run. Use a plain `def`."
                )

    def wrap_turn(self, ctx: RunContext, input: Any, call_next: Callable[[Any], Any]) -> Any:
        """Around the agent's part of a run, so again on resuming and recovering."""
        return call_next(input)

    def wrap_model(
        self, ctx: RunContext, call: ModelCall, call_next: Callable[[ModelCall], LlmResponse]
    ) -> LlmResponse:
        """Inside the model call's task. Each `call_next` is an attempt."""
        return call_next(call)

    def wrap_tool(
        self, ctx: RunContext, call: ToolInvocation, call_next: Callable[[ToolInvocation], Any]
    ) -> Any:
        """Inside the tool call's task, before any approval. Raise `Deny` to refuse the call."""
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


def around_turn(
    middleware: Sequence[Middleware],
    agent: Runnable[Any, Any],
    scope: Scope,
    attempt: Callable[[Any], Any],
    input: Any,
) -> Any:
    """Take an agent's turn through its middleware, and check an output of the middleware's own.

    A failure is not stored, so a replay could get past it and give another output than the one
    that later members have acted on. Hence an output that followed a failure is stored itself.
    """
    if not middleware:
        return attempt(input)
    if found := scope.recall("turn!", agent._output):
        return found[0]

    outputs, failed = [], False

    def watched(input: Any) -> Any:
        nonlocal failed
        try:
            outputs.append(attempt(input))
        except Exception:
            failed = True
            raise
        return outputs[-1]

    output = chain([each.wrap_turn for each in middleware], scope, watched)(input)
    if not any(output is each for each in outputs):
        output = Runnable._deliver(agent, output)
    if failed:
        scope.remember("turn!", output, agent._output)
    return output


def client_of(model: ModelClient | str) -> ModelClient:
    if isinstance(model, str):
        from agents_sync.providers import client_for

        return client_for(model)
    if not isinstance(model, ModelClient):
        raise ConfigurationError(
            "A model is a name such as 'ollama:llama3.2', or an instance of a ModelClient "
            f"subclass, not a {type(model).__name__}."
        )
    return model


class Retry(Middleware):
    """Calls the model again after a `ProviderError`, even one in the middle of a reply.

    `attempts` includes the first. The wait doubles from `delay` seconds, unless the provider
    names one. An HTTP status that cannot get better, such as 401, is not retried, and nor is
    an error that asks for a wait of over two minutes.
    """

    def __init__(self, attempts: int = 3, *, delay: float = 0.5) -> None:
        if not isinstance(delay, int | float) or not 0 <= delay <= _LONGEST_WAIT:
            raise ConfigurationError(f"delay is 0 to {_LONGEST_WAIT:g} seconds, not {delay!r}.")
        self._attempts = check_limit("attempts", attempts)
        self._delay = delay

    def wrap_model(
        self, ctx: RunContext, call: ModelCall, call_next: Callable[[ModelCall], LlmResponse]
    ) -> LlmResponse:
        delay = self._delay
        for _ in range(self._attempts - 1):
            try:
                return call_next(call)
            except ProviderError as error:
                wait = delay if error.retry_after is None else error.retry_after
                if wait > _LONGEST_WAIT or not (error.retryable or error.status is None):
                    raise
            ctx.sleep(wait)
            delay = min(delay * 2, _LONGEST_WAIT)
        return call_next(call)


class Fallback(Middleware):
    """After a `ProviderError`, tries each of these models in turn. The last error is raised."""

    def __init__(self, *models: ModelClient | str) -> None:
        if not models:
            raise ConfigurationError("Fallback needs at least one model to fall back on.")
        self._clients = [client_of(model) for model in models]

    def wrap_model(
        self, ctx: RunContext, call: ModelCall, call_next: Callable[[ModelCall], LlmResponse]
    ) -> LlmResponse:
        for client in self._clients:
            try:
                return call_next(call)
            except ProviderError as error:
                logger.info("Falling back to %r: %s", client.model, error)
                call = replace(call, client=client)
        return call_next(call)
