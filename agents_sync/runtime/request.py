"""What a caller asks the runtime to run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from agents_sync.checks import check_id, check_seconds
from agents_sync.codec import encode, to_text
from agents_sync.errors import InputError, StoreError
from agents_sync.model import Message
from agents_sync.runtime.answers import Answer
from agents_sync.runtime.context import Member

RequestKind = Literal["new", "resume", "recover"]


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    member: Member[Any, Any]
    kind: RequestKind
    input: Any = None
    answers: Sequence[Answer] = ()
    thread_id: str | None = None
    tenant_id: str | None = None
    timeout: float | None = None
    context: Any = None
    history: Sequence[Message] | None = None
    request_id: str | None = None

    def check_options(self) -> None:
        check_id("thread_id", self.thread_id, optional=self.kind == "new")
        check_id("tenant_id", self.tenant_id)
        if self.timeout is not None:
            check_seconds("timeout", self.timeout, InputError)

    def validated(self) -> "RunRequest":
        """This request with its input validated. Raises `InputError` for bad input or keywords."""
        check_id("request_id", self.request_id)
        if self.request_id is not None and self.thread_id is None:
            raise InputError("A request_id is remembered by a thread. Pass thread_id too.")
        if self.history is not None:
            if self.thread_id is not None:
                raise InputError("A thread keeps its own history. Pass thread_id or history.")
            is_list = isinstance(self.history, Sequence)
            if not is_list or not all(isinstance(item, Message) for item in self.history):
                raise InputError(
                    "history must be a list of Message, such as an earlier session.messages, "
                    "or Message.user(text) and Message.assistant(text)."
                )
        return replace(self, input=self._input()) if self.kind == "new" else self

    def _input(self) -> Any:
        input = self.member._accept(self.input)
        if type(input) is not str:
            try:
                to_text(input)
                if self.thread_id is not None:
                    encode(self.member._input.store(input))
            except (ValueError, TypeError, RecursionError, StoreError) as error:
                raise InputError(
                    f"The input for {self.member.name!r}, a {type(input).__name__}, has no JSON "
                    f"form. Pass plain data, a dataclass or a pydantic model. ({error})"
                ) from error
        return input
