"""The relay on a real Redis. Two runtimes on one store stand for two processes."""

import asyncio
import logging
import ssl
import threading

import pytest

from agents_sync import (
    Agent,
    Answer,
    Block,
    Budget,
    ClaimLostError,
    ConfigurationError,
    DurableEvent,
    Failed,
    GuardrailError,
    LiveGap,
    Nested,
    Runtime,
    Suspended,
    TenantMismatchError,
    tool,
)
from agents_sync.conversations.relay import merging, relay, streams
from agents_sync.model import ThinkingChunk
from agents_sync.store import MemoryStore
from agents_sync.testing import ScriptedModel, call
from support.consumers import Gate, in_thread, names, numbers, runtime_threads, texts
from support.processes import run_python
from support.redis_server import RedisServer
from support.stored import Heard, echo
from support.waiting import PATIENCE, wait_until

pytest_plugins = ["support.stored"]
pytestmark = pytest.mark.workers


@pytest.fixture
def runtimes(redis_server):
    """Makes runtimes that never poll the store, so the relay must tell them when to look."""
    store, made = MemoryStore(), []

    def make(relay=redis_server.url, poll_interval=3600):
        made.append(Runtime(store, relay=relay, poll_interval=poll_interval))
        return made[-1]

    yield make
    for runtime in made:
        runtime.close(0)


@pytest.fixture
def near(runtimes):
    return runtimes()


@pytest.fixture
def far(runtimes):
    return runtimes()


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A slow machine must not pass for a Redis that has failed."""
    monkeypatch.setattr(merging, "PATIENCE_SECONDS", PATIENCE)
    monkeypatch.setattr(relay, "WAIT_SECONDS", PATIENCE)


@pytest.fixture
def impatient(patient, monkeypatch):
    monkeypatch.setattr(merging, "PATIENCE_SECONDS", 0.2)


def look_up(what: str) -> dict:
    """Look something up."""
    return {"found": what}


def playing(runtime, *replies, **options):
    return Agent("a", model=ScriptedModel(*replies), runtime=runtime, **options)


def start(agent, **options):
    """A running session, and all that a consumer in its own process gets."""
    session, own = agent.session("go", thread_id="t", **options), []
    session.subscribe(own.append, overflow="block", nested=True)
    session.start()
    return session, own


def until(stream, text):
    """Read up to the token with this text."""
    events = []
    while texts(events[-1:]) != [text]:
        events.append(next(stream))
    return events


def flushed(runtime):
    runtime._storage.relay._flusher.flush(PATIENCE)


@pytest.mark.parametrize("joins", ["early", "late", "after the end"])
def test_a_follower_gets_what_the_runs_own_consumer_gets(near, far, joins):
    gates = {"early": Gate(), "late": Gate()}
    first = [
        gates["early"],
        ThinkingChunk("Hm"),
        "Let ",
        "me \ud83d\x7f\x00\n",
        call("look_up", what="ü"),
    ]
    agent = playing(far, first, [*numbers(3000), gates["late"], "done"], tools=[look_up])
    session, own = start(agent)
    for name, gate in gates.items():
        with gate:
            gate.wait()
            if name == joins:
                stream = near.follow("t")
    session.result(PATIENCE)
    if joins not in gates:
        stream = near.follow("t")
    assert list(stream) == own
    assert len(texts(own)) == 3003


def test_tokens_come_while_the_run_is_under_way_also_to_an_event_loop(near, far):
    async def follow():
        seen = []
        async for event in near.follow("t"):
            seen.append(event)
            if texts([event]) == ["early"]:
                gate.open()
        return seen

    with Gate() as gate:
        start(playing(far, ["early", gate, "late"]))
        gate.wait()
        assert texts(asyncio.run(follow())) == ["early", "late"]


def test_after_seq_is_a_cursor_for_live_events_too(near, far):
    agent = playing(far, ["Let me see.", call("look_up", what="x")], "It is.", tools=[look_up])
    session, own = start(agent)
    session.result(PATIENCE)
    for index, event in enumerate(own):
        if isinstance(event, DurableEvent):
            assert list(near.follow("t", after_seq=event.seq)) == own[index + 1 :]


@pytest.mark.parametrize("nested", [False, True])
def test_parallel_subagents_keep_their_order(near, far, nested):
    def child(name):
        return Agent(name, model=ScriptedModel(numbers(50), delay=0.001), description="Helps.")

    calls = [call("b", task="x"), call("c", task="y")]
    session, own = start(playing(far, calls, "Done.", subagents=[child("b"), child("c")]))
    session.result(PATIENCE)
    assert len(texts([event.event for event in own if type(event) is Nested])) == 100
    wanted = [event for event in own if nested or type(event) is not Nested]
    assert list(near.follow("t", nested=nested)) == wanted


def test_a_turn_that_moves_to_the_followers_process_keeps_its_order(near, far):
    tools = [tool(look_up, needs_approval=True)]
    start(playing(far, ["May I?", call("look_up", what="x")], tools=tools))
    *_, outcome = near.follow("t")
    assert isinstance(outcome, Suspended)
    with Gate() as gate:
        agent = playing(near, ["Yes", gate, "."], tools=tools)
        resumed = in_thread(agent.resume, "t", [Answer.approve(outcome.pending[0].id)])
        gate.wait()
        stream = near.follow("t")
        events = until(stream, "Yes")
    events += stream
    assert resumed() == "Yes."
    assert texts(events) == ["May I?", "Yes", "."]
    assert [e for e in events if isinstance(e, DurableEvent)] == near.events("t")
    assert "LiveGap" not in names(events)


def test_a_subscription_is_live_for_every_later_run_wherever_it_is(runtimes, far):
    near = runtimes(poll_interval=0.01)
    echo(far).invoke("before", thread_id="t")
    heard = Heard()
    near.subscribe("t", heard)
    for runtime, query in [(far, "far"), (near, "near"), (far, "far"), (far, "again")]:
        echo(runtime).invoke(query, thread_id="t")
    assert heard.until_seq(15) == near.events("t")
    assert "".join(texts(heard)) == "re: farre: nearre: farre: again"
    turn = ["RunStarted", "SkillStarted", "ModelCallStarted", "Token", "Token"]
    turn += ["ModelCallCompleted", "SkillCompleted", "RunCompleted"]
    assert names(heard)[3:] == turn * 4


def test_a_cancelled_run_ends_its_followers(runtimes, near):
    far = runtimes(poll_interval=0.01)
    start(playing(far, ["early", threading.Event()]))
    stream = near.follow("t")
    until(stream, "early")
    near.cancel("t")
    assert names(stream) == ["RunCancelled", "Cancelled"]


# What is at rest in Redis


def test_all_of_it_expires_and_sooner_once_the_run_has_ended(redis_server, far):
    def lives():
        flushed(far)
        with redis_server.client() as client:
            return {client.type(key): client.ttl(key) for key in client.scan_iter()}

    with Gate() as gate:
        session, _ = start(playing(far, ["early", gate]))
        gate.wait()
        assert lives() == {"hash": pytest.approx(590, abs=10), "stream": pytest.approx(590, abs=10)}
    session.result(PATIENCE)
    assert lives() == {"hash": pytest.approx(590, abs=10), "stream": pytest.approx(50, abs=10)}


def test_expired_text_is_a_gap(redis_server, near, far, impatient):
    echo(far).invoke("hello", thread_id="t")
    flushed(far)
    with redis_server.client() as client:
        client.flushall()
    events = list(near.follow("t"))
    assert events[1] == LiveGap(dropped=0)
    assert names(events[2:]) == ["ModelCallCompleted", "RunCompleted", "Completed"]


ERASERS = {
    "delete_thread": lambda runtime: runtime.delete_thread("t", tenant_id="ann"),
    "delete_threads": lambda runtime: runtime.delete_threads(tenant_id="ann"),
    "rewind": lambda runtime: runtime.rewind("t", tenant_id="ann"),
}


@pytest.mark.parametrize("erase", ERASERS.values(), ids=ERASERS)
def test_erasing_removes_one_threads_text(redis_server, near, far, erase):
    echo(far).invoke("secret", thread_id="t", tenant_id="ann")
    echo(far).invoke("other", thread_id="u", tenant_id="bob")
    flushed(far)
    assert "secret" in redis_server.text()
    erase(near)
    assert "secret" not in redis_server.text()
    assert "other" in redis_server.text()
    echo(far).invoke("later", thread_id="t", tenant_id="ann")
    assert texts(near.follow("t", tenant_id="ann")) == ["re: ", "later"]


def test_a_run_that_has_not_heard_of_the_deletion_reaches_nobody(redis_server, runtimes, near, far):
    with Gate() as gate:
        session, _ = start(playing(far, ["secret 1", gate, "secret 2"]), tenant_id="ann")
        until(stream := near.follow("t", tenant_id="ann"), "secret 1")
        stream.close()
        with pytest.raises(TenantMismatchError):
            near.follow("t", tenant_id="bob")
        near.delete_thread("t", tenant_id="ann")
        echo(runtimes()).invoke("mine", thread_id="t", tenant_id="bob")
    with pytest.raises(ClaimLostError):
        session.result(PATIENCE)
    flushed(far)
    assert "secret" not in redis_server.text()
    assert texts(near.follow("t", tenant_id="bob")) == ["re: ", "mine"]


def test_an_erasure_waits_for_redis_to_come_back(redis_server, near, far):
    echo(far).invoke("secret", thread_id="t")
    flushed(far)
    with redis_server.client() as client:
        client.execute_command("ACL SETUSER default -evalsha")
        assert near.delete_thread("t")
        assert "secret" in redis_server.text()
        client.execute_command("ACL SETUSER default +evalsha")
    wait_until(lambda: "secret" not in redis_server.text())


def refuse(answer):
    raise Block("no")


def test_a_block_erases_the_text(redis_server, near, far):
    with Gate() as gate:
        start(playing(far, ["secret", gate], output_guardrails=[refuse], hold_output=False))
        until(stream := near.follow("t"), "secret")
    *_, outcome = stream
    assert isinstance(outcome, Failed)
    assert isinstance(outcome.cause, GuardrailError)
    flushed(far)
    assert "secret" not in redis_server.text()
    assert not {"Token", "LiveGap"} & set(names(near.follow("t")))


def test_held_text_reaches_redis_only_as_the_guardrails_left_it(redis_server, near, far):
    gate = Gate()

    def rewrite(answer):
        gate()
        return "polite"

    with gate:
        start(playing(far, "secret words", output_guardrails=[rewrite], hold_output=True))
        gate.wait()
        stream = near.follow("t")
        flushed(far)
        assert "model_call_started" in redis_server.text()
    assert texts(stream) == ["polite"]
    assert "secret" not in redis_server.text()


# When Redis fails


def test_the_run_ends_while_a_write_to_redis_hangs(redis_server, runtimes, monkeypatch, caplog):
    monkeypatch.setattr(streams, "TIMEOUT_SECONDS", 3600)
    far = runtimes()
    redis_server.hang()
    try:
        session, _ = start(playing(far, numbers(500)))
        assert session.result(PATIENCE) == "".join(numbers(500))
        assert not caplog.records
    finally:
        redis_server.resume()


@pytest.mark.parametrize("fault", ["stop", "hang"])
def test_the_run_does_not_wait_and_followers_get_a_gap(redis_server, runtimes, far, fault, caplog):
    near = runtimes(poll_interval=0.01)
    with Gate() as gate:
        session, _ = start(playing(far, ["early", gate, *numbers(500)]))
        until(stream := near.follow("t"), "early")
        getattr(redis_server, fault)()
    session.result(PATIENCE)
    events = list(stream)
    assert names(events) == ["LiveGap", "ModelCallCompleted", "RunCompleted", "Completed"]
    wait_until(lambda: not runtime_threads())
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2


def test_a_write_that_timed_out_and_is_repeated_shows_once(redis_server, near, far, caplog):
    with Gate() as first, Gate() as second:
        start(playing(far, ["a", first, "b", "c", second, "d"]))
        until(stream := near.follow("t"), "a")
        redis_server.hang()
        first.open()
        wait_until(lambda: "cannot write" in caplog.text)
        redis_server.resume()
        events = until(stream, "c")
    events += stream
    assert texts(events) == ["b", "c", "d"]
    assert "LiveGap" not in names(events)


def test_after_a_restart_the_text_goes_on_behind_a_counted_gap(redis_server, near, far):
    with Gate() as first, Gate() as second:
        start(playing(far, ["a", first, "b", second, "c"]))
        until(early := near.follow("t"), "a")
        redis_server.stop()
        redis_server.start()
        first.open()
        assert names(until(early, "b")) == ["Token"]
        late = near.follow("t")
        assert until(late, "b")[1:-1] == [LiveGap(dropped=3)]
    assert texts(early) == texts(late) == ["c"]


def test_a_run_whose_process_has_no_relay_is_a_gap(runtimes, near, impatient):
    echo(runtimes(relay=None)).invoke("hello", thread_id="t")
    assert names(near.follow("t"))[1::3] == ["LiveGap", "Completed"]


def test_an_entry_that_cannot_be_read_is_skipped(redis_server, near, far):
    with Gate() as gate, redis_server.client() as client:
        start(playing(far, ["a", gate, "b"]))
        until(stream := near.follow("t"), "a")
        [key] = client.scan_iter(_type="stream")
        newer = '[1,[[3,1,"{\\"type\\":\\"agent.newer\\",\\"version\\":1}",null]]]'
        for entry in ("junk", newer):
            client.xadd(key, {"e": entry})
    assert texts(stream) == ["b"]


# Processes


def test_it_works_in_a_forked_child_and_leaves_no_thread(redis_server, tmp_path, fork):
    def in_child():
        echo(runtime).invoke("child", thread_id="u")
        seen = texts(runtime.follow("t"))
        runtime.close()
        return seen

    with Runtime(f"sqlite:///{tmp_path}/db", relay=redis_server.url) as runtime:
        assert not runtime_threads()
        echo(runtime).invoke("parent", thread_id="t")
        assert fork(in_child).result() == ["re: ", "parent"]
        assert texts(runtime.follow("u")) == ["re: ", "child"]
        wait_until(lambda: not runtime_threads())
    with redis_server.client() as client:
        wait_until(lambda: len(client.client_list()) == 1)


def test_a_script_sends_its_last_tokens_before_it_exits(redis_server, tmp_path):
    script = """
        import sys
        from agents_sync import Agent, Runtime
        from agents_sync.conversations.relay import relay
        from agents_sync.testing import ScriptedModel

        relay.WAIT_SECONDS = 30
        runtime = Runtime(sys.argv[1], relay=sys.argv[2])
        Agent("a", model=ScriptedModel("Good bye"), runtime=runtime).invoke("Hi", thread_id="t")
    """
    store = f"sqlite:///{tmp_path}/db"
    run_python(script, store, redis_server.url)
    with Runtime(store, relay=f" {redis_server.url.replace('redis', 'REDIS')}\n") as runtime:
        assert texts(runtime.follow("t")) == ["Good ", "bye"]


@pytest.mark.parametrize(
    "url",
    [
        "rediss://:hunter2@127.0.0.1?ssl_cert_reqs=maybe",
        "",
        "127.0.0.1:6379",
        "http://:hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1:x",
        7,
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(ConfigurationError, match="relay is a URL") as raised:
        Runtime("memory://", relay=url)
    assert "hunter2" not in str(raised.value)
    assert raised.value.__suppress_context__


@pytest.mark.parametrize("given", ["CERT_REQUIRED", "required"])
def test_tls_options_are_taken_as_celery_or_redis_py_spells_them(given):
    pool = streams.Streams(f"rediss://127.0.0.1:5/0?ssl_cert_reqs={given}")._pool
    assert pool.make_connection().cert_reqs == ssl.CERT_REQUIRED


def test_the_relay_connects_again_when_its_server_has_become_a_replica(far, redis_server):
    """A name that has moved to the new primary takes effect only for a new connection."""
    playing(far, "One.").invoke("go", thread_id="before")
    flushed(far)
    with RedisServer() as primary, redis_server.client() as admin:

        def writers():
            return {each["id"] for each in admin.client_list() if each["cmd"].startswith("eval")}

        old = writers()
        assert old
        admin.replicaof("127.0.0.1", primary.port)
        playing(far, "Two.").invoke("go", thread_id="after")
        wait_until(lambda: not old & writers())


@pytest.mark.parametrize(
    ("result", "calls", "relayed"),
    [("字" * 2**23, 1, 0), ("字" * 2**19, 1, 0), ([[10**9]] * 2**17, 1, 0), ("x" * 2**19, 40, 31)],
    ids=["huge", "large when escaped", "many rows", "many large ones"],
)
def test_large_results_do_not_fill_redis(near, far, redis_server, result, calls, relayed):
    def export():
        flushed(far)
        return result

    replies = [call("export")] * calls
    agent = playing(far, *replies, "Done.", tools=[export], budget=Budget(max_model_calls=50))
    agent.invoke("go", thread_id="t")
    flushed(far)
    events = list(near.follow("t"))
    assert names(events).count("ToolCallFinished") == relayed
    assert any(isinstance(event, LiveGap) for event in events)
    assert "".join(texts(events)) == "Done."
    assert len(redis_server.text()) < relayed * 2**19 + 2**20


def test_a_relay_needs_a_store(redis_server):
    with pytest.raises(ConfigurationError, match="needs a store"):
        Runtime(relay=redis_server.url)
