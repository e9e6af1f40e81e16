"""Counting a run's model calls, and `ctx.accounted`, a client whose calls are part of a run.

Every call to a model is made inside a `CountedCall`, whoever makes it. That is where budgets and
limits are checked, and where the call is paid for, however it ends.
"""

import threading
import time
import weakref
from collections.abc import Generator, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter
from typing import Any, Self

from agents_sync._concurrency.interrupts import without_deadlock
from agents_sync._log import logger
from agents_sync.errors import ConfigurationError, ProviderError
from agents_sync.events import ModelCallCompleted, Usage
from agents_sync.hooks.middleware import Middleware, ModelCall, around_model, outside_own_call
from agents_sync.kernel.run import callers
from agents_sync.kernel.scope import Scope
from agents_sync.limits.meter import Meter, meter_of
from agents_sync.model import LlmChunk, LlmRequest, LlmResponse, ModelClient, Price, sizes
from agents_sync.model.cancel import Interrupted
from agents_sync.model.chunks import EndChunk, from_chunks, to_chunks
from agents_sync.store.ledger import Reservation

#: What is reserved for the reply of a client that has no `max_tokens`.
_REPLY_TOKENS = 32_000
#: What is reserved for a request is this many times its likely size.
_MARGIN = 2
#: No real call has more tokens of any kind. The stores' sums could not hold many that had.
_MOST_TOKENS = 10**9

_counts = attrgetter(*[each.name for each in fields(Usage)])

# Its `open` has the `id` of each of this thread's calls that holds a reservation. The call itself
# would keep alive its run, the run's error, and a stream that this error has left unread.
_this_thread = threading.local()


class CountedCall:
    """A block around one call to a model, in which the caller ends with `finish`.

    Entering it waits until the call may go out, or raises. The caller appends what arrives to
    `texts` or `chunks`. If the block is left early, the call is paid for by an estimate from them.
    `attempt` is 0 for a call that is not an agent's own.
    """

    def __init__(
        self,
        scope: Scope,
        client: ModelClient,
        request: LlmRequest,
        attempt: int = 0,
        *,
        streamed: bool = False,
    ) -> None:
        self.texts: list[str] = []
        self.chunks: list[LlmChunk] = []
        self._scope, self._client, self._request, self._attempt = scope, client, request, attempt
        self._model = client.model or type(client).__name__
        #: The fields in which an event says where the call went.
        self.destination: dict[str, Any] = {
            "provider": client.provider,
            "model": self._model,
            "server": client.server,
            "port": client.port,
            "streamed": streamed,
        }
        self._price = client.price
        self._meter = meter_of(scope)
        #: The runs that count this call already, because the client is from `ctx.accounted`.
        self._counted_in: Sequence[object] = ()
        if isinstance(client, AccountedClient):
            self._counted_in = [each._run for each in callers(client._scope)]
            payer = meter_of(client._scope)
            if payer and self._meter and payer.ledger is self._meter.ledger:
                self._meter = None
        self._reservation: Reservation | None = None
        self._size: tuple[int, int] | None = None  # Its input and output, as estimated.
        self._is_paid = False
        self._began = time.monotonic()

    def __enter__(self) -> Self:
        meter, checks = self._meter, [c for each in callers(self._scope) for c in each.cost_checks]
        if checks or (meter and meter.allowance.caps.has_cost):
            self._price = self._price or _list_price(self._client)
        for check in checks:
            check()
        if meter and meter.allowance.caps.spending:
            self._reserve(meter)
        self._began = time.monotonic()
        return self

    def _reserve(self, meter: Meter) -> None:
        reply = min(self._client._max_tokens or _REPLY_TOKENS, _MOST_TOKENS)
        request = _request_tokens(self._request)
        self._size = _MARGIN * request, reply
        self._open: set[int] = vars(_this_thread).setdefault("open", set())
        self._reservation = meter.reserve(
            self._model,
            self._price,
            request,
            meter.ledger.most(self._model, *self._size),
            self._scope.token,
            may_wait=not self._open,  # It would be waiting for a call that it is inside.
        )
        self._open.add(id(self))

    def finish(self, response: LlmResponse) -> None:
        """Pay for the reply, and count it in this run and in those whose code started it."""
        scope, usage = self._scope, response.usage
        if usage and not _is_possible(usage):
            logger.warning("%s reported %r, so the call is estimated instead.", self._model, usage)
            usage = None
        is_budgeted = any(each.budgeted for each in callers(scope))
        estimate = None
        if not (usage or self._is_paid) and (self._meter or is_budgeted):
            estimate = self._estimate(sizes.tokens([response.message]))
        self._pay(usage or estimate, not usage)
        counted = usage or (estimate if is_budgeted else None)
        event = partial(
            ModelCallCompleted,
            **self.destination,
            attempts=self._attempt,
            tool_calls=len(response.message.tool_calls),
            duration=time.monotonic() - self._began,
            usage=usage,
            estimated_cost=self._price.of(counted) if self._price and counted else None,
            estimated_usage=None if usage else counted,
            finish_reason=response.finish_reason,
            response_id=response.id,
            response_model=response.model,
        )
        if scope._run not in self._counted_in:
            scope.record(event, task_id=_task_id(scope))
        for outer in callers(scope._run.caller):
            if not (outer._run.inherited or outer._run in self._counted_in):
                inner = outer.durable(event, task_id=_task_id(outer), inner_run_id=scope.run_id)
                outer._run.journal.defer([inner])

    def finish_unsent(self, response: LlmResponse) -> None:
        """Count a reply that middleware gave by itself. It costs only the usage that it states.

        If the middleware had it from `ctx.accounted`, the task has counted that usage already.
        """
        recorded = self._scope.in_task().events
        if response.usage in [each.usage for each in recorded if type(each) is ModelCallCompleted]:
            response = replace(response, usage=None)
        self._is_paid = response.usage is None
        self.finish(response)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_paid or not self._meter:
            return
        timed_out = isinstance(error, ProviderError) and error.kind == "timeout"
        if (
            self.texts
            or self.chunks
            or timed_out
            or isinstance(error, Interrupted | KeyboardInterrupt)
        ):
            written = [
                getattr(c, "text", None) or getattr(c, "delta_json", "") for c in self.chunks
            ]
            usage = self._estimate(sizes.text_tokens("".join([*self.texts, *written])))
            pay = partial(self._pay, usage, True, failed=True)
            if isinstance(error, GeneratorExit):  # The collector may have interrupted the store.
                without_deadlock(pay)
            else:
                pay()
        else:  # The provider refused the request, or never got it.
            self._pay(None, False, failed=True)

    def _estimate(self, reply_tokens: int) -> Usage:
        return Usage(_request_tokens(self._request), reply_tokens)

    def _pay(self, usage: Usage | None, is_estimate: bool, *, failed: bool = False) -> None:
        meter, size = self._meter, self._size
        if self._is_paid or not meter:
            return
        self._is_paid = True
        if size:
            self._open.discard(id(self))
        if usage is None:
            return meter.charge(self._reservation, can_wait=False)
        if size:
            meter.ledger.note_surplus(self._model, *size, usage)
        is_stored = self._scope.thread_id is not None  # A stored run always has its own meter.
        meter.charge(
            self._reservation,
            can_wait=is_stored and self._attempt > 0 and not failed,
            model=self._model,
            usage=usage,
            cost=self._price.of(usage) if self._price else None,
            estimated_calls=int(is_estimate),
        )


def _is_possible(usage: Usage) -> bool:
    for count in _counts(usage):
        if not (isinstance(count, int | float) and 0 <= count <= _MOST_TOKENS):
            return False
    return True


def _task_id(scope: Scope) -> str:
    return scope.current.id if scope.current else ""


def _list_price(client: ModelClient) -> Price:
    if client._auto_price is None:
        raise ConfigurationError(
            f"Cost is limited here, but {client.model or type(client).__name__!r} has no known "
            "price. Give its client price=Price(input=..., output=...), which may be 0."
        )
    return client._auto_price


def _request_tokens(request: LlmRequest) -> int:
    schema = repr(request.output_schema) if request.output_schema else ""
    tools = sum([each._tokens for each in request.tools])
    return sizes.tokens(request.messages) + tools + sizes.text_tokens(request.system + schema)


class AccountedClient(ModelClient):
    """Its calls go through the runtime's middleware, count in the run's usage and stop with it."""

    def __init__(self, client: ModelClient, scope: Scope, middleware: Sequence[Middleware]) -> None:
        self._client = client
        self._scope = scope
        self._middleware = middleware
        self.model = client.model
        self.provider = client.provider
        self.price = client.price

    def _list_price(self) -> Price | None:
        return self._client._auto_price

    def chat(self, request: LlmRequest) -> LlmResponse:
        middleware = outside_own_call(self._middleware)
        return around_model(middleware, self._scope, self._call, ModelCall(self._client, request))

    def _call(self, call: ModelCall) -> LlmResponse:
        self._scope.token.check()
        with CountedCall(self._scope, call.client, call.request) as counted:
            response = call.client.chat(replace(call.request, cancel=self._scope.token))
            counted.finish(response)
        return response

    def chat_stream(self, request: LlmRequest) -> Iterator[LlmChunk]:
        """Middleware may change the whole reply, so with any the chunks come only at its end."""
        stream = self._stream(request)
        if task := self._scope.current:
            task.streams.append(weakref.ref(stream))
        return stream

    def _stream(self, request: LlmRequest) -> Generator[LlmChunk, None, None]:
        if outside_own_call(self._middleware):
            yield from to_chunks(self.chat(request))
            return
        self._scope.token.check()
        with CountedCall(self._scope, self._client, request, streamed=True) as counted:
            for chunk in self._client.chat_stream(replace(request, cancel=self._scope.token)):
                counted.chunks.append(chunk)
                if isinstance(chunk, EndChunk):
                    counted.finish(from_chunks(counted.chunks))
                yield chunk
