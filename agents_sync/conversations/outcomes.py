"""Outcomes are never stored. Each gives a durable event, and is rebuilt from that and the head."""

from typing import Any, cast

from agents_sync import events
from agents_sync.conversations.records import Head
from agents_sync.errors import DeadlineExceededError, ErrorKind, GuardrailError, ProviderError
from agents_sync.events import DurableEvent, Outcome
from agents_sync.events.json_form import error_named


def ending_event(outcome: Outcome, deadline: BaseException | None) -> events.RunEnded:
    """`deadline` is the run's own time-out. Another run's is a failure like any other."""
    match outcome:
        case events.Completed():
            return events.RunCompleted()
        case events.Suspended():
            return events.RunSuspended()
        case events.Failed(cause=cause) if cause is deadline:
            return events.RunTimedOut()
        case events.Failed(cause=cause):
            kind = cause.kind if isinstance(cause, ProviderError) else None
            return events.RunFailed(error_type=type(cause).__name__, error_kind=kind)
    return events.RunCancelled()


def stored_outcome(turn: Head, last_event: DurableEvent | None = None) -> Outcome:
    """The output is JSON data. An error has its type, but not its message."""
    where: dict[str, Any] = {"agent_id": turn.agent_id, "run_id": turn.run_id}
    match turn.state:
        case "completed":
            output, finish = turn.output["value"], turn.finish_reason
            return events.Completed(output=output, usage=turn.usage, finish_reason=finish, **where)
        case "suspended":
            return events.Suspended(pending=turn.pending, **where)
        case "cancelled":
            reason = turn.cancel_reason or "requested"
            return events.Cancelled(partial_text=turn.stopped_text, cancel_reason=reason, **where)
    return events.Failed(cause=_error(turn, last_event), **where)


def _error(turn: Head, last_event: DurableEvent | None) -> BaseException:
    if turn.blocked_by:
        guardrail, phase = turn.blocked_by
        message = f"Guardrail {guardrail!r} blocked the {phase} of this turn."
        return GuardrailError(message, guardrail=guardrail, phase=phase)
    match last_event:
        case events.RunTimedOut():
            return DeadlineExceededError("The run took longer than its timeout.")
        case events.RunFailed(error_kind=str(kind)):
            message = f"The provider failed the call ({kind}). The run's own process logged why."
            return ProviderError(message, kind=cast(ErrorKind, kind))
        case events.RunFailed(error_type=name):
            return error_named(name, f"The run failed with {name}. Its own process logged why.")
    return error_named("Interrupted", "The run's process died, or lost its claim. Recover it.")
