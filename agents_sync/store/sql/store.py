"""The store's logic in SQL. SQLite and PostgreSQL add connections and transactions.

Each read is one statement, so it sees one moment. Each write locks its thread's row first.
"""

import json
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeVar

from agents_sync.store import rules
from agents_sync.store.base import (
    Claim,
    Content,
    ListedState,
    Standing,
    Store,
    ThreadRow,
    UsageRow,
    Write,
)
from agents_sync.store.selection import Selection
from agents_sync.store.sql import content as sql_content
from agents_sync.store.sql import leases as sql_leases
from agents_sync.store.sql import threads as sql_threads
from agents_sync.store.sql import usage as sql_usage
from agents_sync.store.sql.content import THREAD
from agents_sync.store.sql.dialect import BATCH, Dialect, Sql, marks
from agents_sync.store.sql.threads import MAX_INTEGER, Thread

T = TypeVar("T")


class SqlStore(Store):
    _dialect: ClassVar[Dialect]

    @abstractmethod
    def _read(self, work: Callable[[Sql], T]) -> T:
        """Call `work`, perhaps more than once, outside any transaction."""

    @abstractmethod
    def _write(
        self, work: Callable[[Sql], T], *, erase: bool = False, leases_only: bool = False
    ) -> T:
        """Call `work` in a transaction, perhaps more than once, and commit exactly one call.

        With `leases_only`, it writes nothing that matters once the store's clients have died.
        """

    def _announce(self, sql: Sql, thread_id: str) -> None:
        """Have watchers told of this thread once the transaction has committed."""

    def thread(self, thread_id: str) -> ThreadRow | None:
        found = self._read(lambda sql: self._select(sql, "thread_id = ?", [thread_id]))
        return found[0].row() if found else None

    def thread_page(
        self,
        tenant_id: str | None = None,
        *,
        all_tenants: bool = False,
        state: ListedState | None = None,
        cancel_reason: str | None = None,
        limit: int = 50,
        before: tuple[float, str] | None = None,
    ) -> list[ThreadRow]:
        selection = Selection(tenant_id, all_tenants, state, cancel_reason, before)
        return [thread.row() for thread in self._page(selection, limit)]

    def claim(self, thread_id: str, tenant_id: str | None, lease: float, *, create: bool) -> Claim:
        def work(sql: Sql) -> Claim:
            # This is a loop since another process may create the thread first, and then delete it.
            while not (found := self._select(sql, "thread_id = ?", [thread_id], lock=True)):
                if not create:
                    raise rules.not_found(thread_id)
                sql.run(
                    "INSERT INTO agents_sync_threads (thread_id, incarnation, tenant_id, "
                    f"created_at, updated_at) VALUES (?, ?, ?, {self._dialect.now}, "
                    f"{self._dialect.now}) ON CONFLICT DO NOTHING",
                    [thread_id, os.urandom(16).hex(), tenant_id],
                )
                self._announce(sql, thread_id)
            [thread] = found
            row = thread.row()
            rules.check_claimable(row, tenant_id)
            held = {"fence": row.fence + 1, "held_until": thread.now + lease, "cancel_requested": 0}
            sql_threads.update(sql, thread, held)
            claimed = replace(row, fence=row.fence + 1, held=True, cancel_requested=False)
            return Claim(thread=claimed, lease=lease)

        return self._write(work, leases_only=True)

    def commit(self, claim: Claim, write: Write) -> None:
        def work(sql: Sql) -> None:
            found = self._lock_threads(sql, [claim.thread.incarnation])
            if not found or found[0].standing(claim) == "lost":
                raise rules.claim_lost(claim)
            [thread] = found
            rules.check_sequence(thread.last_seq, write)
            sql_threads.update(sql, thread, thread.changes(write, claim.lease))
            sql_content.remove(sql, thread, write)
            sql_content.add(sql, thread, write)
            if write.usage:
                used = [replace(row, tenant_id=thread.tenant_id) for row in write.usage]
                sql_usage.record(sql, [(thread.now, row) for row in used])
            if write.events:
                self._announce(sql, thread.thread_id)

        self._write(work, erase=write.erase or write.keep_messages is not None)

    def standing(self, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
        work = partial(sql_leases.standings, dialect=self._dialect, claims=claims, renew=renew)
        return self._write(work, leases_only=True) if renew else self._read(work)

    def request_cancel(self, incarnation: str, fence: int) -> None:
        statement = (
            "UPDATE agents_sync_threads SET cancel_requested = 1 "
            "WHERE incarnation = ? AND fence = ?"
        )
        self._write(lambda sql: sql.run(statement, [incarnation, fence]))

    def update_thread(
        self, incarnation: str, *, title: str | None = None, metadata: str | None = None
    ) -> None:
        changes: dict[str, object] = {}
        if title is not None:
            changes |= {"title": json.dumps(title), "renamed": 1}
        if metadata is not None:
            changes["metadata"] = metadata

        def work(sql: Sql) -> None:
            if changes and (found := self._lock_threads(sql, [incarnation])):
                sql_threads.update(sql, found[0], changes)

        self._write(work)

    def mark_watched(self, incarnation: str, seconds: float) -> None:
        def work(sql: Sql) -> None:
            for thread in self._lock_threads(sql, [incarnation]):
                until = max(thread.watched_until, thread.now + seconds)
                sql_threads.update(sql, thread, {"watched_until": until})

        self._write(work, leases_only=True)

    def delete(self, incarnation: str) -> None:
        self._write(
            lambda sql: self._delete(sql, self._lock_threads(sql, [incarnation])), erase=True
        )

    def delete_threads(
        self,
        tenant_id: str | None = None,
        *,
        all_tenants: bool = False,
        updated_before: float | None = None,
        limit: int = 100,
    ) -> list[ThreadRow]:
        selection = Selection.to_delete(tenant_id, all_tenants, updated_before)

        def work(incarnations: list[str], sql: Sql) -> list[ThreadRow]:
            # A turn may have begun on a thread since the page was read.
            threads = [
                t for t in self._lock_threads(sql, incarnations) if selection.matches(t.row())
            ]
            self._delete(sql, threads)
            return [thread.row() for thread in threads]

        while page := self._page(selection, min(limit, BATCH)):
            incarnations = [thread.incarnation for thread in page]
            if deleted := self._write(partial(work, incarnations), erase=True):
                return deleted
        return []

    def events(self, incarnation: str, after_seq: int, limit: int) -> list[str]:
        rows = self._query(
            f"SELECT body FROM agents_sync_events WHERE thread = {THREAD} AND seq > ? "
            "ORDER BY seq LIMIT ?",
            [incarnation, min(after_seq, MAX_INTEGER), min(limit, MAX_INTEGER)],
        )
        return [body for (body,) in rows]

    def content(self, incarnation: str, start: int = 0, stop: int | None = None) -> Content:
        return self._read(lambda sql: sql_content.read(sql, incarnation, start, stop))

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

    def usage(
        self,
        tenant_id: str | None = None,
        *,
        all_tenants: bool = False,
        since: float | None = None,
        until: float | None = None,
    ) -> list[UsageRow]:
        return self._read(lambda sql: sql_usage.totals(sql, tenant_id, all_tenants, since, until))

    def _query(self, statement: str, parameters: Sequence[object]) -> list[Any]:
        return self._read(lambda sql: sql.run(statement, parameters))

    def _page(self, selection: Selection, limit: int) -> list[Thread]:
        return self._read(lambda sql: sql_threads.page(sql, self._dialect, selection, limit))

    def _select(
        self, sql: Sql, where: str, parameters: Sequence[object], *, lock: bool = False
    ) -> list[Thread]:
        return sql_threads.select(sql, self._dialect, where, parameters, lock=lock)

    def _lock_threads(self, sql: Sql, incarnations: Iterable[str]) -> list[Thread]:
        # Everyone locks in the same order, so two transactions cannot deadlock.
        in_order, threads = sorted(set(incarnations)), []
        for start in range(0, len(in_order), BATCH):
            batch = in_order[start : start + BATCH]
            where = f"incarnation IN ({marks(batch)}) ORDER BY incarnation"
            threads += self._select(sql, where, batch, lock=True)
        return threads

    def _delete(self, sql: Sql, threads: Sequence[Thread]) -> None:
        if threads:
            sql_content.delete_all(sql, threads)
        for thread in threads:
            self._announce(sql, thread.thread_id)
