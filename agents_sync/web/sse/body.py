"""A response's frames and heartbeats, for a WSGI server's thread or an ASGI server's loop."""

import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import closing, suppress
from typing import Protocol, Self

from agents_sync.web.sse.frames import Encoder, Frame

HEARTBEAT = b":\n\n"

Wake = Callable[[], object]


class Source(Protocol):
    """The frames of one response. Nothing here blocks."""

    @property
    def over(self) -> bool: ...

    @property
    def max_wait(self) -> float:
        """The most seconds that may pass between two calls of `take`."""

    def take(self, wake: Wake) -> list[Frame]:
        """All the frames that are ready. If there is none, `wake` is called when there is."""

    def close(self) -> None:
        """Any thread may call this, and more than once."""


class Body:
    """Iterate it once, in either way. It opens with `opening`, which flushes the headers.

    A server learns that a browser has left only by writing to it: hence the heartbeats.
    """

    def __init__(self, source: Source, encoder: Encoder, heartbeat: float) -> None:
        self.opening = HEARTBEAT
        self._source = source
        self._encoder = encoder
        self._heartbeat = heartbeat
        self._opened = False
        self._ready = threading.Event()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        if not self._opened:
            self._opened = True
            return self.opening
        due = time.monotonic() + self._heartbeat
        while not self._source.over:
            self._ready.clear()
            frames = self._source.take(self._ready.set)
            chunk = self._encoder.encode(frames)
            if chunk or time.monotonic() >= due:
                return chunk or HEARTBEAT
            if not frames:
                self._ready.wait(self._pause(due))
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
                await asyncio.sleep(0)  # A fast run must not keep the loop to itself.
                frames = source.take(wake)
                if encoder.blocks(frames):
                    chunk = await asyncio.to_thread(encoder.encode, frames)
                else:
                    chunk = encoder.encode(frames)
                if chunk or time.monotonic() >= due:
                    yield chunk or HEARTBEAT
                    due = time.monotonic() + self._heartbeat
                elif not frames:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(self._pause(due)):
                            await wake_ups.async_q.get()

    def _pause(self, due: float) -> float:
        return 0 if self._source.over else min(due - time.monotonic(), self._source.max_wait)
