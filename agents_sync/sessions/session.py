"""The views of one run: iterators, listeners, a result, and their async forms."""

import sys
from collections.abc import Generator
from typing import Any, Generic, Literal, Self, TypeVar, overload

from agents_sync import conversations
from agents_sync._concurrency.interrupts import FINALIZER_SECONDS, SHUTDOWN, without_deadlock
from agents_sync._concurrency.waits import Latch
from agents_sync.checks import check_seq
from agents_sync.conversations import releasing
from agents_sync.conversations.steering import Steering
from agents_sync.errors import ConfigurationError, UsageError
from agents_sync.events import (
    Cancelled,
    Completed,
    Event,
    EventHandlers,
    EventType,
    Failed,
    StreamEvent,
    Suspended,
    Usage,
)
from agents_sync.events.outcomes import CancelReason
from agents_sync.kernel import turn
from agents_sync.kernel.run import Run
from agents_sync.model import Message, Source
from agents_sync.streaming.listeners import (
    CAPACITY,
    LISTENER_SECONDS,
    AnyListener,
    Consumers,
    Subscription,
    awaiting_result,
    listener_policy,
    wanted,
)
from agents_sync.streaming.mailbox import MailboxPolicy, Overflow
from agents_sync.streaming.stream import Producer, Stream, View, check_process
from agents_sync.streaming.views import partial_view, text_view

OUT_co = TypeVar("OUT_co", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
E = TypeVar("E", bound=Event)

Kind = type[A] | EventType[A]
Status = Literal["new", "running", "completed", "failed", "suspended", "cancelled"]

_STATUS: dict[type, Status] = {
    Completed: "completed",
    Failed: "failed",
    Suspended: "suspended",
    Cancelled: "cancelled",
}
_BUFFER_SIZE = {"block": 64, "drop": 256}


class _RunProducer(Producer):
    def __init__(self, run: Run, *, owned: bool) -> None:
        self._run = run
        self._owned = owned

    def is_refusal(self, error: BaseException) -> bool:
        return error is self._run.refusal

    def start(self, *, blocking: bool) -> None:
        turn.start(self._run, blocking=blocking)

    def before_blocking(self) -> None:
        self._run.callers_loop.check_may_block()

    def reader_left(self, *, shutdown: bool) -> Latch | None:
        if self._owned:
            self._run.cancel("shutdown" if shutdown else "abandoned")
        return self._run.broadcaster.ended if self._owned and not self._run.is_caller else None


class Session(Generic[OUT_co]):
    """One run, on a worker. Any thread may call any method, in any order.

    It starts when it is first iterated, started, awaited or asked for its result. A refusal is
    raised there, before any event.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        if run.request.thread_id is None:
            run.extensions[Steering] = Steering(listening=run.request.member._reads_steers)

    @property
    def _consumers(self) -> Consumers:
        check_process(self._run.origin)
        return self._run.consumers

    def __repr__(self) -> str:
        return f"<Session {self.run_id} of {self._run.request.member.name!r}: {self.status}>"

    @property
    def run_id(self) -> str:
        """The id that this run's events carry."""
        return self._run.id

    @property
    def thread_id(self) -> str | None:
        """The stored conversation's id, or `None` if this run is not stored."""
        return self._run.request.thread_id

    @property
    def status(self) -> Status:
        """`"new"` before the run starts, then `"running"`, and then how it ended."""
        unfinished: Status = "new" if self._run.lifecycle.state == "new" else "running"
        return _STATUS.get(type(self._run.broadcaster.outcome), unfinished)

    @property
    def usage(self) -> Usage | None:
        """What the turn has used so far, if the provider says."""
        outcome = self._run.broadcaster.outcome
        return outcome.usage if isinstance(outcome, Completed) else self._run.journal.spent.usage()

    @property
    def cost(self) -> float | None:
        """What the calls in `usage` have cost, or `None` if none of them had a price."""
        return self._run.journal.spent.cost()

    @property
    def messages(self) -> list[Message]:
        """The turn's messages so far, fit to add to a `history=` however the run ended."""
        return list(self._run.journal.kept_messages())

    @property
    def sources(self) -> tuple[Source, ...]:
        """What the answer cites. It is empty until the run has completed."""
        outcome = self._run.broadcaster.outcome
        return outcome.sources if isinstance(outcome, Completed) else ()

    # Listeners

    def start(
        self,
        *listeners: AnyListener,
        capacity: int = CAPACITY,
        overflow: Overflow = "drop",
        nested: bool = False,
    ) -> Self:
        """Subscribe the listeners, then begin, so that they miss nothing."""
        policies = [listener_policy(each, capacity, overflow, nested) for each in listeners]
        turn.start(self._run, joining=list(map(self._consumers.subscribe, listeners, policies)))
        return self

    def subscribe(
        self,
        listener: AnyListener,
        *,
        after_seq: int = 0,
        capacity: int = CAPACITY,
        overflow: Overflow = "drop",
        nested: bool = False,
    ) -> Subscription:
        """Give a listener this run's durable events so far, then all that follow.

        It is called on a thread of its own. This does not start the run.
        """
        check_seq(after_seq)
        policy = listener_policy(listener, capacity, overflow, nested)
        return self._consumers.subscribe(listener, policy, after_seq)

    @overload
    def observe(
        self, handlers: EventHandlers[A], /, *, capacity: int = ..., nested: bool = ...
    ) -> Stream[A]: ...

    @overload
    def observe(self, a: type[E], /, *, capacity: int = ...) -> Stream[E]: ...

    @overload
    def observe(self, a: EventType[A], /, *, capacity: int = ...) -> Stream[A]: ...

    @overload
    def observe(self, a: Kind[A], b: Kind[B], /, *, capacity: int = ...) -> Stream[A | B]: ...

    @overload
    def observe(
        self, a: Kind[A], b: Kind[B], c: Kind[C], /, *, capacity: int = ...
    ) -> Stream[A | B | C]: ...

    @overload
    def observe(self, *kinds: type[Event] | EventType[Any], capacity: int = ...) -> Stream[Any]: ...

    def observe(self, *kinds: Any, capacity: int = CAPACITY, nested: bool = False) -> Stream[Any]:
        """A subscription as an iterator, sync or async, of chosen events, payloads or results.

        Reading it starts the run if nothing else has. Leaving it never cancels the run, and it
        never raises the run's error. If it falls `capacity` live events behind, it raises
        `DisconnectedError`, unless it observes `LiveGap` too.
        """
        handlers: EventHandlers[Any] = EventHandlers()
        if len(kinds) == 1 and isinstance(kinds[0], EventHandlers):
            handlers = kinds[0]
        elif not kinds:
            raise ConfigurationError("Say what to observe, as in observe(Token).")
        else:
            for kind in kinds:
                handlers = handlers.on(kind, lambda value: value)
        policy = MailboxPolicy(capacity, capacity, "drop", wanted(nested, handlers))
        mailbox = self._consumers.mailbox(policy)
        return Stream(_RunProducer(self._run, owned=False), mailbox, handlers._results)

    # The owner's stream

    def _own(
        self, size: int | None, overflow: Overflow, nested: bool, view: View | None = None
    ) -> Stream[Any]:
        size = _BUFFER_SIZE.get(overflow, 1) if size is None else size
        policy = MailboxPolicy(
            size, CAPACITY if overflow == "drop" else None, overflow, wanted(nested)
        )
        mailbox = self._consumers.owners_mailbox(policy)
        return Stream(_RunProducer(self._run, owned=True), mailbox, view)

    def iter_events(
        self, *, buffer_size: int | None = None, overflow: Overflow = "block", nested: bool = False
    ) -> Stream[StreamEvent[OUT_co]]:
        """Start, and iterate over every event, the outcome last. Leaving early cancels the run.

        With `buffer_size` (64) live events waiting, the provider is not read. With
        `overflow="drop"` the run goes on, and those past `buffer_size` (256) become a `LiveGap`.
        """
        return self._own(buffer_size, overflow, nested)._begin()

    def aiter_events(
        self, *, buffer_size: int | None = None, overflow: Overflow = "block", nested: bool = False
    ) -> Stream[StreamEvent[OUT_co]]:
        """The same for `async for`. It starts at the first read, and never blocks the loop."""
        return self._own(buffer_size, overflow, nested)

    def __aiter__(self) -> Stream[StreamEvent[OUT_co]]:
        return self.aiter_events()

    def iter_text(self, *, buffer_size: int | None = None, separator: str = "\n\n") -> Stream[str]:
        """Start, and iterate over the answer's text. At the end, raise what `result` would.

        Only the answering member's text is given. `separator` goes between the texts of two
        model calls or attempts. A text answer that was not streamed comes as one piece.
        """
        return self.aiter_text(buffer_size=buffer_size, separator=separator)._begin()

    def aiter_text(self, *, buffer_size: int | None = None, separator: str = "\n\n") -> Stream[str]:
        """The same for `async for`. It starts at the first read, and never blocks the loop."""
        return self._own(buffer_size, "block", False, text_view(self._run.result, separator))

    def iter_partial(self) -> Stream[Any]:
        """Start, and iterate over drafts of the answer, as plain data that is not yet validated.

        A new attempt starts afresh. The last item is the whole answer, or else this raises what
        `result` would.
        """
        return self.aiter_partial()._begin()

    def aiter_partial(self) -> Stream[Any]:
        """The same for `async for`. It starts at the first read, and never blocks the loop."""
        is_text = self._run.request.member._output.form is str
        return self._own(None, "block", False, partial_view(self._run.result, is_text=is_text))

    # The result

    def result(self, timeout: float | None = None) -> OUT_co:
        """Start, block until the end, and return the output or raise what stands for the outcome.

        If the run has not ended within `timeout`, this raises `TimeoutError` and leaves it going.
        Once it has, listeners get 5 s to finish. Ctrl-C cancels the run.
        """
        self._want_result()
        if timeout != 0 and not self._run.broadcaster.outcome:
            self._run.callers_loop.check_may_block()
        try:
            turn.start(self._run)
            with awaiting_result():
                if not self._run.broadcaster.ended.wait(timeout):
                    raise TimeoutError(
                        f"The run has no result after {timeout:g} s. It is still going."
                    )
                self._consumers.wait_for_listeners()
        except KeyboardInterrupt:
            self._run.cancel("shutdown")
            raise
        output: OUT_co = self._run.result()
        return output

    def __await__(self) -> Generator[Any, None, OUT_co]:
        return self._aresult().__await__()

    async def _aresult(self) -> OUT_co:
        from agents_sync.streaming.async_bridge import until

        self._want_result()
        policy = MailboxPolicy(1, 1, "drop", lambda event: False)
        only_outcome = self._consumers.mailbox(policy, sys.maxsize)
        with awaiting_result():
            producer = _RunProducer(self._run, owned=True)
            await anext(Stream(producer, only_outcome, lambda event: ()), None)
            await until(lambda: self._consumers.listeners_done(0), LISTENER_SECONDS)
            self._consumers.wait_for_listeners(0)
        output: OUT_co = self._run.result()
        return output

    def _want_result(self) -> None:
        if self._run.is_caller and not (self._run.broadcaster.outcome or self._run.inherited):
            raise UsageError("A run's own tool or hook cannot wait for that run's result.")
        self._consumers.want_result()

    # Steering and stopping

    def steer(self, text: str) -> bool:
        """Have the running agent read `text` before its next model call. Return whether it will.

        `False` means that the run has not started, has its answer, or has no agent that can read
        it. Nothing is then kept. This blocks while the input guardrails check the text.
        """
        return conversations.steer(self._run, text)

    def cancel(self, *, wait: bool = True) -> None:
        """Close the provider's socket and end the run, unless it has ended.

        With `wait`, block until the thread's claim is free; after 5 s, warn and return.
        """
        run = self._run
        if run.inherited or run.finished.is_set():
            return
        if without_deadlock(lambda: run.cancel("requested")) and wait:
            releasing.wait_until_free(run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        run = self._run
        if run.inherited or run.finished.is_set():
            return
        if not without_deadlock(lambda: run.cancel(_reason(kind))) or kind is KeyboardInterrupt:
            return
        if kind is GeneratorExit:  # The collector may be closing a generator, under any lock.
            if not run.is_caller and run.callers_loop.may_block():
                run.finished.wait(FINALIZER_SECONDS)
        else:
            releasing.wait_until_free(run)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        from agents_sync.streaming.async_bridge import until

        run = self._run
        if kind is GeneratorExit:  # The collector may be closing a coroutine, which cannot await.
            without_deadlock(lambda: run.cancel("abandoned"), wait=False)
            return
        run.cancel(_reason(kind))
        if kind is KeyboardInterrupt or run.is_caller or run.inherited:
            return
        if not await until(run.finished.is_set, releasing.RELEASE_SECONDS):
            releasing.warn_still_held(self.thread_id)


def _reason(leaving_with: type[BaseException] | None) -> CancelReason:
    return "shutdown" if leaving_with and issubclass(leaving_with, SHUTDOWN) else "abandoned"
