"""The store on our own SQL tables. SQLite and PostgreSQL add connections and transactions."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from agents_sync.store.base import Claim, Rating, Selection, Standing
from agents_sync.store.ledger import Cap, Excess, Reservation, UsageRow
from agents_sync.store.sql import content, leases, ledger, threads
from agents_sync.store.sql.content import THREAD
from agents_sync.store.sql.dialect import BATCH, MAX_INTEGER, Sql, Where, insert, with_content
from agents_sync.store.sql.relational import RelationalStore


class SqlStore(RelationalStore[Sql]):
    _threads = threads
    _content = content
    _ledger = ledger

    def _now(self, db: Sql) -> float:
        return float(db.run(f"SELECT {db.dialect.now}")[0][0])

    def _standings(self, db: Sql, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
        return leases.standings(db, claims, renew=renew)

    def _record(
        self, db: Sql, rows: Sequence[UsageRow], settles: Sequence[Reservation], now: float
    ) -> None:
        ledger.record(db, rows, settles, now)

    def reserve(self, reservation: Reservation, caps: Sequence[Cap]) -> list[Excess]:
        """A reservation that asks for nothing is only a check, which usually needs no lock."""
        if not reservation.writes and (
            found := self._read(lambda sql: ledger.check(sql, reservation, caps))
        ):
            return found[1]
        return self._reserve(reservation, caps)

    def _reserve(self, asked: Reservation, caps: Sequence[Cap]) -> list[Excess]:
        return self._write(lambda sql: ledger.reserve(sql, asked, caps), leases_only=True)

    def _query(self, statement: str, parameters: Sequence[object]) -> list[Any]:
        return self._read(lambda sql: sql.run(statement, parameters))

    def events(self, incarnation: str, after_seq: int, limit: int) -> list[str]:
        rows = self._query(
            f"SELECT body FROM agents_sync_events WHERE thread = {THREAD} AND seq > ? "
            "ORDER BY seq LIMIT ?",
            [incarnation, min(after_seq, MAX_INTEGER), min(limit, MAX_INTEGER)],
        )
        return [body for (body,) in rows]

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

    def request_cancel(self, incarnation: str, fence: int) -> None:
        statement = (
            "UPDATE agents_sync_threads SET cancel_requested = fence "
            "WHERE incarnation = ? AND fence = ?"
        )
        self._write(lambda sql: sql.run(statement, [incarnation, fence]))

    def save_result(
        self, key: str, body: str, *, tenant_id: str | None, user_id: str | None
    ) -> None:
        def work(sql: Sql) -> None:
            now = self._now(sql)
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
