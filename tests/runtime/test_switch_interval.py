"""The interpreter's switch interval follows the number of runs, and comes back."""

import sys
import threading

import pytest

from agents_sync import Agent
from agents_sync.runtime.concurrency.switch_interval import SwitchInterval
from agents_sync.testing import ScriptedModel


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
    assert (during, sys.getswitchinterval()) == pytest.approx((0.01, 0.005))


@pytest.mark.parametrize(("runs", "seconds"), [(99, 0.005), (250, 0.02), (5000, 0.1)])
def test_it_grows_in_steps_up_to_a_limit(runs, seconds):
    interval = with_runs(runs)
    assert sys.getswitchinterval() == pytest.approx(seconds)
    interval.forget_runs()
    assert sys.getswitchinterval() == pytest.approx(0.005)


def test_the_programs_own_interval_is_kept():
    sys.setswitchinterval(0.5)
    interval = with_runs(300)
    assert sys.getswitchinterval() == pytest.approx(0.5)
    sys.setswitchinterval(0.002)
    for run in range(300):
        interval.remove(run)
    assert sys.getswitchinterval() == pytest.approx(0.002)
