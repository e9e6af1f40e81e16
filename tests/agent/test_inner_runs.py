"""An agent that a tool invokes counts towards the outer run."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

from agents_sync import (
    Agent,
    Answer,
    Budget,
    BudgetExceededError,
    ModelCallCompleted,
    ProviderError,
    RunSuspendedError,
    Usage,
    tool,
)
from agents_sync.model import Price
from agents_sync.testing import ScriptedModel, call

OWN, INNER = Usage(1, 1), Usage(100, 10)


def inner(*replies, **options):
    model = ScriptedModel(*replies or [lambda request: "inner"], usage=INNER, model="inner")
    return Agent("inner", model=model, **options)


def outer(function, *later, **options):
    model = ScriptedModel(call("work"), *later or ["outer"], usage=OWN)
    tools = [tool(function, name="work"), tool(lambda: "", name="pay", needs_approval=True)]
    return Agent("outer", model=model, tools=tools, **options)


def usage_of(session):
    session.result()
    return session.usage


async def awaited() -> str:
    return await inner().ainvoke("go")


def in_a_pool() -> str:
    with ThreadPoolExecutor() as pool:
        return pool.submit(copy_context().run, inner().invoke, "go").result()


@pytest.mark.parametrize(
    "work",
    [
        lambda: inner().invoke("go"),
        lambda: "".join(inner().session("go").iter_text()),
        tool(lambda: inner().invoke("go"), timeout=60),
        awaited,
        in_a_pool,
    ],
    ids=["invoke", "session", "timed", "awaited", "pool"],
)
def test_its_usage_is_the_outer_runs_too(work):
    assert usage_of(outer(work).session("go")) == Usage(102, 12)
    with pytest.raises(BudgetExceededError, match="max_tokens"):
        asyncio.run((agent := outer(work, budget=Budget(max_tokens=111))).ainvoke("go"))
    assert len(agent.model.requests) == 1


def test_each_call_counts_once_at_every_depth_and_the_inner_run_keeps_its_own():
    middle = outer(lambda: inner().invoke("go")).session("go")
    assert usage_of(outer(lambda: middle.result()).session("go")) == Usage(104, 14)
    assert middle.usage == Usage(102, 12)


def test_it_counts_only_against_the_member_whose_tool_it_was():
    frugal = outer(lambda: "nothing", budget=Budget(max_tokens=4))
    assert usage_of((outer(awaited) | frugal).session("go")) == Usage(104, 14)


def test_a_run_that_a_listener_starts_is_not_counted():
    session = outer(lambda: "nothing").stream("go", lambda event: inner().invoke("go"))
    assert usage_of(session) == Usage(2, 2)


def test_the_log_names_the_inner_run(runtime):
    session = inner().session("go")
    outer(lambda: session.result(), runtime=runtime).invoke("go", thread_id="t")
    calls = [event for event in runtime.events("t") if isinstance(event, ModelCallCompleted)]
    assert [(each.model, each.inner_run_id) for each in calls] == [
        ("scripted", None),
        ("inner", session.run_id),
        ("scripted", None),
    ]


def test_it_still_counts_after_recovery_and_after_an_approval(runtime):
    agent = outer(awaited, ProviderError("Down."), call("pay"), "outer", runtime=runtime)
    with pytest.raises(ProviderError):
        agent.invoke("go", thread_id="t")
    with pytest.raises(RunSuspendedError) as caught:
        agent.recover("t")
    session = agent.resume_session("t", [Answer.approve(caught.value.pending[0].id)])
    assert usage_of(session) == Usage(103, 13)


def test_recovery_does_not_get_round_the_budget(runtime):
    agent = outer(awaited, budget=Budget(max_tokens=50), runtime=runtime)
    with pytest.raises(BudgetExceededError):
        agent.invoke("go", thread_id="t")
    with pytest.raises(BudgetExceededError):
        agent.recover("t")
    assert len(agent.model.requests) == 1


def test_what_a_failed_tool_spent_is_kept(runtime):
    failures = [KeyError()]

    def work() -> str:
        answer = inner().invoke("go")
        if failures:
            raise failures.pop()
        return answer

    agent = outer(work, runtime=runtime)
    with pytest.raises(KeyError):
        agent.invoke("go", thread_id="t")
    assert usage_of(agent.recover_session("t")) == Usage(202, 22)


@pytest.mark.parametrize("limit", ["max_tokens", "max_cost"])
@pytest.mark.parametrize("spender", ["itself", "subagent", "invoked"])
def test_a_budget_counts_an_estimate_if_the_provider_reports_no_usage(runtime, limit, spender):
    def priced(*replies):
        model = ScriptedModel(*replies)
        model.price = Price(input=1e6, output=1e6)
        return model

    essay = "word " * 4000
    writer = Agent("writer", model=priced(essay))

    def ask() -> None:
        if spender == "invoked":
            writer.invoke("Write.")

    def reply(request):
        if spender == "subagent":
            return call(request.tools[0].name, task="Write.")
        return [essay if spender == "itself" else "Asking.", call("ask")]

    helpers = {"subagents": [writer]} if spender == "subagent" else {"tools": [ask]}
    model = priced(reply)
    agent = Agent("a", model=model, budget=Budget(**{limit: 1000}), runtime=runtime, **helpers)
    with pytest.raises(BudgetExceededError, match=limit):
        agent.invoke("Go.", thread_id="t")
    with pytest.raises(BudgetExceededError, match=limit):
        agent.recover("t")
    assert len(model.requests) == 1
