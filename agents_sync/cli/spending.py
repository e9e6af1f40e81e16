"""The running total of tokens and cost that `chat` and `log` show."""

from dataclasses import dataclass

from agents_sync._text import cost_text
from agents_sync.events import ModelCallCompleted, Usage


@dataclass
class Spending:
    """The usage and cost so far. Each is `None` until a call reports it."""

    usage: Usage | None = None
    cost: float | None = None

    def add(self, call: ModelCallCompleted) -> "Spending":
        if call.usage:
            self.usage = call.usage + self.usage
        if call.estimated_cost is not None:
            self.cost = call.estimated_cost + (self.cost or 0)
        return self

    def words(self) -> list[str]:
        parts = []
        if usage := self.usage:
            cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
            parts.append(f"{usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out")
        if (cost := self.cost) is not None:
            parts.append(cost_text(cost))
        return parts
