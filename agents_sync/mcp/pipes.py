"""Writing to a pipe without blocking, and reading its lines within a limit."""

import os
import queue
import selectors
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from agents_sync.mcp.protocol import MAX_MESSAGE_BYTES, too_large

READ_BYTES = 65536
_MAX_QUEUED = 10_000


class PipeWriter:
    """Writes at once what the pipe has room for. One thread runs `drain`, and writes the rest."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._fd = pipe.fileno()
        os.set_blocking(self._fd, False)
        self._queue: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
        # Guards _queued. A caller writes only while it is 0, so messages never interleave. After
        # `close` it never returns to 0, so nobody writes to a closed descriptor.
        self._lock = threading.RLock()
        self._queued = 0

    def write(self, data: bytes) -> bool:
        """Any thread may call it. Returns false, and drops the data, if too much is waiting."""
        rest = memoryview(data)
        with self._lock:
            if self._queued >= _MAX_QUEUED:
                return False
            if not self._queued:
                with suppress(OSError):  # If the pipe is broken, `drain` finds that out too.
                    rest = rest[os.write(self._fd, rest) :]
            if rest:
                self._queued += 1
                self._queue.put(rest)
        return True

    def close(self) -> None:
        """Close the pipe, once what is queued has been written."""
        with self._lock:
            self._queued += 1
            self._queue.put(None)

    def drain(self) -> None:
        """Block until the pipe is closed or broken."""
        with self._pipe, suppress(OSError):
            while (rest := self._queue.get()) is not None:
                self._write_all(rest)
                with self._lock:
                    self._queued -= 1

    def _write_all(self, rest: memoryview) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._fd, selectors.EVENT_WRITE)
            while rest:
                selector.select()
                with suppress(BlockingIOError):
                    rest = rest[os.write(self._fd, rest) :]


def read_lines(pipe: IO[bytes]) -> Iterator[bytes | bytearray]:
    partial = bytearray()
    while data := pipe.read(READ_BYTES):
        *lines, rest = data.split(b"\n")
        if len(partial) + len(lines[0] if lines else rest) > MAX_MESSAGE_BYTES:
            raise too_large()
        for line in lines:
            yield partial + line if partial else line
            partial.clear()
        partial += rest
    if partial:
        yield partial
