"""A run's latest frames, kept in memory for the browsers that read them or will come back.

The run's dispatcher writes, and never waits for a browser. Each response has its own `Reader`.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from agents_sync._concurrency import forks
from agents_sync.codec import encode
from agents_sync.web.reveal import Reveal
from agents_sync.web.sse.body import Wake
from agents_sync.web.sse.frames import Cursor, Frame, Json, gap
from agents_sync.web.sse.grace import Grace

#: The most that a window holds, beside the run's durable frames and its outcome.
WINDOW_BYTES = 2 << 20
#: The windows of ended runs are kept this long, and this many bytes of them.
KEPT_SECONDS = 60.0
KEPT_BYTES = 32 << 20

# About what a token's frame takes beside its text.
_TOKEN_BYTES = 220


class Access(NamedTuple):
    """Whose frames they are, and what is in them. A reader must have the same."""

    thread_id: str | None
    tenant_id: str | None
    reveal: Reveal


class _Entry(NamedTuple):
    position: int
    seq: int | None  # If it is durable.
    size: int
    frame: Frame


def _size(data: Json) -> int:
    """Nearly all frames are tokens, which are not encoded just to be measured."""
    return _TOKEN_BYTES + len(data["text"]) if "text" in data else len(encode(data))


class Window:
    def __init__(self, run_id: str, access: Access, grace: Grace) -> None:
        self.run_id = run_id
        self.access = access
        self.grace = grace
        # Guards all below. A reader finds nothing new and leaves its waker in one hold, so it
        # misses no wake-up.
        self._lock = threading.RLock()
        self._recent: deque[_Entry] = deque()
        self._durable: list[_Entry] = []
        self._wakers: set[Wake] = set()
        self._position = self._live = 0
        self._last: Frame | None = None
        self.seq = 0
        self.size = 0

    @property
    def ended(self) -> bool:
        return self._last is not None

    def add(self, shown: Sequence[Json], seq: int | None) -> None:
        """Add what a browser sees of one event. Only the run's dispatcher calls this."""
        sizes = list(map(_size, shown))
        with self._lock:
            if not seq:
                self._live += 1
            elif self.seq:  # A tape puts what came before the run's opening event after it.
                self._live = 0
            self.seq = seq or self.seq
            for data, size in zip(shown, sizes, strict=True):
                self._position += 1
                frame = Frame(data, Cursor(self.run_id, self.seq, self._position, self._live))
                entry = _Entry(self._position, seq, size, frame)
                if seq:
                    self._durable.append(entry)
                self._recent.append(entry)
                self.size += size
            while self.size > WINDOW_BYTES:
                self.size -= self._recent.popleft().size
        if shown:
            self._wake()

    def end(self, last: Frame) -> None:
        size = _size(last.data)
        with self._lock:
            self._last = last
            self.size += size
        self._wake()

    def _wake(self) -> None:
        with self._lock:
            wakers, self._wakers = self._wakers, set()
        for wake in wakers:
            wake()

    def read(self, position: int, seq: int, wake: Wake) -> tuple[list[Frame], int, bool]:
        """The frames after `position`, the position that they reach, and whether they end the run.

        A negative `position` is a browser that has had the log up to `seq` from another process.
        What it has of the live frames is unknown, so it goes on from now and gets none twice.
        """
        with self._lock:
            behind = self._position - position if position >= 0 else 0
            recent = list(islice(reversed(self._recent), max(behind, 0)))[::-1]
            frames = []
            if position < 0 or behind > len(recent):
                edge = self._position - len(recent)
                missed = [
                    each
                    for each in self._durable
                    if position < each.position <= edge and (each.seq or 0) > seq
                ]
                dropped = None if position < 0 else edge - position - len(missed)
                frames = [gap(dropped)] if dropped != 0 else []
                recent = missed + recent
            frames += [each.frame for each in recent]
            if self._last:
                frames.append(self._last)
            elif not frames:
                self._wakers.add(wake)
            return frames, self._position, self.ended


class Reader:
    """One response's place in a window. It counts as a watcher from its first read.

    The `earlier` frames, which are of earlier runs, come first.
    """

    max_wait = math.inf

    def __init__(
        self, window: Window, cursor: Cursor | None = None, earlier: Sequence[Frame] = ()
    ) -> None:
        self._window = window
        self._earlier = earlier
        self._position = self._seq = 0
        if cursor and cursor.run_id == window.run_id:
            self._position, self._seq = cursor.position or -1, cursor.seq
        self._arrived = self._closed = False
        self.over = False

    def take(self, wake: Wake) -> list[Frame]:
        if not self._arrived:
            self._arrived = True
            self._window.grace.arrive(self)
            if self._closed:  # Meanwhile, from another thread.
                self._window.grace.leave(self)
        earlier, self._earlier = self._earlier, ()
        frames, self._position, ended = self._window.read(self._position, self._seq, wake)
        if ended:
            self.over = True
        return [*earlier, *frames]

    def close(self) -> None:
        if not self._closed:
            self._closed = self.over = True
            self._window.grace.leave(self)


class Windows:
    """This process's windows, by run. Ended ones leave as others come and go: it has no timer."""

    def __init__(self) -> None:
        self.clear()
        forks.in_child(self.clear)

    def clear(self) -> None:
        self._lock = threading.RLock()  # Guards all below.
        self._by_run: dict[str, Window] = {}
        self._ended: deque[tuple[float, str, int]] = deque()
        self._ended_bytes = 0

    def add(self, window: Window) -> None:
        with self._lock:
            self._sweep()
            self._by_run[window.run_id] = window

    def find(self, run_id: str, access: Access) -> Window | None:
        with self._lock:
            self._sweep()
            window = self._by_run.get(run_id)
        return window if window and window.access == access else None

    def discard(self, window: Window) -> None:
        with self._lock:
            self._by_run.pop(window.run_id, None)

    def retire(self, window: Window) -> None:
        with self._lock:
            self._ended.append((time.monotonic(), window.run_id, window.size))
            self._ended_bytes += window.size
            self._sweep()

    def _sweep(self) -> None:
        oldest = time.monotonic() - KEPT_SECONDS
        while self._ended and (self._ended_bytes > KEPT_BYTES or self._ended[0][0] < oldest):
            _, run_id, size = self._ended.popleft()
            self._ended_bytes -= size
            self._by_run.pop(run_id, None)


windows = Windows()
