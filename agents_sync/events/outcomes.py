"""How a stream ends, and the notices that it may carry."""

from dataclasses import field
from enum import StrEnum
from typing import Any, Generic, Literal, TypeAlias, TypeVar, final

from agents_sync.codec.plain import omitted_if
from agents_sync.errors import (
    DisconnectedError,
    RunCancelledError,
    RunSuspendedError,
)
from agents_sync.events.base import DurableEvent, Event, LiveEvent, Notice, Outcome
from agents_sync.events.source import Source
from agents_sync.events.usage import Usage
from agents_sync.frozen import frozen

OUT_co = TypeVar("OUT_co", covariant=True)

#: Why a run was cancelled: somebody asked, the process is stopping, or its reader left.
CancelReason = Literal["requested", "shutdown", "abandoned"]


@frozen(kw_only=True)
class Pending:
    """What a suspended run waits for: a tool's approval, or the reply to a `question`.

    `added` names the `arguments` whose values middleware set, and `edited` those that an earlier
    answer changed. `may_have_run` says that the call was approved before and was interrupted, so
    check whether it had its effect before you approve it again. After `expires_at`, a Unix time,
    it can no longer be answered.
    """

    id: str
    kind: Literal["approval", "question"]
    agent_id: str
    path: tuple[str, ...] = ()
    call_id: str | None = None
    tool_name: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    question: Any = None
    added: tuple[str, ...] = ()
    edited: tuple[str, ...] = ()
    may_have_run: bool = False
    expires_at: float | None = None


@final
@frozen(kw_only=True)
class Completed(Outcome, Generic[OUT_co]):
    """The turn ended with an `output`.

    `usage` covers the whole turn, earlier runs of it included. `sources` are what the output cites.
    """

    name = "agent.completed"
    output: OUT_co
    usage: Usage | None = None
    finish_reason: str = "stop"
    sources: tuple[Source, ...] = omitted_if(())


@final
@frozen(kw_only=True)
class Failed(Outcome):
    """The run ended with an exception, which is `cause`."""

    name = "agent.failed"
    cause: BaseException


@final
@frozen(kw_only=True)
class Suspended(Outcome):
    """The turn waits for answers to its `pending` items. Pass them to `resume`."""

    name = "agent.suspended"
    pending: tuple[Pending, ...]


@final
@frozen(kw_only=True)
class Cancelled(Outcome):
    """The run was stopped before it had an answer.

    `partial_text` is the text of the latest model call that had written any.
    """

    name = "agent.cancelled"
    partial_text: str = ""
    cancel_reason: CancelReason = "requested"


@frozen(kw_only=True)
class LiveGap(Notice):
    """Stands in the place of `dropped` live events for which the consumer had no room.

    It also stands for those that a relay lost. `dropped` is 0 if their number is unknown.
    """

    name = "agent.live_gap"
    dropped: int


class DisconnectReason(StrEnum):
    """Why a subscription ended early. It is the `reason` of `Disconnected`."""

    #: Too many durable events were waiting for the listener.
    LAGGING = "lagging"
    #: The listener raised.
    LISTENER_FAILED = "listener_failed"
    #: A read failed, or the store or the runtime was closed.
    REPLAY_FAILED = "replay_failed"
    #: Someone else created a conversation with that id, or it was reassigned.
    TENANT_MISMATCH = "tenant_mismatch"
    #: The conversation was deleted. A new one with that id numbers its events from 1.
    THREAD_DELETED = "thread_deleted"


@frozen(kw_only=True)
class Disconnected(Notice):
    """A subscription's last event. Subscribing again after `last_seq` loses nothing durable."""

    name = "agent.disconnected"
    last_seq: int
    reason: DisconnectReason
    error: BaseException | None = None


#: Anything in a session's stream. Matching `Completed` on it gives a typed output.
StreamEvent: TypeAlias = (
    LiveEvent | DurableEvent | Notice | Completed[OUT_co] | Failed | Suspended | Cancelled
)


def error_of(event: Event) -> BaseException | None:
    """The exception to raise for a stream's last event, or `None` if the run completed."""
    match event:
        case Failed(cause=cause):
            return cause
        case Cancelled(partial_text=text):
            return RunCancelledError("The run was cancelled.", partial_text=text)
        case Suspended(pending=pending):
            return RunSuspendedError(
                f"The run waits for {len(pending)} answer(s). See this error's `pending`, "
                "then call resume(thread_id, answers).",
                pending=pending,
            )
        case Disconnected(last_seq=last_seq, reason=reason):
            error = DisconnectedError(
                f"The subscription ended after event {last_seq}: {reason}.",
                last_seq=last_seq,
                reason=reason,
            )
            error.__cause__ = event.error
            return error
    return None
