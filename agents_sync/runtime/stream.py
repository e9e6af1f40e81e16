"""A mailbox as an iterator, sync or async."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from agents_sync.events import Disconnected, Event, Failed, Outcome, Token
from agents_sync.events.outcomes import error_of
from agents_sync.runtime.audience import Audience
from agents_sync.runtime.collector import put_off
from agents_sync.runtime.mailbox import Mailbox
from agents_sync.runtime.run import PATIENCE_SECONDS, Run

if TYPE_CHECKING:
    from agents_sync.runtime.bridge import Bridge

T_co = TypeVar("T_co", covariant=True)

#: Turns an event into the items that a stream yields for it.
View = Callable[[Event], Iterable[Any]]


class Stream(Generic[T_co]):
    """Use it with `for` or with `async for`, from one thread or task at a time.

    It ends when it is exhausted, closed or dropped, or a wait on it is interrupted. If it is the
    session's own stream, that cancels an unfinished run.
    """

    def __init__(
        self, audience: Audience, mailbox: Mailbox, view: View | None, *, owns_run: bool
    ) -> None:
        # Nothing that outlives the stream may refer to it, or dropping it would go unnoticed.
        self._audience = audience
        self._mailbox = mailbox
        self._view = view
        self._owns_run = owns_run
        self._leave = partial(_leave, mailbox, audience if owns_run else None)
        self._items: Iterator[T_co] = iter(())
        self._bridge: Bridge | None = None
        self._begun = self._closed = False

    def _begin(self, *, blocking: bool = True) -> Self:
        """Start the run. Unless this is called earlier, the first read does."""
        self._begun = True
        self._audience.start(blocking=blocking)
        return self

    def _open(self, events: Iterator[Event]) -> None:
        self._items = _viewed(events, self._view, self._audience.run)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        try:
            while True:
                for item in self._items:
                    return item
                if self._mailbox.over:
                    raise StopIteration
                if not self._begun:
                    self._begin()
                self._audience.check_process()
                self._open(self._mailbox.take())
        except BaseException:
            self.close()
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
                bridge = self._bridge or self._cross()
                self._open(await bridge.take())
        except BaseException:
            if not put_off(self._shut):  # the collector ends tasks that a closed loop left
                self._shut()
            raise

    def _cross(self) -> "Bridge":
        from agents_sync.runtime.bridge import Bridge

        self._audience.check_process()
        self._bridge = Bridge(self._mailbox, on_loop_closed=self._leave)
        if not self._begun:
            self._begin(blocking=False)
        return self._bridge

    def close(self) -> None:
        """Unless it was read by `async for`, block briefly until a run that this cancels ends."""
        if not put_off(self.close) and self._shut() and not self._bridge:
            self._audience.run.feed.ended.wait(PATIENCE_SECONDS)

    async def aclose(self) -> None:
        """Like `close`, but it waits without blocking the loop."""
        from agents_sync.runtime.bridge import until

        if self._shut():
            await until(self._audience.run.feed.ended.is_set, PATIENCE_SECONDS)
        if self._bridge:
            await self._bridge.aclose()

    def _shut(self) -> bool:
        """End the stream. True if it has a run whose end the caller may wait for."""
        run = self._audience.run
        if self._closed or run.inherited:
            return False
        self._closed = True
        self._leave()
        if self._bridge:
            self._bridge.stop_watching()
        return self._owns_run and self._begun and not run.is_caller

    def __del__(self) -> None:
        if not self._closed and not sys.is_finalizing():
            self.close()


def _leave(mailbox: Mailbox, owned: Audience | None) -> None:
    if owned:
        owned.cancel()  # first, or the run could finish in the room that leaving makes
    mailbox.leave()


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


def text_view(result: Callable[[], object]) -> View:
    """The tokens' text or, if there were none, a text answer. It raises what `result` does."""
    streamed = False

    def view(event: Event) -> Iterable[str]:
        nonlocal streamed
        if type(event) is Token:
            streamed = True
            return (event.text,)
        if isinstance(event, Failed) and isinstance(event.cause, StopAsyncIteration):
            # Raised as it is, it would end an `async for` as if the run had succeeded.
            raise RuntimeError("The run failed with StopAsyncIteration.") from event.cause
        if isinstance(event, Outcome) and isinstance(output := result(), str) and not streamed:
            return (output,)
        return ()

    return view
