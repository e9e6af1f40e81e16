"""The tables of usage, totals and reservations. They hold no content, and outlive threads.

A tenant that has ever been checked against a cap has a row of totals with no period. Whoever reads
or changes that tenant's totals locks this row first, and after any thread's row.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter
from typing import Any

from agents_sync.events import Usage
from agents_sync.store import ledger
from agents_sync.store.ledger import (
    EVERYONE,
    Cap,
    Estimate,
    Excess,
    Measure,
    Period,
    Reservation,
    UsageQuery,
    UsageRow,
)
from agents_sync.store.sql.dialect import Dialect, Sql, Where, batches, insert, marks

_COUNTS = tuple(each.name for each in fields(Usage))
_counts_of = attrgetter(*_COUNTS)
CALL_COLUMNS = (
    *("tenant_id", "user_id", "thread_id", "used_at", "model", "cost", "estimated", "call_id"),
    *_COUNTS,
)
_INSERT_CALL = (
    f"INSERT INTO agents_sync_usage ({', '.join(CALL_COLUMNS)}) VALUES ({marks(CALL_COLUMNS)}) "
    "ON CONFLICT DO NOTHING"
)
_HOLD = (
    "INSERT INTO agents_sync_reservations (id, tenant, holder, leased_until, cost, tokens, "
    "running, estimate) VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
)
_RELEASE = "DELETE FROM agents_sync_reservations WHERE tenant = ? AND id = ?"
_SPEND = (
    "UPDATE agents_sync_totals SET cost = cost + ?, tokens = tokens + ?, turns = turns + ? "
    "WHERE tenant = ? AND holder = ? AND starts_at <= ? AND ends_at > ? AND turns + ? >= 0"
)

#: What decides the form of a check's statement: each cap's `measure`, `per` and `by`.
Shape = tuple[tuple[Measure, Period | None, str], ...]


def record(sql: Sql, rows: Sequence[UsageRow], settles: Sequence[Reservation], now: float) -> None:
    spent: dict[tuple[str, str], tuple[float, int]] = {}
    for call in _insert_new(sql, rows, now):
        cost, tokens = spent.get(owner := (call.tenant_id or "", call.user_id or ""), (0.0, 0))
        spent[owner] = cost + (call.cost or 0.0), tokens + call.usage.total_tokens
    for (tenant, user), amounts in sorted(spent.items()):
        if lock(sql, tenant):
            spend(sql, tenant, user, now, *amounts)
    for tenant, id in sorted([(each.tenant_id or "", each.id) for each in settles]):
        if not sql.change(_RELEASE, (tenant, id)):
            retract_estimate(sql, id)


def _insert_new(sql: Sql, rows: Sequence[UsageRow], now: float) -> list[UsageRow]:
    """Insert those of the calls that have not been recorded before, and return them."""
    new = [call for call in rows if not call.call_id]
    if new:
        insert_calls(sql, [(now, call) for call in new])
    for call in rows:
        if call.call_id and sql.change(_INSERT_CALL, call_values(now, call)):
            new.append(call)
    return new


def retract_estimate(sql: Sql, id: str) -> None:
    """Remove the call that was recorded for this reservation, if it had run out."""
    found = "FROM agents_sync_usage WHERE call_id = ?"
    calls = sql.run(f"SELECT tenant_id, user_id, used_at, cost, input_tokens {found}", [id])
    for tenant_id, user_id, at, cost, tokens in calls:
        lock(sql, tenant_id or "")
        if sql.change(f"DELETE {found}", [id]):
            spend(sql, tenant_id or "", user_id or "", at, -(cost or 0.0), -tokens)


def insert_calls(sql: Sql, calls: Sequence[tuple[float, UsageRow]]) -> None:
    """Add rows of usage, each with its time, and leave the totals alone."""
    sql.run_many(_INSERT_CALL, [call_values(at, call) for at, call in calls])


def call_values(at: float, call: UsageRow) -> list[Any]:
    """A value for each of `CALL_COLUMNS`."""
    owner = call.tenant_id, call.user_id, call.thread_id
    model, counts = ledger.model_name(call.model), _counts_of(call.usage)
    return [*owner, at, model, call.cost, call.estimated_calls, call.call_id, *counts]


def reserve(sql: Sql, asked: Reservation, caps: Sequence[Cap]) -> list[Excess]:
    """`Store.reserve`, in a transaction that keeps others from changing the tenant's totals."""
    tenant, user = asked.tenant_id or "", asked.user_id or ""
    while (found := check(sql, asked, caps)) is None:
        _bring_up_to_date(sql, asked, caps)
    now, excesses = found
    if excesses:
        return excesses
    if asked.turns:
        spend(sql, tenant, user, now, 0.0, 0, asked.turns)
    if asked.holds_anything:
        estimate = asked.estimate and json.dumps(asked.estimate)
        amounts = float(asked.cost), asked.tokens, asked.running
        sql.change(_HOLD, (asked.id, tenant, user, now + asked.lease, *amounts, estimate))
    return []


def check(sql: Sql, asked: Reservation, caps: Sequence[Cap]) -> tuple[float, list[Excess]] | None:
    """The time and the caps that have been reached, from one statement that writes nothing.

    Returns `None` if a total has yet to be made, or if a reservation has run out.
    """
    statement, is_holder = _checking(tuple(caps), sql.dialect)
    ids = asked.tenant_id or "", asked.user_id or ""
    [(now, first_end, *amounts)] = sql.run(statement, [*map(ids.__getitem__, is_holder)])
    if None in amounts or (first_end is not None and first_end <= now):
        return None
    excesses = []
    for cap, spent, reserved in zip(caps, amounts[::2], amounts[1::2], strict=True):
        excesses += ledger.excess(cap, spent, reserved, now)
    return now, excesses


def shape_of(caps: Sequence[Cap]) -> Shape:
    return tuple([(cap.measure, cap.per, cap.by) for cap in caps])


def figures(shape: Shape, dialect: Dialect) -> str:
    """A query for the time, the end of the tenant's first lease, and what is spent and reserved
    under each cap. Its parameters are `%(tenant)s` and `%(holder)s`."""
    now = dialect.now
    reservations = dialect.short_lived.format("agents_sync_reservations WHERE tenant = %(tenant)s")
    columns = [f"{now} AS now", "min(leased_until) AS first_end"]
    for index, (measure, per, by) in enumerate(shape):
        holder = "%(holder)s" if by == "user" else f"'{EVERYONE}'"
        spent = (
            f"(SELECT {measure} FROM agents_sync_totals WHERE tenant = %(tenant)s "
            f"AND holder = {holder} AND per = '{per}' AND ends_at > {now})"
        )
        own = f"CASE WHEN holder = {holder} THEN {measure} END" if by == "user" else measure
        reserved = f"coalesce(sum(CAST({own} AS DOUBLE PRECISION)), 0)"
        columns.append(f"{spent if per else 0} AS spent{index}")
        columns.append(f"{0 if measure == 'turns' else reserved} AS reserved{index}")
    return f"SELECT {', '.join(columns)} FROM {reservations}"


@lru_cache(maxsize=256)
def _checking(caps: tuple[Cap, ...], dialect: Dialect) -> tuple[str, list[bool]]:
    """`figures` with a `?` for each parameter, and whether each is the holder or the tenant."""
    parts = re.split(r"%\((\w+)\)s", figures(shape_of(caps), dialect))
    return "?".join(parts[::2]), [name == "holder" for name in parts[1::2]]


def renew(sql: Sql, reservations: Sequence[Reservation]) -> None:
    """Extend the leases. A locked reservation is skipped, since it is being settled or ended."""
    now = sql.dialect.now
    for lease in {each.lease for each in reservations}:
        keys = [(each.tenant_id or "", each.id) for each in reservations if each.lease == lease]
        for batch in batches([part for key in keys for part in key]):
            sql.run(
                f"WITH wanted (tenant, id) AS (VALUES {', '.join(['(?, ?)'] * (len(batch) // 2))}) "
                f"UPDATE agents_sync_reservations SET leased_until = {now} + ? "
                "WHERE (tenant, id) IN (SELECT tenant, id FROM agents_sync_reservations "
                f"WHERE (tenant, id) IN (SELECT * FROM wanted) AND leased_until > {now} "
                f"{sql.dialect.unless_locked})",
                [*batch, float(lease)],
            )


def usage(sql: Sql, query: UsageQuery) -> list[UsageRow]:
    where = Where()
    where.owned_by(query.tenant_id, query.all_tenants, query.user_id)
    where.equal("thread_id", query.thread_id or ...)
    for comparison, moment in ((">=", query.since), ("<", query.until)):
        if moment is not None:
            where.add(f"used_at {comparison} ?", moment)
    columns = {
        "user": "user_id",
        "thread": "thread_id",
        "day": sql.dialect.floor.format("used_at / 86400"),
    }
    chosen = [column if name in query.by else "NULL" for name, column in columns.items()]
    groups = ["tenant_id", "model", *[column for column in chosen if column != "NULL"]]
    rows = sql.run(
        f"SELECT tenant_id, model, {', '.join(chosen)}, sum(cost), count(*) - count(cost), "
        f"sum(estimated), {', '.join(f'sum({name})' for name in _COUNTS)} "
        f"FROM agents_sync_usage WHERE {where} GROUP BY {', '.join(groups)}",
        where.parameters,
    )
    return ledger.added_up(
        UsageRow(
            tenant_id=tenant_id,
            model=model,
            user_id=user_id,
            thread_id=thread_id,
            day=None if day is None else ledger.day_of(day * 86400),
            cost=cost,
            unpriced_calls=unpriced,
            estimated_calls=estimated,
            usage=Usage(*map(int, counts)),
        )
        for tenant_id, model, user_id, thread_id, day, cost, unpriced, estimated, *counts in rows
    )


def lock(sql: Sql, tenant: str) -> bool:
    """Lock the tenant's totals, and return whether it has any."""
    statement = "SELECT 1 FROM agents_sync_totals WHERE tenant = ? AND holder = ? AND per = '' "
    return bool(sql.run(statement + sql.dialect.for_update, (tenant, EVERYONE)))


def add_lock_row(sql: Sql, tenant: str) -> None:
    sql.run(
        "INSERT INTO agents_sync_totals (tenant, holder, per) VALUES (?, ?, '') "
        "ON CONFLICT DO NOTHING",
        [tenant, EVERYONE],
    )


def spend(
    sql: Sql, tenant: str, user: str, at: float, cost: float, tokens: int, turns: int = 0
) -> None:
    """Add to those totals of the tenant and of the user whose periods include the time `at`."""
    # For one statement with `holder IN (...)`, SQLite builds a table, which takes longer than this.
    for holder in (EVERYONE, user):
        sql.change(_SPEND, (cost, tokens, turns, tenant, holder, at, at, turns))


def _bring_up_to_date(sql: Sql, asked: Reservation, caps: Sequence[Cap]) -> None:
    """End the tenant's reservations that have run out, and make the totals that `caps` lack."""
    tenant, user = asked.tenant_id or "", asked.user_id or ""
    add_lock_row(sql, tenant)
    [(now,)] = sql.run(f"SELECT {sql.dialect.now}")
    _end_expired(sql, tenant, now)
    current = sql.run(
        "SELECT holder, per FROM agents_sync_totals "
        "WHERE tenant = ? AND holder IN (?, ?) AND ends_at > ?",
        [tenant, user, EVERYONE, now],
    )
    wanted = {(user if cap.by == "user" else EVERYONE, cap.per) for cap in caps if cap.per}
    for holder, per in wanted.difference(current):
        start, end = ledger.period(per, now)
        scope = ... if holder == EVERYONE else asked.user_id
        calls = usage(sql, UsageQuery(asked.tenant_id, user_id=scope, since=start))
        key = {"tenant": tenant, "holder": holder, "per": per}
        row = {**key, "starts_at": start, "ends_at": end, **ledger.first_total(calls)}
        insert(sql, "totals", [row], replacing="tenant, holder, per")


def _end_expired(sql: Sql, tenant: str, now: float) -> None:
    """Delete the tenant's reservations that have run out, and record their estimates."""
    for id, user, at, estimate in sql.run(
        "SELECT id, holder, leased_until, estimate FROM agents_sync_reservations "
        f"WHERE tenant = ? AND leased_until <= ? {sql.dialect.for_update}",
        [tenant, now],
    ):
        sql.change(_RELEASE, (tenant, id))
        if estimate:
            call = Estimate(*json.loads(estimate)).row(id, tenant or None, user or None)
            record(sql, [call], (), at)
