"""Wherever Ctrl-C strikes a `with` block, its lock is free afterwards."""

import itertools
import sys
from contextlib import suppress

from agents_sync._concurrency.locks import new_lock
from support.consumers import in_thread
from support.signals import is_signal_point


def use(lock, chosen):
    """Raise at the `chosen` signal point. Returns whether the block ran to its end."""
    points = itertools.count()

    def strike(frame, event, argument):
        if is_signal_point(event) and next(points) == chosen:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        try:
            sys.setprofile(strike)
            with lock:
                len("work")
        finally:
            sys.setprofile(None)
        return True
    return False


def test_ctrl_c_at_any_point_leaves_the_lock_free():
    for chosen in itertools.count():
        lock = new_lock()
        finished = use(lock, chosen)
        assert in_thread(lock.acquire, False)()
        if finished:
            break
    assert chosen > 0
