"""The table of usage, whose rows hold no content and outlive their threads."""

from collections.abc import Sequence

from agents_sync.events import Usage
from agents_sync.store import usage
from agents_sync.store.base import UsageRow
from agents_sync.store.sql import threads as sql_threads
from agents_sync.store.sql.dialect import Sql, marks

_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "reasoning_tokens",
    "cache_write_tokens",
)


def record(sql: Sql, rows: Sequence[tuple[float, UsageRow]]) -> None:
    """Add rows, each with its time."""
    sql.run_many(
        f"INSERT INTO agents_sync_usage VALUES (?, ?, ?, ?, {marks(_COUNTS)})",
        [
            (row.tenant_id, at, row.model, row.cost, *[getattr(row.usage, n) for n in _COUNTS])
            for at, row in rows
        ],
    )


def totals(
    sql: Sql, tenant_id: str | None, all_tenants: bool, since: float | None, until: float | None
) -> list[UsageRow]:
    where, parameters = sql_threads.of_tenant(tenant_id, all_tenants)
    for comparison, moment in ((">=", since), ("<", until)):
        if moment is not None:
            where += f" AND used_at {comparison} ?"
            parameters.append(moment)
    rows = sql.run(
        f"SELECT tenant_id, model, sum(cost), {', '.join(f'sum({name})' for name in _COUNTS)} "
        f"FROM agents_sync_usage WHERE {where} GROUP BY tenant_id, model",
        parameters,
    )
    return usage.totals(
        UsageRow(
            tenant_id=tenant,
            model=model,
            cost=cost,
            usage=Usage(**dict(zip(_COUNTS, map(int, counts), strict=True))),
        )
        for tenant, model, cost, *counts in rows
    )
