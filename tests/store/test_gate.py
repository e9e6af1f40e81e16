import signal
import threading

import pytest

from agents_sync.store.gate import Gate
from support.waiting import wait_until


def test_a_thread_that_leaves_goes_behind_those_waiting():
    gate, order = Gate(), []

    def enter(name):
        with gate:
            order.append(name)

    with gate:
        for n in range(20):
            threading.Thread(target=enter, args=[n]).start()
            wait_until(lambda n=n: len(gate._waiting) > n)
    enter("again")
    assert order == [*range(20), "again"]


def test_ctrl_c_while_waiting_loses_no_place():
    gate = Gate()

    def interrupt(signum, frame):
        if gate._waiting:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            raise KeyboardInterrupt

    def press():
        wait_until(lambda: gate._waiting and not gate._lock.locked())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with gate, pytest.raises(KeyboardInterrupt):
            threading.Thread(target=press).start()
            gate.__enter__()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (gate._free, len(gate._waiting)) == (1, 0)
