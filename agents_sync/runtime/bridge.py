"""Carries a mailbox's items into an event loop, through janus. Imported on first use."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import janus

from agents_sync.runtime.mailbox import Mailbox
from agents_sync.runtime.watchdog import watchdog

# A loop that is closed with a task still waiting tells nobody, so the watchdog looks.
_LOOK_SECONDS = 0.2


class Bridge:
    """Takes the place of a mailbox's buffer. Make it, and read it, in the loop."""

    def __init__(self, mailbox: Mailbox, on_loop_closed: Callable[[], None]) -> None:
        self._mailbox = mailbox
        self._on_loop_closed = on_loop_closed
        self._loop = asyncio.get_running_loop()
        self._queue: janus.Queue[Any] = janus.Queue(mailbox.slots)
        self.take = self._queue.async_q.get
        mailbox.use_buffer(self)
        self.stop_watching = watchdog.after(_LOOK_SECONDS, self._look)

    def put_nowait(self, item: Any) -> None:
        with suppress(RuntimeError):  # the loop closed just as it was being woken
            self._queue.sync_q.put_nowait(item)

    def get(self) -> Any:
        return self._queue.sync_q.get()

    def _look(self) -> None:
        if self._loop.is_closed():
            self._on_loop_closed()
        elif not self._mailbox.closed:
            self.stop_watching = watchdog.after(_LOOK_SECONDS, self._look)

    async def aclose(self) -> None:
        """Wait for janus's own tasks, so that none outlives the stream."""
        await self._queue.aclose()


async def until(condition: Callable[[], bool], seconds: float) -> bool:
    """Wait, briefly as a rule, for another thread's work. It takes no executor thread."""
    limit, pause = time.monotonic() + seconds, 0.0005
    while not condition():
        if time.monotonic() > limit:
            return False
        await asyncio.sleep(pause)
        pause = min(pause * 2, 0.05)
    return True
