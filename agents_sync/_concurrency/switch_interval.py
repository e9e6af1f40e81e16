"""Lengthens the interpreter's switch interval while this process has very many runs.

Each thread that waits for the GIL wakes once in every interval, 5 ms by default, to ask for it.
When hundreds of replies end together, those wake-ups take all of the processor, and runs miss their
lease renewals. An interval that grows with the number of runs keeps the wake-ups at a steady rate.
"""

import os
import sys

_RUNS_PER_STEP = 100
# In microseconds, as the interpreter keeps it. The odd one tells these from a program's own value.
_STEPS = (0, *range(10_001, 100_002, 10_000))


def _current() -> int:
    return round(sys.getswitchinterval() * 1e6)


class SwitchInterval:
    """It has no lock, or a signal handler or a finalizer could hold up every run in the process.

    Whoever sets the interval counts the runs again, so the last value is for the latest count.
    """

    def __init__(self) -> None:
        self._runs: set[object] = set()
        self._programs = _current()  # The program's own interval, which is never shortened.

    def add(self, run: object) -> None:
        self._runs.add(run)
        self._adjust()

    def remove(self, run: object) -> None:
        self._runs.discard(run)
        self._adjust()

    def forget_runs(self) -> None:
        """A forked child has none of its parent's runs."""
        self._runs = set()
        self._adjust()

    def _adjust(self) -> None:
        current = _current()
        if current not in _STEPS:
            self._programs = current
        while (wanted := self._wanted()) != current:
            sys.setswitchinterval((wanted + 0.5) / 1e6)  # The interpreter rounds down.
            current = wanted

    def _wanted(self) -> int:
        step = min(len(self._runs) // _RUNS_PER_STEP, len(_STEPS) - 1)
        return max(_STEPS[step], self._programs)


switch_interval = SwitchInterval()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=switch_interval.forget_runs)
