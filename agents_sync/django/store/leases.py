"""Checking and renewing all of a process's leases at once."""

from collections.abc import Sequence
from typing import Any

from agents_sync.django.models import Conversation
from agents_sync.django.store.database import Database
from agents_sync.store import rules
from agents_sync.store.base import Claim, Standing
from agents_sync.store.sql.dialect import batches


def standings(db: Database, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
    """Renewing waits for no row's lock, so one slow commit cannot hold up the other leases."""
    incarnations = {claim.thread.incarnation for claim in claims}
    locked = _read(db, incarnations, lock=True) if renew else {}
    leases = locked | _read(db, incarnations - locked.keys(), lock=False)
    now = db.now()
    results, renewed = list[Standing](), dict[float, list[int]]()
    for claim in claims:
        pk, fence, until, cancel_requested = leases.get(claim.thread.incarnation, (0, 0, 0.0, 0))
        said = rules.standing(claim, fence, until > now, cancel_requested)
        if claim.thread.incarnation in locked and said != "lost":
            renewed.setdefault(claim.lease, []).append(pk)
        elif renew and said == "held":
            said = "busy"
        results.append(said)
    for seconds, pks in renewed.items():
        for batch in batches(pks):
            db.rows(Conversation, pk__in=batch).update(leased_until=now + seconds)
    return results


def _read(db: Database, incarnations: set[str], *, lock: bool) -> dict[str, Any]:
    leases: dict[str, Any] = {}
    for batch in batches(sorted(incarnations)):
        rows = db.rows(Conversation, incarnation__in=batch).order_by()
        rows = rows.select_for_update(skip_locked=True) if lock else rows
        columns = ("incarnation", "pk", "fence", "leased_until", "cancel_requested")
        leases |= {key: lease for key, *lease in rows.values_list(*columns)}
    return leases
