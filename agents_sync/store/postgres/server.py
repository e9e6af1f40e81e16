"""Reaching a PostgreSQL server, deciding when it has hung, and explaining its errors."""

import math
import time
from typing import Any

import psycopg

from agents_sync._concurrency import patience
from agents_sync.errors import StoreError
from agents_sync.store.postgres.connection import Connection, NoAnswerError, RawConnection
from agents_sync.store.postgres.url import options_in

_LEAST_CONNECT_SECONDS = 2  # libpq takes no shorter time-out.

# By SQLSTATE, or its class: https://www.postgresql.org/docs/current/errcodes-appendix.html
_TRANSIENT = ("08", "40001", "40P01", "53300", "57P", "25P03", "25006")
_REMEDIES = {
    "53100": "cannot grow: the disk is full. Free some space, then try again",
    "55P03": (
        "stayed locked. End the transaction that holds its agents_sync tables, or wait if "
        "another process is upgrading them"
    ),
    "42501": "refused this user. Grant it the agents_sync tables, or the right to create them",
    "3F000": "has no schema to put tables in. Create one that is on the user's search_path",
    "25006": "is read-only. Connect to the primary server",
    "XX001": "is damaged. Restore it from a backup",
    "XX002": "has a damaged index. Run REINDEX on it",
}


class Server:
    """A server's address and credentials. No other object holds the password."""

    def __init__(self, url: str, timeout: float, read_only: bool) -> None:
        given = options_in(url)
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
        self._connect_seconds = int(self._options.pop("connect_timeout"))
        if self._connect_seconds <= 0:  # To libpq this means no limit.
            self._connect_seconds = math.ceil(timeout)
        #: When a call last succeeded, by the monotonic clock.
        self.worked_at: float | None = None
        self._given_up_at = -math.inf
        self._timeout = timeout
        self._read_only = read_only
        port = f":{given['port']}" if "port" in given else ""
        self.address = f"{given.get('host', '')}{port}/{given.get('dbname', '')}"
        self._place = f"The PostgreSQL database {self.address}"

    def connect_raw(self) -> RawConnection:
        """Connect in attempts of growing length, so that a stopped run can give up between them."""
        began, seconds = time.monotonic(), _LEAST_CONNECT_SECONDS
        while True:
            try:
                raw = RawConnection.connect(
                    autocommit=True, connect_timeout=seconds, **self._options
                )
                break
            except psycopg.errors.ConnectionTimeout as error:
                left = self._connect_seconds - (time.monotonic() - began)
                if left <= 0:
                    raise NoAnswerError("connecting timed out") from error
                self.give_up_if_stopped(began)
                seconds = min(seconds * 2, math.ceil(left))
        # The extra second lets the server's own lock_timeout come first, with its clearer error.
        raw.set_up(self._timeout + 1, self.give_up_if_stopped)
        return raw

    def give_up_if_stopped(self, since: float) -> None:
        """Raise if the caller is a stopped run, and the server has been silent for too long.

        `since` is when the caller began to wait.
        """
        now, worked_at = time.monotonic(), self.worked_at or -math.inf
        # A run that gives up makes a few more calls as it ends. They need not each wait again.
        known_hung = worked_at < self._given_up_at > now - patience.GRACE_SECONDS
        waited = now - max(since, worked_at)
        if (known_hung or waited > patience.GRACE_SECONDS) and patience.is_stopped():
            if not known_hung:
                self._given_up_at = now
            raise NoAnswerError("the run was stopped while it waited")

    def connect(self) -> Connection:
        connection = Connection(self.connect_raw(), self._timeout)
        try:
            connection.prepare(self._place, self._read_only)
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
        elif isinstance(error, NoAnswerError):
            remedy = "does not answer. Check the server, and any pooler or proxy before it"
        elif is_transient(error):
            remedy = "cannot be reached. Check the URL, and that the server is running"
        else:
            remedy = "failed. See the server's log"
        if in_doubt:
            remedy += ". The last write may have been committed, so check the thread's status"
        detail = error.diag.message_primary or str(error).partition("\n")[0]
        return StoreError(f"{self._place} {remedy}. (PostgreSQL: {detail})")


def is_transient(error: psycopg.Error) -> bool:
    """Whether this is a lost connection, a restart, a failover or a deadlock."""
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError) and not isinstance(error, NoAnswerError)
    return error.sqlstate.startswith(_TRANSIENT)
