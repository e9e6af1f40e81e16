import signal
import threading

import pytest

from agents_sync.store.fair_semaphore import FairSemaphore
from support.waiting import wait_until


def test_a_thread_that_leaves_goes_behind_those_waiting():
    semaphore, order = FairSemaphore(), []

    def enter(name):
        with semaphore:
            order.append(name)

    with semaphore:
        for n in range(20):
            threading.Thread(target=enter, args=[n]).start()
            wait_until(lambda n=n: len(semaphore._waiting) > n)
    enter("again")
    assert order == [*range(20), "again"]


def test_ctrl_c_while_waiting_loses_no_place():
    semaphore = FairSemaphore()

    def interrupt(signum, frame):
        if semaphore._waiting:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            raise KeyboardInterrupt

    def press():
        wait_until(lambda: semaphore._waiting and not semaphore._lock.locked())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with semaphore, pytest.raises(KeyboardInterrupt):
            threading.Thread(target=press).start()
            semaphore.__enter__()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (semaphore._free, len(semaphore._waiting)) == (1, 0)
