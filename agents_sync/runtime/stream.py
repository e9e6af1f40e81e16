"""A mailbox as an iterator, sync or async."""

import _thread
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from agents_sync.events import Disconnected, Event, Failed
from agents_sync.events.outcomes import error_of
from agents_sync.runtime.mailbox import Mailbox
from agents_sync.runtime.run import PATIENCE_SECONDS, Run

if TYPE_CHECKING:
    from agents_sync.runtime.bridge import Bridge

T_co = TypeVar("T_co", covariant=True)

#: Turns an event into the items that a stream yields for it.
View = Callable[[Event], Iterable[Any]]

_collector: list[int] = []  # the thread in which the cycle collector is running, if any


def _note_collection(phase: str, _: object) -> None:
    _collector[:] = [threading.get_ident()] if phase == "start" else []


gc.callbacks.append(_note_collection)


def _viewed(events: Iterable[Event], view: View | None, run: Run) -> Iterator[Any]:
    for event in events:
        if type(event) is Disconnected or (type(event) is Failed and event.cause is run.refusal):
            error = error_of(event)
            assert error is not None
            raise error
        if view:
            yield from view(event)
        else:
            yield event


def _leave(mailbox: Mailbox, owned: Run | None) -> None:
    if owned:
        owned.cancel()
    mailbox.leave()


class Stream(Generic[T_co]):
    """Use it with `for` or with `async for`, from one thread or task at a time.

    It ends when it is exhausted, closed or dropped, or a wait on it is interrupted. If it is the
    session's own stream, that cancels an unfinished run.
    """

    def __init__(
        self,
        run: Run,
        mailbox: Mailbox,
        start: Callable[[bool], None],
        view: View | None,
        *,
        owns_run: bool,
    ) -> None:
        self._run = run
        self._owned = run if owns_run else None
        self._mailbox = mailbox
        self._start: Callable[[bool], None] | None = start
        self._view = view
        self._items = _viewed(mailbox, view, run)
        self._bridge: Bridge | None = None
        self._closed = False

    def _started(self) -> Self:
        """Start the run now, and not at the first read."""
        if start := self._start:
            self._start = None
            start(True)
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        try:
            if self._start:
                self._started()
            item: T_co = next(self._items)
        except BaseException:
            self.close()
            raise
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        try:
            bridge = self._bridge or self._cross()
            while True:
                item: T_co
                for item in self._items:
                    return item
                if self._mailbox.over:
                    await bridge.aclose()
                    raise StopAsyncIteration
                events = self._mailbox.open(await bridge.take())
                self._items = _viewed(events, self._view, self._run)
        except BaseException:
            self.close()
            raise

    def _cross(self) -> "Bridge":
        from agents_sync.runtime.bridge import Bridge

        mailbox, owned = self._mailbox, self._owned
        self._bridge = Bridge(mailbox, on_loop_closed=lambda: _leave(mailbox, owned))
        self._items = iter(())
        if start := self._start:
            self._start = None
            start(False)
        return self._bridge

    def close(self) -> None:
        """Outside an event loop, this blocks briefly, until a run that it cancels has ended."""
        if self._shut() and not self._bridge:
            self._run.feed.ended.wait(PATIENCE_SECONDS)

    async def aclose(self) -> None:
        """Like `close`, without blocking the loop."""
        from agents_sync.runtime.bridge import until

        if self._shut():
            await until(self._run.feed.ended.is_set, PATIENCE_SECONDS)

    def _shut(self) -> bool:
        """End the stream. True if it has a run whose end the caller may wait for."""
        if self._closed or self._run.inherited:
            return False
        self._closed = True
        started, self._start = self._start is None, None
        _leave(self._mailbox, self._owned)
        if self._bridge:
            self._bridge.stop_watching()
        return bool(self._owned) and started and not self._run.is_caller

    def __del__(self) -> None:
        if self._closed or sys.is_finalizing():
            return
        if threading.get_ident() in _collector:
            # The collector interrupts any code, even ours while it holds a lock that this needs.
            _thread.start_new_thread(self.close, ())
        else:
            self.close()
