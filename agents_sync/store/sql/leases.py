"""Checking and renewing all of a process's leases at once.

A batch of claims takes one statement to read, which gives one row, and one to renew. The SQLite
driver lets go of the GIL for each row, and in a busy process it can take long to get it back.
"""

from collections.abc import Sequence
from typing import NamedTuple

from agents_sync.store.base import Claim, Standing
from agents_sync.store.sql.dialect import BATCH, Dialect, Sql, marks


class Lease(NamedTuple):
    fence: int
    held_until: float
    cancel_requested: int

    def standing(self, claim: Claim, now: float) -> Standing:
        if self.fence != claim.fence or self.held_until <= now:
            return "lost"
        return "cancel_requested" if self.cancel_requested else "held"


def standings(
    sql: Sql, dialect: Dialect, claims: Sequence[Claim], *, renew: bool
) -> list[Standing]:
    # Everyone locks in the same order, so two transactions cannot deadlock.
    in_order = sorted(claims, key=lambda claim: claim.thread.incarnation)
    found: dict[int, Standing] = {}
    for start in range(0, len(in_order), BATCH):
        batch = in_order[start : start + BATCH]
        leases, now = _read(sql, dialect, batch, lock=renew)
        for claim in batch:
            lease = leases.get(claim.thread.incarnation)
            found[id(claim)] = lease.standing(claim, now) if lease else "lost"
        if renew:
            _renew(sql, [claim for claim in batch if found[id(claim)] != "lost"], now)
    return [found[id(claim)] for claim in claims]


def _read(
    sql: Sql, dialect: Dialect, claims: Sequence[Claim], *, lock: bool
) -> tuple[dict[str, Lease], float]:
    """The leases by incarnation, and the time once their rows were locked."""
    incarnations = [claim.thread.incarnation for claim in claims]
    [(joined, now)] = sql.run(
        f"SELECT {dialect.join}(lease, ','), {dialect.now} FROM ("
        "SELECT incarnation || ' ' || fence || ' ' || held_until || ' ' || cancel_requested "
        f"AS lease FROM agents_sync_threads WHERE incarnation IN ({marks(incarnations)}) "
        f"ORDER BY incarnation {dialect.for_update if lock else ''}) AS found",
        incarnations,
    )
    rows = map(str.split, joined.split(",") if joined else ())
    return {key: Lease(int(a), float(b), int(c)) for key, a, b, c in rows}, now


def _renew(sql: Sql, claims: Sequence[Claim], now: float) -> None:
    for seconds in {claim.lease for claim in claims}:
        incarnations = [claim.thread.incarnation for claim in claims if claim.lease == seconds]
        sql.run(
            "UPDATE agents_sync_threads SET held_until = ? "
            f"WHERE incarnation IN ({marks(incarnations)})",
            [now + seconds, *incarnations],
        )
