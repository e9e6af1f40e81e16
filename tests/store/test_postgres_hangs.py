"""A server that keeps its connections but stops answering, and a listener that fails."""

import selectors
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import psycopg
import pytest

from agents_sync import Runtime
from agents_sync._concurrency import patience
from agents_sync._concurrency.patience import give_up_when
from agents_sync.errors import StoreError
from agents_sync.store import PostgresStore, Selection, Write
from agents_sync.store.postgres import listener as postgres_listener
from support.stored import Heard, echo, kinds
from support.waiting import PATIENCE, assert_threads_end, wait_until

pytestmark = pytest.mark.postgres


def claim(store, name="t"):
    return store.claim(name, None, 600, create=True)


@pytest.fixture
def held(postgres_url):
    """A claim, from a store whose time-out leaves a busy machine time to create the tables."""
    with PostgresStore(postgres_url) as store:
        return claim(store)


def test_every_call_ends_and_the_store_works_again_afterwards(hanging_proxy, held):
    with PostgresStore(hanging_proxy.url, timeout=1, max_connections=3) as store:
        assert store.thread("t")
        hanging_proxy.hang()
        calls = [
            lambda: store.commit(held, Write(messages=["1"])),
            lambda: store.thread("t"),
            lambda: store.standing([held], renew=True),
        ]
        with ThreadPoolExecutor(9) as pool:  # One is connected, two connect, and the rest queue.
            errors = [each.exception(PATIENCE) for each in list(map(pool.submit, calls * 3))]
        assert all(isinstance(error, StoreError) for error in errors)
        assert sum("does not answer" in str(error) for error in errors) >= 3
        hanging_proxy.resume()
        store.commit(held, Write(messages=["2"]))
        assert store.content(held.thread.incarnation).messages == ["2"]


def test_a_hang_in_the_middle_of_a_write_leaves_nothing(hanging_proxy, held):
    class Hanging(dict):
        def items(self):
            hanging_proxy.hang()
            return super().items()

    with PostgresStore(hanging_proxy.url, timeout=1) as store:
        with pytest.raises(StoreError, match="does not answer"):
            store.commit(held, Write(messages=["1"], requests=Hanging(r="1")))
        hanging_proxy.resume()
        assert store.content(held.thread.incarnation).messages == []


@pytest.mark.parametrize("waiting_for", ["an answer", "a connection", "a place"])
def test_a_stopped_run_does_not_wait_out_the_timeout(hanging_proxy, waiting_for):
    store = PostgresStore(hanging_proxy.url, timeout=3600, max_connections=1)
    with store, ThreadPoolExecutor() as pool:
        if waiting_for != "a connection":
            claim(store)
        hanging_proxy.hang()
        try:
            if waiting_for == "a place":
                pool.submit(store.thread, "t")
                wait_until(lambda: store._slots._queue)
            deadline = time.monotonic() + 0.1
            with give_up_when(lambda: time.monotonic() > deadline):
                for _ in range(3):
                    with pytest.raises(StoreError, match="does not answer.*was stopped"):
                        store.thread("t")
        finally:
            hanging_proxy.resume()


def test_a_stopped_run_still_writes_to_a_server_that_answers(postgres_url, monkeypatch):
    monkeypatch.setattr(patience, "GRACE_SECONDS", PATIENCE)
    with PostgresStore(postgres_url) as store:
        held = claim(store)
        with give_up_when(lambda: True):
            store.commit(held, Write(state="cancelled", release=True))
        assert store.thread("t").state == "cancelled"


def assert_hears(store, heard):
    """Whatever the listener is doing now, it comes to hear of a thread by its name."""
    for n in range(PATIENCE * 10):
        claim(store, f"new {n}")
        time.sleep(0.1)
        if any(heard):
            return
    raise AssertionError("The listener never came back.")


def test_a_listener_notices_a_hang_and_comes_back(hanging_proxy, postgres_url, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(postgres_listener, "_HEARTBEAT_SECONDS", 0.05)
    with PostgresStore(hanging_proxy.url, timeout=1) as store:
        heard = []
        store.watch(heard.append)
        wait_until(lambda: heard)
        hanging_proxy.hang()
        wait_until(lambda: "does not answer" in caplog.text and len(heard) > 1)
        hanging_proxy.resume()
        with PostgresStore(postgres_url) as other:
            assert_hears(other, heard)


@pytest.mark.parametrize("error", [OSError(24, "Too many open files"), MemoryError(), SystemExit()])
def test_a_listener_outlives_any_error(postgres_url, monkeypatch, error):
    errors = [error, error]

    def selector():
        if errors:
            raise errors.pop()
        return selectors.DefaultSelector()

    failing = SimpleNamespace(EVENT_READ=selectors.EVENT_READ, DefaultSelector=selector)
    monkeypatch.setattr(postgres_listener, "selectors", failing)
    with PostgresStore(postgres_url) as store:
        heard = []
        store.watch(heard.append)
        assert_hears(store, heard)
        assert not errors


def test_a_listener_that_cannot_start_raises_and_the_next_one_works(postgres_url, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    before, heard = threading.enumerate(), []
    with PostgresStore(postgres_url) as store:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError):
            patch.setattr(threading.Thread, "start", refuse)
            store.watch(heard.append)
        stop = store.watch(heard.append)
        assert_hears(store, heard)
        stop()
        assert_threads_end(before)


def test_notifications_are_sent_after_their_commits_and_in_batches(postgres_url):
    names, heard = {str(n) for n in range(5)}, SimpleQueue()
    with PostgresStore(postgres_url) as store, psycopg.connect(postgres_url) as admin:
        store.watch(heard.put)
        assert heard.get(timeout=PATIENCE) is None
        sending = store._notifier._sending

        def commit_all():
            for name in names:
                pool.submit(claim, store, name)
            wait_until(lambda: len(sending._queue) == 6)
            assert (len(store.thread_page(Selection(), 1000)), heard.empty()) == (5, True)

        with ThreadPoolExecutor(5) as pool:
            sending.hold(commit_all)
        assert {heard.get(timeout=PATIENCE) for _ in names} == names
        senders = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT pg_notify%'"
        assert admin.execute(f"{senders} AND datname = current_database()").fetchone() == (1,)


def test_a_follower_hears_of_a_commit_whose_notification_was_lost(postgres_url, monkeypatch):
    def fail(sql, thread_ids):
        raise psycopg.OperationalError("The connection broke after the commit.")

    with Runtime(postgres_url) as here, PostgresStore(postgres_url) as store:
        monkeypatch.setattr(store._notifier, "send", fail)
        heard = Heard()
        here.subscribe("t", heard)
        with Runtime(store) as there:
            for turns in (1, 2):  # The first may be heard of only because listening began.
                assert echo(there).invoke("a", thread_id="t") == "re: a"
                assert kinds(heard.until_seq(3 * turns))[-1] == "RunCompleted"
