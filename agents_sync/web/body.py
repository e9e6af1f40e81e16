"""A response's frames and heartbeats, for a WSGI server's thread or an ASGI server's loop."""

import math
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import closing, suppress
from typing import Protocol, Self

HEARTBEAT = b":\n\n"


class Source(Protocol):
    @property
    def over(self) -> bool: ...

    @property
    def poll(self) -> float | None:
        """While `take` blocks on the store, and wakes nobody: the seconds between its calls."""

    def take(self, wake: Callable[[], object]) -> bytes:
        """All the frames that are ready. If there is none, `wake` is called when there is."""

    def close(self) -> None:
        """Never blocks, and may be called twice."""


class Body:
    """Iterate it once, in either way. It opens with `opening`, which flushes the headers.

    A server learns that a browser has left only by writing to it: hence the heartbeats.
    """

    def __init__(self, source: Source, heartbeat: float) -> None:
        self.opening = HEARTBEAT
        self._source = source
        self._heartbeat = heartbeat
        self._opened = False
        self._bell = threading.Event()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        if not self._opened:
            self._opened = True
            return self.opening
        due = time.monotonic() + self._heartbeat
        while not self._source.over:
            self._bell.clear()
            chunk = self._source.take(self._bell.set)
            if chunk or time.monotonic() >= due:
                return chunk or HEARTBEAT
            self._bell.wait(_pause(self._source, due))
        raise StopIteration

    def close(self) -> None:
        self._source.close()

    async def __aiter__(self) -> AsyncGenerator[bytes, None]:
        import asyncio

        import janus

        source = self._source
        bell: janus.Queue[None] = janus.Queue(1)

        def wake() -> None:
            with suppress(queue.Full, RuntimeError):  # it has rung already, or the loop has closed
                bell.sync_q.put_nowait(None)

        with closing(source):
            yield self.opening
            due = time.monotonic() + self._heartbeat
            while not source.over:
                if source.poll is None:
                    await asyncio.sleep(0)  # a fast run must not keep the loop to itself
                    chunk = source.take(wake)
                else:
                    chunk = await asyncio.to_thread(source.take, wake)
                if chunk or time.monotonic() >= due:
                    yield chunk or HEARTBEAT
                    due = time.monotonic() + self._heartbeat
                else:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_pause(source, due)):
                            await bell.async_q.get()


def _pause(source: Source, due: float) -> float:
    return 0 if source.over else min(due - time.monotonic(), source.poll or math.inf)
