"""Limits refuse what is past them, and nothing else."""

import gc
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

import pytest

from agents_sync import (
    Agent,
    Answer,
    Budget,
    BudgetExceededError,
    ConfigurationError,
    Limit,
    LimitExceededError,
    Message,
    Middleware,
    Price,
    RunSuspendedError,
    Runtime,
    StoreError,
    Summarize,
    ThreadBusyError,
    ThreadStateError,
    Usage,
    tool,
)
from agents_sync.model import LlmRequest, sizes
from agents_sync.store import MemoryStore
from agents_sync.testing import ScriptedModel, call
from support.provider_server import Finish
from support.stored import raising, tap
from support.waiting import PATIENCE, wait_until

#: Each call costs 1.
PRICED = {"usage": Usage(10, 100), "price": Price(input=0, output=10_000)}


def priced(*replies):
    return ScriptedModel(*replies or [lambda request: "ok"], **PRICED)


def spent(runtime, **scope):
    return sum(row.cost for row in runtime.usage(**scope or {"all_tenants": True}))


def look() -> str:
    return "Seen."


def held_agent(runtime):
    """An agent whose model waits for `go` if it is asked to wait, and that event."""
    go = threading.Event()
    model = priced(lambda request: [go, "ok"] if request.messages[-1].text == "wait" else "ok")
    return Agent("a", model=model, runtime=runtime), go


@pytest.mark.parametrize(
    "cap", [{"cost": 2}, {"cost": Decimal("1.5")}, {"tokens": 220}, {"turns": 2}]
)
@pytest.mark.parametrize("stored", [True, False])
def test_a_turn_past_a_cap_is_refused_and_leaves_nothing(limited, cap, stored):
    limit = Limit(**cap, per="day", message="Come back tomorrow.")
    runtime, model = limited(limit), priced()
    agent = Agent("a", model=model, runtime=runtime)

    def ask(name, tenant_id="acme"):
        return agent.invoke("Hi", thread_id=name if stored else None, tenant_id=tenant_id)

    assert ask("one") == ask("two") == "ok"
    with pytest.raises(LimitExceededError, match="tenant has reached") as raised:
        ask("three")
    error, today = (
        raised.value,
        datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0),
    )
    assert (error.limit, error.message) == (limit, "Come back tomorrow.")
    assert error.retry_at == today + timedelta(days=1)
    assert pickle.loads(pickle.dumps(error)).retry_at == error.retry_at
    assert len(model.requests) == 2
    assert len(runtime.threads(tenant_id="acme")) == 2 * stored
    assert ask("four", "other") == "ok"


def test_an_amount_may_depend_on_the_tenant_and_the_user(limited):
    plans = {("acme", "ann"): 1, ("acme", "bob"): None, ("acme", None): 0}
    limit = Limit(turns=lambda tenant_id, user_id: plans[tenant_id, user_id], per="hour", by="user")
    agent = Agent("a", model=priced(), runtime=limited(limit))
    for user_id in ("ann", "bob", "bob"):
        agent.invoke("Hi", thread_id=user_id, tenant_id="acme", user_id=user_id)
    for turn in ({"thread_id": "ann"}, {"user_id": "ann"}, {}):  # Staff in Ann's conversation too.
        with pytest.raises(LimitExceededError, match="user has reached"):
            agent.invoke("Hi", tenant_id="acme", **turn)


def test_runs_with_no_tenant_share_one_allowance(limited):
    agent = Agent("a", model=priced(), runtime=limited(Limit(cost=2, per="month")))
    agent.invoke("Hi")
    agent.invoke("Hi", thread_id="t")
    with pytest.raises(LimitExceededError):
        agent.invoke("Hi")


def test_a_turn_under_way_fails_before_its_next_call_and_can_be_recovered(limited):
    plan = {"acme": 1}
    runtime = limited(Limit(cost=lambda tenant_id: plan[tenant_id], per="month", message="Pay."))
    model = priced(call("look"), "Done.")
    agent = Agent("a", model=model, tools=[look], runtime=runtime)
    with pytest.raises(LimitExceededError) as raised:
        agent.invoke("Hi", thread_id="t", tenant_id="acme")
    assert len(model.requests) == 1
    told = list(runtime.follow("t", tenant_id="acme"))[-1].cause
    assert (told.message, told.retry_at) == ("Pay.", raised.value.retry_at)
    plan["acme"] = 5
    assert agent.recover("t", tenant_id="acme") == "Done."
    assert spent(runtime) == 2


def test_a_user_pays_for_an_inner_run_whose_conversation_has_no_user(limited):
    runtime = limited(Limit(cost=3, per="day", by="user"))
    inner = Agent("inner", model=priced(), runtime=runtime)

    def research() -> str:
        return "".join([inner.invoke("x", thread_id=f"inner {number}") for number in range(5)])

    agent = Agent("a", model=priced(call("research"), "ok"), tools=[research], runtime=runtime)
    with pytest.raises(LimitExceededError):
        agent.invoke("Hi", thread_id="t", user_id="ann")
    assert [(row.user_id, row.cost) for row in runtime.usage(by=["user"])] == [("ann", 3)]


@pytest.mark.parametrize("by", ["tenant", "user"])
def test_a_turn_that_is_reassigned_midway_stays_under_its_first_owners_cap(limited, by):
    def sign_in() -> None:
        if len(agent.model.requests) == 1:
            runtime.reassign("t", tenant_id="acme", **{f"to_{by}": "new"})

    runtime = limited(Limit(cost=3, per="day", by=by))
    model = priced(*[call("sign_in")] * 5, "ok")
    agent = Agent("a", model=model, tools=[sign_in], runtime=runtime)
    with pytest.raises(LimitExceededError):
        agent.invoke("Hi", thread_id="t", tenant_id="acme", user_id="guest")
    assert spent(runtime) == spent(runtime, tenant_id="acme", user_id="guest") == 3


def test_only_new_turns_count(limited):
    @tool(needs_approval=True)
    def pay() -> str:
        return inner.invoke("Check.", tenant_id="acme")

    runtime = limited(Limit(turns=1, per="day"), Limit(running=1))
    inner = Agent("inner", model=priced(), runtime=runtime)
    agent = Agent("a", model=priced(call("pay"), "Paid."), tools=[pay], runtime=runtime)
    turn = {"thread_id": "t", "tenant_id": "acme", "request_id": "r"}
    with pytest.raises(RunSuspendedError) as raised:
        agent.invoke("Pay.", **turn)
    assert (
        agent.resume("t", [Answer.approve(raised.value.pending[0].id)], tenant_id="acme") == "Paid."
    )
    assert agent.invoke("Pay.", **turn) == "Paid."
    assert spent(runtime, tenant_id="acme", thread_id="t") == 3


def test_a_turn_that_loses_the_race_for_its_conversation_is_not_counted():
    class Busy(MemoryStore):
        def claim(self, thread_id, *args, **options):
            if thread_id == "busy":
                raise ThreadBusyError("Another run was first.")
            return super().claim(thread_id, *args, **options)

    with Runtime(Busy(), limits=[Limit(turns=1, per="day"), Limit(running=1)]) as runtime:
        agent = Agent("a", model=priced(), runtime=runtime)
        with pytest.raises(ThreadBusyError):
            agent.invoke("Hi", thread_id="busy")
        assert agent.invoke("Hi", thread_id="free") == "ok"


def test_a_call_that_only_reservations_hold_back_waits_for_them(limited):
    agent, go = held_agent(limited(Limit(cost=3, per="day")))
    first = agent.stream("wait", thread_id="first")
    wait_until(lambda: agent.model.requests)
    second, third = agent.stream("Hi", thread_id="second"), agent.stream("Hi", thread_id="third")
    with pytest.raises(TimeoutError):
        second.result(timeout=0.1)
    third.cancel()
    assert (third.status, len(agent.model.requests)) == ("cancelled", 1)
    go.set()
    assert first.result() == second.result() == "ok"


def test_once_a_call_has_outgrown_its_estimate_later_ones_reserve_as_much():
    class Noting(MemoryStore):
        def reserve(self, reservation, caps):
            reserved.extend([reservation.cost] if reservation.cost else [])
            return super().reserve(reservation, caps)

    reserved, usage, price = [], Usage(500_000, 100_000, web_searches=3), Price(1, 5)
    with Runtime(Noting(), limits=[Limit(cost=100, per="month")]) as runtime:
        agent = Agent("a", model=ScriptedModel("1", "2", usage=usage, price=price), runtime=runtime)
        for _ in range(2):
            agent.invoke("Hi")
    assert reserved[0] < reserved[1] == price.of(usage)


def test_a_check_does_not_measure_the_history_or_the_tools_again(monkeypatch):
    def counted(text):
        measured.append(text)
        return len(text)

    measured = []
    for module in ("sizes", "client"):
        monkeypatch.setattr(f"agents_sync.model.{module}.text_tokens", counted)
    with Runtime("memory://", limits=[Limit(cost=1e9, per="month")]) as runtime:
        agent = Agent("a", model=priced(), tools=[look], runtime=runtime)
        for number in range(30):
            measured.clear()
            agent.invoke(f"Turn {number}.", thread_id="t")
    assert "Turn 29." in measured
    assert not any("Turn 0." in text or "look" in text for text in measured)


def test_a_remembered_size_is_right_and_goes_with_its_messages(monkeypatch):
    monkeypatch.setattr(sizes, "_blocks", remembered := {})
    messages = [Message.user("x" * 40) for _ in range(70)]
    assert sizes.tokens(messages) == sizes.tokens(messages) == 70 * 14
    messages[40] = Message.user("x" * 80)
    assert sizes.tokens(messages) == 70 * 14 + 10
    assert len(remembered) == 2
    messages.clear()
    assert not remembered


def test_a_reservation_outlasts_its_lease_while_its_process_lives(limited):
    agent, go = held_agent(limited(Limit(running=1), lease=0.6))
    first = agent.stream("wait")
    with pytest.raises(TimeoutError):
        first.result(timeout=1)
    with pytest.raises(LimitExceededError):
        agent.invoke("Hi")
    go.set()
    first.result()


def test_calls_of_guardrails_summaries_and_inner_runs_never_wait_for_their_own_turn(limited):
    runtime = limited(Limit(cost=20, per="day"))  # One reservation takes all of it.
    inner = Agent("inner", model=priced(), runtime=runtime)

    def moderate(text, ctx):
        ctx.accounted(priced()).chat(LlmRequest((Message.user(text),)))
        with ThreadPoolExecutor() as pool:
            pool.submit(inner.invoke, text, tenant_id="acme").result(PATIENCE)

    agent = Agent(
        "a",
        model=priced(),
        output_guardrails=[moderate],
        compaction=Summarize(100),
        runtime=runtime,
    )
    with pytest.raises(LimitExceededError):
        for _ in range(20):
            agent.invoke("word " * 50, thread_id="t", tenant_id="acme")
    assert spent(runtime) == 20


def test_a_call_inside_an_open_call_is_refused_if_it_would_wait_for_that(limited):
    def nested(text, ctx):
        client, request = ctx.accounted(priced()), LlmRequest((Message.user(text),))
        for _ in client.chat_stream(request):
            client.chat(request)

    runtime = limited(Limit(cost=5, per="day"))
    with pytest.raises(LimitExceededError):
        Agent("a", model=priced(), input_guardrails=[nested], runtime=runtime).invoke("Hi")


def read_and_raise(ctx):
    """The error's traceback keeps the stream, which has begun and is never finished."""
    stream = ctx.accounted(priced()).chat_stream(LlmRequest((Message.user("Hi"),)))
    next(stream)
    raise ValueError("Enough.")


def test_a_stream_that_a_failed_task_leaves_unread_holds_no_reservation(limited):
    runtime = limited(Limit(cost=5, per="day"))
    guardrails = [lambda text, ctx: read_and_raise(ctx)]
    with pytest.raises(ValueError, match="Enough") as _kept:
        Agent("a", model=priced(), input_guardrails=guardrails, runtime=runtime).invoke("Hi")
    assert [row.estimated_calls for row in wait_until(runtime.usage)] == [1]
    assert Agent("b", model=priced(), runtime=runtime).invoke("Hi") == "ok"


def test_a_stream_that_is_left_unread_outside_any_task_ends_when_it_is_collected(tmp_path):
    class Reader(Middleware):
        def wrap_turn(self, ctx, input, call_next):
            read_and_raise(ctx)

    with Runtime(f"sqlite:///{tmp_path}/runs.db", limits=[Limit(cost=5, per="day")]) as runtime:
        with suppress(ValueError):
            Agent("a", model=priced(), middleware=[Reader()], runtime=runtime).invoke("Hi")
        runtime._store._write(lambda db: gc.collect())  # The collector may run at any point.
        assert Agent("b", model=priced(), runtime=runtime).invoke("Hi") == "ok"


# Turns at once


@pytest.mark.parametrize("thread_id", ["t", None])
def test_a_place_is_held_until_its_turn_ends(limited, thread_id):
    agent, _ = held_agent(limited(Limit(running=1)))
    first = agent.stream("wait", thread_id=thread_id, tenant_id="acme")
    with pytest.raises(LimitExceededError, match="running=1") as raised:
        agent.invoke("Hi", thread_id="other", tenant_id="acme")
    assert raised.value.retry_at is None
    assert agent.invoke("Hi", tenant_id="quiet") == "ok"
    first.cancel()
    assert agent.invoke("Hi", thread_id="other", tenant_id="acme") == "ok"
    assert agent.invoke("Hi", tenant_id="acme") == "ok"


def test_a_second_ctrl_c_leaves_no_place_taken_and_no_call_uncounted(limited):
    def interrupt(answer):
        tap(runtime._store, "commit", before=raising(KeyboardInterrupt()))
        raise KeyboardInterrupt

    runtime = limited(Limit(running=1), Limit(cost=3, per="day"))
    agent = Agent("a", model=priced(), output_guardrails=[interrupt], runtime=runtime)
    with pytest.raises(KeyboardInterrupt):
        agent.invoke("Hi", thread_id="t")
    assert wait_until(lambda: spent(runtime)) == 1
    assert Agent("b", model=priced(), runtime=runtime).invoke("Hi") == "ok"


@pytest.mark.parametrize(
    "limits",
    [
        [Limit(running=2)],
        [Limit(running=2, by="user")],
        [Limit(running=3), Limit(running=2, by="user")],
    ],
    ids=["tenant", "user", "both"],
)
def test_one_tenants_backlog_does_not_delay_another(limited, limits):
    with ThreadPoolExecutor(4) as workers:
        runtime = limited(*limits, queue=lambda *ids: workers.submit(runtime.work, *ids))
        agent, go = held_agent(runtime)
        runtime.register(agent)
        try:
            for number in range(30):
                agent.submit("wait", thread_id=f"n{number}", tenant_id="noisy", user_id="ann")
            agent.submit("Hi", thread_id="q", tenant_id="quiet")
            assert list(runtime.follow("q", tenant_id="quiet"))[-1].output == "ok"
            wait_until(lambda: len(agent.model.requests) >= 3)
            assert len(runtime.threads(tenant_id="noisy", state="queued")) == 28
        finally:
            go.set()
        wait_until(lambda: len(runtime.threads(tenant_id="noisy", state="completed")) == 30)
        runtime.close()


def test_a_submitted_turn_is_counted_when_it_is_submitted(limited):
    runtime = limited(Limit(turns=1, per="hour"))
    runtime.register(agent := Agent("a", model=priced(), runtime=runtime))
    agent.submit("Hi", thread_id="one")
    with pytest.raises(LimitExceededError):
        agent.submit("Hi", thread_id="two")
    assert runtime.work("one").state == "completed"
    assert [each.thread_id for each in runtime.threads()] == ["one"]


# A store that is down


class Flaky(MemoryStore):
    is_down = False

    def reserve(self, *args):
        self._check()
        return super().reserve(*args)

    def record_usage(self, *args, **options):
        self._check()
        return super().record_usage(*args, **options)

    def _check(self):
        if self.is_down:
            raise StoreError("Down.")


def test_while_the_store_is_down_no_capped_call_goes_out_and_none_is_forgotten():
    store = Flaky()
    model = priced([lambda: setattr(store, "is_down", True), call("look")], "Done.")
    with Runtime(store, limits=[Limit(cost=1000, per="day")], lease=0.2) as runtime:
        agent = Agent("a", model=model, tools=[look], runtime=runtime)
        for _ in range(2):
            with pytest.raises(StoreError):
                agent.invoke("Hi")
        assert len(model.requests) == 1
        store.is_down = False
        assert wait_until(lambda: spent(runtime)) == 1


def test_a_charge_that_the_store_refuses_holds_up_only_its_own_tenant():
    class Picky(MemoryStore):
        refuses = {"odd", "other"}

        def record_usage(self, rows, **options):
            if any(row.tenant_id in self.refuses for row in rows):
                raise StoreError("Refused.")
            return super().record_usage(rows, **options)

    with Runtime(Picky(), limits=[Limit(cost=1000, per="day")], lease=0.2) as runtime:
        agent = Agent("a", model=priced(), runtime=runtime)
        for tenant_id in ("odd", "other", "acme"):
            assert agent.invoke("Hi", tenant_id=tenant_id) == "ok"
        with pytest.raises(StoreError):
            agent.invoke("Hi", tenant_id="odd")
        Picky.refuses = {"odd"}
        assert wait_until(lambda: spent(runtime, tenant_id="other")) == 1


# Prices


def test_under_a_cost_limit_a_client_with_no_price_has_its_list_price(provider_server):
    provider_server.reply("Hello.", Finish(1000, 50))
    model = provider_server.client("anthropic", model="claude-sonnet-4-6")
    with Runtime("memory://", limits=[Limit(cost=5, per="day")]) as runtime:
        session = Agent("a", model=model, runtime=runtime).session("Hi")
        session.result()
        assert session.cost == spent(runtime) == pytest.approx((1000 * 3 + 50 * 15) / 1e6)


def test_an_accounted_client_has_the_list_price_of_the_one_that_it_wraps(provider_server):
    def ask(text, ctx):
        inner = Agent("inner", model=ctx.accounted(model), budget=Budget(max_cost=5))
        return inner.invoke(text)

    provider_server.reply("Hello.", Finish(1000, 50))
    model = provider_server.client("anthropic", model="claude-sonnet-4-6")
    assert Agent("a", model=priced(), input_guardrails=[ask]).invoke("Hi") == "ok"


@pytest.mark.parametrize(
    "options", [{"limits": [Limit(cost=5, per="day")]}, {"budget": Budget(max_cost=5)}]
)
def test_a_cost_limit_refuses_a_model_whose_price_is_unknown(options):
    model = ScriptedModel("ok")
    with Runtime("memory://", limits=options.get("limits", ())) as runtime:
        agent = Agent("a", model=model, budget=options.get("budget"), runtime=runtime)
        with pytest.raises(ConfigurationError, match="no known price"):
            agent.invoke("Hi")
    assert not model.requests


def test_a_budget_of_cost_stops_a_subagents_calls_too():
    worker = Agent("worker", model=priced(lambda request: call("look")), tools=[look])
    model = priced(call("worker", task="Look."))
    session = Agent("a", model=model, subagents=[worker], budget=Budget(max_cost=3)).session("Hi")
    assert session.cost is None
    with pytest.raises(BudgetExceededError) as raised:
        session.result()
    assert (raised.value.limit, session.cost) == ("max_cost", 3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Limit, "takes one of"),
        (lambda: Limit(cost=1, turns=1, per="day"), "takes one of"),
        (lambda: Limit(cost=1), "needs per="),
        (lambda: Limit(cost=1, per="week"), "needs per="),
        (lambda: Limit(running=1, per="day"), "no per="),
        (lambda: Limit(running=1, by="team"), "'tenant' or 'user'"),
        (lambda: Limit(cost="5", per="day"), "number from 0"),
        (lambda: Limit(cost=float("nan"), per="day"), "number from 0"),
        (lambda: Limit(running=lambda tenant_id: 1, by="user"), "tenant_id, user_id"),
        (lambda: Runtime(limits=[Limit(running=1)]), "need one"),
        (lambda: Runtime("memory://", limits=Limit(running=1)), "must be a list"),
        (lambda: Price(input=float("nan"), output=1), "floats from 0"),
        (lambda: Price(input=1, output=1, cached_input=-1), "floats from 0"),
        (lambda: Budget(max_cost=-1), "number from 0"),
    ],
)
def test_mistakes_are_refused_at_construction(build, message):
    with pytest.raises(ConfigurationError, match=message):
        build()


# What counts as a turn


def turns_left(agent):
    """Use up the tenant's turns, and return how many there were."""
    for count in itertools.count():
        try:
            agent.invoke("Hi")
        except LimitExceededError:
            return count


@pytest.mark.parametrize(
    "send",
    [
        lambda agent, session: session.steer("More."),
        lambda agent, session: agent.submit("More.", thread_id="t", if_busy="steer"),
        lambda agent, session: agent.submit("More.", thread_id="t", if_busy="queue"),
        lambda agent, session: agent.submit("More.", thread_id="t", after=timedelta()),
    ],
    ids=["session", "steer", "queue", "timer"],
)
def test_a_message_for_a_busy_conversation_counts_once_and_can_be_refused(limited, send):
    plan = [2]
    runtime = limited(Limit(turns=lambda tenant_id: plan[0], per="month"))
    agent, go = held_agent(runtime)
    runtime.register(agent)
    session = agent.stream("wait", thread_id="t")
    wait_until(lambda: agent.model.requests)
    assert send(agent, session)
    with pytest.raises(LimitExceededError):
        send(agent, session)
    go.set()
    session.result()
    runtime.sweep()
    assert [each.text for each in runtime.history("t")].count("More.") == 1
    plan[0] = 3
    assert turns_left(agent) == 1


def test_a_regeneration_and_an_edit_count_and_a_refused_one_leaves_the_answer(limited):
    runtime = limited(Limit(turns=3, per="month"))
    agent = Agent("a", model=priced("One.", "Two.", "Three."), runtime=runtime)
    agent.invoke("Hi", thread_id="t")
    agent.regenerate("t")
    agent.invoke("Hello", thread_id="t", keep_turns=0)
    with pytest.raises(LimitExceededError):
        agent.regenerate("t")
    with pytest.raises(LimitExceededError):
        agent.invoke("Hey", thread_id="t", keep_turns=0)
    assert [each.text for each in runtime.history("t")] == ["Hello", "Three."]


def test_a_request_that_is_refused_for_another_reason_is_not_counted(limited, monkeypatch):
    monkeypatch.setattr("agents_sync.conversations.inbox.MAX_OWN_ITEMS", 0)
    agent = Agent("a", model=priced(), runtime=limited(Limit(turns=3, per="month")))
    agent.invoke("Hi", thread_id="t")
    with pytest.raises(ThreadStateError, match="moved on"):
        agent.invoke("Hi", thread_id="t", last_seen="an-earlier-message")
    with pytest.raises(ThreadBusyError, match="no room"):
        agent.submit("Hi", thread_id="t", after=timedelta(days=1))
    assert turns_left(agent) == 2


@pytest.mark.parametrize(("method", "after"), [("claim", None), ("write_inbox", timedelta(1))])
def test_a_request_that_races_with_its_own_repeat_counts_once(limited, method, after):
    runtime = limited(Limit(turns=4, per="month"))
    agent = Agent("a", model=priced(), runtime=runtime)
    agent.invoke("Hi", thread_id="t")
    send = partial(agent.submit, "Again", thread_id="t", request_id="r", after=after)
    tap(runtime._store, method, before=send)
    assert send() == "r"
    assert turns_left(agent) == 2


def test_a_steer_that_comes_too_late_to_join_is_not_counted(limited):
    def slow(text):
        if text == "Late.":
            go.set()
            session.result()

    agent, go = held_agent(limited(Limit(turns=3, per="month")))
    session = agent.replace(input_guardrails=[slow]).stream("wait", thread_id="t")
    wait_until(lambda: agent.model.requests)
    assert not session.steer("Late.")
    assert turns_left(agent) == 2
