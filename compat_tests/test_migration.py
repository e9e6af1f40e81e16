"""Databases that earlier releases wrote, in SQLite and PostgreSQL, opened by this one."""

import itertools
import json
import runpy
import shutil
import sqlite3
import subprocess
import tracemalloc
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from agents_sync import Answer, ModelCallCompleted, RunSuspendedError, Runtime, StoreError, Usage
from agents_sync.cli.commands import main
from agents_sync.store import Selection, UsageQuery, Write, open_store
from agents_sync.store.sql import schema
from agents_sync.store.sql.migrations import migrate as migration
from agents_sync.store.sql.migrations import reading
from support.stored import POSTGRES, answer_all, die, processes, texts
from support.waiting import PATIENCE

pytest_plugins = ["support.stored"]

FOLDER = Path(__file__).with_name("format_1")
make = SimpleNamespace(**runpy.run_path(str(FOLDER / "make.py")))
upgraded_by = SimpleNamespace(
    **runpy.run_path(str(FOLDER.with_name("format_2") / "make_upgraded.py"))
)
FOUND = "order 7 ✓"
STATES = {
    **dict.fromkeys(["finished", "typed"], "completed"),
    **{state: state for state in ("failed", "blocked", "cancelled")},
    "interrupted": "running",
    **dict.fromkeys(["suspended", "composed", "graph", "desk", "boss"], "suspended"),
}


@pytest.fixture(params=["sqlite", POSTGRES])
def copy_of(request, tmp_path):
    """Gives the URL of a copy of a saved database."""

    def copy(name):
        saved = FOLDER.parent / name
        if request.param == "sqlite":
            return f"sqlite:///{shutil.copy(saved.with_suffix('.db'), tmp_path)}"
        url = request.getfixturevalue("postgres_url")
        execute(url, saved.with_suffix(".sql").read_text())
        return url

    return copy


@pytest.fixture
def old(copy_of):
    return copy_of("format_1/released")


@pytest.fixture
def upgraded(copy_of):
    """A database of format 2, which still has turns from format 1."""
    return copy_of("format_2/upgraded")


@pytest.fixture(params=["format_1/released", "format_2/runs"])
def any_old(request, copy_of):
    return copy_of(request.param)


def connect(url):
    if url.startswith("sqlite"):
        return closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None))
    import psycopg

    return psycopg.connect(url, autocommit=True)


def execute(url, statement):
    with connect(url) as connection:
        cursor = connection.execute(statement)
        return cursor.description and cursor.fetchall()


def on_disk(folder):
    # In another process: closing the file in this one would drop SQLite's locks.
    return subprocess.check_output(["cat", *folder.iterdir()])


def version(url):
    [(number,)] = execute(url, "SELECT agents_sync_version FROM agents_sync_schema")
    return number


def records(url):
    """All that every format holds, read without a store, and less the fields that format 3 adds."""
    queries = [
        "id, thread_id, incarnation, tenant_id, last_seq, fence, updated_at, head "
        "FROM agents_sync_threads WHERE coalesce(tenant_id, '') <> ' web'",
        "thread, seq, body FROM agents_sync_events",
        "thread, seq, body FROM agents_sync_messages",
        "thread, task_key, body FROM agents_sync_tasks",
        "thread, request_id, body FROM agents_sync_requests",
    ]

    def older(data):
        new = {"id", "time", "turn", "ending"} if "role" in data else {"added"}
        if "turn_id" in data:
            new = {"first_message", "turn", "answered_by"}
        if data.get("kind") == "tool_result":
            new = {"outcome"}
        return {key: value for key, value in data.items() if key not in new}

    def parsed(text):
        return text and [json.loads(each, object_hook=older) for each in text.split("\x1e")]

    with connect(url) as connection:
        tables = [connection.execute(f"SELECT {each} ORDER BY 1, 2").fetchall() for each in queries]
    threads, *content, requests = [[(*r[:-1], parsed(r[-1])) for r in table] for table in tables]
    # Format 3 has the latest output only among the requests.
    filed = {(thread, key): head for thread, key, [head] in requests}
    for thread, *_, [head] in threads:
        if head.get("output"):
            filed[thread, head.get("request_id") or f" {head['turn_id']}"] = dict(head)
            del head["output"]
    return [threads, *content, filed]


def rows(store):
    return {row.thread_id: row for row in store.thread_page(Selection(all_tenants=True), 100)}


def states(found):
    return {name: row.state for name, row in found.items()}


def migrate(url):
    with open_store(url) as store:
        return rows(store), store.usage(UsageQuery(all_tenants=True))


def test_every_record_is_kept(any_old):
    before = records(any_old)
    assert all(before)
    migrate(any_old)
    assert (version(any_old), records(any_old)) == (3, before)


def test_the_hidden_rows_of_format_1_go(old):
    hidden = "SELECT 1 FROM agents_sync_threads WHERE tenant_id = ' web'"
    assert execute(old, hidden) == [(1,)]
    migrate(old)
    assert execute(old, hidden) == []


def test_the_tables_get_the_columns_of_a_new_database(any_old):
    with open_store(any_old) as store:
        columns = store._read(lambda sql: sql.run(sql.dialect.columns))
        dialect = store._read(lambda sql: sql.dialect)
    for name, table in schema.TABLES.items():
        found, new = [column for each, column in columns if each == name], table.types(dialect)
        # In SQLite the order matters too, since only the end of a row can be erased.
        assert found == list(new) if any_old.startswith("sqlite") else new.keys() <= set(found)


def test_threads_get_their_state_age_and_title(old):
    with open_store(old) as store:
        found = rows(store)
        assert states(found) == STATES
        for row in found.values():
            [first] = store.events(row.incarnation, 0, 1)
            assert row.created_at == json.loads(first)["time"]
    titles = {"finished": "first", "typed": "sort", "suspended": "pay pay", "blocked": None}
    assert {name: found[name].title for name in titles} == titles


def test_usage_is_gathered_from_the_logs(old, monkeypatch):
    monkeypatch.setattr(reading, "BATCH", 3)
    monkeypatch.setattr(reading, "BATCH_BYTES", 600)
    found, [total] = migrate(old)
    assert states(found) == STATES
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


def test_only_the_migrate_command_migrates(any_old, tmp_path):
    def run(*words, store=any_old):
        return CliRunner().invoke(main, [*words, "--store", store])

    found = version(any_old)
    for command in (["threads", "list"], ["threads", "delete", "failed"]):
        assert "agents-sync migrate" in run(*command).stderr
    assert version(any_old) == found
    assert [run("migrate").stdout for _ in range(2)] == [
        "Migrated the database.\n",
        "The database is up to date.\n",
    ]
    assert "interrupted" in run("threads", "list").stdout
    assert run("migrate", store=f"sqlite:///{tmp_path}/typo.db").exit_code == 2
    assert not (tmp_path / "typo.db").exists()


def test_a_kill_at_any_statement_loses_nothing(any_old, fork):
    before, expected_tokens = records(any_old), input_tokens_in(any_old)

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
            if any_old.startswith("sqlite"):
                sql.run("PRAGMA cache_size = 1")  # Uncommitted pages then reach the disk.
            sql.run, sql.run_many = dying(sql.run), dying(sql.run_many)
            original(sql, *arguments)

        migration.bring_up_to_date = bring_up_to_date
        migrate(any_old)
        die()

    for last in itertools.chain(range(0, 40, 4), range(40, 1000, 23)):
        fork(lambda last=last: migrate_until(last)).assert_killed()
        assert records(any_old) == before
        if version(any_old) == 3:
            break
    assert 100 < last < 900
    found, usage = migrate(any_old)
    assert found["failed"].state == "failed"
    assert input_tokens(usage) == expected_tokens


def input_tokens(usage):
    return sum(row.usage.input_tokens for row in usage)


def input_tokens_in(url):
    """Format 1 has them only in the logs."""
    if version(url) > 1:
        return execute(url, "SELECT sum(input_tokens) FROM agents_sync_usage")[0][0]
    events = [event for _, _, [event] in records(url)[1]]
    calls = [event for event in events if event["type"] == "agent.model_call_completed"]
    return sum(call["usage"]["input_tokens"] for call in calls if call["usage"])


def test_processes_that_migrate_at_once_do_it_once(any_old, fork):
    before, barrier = records(any_old), processes.Barrier(4)
    expected_tokens = input_tokens_in(any_old)

    def race():
        barrier.wait(PATIENCE)
        return migrate(any_old)

    first, *others = [child.result() for child in [fork(race) for _ in range(4)]]
    assert others == [first] * 3
    assert input_tokens(first[1]) == expected_tokens
    assert records(any_old) == before


def test_a_connected_worker_of_an_earlier_release_can_no_longer_claim_or_commit(any_old):
    """Each release begins every claim, commit, renewal and deletion by selecting the lease."""
    column = {1: "lease_until", 2: "held_until"}[version(any_old)]
    with connect(any_old) as worker:
        assert worker.execute(f"SELECT {column} FROM agents_sync_threads").fetchall()
        migrate(any_old)
        with pytest.raises(Exception, match=column):
            worker.execute(f"SELECT {column} FROM agents_sync_threads")


def test_a_model_name_that_a_database_refuses_does_not_stop_the_migration(old):
    execute(
        old, r"UPDATE agents_sync_events SET body = replace(body, 'scripted', 'mod\udce9\u0000')"
    )
    _, [total] = migrate(old)
    assert total.model == r"mod\udce9\x00"


def test_memory_does_not_grow_with_the_database(old):
    """It gets 10 MB in one thread's messages, and 10 MB in other threads' first queries."""
    message = json.dumps({"role": "user", "content": [{"text": "word " * 20_000, "kind": "text"}]})
    for n in range(100, 200):
        execute(
            old,
            "INSERT INTO agents_sync_threads (thread_id, incarnation, updated_at) "
            f"VALUES ('{n}', '{n}', 0)",
        )
    numbers = "FROM agents_sync_threads WHERE updated_at = 0"
    for key in ("id, 1", "1, id + 100"):
        execute(old, f"INSERT INTO agents_sync_messages SELECT {key}, NULL, '{message}' {numbers}")
    with open_store(old) as store:
        tracemalloc.start()
        try:
            assert store.thread("100").title.startswith("word word")
            assert tracemalloc.get_traced_memory()[1] < 9_000_000
        finally:
            tracemalloc.stop()


def stored_messages(store, row):
    content = store.content(row.incarnation)
    tasks = sorted(map(json.loads, content.tasks.values()), key=lambda task: task["order"])
    return [*map(json.loads, content.messages), *[each for t in tasks for each in t["said"]]]


@pytest.mark.parametrize("name", ["format_1/released", "format_2/runs", "format_2/upgraded"])
def test_messages_get_an_id_a_time_and_a_turn_and_heads_their_query(copy_of, name):
    with open_store(copy_of(name)) as store:
        for row in rows(store).values():
            messages = stored_messages(store, row)
            queries = [each["role"] == "user" for each in messages]
            assert [each["turn"] for each in messages] == list(itertools.accumulate(queries))
            assert len({each["id"] for each in messages}) == len(messages)
            times = [row.created_at - 1, *[each["time"] for each in messages], row.updated_at]
            assert times == sorted(times)
            for head in map(json.loads, [row.head, *store.requests(row.incarnation).values()]):
                if head["state"] != "blocked":
                    query = messages[head["first_message"]]
                    first = json.loads(store.events(row.incarnation, head["seq_before_turn"], 1)[0])
                    assert (query["role"], query["turn"]) == ("user", head["turn"])
                    assert query["time"] == first["time"]


def test_the_history_says_how_each_turn_ended_and_heads_who_answered(upgraded):
    with open_store(upgraded) as store:

        def endings(name):
            return [each.get("ending") for each in stored_messages(store, store.thread(name))]

        assert endings("endings") == ["failed", None, None, "stopped", None, None]
        assert endings("cancelled") == [None] * 3 + ["stopped"] + [None] * 4
        assert set(endings("finished") + endings("blocked")) == {None}
        heads = map(json.loads, store.requests(store.thread("decided").incarnation).values())
        assert {head["turn"]: head.get("answered_by") for head in heads} == {1: ["eva"], 2: None}


def test_old_turns_give_their_output_and_can_be_rated_and_regenerated(any_old):
    name = {1: "finished", 2: "rewound"}[version(any_old)]
    with Runtime(any_old) as runtime:
        ran = []
        clerk = make.agents(runtime, ran).clerk
        *_, outcome = runtime.follow(name)
        assert runtime.status(name).output == outcome.output == FOUND
        before = runtime.history(name)
        runtime.rate(name, before[-1].id, -1)
        assert [each.thread_id for each in runtime.threads(rating=-1)] == [name]
        assert (clerk.regenerate(name), ran) == (FOUND, ["model"])
        *kept, answer = runtime.history(name)
        assert [each.id for each in kept] == [each.id for each in before[:-1]]
        assert (answer.turn, runtime.threads(rating=-1)) == (before[-1].turn, [])


def test_old_conversations_can_be_searched(upgraded):
    with open_store(upgraded) as store:
        for search, expected in {
            "FIRST third": ["finished"],
            "second": [],
            "after block": ["blocked"],
            "crash ORDER 7 ✓": ["interrupted"],
        }.items():
            page = store.thread_page(Selection(search=search), 9)
            assert [row.thread_id for row in page] == expected


def test_turns_of_both_formats_are_rewound_with_their_request_ids(upgraded):
    ran = []
    with Runtime(upgraded) as runtime:
        clerk = make.agents(runtime, ran).clerk
        assert texts(runtime.rewind("finished"))[0] == "third"
        assert (clerk.invoke("first", thread_id="finished", request_id="r1"), ran) == (FOUND, [])
        runtime.rewind("finished")
        clerk.invoke("other", thread_id="finished", request_id="r1")
        assert texts(runtime.history("finished"))[::4] == ["other"]


def test_results_get_their_note_and_outcome(upgraded):
    with Runtime(upgraded) as runtime:
        edited, rejected = [r for each in runtime.history("decided") for r in each.tool_results]
    assert (edited.content, edited.outcome) == ("refunded 4", "succeeded")
    assert edited.note == 'The approver changed this call\'s arguments to {"amount": 4}.'
    assert (rejected.outcome, rejected.note) == ("rejected", "")


def test_a_waiting_approval_says_what_middleware_added_and_runs_once(upgraded):
    ran = []
    with Runtime(upgraded) as runtime:
        [item] = runtime.status("waiting").pending
        assert (item.arguments, item.added) == ({"amount": 5, "key": "K"}, ("key",))
        cashier = upgraded_by.cashier(runtime, ran)
        assert (cashier.resume("waiting", [Answer.approve(item.id)]), ran) == ("Done.", [5])


def test_an_approved_tool_that_was_under_way_needs_a_new_approval(upgraded):
    ran = []
    with Runtime(upgraded) as runtime:
        with pytest.raises(RunSuspendedError):
            upgraded_by.cashier(runtime, ran).recover("paying")
        [item] = runtime.status("paying").pending
    assert (item.may_have_run, ran) == (True, [])


def test_a_stop_that_no_worker_heard_is_still_carried_out(upgraded):
    with Runtime(upgraded) as runtime:
        runtime.register(upgraded_by.cashier(runtime, []))
        runtime.work("stopping")
        assert runtime.status("stopping").state == "cancelled"


def test_what_an_unfinished_edit_replaced_is_erased(upgraded, tmp_path):
    with Runtime(upgraded) as runtime:
        history = runtime.history("edited", tenant_id="acme")
        assert [file.data for each in history for file in each.files] == [
            b"FILE KEPT",
            b"FILE fail",
        ]
        assert execute(upgraded, "SELECT count(*) FROM agents_sync_files") == [(2,)]
        assert "REPLACED" not in str(records(upgraded))
        if upgraded.startswith("sqlite"):
            assert b"replaced" not in on_disk(tmp_path).lower()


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

    with open_store(f"sqlite:///{path}") as store:
        claim = store.claim("finished", None, 600, create=False)
        assert b'"second"' in on_disk(tmp_path)
        store.commit(claim, Write(keep_messages=4))
        assert (b'"first"' in on_disk(tmp_path), b'"second"' in on_disk(tmp_path)) == (True, False)
        store.delete_threads(Selection(all_tenants=True), 100)
        assert not [
            text for text in (b'"first"', b"pay pay", b"order 7") if text in on_disk(tmp_path)
        ]
