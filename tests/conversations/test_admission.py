"""History, request ids, and what is refused before a run begins."""

import functools
import threading
from dataclasses import dataclass
from typing import Any

import pytest

from agents_sync import (
    Agent,
    Answer,
    Cancelled,
    ConfigurationError,
    InputError,
    Message,
    Parallel,
    ProviderError,
    RunSuspendedError,
    Runtime,
    Skill,
    TenantMismatchError,
    ThreadBusyError,
    ThreadNotFoundError,
    ThreadStateError,
    Usage,
    UsageError,
)
from agents_sync.store import MemoryStore
from agents_sync.testing import ScriptedModel
from support.stored import echo, kinds, raising, tap, texts, worker
from support.waiting import PATIENCE

pytest_plugins = ["support.stored"]


def scripted(runtime, *replies):
    return Agent("echo", model=ScriptedModel(*replies), runtime=runtime)


def asker(runtime):
    skill = Skill("ask", implemented_by=lambda query, ctx: ctx.ask(query))
    return Agent("asker", skills=[skill], runtime=runtime)


def test_a_thread_and_the_callers_own_history_give_the_model_the_same(runtime):
    stored, own, history = worker(runtime), worker(None), []
    for query in ("one", "two"):
        stored.invoke(query, thread_id="t")
        session = own.session(query, history=history)
        session.result()
        history += session.messages
    assert texts(history) == ["one", "", "A", "B", "C", "ABC", "two", "", "A", "B", "C", "ABC"]
    assert texts(runtime.history("t")) == texts(history)
    for agent in (stored, own):
        assert texts(agent.model.requests[-1].messages) == texts(history[:-1])
    assert list(stored.model.requests[-1].messages) == runtime.history("t")[:-1]


def test_a_run_without_a_thread_never_touches_the_store():
    store = MemoryStore()
    store.close()
    assert echo(Runtime(store)).invoke("hello") == "re: hello"


def test_a_compositions_history_is_its_inputs_and_outputs(runtime):
    first, second = echo(None), echo(None)
    for query in ("one", "two"):
        (first | second).with_runtime(runtime).invoke(query, thread_id="t")
    assert texts(runtime.history("t")) == ["one", "re: re: one", "two", "re: re: two"]
    assert texts(first.model.requests[1].messages) == ["one", "re: re: one", "two"]
    assert texts(second.model.requests[1].messages) == ["re: two"]


def test_the_outermost_runtime_counts():
    inner, outer = Runtime("memory://"), Runtime("memory://")
    Parallel(echo(inner), echo(inner)).with_runtime(outer).invoke("hello", thread_id="t")
    assert (len(inner.threads()), len(outer.threads())) == (0, 1)


def test_a_thread_needs_a_store():
    for attempt in (lambda: echo(None).invoke("x", thread_id="t"), Runtime().threads):
        with pytest.raises(ConfigurationError, match="needs a store"):
            attempt()
    with pytest.raises(UsageError, match="no thread to wait in"):
        asker(None).invoke("Why?")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread_id": 7}, "must be a string"),
        ({"thread_id": ""}, "1 to 256"),
        ({"thread_id": "t" * 257}, "1 to 256"),
        ({"thread_id": "t\r\n"}, "Strip it"),
        ({"thread_id": "\ud800"}, "control character"),
        ({"tenant_id": "acme "}, "Strip it"),
        ({"request_id": "\0"}, "control character"),
        ({"request_id": "r", "thread_id": None}, "Pass thread_id too"),
        ({"history": [Message.user("hi")]}, "thread_id or history"),
        ({"history": ["Hello"], "thread_id": None}, "list of Message"),
        ({"timeout": 0}, "positive"),
        ({"input": " "}, "blank"),
        ({"input": 7}, "takes str"),
    ],
)
def test_a_refusal_leaves_no_thread(options, message):
    runtime = Runtime("memory://")
    with pytest.raises(InputError, match=message):
        echo(runtime).invoke(**{"input": "hello", "thread_id": "t", **options})
    assert runtime.threads() == []


def test_nor_does_a_late_configuration_error_or_a_missing_thread(runtime):
    with pytest.raises(ConfigurationError):
        echo(runtime, subagents=[lambda: "no agent"]).invoke("hello", thread_id="t")
    with pytest.raises(ThreadNotFoundError):
        echo(runtime).recover("t")
    with pytest.raises(ThreadNotFoundError):
        echo(runtime).resume("t", [Answer.approve("1")])
    assert runtime.threads() == []


def test_refusals_and_repeats_do_not_claim_the_thread():
    store = MemoryStore()
    runtime = Runtime(store)
    echo(runtime).invoke("one", thread_id="t", request_id="r")
    with pytest.raises(ThreadStateError, match="Cannot resume.*completed"):
        echo(runtime).resume("t", [Answer.approve("1")])
    with pytest.raises(RunSuspendedError):
        asker(runtime).invoke("Why?", thread_id="t")
    store.claim = raising(AssertionError)
    assert echo(runtime).invoke("one", thread_id="t", request_id="r") == "re: one"
    for attempt in (lambda a: a.invoke("two", thread_id="t"), lambda a: a.recover("t")):
        with pytest.raises(ThreadStateError, match="is suspended. Answer it"):
            attempt(asker(runtime))


def test_a_repeated_request_gives_that_turns_result(runtime):
    @dataclass
    class Count:
        n: int

    model = ScriptedModel('{"n": 1}', '{"n": 2}', '{"n": 3}', usage=Usage(3, 4))
    agent = Agent("a", model=model, output_type=Count, runtime=runtime)
    agent.invoke("one", thread_id="t", request_id="r1")
    agent.invoke("two", thread_id="t", request_id="r2")
    before = runtime.status("t")
    [outcome] = agent.session("one", thread_id="t", request_id="r1").iter_events()
    assert (outcome.output, outcome.usage) == (Count(1), Usage(3, 4))
    assert runtime.status("t") == before
    assert agent.invoke("one", thread_id="u", request_id="r1") == Count(3)
    with pytest.raises(ThreadStateError, match="was answered by 'a'"):
        echo(runtime).invoke("one", thread_id="t", request_id="r1")


def test_a_running_request_is_busy_but_an_earlier_one_is_answered(runtime):
    agent = scripted(runtime, "first", [threading.Event()])
    agent.invoke("one", thread_id="t", request_id="r1")
    with agent.stream("two", thread_id="t", request_id="r2") as session:
        assert agent.invoke("one", thread_id="t", request_id="r1") == "first"
        with pytest.raises(ThreadBusyError):
            agent.invoke("two", thread_id="t", request_id="r2")
        session.cancel()
    [outcome] = agent.session("two", thread_id="t", request_id="r2").iter_events()
    assert isinstance(outcome, Cancelled)


def test_a_request_follows_its_turn_through_a_suspension(runtime):
    agent, pending = asker(runtime), []
    for _ in range(2):
        with pytest.raises(RunSuspendedError) as raised:
            agent.invoke("Why?", thread_id="t", request_id="r")
        pending += raised.value.pending
    assert pending[0] == pending[1]
    agent.resume("t", [Answer.reply(pending[0].id, "Because.")])
    assert agent.invoke("Why?", thread_id="t", request_id="r") == "Because."


def test_a_failed_request_goes_on_unless_the_thread_has(runtime):
    agent = scripted(runtime, ProviderError("down"), "ok", ProviderError("down"), "later")
    with pytest.raises(ProviderError):
        agent.invoke("one", thread_id="t", request_id="r1")
    assert agent.invoke("one", thread_id="t", request_id="r1") == "ok"
    assert "RunRecovered" in kinds(runtime.events("t"))
    with pytest.raises(ProviderError):
        agent.invoke("two", thread_id="t", request_id="r2")
    agent.invoke("three", thread_id="t")
    with pytest.raises(ThreadStateError, match="never finished"):
        agent.invoke("two", thread_id="t", request_id="r2")
    assert texts(runtime.history("t")) == ["one", "ok", "two", "three", "later"]


def test_a_turn_that_never_stored_its_input_needs_it_again(runtime):
    with pytest.raises(OSError):
        broken = echo(runtime, input_guardrails=[lambda query: raising(OSError)()])
        broken.invoke("one", thread_id="t", request_id="r")
    with pytest.raises(ThreadStateError, match="Send the input again"):
        echo(runtime).recover("t")
    assert echo(runtime).invoke("one", thread_id="t", request_id="r") == "re: one"


@pytest.mark.parametrize("exists", [False, True])
def test_a_request_that_is_answered_just_before_the_claim_does_not_run_twice(exists):
    store = MemoryStore()
    agent = echo(Runtime(store))
    if exists:
        agent.invoke("earlier", thread_id="t")
    tap(store, "claim", before=lambda: agent.invoke("first", thread_id="t", request_id="r"))
    assert agent.invoke("first", thread_id="t", request_id="r") == "re: first"
    assert len(agent.model.requests) == 1 + exists
    assert agent.runtime.status("t").state == "completed"


def test_of_two_who_answer_at_once_only_one_counts():
    store = MemoryStore()
    agent = asker(Runtime(store))
    with pytest.raises(RunSuspendedError) as raised:
        agent.invoke("Why?", thread_id="t")
    [item] = raised.value.pending
    tap(store, "claim", before=lambda: agent.resume("t", [Answer.reply(item.id, "first")]))
    with pytest.raises(ThreadStateError, match="has completed"):
        agent.resume("t", [Answer.reply(item.id, "second")])
    assert agent.runtime.status("t").output == "first"


def test_a_tenant_who_creates_the_thread_just_before_the_claim_keeps_it():
    store = MemoryStore()
    agent = echo(Runtime(store))
    tap(store, "claim", before=lambda: agent.invoke("first", thread_id="t", tenant_id="a"))
    with pytest.raises(TenantMismatchError):
        agent.invoke("second", thread_id="t", tenant_id="b")


def test_a_stopped_run_whose_tool_is_stuck_keeps_others_out(runtime):
    entered, leave, ran = threading.Event(), threading.Event(), []

    def note(task, key):
        ran.append(task)
        if task == "a":
            entered.set()
            assert leave.wait(PATIENCE)

    agent = worker(runtime, note)
    session = agent.stream("go", thread_id="t")
    assert entered.wait(PATIENCE)
    session.cancel(wait=False)
    with pytest.raises(ThreadBusyError):
        agent.recover("t")
    leave.set()
    session.cancel()
    assert (agent.recover("t"), ran.count("a")) == ("ABC", 1)


@pytest.mark.parametrize("thread_id", ["t", None])
@pytest.mark.parametrize("kind", ["deep", "huge", "circular"])
def test_input_with_no_json_form_is_refused_before_anything_is_stored(kind, thread_id):
    circular = []
    circular.append(circular)
    value = {
        "deep": functools.reduce(lambda inner, _: [inner], range(5000), []),
        "huge": 10**5000,
        "circular": circular,
    }[kind]
    with Runtime("memory://") as runtime:
        agent = Agent("a", model=ScriptedModel(), input_type=Any, runtime=runtime)
        for run in (agent.invoke, lambda *args, **rest: agent.session(*args, **rest).iter_events()):
            with pytest.raises(InputError, match="JSON"):
                run(value, thread_id=thread_id)
        assert runtime.threads() == []


@pytest.mark.parametrize(
    "value", [object(), float("inf"), {"a": "\ud800"}, b"\xff"], ids=lambda v: type(v).__name__
)
def test_input_that_cannot_be_stored_as_it_is_is_refused(value):
    with Runtime("memory://") as runtime:
        agent = Agent("a", model=ScriptedModel(), input_type=Any, runtime=runtime)
        with pytest.raises(InputError, match="JSON"):
            agent.invoke(value, thread_id="t")
        assert runtime.threads() == []
