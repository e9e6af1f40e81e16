"""The usage page: a chart of cost by day, and the models, tenants and users that cost most."""

import math
import time
from datetime import date, timedelta
from typing import Any, NamedTuple

from django.db.models import Count, F, QuerySet, Sum
from django.http import HttpRequest
from django.utils.translation import gettext

from agents_sync.django.admin import display
from agents_sync.django.admin.display import Spending
from agents_sync.django.admin.page import Page
from agents_sync.django.models import ModelCall
from agents_sync.store.ledger import day_of

_PERIODS = (7, 30, 90)
_TOP = 10
_LABELS = 7


class Bar(NamedTuple):
    """One day of the chart. `height` is a percentage, as text so that no locale reformats it."""

    day: date
    spending: Spending
    height: str
    is_labelled: bool


class UsageAdmin(Page):
    template = "admin/agents_sync/modelcall/usage.html"

    def get_context(self, request: HttpRequest) -> dict[str, Any]:
        period = next((n for n in _PERIODS if str(n) == request.GET.get("days")), 30)
        today = day_of(time.time())
        days = [today - timedelta(back) for back in reversed(range(period))]
        calls = self.conversations.within_tenants(request, ModelCall._base_manager.all())
        calls = calls.filter(day__gte=days[0])
        by_day = dict(_sums(calls, "day"))
        users = _sums(calls.exclude(user_key=None), "user_key", _TOP)
        names = display.user_names(self.admin_site, request, dict(users))
        total = Spending.total(by_day.values())
        return {
            "periods": _PERIODS,
            "period": period,
            "total": total,
            **_chart(days, by_day, has_prices=bool(total.cost)),
            "tables": [
                (gettext("Model"), _sums(calls, "model", _TOP)),
                (gettext("Tenant"), _sums(calls.exclude(tenant_id=None), "tenant_id", _TOP)),
                (gettext("User"), [(names[key], spending) for key, spending in users]),
            ],
        }


def _sums(
    calls: QuerySet[Any], column: str, limit: int | None = None
) -> list[tuple[Any, Spending]]:
    """What was spent for each value of a column, the most first."""
    rows = calls.values_list(column).annotate(
        spent=Sum("cost"),
        tokens=Sum(F("input_tokens") + F("output_tokens")),
        unpriced=Count("*") - Count("cost"),
    )
    rows = rows.order_by(F("spent").desc(nulls_last=True), "-tokens")
    return [(value, Spending(*amounts)) for value, *amounts in rows[:limit]]


def _chart(days: list[date], by_day: dict[date, Spending], has_prices: bool) -> dict[str, Any]:
    """Bars of cost or, if nothing had a price, of tokens."""
    spent = [by_day.get(day, Spending(None, 0, 0)) for day in days]
    values = [(each.cost or 0.0) if has_prices else each.tokens for each in spent]
    top = _round_up(max(values) or 2)
    step = math.ceil(len(days) / _LABELS)
    return {
        "has_prices": has_prices,
        "scale": [
            (display.dollars if has_prices else display.count)(top * n / 2) for n in (2, 1, 0)
        ],
        "bars": [
            Bar(day, each, f"{100 * value / top:.2f}", (days[-1] - day).days % step == 0)
            for day, each, value in zip(days, spent, values, strict=True)
        ],
    }


def _round_up(value: float) -> float:
    """The next round number, for the top of a scale."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * n for n in (1, 2, 4, 6, 8, 10, 20) if unit * n >= value)
