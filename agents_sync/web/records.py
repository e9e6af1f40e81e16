"""A stored thread's status and history, as a browser may see them."""

import json
from collections.abc import Collection, Sequence

from agents_sync.model import Message, ToolCall, ToolResult
from agents_sync.runtime.persistence.status import ThreadStatus
from agents_sync.web.frames import Json
from agents_sync.web.reveal import Reveal, covers, pending_json


def status_json(status: ThreadStatus, reveal: Reveal) -> Json:
    return {
        "thread_id": status.thread_id,
        "state": status.state,
        "run_id": status.run_id,
        "pending": [pending_json(item, reveal) for item in status.pending],
        "output": status.output,
    }


def history_json(messages: Sequence[Message], reveal: Reveal, held: Collection[str]) -> Json:
    """Of the agents in `held` it gives only what their streams do: an answer's text."""
    shown: list[Json] = []
    for message in messages:
        if message.role == "tool":
            shown += [_result(result, reveal) for result in message.tool_results]
            continue
        data: Json = {"role": message.role, "text": message.text}
        if message.tool_calls:
            data["tool_calls"] = [_call(call, reveal) for call in message.tool_calls]
            if message.agent in held:
                data["text"] = ""
        if reveal.thinking and message.thinking and message.agent not in held:
            data["thinking"] = message.thinking
        shown.append(data)
    return {"messages": shown}


def _call(call: ToolCall, reveal: Reveal) -> Json:
    data: Json = {"call_id": call.id, "tool_name": call.name}
    if covers(reveal.arguments, call.name):
        try:
            data["arguments"] = json.loads(call.arguments, parse_constant=str)
        except (ValueError, RecursionError):
            pass  # the model wrote them badly, and its result says so
    return data


def _result(result: ToolResult, reveal: Reveal) -> Json:
    data: Json = {
        "role": "tool",
        "call_id": result.call_id,
        "tool_name": result.name,
        "is_error": result.is_error,
    }
    if covers(reveal.results, result.name) and not result.is_error:
        data["result"] = result.content
    return data
