"""Turns that one process submits and another runs, with a list for a queue."""

import asyncio
import threading

import pytest

from agents_sync import (
    Agent,
    Answer,
    AnswerError,
    Block,
    ConfigurationError,
    File,
    GuardrailError,
    InputError,
    RunContext,
    Runtime,
    Skill,
    TenantMismatchError,
    ThreadBusyError,
    Token,
    tool,
)
from agents_sync.conversations.quarantine import MAX_CRASHES
from agents_sync.testing import ScriptedModel, call
from support.clocks import LONG_LEASE, let_a_lease_pass
from support.consumers import in_thread
from support.files import png
from support.stored import TASKS, die, echo, kinds, tap, texts, worker
from support.waiting import wait_until

pytest_plugins = ["support.stored"]


@pytest.fixture
def sent():
    return []


@pytest.fixture
def runtime(any_url, sent):
    with Runtime(any_url, poll_interval=0.01, queue=lambda *ids: sent.append(ids)) as runtime:
        yield runtime


def registered(agent, **options):
    agent.runtime.register(agent, **options)
    return agent


def test_a_turn_is_stored_then_run_once_however_often_it_is_delivered(runtime, sent):
    agent = registered(echo(runtime, input_guardrails=[lambda query: query + "!"]))
    image = File(png(), "image/png")
    request_id = agent.submit("hi", thread_id="t", tenant_id="ann", attachments=[image])
    status = runtime.status("t", tenant_id="ann")
    assert (status.state, status.request_id, sent) == ("queued", request_id, [("t", "ann")])
    assert texts(runtime.history("t", tenant_id="ann")) == ["hi!"]
    assert agent.model.requests == []
    following = runtime.follow("t", request_id, tenant_id="ann")
    assert [runtime.work(*sent[0]).output for _ in range(2)] == ["re: hi!"] * 2
    assert [each.messages[0].files for each in agent.model.requests] == [(image,)]
    events = list(following)
    log = ["RunQueued", "RunStarted", "ModelCallCompleted", "RunCompleted"]
    assert kinds(runtime.events("t", tenant_id="ann")) == log
    assert [kind for kind in kinds(events) if kind in log] == log
    assert "".join(each.text for each in events if isinstance(each, Token)) == "re: hi!"
    assert events[-1].output == "re: hi!"


def test_an_async_follower_waits_while_the_turn_is_queued(runtime):
    request_id = registered(echo(runtime)).submit("hi", thread_id="t")

    async def follow():
        async for event in runtime.follow("t", request_id):
            if event.name == "agent.run_queued":
                await asyncio.to_thread(runtime.work, "t")
        return event.output

    assert asyncio.run(follow()) == "re: hi"


def test_a_repeated_submit_is_the_same_turn_and_another_must_wait(runtime):
    def resubmit(answer):
        assert agent.submit("hi", thread_id="t", request_id="r") == "r"

    agent = registered(echo(runtime, output_guardrails=[resubmit]))
    for _ in range(2):
        resubmit(None)
    for other in (agent.submit, agent.invoke):
        with pytest.raises(ThreadBusyError, match="waits for a worker"):
            other("more", thread_id="t")
    assert runtime.work("t").state == "completed"
    resubmit(None)
    assert (runtime.work("t").state, len(agent.model.requests)) == ("completed", 1)


def test_a_refused_turn_never_reaches_the_queue(runtime, sent):
    def block(query):
        raise Block("No.")

    with pytest.raises(GuardrailError):
        echo(runtime, input_guardrails=[block]).submit("hi", thread_id="t")
    for input, thread_id in [(" ", "t"), ("hi", None)]:
        with pytest.raises(InputError):
            echo(runtime).submit(input, thread_id=thread_id)
    assert (sent, runtime.status("t").state, runtime.history("t")) == ([], "blocked", [])


def test_answers_are_checked_at_once_and_resumed_by_a_worker(runtime, sent):
    def pay(ctx: RunContext) -> str:
        return f"Paid by {ctx.context}."

    model = ScriptedModel(call("pay"), "Done.")
    agent = Agent("a", model=model, tools=[tool(pay, needs_approval=True)], runtime=runtime)
    runtime.register(agent, context=lambda status: status.tenant_id.title())
    request_id = agent.submit("Pay.", thread_id="t", tenant_id="ann")
    [item] = runtime.work("t", "ann").pending
    with pytest.raises(AnswerError):
        agent.submit_answers("t", [Answer.approve("other")], tenant_id="ann")
    answers = [Answer.approve(item.id, by="bob")]
    assert agent.submit_answers("t", answers, tenant_id="ann") == request_id
    following = runtime.follow("t", request_id, tenant_id="ann")
    assert (len(sent), runtime.work("t", "ann").output) == (2, "Done.")
    assert texts(runtime.history("t", tenant_id="ann"))[2] == "Paid by Ann."
    events = list(following)
    assert "RunResumed" in kinds(events) and events[-1].output == "Done."
    assert "bob" in [getattr(each, "answered_by", None) for each in events]


def test_a_queued_turn_is_cancelled(runtime):
    agent = registered(echo(runtime))
    following = runtime.follow("t", agent.submit("hi", thread_id="t"))
    assert runtime.cancel("t")
    assert kinds(following) == ["RunQueued", "RunCancelled", "Cancelled"]
    assert (runtime.work("t").state, runtime.sweep(), agent.model.requests) == ("cancelled", 0, [])


def test_a_stop_that_races_with_the_worker_still_stops_the_turn(runtime):
    agent = registered(Agent("a", model=ScriptedModel([threading.Event()]), runtime=runtime))
    agent.submit("hi", thread_id="t")

    def worker_comes_first():
        results.append(in_thread(runtime.work, "t"))
        wait_until(lambda: agent.model.requests)

    results = []
    tap(runtime._store, "claim", before=worker_comes_first)
    assert runtime.cancel("t")
    assert runtime.status("t").cancel_reason == "requested"


@pytest.mark.parametrize("fault", ["context", "timeout", "structure"])
def test_a_turn_that_cannot_run_ends_as_failed(runtime, fault, caplog):
    model = ScriptedModel([threading.Event()], KeyboardInterrupt())
    agent = Agent("a", model=model, runtime=runtime)
    request_id = agent.submit("hi", thread_id="t", timeout=0.01 if fault == "timeout" else None)
    if fault == "structure":
        with (
            pytest.raises(KeyboardInterrupt),
            agent.override(model=ScriptedModel(KeyboardInterrupt())),
        ):
            agent.invoke("hi", thread_id="t", request_id=request_id)
        agent = Agent("a", skills=[Skill("other", implemented_by=str)])
    runtime.register(agent, context=(lambda status: 1 / 0) if fault == "context" else None)
    assert (runtime.work("t").state, runtime.sweep()) == ("failed", 0)
    assert kinds(runtime.follow("t", request_id))[-1] == "Failed"
    assert "The turn on thread 't' failed" in caplog.text


def test_a_worker_runs_only_what_is_registered_for_the_right_tenant(runtime):
    echo(runtime).submit("hi", thread_id="t", tenant_id="ann")
    with pytest.raises(ConfigurationError, match="register"):
        runtime.work("t", "ann")
    registered(echo(runtime))
    with pytest.raises(ConfigurationError, match="its own name"):
        registered(echo(runtime))
    with pytest.raises(TenantMismatchError):
        runtime.work("t", "bob")
    assert runtime.work("missing") is None
    assert runtime.status("t", tenant_id="ann").state == "queued"


def test_a_turn_outlives_a_queue_that_is_down(url, caplog):
    sent = []
    with Runtime(url, queue=lambda *ids: 1 / 0) as runtime:
        for agent, thread_id in [(echo(runtime), "t"), (worker(runtime), "unknown")]:
            agent.submit("hi", thread_id=thread_id, tenant_id="ann")
    assert "waits for the next sweep" in caplog.text
    with Runtime(url, queue=lambda *ids: sent.append(ids), lease=LONG_LEASE) as runtime:
        registered(echo(runtime))
        assert runtime.sweep() == 0  # Its message may still be on the way.
        let_a_lease_pass(url)
        assert (runtime.sweep(), sent) == (1, [("t", "ann")])
    with Runtime(url) as runtime:
        registered(echo(runtime))
        assert runtime.sweep() == 1
        assert runtime.status("t", tenant_id="ann").output == "re: hi"


def test_a_follower_waits_through_a_shutdown(url):
    model = ScriptedModel(["Half", threading.Event()], "Whole.")
    with Runtime(url, poll_interval=0.01) as web:
        agent = Agent("a", model=model, runtime=web)
        following = web.follow("t", agent.submit("hi", thread_id="t"))
        with Runtime(url) as old:
            old.register(agent)
            thread = threading.Thread(
                target=old._queue.work, args=(old._storage, old._store.thread("t"))
            )
            thread.start()
            wait_until(lambda: model.requests)
            old.close(0)
            thread.join()
        while next(following).name != "agent.run_cancelled":
            pass
        web.register(agent)
        assert web.sweep() == 1
        assert list(following)[-1].output == "Whole."


def kill_a_worker(url, fork, note):
    def work():
        with Runtime(url, lease=LONG_LEASE) as runtime:
            registered(worker(runtime, note)).runtime.work("t")

    fork(work).assert_killed()
    let_a_lease_pass(url)
    with Runtime(url) as runtime:
        assert runtime.status("t").state == "interrupted"


def test_a_turn_that_keeps_killing_its_worker_fails(url, fork):
    with Runtime(url) as runtime:
        worker(runtime).submit("hi", thread_id="t")
    for _ in range(MAX_CRASHES):
        kill_a_worker(url, fork, lambda task, key: task == "b" and die())
    ran = []
    with Runtime(url) as runtime:
        agent = registered(worker(runtime, lambda task, key: ran.append(task)))
        assert (runtime.sweep(), runtime.status("t").state, ran) == (1, "failed", [])
        assert (agent.recover("t"), ran) == ("ABC", ["b", "c", "answer"])


def test_a_turn_that_gets_further_each_time_outlives_its_workers(url, fork):
    with Runtime(url) as runtime:
        worker(runtime).submit("hi", thread_id="t")
    assert len(TASKS) > MAX_CRASHES
    for deadly in TASKS:
        kill_a_worker(url, fork, lambda task, key, deadly=deadly: task == deadly and die())
    with Runtime(url) as runtime:
        assert registered(worker(runtime)).runtime.work("t").output == "ABC"
