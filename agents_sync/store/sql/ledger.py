"""The tables of usage, totals and reservations. They hold no content, and outlive threads.

A tenant that has ever been checked against a cap has a row of totals with no period. Whoever reads
or changes that tenant's totals locks this row first, and after any thread's row.
"""

from collections.abc import Collection, Sequence
from dataclasses import fields
from itertools import groupby
from typing import Any

from agents_sync.events import Usage
from agents_sync.store import ledger
from agents_sync.store.ledger import (
    EVERYONE,
    Cap,
    Excess,
    Period,
    Reservation,
    UsageQuery,
    UsageRow,
)
from agents_sync.store.sql.dialect import Sql, Where, batches, insert, marks

_COUNTS = tuple(each.name for each in fields(Usage))


def record(sql: Sql, rows: Sequence[UsageRow], settles: Collection[str], now: float) -> None:
    if rows:
        insert_calls(sql, [(now, row) for row in rows])
    for tenant, calls in groupby(sorted(rows, key=_tenant_key), _tenant_key):
        if _lock(sql, tenant) is not None:
            for call in calls:
                cost, tokens = call.cost or 0.0, call.usage.total_tokens
                spend(sql, tenant, call.user_id or "", now, cost=cost, tokens=tokens)
    for ids in batches(sorted(settles)):
        sql.run(f"DELETE FROM agents_sync_reservations WHERE id IN ({marks(ids)})", ids)
        retract_estimates(sql, ids)


def retract_estimates(sql: Sql, ids: Sequence[str]) -> None:
    """Remove the calls that were recorded for those of these reservations that had run out."""
    found = f"FROM agents_sync_usage WHERE reservation IN ({marks(ids)})"
    calls = sql.run(f"SELECT tenant_id, user_id, used_at, cost, input_tokens {found}", ids)
    for tenant_id, user_id, at, cost, tokens in calls:
        _lock(sql, tenant_id or "")
        spend(sql, tenant_id or "", user_id or "", at, cost=-(cost or 0.0), tokens=-tokens)
    if calls:
        sql.run(f"DELETE {found}", ids)


def insert_calls(sql: Sql, calls: Sequence[tuple[float, UsageRow]]) -> None:
    """Add rows of usage, each with its time, and leave the totals alone."""
    insert(sql, "usage", [call_row(at, row) for at, row in calls])


def call_row(at: float, call: UsageRow) -> dict[str, Any]:
    return {
        "tenant_id": call.tenant_id,
        "user_id": call.user_id,
        "thread_id": call.thread_id,
        "used_at": at,
        "model": ledger.model_name(call.model),
        "cost": call.cost,
        "estimated": call.estimated_calls,
        **{name: getattr(call.usage, name) for name in _COUNTS},
    }


def reservation_row(asked: Reservation) -> dict[str, Any]:
    """All of its columns but `leased_until`."""
    return {
        "id": asked.id,
        "tenant": _tenant_key(asked),
        "holder": asked.user_id or "",
        "cost": float(asked.cost),
        "tokens": asked.tokens,
        "running": asked.running,
        "estimate": ledger.estimate_text(asked.estimate),
    }


def reserve(sql: Sql, asked: Reservation, caps: Sequence[Cap]) -> list[Excess]:
    tenant, user = _tenant_key(asked), asked.user_id or ""
    while (now := _lock(sql, tenant)) is None:
        sql.run(
            "INSERT INTO agents_sync_totals (tenant, holder, per) VALUES (?, ?, '') "
            "ON CONFLICT DO NOTHING",
            [tenant, EVERYONE],
        )
    reserved, spent = _reserved(sql, tenant, user, now), _spent(sql, asked, caps, now)
    excesses = []
    for cap in caps:
        total = spent[cap.by, cap.per][cap.measure] if cap.per else 0
        excesses += ledger.excess(cap, total, reserved.get((cap.by, cap.measure), 0), now)
    if excesses:
        return excesses
    if asked.turns:
        spend(sql, tenant, user, now, turns=asked.turns)
    if asked.holds_anything:
        row = reservation_row(asked) | {"leased_until": now + asked.lease}
        insert(sql, "reservations", [row], replacing="id")
    return []


def renew(sql: Sql, reservations: Sequence[Reservation]) -> None:
    now = sql.dialect.now
    for lease in {each.lease for each in reservations}:
        for ids in batches(sorted(each.id for each in reservations if each.lease == lease)):
            sql.run(
                f"UPDATE agents_sync_reservations SET leased_until = {now} + ? "
                f"WHERE id IN ({marks(ids)}) AND leased_until > {now}",
                [float(lease), *ids],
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


def _tenant_key(owned: UsageRow | Reservation) -> str:
    return owned.tenant_id or ""


def _lock(sql: Sql, tenant: str) -> float | None:
    """Lock the tenant's totals and return the time, or `None` if it has none."""
    rows = sql.run(
        f"SELECT {sql.dialect.now} FROM (SELECT 1 FROM agents_sync_totals "
        f"WHERE tenant = ? AND holder = ? AND per = '' {sql.dialect.for_update}) AS found",
        [tenant, EVERYONE],
    )
    return rows[0][0] if rows else None


def spend(sql: Sql, tenant: str, user: str, now: float, **amounts: float) -> None:
    """Add to those totals of the tenant and of the user whose periods include `now`."""
    changes = ", ".join(f"{name} = {name} + ?" for name in amounts)
    sql.run(
        f"UPDATE agents_sync_totals SET {changes} WHERE tenant = ? AND holder IN (?, ?) "
        "AND starts_at <= ? AND ends_at > ? AND turns + ? >= 0",
        [*amounts.values(), tenant, user, EVERYONE, now, now, amounts.get("turns", 0)],
    )


def _spent(
    sql: Sql, asked: Reservation, caps: Sequence[Cap], now: float
) -> dict[tuple[str, Period], dict[str, float]]:
    """The totals that `caps` need, by their `by` and `per`. Any that is missing is made."""
    wanted = {(cap.by, cap.per) for cap in caps if cap.per}
    if not wanted:
        return {}
    tenant, user = _tenant_key(asked), asked.user_id or ""
    rows = sql.run(
        "SELECT holder, per, cost, tokens, turns FROM agents_sync_totals "
        "WHERE tenant = ? AND holder IN (?, ?) AND ends_at > ?",
        [tenant, user, EVERYONE, now],
    )
    spent = {
        ("user" if holder == user else "tenant", per): {"cost": c, "tokens": t, "turns": turns}
        for holder, per, c, t, turns in rows
    }
    for by, per in wanted - spent.keys():
        start, end = ledger.period(per, now)
        scope = asked.user_id if by == "user" else ...
        calls = usage(sql, UsageQuery(asked.tenant_id, user_id=scope, since=start))
        total = spent[by, per] = {
            "cost": sum(call.cost or 0.0 for call in calls),
            "tokens": sum(call.usage.total_tokens for call in calls),
            "turns": 0,
        }
        key = {"tenant": tenant, "holder": user if by == "user" else EVERYONE, "per": per}
        row = {**key, "starts_at": start, "ends_at": end, **total}
        insert(sql, "totals", [row], replacing="tenant, holder, per")
    return spent


def _reserved(sql: Sql, tenant: str, user: str, now: float) -> dict[tuple[str, str], float]:
    """What is reserved, by a cap's `by` and `measure`. Reservations that have run out go."""
    reserved: dict[tuple[str, str], float] = {}
    for stands, own, *amounts in sql.run(
        "SELECT leased_until > ?, holder = ?, sum(cost), sum(tokens), sum(running) "
        "FROM agents_sync_reservations WHERE tenant = ? GROUP BY 1, 2",
        [now, user, tenant],
    ):
        if not stands:
            _end_expired(sql, tenant, now)
            continue
        for by in ("tenant", "user") if own else ("tenant",):
            for measure, amount in zip(("cost", "tokens", "running"), amounts, strict=True):
                reserved[by, measure] = reserved.get((by, measure), 0) + float(amount)
    return reserved


def _end_expired(sql: Sql, tenant: str, now: float) -> None:
    """Delete the tenant's reservations that have run out, and record their estimates."""
    for id, at, estimate in sql.run(
        "SELECT id, leased_until, estimate FROM agents_sync_reservations "
        f"WHERE tenant = ? AND leased_until <= ? {sql.dialect.for_update}",
        [tenant, now],
    ):
        sql.run("DELETE FROM agents_sync_reservations WHERE id = ?", [id])
        if estimate:
            call = ledger.read_estimate(estimate)
            insert(sql, "usage", [call_row(at, call) | {"reservation": id}])
            cost, tokens = call.cost or 0.0, call.usage.total_tokens
            spend(sql, tenant, call.user_id or "", at, cost=cost, tokens=tokens)
