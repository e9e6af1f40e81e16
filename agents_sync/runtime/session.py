"""The views of one run: iterators, listeners, a result, and their async forms."""

import sys
import warnings
from collections.abc import Generator
from typing import Any, Generic, Literal, Self, TypeVar, overload

from agents_sync.errors import ConfigurationError, InputError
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
from agents_sync.model import Message
from agents_sync.model.messages import well_formed
from agents_sync.runtime.audience import Audience
from agents_sync.runtime.collector import put_off
from agents_sync.runtime.mailbox import Overflow, Policy
from agents_sync.runtime.run import PATIENCE_SECONDS, Run, warn_still_held
from agents_sync.runtime.stream import Stream, View, text_view
from agents_sync.runtime.subscription import (
    CAPACITY,
    AnyListener,
    Subscription,
    awaiting_result,
    listener_policy,
    wanted,
)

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


class Session(Generic[OUT_co]):
    """One run, on a worker. Any thread may call any method, in any order.

    It starts when it is first iterated, started, awaited or asked for its result. A refusal is
    raised there, before any event.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._audience = Audience(run)

    def __repr__(self) -> str:
        return f"<Session {self.run_id} of {self._run.job.member.name!r}: {self.status}>"

    @property
    def run_id(self) -> str:
        return self._run.id

    @property
    def thread_id(self) -> str | None:
        return self._run.job.thread_id

    @property
    def status(self) -> Status:
        unfinished: Status = "running" if self._audience.started else "new"
        return _STATUS.get(type(self._run.feed.outcome), unfinished)

    @property
    def usage(self) -> Usage | None:
        """What the turn has used so far, if the provider says."""
        outcome = self._run.feed.outcome
        return outcome.usage if isinstance(outcome, Completed) else self._run.journal.usage()

    @property
    def messages(self) -> list[Message]:
        """The turn's messages so far, fit to add to a `history=` however the run ended."""
        return list(well_formed(self._run.journal.said))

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
        self._audience.start(joining=list(map(self._audience.subscribe, listeners, policies)))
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
        if type(after_seq) is not int or after_seq < 0:
            raise InputError(f"after_seq is an event's seq, or 0 for all; not {after_seq!r}.")
        policy = listener_policy(listener, capacity, overflow, nested)
        return self._audience.subscribe(listener, policy, after_seq)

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
        never raises the run's error.
        """
        handlers: EventHandlers[Any] = EventHandlers()
        if len(kinds) == 1 and isinstance(kinds[0], EventHandlers):
            handlers = kinds[0]
        elif not kinds:
            raise ConfigurationError("Say what to observe, as in observe(Token).")
        else:
            for kind in kinds:
                handlers = handlers.on(kind, lambda value: value)
        policy = Policy(capacity, capacity, "drop", wanted(nested, handlers))
        mailbox = self._audience.mailbox(policy)
        return Stream(self._audience, mailbox, handlers._results, owns_run=False)

    # The owner's stream

    def _own(
        self, size: int | None, overflow: Overflow, nested: bool, view: View | None = None
    ) -> Stream[Any]:
        size = _BUFFER_SIZE.get(overflow, 1) if size is None else size
        policy = Policy(size, CAPACITY if overflow == "drop" else None, overflow, wanted(nested))
        return Stream(self._audience, self._audience.owners_mailbox(policy), view, owns_run=True)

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

    def iter_text(self, *, buffer_size: int | None = None) -> Stream[str]:
        """Start, and iterate over the tokens' text. At the end, raise what `result` would.

        A text answer that was not streamed comes as one piece.
        """
        return self._own(buffer_size, "block", False, text_view(self._run.result))._begin()

    def aiter_text(self, *, buffer_size: int | None = None) -> Stream[str]:
        """The same for `async for`. It starts at the first read, and never blocks the loop."""
        return self._own(buffer_size, "block", False, text_view(self._run.result))

    # The result

    def result(self, timeout: float | None = None) -> OUT_co:
        """Start, block until the end, and return the output or raise what stands for the outcome.

        If the run has not ended within `timeout`, this raises `TimeoutError` and leaves it going.
        Once it has, listeners get 5 s to finish. Ctrl-C cancels the run.
        """
        self._audience.want_result()
        try:
            self._audience.start()
            with awaiting_result():
                if not self._run.feed.ended.wait(timeout):
                    raise TimeoutError(
                        f"The run has no result after {timeout:g} s. It is still going."
                    )
                if not self._audience.listeners_done(PATIENCE_SECONDS):
                    _warn_of_listeners()
        except KeyboardInterrupt:
            self._run.cancel()
            raise
        output: OUT_co = self._run.result()
        return output

    def __await__(self) -> Generator[Any, None, OUT_co]:
        return self._aresult().__await__()

    async def _aresult(self) -> OUT_co:
        from agents_sync.runtime.bridge import until

        audience = self._audience
        audience.want_result()
        only_outcome = audience.mailbox(Policy(1, 1, "drop", lambda event: False), sys.maxsize)
        with awaiting_result():
            await anext(Stream(audience, only_outcome, lambda event: (), owns_run=True), None)
            if not await until(lambda: audience.listeners_done(0), PATIENCE_SECONDS):
                _warn_of_listeners()
        output: OUT_co = self._run.result()
        return output

    # Stopping

    def cancel(self, *, wait: bool = True) -> None:
        """Close the provider's socket and end the run, unless it has ended.

        With `wait`, block until the thread's claim is free; after 5 s, warn and return.
        """
        if not self._run.inherited and not put_off(self._audience.cancel):
            self._audience.cancel()
            if wait:
                self._run.wait_until_free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        self.cancel(wait=kind is not KeyboardInterrupt)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        from agents_sync.runtime.bridge import until

        self.cancel(wait=False)
        if kind in (GeneratorExit, KeyboardInterrupt) or self._run.is_caller:
            return  # a coroutine that is being closed may not wait, and the others should not
        if not await until(self._run.finished.is_set, PATIENCE_SECONDS):
            warn_still_held(self.thread_id)


def _warn_of_listeners() -> None:
    warnings.warn(
        f"A listener is still busy {PATIENCE_SECONDS:g} s after its run ended. "
        "The result does not wait any longer.",
        RuntimeWarning,
        stacklevel=3,
    )
