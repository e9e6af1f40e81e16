"""A store that fails gives a clear error, ends every stream and loses nothing committed."""

import asyncio
import resource
import signal
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import pytest

from agents_sync import (
    Agent,
    Answer,
    AnswerError,
    DisconnectReason,
    Failed,
    InputError,
    Message,
    OutputError,
    RunSuspendedError,
    Runtime,
    Skill,
    StoreError,
    Token,
)
from agents_sync.model import LlmResponse, ModelClient, Text, Thinking
from agents_sync.store import SqliteStore, open_store
from agents_sync.testing import ScriptedModel, call
from support.stored import COMMITS, Heard, echo, kinds, raising, tap, texts, worker
from support.waiting import PATIENCE, wait_until

pytest_plugins = ["support.stored"]


def failure_of(session):
    """The error that ends the owner's stream, a listener, an observer and both kinds of result."""
    heard = Heard()
    session.subscribe(heard)
    tokens = session.observe(Token)
    *_, last = session.iter_events()
    list(tokens)

    async def result():
        await session

    for ask in (session.result, lambda: asyncio.run(result())):
        with pytest.raises(StoreError) as raised:
            ask()
        assert raised.value is last.cause
    assert isinstance(last, Failed)
    assert heard[-1] is last
    return last.cause, heard.durable


@pytest.mark.parametrize("commit", range(1, COMMITS + 1))
@pytest.mark.parametrize("when", ["before", "after"])
def test_any_one_commit_may_fail(any_url, commit, when):
    """After stands for a commit that was made, although its caller was told that it failed."""
    error, followed = StoreError("The disk is full."), Heard()
    with open_store(any_url) as store, Runtime(store, poll_interval=0.01) as runtime:
        runtime.subscribe("t", followed)
        agent = worker(runtime, on_error=lambda error, call: "No handler may hide it.")
        tap(store, "commit", call=commit, **{when: raising(error)})
        cause, delivered = failure_of(agent.session("go", thread_id="t", request_id="r"))
        assert cause is error
        assert delivered == runtime.events("t")[: len(delivered)]
        assert agent.invoke("go", thread_id="t", request_id="r") == "ABC"
        log = runtime.events("t")
        assert kinds(log).count("ToolExecuted") == 3
        assert followed.until_seq(len(log)) == log
        assert texts(runtime.history("t")) == ["go", "", "A", "B", "C", "ABC"]


def test_a_full_disk(tmp_path, fork):
    url = f"sqlite:///{tmp_path}/runs.db"

    def agent(runtime):
        def fetch() -> str:
            """Fetch."""
            return "x" * 1_000_000

        model = ScriptedModel(lambda r: call("fetch") if r.messages[-1].role == "user" else "ok")
        return Agent("a", model=model, tools=[fetch], runtime=runtime)

    def fill():
        with Runtime(url) as runtime:
            echo(runtime).invoke("earlier", thread_id="t")
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
            return failure_of(agent(runtime).session("go", thread_id="t"))

    error, delivered = fork(fill).result()
    assert "disk" in str(error)
    with Runtime(url) as runtime:
        assert runtime.events("t", after_seq=3) == delivered
        assert agent(runtime).recover("t") == "ok"
        assert texts(runtime.history("t"))[:3] == ["earlier", "re: earlier", "go"]


def test_a_locked_database(tmp_path):
    path = tmp_path / "runs.db"
    with (
        SqliteStore(path, timeout=0.05) as store,
        Runtime(store, lease=3) as runtime,
        closing(sqlite3.connect(path, check_same_thread=False)) as other,
    ):
        agent = worker(runtime, lambda task, key: task == "b" and other.execute("BEGIN IMMEDIATE"))
        error, delivered = failure_of(agent.session("go", thread_id="t"))
        assert "stayed locked" in str(error)
        other.rollback()
        assert runtime.events("t") == delivered
        wait_until(lambda: runtime.status("t").state == "interrupted")
        assert worker(runtime).recover("t") == "ABC"


def execute(statement):
    def change(path):
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute(statement)

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b"garbage!" * 20 + path.read_bytes()[160:]), "damaged"),
        (execute("UPDATE agents_sync_schema SET agents_sync_version = 999"), "newer format"),
        (execute("UPDATE agents_sync_threads SET head = '[]'"), "damaged, or from a newer"),
        (
            execute("UPDATE agents_sync_threads SET head = replace(head, 'completed', 'novel')"),
            "damaged, or from a newer",
        ),
        (execute("UPDATE agents_sync_messages SET body = '{'"), "damaged, or from a newer"),
    ],
    ids=["file", "newer", "head", "state", "message"],
)
def test_a_corrupt_or_newer_database_is_refused(tmp_path, damage, message):
    path = tmp_path / "runs.db"
    with Runtime(f"sqlite:///{path}") as runtime:
        echo(runtime).invoke("earlier", thread_id="t")
    damage(path)
    with Runtime(f"sqlite:///{path}") as runtime:
        agent, heard = echo(runtime), Heard()
        session = agent.session("hello", thread_id="t")
        listener = session.subscribe(heard)
        for attempt in (session.iter_events, lambda: runtime.history("t")):
            with pytest.raises(StoreError, match=message):
                attempt()
        assert listener.wait(PATIENCE)
        assert (kinds(heard), agent.model.requests) == (["Failed"], [])


def test_a_damaged_event_ends_a_subscription(tmp_path):
    path, heard = tmp_path / "runs.db", Heard()
    with Runtime(f"sqlite:///{path}") as runtime:
        echo(runtime).invoke("earlier", thread_id="t")
        execute("UPDATE agents_sync_events SET body = '{}' WHERE seq = 2")(path)
        runtime.subscribe("t", heard)
        end = heard.until_disconnected()
        assert end.reason == DisconnectReason.REPLAY_FAILED
        assert "damaged" in str(end.error)


@dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    "value", [threading.Lock(), Point(1), {1: 2}, b"\xff"], ids=lambda v: type(v).__name__
)
@pytest.mark.parametrize("side", ["input", "output"])
def test_a_value_that_would_not_come_back_is_refused(runtime, value, side):
    skill = Skill("s", implemented_by=lambda _: value if side == "output" else "fine")
    agent = Agent("a", skills=[skill], input_type=Any, output_type=Any, runtime=runtime)
    query = value if side == "input" else "go"
    echo(runtime).invoke("earlier", thread_id="t")
    if side == "input":
        with pytest.raises(InputError, match=f"A {type(value).__name__} cannot be stored"):
            agent.session(query, thread_id="t").start()
    else:
        error, delivered = failure_of(agent.session(query, thread_id="t"))
        assert f"A {type(value).__name__} cannot be stored" in str(error)
        assert kinds(delivered) == ["RunStarted", "TaskFailed", "RunFailed"]
    assert echo(runtime).invoke("later", thread_id="t") == "re: later"
    assert texts(runtime.history("t"))[:2] == ["earlier", "re: earlier"]
    assert agent.invoke(query) == (value if side == "output" else "fine")  # Needs no storing.


def test_a_reply_a_result_or_an_answer_with_no_json_form(runtime):
    class Odd(ModelClient):
        def chat(self, request):
            thought = Thinking("hm", {"odd": object()})
            return LlmResponse(Message("assistant", (thought, Text("hi"))))

    error, _ = failure_of(Agent("a", model=Odd(), runtime=runtime).session("go", thread_id="a"))
    assert "provider_data" in str(error)

    def lock() -> Any:
        """Give a lock."""
        return threading.Lock()

    agent = Agent("b", model=ScriptedModel(call("lock")), tools=[lock], runtime=runtime)
    with pytest.raises(OutputError, match="no JSON form"):
        agent.invoke("go", thread_id="b")

    asks = Skill("s", implemented_by=lambda query, ctx: ctx.ask("What?"))
    agent = Agent("c", skills=[asks], runtime=runtime)
    with pytest.raises(RunSuspendedError) as raised:
        agent.invoke("go", thread_id="c")
    with pytest.raises(AnswerError, match="no JSON form"):
        agent.resume("c", [Answer.reply(raised.value.pending[0].id, threading.Lock())])
    assert [runtime.status(name).state for name in "abc"] == ["failed", "failed", "suspended"]


def test_any_text_comes_back_as_it_was(runtime):
    text = "nul \0, CRLF \r\n, \u2028, 🙂, '); --"
    assert echo(runtime).invoke(text, thread_id="日本/'%_") == f"re: {text}"
    assert texts(runtime.history("日本/'%_")) == [text, f"re: {text}"]
