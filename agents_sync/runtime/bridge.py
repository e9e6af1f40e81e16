"""Lets an event loop wait for a mailbox, through janus. Imported on first use."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import janus

from agents_sync.events import Event
from agents_sync.runtime.mailbox import Mailbox
from agents_sync.runtime.watchdog import watchdog

# A loop that is closed with a task still waiting tells nobody, so the watchdog looks.
_LOOK_SECONDS = 0.2


class Bridge:
    """Make it, and read it, in the loop.

    janus makes a task for each put while its reader waits. So the events stay in the mailbox, and
    only one wake-up crosses for each wait, however many events follow it.
    """

    def __init__(self, mailbox: Mailbox, on_loop_closed: Callable[[], None]) -> None:
        self._mailbox = mailbox
        self._on_loop_closed = on_loop_closed
        self._loop = asyncio.get_running_loop()
        self._bell: janus.Queue[None] = janus.Queue(1)
        self.stop_watching = watchdog.after(_LOOK_SECONDS, self._look)

    async def take(self) -> Iterator[Event]:
        """The next item's events. Other tasks get a turn first, however fast the items come."""
        if (events := self._mailbox.poll(self._ring)) is not None:
            await asyncio.sleep(0)
        while events is None:
            await self._bell.async_q.get()
            events = self._mailbox.poll(self._ring)
        return events

    def _ring(self, _: None) -> None:
        with suppress(RuntimeError):  # the loop closed just as it was being woken
            self._bell.sync_q.put_nowait(None)

    def _look(self) -> None:
        if self._loop.is_closed():
            self._on_loop_closed()
        elif not self._mailbox.closed:
            self.stop_watching = watchdog.after(_LOOK_SECONDS, self._look)

    async def aclose(self) -> None:
        """Once the mailbox is over, wait for janus's own tasks, so that none outlives it."""
        self._bell.shutdown()
        await self._bell.wait_closed()


async def until(condition: Callable[[], bool], seconds: float) -> bool:
    """Wait, briefly as a rule, for another thread's work. It takes no executor thread."""
    limit, pause = time.monotonic() + seconds, 0.0005
    while not condition():
        if time.monotonic() > limit:
            return False
        await asyncio.sleep(pause)
        pause = min(pause * 2, 0.05)
    return True
