"""The store's logic in SQL. SQLite and PostgreSQL add connections and transactions.

Each read is one statement, so it sees one moment. Each write locks its thread's row first.
"""

import hashlib
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, TypeVar

from agents_sync.store import rules
from agents_sync.store.base import Claim, Content, Standing, Store, ThreadRow, Write
from agents_sync.store.schema import Dialect, Sql

T = TypeVar("T")

_THREAD = "(SELECT id FROM agents_sync_threads WHERE incarnation = ?)"
_REPLACE = "DO UPDATE SET padding = excluded.padding, body = excluded.body"
_BATCH = 500  # Incarnations in one statement; older SQLite takes 999 parameters.
_MAX_INTEGER = 2**63 - 1


class _Thread(NamedTuple):
    """A row of agents_sync_threads, and the time at which it was read."""

    id: int
    thread_id: str
    incarnation: str
    tenant_id: str | None
    last_seq: int
    message_count: int
    fence: int
    lease_until: float
    cancel_requested: int
    updated_at: float
    head: str | None
    now: float

    def row(self) -> ThreadRow:
        return ThreadRow(
            thread_id=self.thread_id,
            tenant_id=self.tenant_id,
            incarnation=self.incarnation,
            last_seq=self.last_seq,
            head=self.head,
            fence=self.fence,
            held=self.lease_until > self.now,
            updated_at=self.updated_at,
        )

    def standing(self, claim: Claim) -> Standing:
        if self.fence != claim.fence or self.lease_until <= self.now:
            return "lost"
        return "cancel_requested" if self.cancel_requested else "held"


_COLUMNS = ", ".join(_Thread._fields[:-1])


class SqlStore(Store):
    _dialect: ClassVar[Dialect]

    @abstractmethod
    def _read(self, work: Callable[[Sql], T]) -> T:
        """Call `work`, perhaps more than once, outside any transaction."""

    @abstractmethod
    def _write(self, work: Callable[[Sql], T], *, erase: bool = False) -> T:
        """Call `work` in a transaction, perhaps more than once, and commit exactly one call."""

    def _announce(self, sql: Sql, thread_id: str) -> None:
        """Have watchers told of this thread if the transaction commits."""

    def thread(self, thread_id: str) -> ThreadRow | None:
        found = self._read(lambda sql: self._select(sql, "thread_id = ?", [thread_id]))
        return found[0].row() if found else None

    def threads(self, tenant_id: str | None) -> list[ThreadRow]:
        if tenant_id is None:
            found = self._read(lambda sql: self._select(sql, "tenant_id IS NULL", []))
        else:
            found = self._read(lambda sql: self._select(sql, "tenant_id = ?", [tenant_id]))
        found.sort(key=lambda thread: (thread.updated_at, thread.id), reverse=True)
        return [thread.row() for thread in found]

    def claim(self, thread_id: str, tenant_id: str | None, lease: float, *, create: bool) -> Claim:
        def work(sql: Sql) -> Claim:
            # A loop, since a rival may create the thread first, and then delete it.
            while not (found := self._select(sql, "thread_id = ?", [thread_id], lock=True)):
                if not create:
                    raise rules.not_found(thread_id)
                sql.run(
                    "INSERT INTO agents_sync_threads (thread_id, incarnation, tenant_id, "
                    f"updated_at) VALUES (?, ?, ?, {self._dialect.now}) ON CONFLICT DO NOTHING",
                    [thread_id, os.urandom(16).hex(), tenant_id],
                )
                self._announce(sql, thread_id)
            [thread] = found
            row = thread.row()
            rules.check_claimable(row, tenant_id)
            sql.run(
                "UPDATE agents_sync_threads "
                "SET fence = fence + 1, lease_until = ?, cancel_requested = 0 WHERE id = ?",
                [thread.now + lease, thread.id],
            )
            return Claim(thread=replace(row, fence=row.fence + 1, held=True), lease=lease)

        return self._write(work)

    def commit(self, claim: Claim, write: Write) -> None:
        def work(sql: Sql) -> None:
            found = self._select(sql, "incarnation = ?", [claim.thread.incarnation], lock=True)
            if not found or found[0].standing(claim) == "lost":
                raise rules.claim_lost(claim)
            [thread] = found
            rules.check_sequence(thread.last_seq, write)
            sql.run(
                "UPDATE agents_sync_threads SET last_seq = ?, message_count = ?, "
                "padding = coalesce(?, padding), head = coalesce(?, head), "
                "lease_until = ?, updated_at = ? WHERE id = ?",
                [
                    thread.last_seq + len(write.events),
                    thread.message_count + len(write.messages),
                    None if write.head is None else sql.padding(write.head),
                    write.head,
                    0.0 if write.release else thread.now + claim.lease,
                    thread.now,
                    thread.id,
                ],
            )
            _write_content(sql, thread, write)
            if write.events:
                self._announce(sql, thread.thread_id)

        self._write(work, erase=write.erase)

    def standing(self, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
        incarnations = sorted({claim.thread.incarnation for claim in claims})

        def work(sql: Sql) -> list[Standing]:
            threads: dict[str, _Thread] = {}
            for start in range(0, len(incarnations), _BATCH):
                batch = incarnations[start : start + _BATCH]
                # Everyone locks in the same order, so two renewals cannot deadlock.
                where = f"incarnation IN ({', '.join('?' * len(batch))}) ORDER BY incarnation"
                threads |= {t.incarnation: t for t in self._select(sql, where, batch, lock=renew)}
            standings: list[Standing] = []
            leases = []
            for claim in claims:
                thread = threads.get(claim.thread.incarnation)
                standings.append(thread.standing(claim) if thread else "lost")
                if thread and standings[-1] != "lost":
                    leases.append((thread.now + claim.lease, thread.id))
            if renew and leases:
                sql.run_many("UPDATE agents_sync_threads SET lease_until = ? WHERE id = ?", leases)
            return standings

        return self._write(work) if renew else self._read(work)

    def request_cancel(self, incarnation: str, fence: int) -> None:
        statement = (
            "UPDATE agents_sync_threads SET cancel_requested = 1 "
            "WHERE incarnation = ? AND fence = ?"
        )
        self._write(lambda sql: sql.run(statement, [incarnation, fence]))

    def delete(self, incarnation: str) -> None:
        def work(sql: Sql) -> None:
            for thread in self._select(sql, "incarnation = ?", [incarnation], lock=True):
                for table in ("events", "messages", "tasks", "requests"):
                    sql.run(f"DELETE FROM agents_sync_{table} WHERE thread = ?", [thread.id])
                sql.run("DELETE FROM agents_sync_threads WHERE id = ?", [thread.id])
                self._announce(sql, thread.thread_id)

        self._write(work, erase=True)

    def events(self, incarnation: str, after_seq: int, limit: int) -> list[str]:
        rows = self._query(
            f"SELECT body FROM agents_sync_events WHERE thread = {_THREAD} AND seq > ? "
            "ORDER BY seq LIMIT ?",
            [incarnation, min(after_seq, _MAX_INTEGER), min(limit, _MAX_INTEGER)],
        )
        return [body for (body,) in rows]

    def content(self, incarnation: str) -> Content:
        rows = self._query(
            f"SELECT seq, NULL, body FROM agents_sync_messages WHERE thread = {_THREAD} UNION ALL "
            f"SELECT 0, task_key, body FROM agents_sync_tasks WHERE thread = {_THREAD} ORDER BY 1",
            [incarnation, incarnation],
        )
        return Content(
            messages=[body for seq, _, body in rows if seq],
            tasks={key: body for seq, key, body in rows if not seq},
        )

    def request(self, incarnation: str, request_id: str) -> str | None:
        rows = self._query(
            f"SELECT body FROM agents_sync_requests WHERE thread = {_THREAD} AND request_id = ?",
            [incarnation, request_id],
        )
        return str(rows[0][0]) if rows else None

    def _query(self, statement: str, parameters: Sequence[object]) -> list[Any]:
        return self._read(lambda sql: sql.run(statement, parameters))

    def _select(
        self, sql: Sql, where: str, parameters: Sequence[object], *, lock: bool = False
    ) -> list[_Thread]:
        # The outer SELECT reads the clock after the inner one has waited for its lock.
        rows = sql.run(
            f"SELECT found.*, {self._dialect.now} FROM (SELECT {_COLUMNS} FROM agents_sync_threads "
            f"WHERE {where} {self._dialect.for_update if lock else ''}) AS found",
            parameters,
        )
        return [_Thread._make(row) for row in rows]


def _write_content(sql: Sql, thread: _Thread, write: Write) -> None:
    if write.events:
        sql.run_many(
            "INSERT INTO agents_sync_events VALUES (?, ?, ?)",
            [(thread.id, seq, body) for seq, body in write.events],
        )
    if write.messages:
        numbered = enumerate(write.messages, thread.message_count + 1)
        sql.run_many(
            "INSERT INTO agents_sync_messages VALUES (?, ?, ?, ?)",
            [(thread.id, seq, sql.padding(body), body) for seq, body in numbered],
        )
    if write.clear_tasks:
        sql.run("DELETE FROM agents_sync_tasks WHERE thread = ?", [thread.id])
    if write.tasks:
        sql.run_many(
            "INSERT INTO agents_sync_tasks VALUES (?, ?, ?, ?, ?) "
            f"ON CONFLICT (thread, digest) {_REPLACE}",
            [
                (thread.id, hashlib.sha256(key.encode()).hexdigest(), key, sql.padding(body), body)
                for key, body in write.tasks.items()
            ],
        )
    if write.requests:
        sql.run_many(
            "INSERT INTO agents_sync_requests VALUES (?, ?, ?, ?) "
            f"ON CONFLICT (thread, request_id) {_REPLACE}",
            [(thread.id, key, sql.padding(body), body) for key, body in write.requests.items()],
        )
