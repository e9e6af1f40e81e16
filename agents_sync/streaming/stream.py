"""A mailbox as an iterator, sync or async."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from agents_sync._concurrency import forks
from agents_sync._concurrency.interrupts import FINALIZER_SECONDS, SHUTDOWN, without_deadlock
from agents_sync._concurrency.waits import Latch
from agents_sync.errors import DisconnectedError, UsageError
from agents_sync.events import Disconnected, DisconnectReason, Event, Failed, LiveGap
from agents_sync.events.outcomes import error_of
from agents_sync.streaming.mailbox import Mailbox

if TYPE_CHECKING:
    from agents_sync.streaming.async_bridge import AsyncBridge

T_co = TypeVar("T_co", covariant=True)

#: Turns an event into the items that a stream yields for it.
View = Callable[[Event], Iterable[Any]]

_CLOSE_SECONDS = 5.0


class Producer:
    """What fills a stream's mailbox. A subclass overrides what it needs."""

    def is_refusal(self, error: BaseException) -> bool:
        """Whether a `Failed` outcome stands for a refusal, which the stream raises instead."""
        return False

    def start(self, *, blocking: bool) -> None:
        """Called before the first read."""

    def before_blocking(self) -> None:
        """Called before each blocking read. It raises if that read could never end."""

    def reader_left(self, *, shutdown: bool) -> Latch | None:
        """Called when the stream ends. It may return a latch for the reader to wait on."""


class Stream(Generic[T_co]):
    """An iterator for `for` or `async for`. Use it from one thread or task at a time.

    It ends when it is exhausted, closed or dropped, or a wait on it is interrupted. If it is the
    session's own stream, that cancels an unfinished run.
    """

    _closed = True  # For `__del__`, if `__init__` raises.

    def __init__(self, producer: Producer, mailbox: Mailbox, view: View | None = None) -> None:
        # Nothing that outlives the stream may refer to it, or dropping it would go unnoticed.
        self._producer = producer
        self._mailbox = mailbox
        self._view = view
        self._origin = forks.Origin()
        self._items: Iterator[T_co] = iter(())
        self._bridge: AsyncBridge | None = None
        self._ending: Latch | None = None
        self._reader = threading.get_ident()
        self._begun = self._closed = False

    def _begin(self, *, blocking: bool = True) -> Self:
        """Start the producer. Unless this is called earlier, the first read does."""
        check_process(self._origin)
        self._reader = threading.get_ident()
        if not self._begun:
            self._begun = True
            self._producer.start(blocking=blocking)
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        try:
            while True:
                for item in self._items:
                    return item
                if self._mailbox.over:
                    raise StopIteration
                self._begin()
                self._producer.before_blocking()
                self._items = _viewed(
                    self._mailbox.take(), self._view, self._producer, self._mailbox
                )
        except SHUTDOWN:  # It may have come while this thread held the queue's lock.
            if without_deadlock(partial(self._shut, shutdown=True)):
                self._wait()
            raise
        except BaseException:
            self._shut()
            self._wait()
            raise

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        try:
            while True:
                for item in self._items:
                    return item
                if self._mailbox.over:
                    await self.aclose()
                    raise StopAsyncIteration
                bridge = self._bridge or self._open_bridge()
                self._items = _viewed(
                    await bridge.take(), self._view, self._producer, self._mailbox
                )
        except GeneratorExit:  # The garbage collector ends the tasks that a closed loop left.
            without_deadlock(self._shut, wait=False)
            raise
        except BaseException as error:
            self._shut(shutdown=isinstance(error, SHUTDOWN))
            raise

    def _open_bridge(self) -> "AsyncBridge":
        from agents_sync.streaming.async_bridge import AsyncBridge

        check_process(self._origin)
        self._bridge = AsyncBridge(self._mailbox, partial(_leave, self._producer, self._mailbox))
        self._begin(blocking=False)
        return self._bridge

    def close(self) -> None:
        """Unless it was read by `async for`, block briefly until a run that this cancels ends."""
        if not self._closed and without_deadlock(self._shut):
            self._wait()

    async def aclose(self) -> None:
        """Like `close`, but it waits without blocking the loop."""
        from agents_sync.streaming.async_bridge import until

        self._shut()
        if self._ending:
            await until(self._ending.is_set, _CLOSE_SECONDS)
        if self._bridge:
            await self._bridge.aclose()

    def __del__(self) -> None:
        if self._closed or sys.is_finalizing() or self._origin.inherited:
            return
        # After a `break`, the reader's next line may begin another turn, so the reader waits. Any
        # other thread is here only because the collector happened to run in it.
        if without_deadlock(self._shut, wait=self._reader == threading.get_ident()):
            self._wait(FINALIZER_SECONDS)

    def _shut(self, *, shutdown: bool = False) -> None:
        if not self._closed and not self._origin.inherited:
            self._closed = True
            self._ending = _leave(self._producer, self._mailbox, shutdown)
            if self._bridge:
                self._bridge.stop_watching()

    def _wait(self, seconds: float = _CLOSE_SECONDS) -> None:
        if self._ending and self._begun and not self._bridge:
            ending, self._ending = self._ending, None
            ending.wait(seconds)


def _leave(producer: Producer, mailbox: Mailbox, shutdown: bool = False) -> Latch | None:
    # The producer is told first, or a run could finish in the room that leaving makes.
    ending = producer.reader_left(shutdown=shutdown)
    mailbox.leave()
    return ending


def _viewed(
    events: Iterable[Event], view: View | None, producer: Producer, mailbox: Mailbox
) -> Iterator[Any]:
    """Yield the view's items for each event. Raise if the reader would not learn of a loss."""
    for event in events:
        refused = type(event) is Failed and producer.is_refusal(event.cause)
        if refused or type(event) is Disconnected:
            error = error_of(event)
            assert error is not None
            raise error
        if view is None:
            yield event
        elif type(event) is not LiveGap:
            yield from view(event)
        elif items := list(view(event)):
            yield from items
        else:
            raise DisconnectedError(
                "This observer fell behind, and lost live events. Pass a larger capacity=, or "
                "observe LiveGap too, to go on past a gap.",
                last_seq=mailbox.last_seq,
                reason=DisconnectReason.LAGGING,
            )


def check_process(origin: forks.Origin) -> None:
    if origin.inherited:
        raise UsageError(
            "This session belongs to the process that this one was forked from. Make a new one."
        )
