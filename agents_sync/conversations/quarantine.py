"""Keeping a turn that kills its worker from failing the turns beside it.

When a process dies, nothing says which of its turns was to blame, so the crash counts against each
of them. Left alone they would come back together, and die together until all had failed. So a turn
is kept further apart with each crash, until it gets past the task at which it died:

- After one crash it runs as usual, since most crashes are no turn's fault.
- After two it is a suspect. A process runs one suspect at a time, and turns the others away.
- Its last try is made alone. The process lets its other turns end first, and begins no new one.
  Each of those two waits lasts at most a lease.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agents_sync._concurrency import forks

#: A turn fails once this many of its workers have died or exited in a row, with no task finished.
MAX_CRASHES = 4
_SUSPECT_CRASHES = 2


class _Quarantine:
    """The turns that workers are running in this process, whatever their runtime."""

    def __init__(self) -> None:
        # Guards all below. Checking and joining in one hold keeps a turn from beginning just
        # after the last try has found itself alone.
        self.changed = threading.Condition()
        self.turns: set[object] = set()
        self.suspect: object = None
        self.closed_until = 0.0
        #: By conversation, how to call back each suspect that was turned away.
        self.turned_away: dict[str, Callable[[], object]] = {}

    def enter(self, turn: object, crashes: int, lease: float) -> bool:
        if _SUSPECT_CRASHES <= crashes < MAX_CRASHES:
            if self.suspect:
                return False
            self.suspect = turn
        if crashes == MAX_CRASHES - 1:
            self.closed_until = time.monotonic() + 2 * lease
            self.changed.wait_for(lambda: not self.turns, lease)
            self.closed_until = time.monotonic() + lease
        else:
            while (seconds := self.closed_until - time.monotonic()) > 0:
                self.changed.wait(seconds)
        self.turns.add(turn)
        return True

    def clear(self, turn: object) -> None:
        """End the turn's isolation, if it is in one, and call back the next suspect."""
        with self.changed:
            if self.suspect is not turn:
                return
            self.suspect, self.closed_until = None, 0.0
            self.changed.notify_all()
            first = next(iter(self.turned_away), None)
            call_back = None if first is None else self.turned_away.pop(first)
        if call_back:
            call_back()


def _reset() -> None:
    global _process
    _process = _Quarantine()


_process = _Quarantine()
forks.in_child(_reset)


@contextmanager
def admitted(
    thread_id: str, crashes: int, lease: float, call_back: Callable[[], object]
) -> Iterator[Callable[[], None] | None]:
    """Wrap a worker's run of a turn that has had this many `crashes` in a row.

    It yields a function to call whenever the turn finishes a task. If the turn must not run now,
    it yields `None`, and `call_back` is called when it may.
    """
    process, turn = _process, object()
    try:
        with process.changed:
            if may_run := process.enter(turn, crashes, lease):
                process.turned_away.pop(thread_id, None)
            else:
                process.turned_away[thread_id] = call_back
        yield (lambda: process.clear(turn)) if may_run else None
    finally:
        with process.changed:
            process.turns.discard(turn)
            process.changed.notify_all()
        process.clear(turn)
