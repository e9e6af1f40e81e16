"""Lengthens the interpreter's switch interval while this process has very many runs.

Each thread that waits for the GIL wakes once in every interval, 5 ms by default, to ask for it.
When hundreds of replies end together, those wake-ups take all of the processor, and runs miss their
lease renewals. An interval that grows with the number of runs keeps the wake-ups at a steady rate.
"""

import os
import sys
import threading

_RUNS_PER_STEP = 100
_SECONDS_PER_STEP = 0.01
_MAX_SECONDS = 0.1


class SwitchInterval:
    def __init__(self) -> None:
        # Guards all below, so that the interval that is set last is for the latest count.
        self._lock = threading.Lock()
        self._runs: set[object] = set()
        self._needed = 0.0
        self._ours: float | None = None
        self._programs = 0.0  # The program's own interval, which is never shortened.

    def add(self, run: object) -> None:
        with self._lock:
            self._runs.add(run)
            self._adjust()

    def remove(self, run: object) -> None:
        with self._lock:
            self._runs.discard(run)
            self._adjust()

    def forget_runs(self) -> None:
        """A forked child has none of its parent's runs, and the lock may have been held."""
        self._lock, self._runs = threading.Lock(), set()
        self._adjust()

    def _adjust(self) -> None:
        needed = min(len(self._runs) // _RUNS_PER_STEP * _SECONDS_PER_STEP, _MAX_SECONDS)
        if needed != self._needed:
            if (current := sys.getswitchinterval()) != self._ours:
                self._programs = round(current, 6)
            sys.setswitchinterval(max(needed, self._programs))
            self._needed, self._ours = needed, sys.getswitchinterval()


switch_interval = SwitchInterval()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=switch_interval.forget_runs)
