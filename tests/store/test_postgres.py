import logging
import select
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import psycopg
import pytest

from agents_sync import Usage
from agents_sync.errors import StoreError
from agents_sync.store import Cap, PostgresStore, Reservation, UsageRow, Write
from agents_sync.store.postgres import ledger
from agents_sync.store.postgres.connection import Connection
from agents_sync.store.sql import ledger as shared
from support import slow_commits
from support.waiting import PATIENCE, assert_threads_end, wait_until

pytestmark = pytest.mark.postgres


@pytest.fixture
def store(postgres_url):
    with PostgresStore(postgres_url, timeout=PATIENCE) as store:
        yield store


@pytest.fixture
def admin(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


def claim(store, name="t"):
    return store.claim(name, None, 600, create=True)


def messages(store):
    return store.content(store.thread("t").incarnation).messages


def connections(admin, where="true"):
    return admin.execute(
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'agents_sync' "
        f"AND datname = current_database() AND {where}"
    ).fetchone()[0]


class Relay:
    """Stands before the test's server, and breaks the connection at each COMMIT in `faults`.

    With "before" the server never gets it. With "after" its answer is lost. With "late" the
    client is cut off first, and the server gets it once `on_fault` has returned.
    """

    COMMIT = b"Q\0\0\0\x0bCOMMIT\0"

    def __init__(self, url, port):
        self.faults = []
        self.on_fault = lambda: None
        self._port = port
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{port}/", f":{self._socket.getsockname()[1]}/")
        threading.Thread(target=self._accept).start()

    def close(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=[self._socket.accept()[0]]).start()

    def _carry(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as db:
            while True:
                source = select.select([client, db], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                if data == self.COMMIT and self.faults:
                    return self._break(self.faults.pop(0), client, db)
                (db if source is client else client).sendall(data)

    def _break(self, fault, client, db):
        if fault == "late":
            client.close()
            self.on_fault()
        if fault != "before":
            db.sendall(self.COMMIT)
            db.recv(65536)
        if fault == "after":
            self.on_fault()


@pytest.fixture
def relay(postgres_server, postgres_url):
    relay = Relay(postgres_url, postgres_server.port)
    yield relay
    relay.close()


@pytest.mark.parametrize("faults", ["before", "after", "late", "before after after"])
def test_a_write_whose_answer_is_lost_happens_once_and_succeeds(relay, admin, faults):
    if faults == "late":
        relay.on_fault = lambda: wait_until(lambda: connections(admin, "wait_event_type = 'Lock'"))
    with PostgresStore(relay.url) as store:
        relay.faults = faults.split()
        held = claim(store)
        assert (held.fence, relay.faults) == (1, [])
        for write in (Write(messages=["1"]), Write(events=[(1, "1")], release=True)):
            relay.faults = faults.split()
            store.commit(held, write)
            assert relay.faults == []
        assert (messages(store), store.thread("t").last_seq) == (["1"], 1)


def test_a_lost_release_is_recognised_after_others_have_moved_on(relay, store):
    relay.on_fault = lambda: store.commit(claim(store), Write(messages=["2"]))
    with PostgresStore(relay.url) as unlucky:
        held = claim(unlucky)
        relay.faults = ["after"]
        unlucky.commit(held, Write(messages=["1"], release=True))
    assert messages(store) == ["1", "2"]
    assert store.thread("t").held


def test_a_write_that_stays_in_doubt_says_so(relay):
    relay.on_fault = relay.close
    with PostgresStore(relay.url, timeout=2) as store:
        held = claim(store)
        relay.faults = ["after"]
        with pytest.raises(StoreError, match="cannot be reached.*may have been committed"):
            store.commit(held, Write(messages=["1"]))


CAPS = [Cap("turns", 9, "month"), Cap("cost", 9, "month", "user"), Cap("running", 2)]
CALL = UsageRow(model="m", usage=Usage(1), cost=1)


def reserve(store, id, caps=CAPS, **amounts):
    return store.reserve(Reservation(id, None, None, 600, **amounts), caps)


def figures(store, caps=CAPS):
    excesses = reserve(store, "check", [cap._replace(amount=0) for cap in caps])
    return [each.spent + each.reserved for each in excesses]


def test_a_check_and_a_reservation_take_one_statement_and_settling_adds_none(store, monkeypatch):
    def statements(work):
        sent.clear()
        work()
        return len(sent)

    held, sent, wait = claim(store), [], psycopg.Connection.wait
    reserve(store, "first check")
    monkeypatch.setattr(
        psycopg.Connection, "wait", lambda *args, **more: sent.append(1) or wait(*args, **more)
    )
    assert statements(lambda: reserve(store, "check")) == 1
    assert statements(lambda: reserve(store, "r", cost=2, turns=1, running=1)) == 1
    plain = statements(lambda: store.commit(held, Write()))
    settling = Write(usage=[CALL], settles=[Reservation("r", None, None, 600)])
    assert statements(lambda: store.commit(held, settling)) == plain + 1
    assert figures(store) == [1, 1, 0]


def test_a_check_does_not_visit_the_settled_reservations_again_and_again(store):
    """They stay in the index until a vacuum, unless a scan unlinks them."""
    query = shared.figures((("cost", "month", "user"),), Connection.dialect)
    ids = {"tenant": "", "holder": ""}
    plan = str(store._read(lambda sql: sql.execute(f"EXPLAIN {query}", ids).fetchall()))
    assert "Index Scan using agents_sync_reservations_pkey" in plan and "Bitmap" not in plan


@pytest.mark.parametrize("held", [0, 1])
def test_a_reservation_whose_answer_is_lost_is_made_once(store, monkeypatch, held):
    def lose_the_answer(connection, *args):
        monkeypatch.undo()
        connection.execute(*args)
        connection.close()
        raise psycopg.OperationalError("The connection is lost.")

    reserve(store, "first check")
    monkeypatch.setattr(Connection, "execute", lose_the_answer)
    assert reserve(store, "r", cost=2 * held, turns=1, running=held) == []
    assert figures(store) == [1, 2 * held, held]


def behind_a_reservation(store, admin, reservation, caps, work):
    """Call `work` so that its statement begins before the reservation commits, and ends after."""
    with ThreadPoolExecutor(1) as pool:

        def first(sql):
            assert ledger.reserve(sql, reservation, caps) == []
            second = pool.submit(work)
            wait_until(lambda: connections(admin, "wait_event_type = 'Lock'"))
            return second

        return store._write(first).result()


def test_a_reservation_that_waited_for_the_lock_sees_the_one_before_it(store, admin):
    reserve(store, "first", running=1)
    second = Reservation("second", None, None, 600, running=1)
    [excess] = behind_a_reservation(
        store, admin, second, CAPS, lambda: reserve(store, "third", running=1)
    )
    assert (excess.cap, excess.reserved) == (CAPS[2], 2)


def test_a_call_that_waited_for_the_lock_is_in_a_total_made_meanwhile(store, admin):
    reserve(store, "first check")
    check, daily = Reservation("check", None, None, 600), [Cap("cost", 9, "day")]
    behind_a_reservation(store, admin, check, daily, lambda: store.record_usage([CALL]))
    assert figures(store, [*daily, CAPS[1]]) == [1, 1]


def test_a_tenants_first_check_counts_a_call_that_is_being_committed(store):
    waits = slow_commits.POSTGRES_WAITS
    slow_commits.a_first_check_counts_a_call_that_is_being_committed(store, waits)


def test_a_slow_commit_delays_no_other_renewal(store):
    slow_commits.it_delays_no_other_renewal(store)


def test_receipts_do_not_pile_up(store, admin, postgres_url):
    held = claim(store)
    for _ in range(20):
        store.commit(held, Write())
        reserve(store, "r", [], turns=1)
    count = "SELECT count(*) FROM agents_sync_receipts"
    assert admin.execute(count).fetchone() == (1,)
    admin.execute("UPDATE agents_sync_receipts SET written_at = now() - interval '2 days'")
    with PostgresStore(postgres_url) as other:
        other.thread("t")
    assert admin.execute(count).fetchone() == (0,)


@pytest.mark.parametrize("crash", [False, True])
def test_a_restart_among_writers_loses_and_repeats_nothing(store, postgres_server, crash):
    restarted = threading.Event()

    def run(held):
        written = []
        while not restarted.is_set() or len(written) < 3:
            written.append(str(len(written)))
            store.commit(held, Write(messages=written[-1:]))
        return written

    claims = [claim(store, name) for name in "tuvw"]
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(run, held) for held in claims]
        try:
            wait_until(lambda: messages(store))
            postgres_server.restart(crash)
        finally:
            restarted.set()
    for held, done in zip(claims, runs, strict=True):
        assert store.content(held.thread.incarnation).messages == done.result()


def test_a_watcher_hears_other_stores_across_a_restart(store, postgres_server, postgres_url):
    before, heard = threading.enumerate(), SimpleQueue()
    stop = store.watch(heard.put)

    def hears(name):
        with PostgresStore(postgres_url) as other, psycopg.connect(postgres_url) as admin:
            admin.autocommit = True
            wait_until(lambda: connections(admin, "query LIKE 'LISTEN%' AND state = 'idle'"))
            claim(other, name)
        return list(iter(lambda: heard.get(timeout=PATIENCE), name))

    assert hears("first '🧵") == [None]
    postgres_server.restart()
    assert set(hears("second")) == {None}
    stop()
    assert_threads_end(before)


def test_connections_are_bounded_and_need_no_thread(postgres_url, admin):
    before = threading.enumerate()
    with PostgresStore(postgres_url, max_connections=3) as store:
        held = claim(store)
        with ThreadPoolExecutor(50) as pool, psycopg.connect(postgres_url) as rival:
            rival.execute("SELECT * FROM agents_sync_threads FOR UPDATE")
            commits = [pool.submit(store.commit, held, Write(messages=["1"])) for _ in range(50)]
            wait_until(lambda: len(store._slots._queue) == 50)
        assert {commit.result().message_count for commit in commits} == set(range(1, 51))
        assert connections(admin) == 3
        assert_threads_end(before)
    wait_until(lambda: connections(admin) == 0)


def test_leases_ignore_the_clients_clock(store, monkeypatch):
    held = claim(store)
    monkeypatch.setattr(time, "time", lambda: 4e9)
    assert store.standing([held], renew=True) == ["held"]
    store.commit(held, Write())
    assert store.thread("t").updated_at - held.thread.updated_at < 600


@pytest.fixture
def held(store):
    """A claim, from a store whose time-out leaves a busy machine time to create the tables."""
    return claim(store)


def test_a_lock_is_explained(postgres_url, held):
    with PostgresStore(postgres_url, timeout=1) as store:
        with psycopg.connect(postgres_url) as rival:
            rival.execute("SELECT * FROM agents_sync_threads FOR UPDATE")
            with pytest.raises(StoreError, match="stayed locked. End the transaction"):
                store.commit(held, Write(messages=["1"]))
        store.commit(held, Write(messages=["2"]))
        assert messages(store) == ["2"]


def test_calls_do_not_wait_out_each_others_time_outs(postgres_url, held):
    with PostgresStore(postgres_url, timeout=1, max_connections=1) as store:
        assert store.thread("t")
        with psycopg.connect(postgres_url) as rival, ThreadPoolExecutor(10) as pool:
            rival.execute("SELECT * FROM agents_sync_threads FOR UPDATE")

            def queue_all():
                # The test holds the only connection's slot, so all ten queue before any starts.
                commits = [pool.submit(store.commit, held, Write()) for _ in range(10)]
                wait_until(lambda: len(store._slots._queue) == 11)
                return commits

            commits = store._slots.hold(queue_all)
    assert all(isinstance(commit.exception(), StoreError) for commit in commits)
    assert sum("completed no call for 1 s" in str(each.exception()) for each in commits) >= 9


def test_a_process_paused_inside_a_commit_does_not_keep_the_thread_locked(store, postgres_url):
    paused, resume = threading.Event(), threading.Event()

    class Pausing(dict):
        def items(self):
            paused.set()
            resume.wait(PATIENCE)
            return super().items()

    with PostgresStore(postgres_url, timeout=1) as slow, ThreadPoolExecutor() as pool:
        held = claim(store)
        commit = pool.submit(slow.commit, held, Write(requests=Pausing(r="1")))
        assert paused.wait(PATIENCE)
        store.delete(held.thread.incarnation)
        resume.set()
        with pytest.raises(StoreError):
            commit.result()
    assert store.thread("t") is None


def test_a_user_who_may_not_create_tables_is_told(postgres_url, postgres_server, admin):
    admin.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    with PostgresStore(postgres_url + "?options=-crole%3Dpg_monitor") as store:
        with pytest.raises(StoreError, match="refused this user. Grant"):
            store.thread("t")


@pytest.mark.parametrize("fault", ["password", "database", "stopped"])
def test_a_failure_to_connect_shows_no_password(postgres_server, postgres_url, fault, caplog):
    caplog.set_level(logging.DEBUG)
    password = postgres_server.password
    urls = {"password": postgres_url.replace("@", "x@"), "database": postgres_url + "x"}
    if fault == "stopped":
        postgres_server.stop()
    # With so long a timeout, this ends only because a server never reached is not waited for.
    with PostgresStore(urls.get(fault, postgres_url), timeout=3600) as store:
        store.watch(lambda thread_id: None)
        with pytest.raises(StoreError, match="cannot be reached. Check the URL") as raised:
            store.thread("t")
        wait_until(lambda: "Will listen again" in caplog.text)
        shown = [*traceback.format_exception(raised.value), caplog.text, repr(vars(store))]
    assert password not in "".join(shown)
