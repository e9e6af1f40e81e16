"""The views of one run: iterators, listeners, a result, and their async forms."""

import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Generic, Literal, Self, TypeVar, overload

from agents_sync.errors import ConfigurationError, UsageError
from agents_sync.events import (
    Cancelled,
    Completed,
    Event,
    EventHandlers,
    EventType,
    Failed,
    Outcome,
    StreamEvent,
    Suspended,
    Token,
    Usage,
)
from agents_sync.model import Message
from agents_sync.model.messages import well_formed
from agents_sync.runtime.mailbox import Mailbox, Overflow, Policy
from agents_sync.runtime.run import PATIENCE_SECONDS, Run, warn_still_held
from agents_sync.runtime.stream import Stream, View
from agents_sync.runtime.subscription import (
    CAPACITY,
    AnyListener,
    Subscription,
    current_subscription,
    listener_policy,
    wanted,
)

OUT_co = TypeVar("OUT_co", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")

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
        # Guards all below. A listener that comes before the start gets its dispatcher from
        # whoever starts the run, so a session that never starts leaves no thread.
        self._lock = threading.Lock()
        self._started = False
        self._subscriptions: list[Subscription] = []
        self._owner: Mailbox | None = None
        self._result_wanted = False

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
        return _STATUS.get(type(self._run.feed.outcome), "running" if self._started else "new")

    @property
    def usage(self) -> Usage | None:
        """What the turn has used so far, if the provider says."""
        outcome = self._run.feed.outcome
        return outcome.usage if isinstance(outcome, Completed) else self._run.journal.usage()

    @property
    def messages(self) -> list[Message]:
        """The turn's messages so far, fit to add to a `history=` however the run ended."""
        return list(well_formed(self._run.journal.said))

    # Starting

    def _take_start(self) -> list[Subscription] | None:
        """For the one caller that is to start the run: the listeners that wait for it."""
        if self._run.inherited:
            raise UsageError("This session belongs to the process that this one was forked from.")
        with self._lock:
            first, self._started = not self._started, True
            return list(self._subscriptions) if first else None

    def _start(self, blocking: bool = True, joining: Sequence[Subscription] = ()) -> None:
        """If not `blocking`, admission is left to the worker."""
        run = self._run
        waiting = self._take_start()
        if waiting is None:
            if run.refusal:
                raise run.refusal
            return
        try:
            if blocking:
                run.admit()
        except BaseException:
            for subscription in joining:
                subscription.cancel()
            raise
        finally:
            try:
                for subscription in waiting:
                    subscription._start()
            finally:
                run.start(admitted=blocking)

    def start(
        self,
        *listeners: AnyListener,
        capacity: int = CAPACITY,
        overflow: Overflow = "drop",
        nested: bool = False,
    ) -> Self:
        """Subscribe the listeners, then begin, so that they miss nothing."""
        policies = [listener_policy(each, capacity, overflow, nested) for each in listeners]
        self._start(joining=list(map(self._subscribe, listeners, policies)))
        return self

    # Listeners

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
        policy = listener_policy(listener, capacity, overflow, nested)
        return self._subscribe(listener, policy, after_seq)

    def _subscribe(self, listener: AnyListener, policy: Policy, after_seq: int = 0) -> Subscription:
        subscription = Subscription(self._mailbox(policy, after_seq), listener)
        with self._lock:
            self._subscriptions.append(subscription)
            started = self._started
        if started:
            subscription._start()
        return subscription

    def _mailbox(self, policy: Policy, after_seq: int = 0) -> Mailbox:
        mailbox = Mailbox(policy, self._run.feed.fetch, after_seq)
        self._run.feed.subscribe(mailbox)
        return mailbox

    @overload
    def observe(self, handlers: EventHandlers[A], /, *, nested: bool = ...) -> Stream[A]: ...

    @overload
    def observe(self, a: type[A] | EventType[A], /) -> Stream[A]: ...

    @overload
    def observe(self, a: type[A] | EventType[A], b: type[B] | EventType[B], /) -> Stream[A | B]: ...

    @overload
    def observe(
        self, a: type[A] | EventType[A], b: type[B] | EventType[B], c: type[C] | EventType[C], /
    ) -> Stream[A | B | C]: ...

    @overload
    def observe(self, *kinds: type[Event] | EventType[Any]) -> Stream[Any]: ...

    def observe(self, *kinds: Any, nested: bool = False) -> Stream[Any]:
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
        mailbox = self._mailbox(Policy(CAPACITY, CAPACITY, "drop", wanted(nested, handlers)))
        return Stream(self._run, mailbox, self._start, handlers._results, owns_run=False)

    # The owner's stream

    def _own(
        self, size: int | None, overflow: Overflow, nested: bool, view: View | None = None
    ) -> Stream[Any]:
        size = _BUFFER_SIZE.get(overflow, 1) if size is None else size
        policy = Policy(size, CAPACITY if overflow == "drop" else None, overflow, wanted(nested))
        with self._lock:
            if self._owner:
                raise UsageError(
                    "A session's events can be iterated only once. "
                    "For another consumer, use observe() or subscribe()."
                )
            self._owner = self._mailbox(policy)
            if self._result_wanted:
                self._owner.lift()
        return Stream(self._run, self._owner, self._start, view, owns_run=True)

    def iter_events(
        self, *, buffer_size: int | None = None, overflow: Overflow = "block", nested: bool = False
    ) -> Stream[StreamEvent[OUT_co]]:
        """Start, and iterate over every event, the outcome last. Leaving early cancels the run.

        With `buffer_size` (64) live events waiting, the provider is not read. With
        `overflow="drop"` the run goes on, and those past `buffer_size` (256) become a `LiveGap`.
        """
        return self._own(buffer_size, overflow, nested)._started()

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
        return self._own(buffer_size, "block", False, _text_view(self._run.result))._started()

    # The result

    def _want_result(self) -> None:
        if self._run.is_caller and not self._run.feed.outcome:
            raise UsageError("A run's own tool or hook cannot wait for that run's result.")
        with self._lock:
            self._result_wanted = True
            if self._owner:
                self._owner.lift()

    def result(self, timeout: float | None = None) -> OUT_co:
        """Start, block until the end, and return the output or raise what stands for the outcome.

        Listeners get 5 s to finish. `timeout` raises `TimeoutError` and leaves the run going.
        """
        self._start()
        self._want_result()
        listener = current_subscription()
        try:
            if listener:
                listener._note(awaits_result=True)
            ended = self._run.feed.ended.wait(timeout)
            if ended and not self._listeners_done(PATIENCE_SECONDS):
                _warn_of_listeners()
        except KeyboardInterrupt:
            self._run.cancel()
            raise
        finally:
            if listener:
                listener._note(awaits_result=False)
        if not ended:
            raise TimeoutError(f"The run has no result after {timeout:g} s. It is still going.")
        output: OUT_co = self._run.result()
        return output

    def _listeners_done(self, seconds: float) -> bool:
        limit = time.monotonic() + seconds
        return all(each.wait(limit - time.monotonic()) for each in list(self._subscriptions))

    def __await__(self) -> Generator[Any, None, OUT_co]:
        return self._aresult().__await__()

    async def _aresult(self) -> OUT_co:
        from agents_sync.runtime.bridge import until

        self._want_result()
        mailbox = self._mailbox(Policy(1, None, "block", lambda event: False))
        await anext(Stream(self._run, mailbox, self._start, lambda event: (), owns_run=True), None)
        if not await until(lambda: self._listeners_done(0), PATIENCE_SECONDS):
            _warn_of_listeners()
        output: OUT_co = self._run.result()
        return output

    # Stopping

    def cancel(self, *, wait: bool = True) -> None:
        """Close the provider's socket and end the run, unless it has ended.

        With `wait`, block until the thread's claim is free; after 5 s, warn and return.
        """
        if self._run.inherited:
            return
        waiting = self._take_start()
        if waiting is not None:
            self._run.skip(Cancelled())
            for subscription in waiting:
                subscription._start()
        self._run.cancel()
        if wait:
            self._run.wait_until_free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        self.cancel(wait=kind is not KeyboardInterrupt)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        from agents_sync.runtime.bridge import until

        self.cancel(wait=False)
        if not await until(self._run.finished.is_set, PATIENCE_SECONDS):
            warn_still_held(self.thread_id)


def _text_view(result: Callable[[], object]) -> View:
    streamed = False

    def view(event: Event) -> Iterable[str]:
        nonlocal streamed
        if type(event) is Token:
            streamed = True
            return (event.text,)
        if isinstance(event, Outcome) and isinstance(output := result(), str) and not streamed:
            return (output,)
        return ()

    return view


def _warn_of_listeners() -> None:
    warnings.warn(
        f"A listener is still busy {PATIENCE_SECONDS:g} s after its run ended. "
        "The result does not wait any longer.",
        RuntimeWarning,
        stacklevel=3,
    )
