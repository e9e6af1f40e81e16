import itertools
import signal
import sys
import threading

import pytest

from agents_sync._concurrency.semaphore import FairSemaphore
from agents_sync._concurrency.waits import Wakeup
from agents_sync.store import SqliteStore
from support.signals import is_signal_point
from support.waiting import PATIENCE, wait_until


def test_a_thread_that_leaves_goes_behind_those_waiting():
    semaphore, order = FairSemaphore(), []

    def enter(name):
        semaphore.hold(lambda: order.append(name))

    def queue_twenty():
        for n in range(20):
            threading.Thread(target=enter, args=[n]).start()
            wait_until(lambda n=n: len(semaphore._queue) > n + 1)

    semaphore.hold(queue_twenty)
    enter("again")
    assert order == [*range(20), "again"]


def test_ctrl_c_while_waiting_loses_no_slot():
    semaphore = FairSemaphore()

    def interrupt(signum, frame):
        raise KeyboardInterrupt

    def press():
        wait_until(lambda: len(semaphore._queue) == 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, interrupt)
    semaphore.enter("holder")
    # A signal that comes just before the wait begins is handled when the wait next wakes.
    semaphore._while_waiting = lambda since: None
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=press).start()
            semaphore.hold(lambda: None)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert list(semaphore._queue) == ["holder"]


def interrupted_at(point, work):
    """Raise at the nth place where Python would run a signal handler. False if there is none."""
    count = itertools.count()

    def profile(frame, event, argument):
        if is_signal_point(event) and frame.f_code is not here and next(count) == point:
            raise KeyboardInterrupt

    here = sys._getframe().f_code
    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_at_any_point_lets_the_next_waiter_in():
    for point in itertools.count():
        semaphore, woken = FairSemaphore(), Wakeup()

        def queue_a_waiter(semaphore=semaphore, woken=woken):
            semaphore._queue["waiter"] = woken

        was_interrupted = interrupted_at(point, lambda s=semaphore: s.hold(queue_a_waiter))
        assert not semaphore._queue or (list(semaphore._queue) == ["waiter"] and woken.wait(0))
        if not was_interrupted:
            break
    assert point > 8


def test_ctrl_c_at_any_point_of_a_read_leaves_sqlite_usable(tmp_path):
    store = SqliteStore(tmp_path / "runs.db")
    store.thread_page(limit=1000)
    for point in itertools.count():
        was_interrupted = interrupted_at(point, lambda: store.request("i", "r"))
        assert not store._access._queue
        if not was_interrupted:
            break
    assert point > 15 and store.claim("t", None, PATIENCE, create=True)
    store.close()
