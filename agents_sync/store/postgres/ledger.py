"""A reservation in one round trip, and a call's record in one. `sql/ledger.py` takes five and four.

A statement sees the tables as they were when it began, even if it then waits for a lock. So the row
that is the tenant's lock also has a version, in its `turns`. It goes up whenever a reservation is
granted or a total is made. These statements change the totals only if the version is still the one
that they saw. Otherwise, and in every unusual case, the shared code does the work under the lock.
"""

from collections.abc import Collection, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from agents_sync.store import ledger
from agents_sync.store.ledger import EVERYONE, Cap, Excess, Reservation, UsageRow
from agents_sync.store.sql import ledger as shared
from agents_sync.store.sql.dialect import Sql

if TYPE_CHECKING:
    from agents_sync.store.postgres.connection import Connection

_LOCK_ROW = f"tenant = %(tenant)s AND holder = '{EVERYONE}' AND per = ''"
_VERSION = f"(SELECT turns FROM agents_sync_totals WHERE {_LOCK_ROW})"
_HOLDERS = f"tenant = %(tenant)s AND holder IN (%(holder)s, '{EVERYONE}')"
_NOW = "(SELECT now FROM clock)"


def reserve(sql: Sql, asked: Reservation, caps: Sequence[Cap]) -> list[Excess]:
    """The shared code, in a transaction."""
    excesses = shared.reserve(sql, asked, caps)
    sql.run(
        "UPDATE agents_sync_totals SET turns = turns + 1 WHERE tenant = ? AND holder = ? "
        "AND per = ''",
        [asked.tenant_id or "", EVERYONE],
    )
    return excesses


def try_to_reserve(
    connection: "Connection", asked: Reservation, caps: Sequence[Cap], receipt: str
) -> list[Excess] | None:
    """`Store.reserve` outside a transaction. `None` if nothing was done, and `reserve` must."""
    shape = tuple([(cap.measure, cap.per, cap.by) for cap in caps])
    statement = _reserving(shape, connection.dialect.now, asked.holds_anything, bool(asked.turns))
    values = {
        **shared.reservation_row(asked),
        **{f"cap{index}": float(cap.amount) for index, cap in enumerate(caps)},
        "lease": float(asked.lease),
        "turns": asked.turns,
        "receipt": receipt,
        "spent_receipt": connection.spent_receipt,
    }
    is_granted, now, is_usual, *figures = connection.fetch(statement, values)
    if is_granted:
        connection.spent_receipt = receipt
        return []
    if not is_usual or None in figures:
        return None
    excesses = []
    for cap, spent, reserved in zip(caps, figures[::2], figures[1::2], strict=True):
        excesses += ledger.excess(cap, spent, reserved, now)
    return None if (asked.holds_anything or asked.turns) and not excesses else excesses


@cache
def _reserving(caps: tuple[tuple[Any, ...], ...], clock: str, holds: bool, counts: bool) -> str:
    """Selects whether it was granted, the time, whether no reservation has run out, and then what
    is spent and reserved under each cap. The spending is null if its total has yet to be made."""
    figures, conditions = [f"coalesce(bool_and(leased_until > {_NOW}), true) AS usual"], ["usual"]
    for index, (measure, per, by) in enumerate(caps):
        holder = "%(holder)s" if by == "user" else f"'{EVERYONE}'"
        spent = (
            f"(SELECT {measure} FROM agents_sync_totals WHERE tenant = %(tenant)s "
            f"AND holder = {holder} AND per = '{per}' AND ends_at > {_NOW})"
        )
        own = f" FILTER (WHERE holder = {holder})" if by == "user" else ""
        reserved = "0" if measure == "turns" else f"coalesce(sum({measure}){own}, 0)::float8"
        figures += [f"{spent if per else 0} AS spent{index}", f"{reserved} AS reserved{index}"]
        conditions.append(f"spent{index} + reserved{index} < %(cap{index})s")
    parts = [
        f"clock AS (SELECT {clock} AS now)",
        f"figures AS (SELECT {', '.join(figures)} FROM agents_sync_reservations "
        "WHERE tenant = %(tenant)s)",
    ]
    if not (holds or counts):
        return f"WITH {', '.join(parts)} SELECT false, {_NOW}, figures.* FROM figures"
    parts += [
        # This does not wait for the disk. If the server crashes, it may forget its last moment's
        # reservations, but never a call's record, whose commit also saves all that came before.
        "granted AS (UPDATE agents_sync_totals SET turns = turns + 1 "
        f"WHERE {_LOCK_ROW} AND turns = {_VERSION} "
        f"AND (SELECT {' AND '.join(conditions)} FROM figures) "
        "RETURNING set_config('synchronous_commit', 'off', true))",
        "receipt AS (INSERT INTO agents_sync_receipts SELECT %(receipt)s FROM granted)",
        "spent_receipt AS (DELETE FROM agents_sync_receipts WHERE id = %(spent_receipt)s "
        "AND EXISTS (SELECT FROM granted))",
    ]
    if counts:
        parts.append(
            f"counted AS (UPDATE agents_sync_totals SET turns = turns + %(turns)s WHERE {_HOLDERS} "
            f"AND starts_at <= {_NOW} AND ends_at > {_NOW} AND turns + %(turns)s >= 0 "
            "AND EXISTS (SELECT FROM granted))"
        )
    if holds:
        names = ("id", "tenant", "holder", "cost", "tokens", "running", "estimate")
        parts.append(
            f"held AS (INSERT INTO agents_sync_reservations (leased_until, {', '.join(names)}) "
            f"SELECT {_NOW} + %(lease)s, {_marks(names)} FROM granted)"
        )
    return f"WITH {', '.join(parts)} SELECT EXISTS (SELECT FROM granted), {_NOW}, * FROM figures"


def record(
    connection: "Connection", rows: Sequence[UsageRow], settles: Collection[str], now: float
) -> None:
    """`sql.ledger.record`, in a transaction."""
    if len(rows) != 1:
        return shared.record(connection, rows, settles, now)
    [call], ids = rows, sorted(settles)
    row = shared.call_row(now, call)
    cost, tokens = call.cost or 0.0, call.usage.total_tokens
    values = {**row, "tenant": call.tenant_id or "", "holder": call.user_id or ""}
    values |= {"tokens": tokens, **{f"id{index}": id for index, id in enumerate(ids)}}
    is_current, settled = connection.fetch(_recording(tuple(row), len(ids)), values)
    if is_current is False:
        shared.spend(connection, values["tenant"], values["holder"], now, cost=cost, tokens=tokens)
    if settled < len(ids):
        shared.retract_estimates(connection, ids)


@cache
def _recording(columns: tuple[str, ...], settles: int) -> str:
    """Selects whether the totals were as seen (null if there are none), and how many it settled."""
    parts = [
        f"call AS (INSERT INTO agents_sync_usage ({', '.join(columns)}) "
        f"VALUES ({_marks(columns)}))",
        f"locked AS (SELECT turns = {_VERSION} AS is_current FROM agents_sync_totals "
        f"WHERE {_LOCK_ROW} FOR UPDATE)",
        "spent AS (UPDATE agents_sync_totals SET cost = cost + coalesce(%(cost)s, 0::float8), "
        f"tokens = tokens + %(tokens)s WHERE {_HOLDERS} AND starts_at <= %(used_at)s "
        "AND ends_at > %(used_at)s AND (SELECT is_current FROM locked))",
    ]
    if settles:
        ids = _marks([f"id{index}" for index in range(settles)])
        parts.append(
            f"settled AS (DELETE FROM agents_sync_reservations WHERE id IN ({ids}) RETURNING id)"
        )
    count = "(SELECT count(*) FROM settled)" if settles else "0"
    return f"WITH {', '.join(parts)} SELECT (SELECT is_current FROM locked), {count}"


def _marks(names: Sequence[str]) -> str:
    return ", ".join(f"%({name})s" for name in names)
