"""A stored thread's status and history, as a browser may see them."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence

from agents_sync.conversations import StoredFile, ThreadStatus
from agents_sync.model import File, Message, ToolCall, ToolResult
from agents_sync.web.reveal import Reveal, covers
from agents_sync.web.sse.frames import Json

_STATUS = ("thread_id", "state", "run_id", "output")
_DETAILS = ("title", "request_id", "created_at", "updated_at")
_FILE = ("digest", "name", "media_type", "size")


def status_json(status: ThreadStatus, pending: list[Json], *, detailed: bool) -> Json:
    data = {field: getattr(status, field) for field in _STATUS + (_DETAILS if detailed else ())}
    return {**data, "pending": pending, **_if_set(cancel_reason=status.cancel_reason)}


def history_json(
    messages: Sequence[Message], reveal: Reveal, held: Collection[str], own_name: str
) -> list[Json]:
    """Of the agents in `held` it gives only what their streams do: an answer's text."""
    shown: list[Json] = []
    for message in messages:
        if message.role == "tool":
            shown += [_result(result, reveal) for result in message.tool_results]
            continue
        is_held, calls = message.agent in held, message.tool_calls
        others = _if_set(
            tool_calls=[_call(call, reveal) for call in calls],
            thinking=reveal.thinking and not is_held and message.thinking,
            agent=message.role == "assistant" and message.agent != own_name and message.agent,
            files=_files(message.files),
            stopped=message.stopped,
            refused=message.refused,
        )
        text = "" if is_held and calls else message.text
        shown.append({"role": message.role, "text": text, **others})
    return shown


def shown_files(messages: Iterable[Message], reveal: Reveal) -> Iterator[StoredFile]:
    """The files that `history_json` lists."""
    for message in messages:
        results = [result for result in message.tool_results if _is_shown(result, reveal)]
        for file in (*message.files, *[file for result in results for file in result.files]):
            if isinstance(file, StoredFile):
                yield file


def _if_set(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _files(files: Iterable[File]) -> list[Json]:
    return [{field: getattr(file, field) for field in _FILE} for file in files]


def _is_shown(result: ToolResult, reveal: Reveal) -> bool:
    return covers(reveal.results, result.name) and not result.is_error


def _call(call: ToolCall, reveal: Reveal) -> Json:
    data: Json = {"call_id": call.id, "tool_name": call.name}
    if covers(reveal.arguments, call.name):
        try:
            data["arguments"] = json.loads(call.arguments, parse_constant=str)
        except (ValueError, RecursionError):
            pass  # The model wrote them badly, and its result says so.
    return data


def _result(result: ToolResult, reveal: Reveal) -> Json:
    data: Json = {
        "role": "tool",
        "call_id": result.call_id,
        "tool_name": result.name,
        "is_error": result.is_error,
    }
    outcome = result.outcome
    data |= _if_set(rejected=outcome == "rejected", unfinished=outcome in ("unfinished", "not_run"))
    if _is_shown(result, reveal):
        data |= {"result": result.data, **_if_set(files=_files(result.files))}
    return data
