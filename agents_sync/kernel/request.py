"""What a caller asks the runtime to run."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from agents_sync.checks import UserScope, check_id, check_owner, check_seconds
from agents_sync.codec import to_text
from agents_sync.errors import InputError
from agents_sync.frozen import copy_with, frozen
from agents_sync.kernel.context import Member
from agents_sync.model import File, Message

#: "work" is a worker's request. Once admitted, it becomes whichever of the others the turn needs.
RequestKind = Literal["new", "resume", "recover", "work"]


@frozen(kw_only=True)
class RunRequest:
    member: Member[Any, Any]
    kind: RequestKind
    input: Any = None
    attachments: Sequence[File] = ()
    thread_id: str | None = None
    tenant_id: str | None = None
    #: Admitting a stored run replaces these two with its conversation's.
    user_id: UserScope = ...
    about: str | None = None
    timeout: float | None = None
    context: Any = None
    history: Sequence[Message] | None = None

    @property
    def user(self) -> str | None:
        """The user whom the run is for, if there is one."""
        return self.user_id if isinstance(self.user_id, str) else None

    def query(self, text: str, files: Sequence[File]) -> Message:
        return Message.user(text, files)

    def check_options(self) -> None:
        check_id("thread_id", self.thread_id, optional=self.kind == "new")
        check_owner(self.tenant_id, self.user_id)
        check_id("about", self.about)
        if self.timeout is not None:
            check_seconds("timeout", self.timeout, InputError)

    def validated(self) -> Self:
        """This request with its input validated. Raises `InputError` for bad input or keywords."""
        if self.kind != "new":
            return self
        history, files = self._history(), self._attachments()
        return copy_with(self, history=history, attachments=files, input=self._input(files))

    def _history(self) -> list[Message] | None:
        history: object = self.history
        if history is None:
            return None
        if self.thread_id is not None:
            raise InputError("A thread keeps its own history. Pass thread_id or history.")
        if not _is_list_of(history, Message, Mapping):
            raise InputError(
                "history must be a list of Message, such as an earlier session.messages, "
                "or Message.user(text) and Message.assistant(text), or of their dicts."
            )
        messages: Any = history
        return [each if isinstance(each, Message) else Message.from_dict(each) for each in messages]

    def _attachments(self) -> tuple[File, ...]:
        files = self.attachments or ()
        if not _is_list_of(files, File):
            raise InputError("attachments must be a list of File, as in [File.from_path(path)].")
        for file in files:
            self.member._check_file(file)
        return tuple(files)

    def _input(self, files: Sequence[File]) -> Any:
        input = self.input
        if files and isinstance(input, str) and not input.strip():  # Providers want some text.
            input = ", ".join([file.name or file.media_type for file in files])
        input = self.member._accept(input)
        try:
            to_text(input)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"The input for {self.member.name!r}, a {type(input).__name__}, has no JSON "
                f"form. Pass plain data, a dataclass or a pydantic model. ({error})"
            ) from error
        return input


def _is_list_of(items: object, *kinds: type) -> bool:
    return isinstance(items, Sequence) and all(isinstance(item, kinds) for item in items)
