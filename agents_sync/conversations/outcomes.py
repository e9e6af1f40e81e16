"""Rebuilding a turn's outcome from its head and its last event, since no outcome is stored."""

from typing import Any, cast

from agents_sync import events
from agents_sync.codec.typed import OutputCodec
from agents_sync.conversations.states import Head
from agents_sync.errors import (
    DeadlineExceededError,
    ErrorKind,
    GuardrailError,
    ProviderError,
    restore_for_visitor,
)
from agents_sync.events import DurableEvent, Outcome
from agents_sync.events.json_form import error_named


def stored_outcome(turn: Head, last_event: DurableEvent | None = None) -> Outcome:
    """The outcome of a turn's latest run. The output is JSON data, and an error has no message."""
    where: dict[str, Any] = {"agent_id": turn.agent_id, "run_id": turn.run_id}
    match turn.phase:
        case "completed":
            output, finish = OutputCodec.plain(turn.output), turn.finish_reason
            return events.Completed(
                output=output, usage=turn.usage, finish_reason=finish, sources=turn.sources, **where
            )
        case "suspended":
            return events.Suspended(pending=turn.pending, **where)
        case "stopped" | "shut_down" | "abandoned":
            reason = turn.cancel_reason or "requested"
            return events.Cancelled(partial_text=turn.stopped_text, cancel_reason=reason, **where)
    error = restore_for_visitor(_error(turn, last_event), turn.for_visitor or {})
    return events.Failed(cause=error, **where)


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
