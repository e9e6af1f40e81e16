"""A response's frames and heartbeats, for a WSGI server's thread or an ASGI server's loop."""

import queue
import time
from collections.abc import AsyncGenerator
from contextlib import closing, suppress
from typing import Self

from agents_sync._concurrency.waits import Wakeup
from agents_sync.web.sse.frames import Encoder
from agents_sync.web.sse.pace import Pace
from agents_sync.web.sse.source import FrameSource

HEARTBEAT = b":\n\n"


class Body:
    """A streaming response's body. Iterate it once, with `for` or `async for`.

    It begins with `opening`, which flushes the headers.
    A server learns that a browser has left only by writing to it: hence the heartbeats.
    """

    def __init__(self, source: FrameSource, encoder: Encoder, heartbeat: float) -> None:
        self.opening = HEARTBEAT
        self._source = source
        self._encoder = encoder
        self._heartbeat = heartbeat
        self._opened = False
        self._ready = Wakeup()
        self._pace = Pace()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        if not self._opened:
            self._opened = True
            self._ready.set()
            return self.opening
        source, now = self._source, time.monotonic()
        due = now + self._heartbeat
        if now < self._pace.rests_until and not source.over:
            time.sleep(self._pace.rests_until - now)
        while not source.over:
            self._ready.wait(min(due - now, source.max_wait))
            frames, now = source.take(self._ready.set) or (), time.monotonic()
            if chunk := self._encoder.encode(frames):
                self._pace.note(frames, now)
                return chunk
            if now >= due:
                return HEARTBEAT
        raise StopIteration

    def close(self) -> None:
        self._source.close()

    async def __aiter__(self) -> AsyncGenerator[bytes, None]:
        import asyncio

        import janus

        source, encoder = self._source, self._encoder
        wake_ups: janus.Queue[None] = janus.Queue(1)

        def wake() -> None:
            with suppress(queue.Full, RuntimeError):  # It is awake already, or its loop has closed.
                wake_ups.sync_q.put_nowait(None)

        with closing(source):
            yield self.opening
            due = time.monotonic() + self._heartbeat
            while not source.over:
                # Even with no rest this yields, so that a fast run cannot keep the loop to itself.
                await asyncio.sleep(self._pace.rests_until - time.monotonic())
                frames = source.take(wake)
                if encoder.blocks(frames or ()):
                    chunk = await asyncio.to_thread(encoder.encode, frames or ())
                else:
                    chunk = encoder.encode(frames or ())
                if chunk:
                    self._pace.note(frames or (), time.monotonic())
                if chunk or time.monotonic() >= due:
                    yield chunk or HEARTBEAT
                    due = time.monotonic() + self._heartbeat
                elif frames is None:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(self._pause(due)):
                            await wake_ups.async_q.get()

    def _pause(self, due: float) -> float:
        return 0 if self._source.over else min(due - time.monotonic(), self._source.max_wait)
