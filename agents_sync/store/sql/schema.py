"""The tables that SQLite and PostgreSQL share, and the check that they are ours to use."""

from collections.abc import Iterable

from agents_sync.errors import ConfigurationError, StoreError
from agents_sync.store.sql.dialect import Dialect, Sql

VERSION = 2

# Content is always at the end of a row, and follows its padding: see `Sql.padding`.
TABLES = {
    "agents_sync_schema": "(agents_sync_version INTEGER NOT NULL)",
    "agents_sync_threads": """(
        id {serial} PRIMARY KEY,
        thread_id TEXT NOT NULL UNIQUE,
        incarnation TEXT NOT NULL UNIQUE,
        tenant_id TEXT,
        last_seq BIGINT NOT NULL DEFAULT 0,
        message_count BIGINT NOT NULL DEFAULT 0,
        fence BIGINT NOT NULL DEFAULT 0,
        held_until DOUBLE PRECISION NOT NULL DEFAULT 0,
        cancel_requested INTEGER NOT NULL DEFAULT 0,
        updated_at DOUBLE PRECISION NOT NULL,
        created_at DOUBLE PRECISION NOT NULL DEFAULT 0,
        watched_until DOUBLE PRECISION NOT NULL DEFAULT 0,
        state TEXT NOT NULL DEFAULT 'new',
        cancel_reason TEXT,
        renamed INTEGER NOT NULL DEFAULT 0,
        padding BYTEA,
        head TEXT,
        title TEXT,
        metadata TEXT,
        compaction TEXT
    )""",
    "agents_sync_events": """(
        thread BIGINT NOT NULL, seq BIGINT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (thread, seq)
    )""",
    "agents_sync_messages": """(
        thread BIGINT NOT NULL, seq BIGINT NOT NULL, padding BYTEA, body TEXT NOT NULL,
        PRIMARY KEY (thread, seq)
    )""",
    # A task's key can be longer than PostgreSQL will index, so its digest stands in.
    "agents_sync_tasks": """(
        thread BIGINT NOT NULL, digest TEXT NOT NULL, task_key TEXT NOT NULL,
        padding BYTEA, body TEXT NOT NULL,
        PRIMARY KEY (thread, digest)
    )""",
    "agents_sync_requests": """(
        thread BIGINT NOT NULL, request_id TEXT NOT NULL, padding BYTEA, body TEXT NOT NULL,
        PRIMARY KEY (thread, request_id)
    )""",
    "agents_sync_files": """(
        thread BIGINT NOT NULL, digest TEXT NOT NULL, padding BYTEA, body BYTEA NOT NULL,
        PRIMARY KEY (thread, digest)
    )""",
    "agents_sync_usage": """(
        tenant_id TEXT, used_at DOUBLE PRECISION NOT NULL, model TEXT NOT NULL,
        cost DOUBLE PRECISION,
        input_tokens BIGINT NOT NULL, output_tokens BIGINT NOT NULL, cached_tokens BIGINT NOT NULL,
        reasoning_tokens BIGINT NOT NULL, cache_write_tokens BIGINT NOT NULL
    )""",
}
NEW_IN_FORMAT_2 = ("agents_sync_files", "agents_sync_usage")

_INDEXES = {
    "threads_by_tenant": "threads (tenant_id, state, updated_at, thread_id)",
    "threads_by_state": "threads (state, updated_at, thread_id)",
    "threads_by_lease": "threads (held_until) WHERE held_until > 0",
    "threads_by_cancel_reason": (
        "threads (cancel_reason, updated_at, thread_id) WHERE cancel_reason IS NOT NULL"
    ),
    "usage_by_tenant": "usage (tenant_id, used_at)",
}

SELECT_VERSION = "SELECT max(agents_sync_version) FROM agents_sync_schema"


def version(sql: Sql, dialect: Dialect, place: str) -> int:
    """The tables' format, or 0 if there are none. Raises if they are not ours, or too new."""
    expected = TABLES.keys() | dialect.own_tables.keys()
    columns = sql.run(dialect.columns)
    found = expected & {table for table, _ in columns}
    if not found:
        return 0
    if ("agents_sync_schema", "agents_sync_version") not in columns:
        raise _not_ours(place, min(found))
    [(stated,)] = sql.run(SELECT_VERSION)
    if isinstance(stated, int) and stated > VERSION:
        raise StoreError(
            f"{place} has the newer format {stated}, and this agents_sync reads format "
            f"{VERSION}. Nothing was changed. Upgrade agents_sync."
        )
    if stated == 1:
        if taken := found.intersection(NEW_IN_FORMAT_2):
            raise _not_ours(place, min(taken))
        expected.difference_update(NEW_IN_FORMAT_2)
    elif found != expected and sql.run(dialect.columns) != columns:
        return version(sql, dialect, place)  # Another process migrated between the two reads.
    if stated not in (1, VERSION) or found != expected:
        missing = ", ".join(sorted(expected - found)) or "its format's version"
        raise StoreError(f"{place} is damaged: it lacks {missing}. Restore it from a backup.")
    return int(stated)


def require(sql: Sql, dialect: Dialect, place: str) -> None:
    """Check the tables for a read-only store, which can neither create nor migrate them."""
    found = version(sql, dialect, place)
    if not found:
        raise ConfigurationError(f"{place} has no agents_sync tables. Check that it is the store.")
    if found < VERSION:
        raise StoreError(
            f"{place} has the older format {found}, and a read-only store does not migrate it. "
            "Back it up, then run `agents-sync migrate`."
        )


def create_tables(sql: Sql, dialect: Dialect, names: Iterable[str]) -> None:
    definitions = TABLES | dialect.own_tables
    for name in names:
        sql.run(f"CREATE TABLE {name} {definitions[name].format(serial=dialect.serial)}")


def create_indexes(sql: Sql) -> None:
    for name, definition in _INDEXES.items():
        sql.run(f"CREATE INDEX agents_sync_{name} ON agents_sync_{definition}")


def _not_ours(place: str, table: str) -> StoreError:
    return StoreError(
        f"{place} has a table named {table} that agents_sync did not make. "
        "Nothing was changed. Rename that table, or use another database."
    )
