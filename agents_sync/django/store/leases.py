"""Checking and renewing all of a process's leases at once."""

from collections.abc import Sequence
from typing import Any

from agents_sync.django.models import Conversation
from agents_sync.django.store.database import Database
from agents_sync.store import rules
from agents_sync.store.base import Claim, Standing
from agents_sync.store.sql.dialect import batches


def standings(db: Database, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
    leases: dict[str, Any] = {}
    # Everyone locks in the same order, so two transactions cannot deadlock.
    for batch in batches(sorted({claim.thread.incarnation for claim in claims})):
        rows = db.rows(Conversation, incarnation__in=batch).order_by("incarnation")
        rows = rows.select_for_update() if renew else rows
        columns = ("incarnation", "fence", "leased_until", "cancel_requested")
        leases |= {key: lease for key, *lease in rows.values_list(*columns)}
    now = db.now()
    results, renewed = list[Standing](), dict[float, list[str]]()
    for claim in claims:
        fence, until, cancel_requested = leases.get(claim.thread.incarnation, (0, 0.0, 0))
        results.append(rules.standing(claim, fence, until > now, cancel_requested))
        if renew and results[-1] != "lost":
            renewed.setdefault(claim.lease, []).append(claim.thread.incarnation)
    for seconds, incarnations in renewed.items():
        for batch in batches(incarnations):
            db.rows(Conversation, incarnation__in=batch).update(leased_until=now + seconds)
    return results
