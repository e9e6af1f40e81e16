"""Checking and renewing all of a process's leases at once.

A batch of claims takes one statement to read, which gives one row, and one to renew. The SQLite
driver lets go of the GIL for each row, and in a busy process it can take long to get it back.
"""

from collections.abc import Sequence

from agents_sync.store import rules
from agents_sync.store.base import Claim, Standing
from agents_sync.store.sql.dialect import Sql, batches, marks


def standings(sql: Sql, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
    found: dict[int, Standing] = {}
    # Everyone locks in the same order, so two transactions cannot deadlock.
    for batch in batches(sorted(claims, key=lambda claim: claim.thread.incarnation)):
        leases, now = _read(sql, batch, lock=renew)
        for claim in batch:
            fence, until, cancel_requested = leases.get(claim.thread.incarnation, (0, 0.0, 0))
            found[id(claim)] = rules.standing(claim, fence, until > now, cancel_requested)
        if renew:
            _renew(sql, [claim for claim in batch if found[id(claim)] != "lost"], now)
    return [found[id(claim)] for claim in claims]


def _read(
    sql: Sql, claims: Sequence[Claim], *, lock: bool
) -> tuple[dict[str, tuple[int, float, int]], float]:
    """Each fence, end of lease and request to cancel, and the time once the rows were locked."""
    dialect, incarnations = sql.dialect, [claim.thread.incarnation for claim in claims]
    [(joined, now)] = sql.run(
        f"SELECT {dialect.join}(lease, ','), {dialect.now} FROM ("
        "SELECT incarnation || ' ' || fence || ' ' || leased_until || ' ' || cancel_requested "
        f"AS lease FROM agents_sync_threads WHERE incarnation IN ({marks(incarnations)}) "
        f"ORDER BY incarnation {dialect.for_update if lock else ''}) AS found",
        incarnations,
    )
    rows = map(str.split, joined.split(",") if joined else ())
    return {key: (int(a), float(b), int(c)) for key, a, b, c in rows}, now


def _renew(sql: Sql, claims: Sequence[Claim], now: float) -> None:
    for seconds in {claim.lease for claim in claims}:
        incarnations = [claim.thread.incarnation for claim in claims if claim.lease == seconds]
        sql.run(
            "UPDATE agents_sync_threads SET leased_until = ? "
            f"WHERE incarnation IN ({marks(incarnations)})",
            [now + seconds, *incarnations],
        )
