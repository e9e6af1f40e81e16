"""Databases that the first release wrote, in SQLite and PostgreSQL, opened by this one."""

import itertools
import json
import runpy
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from agents_sync import Answer, ModelCallCompleted, RunSuspendedError, Runtime, StoreError, Usage
from agents_sync.store import Write, open_store
from agents_sync.store.sql.migrations import migrate as migration
from support.stored import POSTGRES, die, processes, texts
from support.waiting import PATIENCE

pytest_plugins = ["support.stored"]

FOLDER = Path(__file__).with_name("format_1")
make = SimpleNamespace(**runpy.run_path(str(FOLDER / "make.py")))
FOUND = "order 7 ✓"
STATES = {
    **dict.fromkeys(["finished", "typed"], "completed"),
    **{state: state for state in ("failed", "interrupted", "blocked", "cancelled")},
    **dict.fromkeys(["suspended", "composed", "graph", "desk", "boss"], "suspended"),
}


@pytest.fixture(params=["sqlite", POSTGRES])
def old(request, tmp_path):
    """The URL of a copy of a saved database."""
    if request.param == "sqlite":
        return f"sqlite:///{shutil.copy(FOLDER / 'released.db', tmp_path)}"
    url = request.getfixturevalue("postgres_url")
    execute(url, (FOLDER / "released.sql").read_text())
    return url


def connect(url):
    if url.startswith("sqlite"):
        return closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None))
    import psycopg

    return psycopg.connect(url, autocommit=True)


def execute(url, statement):
    with connect(url) as connection:
        cursor = connection.execute(statement)
        return cursor.description and cursor.fetchall()


def version(url):
    [(number,)] = execute(url, "SELECT agents_sync_version FROM agents_sync_schema")
    return number


def records(url):
    """All that both formats hold, read without a store."""
    threads = "id, thread_id, incarnation, tenant_id, last_seq, fence, updated_at, head"
    queries = [
        f"{threads} FROM agents_sync_threads WHERE coalesce(tenant_id, '') <> ' web'",
        *[f"* FROM agents_sync_{name}" for name in ("events", "messages", "tasks", "requests")],
    ]
    with connect(url) as connection:
        return [connection.execute(f"SELECT {each} ORDER BY 1, 2").fetchall() for each in queries]


def rows(store):
    return {row.thread_id: row for row in store.thread_page(all_tenants=True)}


def migrate(url):
    with open_store(url) as store:
        return rows(store), store.usage(all_tenants=True)


def answer_all(runnable, thread_id):
    while True:
        answers = [
            Answer.approve(item.id) if item.kind == "approval" else Answer.reply(item.id, "Ada")
            for item in runnable.runtime.status(thread_id).pending
        ]
        try:
            return runnable.resume(thread_id, answers)
        except RunSuspendedError:
            pass


def test_every_record_is_kept_and_the_hidden_rows_go(old):
    before, hidden = records(old), "SELECT 1 FROM agents_sync_threads WHERE tenant_id = ' web'"
    assert all(before)
    assert (version(old), execute(old, hidden)) == (1, [(1,)])
    migrate(old)
    assert (version(old), execute(old, hidden), records(old)) == (2, [], before)


def test_threads_get_their_state_age_and_title(old):
    with open_store(old) as store:
        found = rows(store)
        assert {name: row.listed_state for name, row in found.items()} == STATES
        for row in found.values():
            [first] = store.events(row.incarnation, 0, 1)
            assert row.created_at == json.loads(first)["time"]
    titles = {"finished": "first", "typed": "sort", "suspended": "pay pay", "blocked": None}
    assert {name: found[name].title for name in titles} == titles


def test_usage_is_gathered_from_the_logs(old, monkeypatch):
    monkeypatch.setattr(migration, "_BATCH", 3)
    found, [total] = migrate(old)
    assert {name: row.listed_state for name, row in found.items()} == STATES
    with Runtime(old) as runtime:
        log = [
            e for r in found.values() for e in runtime.events(r.thread_id, tenant_id=r.tenant_id)
        ]
    calls = [event for event in log if isinstance(event, ModelCallCompleted) and event.usage]
    assert len(calls) > 9
    assert (total.model, total.usage) == ("scripted", sum((c.usage for c in calls), Usage()))
    assert total.cost == pytest.approx(sum(call.estimated_cost for call in calls))


def test_turns_of_every_state_go_on(old):
    ran = []
    with Runtime(old) as runtime:
        shop = make.agents(runtime, ran)
        assert shop.clerk.invoke("first", thread_id="finished", request_id="r1") == FOUND
        assert (shop.clerk.recover("interrupted"), ran) == (FOUND, [])
        assert (shop.clerk.recover("failed"), ran) == (FOUND, ["model"])
        assert answer_all(shop.clerk, "suspended") == "paid 5 to Ada"
        assert answer_all(shop.composed, "composed") == ("PAY 9", "paid 5 to Ada")
        assert answer_all(shop.boss, "boss") == "paid 5 to Ada"
        assert answer_all(shop.desk, "desk") == "paid 5 to Ada"
        assert answer_all(shop.graph, "graph") == make.Notes(["line", "line", "Ada"])
        typed = shop.sort.invoke("sort", thread_id="typed", tenant_id="acme", request_id="r1")
        assert typed == make.Exchange(7)
        assert not {"look", "write", "sort", "desk"} & set(ran)
        for name in ("cancelled", "blocked"):
            assert shop.clerk.invoke("next", thread_id=name) == FOUND
        assert shop.clerk.invoke("third", thread_id="finished") == FOUND
        assert texts(runtime.history("finished"))[::4] == ["first", "second", "third"]
        assert shop.clerk.invoke("hello", thread_id="new") == FOUND


def test_old_threads_are_rewound_and_their_usage_is_counted_once(old):
    with Runtime(old) as runtime:
        ran = []
        clerk = make.agents(runtime, ran).clerk
        [before] = runtime.usage()
        clerk.recover("failed")
        [after] = runtime.usage()
        assert after.usage == before.usage + Usage(10, 5, cached_tokens=2)
        assert texts(runtime.rewind("finished"))[0] == "second"
        ran.clear()
        assert (clerk.invoke("first", thread_id="finished", request_id="r1"), ran) == (FOUND, [])
        assert texts(runtime.rewind("suspended"))[0] == "pay pay"
        assert clerk.invoke("again", thread_id="suspended", request_id="r1") == FOUND


def test_a_read_only_store_asks_for_the_migration(old):
    with open_store(old, read_only=True) as store:
        with pytest.raises(StoreError, match="older format.*agents-sync migrate"):
            store.thread("finished")
        assert version(old) == 1
        migrate(old)
        assert store.thread("finished").title == "first"


def test_a_kill_at_any_statement_loses_nothing(old, fork):
    before = records(old)

    def migrate_until(last):
        original, count = migration.bring_up_to_date, itertools.count()

        def dying(method):
            def run(*arguments):
                result = method(*arguments)
                if next(count) == last:
                    die()
                return result

            return run

        def bring_up_to_date(sql, *arguments):
            if old.startswith("sqlite"):
                sql.run("PRAGMA cache_size = 1")  # Uncommitted pages then reach the disk.
            sql.run, sql.run_many = dying(sql.run), dying(sql.run_many)
            original(sql, *arguments)

        migration.bring_up_to_date = bring_up_to_date
        migrate(old)

    for last in range(100):
        fork(lambda last=last: migrate_until(last)).assert_killed()
        assert records(old) == before
        if version(old) == 2:
            break
    assert 15 < last < 99
    found, [total] = migrate(old)
    assert {name: row.listed_state for name, row in found.items()} == STATES
    assert total.usage.input_tokens == input_tokens_in(before)


def input_tokens_in(records):
    events = [json.loads(body) for _, _, body in records[1]]
    calls = [event for event in events if event["type"] == "agent.model_call_completed"]
    return sum(call["usage"]["input_tokens"] for call in calls if call["usage"])


def test_processes_that_migrate_at_once_do_it_once(old, fork):
    before, barrier = records(old), processes.Barrier(4)

    def race():
        barrier.wait(PATIENCE)
        return migrate(old)

    first, *others = [child.result() for child in [fork(race) for _ in range(4)]]
    assert others == [first] * 3
    assert first[1][0].usage.input_tokens == input_tokens_in(before)
    assert records(old) == before


def test_a_connected_worker_of_the_first_release_can_no_longer_claim_or_commit(old):
    """That release begins every claim, commit, renewal and deletion by selecting these columns."""
    select = (
        "SELECT id, thread_id, incarnation, tenant_id, last_seq, message_count, fence, "
        "lease_until, cancel_requested, updated_at, head FROM agents_sync_threads"
    )
    with connect(old) as worker:
        assert worker.execute(select).fetchall()
        migrate(old)
        with pytest.raises(Exception, match="lease_until"):
            worker.execute(select)


def test_a_damaged_record_does_not_stop_the_migration(old):
    for table in ("events", "messages", "tasks"):
        execute(old, f"UPDATE agents_sync_{table} SET body = substr(body, 1, 50) WHERE thread = 1")
    found, _ = migrate(old)
    assert (found["finished"].title, found["typed"].title) == (None, "sort")


def test_the_users_own_view_still_works(old):
    execute(old, "CREATE VIEW chats AS SELECT thread_id FROM agents_sync_threads")
    migrate(old)
    assert {name for (name,) in execute(old, "SELECT * FROM chats")} == set(STATES)


def test_what_was_migrated_can_be_erased(tmp_path):
    path = shutil.copy(FOLDER / "released.db", tmp_path)

    def on_disk():  # In another process: closing the file in this one would drop SQLite's locks.
        return subprocess.check_output(["cat", *tmp_path.iterdir()])

    with open_store(f"sqlite:///{path}") as store:
        claim = store.claim("finished", None, 600, create=False)
        assert b'"second"' in on_disk()
        store.commit(claim, Write(keep_messages=4))
        assert (b'"first"' in on_disk(), b'"second"' in on_disk()) == (True, False)
        store.delete_threads(all_tenants=True)
        assert not [text for text in (b'"first"', b"pay pay", b"order 7") if text in on_disk()]
