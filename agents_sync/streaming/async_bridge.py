"""Lets an event loop wait for a mailbox, through janus. Imported on first use."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import janus

from agents_sync._concurrency.watchdog import watchdog
from agents_sync.events import Event
from agents_sync.streaming.mailbox import Mailbox

# Nothing reports a loop that is closed with a task still waiting, so the watchdog polls for that.
_LOOK_SECONDS = 0.2


class AsyncBridge:
    """Waits for a mailbox without blocking the event loop. Make and use it in the loop's thread.

    janus makes a task for each put while its reader waits. So the events stay in the mailbox, and
    only one wake-up crosses for each wait, however many events follow it.
    """

    def __init__(self, mailbox: Mailbox, on_loop_closed: Callable[[], object]) -> None:
        self._mailbox = mailbox
        self._on_loop_closed = on_loop_closed
        self._loop = asyncio.get_running_loop()
        self._wake_ups: janus.Queue[None] = janus.Queue(1)
        self.stop_watching = watchdog.after(_LOOK_SECONDS, self._look)

    async def take(self) -> Iterator[Event]:
        """The next item's events. Other tasks get a turn first, however fast the items come."""
        if (events := self._mailbox.poll(self._wake)) is not None:
            await asyncio.sleep(0)
        while events is None:
            await self._wake_ups.async_q.get()
            events = self._mailbox.poll(self._wake)
        return events

    def _wake(self, _: None) -> None:
        # The loop may have just closed, or a cancelled read may have left its wake-up behind.
        with suppress(RuntimeError, janus.SyncQueueFull):
            self._wake_ups.sync_q.put_nowait(None)

    def _look(self) -> None:
        if self._loop.is_closed():
            self._on_loop_closed()
        elif not self._mailbox.closed:
            self.stop_watching = watchdog.after(_LOOK_SECONDS, self._look)

    async def aclose(self) -> None:
        """Once the mailbox is over, wait for janus's own tasks, so that none outlives it."""
        self._wake_ups.shutdown()
        await self._wake_ups.wait_closed()


async def until(condition: Callable[[], bool], seconds: float) -> bool:
    """Poll for something that another thread is about to do, without an executor thread."""
    limit, pause = time.monotonic() + seconds, 0.0005
    while not condition():
        if time.monotonic() > limit:
            return False
        await asyncio.sleep(pause)
        pause = min(pause * 2, 0.05)
    return True
