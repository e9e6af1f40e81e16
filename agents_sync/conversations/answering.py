"""Checking the answers that resume a suspended turn, and answering the items that expire."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from agents_sync.codec import jsonable
from agents_sync.errors import AnswerError
from agents_sync.events import Pending
from agents_sync.kernel.answers import Answer

_KINDS = {"approval": ("approve", "reject", "edit"), "question": ("reply",)}


def checked_answers(
    answers: object,
    pending: Sequence[Pending],
    check_edit: Callable[[Pending, Any], None],
    now: float,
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
        if expiries([item], now):
            raise AnswerError(f"Item {item.id} has expired, and can no longer be answered.")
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
    return checked + expiries(pending, now)


def expiries(pending: Sequence[Pending], now: float) -> list[Answer]:
    """An answer for each item whose time is up."""
    return [Answer(item.id, "expire") for item in pending if (item.expires_at or inf) <= now]
