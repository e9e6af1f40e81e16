"""A wait ends on time, even if its thread is held up past that time."""

import os
import queue

import pytest

from agents_sync._concurrency.waits import get
from support.processes import run_python

HELD_UP = """
import signal, time
from agents_sync.model import CancelToken
from agents_sync._concurrency.waits import Latch

signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.15))
for wait in (CancelToken().sleep, Latch().wait):
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    print(wait(0.1))
    for seconds in (-1, 0, 1e-9, 1e-6):
        wait(seconds)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGALRM")
def test_a_wait_ends_though_a_signal_handler_outlasts_it():
    assert run_python(HELD_UP).stdout.split() == ["None", "False"]


def test_get_gives_what_is_queued_and_then_times_out():
    items = queue.Queue()
    items.put("a")
    assert get(items, 0) == "a"
    with pytest.raises(queue.Empty):
        get(items, 1e-6)
