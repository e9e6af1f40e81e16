"""The store's logic in SQL. SQLite and PostgreSQL add connections and transactions.

Each read is one statement, so it sees one moment. Each write locks its thread's row first.
"""

import json
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from agents_sync.checks import UserScope
from agents_sync.store import rules
from agents_sync.store.base import (
    Claim,
    Content,
    InboxWrite,
    Rating,
    Selection,
    Standing,
    Store,
    ThreadRow,
    Write,
)
from agents_sync.store.ledger import Cap, Excess, Reservation, UsageQuery, UsageRow
from agents_sync.store.record import Found, ThreadRecord
from agents_sync.store.sql import content, leases, ledger, threads
from agents_sync.store.sql.content import THREAD
from agents_sync.store.sql.dialect import BATCH, MAX_INTEGER, Sql, Where, insert, with_content

T = TypeVar("T")


class SqlStore(Store):
    @abstractmethod
    def _read(self, work: Callable[[Sql], T], *, slow: bool = False) -> T:
        """Call `work`, perhaps more than once, outside any transaction.

        `slow` says that it may read a large part of the database.
        """

    @abstractmethod
    def _write(
        self, work: Callable[[Sql], T], *, erase: bool = False, leases_only: bool = False
    ) -> T:
        """Call `work` in a transaction, perhaps more than once, and commit exactly one call.

        With `leases_only`, it writes nothing that matters once the store's clients have died.
        """

    def _announce(self, sql: Sql, thread_id: str) -> None:
        """Have watchers told of this thread once the transaction has committed."""

    def _record(
        self, sql: Sql, rows: Sequence[UsageRow], settles: Collection[str], now: float
    ) -> None:
        ledger.record(sql, rows, settles, now)

    def thread(self, thread_id: str) -> ThreadRow | None:
        found = self._read(lambda sql: threads.select(sql, "thread_id = ?", [thread_id]))
        return found[0].row() if found else None

    def thread_page(self, selection: Selection, limit: int) -> list[ThreadRow]:
        slow = bool(selection.search or selection.rating)
        page = self._read(lambda sql: threads.page(sql, selection, limit), slow=slow)
        return [found.row() for found in page]

    def due_threads(
        self, until: float, *, limit: int, after: tuple[float, str] | None = None
    ) -> list[ThreadRow]:
        page = self._read(lambda sql: threads.due(sql, until, limit, after))
        return [found.row() for found in page]

    def events(self, incarnation: str, after_seq: int, limit: int) -> list[str]:
        rows = self._query(
            f"SELECT body FROM agents_sync_events WHERE thread = {THREAD} AND seq > ? "
            "ORDER BY seq LIMIT ?",
            [incarnation, min(after_seq, MAX_INTEGER), min(limit, MAX_INTEGER)],
        )
        return [body for (body,) in rows]

    def content(self, incarnation: str, start: int = 0, stop: int | None = None) -> Content:
        return self._read(lambda sql: content.read(sql, incarnation, start, stop))

    def request(self, incarnation: str, request_id: str) -> str | None:
        rows = self._query(
            f"SELECT body FROM agents_sync_requests WHERE thread = {THREAD} AND request_id = ?",
            [incarnation, request_id],
        )
        return str(rows[0][0]) if rows else None

    def requests(self, incarnation: str) -> Mapping[str, str]:
        statement = f"SELECT request_id, body FROM agents_sync_requests WHERE thread = {THREAD}"
        return dict(self._query(statement, [incarnation]))

    def file(self, incarnation: str, digest: str) -> bytes | None:
        rows = self._query(
            f"SELECT body FROM agents_sync_files WHERE thread = {THREAD} AND digest = ?",
            [incarnation, digest],
        )
        return bytes(rows[0][0]) if rows else None

    def ratings(self, incarnation: str) -> Mapping[str, Rating]:
        rows = self._query(
            f"SELECT message_id, rating, comment FROM agents_sync_ratings WHERE thread = {THREAD}",
            [incarnation],
        )
        return {id: Rating(value, json.loads(comment)) for id, value, comment in rows}

    def claim(
        self,
        thread_id: str,
        tenant_id: str | None,
        lease: float,
        *,
        create: bool,
        user_id: UserScope = ...,
        about: str | None = None,
    ) -> Claim:
        def work(sql: Sql) -> Claim:
            # This is a loop since another process may create the thread first, and then delete it.
            while not (rows := threads.select(sql, "thread_id = ?", [thread_id], lock=True)):
                if not create:
                    raise rules.not_found(thread_id)
                threads.create(sql, ThreadRecord.new(thread_id, tenant_id, user_id, about, 0.0))
                self._announce(sql, thread_id)
            [found] = rows
            threads.update(sql, found, found.record.for_claim(tenant_id, user_id, lease, found.now))
            return Claim(thread=found.row(), lease=lease)

        return self._write(work, leases_only=True)

    def commit(self, claim: Claim, write: Write) -> ThreadRow:
        def work(sql: Sql) -> ThreadRow:
            found = threads.lock(sql, claim.thread.incarnation)
            if found is None:
                raise rules.claim_lost(claim)
            changes = found.record.for_commit(claim, write, found.now)
            content.write(sql, found, write)
            threads.update(sql, found, changes)
            row = found.row()
            if write.usage or write.settles:
                self._record(sql, rules.usage_of(row, write), write.settles, row.now)
            if write.events or write.inbox:
                self._announce(sql, row.thread_id)
            return row

        return self._write(work, erase=write.erases)

    def standing(self, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
        work = partial(leases.standings, claims=claims, renew=renew)
        return self._write(work, leases_only=True) if renew else self._read(work)

    def request_cancel(self, incarnation: str, fence: int) -> None:
        statement = (
            "UPDATE agents_sync_threads SET cancel_requested = fence "
            "WHERE incarnation = ? AND fence = ?"
        )
        self._write(lambda sql: sql.run(statement, [incarnation, fence]))

    def write_inbox(self, incarnation: str, inbox: InboxWrite) -> bool:
        def work(sql: Sql) -> bool:
            found = threads.lock(sql, incarnation)
            if not (found and (changes := found.record.for_inbox(inbox))):
                return False
            content.write(sql, found, Write(inbox=inbox))
            threads.update(sql, found, changes)
            self._announce(sql, found.record.thread_id)
            return True

        return self._write(work, erase=inbox.erase)

    def update_thread(
        self,
        incarnation: str,
        *,
        title: str | None = None,
        metadata: str | None = None,
        owner: tuple[str | None, str | None] | None = None,
    ) -> None:
        def work(sql: Sql) -> None:
            found = threads.lock(sql, incarnation)
            if found and (changes := found.record.for_update(title, metadata, owner)):
                threads.update(sql, found, changes)
                if owner:
                    self._announce(sql, found.record.thread_id)

        self._write(work)

    def rate(self, thread: ThreadRow, message_id: str, rating: Rating | None) -> bool:
        def work(sql: Sql) -> bool:
            found = threads.lock(sql, thread.incarnation)
            if found is None or found.record.last_seq != thread.last_seq:
                return False
            content.rate(sql, found.id, message_id, rating)
            return True

        return self._write(work)

    def mark_watched(self, incarnation: str, seconds: float) -> None:
        def work(sql: Sql) -> None:
            if found := threads.lock(sql, incarnation):
                until = max(found.record.watched_until, found.now + seconds)
                threads.update(sql, found, {"watched_until": until})

        self._write(work, leases_only=True)

    def delete(self, incarnation: str) -> None:
        self._write(lambda sql: self._delete(sql, threads.lock_all(sql, [incarnation])), erase=True)

    def delete_threads(self, selection: Selection, limit: int) -> list[ThreadRow]:
        def work(incarnations: list[str], sql: Sql) -> list[ThreadRow]:
            # A turn may have begun on a thread since the page was read.
            locked = threads.lock_all(sql, incarnations)
            return self._delete(sql, [f for f in locked if f.record.matches(selection, f.now)])

        while page := self.thread_page(selection, min(limit, BATCH)):
            incarnations = [row.incarnation for row in page]
            if deleted := self._write(partial(work, incarnations), erase=True):
                return deleted
        return []

    def reserve(self, reservation: Reservation, caps: Sequence[Cap]) -> list[Excess]:
        work = partial(ledger.reserve, asked=reservation, caps=caps)
        return self._write(work, leases_only=True)

    def renew(self, reservations: Sequence[Reservation]) -> None:
        self._write(lambda sql: ledger.renew(sql, reservations), leases_only=True)

    def record_usage(self, rows: Sequence[UsageRow], *, settles: Collection[str] = ()) -> None:
        def work(sql: Sql) -> None:
            [(now,)] = sql.run(f"SELECT {sql.dialect.now}")
            self._record(sql, rows, settles, now)

        self._write(work, leases_only=not rows)

    def usage(self, query: UsageQuery) -> list[UsageRow]:
        return self._read(lambda sql: ledger.usage(sql, query), slow=True)

    def save_result(
        self, key: str, body: str, *, tenant_id: str | None, user_id: str | None
    ) -> None:
        def work(sql: Sql) -> None:
            [(now,)] = sql.run(f"SELECT {sql.dialect.now}")
            row = {"digest": key, "tenant_id": tenant_id, "user_id": user_id, "saved_at": now}
            insert(sql, "results", [with_content(sql, row, body=body)], replacing="digest")

        self._write(work)

    def saved_result(self, key: str) -> str | None:
        rows = self._query("SELECT body FROM agents_sync_results WHERE digest = ?", [key])
        return str(rows[0][0]) if rows else None

    def delete_results(self, selection: Selection, limit: int) -> int:
        where = Where()
        where.owned_by(selection.tenant_id, selection.all_tenants, selection.user_id)
        if selection.before:
            where.add("saved_at < ?", selection.before[0])
        keys = self._query(
            f"SELECT digest FROM agents_sync_results WHERE {where} LIMIT ?",
            [*where.parameters, min(limit, BATCH)],
        )
        if keys:
            statement = "DELETE FROM agents_sync_results WHERE digest = ?"
            self._write(lambda sql: sql.run_many(statement, sorted(keys)), erase=True)
        return len(keys)

    def _query(self, statement: str, parameters: Sequence[object]) -> list[Any]:
        return self._read(lambda sql: sql.run(statement, parameters))

    def _delete(self, sql: Sql, locked: Sequence[Found]) -> list[ThreadRow]:
        if locked:
            content.delete_all(sql, [found.id for found in locked])
        for found in locked:
            self._announce(sql, found.record.thread_id)
        return [found.row() for found in locked]
