"""`override`, and copies of runnables."""

import asyncio
import copy
import threading

import pytest

from agents_sync import (
    Agent,
    ConfigurationError,
    Fallback,
    Graph,
    ProviderError,
    Runnable,
    Runtime,
    UsageError,
)
from agents_sync.providers import OpenAIClient
from agents_sync.testing import ScriptedModel, call
from compat_tests.compositions import OPERATORS, AgentPlan, At, OwnPlan, World
from support.consumers import in_thread
from support.waiting import PATIENCE


def always(text):
    return ScriptedModel(lambda request: text)


@pytest.fixture
def agent():
    return Agent("a", model=always("own"))


def test_it_stands_in_for_a_fallbacks_models_too():
    agent = Agent(
        "a", model=ScriptedModel(ProviderError("Down.")), middleware=[Fallback(always("spare"))]
    )
    with agent.override(model=ScriptedModel(ProviderError("Down."), "the test's")):
        assert agent.invoke("go") == "the test's"
    assert agent.invoke("go") == "spare"


def test_the_innermost_wins_and_each_is_undone_even_by_an_error(agent, runtime):
    with agent.override(model=always("outer"), runtime=runtime):
        with pytest.raises(KeyError), agent.override(model=always("inner")):
            assert agent.invoke("go", thread_id="t") == "inner"
            raise KeyError
        assert agent.invoke("go") == "outer"
    assert agent.invoke("go") == "own"
    assert runtime.status("t").output == "inner" and agent.runtime is not runtime


def test_it_touches_only_the_runnable_and_its_members(agent):
    first = Agent("a", model=(model := always("first")))
    with agent.override(model=always("swapped")):
        assert (first | agent).invoke("go") == "swapped"
    assert len(model.requests) == 1


def test_it_reaches_handoff_targets_in_a_cycle():
    desk = Agent("desk", model=ScriptedModel(), handoffs=[lambda: billing])
    billing = Agent("billing", model=lambda ctx: 1 / 0, handoffs=[desk])
    with desk.override(model=ScriptedModel(call("transfer_to_billing"), "Paid.")):
        assert desk.invoke("go") == "Paid."


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda each: each.with_runtime(Runtime())]
)
@pytest.mark.parametrize("composed", [False, True])
def test_it_reaches_copies(agent, runtime, clone, composed):
    original = agent | agent if composed else agent
    other = clone(original.with_runtime(Runtime()))
    with original.override(model=always("swapped"), runtime=runtime):
        assert other.invoke("go", thread_id="t") == "swapped"
    assert runtime.status("t").output == "swapped"


def test_threads_and_tasks_each_have_their_own(agent):
    together = threading.Barrier(3)

    def in_a_test(text):
        with agent.override(model=always(text)):
            together.wait(PATIENCE)
            answer = agent.session("go").result()
            together.wait(PATIENCE)
            return answer

    async def in_a_task(text):
        with agent.override(model=always(text)):
            await asyncio.sleep(0)
            return await agent.ainvoke("go")

    async def tasks():
        return await asyncio.gather(*map(in_a_task, "xy"))

    results = [in_thread(in_a_test, text) for text in "xy"]
    together.wait(PATIENCE)
    assert agent.invoke("go") == "own"
    together.wait(PATIENCE)
    assert [result() for result in results] == asyncio.run(tasks()) == ["x", "y"]


def test_a_run_that_began_in_the_block_keeps_it_to_its_end(agent):
    go = threading.Event()
    with (root := agent | agent).override(model=ScriptedModel([go, "first"], "second")):
        session = root.stream("go")
    go.set()
    assert session.result() == "second"


@pytest.mark.parametrize("options", [{"model": object()}, {"runtime": "memory://"}])
def test_a_wrong_value_is_refused_at_once(agent, options):
    with pytest.raises(ConfigurationError):
        agent.override(**options)


@pytest.mark.parametrize(
    "operator", [each for each in OPERATORS if each is not OwnPlan], ids=lambda kind: str(kind())
)
def test_a_deep_copy_of_any_composition_runs_in_the_same_runtime(operator, runtime):
    plan = operator(AgentPlan(), AgentPlan())
    root = plan.build(World(), "root").with_runtime(runtime)
    root.invoke("hello")
    other = copy.deepcopy({"held": root})["held"]
    assert other.invoke("hello", thread_id="t") == plan.expect(At(), "hello")[0]
    assert runtime.status("t").state == "completed"


def test_a_deep_copy_of_a_users_runnable_has_its_own_attributes():
    class Custom(Runnable):
        def __init__(self):
            super().__init__("custom")
            self.client = OpenAIClient("m", base_url="https://127.0.0.1:1/v1", api_key="")
            self.notes = []

        def run(self, ctx, input):
            return input

    root = Custom() | Custom()
    other = copy.deepcopy(root)
    other.members[0].notes.append("changed")
    assert (other.invoke("same"), root.members[0].notes) == ("same", [])


def test_another_store_keeps_the_runtimes_policy_and_is_closed_afterwards():
    queued = []
    with Runtime(
        "memory://",
        input_guardrails=[lambda text: text.upper()],
        queue=lambda *ids: queued.append(ids),
    ) as own:
        agent = Agent("a", model=ScriptedModel(), runtime=own)
        own.register(agent)
        with agent.override(model=always("Hi."), store="memory://"):
            runtime = agent.runtime
            agent.submit("go", thread_id="t")
            assert runtime.work("t").output == "Hi."
            assert runtime.history("t")[0].text == "GO"
        assert (agent.runtime, own.threads(), queued) == (own, [], [])
    with pytest.raises(UsageError, match="closed"):
        agent.with_runtime(runtime).invoke("go")


def test_a_store_that_is_no_url_is_refused_at_once(agent, runtime):
    with pytest.raises(ConfigurationError, match="store is a URL"):
        agent.override(store=runtime)


def test_it_reaches_an_agent_that_a_graphs_function_runs(agent):
    graph = Graph(str, {"draft": lambda text, ctx: ctx.run(agent, text)})
    with graph.override(model=always("swapped")):
        assert (graph.invoke("go"), agent.invoke("go")) == ("swapped", "own")
        with agent.override(model=always("its own override")):
            assert graph.invoke("go") == "its own override"
