"""Checking and renewing all of a process's leases at once.

A batch of claims takes one statement to read, which gives one row, and one to renew. The SQLite
driver lets go of the GIL for each row, and in a busy process it can take long to get it back.
"""

from collections.abc import Sequence

from agents_sync.store import rules
from agents_sync.store.base import Claim, Standing
from agents_sync.store.sql.dialect import Sql, batches, marks


def standings(sql: Sql, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
    """Renewing waits for no row's lock, so one slow commit cannot hold up the other leases."""
    found: dict[int, Standing] = {}
    for batch in batches(claims):
        found |= (own := _read(sql, batch, lock=renew))
        if renew:
            _renew(sql, [claim for claim in batch if own.get(id(claim), "lost") != "lost"])
            skipped = [claim for claim in batch if id(claim) not in own]
            if skipped and sql.dialect.unless_locked:
                for key, said in _read(sql, skipped, lock=False).items():
                    found[key] = "busy" if said == "held" else said
    return [found.get(id(claim), "lost") for claim in claims]


def _read(sql: Sql, claims: Sequence[Claim], *, lock: bool) -> dict[int, Standing]:
    """By `id(claim)`, the standing of each claim whose row exists and, with `lock`, was free."""
    dialect, incarnations = sql.dialect, [claim.thread.incarnation for claim in claims]
    [(joined, now)] = sql.run(
        f"SELECT {dialect.join}(lease, ','), {dialect.now} FROM ("
        "SELECT incarnation || ' ' || fence || ' ' || leased_until || ' ' || cancel_requested "
        f"AS lease FROM agents_sync_threads WHERE incarnation IN ({marks(incarnations)}) "
        f"{dialect.unless_locked if lock else ''}) AS found",
        incarnations,
    )
    rows = map(str.split, joined.split(",") if joined else ())
    leases = {key: (int(fence), float(end) > now, int(asked)) for key, fence, end, asked in rows}
    return {
        id(claim): rules.standing(claim, *lease)
        for claim in claims
        if (lease := leases.get(claim.thread.incarnation))
    }


def _renew(sql: Sql, claims: Sequence[Claim]) -> None:
    for seconds in {claim.lease for claim in claims}:
        incarnations = [claim.thread.incarnation for claim in claims if claim.lease == seconds]
        sql.run(
            f"UPDATE agents_sync_threads SET leased_until = (SELECT {sql.dialect.now}) + ? "
            f"WHERE incarnation IN ({marks(incarnations)})",
            [float(seconds), *incarnations],
        )
