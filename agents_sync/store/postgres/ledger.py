"""A reservation in one round trip, and a call's record in one. `sql/ledger.py` takes several.

A statement sees the tables as they were when it began, even if it then waits for a lock. So the row
that is the tenant's lock also has a version, in its `turns`. It goes up whenever a reservation is
granted or a total is made. These statements change the totals only if the version is still the one
that they saw. Otherwise, and in every unusual case, the shared code does the work under the lock.

Before its first check a tenant has no such row. So whoever records a call first takes the tenant's
`gate`, an advisory lock, in shared mode, and whoever adds the row takes it alone. The first totals
then miss no call that was being committed.
"""

import json
import zlib
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from agents_sync.store.ledger import EVERYONE, Cap, Excess, Reservation, UsageRow
from agents_sync.store.sql import ledger as shared
from agents_sync.store.sql.dialect import Dialect, Sql

if TYPE_CHECKING:
    from agents_sync.store.postgres.connection import Connection

_LOCK_ROW = f"tenant = %(tenant)s AND holder = '{EVERYONE}' AND per = ''"
_VERSION = f"(SELECT turns FROM agents_sync_totals WHERE {_LOCK_ROW})"
_HOLDERS = f"tenant = %(tenant)s AND holder IN (%(holder)s, '{EVERYONE}')"


def gate(tenant_id: str | None) -> int:
    """The key of the tenant's advisory lock. If two tenants share one, they only wait briefly."""
    return int.from_bytes(b"agts") << 32 | zlib.crc32((tenant_id or "").encode())


def reserve(sql: Sql, asked: Reservation, caps: Sequence[Cap]) -> list[Excess]:
    """The shared code, in a transaction."""
    tenant = asked.tenant_id or ""
    while not sql.change(
        "UPDATE agents_sync_totals SET turns = turns + 1 WHERE tenant = ? AND holder = ? "
        "AND per = ''",
        [tenant, EVERYONE],
    ):
        sql.run("SELECT pg_advisory_xact_lock(?)", [gate(tenant)])
        shared.add_lock_row(sql, tenant)
    return shared.reserve(sql, asked, caps)


def try_to_reserve(
    connection: "Connection", asked: Reservation, caps: Sequence[Cap], receipt: str
) -> bool:
    """Grant the reservation outside a transaction, or do nothing and return `False`.

    One that holds nothing leaves the `receipt`, so that `was_granted` can find it.
    """
    holds = asked.holds_anything
    statement = _reserving(shared.shape_of(caps), connection.dialect, holds, bool(asked.turns))
    values = {
        "id": asked.id,
        "tenant": asked.tenant_id or "",
        "holder": asked.user_id or "",
        "lease": float(asked.lease),
        "cost": float(asked.cost),
        "tokens": asked.tokens,
        "turns": asked.turns,
        "running": asked.running,
        "estimate": asked.estimate and json.dumps(asked.estimate),
        "receipt": receipt,
        "spent_receipt": connection.spent_receipt,
    }
    for index, cap in enumerate(caps):
        values[f"cap{index}"] = float(cap.amount)
    is_granted = bool(connection.execute(statement, values).rowcount)
    if is_granted and not holds:
        connection.spent_receipt = receipt
    return is_granted


def was_granted(sql: Sql, asked: Reservation, receipt: str) -> bool:
    """Whether a `try_to_reserve` whose answer was lost has taken effect."""
    if not asked.holds_anything:
        return bool(sql.run("SELECT 1 FROM agents_sync_receipts WHERE id = ?", [receipt]))
    statement = "SELECT 1 FROM agents_sync_reservations WHERE tenant = ? AND id = ?"
    return bool(sql.run(statement, [asked.tenant_id or "", asked.id]))


@cache
def _reserving(shape: shared.Shape, dialect: Dialect, holds: bool, counts: bool) -> str:
    """A statement that inserts one row if it grants the reservation."""
    room = [f"spent{index} + reserved{index} < %(cap{index})s" for index in range(len(shape))]
    conditions = [_LOCK_ROW, f"turns = {_VERSION}", "coalesce(first_end > now, true)", *room]
    parts = [
        # This does not wait for the disk. If the server crashes, it may forget its last moment's
        # reservations, but never a call's record, whose commit also saves all that came before.
        "granted AS (UPDATE agents_sync_totals SET turns = turns + 1 "
        f"FROM ({shared.figures(shape, dialect)}) AS figures WHERE {' AND '.join(conditions)} "
        "RETURNING now, set_config('synchronous_commit', 'off', true))"
    ]
    if counts:
        parts.append(
            "counted AS (UPDATE agents_sync_totals SET turns = turns + %(turns)s FROM granted "
            f"WHERE {_HOLDERS} AND starts_at <= now AND ends_at > now AND turns + %(turns)s >= 0)"
        )
    if holds:
        names = ("id", "tenant", "holder", "cost", "tokens", "running", "estimate")
        insertion = (
            f"INSERT INTO agents_sync_reservations (leased_until, {', '.join(names)}) "
            f"SELECT now + %(lease)s, {_marks(names)} FROM granted"
        )
    else:
        parts.append(
            "spent_receipt AS (DELETE FROM agents_sync_receipts USING granted "
            "WHERE id = %(spent_receipt)s)"
        )
        insertion = "INSERT INTO agents_sync_receipts SELECT %(receipt)s FROM granted"
    return f"WITH {', '.join(parts)} {insertion}"


def record(
    connection: "Connection", rows: Sequence[UsageRow], settles: Sequence[Reservation], now: float
) -> None:
    """`sql.ledger.record`, in a transaction."""
    for key in sorted({gate(row.tenant_id) for row in rows} - {connection.shared_lock}):
        connection.run("SELECT pg_advisory_xact_lock_shared(?)", [key])
    if len(rows) != 1 or [each.tenant_id for each in settles] not in ([], [rows[0].tenant_id]):
        return shared.record(connection, rows, settles, now)
    [call], id = rows, settles[0].id if settles else None
    tenant, user, tokens = call.tenant_id or "", call.user_id or "", call.usage.total_tokens
    values = dict(zip(shared.CALL_COLUMNS, shared.call_values(now, call), strict=True))
    values.update(tenant=tenant, holder=user, tokens=tokens, id=id)
    is_current, is_settled = connection.execute(_recording(id is not None), values).fetchone()
    if is_current is False:
        shared.spend(connection, tenant, user, now, call.cost or 0.0, tokens)
    if id is not None and not is_settled:
        shared.retract_estimate(connection, id)


@cache
def _recording(settles: bool) -> str:
    """Selects whether the totals were as seen, and whether the reservation still stood.

    The first is null if there are no totals, or if the call had been recorded before.
    """
    columns = shared.CALL_COLUMNS
    parts = [
        f"call AS (INSERT INTO agents_sync_usage ({', '.join(columns)}) "
        f"VALUES ({_marks(columns)}) ON CONFLICT DO NOTHING RETURNING 1)",
        f"locked AS (SELECT turns = {_VERSION} AS is_current FROM agents_sync_totals "
        f"WHERE {_LOCK_ROW} AND EXISTS (SELECT FROM call) FOR UPDATE)",
        "spent AS (UPDATE agents_sync_totals SET cost = cost + coalesce(%(cost)s, 0::float8), "
        f"tokens = tokens + %(tokens)s WHERE {_HOLDERS} AND starts_at <= %(used_at)s "
        "AND ends_at > %(used_at)s AND (SELECT is_current FROM locked))",
    ]
    if settles:
        parts.append(
            "settled AS (DELETE FROM agents_sync_reservations "
            "WHERE tenant = %(tenant)s AND id = %(id)s RETURNING 1)"
        )
    is_settled = "EXISTS (SELECT FROM settled)" if settles else "false"
    return f"WITH {', '.join(parts)} SELECT (SELECT is_current FROM locked), {is_settled}"


def _marks(names: Sequence[str]) -> str:
    return ", ".join(f"%({name})s" for name in names)
