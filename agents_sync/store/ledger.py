"""What tenants have spent and reserved, as a store's methods take and give it.

Each model call leaves a `UsageRow`. Summing those for every check of a limit would grow slower with
each call, so a store keeps a running total for each cap that it has been asked about. It makes the
total from the rows at the cap's first check in a period, and adds every later row to it. A tenant
that has no limits has no totals, and pays nothing for them.
"""

from collections.abc import Collection, Iterable
from dataclasses import field, replace
from datetime import UTC, date, datetime, timedelta
from typing import Literal, NamedTuple

from agents_sync.checks import UserScope
from agents_sync.events import Usage
from agents_sync.frozen import frozen

Measure = Literal["cost", "tokens", "turns", "running"]
Period = Literal["hour", "day", "month"]
Grouping = Literal["user", "thread", "day"]

#: The holder of a total for all of a tenant's users. No id is blank, and "" stands for `None`.
EVERYONE = " "


@frozen(slots=True, kw_only=True)
class UsageRow:
    """What one call to a model used, or the sum of several.

    `cost` is that of the calls that had a price, and `None` if none had. `estimated_calls` were
    stopped or broke before the provider said what they used. In a sum, `user_id`, `thread_id` and
    `day` are set only if it is grouped by them.
    """

    tenant_id: str | None = None
    model: str
    usage: Usage
    cost: float | None = None
    user_id: str | None = None
    thread_id: str | None = None
    day: date | None = None
    unpriced_calls: int = 0
    estimated_calls: int = 0
    #: Identifies one call, so that writing it again after a write that seemed to fail is harmless.
    call_id: str | None = field(default=None, compare=False, repr=False)


class UsageQuery(NamedTuple):
    """Which calls to add up, from `since` to just before `until`, and how to group them."""

    tenant_id: str | None = None
    all_tenants: bool = False
    user_id: UserScope = ...
    thread_id: str | None = None
    since: float | None = None
    until: float | None = None
    #: Rows are always grouped by tenant and model too.
    by: Collection[Grouping] = ()


class Cap(NamedTuple):
    """The most that a tenant, or each of its users, may spend in a period of the UTC calendar.

    `per` is `None` for "running", which is only ever reserved.
    """

    measure: Measure
    amount: float
    per: Period | None = None
    by: Literal["tenant", "user"] = "tenant"


class Estimate(NamedTuple):
    """What a call counts as if its process dies before it ends: its request's tokens and cost."""

    thread_id: str | None
    model: str
    tokens: int
    cost: float | None

    def row(self, reservation_id: str, tenant_id: str | None, user_id: str | None) -> UsageRow:
        """The call's record, whose id is that of its reservation."""
        return UsageRow(
            tenant_id=tenant_id,
            user_id=user_id,
            thread_id=self.thread_id,
            model=self.model,
            usage=Usage(self.tokens),
            cost=self.cost,
            estimated_calls=1,
            call_id=reservation_id,
        )


class Reservation(NamedTuple):
    """What a call or a turn asks to have set aside.

    `cost`, `tokens` and `running` are held until it is settled, or for `lease` seconds. `turns`
    are spent at once, and a negative number gives some back.

    If it runs out, its process has probably died in mid-call. The tenant's next check then records
    `estimate` as that call, as of the lease's end. Settling it after all removes that record.
    """

    id: str
    tenant_id: str | None
    user_id: str | None
    lease: float
    cost: float = 0.0
    tokens: int = 0
    turns: int = 0
    running: int = 0
    estimate: Estimate | None = None

    @property
    def holds_anything(self) -> bool:
        return bool(self.cost or self.tokens or self.running)

    @property
    def writes(self) -> bool:
        """Whether granting it changes anything. If not, it only asks whether there is room."""
        return bool(self.cost or self.tokens or self.running or self.turns)


class Excess(NamedTuple):
    """A cap that has been reached. `resets_at` is the end of its period, if it has one."""

    cap: Cap
    spent: float
    reserved: float
    resets_at: float | None


def excess(cap: Cap, spent: float, reserved: float, now: float) -> list[Excess]:
    """The cap's excess, or nothing if there is room under it."""
    if spent + reserved < cap.amount:
        return []
    return [Excess(cap, spent, reserved, period(cap.per, now)[1] if cap.per else None)]


def period(per: Period, now: float) -> tuple[float, float]:
    """The start and the end of the hour, day or month that `now` is in."""
    if per == "month":
        today = datetime.fromtimestamp(now, UTC)
        first = datetime(today.year, today.month, 1, tzinfo=UTC)
        return first.timestamp(), (first + timedelta(days=31)).replace(day=1).timestamp()
    length = 3600 if per == "hour" else 86400
    return now // length * length, (now // length + 1) * length


def first_total(calls: Collection[UsageRow]) -> dict[str, float]:
    """What a new total begins with, given the period's calls so far. Turns leave no rows."""
    cost = sum(call.cost or 0.0 for call in calls)
    return {"cost": cost, "tokens": sum(call.usage.total_tokens for call in calls), "turns": 0}


def day_of(moment: float) -> date:
    return datetime.fromtimestamp(moment, UTC).date()


def model_name(name: str) -> str:
    """The name without what a database refuses. One from `os.environ` can hold a surrogate."""
    return name.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def added_up(rows: Iterable[UsageRow]) -> list[UsageRow]:
    """One row for each tenant, day, user, conversation and model, in that order, `None` first."""
    sums: dict[tuple[str, ...], UsageRow] = {}
    for row in rows:
        parts = (row.tenant_id, row.day, row.user_id, row.thread_id, row.model)
        key = tuple(str(part or "") for part in parts)
        if earlier := sums.get(key):
            costs = [cost for cost in (earlier.cost, row.cost) if cost is not None]
            sums[key] = replace(
                row,
                usage=earlier.usage + row.usage,
                cost=sum(costs) if costs else None,
                unpriced_calls=earlier.unpriced_calls + row.unpriced_calls,
                estimated_calls=earlier.estimated_calls + row.estimated_calls,
            )
        else:
            sums[key] = row
    return [sums[key] for key in sorted(sums)]
