"""The kinds of event."""

from dataclasses import dataclass
from typing import Any


class Event:
    """An immutable value with a stable `name` and a `version`."""

    name: str = ""
    version: int = 1

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data: `type`, `version` and the fields."""
        from agents_sync.events.json_form import to_dict

        return to_dict(self)

    def to_json(self) -> str:
        """The same as one line of ASCII text."""
        from agents_sync.events.json_form import to_json

        return to_json(self)

    @staticmethod
    def from_json(text: str | bytes) -> "Event":
        """The event that `to_json` wrote. A typed output comes back as plain data."""
        from agents_sync.events.json_form import from_json

        return from_json(text)


@dataclass(frozen=True, kw_only=True)
class RunEvent(Event):
    """`path` is the emitter's place in the composition; the outermost runnable's is empty."""

    agent_id: str = ""
    run_id: str = ""
    path: tuple[str, ...] = ()


class LiveEvent(RunEvent):
    """May hold content. It is not numbered, and no store sees it."""


@dataclass(frozen=True, kw_only=True)
class DurableEvent(RunEvent):
    """Delivered once committed. `seq` counts from 1 in each thread; `time` is Unix time."""

    seq: int = 0
    time: float = 0.0


class Outcome(RunEvent):
    """The last event of a session's stream. It is never dropped and never stored."""


class Notice(Event):
    """Speaks of one consumer's stream, not of the run."""
