"""Limits on a turn."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import field
from decimal import Decimal
from typing import Literal

from agents_sync._concurrency.watchdog import watchdog
from agents_sync.checks import check_limit, check_seconds
from agents_sync.errors import BudgetExceededError, ConfigurationError
from agents_sync.frozen import frozen
from agents_sync.kernel.scope import Scope

#: The limits that are counted as the turn goes.
CountedLimit = Literal["max_model_calls", "max_tool_calls", "max_handoffs"]


@frozen(kw_only=True)
class Budget:
    """What one agent, with those it hands off to, may use in a turn. `None` is no limit.

    `max_tokens` also counts subagents, and agents that its tools invoke. It is checked after each
    model call, and after each reply's tool calls. `max_cost` counts the same calls, and no further
    call goes out once they have cost that much. If a provider reports no usage, both count an
    estimate, which the run's `usage` then includes.
    `max_duration` is in seconds, and starts afresh in each run. `max_depth` is how deep
    subagents may nest below this agent, and `max_parallel` how many tools and subagents run at
    once under one of its replies, at all depths together. `max_output_retries` is how often the
    model is asked again after an answer that is invalid, or refused with `AskAgain`.
    """

    max_model_calls: int | None = 25
    max_tool_calls: int | None = 100
    max_tokens: int | None = None
    max_cost: float | None = None
    max_duration: float | None = None
    max_handoffs: int = 10
    max_depth: int = 5
    max_parallel: int = 16
    max_output_retries: int = 2

    def __post_init__(self) -> None:
        for name in ("max_handoffs", "max_depth", "max_parallel"):
            check_limit(name, getattr(self, name))
        for name in ("max_model_calls", "max_tool_calls", "max_tokens"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 0):
                raise ConfigurationError(
                    f"{name} must be a whole number from 0, or None for no limit, not {value!r}."
                )
        if type(self.max_output_retries) is not int or self.max_output_retries < 0:
            raise ConfigurationError(
                "max_output_retries must be a whole number from 0, "
                f"not {self.max_output_retries!r}."
            )
        cost: object = self.max_cost
        if cost is not None and not (type(cost) in (int, float, Decimal) and float(cost) >= 0):  # type: ignore[arg-type]
            raise ConfigurationError(f"max_cost must be a number from 0, or None, not {cost!r}.")
        if self.max_duration is not None:
            check_seconds("max_duration", self.max_duration)

    def _exceeded(self, agent: str, limit: str) -> BudgetExceededError:
        return BudgetExceededError(
            f"{agent!r} reached its limit of {limit}={getattr(self, limit)}. "
            f"If the work needs more, pass budget=Budget({limit}=...).",
            limit=limit,
        )


@frozen()
class Spending:
    """What has been spent of one agent's budget. A replay counts it up again."""

    budget: Budget
    scope: Scope
    spent: Mapping[CountedLimit, int] = field(default_factory=dict)

    def plus(self, limit: CountedLimit, amount: int) -> "Spending":
        """The spending with `amount` more counted against a limit. Raises if that exceeds it."""
        total = self.spent.get(limit, 0) + amount
        self._check(limit, total)
        return Spending(self.budget, self.scope, {**self.spent, limit: total})

    def check_tokens(self) -> None:
        if usage := self.scope.usage:
            self._check("max_tokens", usage.total_tokens)

    def check_cost(self) -> None:
        """Refuse a further model call, here or in any subagent, once `max_cost` is spent."""
        allowed, scope = self.budget.max_cost, self.scope
        if allowed is not None and (scope.journal.spent.cost(scope.path) or 0) >= allowed:
            raise self.budget._exceeded(scope.agent_id, "max_cost")

    def _check(self, limit: str, spent: int) -> None:
        allowed = getattr(self.budget, limit)
        if allowed is not None and spent > allowed:
            raise self.budget._exceeded(self.scope.agent_id, limit)


@contextmanager
def within_duration(budget: Budget, scope: Scope) -> Iterator[None]:
    """Fail the whole run if the block outlasts `max_duration`."""
    if budget.max_duration is None:
        yield
        return
    error = budget._exceeded(scope.agent_id, "max_duration")
    cancel_timer = watchdog.after(budget.max_duration, lambda: scope.fail_run(error))
    try:
        yield
    finally:
        cancel_timer()
