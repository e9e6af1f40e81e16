"""Who gets a store's connection next."""

import signal
import threading

import pytest

from agents_sync._concurrency.semaphore import FairSemaphore
from agents_sync._concurrency.workers import Background
from support.consumers import in_thread
from support.waiting import PATIENCE, wait_until


@pytest.fixture
def waiting(monkeypatch):
    """The threads that have joined the queue."""
    monkeypatch.setattr("agents_sync._concurrency.semaphore._CHECK_SECONDS", 0.001)
    return set()


@pytest.fixture
def semaphore(waiting):
    return FairSemaphore(1, lambda since: waiting.add(threading.get_ident()))


def test_a_shared_thread_goes_first_and_one_that_has_left_goes_last(semaphore, waiting):
    order = []

    def enter(name):
        semaphore.hold(lambda: order.append(name))

    def queue_up():
        for number in range(20):
            threading.Thread(target=enter, args=[number]).start()
            wait_until(lambda number=number: len(waiting) > number)
        Background("leases", lambda: enter("leases")).start()
        wait_until(lambda: len(waiting) == 21)

    semaphore.hold(queue_up)
    enter("again")
    assert order == ["leases", *range(20), "again"]


def test_ctrl_c_while_waiting_loses_no_slot(semaphore, waiting):
    def press():
        wait_until(lambda: waiting)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    semaphore.enter("holder")
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=press).start()
            semaphore.hold(lambda: None)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    semaphore.leave("holder")
    assert in_thread(semaphore.hold, lambda: "entered")() == "entered"


def test_no_more_threads_are_inside_than_there_are_slots():
    semaphore, inside, counts = FairSemaphore(3), set(), []
    three = threading.Barrier(3)

    def work():
        inside.add(me := object())
        three.wait(PATIENCE)
        counts.append(len(inside))
        inside.remove(me)

    for finished in [in_thread(semaphore.hold, work) for _ in range(30)]:
        finished()
    assert (len(counts), max(counts)) == (30, 3)
