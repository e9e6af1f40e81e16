"""A follower who joins a run of its own runtime late. This needs no relay."""

import pytest

from agents_sync import Agent, DurableEvent, LiveGap, Runtime, Skill, ToolExecuted
from agents_sync.streaming import tape
from agents_sync.testing import ScriptedModel, call
from support.consumers import Gate, numbers, texts
from support.processes import run_python


def look_up() -> str:
    """Look something up."""
    return "found"


@pytest.fixture
def runtime():
    with Runtime("memory://") as runtime:
        yield runtime


def join_late(agent, gate, **options):
    """What the run's own consumer got, and what a follower got who joined at the gate."""
    with gate:
        session, own = agent.session("go", thread_id="t"), []
        session.subscribe(own.append, overflow="block")
        session.start()
        gate.wait()
        late = agent.runtime.follow("t", **options)
    session.result()
    return own, list(late)


def test_it_gets_every_event_so_far_in_its_place(runtime):
    gate = Gate()
    model = ScriptedModel(["Let ", "me see.", call("look_up")], [*numbers(3000), gate, "done"])
    own, late = join_late(Agent("a", model=model, tools=[look_up], runtime=runtime), gate)
    assert late == own
    assert len(texts(late)) == 3003


def test_after_seq_leaves_out_the_live_events_before_that_event(runtime):
    gate = Gate()
    model = ScriptedModel(["Let me see.", call("look_up")], ["It ", gate, "is."])
    agent = Agent("a", model=model, tools=[look_up], runtime=runtime)
    own, late = join_late(agent, gate, after_seq=3)
    last = next(e for e in own if isinstance(e, DurableEvent) and e.seq == 3)
    assert isinstance(last, ToolExecuted)
    assert late == own[own.index(last) + 1 :]


def test_what_is_no_longer_kept_is_a_counted_gap(runtime, monkeypatch):
    monkeypatch.setattr(tape, "GROUPS", 5)
    gate = Gate()

    def chatty(query, ctx):
        for number in range(20):
            ctx.progress("app.step", 1, number)
        gate()
        return "done"

    agent = Agent("a", skills=[Skill("s", implemented_by=chatty)], runtime=runtime)
    own, late = join_late(agent, gate)
    assert late == [own[0], LiveGap(dropped=16), *own[17:]]


def test_a_runtime_without_a_relay_imports_neither_redis_nor_celery():
    run_python("""
        import sys
        from agents_sync import Agent, Runtime
        from agents_sync.testing import ScriptedModel

        runtime = Runtime("memory://")
        Agent("a", model=ScriptedModel("Hi."), runtime=runtime).invoke("Hi.", thread_id="t")
        assert list(runtime.follow("t"))[-1].output == "Hi."
        assert not {"redis", "celery", "kombu"} & sys.modules.keys()
    """)
