"""The kinds of event."""

import json
from typing import Any

import agents_sync.events.json_form as json_form
from agents_sync.frozen import frozen


class Event:
    """An immutable value with a stable `name` and a `version`."""

    name: str = ""
    version: int = 1

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data: `type`, `version` and the fields."""
        data: dict[str, Any] = json.loads(json_form.to_json(self))
        return data

    def to_json(self) -> str:
        """What `to_dict` gives, as one line of ASCII JSON."""
        return json_form.to_json(self)

    @staticmethod
    def from_json(text: str | bytes) -> "Event":
        """The event that `to_json` wrote. A typed output comes back as plain data."""
        event: Event = json_form.from_json(text, Event)
        return event


@frozen(kw_only=True)
class RunEvent(Event):
    """An event that belongs to one run.

    `path` is the emitter's place in the composition; the outermost runnable's is empty.
    """

    agent_id: str = ""
    run_id: str = ""
    path: tuple[str, ...] = ()


class LiveEvent(RunEvent):
    """An event that reports what is happening now.

    May hold content. It is not numbered, and no store sees it.
    """


@frozen(kw_only=True)
class DurableEvent(RunEvent):
    """An event that records a finished step, and that a stored conversation keeps in its log.

    Delivered once committed. `seq` counts from 1 in each thread; `time` is Unix time.
    """

    seq: int = 0
    time: float = 0.0


class Outcome(RunEvent):
    """The last event of a session's stream. It is never dropped and never stored."""


class Notice(Event):
    """An event about one consumer's stream, and not about the run."""
