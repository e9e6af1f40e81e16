"""Connections through psycopg, imported when the first PostgreSQL store is made.

Nothing here changes a setting of the session, which a pooler may share with other clients.
"""

import math
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
from psycopg.pq import TransactionStatus

from agents_sync.store.sql import schema
from agents_sync.store.sql.dialect import Dialect
from agents_sync.store.sql.migrations import migrate

T = TypeVar("T")

Error = psycopg.Error

_SCHEMA_LOCK = int.from_bytes(b"agt_sync")
_MIGRATION_STATEMENT_SECONDS = 3600.0

DIALECT = Dialect(
    now="date_part('epoch', clock_timestamp())",
    for_update="FOR UPDATE",
    unless_locked="FOR UPDATE SKIP LOCKED",
    # An order with a limit that the planner cannot know gets a plain index scan, which unlinks the
    # deleted rows that it meets. A bitmap scan would visit them all again, until the next vacuum.
    short_lived="(SELECT * FROM {} ORDER BY id LIMIT (SELECT NULL::bigint)) AS live",
    join="string_agg",
    contains="position(? IN {}) > 0",
    floor="floor({})",
    serial="BIGINT GENERATED ALWAYS AS IDENTITY",
    columns="""SELECT relname::text, attname::text
        FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
        JOIN pg_namespace ON relnamespace = pg_namespace.oid
        WHERE starts_with(relname, 'agents_sync_') AND nspname = current_schema()""",
    erasure_columns={},
    own_tables={
        "agents_sync_receipts": "id TEXT PRIMARY KEY, written_at TIMESTAMPTZ NOT NULL DEFAULT now()"
    },
    add_columns=schema.add_columns,
)


class NoAnswerError(psycopg.OperationalError):
    """The server keeps the connection open, but says nothing."""


class RawConnection(psycopg.Connection[Any]):
    """A psycopg connection on which every wait for the server has a limit."""

    #: Whether a pooler stands between this connection and the server.
    pooled = False
    silence_limit = math.inf

    def set_up(self, silence_limit: float, while_waiting: Callable[[float], None]) -> None:
        """Set the limit on waits, and detect a pooler.

        `while_waiting` is called during a silence with the time that it began. It may raise
        `NoAnswerError`.
        """
        self.silence_limit = silence_limit
        self._while_waiting = while_waiting
        try:
            # A pooler makes up the process id that it gives its clients.
            [(pid,)] = self.execute("SELECT pg_backend_pid()").fetchall()
        except BaseException:
            self.close()
            raise
        self.pooled = pid != self.info.backend_pid
        if self.pooled:  # The next transaction may run where a statement was never prepared.
            self.prepare_threshold = None

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **options: Any) -> T:
        try:
            return super().wait(self._limited(gen), *args, **options)
        except NoAnswerError:
            self.pgconn.finish()
            raise

    def _limited(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        """Wrap one of psycopg's I/O generators, and raise if the server stays silent too long.

        psycopg resumes it when the socket is ready, and ten times a second while it is not.
        """
        since = time.monotonic()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    since = time.monotonic()
                elif time.monotonic() - since > self.silence_limit:
                    raise NoAnswerError(f"nothing came for {self.silence_limit:g} s")
                else:
                    self._while_waiting(since)
                wanted = steps.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result


class Connection:
    dialect = DIALECT
    pack_bytes = 0  # Each message has a row of its own.

    def __init__(self, raw: RawConnection, timeout: float) -> None:
        #: The threads that the current transaction has changed.
        self.announced: set[str] = set()
        #: The advisory lock that the current transaction took, in shared mode, as it began.
        self.shared_lock: int | None = None
        self._raw = raw
        #: The receipt of this connection's last write. Its next write deletes it.
        self.spent_receipt = ""
        # A process that is paused inside a transaction loses its locks before others give up.
        self._begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED; "
            f"SET LOCAL idle_in_transaction_session_timeout = {math.ceil(timeout * 500)}; "
            f"SET LOCAL lock_timeout = {math.ceil(timeout * 1000)}"
        )

    def run(self, statement: str, parameters: Sequence[object] = (), /) -> list[Any]:
        cursor = self._raw.execute(statement.replace("?", "%s").encode(), parameters or None)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def change(self, statement: str, parameters: Sequence[object], /) -> int:
        return self._raw.execute(statement.replace("?", "%s").encode(), parameters).rowcount

    def execute(self, statement: str, values: Mapping[str, object]) -> Any:
        """Run a statement that marks its parameters as `%(name)s`, and return its cursor."""
        return self._raw.execute(statement.encode(), values)

    def run_many(self, statement: str, rows: Iterable[Sequence[object]], /) -> None:
        self._raw.cursor().executemany(statement.replace("?", "%s").encode(), rows)

    def erasable(self, *content: str | bytes | None) -> dict[str, object]:
        return {}

    def prepare(self, place: str, read_only: bool) -> None:
        """Check, create or migrate the tables, and delete the receipts that are a day old."""
        if read_only:
            schema.require(self, place)
            return
        self.run(self._begin)
        if schema.version(self, place) != schema.VERSION:
            self.run("SELECT pg_advisory_xact_lock(?)", [_SCHEMA_LOCK])
            limit, self._raw.silence_limit = self._raw.silence_limit, _MIGRATION_STATEMENT_SECONDS
            migrate.bring_up_to_date(self, place)
            self._raw.silence_limit = limit
        self.run(
            "DELETE FROM agents_sync_receipts WHERE id IN (SELECT id FROM agents_sync_receipts "
            "WHERE written_at < now() - interval '1 day' FOR UPDATE SKIP LOCKED); COMMIT"
        )

    def begin(self, receipt: str, shared_lock: int | None = None) -> bool:
        """Start a transaction. False if one with this receipt, which is hex, has committed.

        If that one is still under way, the INSERT waits to see how it ends.
        """
        self.announced, self.shared_lock = set(), shared_lock
        lock = f"SELECT pg_advisory_xact_lock_shared({shared_lock:d}); " if shared_lock else ""
        script = (
            f"{self._begin}; {lock}"
            f"DELETE FROM agents_sync_receipts WHERE id = '{self.spent_receipt}'; "
            f"INSERT INTO agents_sync_receipts VALUES ('{receipt}') ON CONFLICT DO NOTHING"
        )
        cursor = self._raw.execute(script.encode(), prepare=False)
        while cursor.nextset():
            pass
        return cursor.rowcount == 1

    def commit(self, receipt: str) -> None:
        self._raw.commit()
        self.spent_receipt = receipt

    def reset(self) -> bool:
        """Roll back what is unfinished, and say whether the connection can be used again."""
        if self._raw.pgconn.transaction_status == TransactionStatus.INTRANS:
            with suppress(Error):
                self._raw.rollback()
        return self._raw.pgconn.transaction_status == TransactionStatus.IDLE

    def close(self) -> None:
        self._raw.close()
