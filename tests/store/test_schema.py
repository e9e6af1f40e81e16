"""Databases that were not made, or were later changed, by this version."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from agents_sync.errors import StoreError
from agents_sync.store import open_store


def execute(url, statement):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    else:
        import psycopg

        connection = psycopg.connect(url, autocommit=True)
    with closing(connection):
        cursor = connection.execute(statement)
        return cursor.description and cursor.fetchall()


def snapshot(url):
    if url.startswith("sqlite"):
        return Path(url.removeprefix("sqlite:///")).read_bytes()
    return execute(url, "SELECT relname, xmin::text FROM pg_class ORDER BY oid")


def assert_refused_untouched(url, message):
    before = snapshot(url)
    with open_store(url) as store:
        for _ in range(2):
            with pytest.raises(StoreError, match=message):
                store.claim("new", None, 600, create=True)
    assert snapshot(url) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("UPDATE agents_sync_schema SET agents_sync_version = 4", "newer format 4.*Upgrade"),
        ("DELETE FROM agents_sync_schema", "damaged.*version.*backup"),
        ("DROP TABLE agents_sync_tasks", "damaged.*agents_sync_tasks.*backup"),
    ],
)
def test_a_newer_or_damaged_format_is_refused_untouched(url, change, message):
    with open_store(url) as store:
        store.claim("t", None, 600, create=True)
    execute(url, change)
    assert_refused_untouched(url, message)


@pytest.mark.parametrize("table", ["agents_sync_schema", "Agents_Sync_Threads"])
def test_a_strangers_table_with_our_name_is_refused_untouched(url, table):
    execute(url, f"CREATE TABLE {table} (version INTEGER)")
    assert_refused_untouched(url, f"{table.lower()}.*did not make.*Rename")


def test_the_users_own_tables_are_left_alone(url):
    for table in ("threads", "agents_sync_notes"):
        execute(url, f"CREATE TABLE {table} AS SELECT 7 AS n")
    with open_store(url) as store:
        store.delete(store.claim("t", None, 600, create=True).thread.incarnation)
    assert execute(url, "SELECT * FROM threads, agents_sync_notes") == [(7, 7)]
