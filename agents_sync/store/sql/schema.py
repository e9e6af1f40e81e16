"""The tables that SQLite and PostgreSQL share, and the check that they are ours to use."""

from collections.abc import Sequence
from typing import NamedTuple

from agents_sync.errors import ConfigurationError, StoreError
from agents_sync.store.rules import OlderFormatError
from agents_sync.store.sql.dialect import Dialect, Sql

VERSION = 3

_COUNT = "BIGINT NOT NULL DEFAULT 0"
_NUMBER = "DOUBLE PRECISION NOT NULL DEFAULT 0"
_TEXT = "TEXT NOT NULL"
_THREAD = "BIGINT NOT NULL"


class Table(NamedTuple):
    """A table's definition. The `content` columns must be erasable, so they come last."""

    since_format: int
    key: str
    columns: dict[str, str]
    content: dict[str, str] = {}

    def types(self, dialect: Dialect) -> dict[str, str]:
        """Every column, in order."""
        erasure = dialect.erasure_columns if self.content else {}
        columns = {**self.columns, **erasure, **self.content}
        return {name: type.format(serial=dialect.serial) for name, type in columns.items()}


TABLES = {
    "agents_sync_schema": Table(1, "", {"agents_sync_version": "INTEGER NOT NULL"}),
    "agents_sync_threads": Table(
        1,
        "",
        {
            "id": "{serial} PRIMARY KEY",
            "thread_id": "TEXT NOT NULL UNIQUE",
            "incarnation": "TEXT NOT NULL UNIQUE",
            "tenant_id": "TEXT",
            "user_id": "TEXT",
            "about": "TEXT",
            "last_seq": _COUNT,
            "message_count": _COUNT,
            "fence": _COUNT,
            "leased_until": _NUMBER,
            "cancel_requested": _COUNT,
            "updated_at": _NUMBER,
            "created_at": _NUMBER,
            "watched_until": _NUMBER,
            "state": "TEXT NOT NULL DEFAULT 'new'",
            "cancel_reason": "TEXT",
            "renamed": "INTEGER NOT NULL DEFAULT 0",
            "inbox_version": _COUNT,
            "due_at": "DOUBLE PRECISION",
        },
        {
            "head": "TEXT",
            "title": "TEXT",
            "metadata": "TEXT",
            "compaction": "TEXT",
            "inbox": "TEXT",
            "search": "BYTEA",
        },
    ),
    "agents_sync_events": Table(
        1, "thread, seq", {"thread": _THREAD, "seq": "BIGINT NOT NULL", "body": _TEXT}
    ),
    "agents_sync_messages": Table(
        1,
        "thread, seq",
        {"thread": _THREAD, "seq": "BIGINT NOT NULL"},
        {"body": _TEXT, "search": "BYTEA"},
    ),
    # A task's key can be longer than PostgreSQL will index, so its digest stands in.
    "agents_sync_tasks": Table(
        1,
        "thread, digest",
        {"thread": _THREAD, "digest": _TEXT, "task_key": _TEXT},
        {"body": _TEXT, "search": "BYTEA"},
    ),
    "agents_sync_requests": Table(
        1, "thread, request_id", {"thread": _THREAD, "request_id": _TEXT}, {"body": _TEXT}
    ),
    "agents_sync_files": Table(
        2, "thread, digest", {"thread": _THREAD, "digest": _TEXT}, {"body": "BYTEA NOT NULL"}
    ),
    "agents_sync_ratings": Table(
        3,
        "thread, message_id",
        {"thread": _THREAD, "message_id": _TEXT, "rating": "INTEGER NOT NULL"},
        {"comment": _TEXT},
    ),
    "agents_sync_results": Table(
        3,
        "digest",
        {"digest": _TEXT, "tenant_id": "TEXT", "user_id": "TEXT", "saved_at": _NUMBER},
        {"body": _TEXT},
    ),
    "agents_sync_usage": Table(
        2,
        "",
        {
            "tenant_id": "TEXT",
            "used_at": _NUMBER,
            "model": _TEXT,
            "cost": "DOUBLE PRECISION",
            "input_tokens": _COUNT,
            "output_tokens": _COUNT,
            "cached_tokens": _COUNT,
            "reasoning_tokens": _COUNT,
            "cache_write_tokens": _COUNT,
            "web_searches": _COUNT,
            "user_id": "TEXT",
            "thread_id": "TEXT",
            "estimated": "INTEGER NOT NULL DEFAULT 0",
            "call_id": "TEXT",
        },
    ),
    "agents_sync_totals": Table(
        3,
        "tenant, holder, per",
        {
            "tenant": _TEXT,
            "holder": _TEXT,
            "per": _TEXT,
            "starts_at": _NUMBER,
            "ends_at": _NUMBER,
            "cost": _NUMBER,
            "tokens": _COUNT,
            "turns": _COUNT,
        },
    ),
    "agents_sync_reservations": Table(
        3,
        "tenant, id",
        {
            "id": _TEXT,
            "tenant": _TEXT,
            "holder": _TEXT,
            "leased_until": _NUMBER,
            "cost": _NUMBER,
            "tokens": _COUNT,
            "running": _COUNT,
            "estimate": "TEXT",
        },
    ),
}

# No index has three ids in it, which could be more bytes than PostgreSQL allows.
INDEXES = {
    "threads_by_tenant": "threads (tenant_id, state, updated_at, thread_id)",
    "threads_by_state": "threads (state, updated_at, thread_id)",
    "threads_by_user": "threads (tenant_id, user_id, updated_at) WHERE user_id IS NOT NULL",
    "threads_by_about": "threads (tenant_id, about, updated_at) WHERE about IS NOT NULL",
    "threads_by_lease": "threads (leased_until) WHERE leased_until > 0",
    "threads_by_due_time": "threads (due_at, thread_id) WHERE due_at IS NOT NULL",
    "threads_by_cancel_reason": (
        "threads (cancel_reason, updated_at, thread_id) WHERE cancel_reason IS NOT NULL"
    ),
    "results_by_tenant": "results (tenant_id, saved_at)",
    "usage_by_tenant": "usage (tenant_id, used_at)",
    "usage_by_user": "usage (tenant_id, user_id, used_at) WHERE user_id IS NOT NULL",
    "usage_by_thread": "usage (thread_id, tenant_id) WHERE thread_id IS NOT NULL",
    "usage_by_call": "usage (call_id) WHERE call_id IS NOT NULL",
}
UNIQUE_INDEXES = {"usage_by_call"}


def version(sql: Sql, place: str) -> int:
    """The tables' format, or 0 if there are none. Raises if they are not ours, or too new."""
    dialect = sql.dialect
    columns = sql.run(dialect.columns)
    found = (TABLES.keys() | dialect.own_tables.keys()) & {table for table, _ in columns}
    if not found:
        return 0
    if ("agents_sync_schema", "agents_sync_version") not in columns:
        raise _not_ours(place, min(found))
    [(stated,)] = sql.run("SELECT max(agents_sync_version) FROM agents_sync_schema")
    if not isinstance(stated, int) or stated < 1:
        raise _damaged(place, "its format's version")
    if stated > VERSION:
        raise StoreError(
            f"{place} has the newer format {stated}, and this agents_sync reads format "
            f"{VERSION}. Nothing was changed. Upgrade agents_sync."
        )
    expected = {name for name, table in TABLES.items() if table.since_format <= stated}
    expected |= dialect.own_tables.keys()
    if found != expected and sql.run(dialect.columns) != columns:
        return version(sql, place)  # Another process migrated between the two reads.
    if found - expected:
        raise _not_ours(place, min(found - expected))
    if expected - found:
        raise _damaged(place, ", ".join(sorted(expected - found)))
    return stated


def require(sql: Sql, place: str) -> None:
    """Check the tables for a read-only store, which can neither create nor migrate them."""
    found = version(sql, place)
    if not found:
        raise ConfigurationError(f"{place} has no agents_sync tables. Check that it is the store.")
    if found < VERSION:
        raise OlderFormatError(
            f"{place} has the older format {found}. Back it up, stop the processes of the earlier "
            "release, and run `agents-sync migrate`."
        )


def create_table(sql: Sql, name: str) -> None:
    table = TABLES[name]
    parts = [f"{column} {type}" for column, type in table.types(sql.dialect).items()]
    if table.key:
        parts.append(f"PRIMARY KEY ({table.key})")
    sql.run(f"CREATE TABLE {name} ({', '.join(parts)})")


def add_columns(sql: Sql, name: str, columns: Sequence[str]) -> None:
    """Add columns at the end of a table."""
    types = TABLES[name].types(sql.dialect)
    for column in columns:
        sql.run(f"ALTER TABLE {name} ADD {column} {types[column]}")


def _damaged(place: str, lacks: str) -> StoreError:
    return StoreError(f"{place} is damaged: it lacks {lacks}. Restore it from a backup.")


def _not_ours(place: str, table: str) -> StoreError:
    return StoreError(
        f"{place} has a table named {table} that agents_sync did not make. "
        "Nothing was changed. Rename that table, or use another database."
    )
