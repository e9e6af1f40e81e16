"""The store behind a real PgBouncer. The contract runs through one too, in test_contract.py."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import psycopg
import pytest

from agents_sync import Runtime
from agents_sync.errors import StoreError
from agents_sync.store import open_store
from support.stored import Heard, echo, kinds
from support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.postgres


def test_concurrent_turns_work_and_a_follower_hears_them(pgbouncer_url, caplog):
    caplog.set_level("INFO")
    with Runtime(pgbouncer_url) as here, Runtime(pgbouncer_url) as there:
        heard, agent = Heard(), echo(there)
        here.subscribe("t0", heard)
        wait_until(lambda: "watchers will poll" in caplog.text)
        with ThreadPoolExecutor(4) as pool:
            answers = pool.map(lambda n: agent.invoke(str(n), thread_id=f"t{n}"), range(30))
            assert list(answers) == [f"re: {n}" for n in range(30)]
        assert kinds(heard.until_seq(3))[-1] == "RunCompleted"


def test_a_read_only_store_leaves_other_clients_writable(pgbouncer_url):
    with open_store(pgbouncer_url) as store:
        store.claim("t", None, 600, create=True)
    with open_store(pgbouncer_url, read_only=True) as store:
        with pytest.raises(StoreError, match="read-only"):
            store.delete(store.thread("t").incarnation)
        assert store.thread("t")
    with psycopg.connect(pgbouncer_url, autocommit=True) as application:
        application.execute("CREATE TABLE orders (id int)")


def test_a_watcher_leaves_no_listen_for_other_clients_to_hear(pgbouncer_url):
    with open_store(pgbouncer_url) as store, psycopg.connect(pgbouncer_url) as application:
        polls = []
        store.watch(polls.append)
        wait_until(lambda: len(polls) > 3)
        assert ("agents_sync",) not in application.execute("SELECT pg_listening_channels()")


def test_in_session_mode_watchers_are_still_notified(postgres_server, postgres_url, monkeypatch):
    monkeypatch.setattr("agents_sync.store.postgres.listener._PROBE_SECONDS", PATIENCE)
    with postgres_server.pgbouncer(postgres_url, "session") as url, open_store(url) as store:
        heard = SimpleQueue()
        store.watch(heard.put)
        assert [heard.get(timeout=PATIENCE) for _ in range(2)] == [None, None]
        store.claim("t", None, 600, create=True)
        assert heard.get(timeout=PATIENCE) == "t"
