"""One execution of a task."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from agents_sync.events import DurableEvent, Pending, UserEvent
from agents_sync.kernel.history import Cut
from agents_sync.kernel.journal import new_id
from agents_sync.model import Message


@dataclass
class Task:
    """What one execution of a task has gathered, to be committed with its result."""

    key: str
    id: str = field(default_factory=new_id)
    events: list[DurableEvent] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    cuts: Mapping[str, Cut] | None = None
    #: What an earlier execution suspended for, as it was shown. It has been answered since.
    waited_for: Pending | None = None
    questions: int = 0
    waits_for: Pending | None = None
    #: What a `Pending` says of the tool call that this task is, if it is one.
    call: dict[str, Any] = field(default_factory=dict)

    def own_events(self) -> list[DurableEvent]:
        """The events to keep even if the task does not finish, such as those for tokens spent."""
        return [event for event in self.events if not isinstance(event, UserEvent)]
