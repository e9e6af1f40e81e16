"""How many runs, and how many large request bodies, one set of routes has at once."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from agents_sync.sessions import Progress, Recording
from agents_sync.web.replies import Refusal

# A run frees its slot just after its outcome is sent. A browser's next request may wait that long.
_LETTING_GO_SECONDS = 0.05


class Slots:
    """Limits concurrent runs. A run that has timed out keeps its slot until its tool returns."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._bodies = threading.Semaphore(size)
        self._lock = threading.Lock()  # Guards _runs.
        self._runs: dict[str, Progress] = {}

    @contextmanager
    def starting(self, run: Recording) -> Iterator[None]:
        """Give a slot to a run that the block starts, or refuse it."""
        self._check_room(run)
        try:
            yield
        except BaseException:
            with self._lock:
                self._runs.pop(run.run_id, None)
            raise

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Refuse a large body, before it is read, if its run could not start anyway."""
        self._check_room()
        if not self._bodies.acquire(blocking=False):
            raise _full()
        try:
            yield
        finally:
            self._bodies.release()

    def _check_room(self, taker: Recording | None = None) -> None:
        limit = time.monotonic() + _LETTING_GO_SECONDS
        while True:
            with self._lock:
                self._runs = {id: each for id, each in self._runs.items() if not each.has_let_go}
                if len(self._runs) < self._size:
                    if taker:
                        self._runs[taker.run_id] = taker.progress
                    return
                ending = any(each.has_outcome for each in self._runs.values())
            if not ending or time.monotonic() >= limit:
                raise _full()
            time.sleep(_LETTING_GO_SECONDS / 10)


def _full() -> Refusal:
    advice = "The server is at its limit of runs. Try again shortly."
    return Refusal(429, "too_many_runs", advice, {"Retry-After": "1"})
