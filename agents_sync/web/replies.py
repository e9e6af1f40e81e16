"""Replies that any framework can send, and the errors that become HTTP refusals."""

import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from agents_sync import errors
from agents_sync._log import logger
from agents_sync.codec import encode


class StreamingBody(Protocol):
    """A body that is sent as it comes. The server iterates it once, and then closes it."""

    def __iter__(self) -> Iterator[bytes]: ...

    def __aiter__(self) -> AsyncIterator[bytes]: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes | StreamingBody = b""
    headers: Mapping[str, str] = field(default_factory=dict)


NO_CONTENT = Reply(204, headers={"Cache-Control": "no-store"})


def json_reply(data: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Reply:
    own = {
        "Content-Type": "application/json",
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
    }
    return Reply(status, encode(data).encode(), {**own, **(headers or {})})


class Refusal(Exception):
    """An HTTP error reply, as an exception. Its message goes to the browser."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.reply = json_reply({"error": code, "message": message}, status, headers)


class Refuse(Refusal):
    """Raise this in `authorize` to refuse a request. The visitor is shown `message`."""

    def __init__(self, message: object, status: int = 403) -> None:
        if type(status) is not int or not 400 <= status < 600:
            raise errors.ConfigurationError(
                f"Refuse takes a status from 400 to 599, not {status!r}."
            )
        super().__init__(status, "refused", str(message))


def forbidden() -> Refusal:
    return Refusal(403, "forbidden", "You may not use this thread. Sign in, or use another.")


def or_refusal(work: Callable[[], Reply]) -> Reply:
    """Call `work`, and turn a refusal into its reply. Other errors are left to the framework."""
    try:
        return work()
    except Refusal as refusal:
        return refusal.reply
    except errors.AgentsError as error:
        if known := _refusal_for(error):
            return known.reply
        raise


def is_refusal(error: Exception) -> bool:
    """Whether the error means that a request was refused, and not that its turn failed."""
    threads = errors.ThreadNotFoundError | errors.ThreadBusyError | errors.ThreadStateError
    others = errors.InputError | errors.TenantMismatchError | errors.StoreError
    return isinstance(error, threads | others | errors.LimitExceededError)


def _refusal_for(error: errors.AgentsError) -> Refusal | None:
    """The reply for an error, if it has one. It gets a new message, since its own may leak data."""
    match error:
        case errors.AnswerError():
            advice = "An answer does not fit what the thread waits for. See its status."
            return Refusal(400, "bad_answer", advice)
        case errors.InputError():
            return Refusal(400, "bad_request", _input_fault(error))
        case errors.TenantMismatchError():
            return forbidden()
        case errors.ThreadNotFoundError():
            return Refusal(404, "not_found", "There is no such thread. Start a turn on it first.")
        case errors.InboxFullError():
            return Refusal(429, "inbox_full", "Too many messages are waiting. Wait for an answer.")
        case errors.MovedOnError():
            return Refusal(409, "moved_on", "The thread has newer messages. Read them first.")
        case errors.TakenOverError():
            return Refusal(409, "taken_over", "A person is answering, so the agent does not run.")
        case errors.GuardrailError():  # A message that is to wait has no stream to say so.
            return Refusal(400, "blocked", error.message or "This message was blocked.")
        case errors.ThreadBusyError():
            return Refusal(409, "busy", "The thread has a run under way. Follow it, or cancel it.")
        case errors.ThreadStateError():
            logger.info("A request was refused: %s", error)
            return Refusal(
                409, "wrong_state", "The thread is in no state for that. See its status."
            )
        case errors.LimitExceededError():
            return _limit_reached(error)
        case errors.StoreError():
            logger.error("A request failed in the store", exc_info=error)
            advice = "The server cannot reach its store. Try again."
            return Refusal(503, "unavailable", advice, {"Retry-After": "1"})
    return None


def _limit_reached(error: errors.LimitExceededError) -> Refusal:
    """The 429 for a limit. The error's own text names the amounts, so it is not sent."""
    seconds = error.retry_at.timestamp() - time.time() if error.retry_at else 0
    message = error.message or "A usage limit has been reached. Try again later."
    return Refusal(429, "limit_reached", message, {"Retry-After": str(max(math.ceil(seconds), 1))})


def _input_fault(error: errors.InputError) -> str:
    from pydantic_core import ValidationError

    if error.__cause__ is None:
        return str(error)  # The library's own words, as about an id or a blank query.
    faults = error.__cause__.errors()[:10] if isinstance(error.__cause__, ValidationError) else []
    places = [f"{'.'.join(map(str, ['input', *each['loc']]))}: {each['type']}" for each in faults]
    return f"The input is not of the agent's type. {'; '.join(places)}".strip()
