"""Suspending a run, and the answers that resume it."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from agents_sync.events import Pending
from agents_sync.frozen import frozen


class Suspension(BaseException):
    """Unwinds a run that must wait. Not an `Exception`, so that no error handler swallows it."""

    def __init__(self, pending: Iterable[Pending] = ()) -> None:
        self.pending = tuple(pending)


class NoReplyError(TimeoutError):
    """Raised by `ctx.ask` when its question has expired. If a tool raises it, the model is told."""


@frozen()
class Answer:
    """An answer to the pending item with this `id`. Make one with a class method.

    `by` names who answered. It is kept in the log, as `ToolExecuted.answered_by`.
    """

    id: str
    kind: Literal["approve", "reject", "edit", "reply", "expire"]
    value: Any = None
    by: str | None = None

    @classmethod
    def approve(cls, id: str, *, by: str | None = None) -> "Answer":
        """The tool runs, with the arguments that were shown."""
        return cls(id, "approve", by=by)

    @classmethod
    def reject(cls, id: str, reason: str = "", *, by: str | None = None) -> "Answer":
        """The tool does not run, and the model is told `reason`."""
        return cls(id, "reject", reason, by)

    @classmethod
    def edit(cls, id: str, arguments: Mapping[str, Any], *, by: str | None = None) -> "Answer":
        """Approve the call, with these arguments in place of all the model's."""
        return cls(id, "edit", arguments, by)

    @classmethod
    def reply(cls, id: str, value: object, *, by: str | None = None) -> "Answer":
        """What `ctx.ask` returns, as JSON data."""
        return cls(id, "reply", value, by)
