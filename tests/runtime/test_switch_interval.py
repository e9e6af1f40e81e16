"""The interpreter's switch interval follows the number of runs, and comes back."""

import itertools
import sys
import threading
from contextlib import suppress
from functools import partial

import pytest

from agents_sync import Agent
from agents_sync._concurrency import switch_interval as module
from agents_sync._concurrency.switch_interval import SwitchInterval
from agents_sync.testing import ScriptedModel
from support.signals import is_signal_point
from support.stored import raising
from support.waiting import PATIENCE

about = partial(pytest.approx, abs=2e-6)


@pytest.fixture(autouse=True)
def usual_interval():
    before = sys.getswitchinterval()
    sys.setswitchinterval(0.005)
    yield
    sys.setswitchinterval(before)


def with_runs(count):
    interval = SwitchInterval()
    for run in range(count):
        interval.add(run)
    return interval


def test_a_hundred_runs_lengthen_it_until_they_end():
    go_on = threading.Event()
    agent = Agent("a", model=ScriptedModel(lambda request: go_on.wait() and "Hi"))
    sessions = [agent.session("Hello").start() for _ in range(100)]
    during = sys.getswitchinterval()
    go_on.set()
    assert [session.result() for session in sessions] == ["Hi"] * 100
    assert (during, sys.getswitchinterval()) == about((0.01, 0.005))


@pytest.mark.parametrize(("runs", "seconds"), [(99, 0.005), (250, 0.02), (5000, 0.1)])
def test_it_grows_in_steps_up_to_a_limit(runs, seconds):
    interval = with_runs(runs)
    assert sys.getswitchinterval() == about(seconds)
    interval.forget_runs()
    assert sys.getswitchinterval() == about(0.005)


def test_the_programs_own_interval_is_kept():
    sys.setswitchinterval(0.5)
    interval = with_runs(300)
    assert sys.getswitchinterval() == about(0.5)
    sys.setswitchinterval(0.002)
    for run in range(300):
        interval.remove(run)
    assert sys.getswitchinterval() == about(0.002)


def at_each_signal_point(action, strike):
    """Call `action` once for each point in it where a signal can come, and `strike` there."""

    def profile(frame, event, argument):
        ours = frame.f_code.co_filename == module.__file__
        if ours and is_signal_point(event) and next(points) == chosen:
            sys.setprofile(None)
            strike()

    for chosen in itertools.count():
        points = itertools.count()
        with suppress(KeyboardInterrupt):
            try:
                sys.setprofile(profile)
                action()
            finally:
                sys.setprofile(None)
        yield
        if next(points) <= chosen:
            return


def test_runs_start_and_end_while_a_signal_handler_holds_up_another():
    def run_elsewhere():
        other = threading.Thread(target=agent.invoke, args=["Hello"], daemon=True)
        other.start()
        other.join(PATIENCE)
        assert not other.is_alive()

    agent = Agent("a", model=ScriptedModel(lambda request: "Hi"))
    assert len(list(at_each_signal_point(lambda: agent.invoke("Hello"), run_elsewhere))) > 2


def test_it_comes_back_after_ctrl_c_at_any_step():
    interval = with_runs(99)
    for _ in at_each_signal_point(lambda: interval.add("last"), raising(KeyboardInterrupt)):
        interval.add("another")
        interval.remove("another")
        interval.remove("last")
        assert sys.getswitchinterval() == about(0.005)


def test_a_run_that_ends_while_the_interval_is_being_set_is_counted():
    interval = with_runs(99)
    for _ in at_each_signal_point(lambda: interval.add("last"), lambda: interval.remove(0)):
        assert sys.getswitchinterval() == about(0.005 if len(interval._runs) < 100 else 0.01)
        interval.remove("last")
        interval.add(0)
