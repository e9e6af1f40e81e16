"""The table of a run's states."""

import threading
from typing import get_args

import pytest

from agents_sync import Cancelled, Completed, InputError, ProviderError, Runtime
from agents_sync.kernel.lifecycle import TRANSITIONS, Lifecycle, State, Step
from agents_sync.streaming.broadcaster import Broadcaster
from support.consumers import SlowToClaim, in_thread, playing, runtime_threads
from support.waiting import PATIENCE, wait_until


def lifecycle(state="new"):
    made = Lifecycle(Broadcaster(on_stall=print))
    made.state = state
    return made


def routes(state):
    """Every sequence of steps from `state` to where the table stops."""
    onward = TRANSITIONS[state].items()
    return [(step, *rest) for step, following in onward for rest in routes(following)] or [()]


def test_there_are_four_ways_through_and_only_one_executes():
    assert set(TRANSITIONS) == set(get_args(State))
    assert set(routes("new")) == {
        ("start", "admit", "admitted", "execute", "close", "end"),
        ("start", "admit", "admitted", "skip", "end"),
        ("start", "admit", "refuse", "end"),
        ("start", "skip", "end"),
    }


def test_a_step_that_the_table_lacks_changes_nothing():
    for state, allowed in TRANSITIONS.items():
        for step in get_args(Step):
            run = lifecycle(state)
            assert (run.take(step), run.state) == (step in allowed, allowed.get(step, state))


def test_of_rival_steps_one_succeeds_and_its_thread_owns_the_state():
    run, together = lifecycle("ready"), threading.Barrier(8)

    def attempt(step):
        together.wait(PATIENCE)
        taken = run.take(step)
        together.wait(PATIENCE)
        return taken, run.is_mine(run.state)

    results = [in_thread(attempt, step) for step in ["execute", "skip"] * 4]
    assert sorted(result() for result in results) == [(False, False)] * 7 + [(True, True)]


def test_the_first_outcome_wins():
    run = lifecycle("running")
    assert [run.decide(Cancelled()), run.decide(Completed(output="late"))] == [True, False]
    assert run.outcome == Cancelled()


@pytest.mark.parametrize("state", ["skipping", "closing", "ended"])
def test_a_run_that_is_ending_sets_no_timer(state):
    lifecycle(state).after(3600, print)
    assert not runtime_threads()


def test_runs_reach_the_end_by_the_tables_routes(monkeypatch):
    taken, take = {}, Lifecycle.take

    def noting(self, step):
        if succeeded := take(self, step):
            taken.setdefault(self, []).append(step)
        return succeeded

    monkeypatch.setattr(Lifecycle, "take", noting)
    playing("a").invoke("go")
    with pytest.raises(ProviderError):
        playing(ProviderError("Down.")).session("go").result()
    playing("a").session("go").cancel()
    with pytest.raises(InputError):
        playing("a").invoke(" ")
    with Runtime(store := SlowToClaim()) as runtime, store.gate:
        session = playing("a", runtime=runtime).session("go", thread_id="t")
        started = in_thread(session.start)
        store.gate.wait()
        session.cancel(wait=False)
        store.gate.open()
        started()
    wait_until(lambda: not runtime_threads())
    executed = ["start", "admit", "admitted", "execute", "close", "end"]
    skipped, refused = ["start", "skip", "end"], ["start", "admit", "refuse", "end"]
    assert list(taken.values()) == [executed, executed, skipped, refused, executed]
