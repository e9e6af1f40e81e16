"""Starting, stopping and closing, in any order and from any thread."""

import itertools
import random
import threading
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import pytest

from agents_sync import (
    Agent,
    DeadlineExceededError,
    DurableEvent,
    InputError,
    Outcome,
    RunCancelledError,
    Runtime,
    Skill,
    ThreadBusyError,
    UsageError,
)
from agents_sync._concurrency.workers import worker_context
from agents_sync.conversations import releasing
from agents_sync.store import MemoryStore
from agents_sync.testing import ScriptedModel, call
from support.consumers import (
    Gate,
    SlowToClaim,
    in_thread,
    names,
    numbers,
    playing,
    runtime_threads,
    texts,
)
from support.provider_server import Hold
from support.waiting import PATIENCE, wait_until


@pytest.fixture
def runtime():
    with Runtime("memory://") as runtime:
        yield runtime


def with_tool(function, **options):
    def work() -> str:
        """Work."""
        function()
        return "worked"

    def script(request):
        return "done" if request.messages[-1].role == "tool" else call("work")

    return Agent("a", model=ScriptedModel(script), tools=[work], **options)


def calls_on(session, heard, iterated):
    def result():
        with suppress(RunCancelledError):
            session.result(PATIENCE)

    return {
        "start": session.start,
        "cancel": session.cancel,
        "result": result,
        "subscribe": lambda: session.subscribe(heard.append),
        "iterate": lambda: iterated.append(session.iter_events(buffer_size=1)),
    }


def check_one_story(session, heard, iterated):
    events = list(iterated[0])
    wait_until(lambda: heard and isinstance(heard[-1], Outcome))
    lasting = [event for event in events if isinstance(event, DurableEvent | Outcome)]
    assert [event for event in heard if isinstance(event, DurableEvent | Outcome)] == lasting
    assert [event.seq for event in lasting[:-1]] == list(range(1, len(lasting)))
    assert names(lasting)[-2:] in (
        ["RunCompleted", "Completed"],
        ["RunCancelled", "Cancelled"],
        ["Cancelled"],
    )
    assert session.status == names(lasting)[-1].lower()


def test_every_order_of_calls_tells_one_story():
    agent = playing(*numbers(5))
    for order in itertools.permutations(["start", "cancel", "result", "subscribe", "iterate"]):
        story = (agent.session("go"), [], [])
        for name in order:
            calls_on(*story)[name]()
        check_one_story(*story)


def test_all_calls_at_once_tell_one_story(runtime):
    agent, shuffler = playing(*numbers(5), runtime=runtime), random.Random(3)
    for number in range(60):
        story = (agent.session("go", thread_id=f"t{number}"), [], [])
        calls = list(calls_on(*story).values())
        shuffler.shuffle(calls)
        barrier = threading.Barrier(len(calls))
        for join in [in_thread(lambda f, b: (b.wait(), f()), each, barrier) for each in calls]:
            join()
        check_one_story(*story)
    assert {status.state for status in runtime.threads()} <= {"completed", "cancelled"}


def test_a_run_cancelled_during_admission_calls_no_model_and_can_be_recovered():
    store, model = SlowToClaim(), ScriptedModel("done")
    with Runtime(store) as runtime, store.gate:
        agent = Agent("a", model=model, runtime=runtime)
        session = agent.session("go", thread_id="t")
        stream = in_thread(session.iter_events)
        store.gate.wait()
        session.cancel(wait=False)
        store.gate.open()
        assert names(stream())[-1] == "Cancelled"
        session.cancel()
        assert model.requests == []
        assert agent.recover("t") == "done"


def test_a_cancelled_run_is_not_failed_by_a_later_refusal():
    store = SlowToClaim()
    with Runtime(store) as runtime, store.gate:
        session = playing("a", runtime=runtime).session("go", thread_id="t")
        starting = in_thread(session.start)
        store.gate.wait()
        session.cancel(wait=False)
        MemoryStore.claim(store, "t", None, PATIENCE, create=True)
        store.gate.open()
        with pytest.raises(ThreadBusyError):
            starting()
        with pytest.raises(RunCancelledError):
            session.result()


def test_a_claim_granted_after_close_is_freed():
    store = SlowToClaim()
    runtime = Runtime(store)
    session = playing("a", runtime=runtime).session("go", thread_id="t")
    with store.gate:
        starting = in_thread(session.start)
        store.gate.wait()
        runtime.close(0)
        assert session.status == "cancelled"
    starting()
    session.cancel()
    assert not store.thread("t").held


def test_a_refusal_is_raised_to_every_caller():
    session = playing("a").session(" ")
    for action in (session.start, session.result, session.iter_events):
        with pytest.raises(InputError, match="blank"):
            action()
    assert session.status == "failed"


def break_threads(monkeypatch, role, error, *, after_starting=False):
    start = threading.Thread.start

    def broken(thread):
        if thread.name != f"agents_sync-{role}":
            return start(thread)
        if after_starting:
            start(thread)
        raise error

    wait_until(lambda: not runtime_threads())
    monkeypatch.setattr(threading.Thread, "start", broken)


@pytest.mark.parametrize("role", ["worker", "dispatcher", "watchdog", "leases"])
def test_a_thread_that_cannot_start_is_a_refusal(role, runtime, monkeypatch):
    agent = playing("a", runtime=runtime)
    session = agent.session("go", thread_id="t", timeout=PATIENCE)
    subscriptions = [session.subscribe(lambda event: None) for _ in range(2)]
    with monkeypatch.context() as patch:
        break_threads(patch, role, RuntimeError("can't start new thread"))
        with pytest.raises(RuntimeError, match="can't start"):
            session.start()
    assert all(subscription.wait(PATIENCE) for subscription in subscriptions)
    assert (session.status, runtime.events("t")) == ("failed", [])
    assert agent.invoke("go", thread_id="t") == "a"
    with pytest.raises(DeadlineExceededError):
        playing(threading.Event()).session("go", timeout=0.01).result(PATIENCE)


@pytest.mark.parametrize("after_starting", [False, True])
@pytest.mark.parametrize("role", ["worker", "dispatcher"])
def test_ctrl_c_while_a_thread_starts_cancels_the_run(role, after_starting, runtime, monkeypatch):
    session = playing(threading.Event(), runtime=runtime).session("go", thread_id="t")
    break_threads(monkeypatch, role, KeyboardInterrupt(), after_starting=after_starting)
    with pytest.raises(KeyboardInterrupt):
        session.start(lambda event: None)
    wait_until(lambda: session.status == "cancelled" and runtime.status("t").state != "running")


def test_workers_have_the_callers_variables_and_every_worker_context():
    variable, log = ContextVar("variable"), []

    @contextmanager
    def noting(name):
        log.append(name)
        yield
        log.append(f"/{name}")

    variable.set("mine")
    with Runtime(worker_context=lambda: noting("runtime")) as runtime:
        agent = with_tool(lambda: log.append(variable.get()), runtime=runtime)
        with worker_context(lambda: noting("request")):
            agent.session("go").result()
    assert log == ["runtime", "request", "mine", "/request", "/runtime"]


@pytest.mark.parametrize("when", ["enter", "exit"])
def test_a_worker_context_that_raises_fails_the_run_and_frees_the_thread(when):
    @contextmanager
    def broken():
        if when == "exit":
            yield
        raise OSError("no database")

    with Runtime("memory://", worker_context=broken) as runtime:
        with pytest.raises(OSError, match="no database"):
            playing("a", runtime=runtime).session("go", thread_id="t").result()
        assert runtime.status("t").state == "failed"


def test_a_worker_context_cannot_swallow_the_runs_error():
    with Runtime(worker_context=lambda: suppress(BaseException)) as runtime:
        with pytest.raises(ZeroDivisionError):
            with_tool(lambda: 1 / 0, runtime=runtime).session("go").result()


def test_a_stuck_tool_holds_the_claim_but_not_the_outcome(runtime, monkeypatch):
    monkeypatch.setattr(releasing, "RELEASE_SECONDS", 0.01)
    with Gate() as tool:
        agent = with_tool(tool, runtime=runtime)
        session = agent.session("go", thread_id="t")
        stream = session.iter_events()
        tool.wait()
        with pytest.warns(RuntimeWarning, match="still holds thread 't'"):
            session.cancel()
        assert names(stream)[-1] == "Cancelled"
        with pytest.raises(ThreadBusyError):
            agent.recover("t")
    wait_until(lambda: runtime.status("t").state == "cancelled")
    assert names(runtime.events("t"))[-2:] == ["ToolExecuted", "RunCancelled"]


def test_the_first_cause_wins():
    with Gate() as tool:
        session = with_tool(tool).session("go", timeout=0.05)
        with pytest.raises(DeadlineExceededError):
            session.result()
        session.cancel()
    assert names(session.iter_events())[-2:] == ["RunTimedOut", "Failed"]


def test_a_tool_may_cancel_its_own_run_but_not_wait_for_it():
    session = with_tool(lambda: session.result()).session("go")
    with pytest.raises(UsageError, match="own tool"):
        session.result()
    session = with_tool(lambda: session.cancel()).session("go")
    with pytest.raises(RunCancelledError):
        session.result()


def test_a_blocking_call_inside_a_tool_is_cancelled_with_the_outer_run(provider_server):
    provider_server.reply(Hold())
    inner = Agent("inner", model=provider_server.client())
    with with_tool(lambda: inner.invoke("go")).stream("go"):
        request = provider_server.wait_for_request()
    assert request.closed.wait(PATIENCE)


def test_one_agent_serves_32_threads(provider_server, runtime):
    barrier = threading.Barrier(32)

    def respond(request):
        barrier.wait(PATIENCE)
        return ["I heard ", request.body["messages"][-1]["content"]]

    provider_server.respond = respond
    agent = Agent("a", model=provider_server.client(), runtime=runtime)

    def listen(query):
        heard = []
        agent.stream(query, heard.append).result()
        return "".join(texts(heard))

    ways = [
        agent.invoke,
        listen,
        lambda query: "".join(agent.session(query).iter_text()),
        lambda query: agent.session(query, thread_id=query).result(),
    ]
    answers = [in_thread(ways[number % 4], f"q{number}") for number in range(32)]
    assert [answer() for answer in answers] == [f"I heard q{number}" for number in range(32)]


def test_close_lets_a_run_finish_and_refuses_new_ones():
    runtime = Runtime("memory://")
    with Gate() as model:
        agent = playing(model, "a", runtime=runtime)
        session = agent.stream("go", thread_id="t")
        closing = in_thread(runtime.close, PATIENCE)
        wait_until(lambda: runtime._registry.closed)
        with pytest.raises(UsageError, match="closed"):
            agent.invoke("go")
    closing()
    assert (session.status, session.result()) == ("completed", "a")


def test_close_cancels_the_rest_and_frees_their_claims(provider_server, tmp_path):
    provider_server.reply(Hold())
    url = f"sqlite:///{tmp_path}/runs.db"
    with Gate() as tool:
        runtime = Runtime(url)
        reading = Agent("a", model=provider_server.client(), runtime=runtime)
        sessions = [
            reading.stream("go", thread_id="reading"),
            with_tool(tool, runtime=runtime).stream("go", thread_id="stuck"),
        ]
        request = provider_server.wait_for_request()
        tool.wait()
        runtime.close(0)
        assert [session.status for session in sessions] == ["cancelled"] * 2
        assert request.closed.wait(PATIENCE)
        with Runtime(url) as later:
            assert [status.state for status in later.threads()] == ["cancelled"] * 2


def test_a_run_may_close_its_own_runtime():
    runtime = Runtime()
    skill = Skill("quit", implemented_by=lambda query: runtime.close(PATIENCE) or "closed")
    with pytest.raises(RunCancelledError):
        Agent("a", skills=[skill], runtime=runtime).session("go").result(PATIENCE / 2)


def test_an_idle_runtime_has_no_threads(runtime):
    agent = playing("a", runtime=runtime)
    never_started = agent.session("go")
    never_started.subscribe(print)
    with runtime.subscribe("t", lambda event: None):
        agent.stream("go", lambda event: None, thread_id="t", timeout=3600).result()
        assert runtime_threads()
    wait_until(lambda: not runtime_threads())
