"""Suspending a run, and the answers that resume it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from agents_sync.codec import jsonable
from agents_sync.errors import AnswerError
from agents_sync.events import Pending
from agents_sync.frozen import frozen


class Suspension(BaseException):
    """Unwinds a run that must wait. Not an `Exception`, so that no error handler swallows it."""

    def __init__(self, pending: Iterable[Pending] = ()) -> None:
        self.pending = tuple(pending)


@frozen()
class Answer:
    """An answer to the pending item with this `id`. Make one with a class method.

    `by` names who answered. It is kept in the log, as `ToolExecuted.answered_by`.
    """

    id: str
    kind: Literal["approve", "reject", "edit", "reply"]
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


_KINDS = {"approval": ("approve", "reject", "edit"), "question": ("reply",)}


def checked_answers(
    answers: object, pending: Sequence[Pending], check_edit: Callable[[Pending, Any], None]
) -> list[Answer]:
    """The answers as they will be stored. If one is bad, all are refused."""
    if not isinstance(answers, Sequence) or not answers:
        raise AnswerError("Give a list of one or more answers, such as [Answer.approve(id)].")
    waiting = {item.id: item for item in pending}
    checked = []
    for answer in answers:
        if not isinstance(answer, Answer) or not isinstance(answer.id, str):
            raise AnswerError("Each answer must be an Answer with a pending item's id.")
        item = waiting.pop(answer.id, None)
        if item is None:
            raise AnswerError(
                f"Nothing waits for an answer with id {answer.id!r}, or it is answered twice. "
                f"Pending: {', '.join(item.id for item in pending)}."
            )
        if answer.kind not in _KINDS[item.kind]:
            ways = " or ".join(f"Answer.{kind}" for kind in _KINDS[item.kind])
            raise AnswerError(f"Item {item.id} takes {ways}, not Answer.{answer.kind}.")
        if not isinstance(answer.by, str | None):
            raise AnswerError(f"by= names a person as text, not as a {type(answer.by).__name__}.")
        try:
            value = jsonable(answer.value)
        except ValueError as error:
            raise AnswerError(f"The answer to {item.id} has no JSON form: {error}") from error
        if answer.kind == "edit":
            if not isinstance(value, dict):
                raise AnswerError(
                    f"Answer.edit takes the arguments as a dict, not a {type(value).__name__}."
                )
            check_edit(item, value)
        checked.append(Answer(answer.id, answer.kind, value, answer.by))
    return checked
