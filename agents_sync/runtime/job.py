"""What a caller asks the runtime to run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from agents_sync.codec import Codec
from agents_sync.errors import InputError
from agents_sync.events import Pending
from agents_sync.model import Message
from agents_sync.runtime.answers import Answer

if TYPE_CHECKING:
    from agents_sync.runtime.context import RunContext
    from agents_sync.runtime.scope import Scope

IN_contra = TypeVar("IN_contra", contravariant=True)
OUT_co = TypeVar("OUT_co", covariant=True)

MAX_ID_LENGTH = 256


class Member(Protocol[IN_contra, OUT_co]):
    """All that the runtime knows of a `Runnable`."""

    name: str
    _input: Codec[Any]
    _output: Codec[Any]
    _screens: bool

    def run(self, ctx: "RunContext", input: IN_contra, /) -> OUT_co: ...

    def _accept(self, value: object) -> Any: ...

    def _receive(self, value: object) -> Any: ...

    def _screen(self, scope: "Scope", value: Any) -> Any: ...

    def _deliver(self, value: object) -> OUT_co: ...

    def _shape(self) -> str: ...

    def _check_edit(self, item: Pending, arguments: Any) -> None: ...


def check_id(keyword: str, value: object, *, optional: bool = True) -> None:
    """Ids are compared exactly, so one that only looks like another is refused."""
    if value is None and optional:
        return
    if not isinstance(value, str):
        raise InputError(f"{keyword} must be a string, not {type(value).__name__}. Use str().")
    if not 0 < len(value) <= MAX_ID_LENGTH:
        raise InputError(f"{keyword} must have 1 to {MAX_ID_LENGTH} characters.")
    if not value.isprintable() or value != value.strip():
        raise InputError(
            f"{keyword} {value!r} has a control character, or space at one end. Strip it."
        )


def check_seconds(keyword: str, value: object, error: type[Exception]) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise error(f"{keyword} must be a positive number of seconds, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Job:
    member: Member[Any, Any]
    kind: Literal["new", "resume", "recover"]
    input: Any = None
    answers: Sequence[Answer] = ()
    thread_id: str | None = None
    tenant_id: str | None = None
    timeout: float | None = None
    context: Any = None
    history: Sequence[Message] | None = None
    request_id: str | None = None

    def check_ids(self) -> None:
        check_id("thread_id", self.thread_id, optional=self.kind == "new")
        check_id("tenant_id", self.tenant_id)

    def accept(self) -> Any:
        """Refuse bad keywords or input, or else return the validated input."""
        check_id("request_id", self.request_id)
        if self.timeout is not None:
            check_seconds("timeout", self.timeout, InputError)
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
        return self.member._accept(self.input) if self.kind == "new" else None
