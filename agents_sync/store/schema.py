"""The tables that SQLite and PostgreSQL share, and the check that they are ours to use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from agents_sync.errors import ConfigurationError, StoreError

VERSION = 1

# Content is always a row's last column, and follows its padding: see `Sql.padding`.
_TABLES = {
    "agents_sync_schema": "(agents_sync_version INTEGER NOT NULL)",
    "agents_sync_threads": """(
        id {serial} PRIMARY KEY,
        thread_id TEXT NOT NULL UNIQUE,
        incarnation TEXT NOT NULL UNIQUE,
        tenant_id TEXT,
        last_seq BIGINT NOT NULL DEFAULT 0,
        message_count BIGINT NOT NULL DEFAULT 0,
        fence BIGINT NOT NULL DEFAULT 0,
        lease_until DOUBLE PRECISION NOT NULL DEFAULT 0,
        cancel_requested INTEGER NOT NULL DEFAULT 0,
        updated_at DOUBLE PRECISION NOT NULL,
        padding BYTEA,
        head TEXT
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
}


class Sql(Protocol):
    """A connection. Statements mark their parameters with `?`."""

    def run(self, statement: str, parameters: Sequence[object] = (), /) -> list[Any]: ...

    def run_many(self, statement: str, rows: Iterable[Sequence[object]], /) -> None: ...

    def padding(self, text: str) -> bytes | None:
        """What must come before `text` in its row, for the database to be able to erase it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """The SQL in which the two differ."""

    #: Seconds since 1970, by the clock that all the database's clients share.
    now: str
    #: Ends a SELECT whose rows nobody else may change before the transaction ends.
    for_update: str
    #: The type of a key that numbers itself.
    serial: str
    #: Selects (table, column) for every table whose name begins with ours.
    columns: str
    #: Tables that only this database needs.
    own_tables: dict[str, str]


def is_ready(sql: Sql, dialect: Dialect, place: str) -> bool:
    """Whether the tables exist. Raises if they are not ours, or not of this version."""
    expected = _TABLES.keys() | dialect.own_tables.keys()
    columns = sql.run(dialect.columns)
    found = expected & {table for table, _ in columns}
    if not found:
        return False
    if ("agents_sync_schema", "agents_sync_version") not in columns:
        raise StoreError(
            f"{place} has a table named {min(found)} that agents_sync did not make. "
            "Nothing was changed. Rename that table, or use another database."
        )
    [(version,)] = sql.run("SELECT max(agents_sync_version) FROM agents_sync_schema")
    if isinstance(version, int) and version > VERSION:
        raise StoreError(
            f"{place} has the newer format {version}, and this agents_sync reads format "
            f"{VERSION}. Nothing was changed. Upgrade agents_sync."
        )
    if version != VERSION or found != expected:
        missing = ", ".join(sorted(expected - found)) or "its format's version"
        raise StoreError(f"{place} is damaged: it lacks {missing}. Restore it from a backup.")
    return True


def require(sql: Sql, dialect: Dialect, place: str) -> None:
    """For a read-only store, which cannot make the tables."""
    if not is_ready(sql, dialect, place):
        raise ConfigurationError(f"{place} has no agents_sync tables. Check that it is the store.")


def create(sql: Sql, dialect: Dialect, place: str) -> None:
    """Make the tables, unless a rival just has. Call in a transaction that keeps rivals out."""
    if is_ready(sql, dialect, place):
        return
    for name, definition in (_TABLES | dialect.own_tables).items():
        sql.run(f"CREATE TABLE {name} {definition.format(serial=dialect.serial)}")
    sql.run("CREATE INDEX agents_sync_threads_by_tenant ON agents_sync_threads (tenant_id)")
    sql.run("INSERT INTO agents_sync_schema VALUES (?)", [VERSION])
