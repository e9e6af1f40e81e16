"""Adding up usage rows."""

from collections.abc import Iterable
from dataclasses import replace

from agents_sync.store.base import UsageRow


def totals(rows: Iterable[UsageRow]) -> list[UsageRow]:
    """One row for each tenant and model, sorted by both, with no tenant first."""
    sums: dict[tuple[bool, str, str], UsageRow] = {}
    for row in rows:
        key = (row.tenant_id is not None, row.tenant_id or "", row.model)
        if earlier := sums.get(key):
            costs = [cost for cost in (earlier.cost, row.cost) if cost is not None]
            cost = sum(costs) if costs else None
            sums[key] = replace(row, usage=earlier.usage + row.usage, cost=cost)
        else:
            sums[key] = row
    return [sums[key] for key in sorted(sums)]
