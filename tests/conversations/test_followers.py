"""Thread subscriptions. A second runtime on the same store stands for another process."""

import threading

import pytest

from agents_sync import Agent, ClaimLostError, DisconnectReason, Runtime, Skill, StoreError, Token
from agents_sync.store import MemoryStore, Write
from agents_sync.testing import ScriptedModel
from support.stored import Heard, echo, kinds, raising, tap
from support.waiting import PATIENCE, wait_until

pytest_plugins = ["support.stored"]


@pytest.fixture
def far(store):
    return Runtime(store)


@pytest.fixture
def watching(store):
    with Runtime(store, poll_interval=0.005) as runtime:
        yield runtime


@pytest.fixture
def blind(store):
    """With no watch, nothing reads the store behind a test's back."""
    with Runtime(store, watch=False, poll_interval=0.001) as runtime:
        yield runtime


def turn(runtime, query="hello", **options):
    echo(runtime).invoke(query, thread_id="t", **options)


def follow(runtime, gate=None, **options):
    heard = Heard(gate)
    runtime.subscribe("t", heard, **options)
    return heard


def test_it_replays_then_follows_but_only_local_runs_are_live(watching, far):
    turn(far)
    heard = follow(watching, after_seq=1)
    turn(far, "remote")
    turn(watching, "local")
    turn(far, "remote")
    assert heard.until_seq(12) == far.events("t", after_seq=1)
    assert "".join(event.text for event in heard if isinstance(event, Token)) == "re: local"
    assert kinds(heard)[5:-3] == [
        *("RunStarted", "SkillStarted", "ModelCallStarted", "Token", "Token"),
        *("ModelCallCompleted", "SkillCompleted", "RunCompleted"),
    ]


def test_it_can_join_a_local_run_in_the_middle(watching):
    began, go = threading.Event(), threading.Event()
    agent = Agent("a", model=ScriptedModel(["early", began.set, go, "late"]), runtime=watching)
    session = agent.stream("hello", thread_id="t")
    assert began.wait(PATIENCE)
    heard = follow(watching)
    go.set()
    session.result(PATIENCE)
    assert heard.until_seq(3) == watching.events("t")
    assert [event.text for event in heard if isinstance(event, Token)] == ["late"]


@pytest.mark.parametrize("method", ["claim", "commit"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_subscribing_at_any_step_of_a_runs_start_misses_nothing(store, blind, method, when):
    heard = Heard()
    tap(store, method, **{when: lambda: blind.subscribe("t", heard)})
    turn(blind)
    assert heard.until_seq(3) == blind.events("t")
    assert kinds(heard).count("Token") == 2


def test_cancelling_ends_it_and_its_threads(watching):
    before, heard = set(threading.enumerate()), Heard()
    subscription = watching.subscribe("t", heard)
    subscription.cancel()
    assert subscription.wait(PATIENCE)
    turn(watching)
    wait_until(lambda: set(threading.enumerate()) <= before)
    assert heard == []


@pytest.mark.parametrize("reveal", [turn, follow])
def test_without_the_watch_a_local_commit_or_a_new_subscription_reveals(blind, far, reveal):
    heard = follow(blind)
    turn(far)
    assert heard == []
    assert "agents_sync-watch" not in [thread.name for thread in threading.enumerate()]
    reveal(blind)
    log = far.events("t")
    assert heard.until_seq(len(log)) == log


def test_a_long_log_is_read_as_the_listener_gets_to_it(store, watching, far):
    def chatty(query, ctx):
        for number in range(700):
            ctx.emit("app.number", 1, number)
        return "done"

    gate, pages, events = threading.Event(), [], store.events
    store.events = lambda *args: pages.append(args) or events(*args)
    heard = follow(watching, gate, capacity=1)
    agent = Agent("a", skills=[Skill("s", implemented_by=chatty)], runtime=far)
    agent.invoke("go", thread_id="t")
    heard.until_seq(1)
    assert len(pages) == 1
    gate.set()
    assert [event.seq for event in heard.until_seq(702)] == list(range(1, 703))


@pytest.mark.parametrize("method", ["thread", "events"])
def test_a_failed_read_ends_it_after_what_is_queued(store, blind, far, method):
    gate, error = threading.Event(), StoreError("unreadable")
    heard = follow(blind, gate)
    turn(blind)
    turn(far)
    tap(store, "claim", after=lambda: setattr(store, method, raising(error)))
    turn(blind)
    gate.set()
    end = heard.until_disconnected()
    assert (end.reason, end.error, end.last_seq) == (DisconnectReason.REPLAY_FAILED, error, 3)


@pytest.mark.parametrize("closed", ["store", "runtime"])
def test_closing_ends_it_after_what_is_queued(store, watching, closed):
    gate = threading.Event()
    heard = follow(watching, gate)
    turn(watching)
    (store if closed == "store" else watching).close()
    gate.set()
    end = heard.until_disconnected()
    assert (end.reason, end.last_seq) == (DisconnectReason.REPLAY_FAILED, 3)
    assert "closed" in str(end.error)


def test_a_subscription_that_races_with_close_is_ended_too(store, blind):
    tap(store, "thread", after=blind.close)
    assert follow(blind).until_disconnected().reason == DisconnectReason.REPLAY_FAILED


@pytest.mark.parametrize("capacity", [1, 1024], ids=["lagging", "keeping up"])
def test_deletion_ends_it_after_what_is_queued(blind, capacity):
    gate = threading.Event()
    heard = follow(blind, gate, capacity=capacity)
    turn(blind)
    turn(blind)
    blind.delete_thread("t")
    turn(blind, "new")
    gate.set()
    end = heard.until_disconnected()
    assert end.reason == DisconnectReason.THREAD_DELETED
    assert [event.seq for event in heard.durable] == list(range(1, end.last_seq + 1))
    assert (end.last_seq == 6) == (capacity > 1)


def test_deletion_elsewhere_ends_it_at_the_next_read(watching, far):
    turn(far)
    heard = follow(watching)
    heard.until_seq(3)
    far.delete_thread("t")
    assert heard.until_disconnected().reason == DisconnectReason.THREAD_DELETED


def test_it_never_continues_into_a_longer_thread_of_the_same_id(blind, far):
    turn(far)
    heard = follow(blind)
    old = heard.until_seq(3)
    far.delete_thread("t")
    turn(far)
    turn(blind)
    assert heard.until_disconnected().reason == DisconnectReason.THREAD_DELETED
    assert heard[:-1] == old


def test_deletion_ends_one_that_had_not_yet_seen_the_thread(blind, far):
    heard = follow(blind)
    turn(far)
    blind.delete_thread("t")
    assert heard.until_disconnected().reason == DisconnectReason.THREAD_DELETED


def reuse(runtime, heard, tenant_id):
    turn(runtime, "new", tenant_id=tenant_id)
    runtime.subscribe("t", heard, tenant_id=tenant_id)


@pytest.mark.parametrize("tenant_id", [None, "other"])
def test_a_slow_deletion_does_not_end_the_next_threads_subscriptions(store, blind, tenant_id):
    heard = Heard()
    turn(blind)
    tap(store, "delete", after=lambda: reuse(blind, heard, tenant_id))
    blind.delete_thread("t")
    turn(blind, tenant_id=tenant_id)
    assert heard.until_seq(6) == blind.events("t", tenant_id=tenant_id)


@pytest.mark.parametrize("tenant_id", [None, "other"])
def test_nor_does_a_slow_run_of_the_deleted_thread(store, blind, tenant_id):
    heard = Heard()
    tap(store, "claim", after=lambda: blind.delete_thread("t") and reuse(blind, heard, tenant_id))
    with pytest.raises(ClaimLostError):
        turn(blind)
    turn(blind, tenant_id=tenant_id)
    assert heard.until_seq(6) == blind.events("t", tenant_id=tenant_id)


def test_an_overtaken_read_does_not_pass_for_a_deletion(store, blind):
    tap(store, "thread", call=2, after=lambda: turn(blind))  # The first checks the tenant.
    heard = follow(blind)
    turn(blind)
    assert heard.until_seq(6) == blind.events("t")


def test_a_deletion_that_overtakes_the_first_read_is_noticed(store, blind, far):
    turn(far)
    tap(store, "thread", call=2, after=lambda: far.delete_thread("t"))
    end = follow(blind, after_seq=3).until_disconnected()
    assert end.reason == DisconnectReason.THREAD_DELETED


def test_a_local_run_that_has_lost_its_claim_does_not_hide_its_successor(store, far):
    claims, claim, began = [], store.claim, threading.Event()
    store.claim = lambda *args, **keywords: claims.append(claim(*args, **keywords)) or claims[-1]
    with Runtime(store, watch=False, poll_interval=3600) as runtime:
        agent = Agent("echo", model=ScriptedModel([began.set, threading.Event()]), runtime=runtime)
        with agent.stream("hello", thread_id="t"):
            assert began.wait(PATIENCE)
            store.commit(claims[0], Write(release=True))  # As if its lease had run out.
            echo(far).recover("t")
            assert follow(runtime).until_seq(4) == far.events("t")


def test_a_change_does_not_wait_for_the_whole_of_a_poll():
    read, polling, go_on = [], threading.Event(), threading.Event()

    class Slow(MemoryStore):
        def thread(self, thread_id):
            if threading.current_thread().name == "agents_sync-watch":
                polling.set()
                assert go_on.wait(PATIENCE)
                read.append(thread_id)
            return super().thread(thread_id)

    with Slow() as store, Runtime(store, poll_interval=3600) as runtime:
        follow(runtime)
        assert polling.wait(PATIENCE)  # The watch thread is held in its first poll, of "t" alone.
        others = [str(number) for number in range(40)]
        for thread_id in others:
            runtime.subscribe(thread_id, Heard(None))
        (changed,) = store._watchers.values()
        tap(store, "thread", before=lambda: changed("39"))  # At the next poll's first read.
        changed(None)
        go_on.set()
        wait_until(lambda: set(others) <= set(read))
    assert read.index("39") < read.index("20")


def test_a_poll_leaves_out_the_followers_that_need_no_watch():
    with Runtime(MemoryStore(), watch=False) as runtime:
        for number in range(40):
            runtime.subscribe(str(number), Heard(None))
        subscriptions = runtime._storage.subscriptions
        subscriptions._begin_poll_if_due()
        assert subscriptions._unpolled == []
