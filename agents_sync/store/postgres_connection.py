"""Connections through psycopg, imported when the first PostgreSQL store is made."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from agents_sync.errors import ConfigurationError, StoreError
from agents_sync.store import migration, schema
from agents_sync.store.dialect import Dialect

Error = psycopg.Error

_SCHEMA_LOCK = int.from_bytes(b"agt_sync")

# libpq takes a password to end at its first @ or /, and would quote the rest as a host or database.
_URL = re.compile(r"postgres(?:ql)?://((?:[^@/]*@)?[^@?]*(?:\?.*)?)", re.IGNORECASE)

# By SQLSTATE, or its class: https://www.postgresql.org/docs/current/errcodes-appendix.html
_PASSING = ("08", "40001", "40P01", "53300", "57P", "25P03", "25006")
_REMEDIES = {
    "53100": "cannot grow: the disk is full. Free some space, then try again",
    "55P03": "stayed locked. End the transaction that holds its agents_sync tables",
    "42501": "refused this user. Grant it the agents_sync tables, or the right to create them",
    "3F000": "has no schema to put tables in. Create one that is on the user's search_path",
    "25006": "is read-only. Connect to the primary server",
    "XX001": "is damaged. Restore it from a backup",
    "XX002": "has a damaged index. Run REINDEX on it",
}


class Connection:
    pack_bytes = 0  # Rows are not padded, so each message has its own.

    def __init__(self, raw: psycopg.Connection[Any], timeout: float) -> None:
        self.version = schema.VERSION
        self._raw = raw
        self._spent_receipt = ""
        # A process that is paused inside a transaction loses its locks before others give up.
        self._begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED; "
            f"SET LOCAL idle_in_transaction_session_timeout = {math.ceil(timeout * 500)}; "
            f"SET LOCAL lock_timeout = {math.ceil(timeout * 1000)}"
        )

    def run(self, statement: str, parameters: Sequence[object] = (), /) -> list[Any]:
        cursor = self._raw.execute(statement.replace("?", "%s").encode(), parameters or None)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def run_many(self, statement: str, rows: Iterable[Sequence[object]], /) -> None:
        self._raw.cursor().executemany(statement.replace("?", "%s").encode(), rows)

    def padding(self, *content: str | bytes | None) -> None:
        return None

    def prepare(self, dialect: Dialect, place: str, read_only: bool) -> None:
        """Check or create the tables, and sweep up the receipts of connections long gone."""
        if read_only:
            self.run("SET default_transaction_read_only = on")
            self.version = schema.require(self, dialect, place)
            return
        self.run(self._begin)
        if schema.version(self, dialect, place) != schema.VERSION:
            self.run("SELECT pg_advisory_xact_lock(?)", [_SCHEMA_LOCK])
            migration.bring_up_to_date(self, dialect, place)
        self.run(
            "DELETE FROM agents_sync_receipts WHERE id IN (SELECT id FROM agents_sync_receipts "
            "WHERE written_at < now() - interval '1 day' FOR UPDATE SKIP LOCKED); COMMIT"
        )

    def begin(self, receipt: str) -> bool:
        """Start a transaction. False if one with this receipt, which is hex, has committed.

        If that one is still under way, the INSERT waits to see how it ends.
        """
        script = (
            f"{self._begin}; DELETE FROM agents_sync_receipts WHERE id = '{self._spent_receipt}'; "
            f"INSERT INTO agents_sync_receipts VALUES ('{receipt}') ON CONFLICT DO NOTHING"
        )
        cursor = self._raw.execute(script.encode(), prepare=False)
        while cursor.nextset():
            pass
        return cursor.rowcount == 1

    def commit(self, receipt: str) -> None:
        self._raw.commit()
        self._spent_receipt = receipt

    def reset(self) -> bool:
        """Roll back what is unfinished, and say whether the connection can be used again."""
        if self._raw.pgconn.transaction_status == TransactionStatus.INTRANS:
            with suppress(Error):
                self._raw.rollback()
        return self._raw.pgconn.transaction_status == TransactionStatus.IDLE

    def close(self) -> None:
        self._raw.close()


class Server:
    """Where to connect, and as whom. Only this holds the password."""

    def __init__(self, url: str, dialect: Dialect, timeout: float, read_only: bool) -> None:
        given = _parse(url)
        if given is None:
            raise ConfigurationError(
                "The PostgreSQL URL is malformed, or has an option that libpq does not know. Write "
                "postgresql://user:password@host:5432/database, with any @ / ? or % in the "
                "password percent-encoded (@ is %40)."
            )
        self._options: dict[str, Any] = {
            "fallback_application_name": "agents_sync",
            # Without these, a server that vanishes without a word holds a call for many minutes.
            "connect_timeout": math.ceil(timeout),
            "tcp_user_timeout": math.ceil(timeout * 1000),
            "keepalives_idle": math.ceil(timeout),
            "keepalives_interval": 1,
            **given,
            "client_encoding": "UTF8",
        }
        self._dialect = dialect
        self._timeout = timeout
        self._read_only = read_only
        port = f":{given['port']}" if "port" in given else ""
        self.address = f"{given.get('host', '')}{port}/{given.get('dbname', '')}"
        self._place = f"The PostgreSQL database {self.address}"

    def dial(self) -> psycopg.Connection[Any]:
        return psycopg.connect(autocommit=True, **self._options)

    def connect(self) -> Connection:
        connection = Connection(self.dial(), self._timeout)
        try:
            connection.prepare(self._dialect, self._place, self._read_only)
        except BaseException:
            connection.close()
            raise
        return connection

    def stalled(self) -> StoreError:
        return StoreError(
            f"{self._place} has completed no call for {self._timeout:g} s. Check that the server "
            "is running, and that no transaction holds its agents_sync tables."
        )

    def explain(self, error: psycopg.Error, in_doubt: bool = False) -> StoreError:
        if error.sqlstate in _REMEDIES:
            remedy = _REMEDIES[error.sqlstate]
        elif may_pass(error):
            remedy = "cannot be reached. Check the URL, and that the server is running"
        else:
            remedy = "failed. See the server's log"
        if in_doubt:
            remedy += ". The last write may have been committed, so check the thread's status"
        said = error.diag.message_primary or str(error).partition("\n")[0]
        return StoreError(f"{self._place} {remedy}. (PostgreSQL: {said})")


def may_pass(error: psycopg.Error) -> bool:
    """Whether this is a lost connection, a restart, a failover or a deadlock."""
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(_PASSING)


def _parse(url: str) -> dict[str, Any] | None:
    """The URL's options, or None. libpq's own complaints quote the password."""
    if match := _URL.fullmatch(url.strip()):
        with suppress(Error, UnicodeError):
            options = conninfo_to_dict(f"postgresql://{match[1]}")
            if re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
                return options
    return None
