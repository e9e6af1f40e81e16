import queue
import threading

import pytest

from agents_sync._concurrency.waits import Latch
from agents_sync._concurrency.watchdog import watchdog
from agents_sync._concurrency.workers import Background
from support.consumers import Gate, in_thread, runtime_threads
from support.waiting import PATIENCE, wait_until


def test_timers_fire_in_order_on_one_thread_unless_cancelled():
    fired = queue.Queue()
    with Gate() as busy:
        watchdog.after(0, busy)
        busy.wait()
        watchdog.after(0, lambda: fired.put("first"))
        watchdog.after(0, lambda: fired.put("cancelled"))()
        watchdog.after(0.01, lambda: fired.put("second"))
        assert runtime_threads() == ["agents_sync-watchdog"]
    assert [fired.get(timeout=PATIENCE) for _ in range(2)] == ["first", "second"]


def test_neither_a_distant_timer_nor_a_failing_one_delays_the_next(caplog):
    cancel, fired = watchdog.after(float("inf"), print), threading.Event()
    watchdog.after(0, lambda: 1 / 0)
    watchdog.after(0, fired.set)
    assert fired.wait(PATIENCE)
    assert "A timer failed" in caplog.text
    cancel()


def test_cancelled_timers_do_not_pile_up():
    cancel = watchdog.after(3600, print)
    for _ in range(1000):
        watchdog.after(7200, print)()
    assert len(watchdog._due) <= 3
    cancel()


def test_a_latch_frees_every_waiter_and_takes_any_timeout():
    latch = Latch()
    waiters = [in_thread(latch.wait, timeout) for timeout in (None, float("inf"))]
    wait_until(lambda: len(latch._waiters) == 2)
    assert not latch.wait(-1)
    latch.set()
    assert [waiter() for waiter in waiters] + [latch.wait(0)] == [True] * 3


def test_a_start_that_ctrl_c_interrupts_leaves_no_second_thread(monkeypatch):
    def interrupted(thread, start=threading.Thread.start):
        start(thread)
        raise KeyboardInterrupt

    with Gate() as gate:
        background = Background("test", gate)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(threading.Thread, "start", interrupted)
            background.start()
        background.start()
        gate.wait()
        wait_until(lambda: runtime_threads() == ["agents_sync-test"])


def test_a_start_that_comes_as_the_thread_decides_to_end_is_not_lost():
    steps = []
    with Gate() as gate:
        background = Background("test", lambda: steps.append(gate()))
        background.start()
        gate.wait()
        background.start()
    wait_until(lambda: not runtime_threads())
    assert len(steps) == 2
