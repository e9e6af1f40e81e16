"""Listing, naming, rewinding and deleting threads, and what they cost."""

import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

from agents_sync import (
    Agent,
    Block,
    ClaimLostError,
    GuardrailError,
    InputError,
    Price,
    ProviderError,
    RunSuspendedError,
    Runtime,
    StoreError,
    TenantMismatchError,
    ThreadBusyError,
    ThreadNotFoundError,
    ThreadStateError,
    Token,
    Usage,
    tool,
)
from agents_sync.testing import ScriptedModel, call
from support.signals import is_signal_point
from support.stored import Heard, echo, kinds, raising, tap, texts

pytest_plugins = ["support.stored"]


def ids(statuses):
    return [status.thread_id for status in statuses]


def scripted(runtime, *replies, **options):
    return Agent("a", model=ScriptedModel(*replies), runtime=runtime, **options)


def test_pages_cover_a_tenants_threads_once_each_newest_first(runtime):
    for number in range(7):
        echo(runtime).invoke("hi", thread_id=f"t{number}", tenant_id="ann")
    echo(runtime).invoke("hi", thread_id="other", tenant_id="bob")
    pages, before = [], None
    while page := runtime.threads(tenant_id="ann", limit=3, before=before):
        pages.append(ids(page))
        before = page[-1]
    assert pages == [["t6", "t5", "t4"], ["t3", "t2", "t1"], ["t0"]]
    assert runtime.threads(limit=3) == []
    everyone = runtime.threads(all_tenants=True, limit=2)
    assert [(each.thread_id, each.tenant_id) for each in everyone] == [
        ("other", "bob"),
        ("t6", "ann"),
    ]


def test_threads_are_listed_by_state(runtime):
    echo(runtime).invoke("hi", thread_id="done")
    with pytest.raises(ProviderError):
        scripted(runtime, ProviderError("Down.")).invoke("hi", thread_id="failed")
    with scripted(runtime, ["a", threading.Event()]).session("hi", thread_id="live") as session:
        next(session.observe(Token))
        listed = {s: ids(runtime.threads(state=s)) for s in ("completed", "failed", "running")}
    assert listed == {"completed": ["done"], "failed": ["failed"], "running": ["live"]}


@pytest.mark.parametrize(
    "ask",
    [
        lambda runtime: runtime.threads(state="done"),
        lambda runtime: runtime.threads(limit=0),
        lambda runtime: runtime.threads(before="t"),
        lambda runtime: runtime.threads(tenant_id="ann", all_tenants=True),
        lambda runtime: runtime.threads(all_tenants="false"),
        lambda runtime: runtime.delete_threads(),
        lambda runtime: runtime.delete_threads(all_tenants=True),
        lambda runtime: runtime.delete_threads(older_than=90),
        lambda runtime: runtime.delete_threads(older_than=timedelta(days=-90)),
        lambda runtime: runtime.usage(since="yesterday"),
        lambda runtime: runtime.rewind("t", 0),
        lambda runtime: runtime.update_thread("t", title=" \n"),
        lambda runtime: runtime.update_thread("t", title="x" * 201),
        lambda runtime: runtime.update_thread("t", title="new", metadata=[1]),
        lambda runtime: runtime.update_thread("t", metadata={"lock": threading.Lock()}),
        lambda runtime: runtime.update_thread("t", metadata={"big": "x" * 20_000}),
    ],
)
def test_a_bad_argument_changes_nothing(ask):
    with Runtime("memory://") as runtime:
        echo(runtime).invoke("hi", thread_id="t")
        before = runtime.status("t")
        with pytest.raises(InputError):
            ask(runtime)
        assert runtime.status("t") == before


def test_the_title_is_the_start_of_the_first_query_after_guardrails(runtime):
    agent = echo(runtime, input_guardrails=[lambda query: query.replace("4111", "[card]")])
    agent.invoke("My card\r\nis 4111. " + "word " * 50, thread_id="t")
    agent.invoke("Another", thread_id="t")
    status = runtime.status("t")
    assert status.title.startswith("My card is [card]. word")
    assert len(status.title) <= 80
    assert 0 < status.created_at <= status.updated_at


@pytest.mark.parametrize("text", ["a\0b", "a\ud800b", "'; DROP TABLE --"])
def test_any_text_can_be_a_title(runtime, text):
    echo(runtime).invoke(text, thread_id="t")
    assert runtime.status("t").title == text
    assert runtime.update_thread("t", title=text * 2, metadata={text: text}).title == text * 2
    assert runtime.status("t").metadata == {text: text}


def test_a_blocked_first_turn_leaves_no_title(runtime):
    def block(answer):
        raise Block("No.")

    with pytest.raises(GuardrailError):
        echo(runtime, output_guardrails=[block]).invoke("Secret", thread_id="t")
    assert runtime.status("t").title is None
    echo(runtime).invoke("Plain", thread_id="t")
    assert runtime.status("t").title == "Plain"


def test_a_thread_is_renamed_while_a_run_holds_it(runtime):
    def rename(query):
        runtime.update_thread("t", title=" Trip\n", metadata={"pinned": True})

    echo(runtime, input_guardrails=[rename]).invoke("hi", thread_id="t")
    status = runtime.update_thread("t", metadata={"stars": 2})
    assert (status.title, status.metadata, status.state) == ("Trip", {"stars": 2}, "completed")


@pytest.mark.parametrize("method", ["update_thread", "rewind"])
def test_only_its_tenant_changes_a_thread(runtime, method):
    echo(runtime).invoke("hi", thread_id="t", tenant_id="ann")
    with pytest.raises(TenantMismatchError):
        getattr(runtime, method)("t", tenant_id="bob")
    with pytest.raises(ThreadNotFoundError):
        getattr(runtime, method)("missing")


def test_rewinding_restores_the_thread_as_it_was_and_keeps_the_log(runtime):
    agent = echo(runtime)
    for query in ("one", "two", "three"):
        agent.invoke(query, thread_id="t", request_id=query)
    log = runtime.events("t")
    assert texts(runtime.rewind("t", 2)) == ["two", "re: two", "three", "re: three"]
    status = runtime.status("t")
    assert (status.state, status.output, status.title) == ("completed", "re: one", "one")
    assert runtime.events("t")[:-1] == log
    assert (kinds(runtime.events("t"))[-1], runtime.events("t")[-1].turns) == ("ThreadRewound", 2)
    assert list(runtime.follow("t"))[-1].output == "re: one"
    assert agent.invoke("one", thread_id="t", request_id="one") == "re: one"
    assert agent.invoke("again", thread_id="t", request_id="two") == "re: again"
    assert texts(agent.model.requests[-1].messages) == ["one", "re: one", "again"]


def test_rewinding_to_the_start_lets_the_next_query_be_the_title(runtime):
    echo(runtime).invoke("Tpyo", thread_id="t")
    with pytest.raises(ThreadStateError, match="has 1"):
        runtime.rewind("t", 2)
    runtime.rewind("t")
    assert (runtime.status("t").state, runtime.history("t")) == ("new", [])
    echo(runtime).invoke("Typo", thread_id="t")
    assert runtime.status("t").title == "Typo"


@pytest.mark.parametrize("reply", [ProviderError("Down."), call("pay")])
def test_an_unfinished_turn_is_rewound_like_any_other(runtime, reply):
    pay = tool(lambda: "Paid.", name="pay", needs_approval=True)
    agent = scripted(runtime, "Hello.", reply, "Fine.", tools=[pay])
    agent.invoke("Hi", thread_id="t")
    with suppress(ProviderError, RunSuspendedError):
        agent.invoke("Pay", thread_id="t")
    assert texts(runtime.rewind("t"))[0] == "Pay"
    assert runtime.status("t").pending == ()
    with pytest.raises(ThreadStateError):
        agent.recover("t")
    agent.invoke("Never mind", thread_id="t")
    assert texts(runtime.history("t")) == ["Hi", "Hello.", "Never mind", "Fine."]


def test_a_running_or_queued_turn_is_not_rewound(runtime):
    with scripted(runtime, [threading.Event()]).stream("hi", thread_id="t"):
        with pytest.raises(ThreadBusyError):
            runtime.rewind("t")
    echo(runtime).submit("hi", thread_id="q")
    with pytest.raises(ThreadBusyError):
        runtime.rewind("q")
    assert runtime.status("q").state == "queued"


def test_a_rewound_turn_is_in_no_byte_of_the_files(tmp_path):
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        for query in ("kept-marker", "rewound-marker"):
            echo(runtime).invoke(query, thread_id="t")
        runtime.rewind("t")
        stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"kept-marker" in stored
    assert b"rewound-marker" not in stored


def test_deleting_by_age_stays_within_a_tenant_and_spares_what_runs(runtime):
    for tenant in ("ann", "bob", None):
        echo(runtime).invoke("hi", thread_id=f"old-{tenant}", tenant_id=tenant)
    with scripted(runtime, ["a", threading.Event()]).session("hi", thread_id="live") as session:
        next(session.observe(Token))
        then = datetime.now(UTC)
        echo(runtime).invoke("hi", thread_id="new", tenant_id="ann")
        assert runtime.delete_threads(all_tenants=True, older_than=timedelta(days=1)) == 0
        assert runtime.delete_threads(tenant_id="ann", older_than=then) == 1
        assert runtime.delete_threads(older_than=then) == 1
        assert runtime.delete_threads(all_tenants=True, older_than=then) == 1
        assert ids(runtime.threads(all_tenants=True)) == ["new", "live"]


def test_erasing_a_tenant_ends_its_runs_and_subscriptions(runtime):
    echo(runtime).invoke("hi", thread_id="kept", tenant_id="bob")
    session = scripted(runtime, ["a", threading.Event()]).session(
        "hi", thread_id="t", tenant_id="ann"
    )
    next(session.observe(Token))
    runtime.subscribe("t", heard := Heard(), tenant_id="ann")
    assert runtime.delete_threads(tenant_id="ann") == 1
    with pytest.raises(ClaimLostError):
        session.result()
    assert heard.until_disconnected().reason == "thread_deleted"
    assert ids(runtime.threads(all_tenants=True)) == ["kept"]


def test_deleting_goes_past_one_batch():
    with Runtime("memory://") as runtime:
        agent = echo(runtime)
        for number in range(130):
            agent.invoke("hi", thread_id=str(number), tenant_id="ann")
        assert runtime.delete_threads(tenant_id="ann") == 130


def priced(name, *replies):
    model = ScriptedModel(*replies, usage=Usage(1000, 100))
    model.model, model.price = name, Price(1000, 10_000)
    return model


def bill(runtime, **filters):
    rows = runtime.usage(**filters)
    return [(row.tenant_id, row.model, row.usage.total_tokens, row.cost) for row in rows]


def test_usage_is_by_tenant_and_model_and_outlives_its_threads(runtime):
    for tenant, name in [("ann", "big"), ("ann", "big"), ("ann", "small"), ("bob", "big")]:
        then = time.time()
        agent = Agent("a", model=priced(name, "Hi"), runtime=runtime)
        agent.invoke("hi", thread_id=tenant, tenant_id=tenant)
    runtime.rewind("bob", tenant_id="bob")
    runtime.delete_threads(tenant_id="ann")
    assert bill(runtime, tenant_id="ann") == [("ann", "big", 2200, 4), ("ann", "small", 1100, 2)]
    assert bill(runtime) == []
    assert bill(runtime, all_tenants=True, since=then) == [("bob", "big", 1100, 2)]
    assert bill(runtime, tenant_id="bob", until=datetime.fromtimestamp(then)) == []


def test_a_failed_turn_is_billed_and_its_recovery_does_not_bill_again(runtime):
    model = priced("m", call("look"), ProviderError("Down."), "Done.")
    agent = Agent("a", model=model, tools=[tool(lambda: 1, name="look")], runtime=runtime)
    with pytest.raises(ProviderError):
        agent.invoke("hi", thread_id="t")
    assert bill(runtime) == [(None, "m", 1100, 2)]
    agent.recover("t")
    assert bill(runtime) == [(None, "m", 2200, 4)]


@pytest.mark.parametrize("inner_thread", [None, "inner"])
def test_an_agent_that_a_tool_invokes_is_billed_once(runtime, inner_thread):
    inner = Agent("inner", model=priced("small", "Found."), runtime=runtime)
    ask = tool(lambda: inner.invoke("Look.", thread_id=inner_thread), name="ask")
    outer = Agent("outer", model=priced("big", call("ask"), "Done."), tools=[ask], runtime=runtime)
    outer.invoke("hi", thread_id="t")
    assert bill(runtime) == [(None, "big", 2200, 4), (None, "small", 1100, 2)]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, StoreError])
def test_a_call_whose_commit_raised_is_billed_once(runtime, when, error):
    tap(runtime._store, "commit", call=2, **{when: raising(error("Now."))})
    with pytest.raises(error):
        Agent("a", model=priced("m", "Hi"), runtime=runtime).invoke("hi", thread_id="t")
    assert bill(runtime) == [(None, "m", 1100, 2)]


def test_ctrl_c_at_any_step_of_a_commit_stores_and_bills_the_answer_once():
    def strike(frame, event, argument):
        if frame.f_code.co_name == "_apply" and is_signal_point(event) and not next(steps):
            raise KeyboardInterrupt

    with Runtime("memory://") as runtime:
        for step in range(100):
            steps, agent, where = count(-step), echo(runtime), {"tenant_id": str(step)}
            try:
                sys.setprofile(strike)
                agent.invoke("hi", thread_id=str(step), **where)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            calls = len(agent.model.requests)
            assert runtime.status(str(step), **where).state in ("cancelled", "completed")
            assert texts(runtime.history(str(step), **where)) == ["hi", "re: hi"][: calls + 1]
            assert sum(row.usage.total_tokens for row in runtime.usage(**where)) == 7 * calls
    assert 5 < step < 99


def test_the_first_and_last_datetime_are_bounds_like_any_other(runtime):
    echo(runtime).invoke("hi", thread_id="t")
    assert len(runtime.usage(since=datetime.min, until=datetime.max)) == 1
    assert runtime.delete_threads(older_than=datetime.min) == 0
