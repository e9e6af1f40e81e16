"""A Stop, or a tool, that meets a worker on its way out."""

import sys

import pytest

from agents_sync import Agent, ClaimLostError, Runtime, Skill
from agents_sync.conversations.quarantine import MAX_CRASHES
from agents_sync.store import MemoryStore, Write
from support.consumers import Gate, in_thread
from support.stored import echo, kinds, tap


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
def runtime(store):
    with Runtime(store, poll_interval=0.01) as runtime:
        yield runtime


def doing(runtime, work):
    agent = Agent("a", skills=[Skill("s", implemented_by=work)], runtime=runtime)
    runtime.register(agent)
    agent.submit("go", thread_id="t")


def test_a_stop_is_not_lost_while_a_dead_workers_lease_runs(store, runtime):
    runtime.register(agent := echo(runtime))
    agent.submit("go", thread_id="t")
    dead = store.claim("t", None, 30, create=False)
    assert runtime.cancel("t", wait=False)
    store.commit(dead, Write(release=True))  # As if its lease had run out.
    status = runtime.work("t")
    assert (status.state, status.cancel_reason) == ("cancelled", "requested")
    assert kinds(runtime.follow("t")) == ["RunQueued", "RunCancelled", "Cancelled"]


def test_a_stop_reaches_the_worker_that_takes_over_at_that_moment(store, runtime):
    def take_over():
        store.commit(dead, Write(release=True))
        working.append(in_thread(runtime.work, "t"))
        gate.wait()

    def wait_for_stop(query, ctx):
        gate.reached.set()
        ctx.sleep(20)
        return "not stopped"

    gate, working = Gate(), []
    doing(runtime, wait_for_stop)
    dead = store.claim("t", None, 30, create=False)
    tap(store, "request_cancel", before=take_over)
    assert runtime.cancel("t")
    assert working[0]().state == "cancelled"


def test_a_turn_whose_tool_exits_its_worker_each_time_fails(runtime):
    doing(runtime, lambda query, ctx: sys.exit(2))
    for _ in range(MAX_CRASHES):
        with pytest.raises(SystemExit):
            runtime.work("t")
    assert runtime.work("t").state == "failed"
    assert isinstance(list(runtime.follow("t"))[-1].cause, ClaimLostError)
