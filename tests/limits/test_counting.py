"""Every model call is counted once, however it ends."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest

from agents_sync import (
    Agent,
    ClaimLostError,
    Limit,
    Middleware,
    Price,
    ProviderError,
    Retry,
    RunContext,
    StoreError,
    Token,
    Usage,
)
from agents_sync.store import Cap, Reservation
from agents_sync.testing import ScriptedModel, call
from support.stored import raising, tap
from support.waiting import wait_until

PRICE = Price(input=1e6, output=1e6)


def model(*replies):
    return ScriptedModel(*replies, usage=Usage(1, 0), price=PRICE)


@pytest.fixture(params=[(), (Limit(cost=1e9, per="day"),)], ids=["unlimited", "limited"])
def runtime(request, limited):
    return limited(*request.param)


@pytest.mark.parametrize("thread_id", ["t", None])
def test_a_stopped_call_is_estimated(runtime, thread_id):
    agent = Agent("a", model=model(["x" * 400, threading.Event()]), runtime=runtime)
    session = agent.session("y" * 800, thread_id=thread_id, tenant_id="acme")
    for event in session.iter_events():
        if isinstance(event, Token):
            session.cancel()
    [row] = runtime.usage(tenant_id="acme")
    assert (row.usage, row.cost, row.estimated_calls) == (Usage(204, 100), 304, 1)


def test_a_call_that_breaks_is_estimated_but_one_that_is_refused_is_free(runtime):
    busy = ProviderError("Busy.", status=503, retryable=True)
    script = model(busy, ["x" * 400, ProviderError("Reset.")], "Whole.")
    Agent("a", model=script, middleware=[Retry(delay=0)], runtime=runtime).invoke(
        "Hi", thread_id="t"
    )
    [row] = runtime.usage()
    assert (row.usage, row.estimated_calls) == (Usage(4 + 1, 100), 1)


def test_a_reply_with_no_usage_is_estimated(runtime):
    script = ScriptedModel("x" * 400, price=PRICE)
    Agent("a", model=script, runtime=runtime).invoke("Hi", thread_id="t")
    [row] = runtime.usage()
    assert (row.usage, row.estimated_calls) == (Usage(4, 104), 1)


@pytest.mark.parametrize(
    "usage",
    [Usage(2**63), Usage(1, 10**12), Usage(-5), Usage(float("nan")), Usage(web_searches=None)],
)
def test_a_reply_with_impossible_usage_is_estimated(runtime, usage, caplog):
    script = ScriptedModel("x" * 400, usage=usage, price=PRICE)
    script._max_tokens = 2**63
    Agent("a", model=script, runtime=runtime).invoke("Hi", thread_id="t")
    Agent("a", model=model("ok"), runtime=runtime).invoke("Hi", thread_id="next")
    [row] = runtime.usage()
    assert (row.usage, row.cost, row.estimated_calls) == (Usage(4 + 1, 104), 109, 1)
    assert "estimated instead" in caplog.text


@pytest.mark.parametrize(("method", "call"), [("commit", 2), ("record_usage", 1)])
def test_a_call_counts_once_if_its_write_fails_after_committing(runtime, method, call):
    tap(runtime._store, method, after=raising(StoreError("No answer.")), call=call)
    agent = Agent("a", model=model("ok"), runtime=runtime)
    with suppress(StoreError):
        agent.invoke("Hi", thread_id="t" if method == "commit" else None, tenant_id="acme")
    wait_until(lambda: not runtime._storage.ledger._owed)
    [spent] = runtime._store.reserve(Reservation("r", "acme", None, 9), [Cap("cost", 0, "month")])
    assert [row.cost for row in runtime.usage(tenant_id="acme")] == [spent.spent] == [1]


def test_calls_count_even_if_their_conversation_is_deleted_meanwhile(runtime):
    inner = Agent("inner", model=model(lambda request: "ok"))

    def research() -> str:
        for _ in range(5):
            inner.invoke("x")
        runtime.delete_thread("t")
        return "found"

    agent = Agent("a", model=model(call("research"), "ok"), tools=[research], runtime=runtime)
    with pytest.raises(ClaimLostError):
        agent.invoke("x", thread_id="t")
    assert [(row.thread_id, row.cost) for row in runtime.usage(by=["thread"])] == [("t", 6)]


def test_a_reply_counts_even_if_its_commit_is_refused(runtime):
    def delete(answer):
        runtime.delete_thread("t")

    agent = Agent("a", model=model("ok"), output_guardrails=[delete], runtime=runtime)
    with pytest.raises(ClaimLostError):
        agent.invoke("x", thread_id="t")
    assert [row.cost for row in runtime.usage()] == [1]


def test_a_run_with_a_tenant_and_no_conversation_counts(runtime):
    Agent("a", model=model("ok"), runtime=runtime).invoke("x", tenant_id="acme", user_id="ann")
    [row] = runtime.usage(tenant_id="acme", by=["user", "thread"])
    assert (row.user_id, row.thread_id, row.cost) == ("ann", None, 1)


def test_an_inner_run_on_the_same_runtime_is_its_callers_to_pay(runtime):
    inner = Agent("inner", model=model("ok"), runtime=runtime)

    def ask() -> str:
        return inner.invoke("x")

    agent = Agent("a", model=model(call("ask"), "ok"), tools=[ask], runtime=runtime)
    agent.invoke("x", thread_id="t", tenant_id="acme")
    assert [(row.tenant_id, row.cost) for row in runtime.usage(all_tenants=True)] == [("acme", 3)]


@pytest.mark.parametrize("way", ["returns its reply", "passes it on", "wraps it twice"])
def test_a_call_counts_once_if_middleware_uses_an_accounted_client(limited, way):
    class Router(Middleware):
        def wrap_model(self, ctx, call, call_next):
            client = ctx.accounted(model("ok"))
            if way == "passes it on":
                return call_next(replace(call, client=client))
            return (ctx.accounted(client) if way == "wraps it twice" else client).chat(call.request)

    runtime = limited(Limit(cost=5, per="day"))  # One reservation takes all of it.
    agent = Agent("a", model=model(), middleware=[Router()], runtime=runtime)
    session = agent.session("x", thread_id="t")
    assert session.result() == "ok"
    assert (session.usage, [row.cost for row in runtime.usage()]) == (Usage(1), [1])


@pytest.mark.parametrize("in_a_pool", [False, True])
def test_a_call_counts_once_if_an_inner_agents_model_is_an_accounted_client(runtime, in_a_pool):
    def ask(ctx: RunContext) -> str:
        def run():
            inner = Agent("inner", model=ctx.accounted(model("ok"))).session("x")
            return f"{inner.result()} {inner.usage.input_tokens}"

        with ThreadPoolExecutor() as pool:  # A thread of the pool knows of no calling run.
            return pool.submit(run).result() if in_a_pool else run()

    script = model(call("ask"), lambda request: request.messages[-1].tool_results[0].content)
    session = Agent("a", model=script, tools=[ask], runtime=runtime).session("x", thread_id="t")
    assert session.result() == "ok 1"
    assert (session.usage, [row.cost for row in runtime.usage()]) == (Usage(3), [3])


@pytest.mark.parametrize("limits", [(), (Limit(cost=None, per="day"), Limit(running=None))])
def test_with_no_limit_a_stored_turn_makes_no_call_to_the_ledger(limited, limits):
    def look() -> str:
        return "Seen."

    runtime = limited(*limits)
    for name in ("reserve", "renew", "record_usage"):
        setattr(runtime._store, name, raising(AssertionError(name)))
    agent = Agent("a", model=model(call("look"), "ok"), tools=[look], runtime=runtime)
    assert agent.invoke("x", thread_id="t") == "ok"
    assert [row.cost for row in runtime.usage()] == [2]
    assert "agents_sync-ledger" not in [each.name for each in threading.enumerate()]
