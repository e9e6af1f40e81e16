"""The tables of usage, totals and reservations. They hold no content, and outlive conversations.

A tenant that has ever been checked against a cap has a `Total` with no period. Whoever reads or
changes that tenant's totals locks this row first, and after any conversation's row.
"""

import json
from collections.abc import Sequence
from dataclasses import fields
from itertools import groupby
from typing import Any

from django.db.models import Count, F, QuerySet, Sum

from agents_sync.django import models
from agents_sync.django.store.database import Database
from agents_sync.django.store.threads import owned
from agents_sync.events import Usage
from agents_sync.store import ledger
from agents_sync.store.ledger import (
    EVERYONE,
    Cap,
    Estimate,
    Excess,
    Period,
    Reservation,
    UsageQuery,
    UsageRow,
)
from agents_sync.store.postgres.ledger import gate
from agents_sync.store.sql.dialect import MAX_INTEGER, batches

COUNTS = tuple(each.name for each in fields(Usage))
_GROUPS = {"user": "user_key", "thread": "thread_id", "day": "day"}


def record(
    db: Database, calls: Sequence[tuple[float, UsageRow]], settles: Sequence[Reservation] = ()
) -> None:
    """Add calls, each with its time, and end these reservations."""
    _add(db, calls)
    for id in sorted(each.id for each in settles):
        if not db.delete(models.Reservation, "id", id):
            _retract_estimate(db, id)


def _retract_estimate(db: Database, id: str) -> None:
    """Remove the call that was recorded for this reservation, if it had run out."""
    columns = ("id", "tenant_id", "user_key", "used_at", "cost", "input_tokens")
    for pk, tenant_id, user_id, at, cost, tokens, _ in db.select(
        models.ModelCall, columns, lock=False, call_id=id
    ):
        _lock(db, tenant_id or "")
        if db.delete(models.ModelCall, "id", pk):
            _spend(db, tenant_id or "", user_id or "", at, cost=-(cost or 0.0), tokens=-tokens)


def _add(db: Database, calls: Sequence[tuple[float, UsageRow]]) -> None:
    """Record those of the calls that have not been recorded before."""
    if db.connection.vendor == "postgresql":
        for key in sorted({gate(call.tenant_id) for _, call in calls}):
            db.run("SELECT pg_advisory_xact_lock_shared(%s)", [key])
    new = [(at, call) for at, call in calls if not call.call_id]
    db.insert(models.ModelCall, [_row(db, at, call) for at, call in new])
    for at, call in calls:
        if call.call_id and db.insert_if_new(models.ModelCall, _row(db, at, call)):
            new.append((at, call))
    for tenant, own in groupby(sorted(new, key=_tenant_of_call), _tenant_of_call):
        if _lock(db, tenant):
            for at, call in own:
                cost, tokens = call.cost or 0.0, call.usage.total_tokens
                _spend(db, tenant, call.user_id or "", at, cost=cost, tokens=tokens)


def _row(db: Database, at: float, call: UsageRow) -> dict[str, object]:
    return {
        "tenant_id": call.tenant_id,
        "user_key": call.user_id,
        "thread_id": call.thread_id,
        "used_at": at,
        "day": db.connection.ops.adapt_datefield_value(ledger.day_of(at)),
        "model": ledger.model_name(call.model),
        "cost": call.cost,
        "estimated": call.estimated_calls,
        "call_id": call.call_id,
        **{name: getattr(call.usage, name) for name in COUNTS},
    }


def reserve(db: Database, asked: Reservation, caps: Sequence[Cap]) -> list[Excess]:
    tenant, user = asked.tenant_id or "", asked.user_id or ""
    while not _lock(db, tenant):
        _add_lock_row(db, asked.tenant_id)
    now = db.now()
    reserved, spent = _reserved(db, tenant, user, now), _spent(db, asked, caps, now)
    excesses = []
    for cap in caps:
        total = spent[cap.by, cap.per][cap.measure] if cap.per else 0
        excesses += ledger.excess(cap, total, reserved.get((cap.by, cap.measure), 0), now)
    if excesses:
        return excesses
    if asked.turns:
        _spend(db, tenant, user, now, turns=asked.turns)
    if asked.holds_anything:
        amounts = {"cost": asked.cost, "tokens": asked.tokens, "running": asked.running}
        row = {"id": asked.id, "tenant": tenant, "holder": user, "leased_until": now + asked.lease}
        estimate = {"estimate": asked.estimate and json.dumps(asked.estimate)}
        db.insert(models.Reservation, [row | amounts | estimate], replacing="id")
    return []


def renew(db: Database, reservations: Sequence[Reservation]) -> None:
    """Extend the leases. A locked reservation is skipped, since it is being settled or ended."""
    now = db.now()
    for lease in {each.lease for each in reservations}:
        for ids in batches([each.id for each in reservations if each.lease == lease]):
            standing = db.rows(models.Reservation, id__in=ids, leased_until__gt=now)
            free = list(standing.select_for_update(skip_locked=True).values_list("id", flat=True))
            db.rows(models.Reservation, id__in=free).update(leased_until=now + lease)


def usage(db: Database, query: UsageQuery) -> list[UsageRow]:
    calls = owned(db.rows(models.ModelCall), query)
    if query.thread_id:
        calls = calls.filter(thread_id=query.thread_id)
    for lookup, moment in (("used_at__gte", query.since), ("used_at__lt", query.until)):
        if moment is not None:  # MariaDB has no infinity.
            calls = calls.filter(**{lookup: max(-MAX_INTEGER, min(moment, MAX_INTEGER))})
    return added_up(calls, "tenant_id", *[_GROUPS[name] for name in _GROUPS if name in query.by])


def added_up(calls: QuerySet[Any], *columns: str) -> list[UsageRow]:
    """The sums of `calls`, by model and by these columns."""
    sums = {f"sum_{name}": Sum(name) for name in ("cost", "estimated", *COUNTS)}
    rows = calls.values("model", *columns).annotate(unpriced=Count("*") - Count("cost"), **sums)
    return ledger.added_up(
        UsageRow(
            tenant_id=row.get("tenant_id"),
            model=row["model"],
            user_id=row.get("user_key"),
            thread_id=row.get("thread_id"),
            day=row.get("day"),
            cost=row["sum_cost"],
            unpriced_calls=row["unpriced"],
            estimated_calls=row["sum_estimated"],
            usage=Usage(*[row[f"sum_{name}"] for name in COUNTS]),
        )
        for row in rows.order_by()
    )


def _tenant_of_call(call: tuple[float, UsageRow]) -> str:
    return call[1].tenant_id or ""


def _lock(db: Database, tenant: str) -> bool:
    """Lock the tenant's totals, and return whether it has any."""
    return bool(db.select(models.Total, ("id",), lock=True, tenant=tenant, holder=EVERYONE, per=""))


def _add_lock_row(db: Database, tenant_id: str | None) -> None:
    """Add the row that `_lock` locks, and wait for the calls that are being recorded without it.

    The tenant's first totals would otherwise miss those calls. SQLite has one writer at a time.
    """
    if db.connection.vendor == "postgresql":
        db.run("SELECT pg_advisory_xact_lock(%s)", [gate(tenant_id)])
    first = models.Total(tenant=tenant_id or "", holder=EVERYONE, per="")
    db.rows(models.Total).bulk_create([first], ignore_conflicts=True)
    if db.connection.vendor == "mysql":  # A locking read waits for rows that are not yet committed.
        db.run(
            f"SELECT count(*) FROM {models.ModelCall._meta.db_table} "
            "WHERE tenant_id <=> %s AND used_at >= %s LOCK IN SHARE MODE",
            [tenant_id, ledger.period("month", db.now())[0]],
        )


def _totals(db: Database, tenant: str, user: str, now: float) -> QuerySet[models.Total]:
    """Those totals of the tenant and of the user whose periods include `now`."""
    holders = [user, EVERYONE]
    period = {"starts_at__lte": now, "ends_at__gt": now}
    return db.rows(models.Total, tenant=tenant, holder__in=holders, **period)


def _spend(db: Database, tenant: str, user: str, now: float, **amounts: float) -> None:
    totals = _totals(db, tenant, user, now).filter(turns__gte=-amounts.get("turns", 0))
    totals.update(**{name: F(name) + amount for name, amount in amounts.items()})


def _spent(
    db: Database, asked: Reservation, caps: Sequence[Cap], now: float
) -> dict[tuple[str, Period], dict[str, Any]]:
    """The totals that `caps` need, by their `by` and `per`. Any that is missing is made."""
    wanted = {(cap.by, cap.per) for cap in caps if cap.per}
    if not wanted:
        return {}
    tenant, user = asked.tenant_id or "", asked.user_id or ""
    spent: dict[tuple[str, Any], Any] = {
        ("user" if row["holder"] == user else "tenant", row["per"]): row
        for row in _totals(db, tenant, user, now).values()
    }
    for by, per in wanted - spent.keys():
        start, end = ledger.period(per, now)
        scope = asked.user_id if by == "user" else ...
        calls = usage(db, UsageQuery(asked.tenant_id, user_id=scope, since=start))
        total = spent[by, per] = ledger.first_total(calls)
        key = {"tenant": tenant, "holder": user if by == "user" else EVERYONE, "per": per}
        row = {**key, "starts_at": start, "ends_at": end, **total}
        db.insert(models.Total, [row], replacing="tenant, holder, per")
    return spent


def _reserved(db: Database, tenant: str, user: str, now: float) -> dict[tuple[str, str], float]:
    """What is reserved, by a cap's `by` and `measure`. Reservations that have run out go."""
    reserved: dict[tuple[str, str], float] = {}
    measures = ("cost", "tokens", "running")
    columns = ("id", "holder", "leased_until", "estimate", *measures)
    for id, holder, until, estimate, *amounts, _ in db.select(
        models.Reservation, columns, lock=False, tenant=tenant
    ):
        # One that is not deleted may have been renewed since it was read, so it still counts.
        if until <= now and db.rows(models.Reservation, id=id, leased_until__lte=now).delete()[0]:
            if estimate:
                call = Estimate(*json.loads(estimate)).row(id, tenant or None, holder or None)
                _add(db, [(until, call)])
            continue
        for by in ("tenant", "user") if holder == user else ("tenant",):
            for measure, amount in zip(measures, amounts, strict=True):
                reserved[by, measure] = reserved.get((by, measure), 0) + amount
    return reserved
