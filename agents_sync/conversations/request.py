"""What a caller may ask of a stored conversation, beyond what the kernel knows of a request."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

from agents_sync.checks import check_id
from agents_sync.conversations.states import request_key
from agents_sync.errors import InputError
from agents_sync.frozen import frozen
from agents_sync.kernel.answers import Answer
from agents_sync.kernel.request import RunRequest
from agents_sync.model import File, Message

IfBusy = Literal["refuse", "queue", "steer"]


@frozen(kw_only=True)
class StoredRequest(RunRequest):
    """A request on a stored conversation. `compose/options.py` documents most of its fields."""

    answers: Sequence[Answer] = ()
    request_id: str | None = None
    keep_turns: int | None = None
    edited_by: str | None = None
    last_seen: str | None = None
    declines: Sequence[str] = ()
    hidden: bool = False
    #: Whether the new turn answers the last query again, and so has no input of its own.
    regenerates: bool = False
    #: For a worker: the key of the turn, or of the item, that it is to run.
    works_on: str = ""

    @property
    def key(self) -> str | None:
        """The key under which the store keeps its turn's head, if it has a request id."""
        return request_key(self.request_id, self.hidden) if self.request_id else None

    @property
    def changes_history(self) -> bool:
        """Whether it depends on how the history stands now, and so cannot wait in the inbox."""
        given = (self.keep_turns, self.edited_by, self.last_seen)
        return self.regenerates or bool(self.declines) or any(each is not None for each in given)

    def query(self, text: str, files: Sequence[File]) -> Message:
        query = super().query(text, files)
        return replace(query, hidden=True) if self.hidden else query

    def check_options(self) -> None:
        super().check_options()
        if self.request_id is not None:
            check_id("request_id", self.request_id)
            if self.thread_id is None:
                raise InputError("A request_id is remembered by a thread. Pass thread_id too.")
        if (keep := self.keep_turns) is not None and (type(keep) is not int or keep < 0):
            raise InputError(f"keep_turns is a whole number, 0 or more; not {keep!r}.")
        for name in ("edited_by", "last_seen"):
            if not isinstance(value := getattr(self, name), str | None):
                raise InputError(f"{name} is text, not {value!r}.")
        declines: object = self.declines
        if not isinstance(declines, list | tuple) or not all(type(id) is str for id in declines):
            raise InputError("declines is a list of the ids of pending items.")
        if type(self.hidden) is not bool:
            raise InputError(f"hidden is True or False, not {self.hidden!r}.")
        if self.thread_id is None and self.changes_history:
            raise InputError("Only a stored conversation has turns to change. Pass thread_id too.")

    def validated(self) -> Self:
        return self if self.regenerates else super().validated()
