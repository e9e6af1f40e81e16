"""Recovery, and what a turn writes."""

import json
import os
import threading
from collections import Counter

import pytest

from agents_sync import (
    Agent,
    DeadlineExceededError,
    ProviderError,
    RunContext,
    Runtime,
    Skill,
    ThreadStateError,
    ToolExecuted,
    Usage,
)
from agents_sync.store import MemoryStore, SqliteStore
from agents_sync.testing import ScriptedModel, call
from support.stored import COMMITS, TASKS, Heard, echo, kinds, raising, tap, texts, worker
from support.waiting import wait_until

pytest_plugins = ["support.stored"]


def failing_once(at, ran):
    def note(task, key):
        ran.append((task, key))
        if task == at and ran.count((task, key)) == 1:
            raise OSError

    return note


@pytest.mark.parametrize("at", TASKS)
def test_recovery_repeats_only_the_task_that_failed(runtime, at):
    ran = []
    agent = worker(runtime, failing_once(at, ran))
    with pytest.raises(OSError):
        agent.invoke("go", thread_id="t")
    assert runtime.status("t").state == "failed"
    *_, outcome = agent.recover_session("t").iter_events()
    assert (outcome.output, outcome.usage) == ("ABC", Usage(6, 8))
    assert [(task, n) for (task, _), n in Counter(ran).items()] == [
        (task, 1 + (task == at)) for task in TASKS
    ]
    task_ids = [event.task_id for event in runtime.events("t") if hasattr(event, "task_id")]
    assert len(set(task_ids)) == len(task_ids) == len(TASKS) + 1
    with pytest.raises(ThreadStateError, match="has completed"):
        agent.recover("t")


def test_each_turn_has_its_own_keys_and_usage(runtime):
    keys = []
    worker(runtime, lambda task, key: keys.append(key)).invoke("go", thread_id="t")
    ran = []
    agent = worker(runtime, failing_once("c", ran))
    with pytest.raises(OSError):
        agent.invoke("go", thread_id="t")
    session = agent.recover_session("t")
    assert (session.result(), session.usage) == ("ABC", Usage(6, 8))
    assert set(keys) & {key for _, key in ran} == {""}


def test_a_timed_out_turn_can_be_recovered(runtime):
    with pytest.raises(DeadlineExceededError):
        stuck = Agent("echo", model=ScriptedModel(threading.Event()), runtime=runtime)
        stuck.invoke("hello", thread_id="t", timeout=0.01)
    assert kinds(runtime.events("t")) == ["RunStarted", "RunTimedOut"]
    assert echo(runtime).recover("t") == "re: hello"


def test_a_users_event_shares_its_tasks_fate(runtime):
    tries = []

    def work(query, ctx):
        tries.append(query)
        ctx.emit("app.tried", 1, len(tries))
        return str(1 / (len(tries) - 1))

    agent = Agent("a", skills=[Skill("s", implemented_by=work)], runtime=runtime)
    with pytest.raises(ZeroDivisionError):
        agent.invoke("go", thread_id="t")
    agent.recover("t")
    assert [e.payload for e in runtime.events("t") if e.name == "app.tried"] == [2]


def test_a_changed_structure_is_refused_but_a_changed_prompt_or_model_is_not(runtime):
    down = Agent("down", model=ScriptedModel(ProviderError("down")))
    fixed = Agent("down", model=ScriptedModel("ok"), prompt="New.")
    first = echo(runtime)
    with pytest.raises(ProviderError):
        (first | down).invoke("hello", thread_id="t")
    before = runtime.status("t")
    skilled = Agent("down", skills=[Skill("code", implemented_by=str.upper)])
    for changed in (first, fixed | first, first | fixed | fixed, first | skilled):
        with pytest.raises(ThreadStateError, match="structure has changed"):
            changed.with_runtime(runtime).recover("t")
    assert runtime.status("t") == before
    assert (first | fixed).recover("t") == "ok"
    assert len(first.model.requests) == 1


def test_a_stored_result_that_no_longer_fits_its_type_is_refused_and_kept(runtime):
    def pipeline(kind, last):
        source = Agent("a", skills=[Skill("s", implemented_by=lambda q: "x")], output_type=kind)
        sink = Agent("b", skills=[Skill("s", implemented_by=last)], input_type=kind)
        return (source | sink).with_runtime(runtime)

    with pytest.raises(ValueError, match="invalid literal"):
        pipeline(str, lambda text: str(int(text))).invoke("go", thread_id="t")
    with pytest.raises(ThreadStateError, match="no longer fits"):
        pipeline(int, lambda n: str(n)).recover("t")
    assert pipeline(str, lambda text: text.upper()).recover("t") == "X"


def test_parallel_results_are_kept_in_call_order_however_they_were_committed(runtime):
    def note(task, key):
        if task == "a":
            wait_until(lambda: sum(type(e) is ToolExecuted for e in runtime.events("t")) == 2)
        if task == "answer":
            raise OSError

    with pytest.raises(OSError):
        worker(runtime, note, parallel_tools=True).invoke("go", thread_id="t")
    assert worker(runtime).recover("t") == "ABC"
    assert texts(runtime.history("t")) == ["go", "", "A", "B", "C", "ABC"]


def test_a_tools_forked_child_that_unwinds_through_the_run_writes_nothing(url):
    parent = os.getpid()

    def spawn(ctx: RunContext) -> str:
        """Fork."""
        if pid := os.fork():
            os.waitpid(pid, 0)
            return "parent"
        raise SystemExit

    with Runtime(url) as runtime:
        agent = Agent("a", model=ScriptedModel(call("spawn"), "ok"), tools=[spawn], runtime=runtime)
        try:
            assert agent.invoke("go", thread_id="t") == "ok"
        finally:
            if os.getpid() != parent:
                os._exit(0)
        assert "RunFailed" not in kinds(runtime.events("t"))


def test_a_turns_writes_do_not_grow_and_the_file_grows_linearly(tmp_path):
    path, written, sizes = tmp_path / "runs.db", [], {}

    class Counting(SqliteStore):
        def commit(self, claim, write):
            bodies = [*write.messages, *write.tasks.values(), *write.requests.values()]
            written[-1] += sum(map(len, [*bodies, write.head or "", *dict(write.events).values()]))
            return super().commit(claim, write)

    for first, last in [(0, 100), (100, 300)]:
        with Counting(path) as store:
            agent = echo(Runtime(store))
            for turn in range(first, last):
                written.append(0)
                agent.invoke(f"Question {turn:04}", thread_id="t", request_id=f"{turn:04}")
                agent.model.requests.clear()
        sizes[last] = path.stat().st_size
    assert max(written[200:]) < 1.05 * max(written[:100])
    assert 2 * sizes[100] < sizes[300] < 3.15 * sizes[100]


def test_a_finished_turn_keeps_each_message_once_and_no_task():
    store = MemoryStore()
    echo(Runtime(store)).invoke("hello", thread_id="t")
    row = store.thread("t")
    content = store.content(row.incarnation)
    assert (content.tasks, len(content.messages)) == ({}, 2)
    assert json.loads(row.head).keys() == {
        *("state", "turn_id", "run_id", "agent_id", "shape", "seq_before_turn"),
        *("usage", "first_message", "turn", "last_seq"),
    }


@pytest.mark.parametrize("commit", range(1, COMMITS))
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("error", "state"), [(KeyboardInterrupt, "cancelled"), (OSError, "failed")]
)
def test_a_run_ends_properly_whether_or_not_a_commit_that_raised_was_made(
    commit, when, error, state
):
    store, heard, ran = MemoryStore(), Heard(), []
    with Runtime(store, watch=False) as runtime:
        with pytest.raises(ZeroDivisionError):  # the next turn's first commit closes this one
            Agent("a", model=ScriptedModel(ZeroDivisionError()), runtime=runtime).invoke(
                "earlier", thread_id="t"
            )
        runtime.subscribe("t", heard)
        agent = worker(runtime, lambda task, key: ran.append(task))
        tap(store, "commit", call=commit, **{when: raising(error)})
        with pytest.raises(error):
            agent.invoke("go", thread_id="t")
        log = runtime.events("t")
        assert (runtime.status("t").state, kinds(log)[-1]) == (state, f"Run{state.title()}")
        assert kinds(log).count("RunStarted") == 2
        assert heard.until_seq(len(log)) == log
        assert texts(runtime.history("t")).count("earlier") == 1
        if when == "after":
            assert (agent.recover("t"), ran) == ("ABC", TASKS)
