"""Every exception that the package raises, or asks its users to raise."""

from datetime import datetime
from typing import Any, Literal

ErrorKind = Literal["context_overflow", "content_filter", "auth", "quota", "rate_limit", "timeout"]


class AgentsError(Exception):
    """The base class of every exception that this library defines."""


class ConfigurationError(AgentsError, ValueError):
    """An agent, tool, client or composition cannot work as it was put together."""


class UsageError(AgentsError, RuntimeError):
    """A call was made at a time, or in a place, where it cannot work."""


class InputError(AgentsError, ValueError):
    """A run was refused because of its input or its keywords."""


class OutputError(AgentsError):
    """A model, tool or skill did not give a usable result.

    If the token limit cut an answer off, `partial_text` has its text, unless that was held back.
    """

    def __init__(self, message: str, *, partial_text: str = "") -> None:
        super().__init__(message)
        self.partial_text = partial_text


class ProviderError(AgentsError):
    """A model call failed. `retryable` says whether the same call may work later.

    `kind` is the cause, if it is one that a program can act on. `request_id` is the provider's
    own id for the request, which its support will ask for.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
        kind: ErrorKind | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after
        self.kind = kind
        self.request_id = request_id


class BudgetExceededError(AgentsError):
    """A run reached a limit, whose name is `limit`."""

    def __init__(self, message: str, *, limit: str = "") -> None:
        super().__init__(message)
        self.limit = limit


class LimitExceededError(AgentsError):
    """A tenant or a user has reached `limit`, one of the runtime's `limits`.

    `retry_at` is when its period ends, or `None` for `Limit(running=)`. `message` is the limit's
    own, for the visitor. In another process than the run's, `limit` is `None`.
    """

    def __init__(
        self,
        text: str,
        *,
        limit: Any = None,
        retry_at: datetime | None = None,
        message: object = None,
    ) -> None:
        super().__init__(text)
        self.limit = limit
        self.retry_at = retry_at
        self.message = None if message is None else str(message)

    def __reduce__(self) -> Any:
        """The limit stays behind, since its amount may be a function."""
        return type(self), self.args, {**vars(self), "limit": None}


class DeadlineExceededError(AgentsError):
    """A run took longer than its `timeout=`."""


class RunCancelledError(AgentsError):
    """The run was cancelled before it had an answer."""

    def __init__(self, message: str, *, partial_text: str = "") -> None:
        super().__init__(message)
        self.partial_text = partial_text


class RunSuspendedError(AgentsError):
    """The run waits for answers to its `pending` items."""

    def __init__(self, message: str, *, pending: tuple[Any, ...] = ()) -> None:
        super().__init__(message)
        self.pending = pending


class DisconnectedError(AgentsError):
    """An iterator's subscription ended early. Subscribe again after `last_seq`."""

    def __init__(self, message: str, *, last_seq: int = 0, reason: str = "") -> None:
        super().__init__(message)
        self.last_seq = last_seq
        self.reason = reason


class GuardrailError(AgentsError):
    """A guardrail blocked the turn's input or output. `message` is its `Block`'s."""

    def __init__(
        self,
        text: str,
        *,
        guardrail: str = "",
        phase: str = "",
        reason: str = "",
        message: str | None = None,
    ) -> None:
        super().__init__(text)
        self.message = message
        self.guardrail = guardrail
        self.phase = phase
        self.reason = reason


class ToolError(AgentsError):
    """Raise this in a tool: the model is told the message, and the turn goes on."""


class Deny(AgentsError):
    """Raise this in tool middleware: the tool does not run, and the model is told why."""


class Block(AgentsError):
    """Raise this in a guardrail to stop the turn.

    `reason` stays on the server. `message` is shown to the visitor as it is written.
    """

    def __init__(self, reason: object = "", *, message: object = None) -> None:
        super().__init__(reason)
        self.message = None if message is None else str(message)


class AskAgain(AgentsError):
    """Raise this in an output guardrail or `transform_output`: the model reads it and retries."""


class StoreError(AgentsError):
    """The store could not be opened, read or written, or a value cannot be stored."""


class ClaimLostError(StoreError):
    """The run no longer holds its thread, so it may write nothing more."""


class TenantMismatchError(AgentsError):
    """The conversation belongs to another tenant, or to another user."""


class ThreadNotFoundError(AgentsError, LookupError):
    """No thread has that id."""


class ThreadStateError(AgentsError):
    """The conversation's state does not allow that call, such as a new turn while one waits."""


class ThreadBusyError(ThreadStateError):
    """Another run holds the thread."""


class InboxFullError(ThreadBusyError):
    """The conversation's inbox has no room for another message."""


class MovedOnError(ThreadStateError):
    """The conversation has messages that come after the request's `last_seen`."""


class TakenOverError(ThreadStateError):
    """Staff have taken the conversation over, so its agent does not run."""


class AnswerError(InputError):
    """An answer does not fit what the thread is waiting for. Nothing was changed."""


def for_visitor(error: BaseException) -> dict[str, Any]:
    """What a visitor may be told of an error, as JSON data: its `message` and its `retry_at`."""
    told: dict[str, Any] = {}
    if isinstance(error, LimitExceededError | GuardrailError) and error.message:
        told["message"] = error.message
    if isinstance(error, LimitExceededError) and error.retry_at:
        told["retry_at"] = error.retry_at.isoformat()
    return told


def restore_for_visitor(error: BaseException, told: dict[str, Any]) -> BaseException:
    """Give an error that has been rebuilt in another process what `for_visitor` said of it."""
    if isinstance(error, LimitExceededError | GuardrailError):
        error.message = told.get("message")
    if isinstance(error, LimitExceededError) and "retry_at" in told:
        error.retry_at = datetime.fromisoformat(told["retry_at"])
    return error
