"""`Limit`: one cap, as an application declares it."""

from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from types import EllipsisType
from typing import Literal, get_args

from agents_sync.checks import check_function
from agents_sync.errors import ConfigurationError, LimitExceededError
from agents_sync.frozen import frozen
from agents_sync.store.ledger import Cap, Excess, Measure, Period

Amount = float | Decimal | Callable[..., float | Decimal | None] | None

_IDS = {"tenant": ("tenant_id",), "user": ("tenant_id", "user_id")}


@frozen()
class Limit:
    """The most that each tenant, or with `by="user"` each of a tenant's users, may use.

    Give one of `cost`, `tokens` or `turns`, with `per` as an hour, a day or a month of the UTC
    calendar. Or give `running`, which is how many turns may be under way at once.

    The amount may be a function of `tenant_id`, or by user of `(tenant_id, user_id)`. It is called
    once for each run, and `None` means no limit. Runs with no tenant, or no user, share one
    allowance. `message` is shown to a visitor who is refused.
    """

    measure: Measure
    amount: Amount
    per: Period | None
    by: Literal["tenant", "user"]
    message: object

    def __init__(
        self,
        *,
        cost: Amount | EllipsisType = ...,
        tokens: Amount | EllipsisType = ...,
        turns: Amount | EllipsisType = ...,
        running: Amount | EllipsisType = ...,
        per: Period | None = None,
        by: Literal["tenant", "user"] = "tenant",
        message: object = None,
    ) -> None:
        amounts = {"cost": cost, "tokens": tokens, "turns": turns, "running": running}
        given = [pair for pair in amounts.items() if pair[1] is not ...]
        if len(given) != 1:
            raise ConfigurationError(
                "A Limit takes one of cost=, tokens=, turns= and running=. For two, make two."
            )
        [(measure, amount)] = given
        if measure == "running" and per is not None:
            raise ConfigurationError("Limit(running=) counts turns at once, so it takes no per=.")
        if measure != "running" and per not in get_args(Period):
            raise ConfigurationError(
                f"Limit({measure}=) needs per='hour', 'day' or 'month', not {per!r}."
            )
        if by not in ("tenant", "user"):
            raise ConfigurationError(f"A Limit's by= is 'tenant' or 'user', not {by!r}.")
        vars(self).update(measure=measure, amount=amount, per=per, by=by, message=message)
        if callable(amount):
            check_function(f"The amount of Limit({measure}=)", amount, *_IDS[by])
        else:
            self._checked(amount)

    def _checked(self, amount: object) -> float | None:
        if amount is None:
            return None
        is_number = isinstance(amount, int | float | Decimal) and not isinstance(amount, bool)
        if not is_number or not (number := float(amount)) >= 0:  # type: ignore[arg-type]
            raise ConfigurationError(
                f"The amount of Limit({self.measure}=) is a number from 0, or None for no limit; "
                f"not {amount!r}."
            )
        return number

    def _cap(self, tenant_id: str | None, user_id: str | None) -> Cap | None:
        """This limit for one tenant and user. It calls the application's function, if any."""
        ids = (tenant_id, user_id)[: len(_IDS[self.by])]
        amount = self._checked(self.amount(*ids) if callable(self.amount) else self.amount)
        return None if amount is None else Cap(self.measure, amount, self.per, self.by)

    def _exceeded(self, excess: Excess) -> LimitExceededError:
        retry_at = datetime.fromtimestamp(excess.resets_at, UTC) if excess.resets_at else None
        amount = f"{self.measure}={excess.cap.amount:.12g}"
        if retry_at:
            rest = f"per {self.per}. It starts afresh at {retry_at:%Y-%m-%d %H:%M} UTC."
        else:
            rest = "at once. Try again when one has ended, or use submit(), whose turns wait."
        return LimitExceededError(
            f"The {self.by} has reached the limit of {amount} {rest}",
            limit=self,
            retry_at=retry_at,
            message=self.message,
        )
