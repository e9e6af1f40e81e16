"""A turn's messages, as the conventions' attributes."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any

from agents_sync import events
from agents_sync.conversations.files import digest_of
from agents_sync.events import DurableEvent
from agents_sync.model import File, Message, Part, Text, Thinking, ToolCall, ToolResult
from agents_sync.runtime import Runtime

_READS = 5


def _part(part: Part) -> dict[str, Any]:
    match part:
        case Text():
            return {"type": "text", "content": part.text}
        case Thinking():
            return {"type": "reasoning", "content": part.text}
        case File():  # A trace never holds a file's bytes.
            return {
                "type": "file",
                "modality": "image" if part.is_image else "document",
                "file_id": digest_of(part),
                "name": part.name,
                "mime_type": part.media_type,
                "size": part.size,
            }
        case ToolResult():
            return {"type": "tool_call_response", "id": part.call_id, "response": part.content}
        case ToolCall():
            arguments: Any = part.arguments
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
            return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": arguments}


def _parts(message: Message) -> list[dict[str, Any]]:
    returned = [file for result in message.tool_results for file in result.files]
    return list(map(_part, [*message.content, *returned]))


def content_attributes(messages: Sequence[Message], finish_reason: str | None) -> dict[str, str]:
    """The input and output attributes. With a `finish_reason`, the last message is the output."""
    data = [{"role": each.role, "parts": _parts(each)} for each in messages]
    attributes = {}
    if data and finish_reason:
        answer = {**data.pop(), "finish_reason": finish_reason}
        attributes["gen_ai.output.messages"] = json.dumps([answer])
    if data:
        attributes["gen_ai.input.messages"] = json.dumps(data)
    return attributes


def stored_turn(
    runtime: Runtime, thread_id: str, owner: Mapping[str, Any], run: Sequence[DurableEvent]
) -> list[Message]:
    """The messages of a run's turn, or none if later turns make it uncertain which they are."""

    def rest_of_log() -> list[DurableEvent]:
        return runtime.events(thread_id, after_seq=run[-1].seq - 1, **owner)

    log = rest_of_log()
    for _ in range(_READS):  # Read again if an event was committed during the read.
        history = runtime.history(thread_id, **owner)
        before, log = log, rest_of_log()
        if log == before:
            break
    if log != before or log[:1] != [run[-1]] or not _shows_every_turn(log):
        return []
    turns: list[list[DurableEvent]] = [list(run)]
    for event in log[1:]:
        if isinstance(event, events.RunStarted):
            turns.append([])
        turns[-1].append(event)
    kept = list(map(_has_query, turns))
    stored = [list(messages) for _, messages in groupby(history, attrgetter("turn"))]
    if not kept[0] or None in kept or kept.count(True) > len(stored):
        return []
    turn, *later = stored[-kept.count(True) :]
    # A regeneration that failed began a run but left no turn, so the count can reach too far back.
    is_earlier = bool(later) and (later[0][0].time or math.inf) < run[-1].time
    return [] if is_earlier else turn


def _shows_every_turn(log: Sequence[DurableEvent]) -> bool:
    """Whether the log's runs match the history's turns.

    A rewind, an appended message or a turn that is still queued changes the history with no run.
    """
    taken_up = events.RunStarted | events.RunResumed | events.RunRecovered
    return not any(
        isinstance(event, events.ThreadRewound | events.MessageAppended)
        or (isinstance(event, events.RunQueued) and not isinstance(following, taken_up))
        for event, following in pairwise([*log, None])
    )


def _has_query(turn: Sequence[DurableEvent]) -> bool | None:
    """Whether a turn left its one user message in the history, if its events can tell."""
    # Without GuardrailBlocked, a GuardrailError came from a tool's own run, and the turn is kept.
    blocked = any(isinstance(event, events.GuardrailBlocked) for event in turn)
    for event in turn:
        match event:
            case events.RunFailed(error_type="GuardrailError") if blocked:
                return False
            case events.TaskFailed(task="input"):
                return False
    stopped = isinstance(turn[-1], events.RunCancelled | events.RunTimedOut)
    # Stopped with nothing done: either in an input guardrail, or in the first model call.
    return None if stopped and len(turn) <= 2 else True
