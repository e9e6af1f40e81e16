"""Background threads that fail to start, die or hang, and a database that stops answering."""

import threading
from contextlib import contextmanager

import pytest

from agents_sync import (
    Agent,
    ClaimLostError,
    DeadlineExceededError,
    RunCancelledError,
    RunContext,
    Runtime,
    StoreError,
)
from agents_sync._concurrency import watchdog as watchdog_module
from agents_sync._concurrency import workers
from agents_sync._concurrency.watchdog import watchdog
from agents_sync.conversations import claims
from agents_sync.store import MemoryStore, PostgresStore
from agents_sync.testing import ScriptedModel, call
from support.clocks import LONG_LEASE, Clock, let_a_lease_pass
from support.consumers import Gate, in_thread, playing, runtime_threads
from support.stored import Heard, echo, raising, tap
from support.waiting import PATIENCE, wait_until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(workers, "_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(claims, "_LAST_CHANCE_SECONDS", 0.01)


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
def near(store):
    with Runtime(store, poll_interval=0.005) as runtime:
        yield runtime


@contextmanager
def cannot_start(role, meanwhile=lambda: None):
    """The next start of the thread with this role fails, after `meanwhile`."""
    start, failed = threading.Thread.start, []

    def failing(thread):
        if thread.name != f"agents_sync-{role}" or failed:
            return start(thread)
        failed.append(thread)
        meanwhile()
        raise RuntimeError("can't start new thread")

    wait_until(lambda: f"agents_sync-{role}" not in runtime_threads())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", failing)
        with pytest.raises(RuntimeError, match="can't start"):
            yield


def waiting(runtime):
    return playing(threading.Event(), runtime=runtime)


def assert_hears_a_remote_cancel(session, store):
    assert Runtime(store).cancel(session.thread_id, wait=False)
    with pytest.raises(RunCancelledError):
        session.result(PATIENCE)


def test_a_lease_thread_that_cannot_start_refuses_one_run_and_serves_the_next(store, near):
    other, started = waiting(near).session("go", thread_id="other"), []

    def another_run_claims():
        started.append(in_thread(other.start))
        wait_until(lambda: len(near._storage.claims._leases) == 2)

    with cannot_start("leases", another_run_claims):
        waiting(near).invoke("go", thread_id="t")
    assert (near.status("t").state, near.events("t")) == ("new", [])
    assert_hears_a_remote_cancel(started[0](), store)


@pytest.mark.parametrize("error", [StoreError("Down."), MemoryError(), SystemExit()], ids=repr)
def test_the_lease_thread_outlives_any_error(store, near, error):
    failed = threading.Event()
    tap(store, "standing", before=lambda: (failed.set(), raising(error)()))
    session = waiting(near).stream("go", thread_id="t")
    assert failed.wait(PATIENCE)
    assert_hears_a_remote_cancel(session, store)


@pytest.mark.parametrize("way", ["subscribe", "follow"])
def test_a_watch_thread_that_cannot_start_refuses_one_follower_and_serves_the_next(
    store, near, way
):
    far = Runtime(store)
    echo(far).invoke("go", thread_id="t")
    with cannot_start("watch"):
        near.subscribe("t", print) if way == "subscribe" else near.follow("t")
    assert not near._storage.subscriptions._followers
    with near.subscribe("t", heard := Heard()):
        echo(far).invoke("go", thread_id="t")
        assert heard.until_seq(6) == far.events("t")


@pytest.mark.parametrize("method", ["watch", "thread"])
def test_the_watch_thread_outlives_any_error(store, near, method):
    failed, original = threading.Event(), getattr(store, method)

    def dying(*args):
        if threading.current_thread().name == "agents_sync-watch" and not failed.is_set():
            failed.set()
            raise SystemExit
        return original(*args)

    setattr(store, method, dying)
    with near.subscribe("t", heard := Heard()):
        assert failed.wait(PATIENCE)
        echo(Runtime(store)).invoke("go", thread_id="t")
        assert heard.until_seq(3) == near.events("t")


def test_no_run_goes_without_its_deadline_if_the_watchdog_cannot_start():
    with cannot_start("watchdog"):
        waiting(None).invoke("go", timeout=0.01)
    with pytest.raises(DeadlineExceededError):
        waiting(None).invoke("go", timeout=0.01)


def test_the_watchdog_outlives_any_error():
    session = waiting(None).stream("go", timeout=0.05)
    watchdog.after(0, raising(SystemExit()))
    with pytest.raises(DeadlineExceededError):
        session.result(PATIENCE)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_thread_that_dies_between_steps_is_started_again(monkeypatch):
    stepped = threading.Event()
    background = workers.Background("test", stepped.set)
    with monkeypatch.context() as patch:
        patch.setattr(workers.Wakeup, "wait", raising(MemoryError()))
        background.start()
        wait_until(lambda: not runtime_threads())
    background.start()
    assert stepped.wait(PATIENCE)


def watchful(runtime, began, told):
    def work(ctx: RunContext) -> str:
        with ctx.on_cancel(told.set):
            began.set()
            assert told.wait(PATIENCE) and ctx.cancelled
        return "Stopped."

    return Agent("a", model=ScriptedModel(call("work"), "Done."), tools=[work], runtime=runtime)


@pytest.mark.parametrize("renewal", ["hangs", "fails"])
def test_a_holder_tells_its_tool_by_its_own_clock(store, renewal, monkeypatch):
    def cut_off():
        store.standing = (lambda *_, **__: gate()) if renewal == "hangs" else raising(StoreError())
        clock.advance(LONG_LEASE)

    began, told, clock = threading.Event(), threading.Event(), Clock(monkeypatch, claims)
    with Runtime(store, lease=LONG_LEASE, poll_interval=0.01) as runtime, Gate() as gate:
        session = watchful(runtime, began, told).stream("go", thread_id="t")
        assert began.wait(PATIENCE)
        tap(store, "standing", after=cut_off)
        assert told.wait(PATIENCE)
        with pytest.raises(ClaimLostError):
            session.result(PATIENCE)


@pytest.mark.postgres
def test_a_tool_is_told_when_postgresql_stops_answering(hanging_proxy, postgres_url, monkeypatch):
    began, told, clock = threading.Event(), threading.Event(), Clock(monkeypatch, claims)
    with (
        PostgresStore(hanging_proxy.url, timeout=3600) as store,
        Runtime(store, lease=LONG_LEASE, poll_interval=0.01) as near,
    ):
        session = watchful(near, began, told).stream("go", thread_id="t")
        assert began.wait(PATIENCE)
        tap(store, "standing", after=lambda: (hanging_proxy.hang(), clock.advance(LONG_LEASE)))
        try:
            with pytest.raises(ClaimLostError):
                session.result(PATIENCE)
            assert told.is_set()
            let_a_lease_pass(postgres_url)
            with Runtime(postgres_url) as far:
                assert far.status("t").state == "interrupted"
        finally:
            hanging_proxy.resume()


@pytest.mark.postgres
@pytest.mark.parametrize("hangs", ["before the claim", "in the turn", "at the last commit"])
def test_a_timeout_bounds_invoke_when_postgresql_stops_answering(hanging_proxy, hangs, monkeypatch):
    def hang_until_the_deadline():
        hanging_proxy.hang()
        clock.advance(600)
        watchdog._thread.wake()

    clock = Clock(monkeypatch, watchdog_module)
    with PostgresStore(hanging_proxy.url, timeout=3600) as store, Runtime(store) as runtime:
        echo(runtime).invoke("go", thread_id="t")
        if hangs == "before the claim":
            tap(store, "thread", before=hang_until_the_deadline)
        else:
            tap(store, "commit", before=hang_until_the_deadline, call=2 if "turn" in hangs else 3)
        try:  # A run that has its answer reports what kept it from being stored.
            with pytest.raises(StoreError if "last" in hangs else DeadlineExceededError):
                in_thread(lambda: echo(runtime).invoke("go", thread_id="t", timeout=600))()
        finally:
            hanging_proxy.resume()


def test_a_cancel_callback_that_raises_spoils_no_cancellation(caplog):
    began, told = threading.Event(), threading.Event()

    def work(ctx: RunContext) -> str:
        with ctx.on_cancel(lambda: 1 / 0), ctx.on_cancel(told.set):
            began.set()
            told.wait(PATIENCE)
        return "Stopped."

    session = Agent("a", model=ScriptedModel(call("work")), tools=[work]).stream("go")
    assert began.wait(PATIENCE)
    session.cancel()
    assert told.is_set() and session.status == "cancelled"
    assert "ZeroDivisionError" in caplog.text
