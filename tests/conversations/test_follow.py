"""`runtime.follow`. A second runtime on the same store stands for another process."""

import asyncio
import gc
import threading
from dataclasses import dataclass

import pytest

from agents_sync import (
    Agent,
    Answer,
    Block,
    Cancelled,
    Completed,
    DeadlineExceededError,
    DisconnectedError,
    DisconnectReason,
    DurableEvent,
    GuardrailError,
    InputError,
    ProviderError,
    RunSuspendedError,
    Runtime,
    StoreError,
    Suspended,
    TenantMismatchError,
    ThreadNotFoundError,
    ThreadStateError,
    Usage,
    UsageError,
    tool,
)
from agents_sync.conversations import subscriptions
from agents_sync.testing import ScriptedModel, call
from support.clocks import LONG_LEASE, let_a_lease_pass
from support.consumers import Gate, in_thread, playing, runtime_threads, texts
from support.stored import COMMITS, die, echo, kinds, processes, raising, tap, worker
from support.waiting import PATIENCE, wait_until

pytest_plugins = ["support.stored"]


@pytest.fixture
def near(store):
    with Runtime(store, poll_interval=0.005) as runtime:
        yield runtime


@pytest.fixture
def far(store):
    with Runtime(store) as runtime:
        yield runtime


def with_for(runtime, *args, **options):
    return list(runtime.follow(*args, **options))


def with_async_for(runtime, *args, **options):
    async def collect():
        return [event async for event in runtime.follow(*args, **options)]

    return asyncio.run(collect())


both_ways = pytest.mark.parametrize("follow", [with_for, with_async_for])


def durable(events):
    return [event for event in events if isinstance(event, DurableEvent)]


def held(runtime, **options):
    """A turn that has written "early", and the event that lets it write "late"."""
    began, go = threading.Event(), threading.Event()
    agent = playing("early", began.set, go, "late", runtime=runtime)
    session = agent.stream("go", thread_id="t", **options)
    assert began.wait(PATIENCE)
    return session, go


@both_ways
def test_a_finished_turn_is_its_own_events_and_then_its_outcome(near, far, follow):
    for number in "123":
        echo(far).invoke(number, thread_id="t", request_id=number, tenant_id="ann")
    log = far.events("t", tenant_id="ann")
    *events, outcome = follow(near, "t", tenant_id="ann")
    assert (events, outcome.output, outcome.usage) == (log[6:], "re: 3", Usage(3, 4))
    *events, outcome = follow(near, "t", "2", tenant_id="ann")
    assert (events, outcome.output, outcome.run_id) == (log[3:6], "re: 2", log[3].run_id)
    assert follow(near, "t", "2", tenant_id="ann", after_seq=5) == [log[5], outcome]
    assert follow(near, "t", "2", tenant_id="ann", after_seq=99) == [outcome]


def test_a_local_turn_is_live_and_a_remote_one_is_durable(near, far):
    session, go = held(far)
    local, remote = far.follow("t"), near.follow("t")
    go.set()
    local, remote = list(local), list(remote)
    assert (texts(local), texts(remote)) == (["early", "late"], [])
    assert durable(local) == remote[:-1] == far.events("t")
    assert local[-1].output == remote[-1].output == session.result()


@both_ways
def test_it_follows_a_turn_in_another_process(url, fork, follow):
    began, go = processes.Event(), processes.Event()

    def turn():
        with Runtime(url) as runtime:
            agent = playing(began.set, lambda: go.wait(PATIENCE), "Done.", runtime=runtime)
            return agent.invoke("go", thread_id="t", request_id="r")

    child = fork(turn)
    assert began.wait(PATIENCE)
    with Runtime(url, poll_interval=0.005, watch=False) as runtime:
        tap(runtime._storage.store, "events", after=go.set)
        *events, outcome = follow(runtime, "t", "r")
        assert events == runtime.events("t")
    assert outcome.output == child.result() == "Done."


def test_a_killed_process_ends_it_with_a_failure(url, fork):
    began, go = processes.Event(), processes.Event()

    def turn():
        runtime = Runtime(url, lease=LONG_LEASE)
        agent = playing(began.set, lambda: go.wait(PATIENCE), die, runtime=runtime)
        agent.invoke("go", thread_id="t")

    child = fork(turn)
    assert began.wait(PATIENCE)
    with Runtime(url, poll_interval=0.01) as runtime:
        stream = runtime.follow("t")
        go.set()
        child.assert_killed()
        let_a_lease_pass(url)
        events = list(stream)
    assert kinds(events) == ["RunStarted", "Failed"]
    assert "Recover it" in str(events[-1].cause)


@pytest.mark.parametrize("where", ["local", "remote"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_joining_at_any_commit_misses_and_repeats_nothing(store, near, far, where, when):
    follower, streams = far if where == "local" else near, []
    echo(far).invoke("An earlier turn, of which it gets nothing.", thread_id="t")
    for commit in range(1, COMMITS + 1):
        before = len(far.events("t"))
        tap(store, "commit", call=commit, **{when: lambda: streams.append(follower.follow("t"))})
        worker(far).invoke("go", thread_id="t")
        *events, outcome = streams.pop()
        assert (durable(events), outcome.output) == (far.events("t")[before:], "ABC")


def test_it_stays_with_its_turn_when_later_ones_overtake_it(store, far):
    session, go = held(far)
    with Runtime(store, poll_interval=0.001) as near, Gate() as gate:
        stream = near.follow("t")
        refresh = near._storage.subscriptions._refresh
        near._storage.subscriptions._refresh = lambda *args: (gate(), refresh(*args))
        go.set()
        gate.wait()
        session.result()
        echo(far).invoke("next", thread_id="t")
        gate.open()
        *events, outcome = stream
    assert (events, outcome.output) == (far.events("t")[:3], "earlylate")


def test_a_resumed_turn_is_followed_from_its_beginning(near):
    pay = tool(lambda: "Paid.", name="pay", needs_approval=True)
    agent = Agent("a", model=ScriptedModel(call("pay"), "Done."), tools=[pay], runtime=near)
    with pytest.raises(RunSuspendedError) as suspended:
        agent.invoke("go", thread_id="t", request_id="r")
    outcome = with_for(near, "t", "r")[-1]
    assert isinstance(outcome, Suspended) and outcome.pending == tuple(suspended.value.pending)
    agent.resume("t", [Answer.approve(outcome.pending[0].id)])
    *events, outcome = near.follow("t", "r")
    assert (events, outcome.output) == (near.events("t"), "Done.")


def block(answer):
    raise Block("A secret reason.")


@pytest.mark.parametrize(
    ("agent", "timeout", "error"),
    [
        (playing(ProviderError("A secret message.")), None, ProviderError),
        (playing(threading.Event()), 0.05, DeadlineExceededError),
        (playing("a", output_guardrails=[block]), None, GuardrailError),
    ],
)
def test_a_failure_has_its_type_but_not_its_message(near, agent, timeout, error):
    with pytest.raises(error):
        agent.with_runtime(near).invoke("go", thread_id="t", timeout=timeout)
    cause = with_for(near, "t")[-1].cause
    assert type(cause) is error and "secret" not in str(cause)


def test_a_typed_output_is_json_data(near):
    @dataclass
    class Order:
        item: str

    playing('{"item": "tea"}', output_type=Order, runtime=near).invoke("go", thread_id="t")
    assert with_for(near, "t")[-1].output == {"item": "tea"}


def test_a_cancellation_is_the_outcome(near, far):
    session, _ = held(far)
    streams = [near.follow("t"), far.follow("t")]
    session.cancel()
    assert [type(list(stream)[-1]) for stream in streams] == [Cancelled] * 2


@both_ways
def test_refusals(near, follow):
    echo(near).invoke("go", thread_id="t", tenant_id="ann")
    for arguments, options, error in [
        (["none"], {}, ThreadNotFoundError),
        (["t"], {"tenant_id": "bob"}, TenantMismatchError),
        (["t"], {}, TenantMismatchError),
        (["t", "unknown"], {"tenant_id": "ann"}, ThreadStateError),
        ([""], {}, InputError),
        (["t"], {"tenant_id": "ann", "after_seq": -1}, InputError),
    ]:
        with pytest.raises(error):
            follow(near, *arguments, **options)
    wait_until(lambda: not near._storage.subscriptions._followers)
    near.close()
    with pytest.raises(UsageError, match="closed"):
        follow(near, "t", tenant_id="ann")


def test_a_refusal_is_raised_however_late_the_first_read_comes(near):
    async def main():
        stream = near.follow("t", "unknown")
        wait_until(lambda: "agents_sync-watch" not in runtime_threads())
        await anext(stream)

    echo(near).invoke("go", thread_id="t")
    with pytest.raises(ThreadStateError, match="no request 'unknown'"):
        asyncio.run(main())


@pytest.mark.parametrize("leave", [lambda streams: streams[0].close(), list.clear])
def test_leaving_ends_the_watch_and_not_the_turn(near, leave):
    session, go = held(near)
    streams = [near.follow("t")]
    next(streams[0])
    leave(streams)
    gc.collect()
    wait_until(lambda: "agents_sync-watch" not in runtime_threads())
    go.set()
    assert session.result() == "earlylate"


@pytest.mark.parametrize("cause", ["deletion", "closing", "a failed read"])
def test_it_is_told_when_it_can_follow_no_longer(store, near, far, cause, monkeypatch):
    session, go = held(far)
    stream = near.follow("t")
    if cause == "deletion":
        far.delete_thread("t")
    elif cause == "closing":
        near.close()
    else:
        monkeypatch.setattr(store, "thread", raising(StoreError("Down.")))
        go.set()
    with pytest.raises(DisconnectedError) as caught:
        list(stream)
    deleted = caught.value.reason is DisconnectReason.THREAD_DELETED
    assert deleted == (cause == "deletion")
    session.cancel()


def test_in_an_event_loop_it_never_waits_on_the_store(store, near):
    echo(near).invoke("go", thread_id="t")

    async def main():
        with Gate() as gate:
            tap(store, "thread", before=gate)
            first = asyncio.ensure_future(anext(stream := near.follow("t")))
            while not gate.reached.is_set():
                await asyncio.sleep(0.001)
            assert not first.done()
        return [await first, *[event async for event in stream]]

    assert isinstance(asyncio.run(main())[-1], Completed)


@pytest.mark.postgres
def test_postgresql_tells_it_without_polling(postgres_url, monkeypatch):
    monkeypatch.setattr(subscriptions, "NOTIFIED_POLL_SECONDS", 3600)
    with Runtime(postgres_url) as far, Runtime(postgres_url, poll_interval=0.001) as near:
        session, go = held(far)
        store, reads = near._storage.store, []
        read = store.thread
        monkeypatch.setattr(store, "thread", lambda id: (reads.append(id), read(id))[1])
        events = in_thread(with_for, near, "t")
        wait_until(lambda: reads and store.notifies)
        for _ in range(15):  # Many poll intervals pass.
            echo(far).invoke("go", thread_id="other")
        go.set()
        assert events()[-1].output == session.result()
        assert len(reads) < 12


def test_a_new_follower_does_not_update_the_earlier_ones(monkeypatch):
    def update(follower, *args):
        if threading.current_thread() is joiner:
            updated.append(follower)
        return original(follower, *args)

    updated, original = [], subscriptions.TurnFollower.update
    joiner = threading.current_thread()
    monkeypatch.setattr(subscriptions.TurnFollower, "update", update)
    with Runtime("memory://") as runtime:
        echo(runtime).submit("Hi", thread_id="t")
        streams = [runtime.follow("t") for _ in range(50)]
        assert len(streams) <= len(updated) <= 2 * len(streams)
