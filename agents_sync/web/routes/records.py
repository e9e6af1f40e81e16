"""A stored conversation's status and history, as a browser may see them."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal

from agents_sync.conversations import InboxItem, StoredFile, ThreadStatus, is_under_way
from agents_sync.model import File, Message, ToolCall, ToolResult
from agents_sync.web.reveal import Reveal, covers, source_json
from agents_sync.web.sse.frames import Json

#: What became of a message that began no turn.
Delivery = Literal["steered", "queued", "stored"]

_STATUS = ("thread_id", "state", "run_id", "output", "taken_over_by")
_DETAILS = ("title", "request_id", "created_at", "updated_at")
_STORED = ("id", "time", "turn")
_FILE = ("digest", "name", "media_type", "size")


def status_json(status: ThreadStatus, pending: list[Json], *, detailed: bool) -> Json:
    data = {field: getattr(status, field) for field in _STATUS + (_DETAILS if detailed else ())}
    inbox = [
        {**item_json(item), "delivery": delivery_of(item, status)}
        for item in visitors_items(status)
    ]
    return {
        **data,
        "pending": pending,
        "inbox": inbox,
        **_if_set(cancel_reason=status.cancel_reason),
    }


def visitors_items(status: ThreadStatus) -> list[InboxItem]:
    """The waiting messages that a browser may know of. The others are the application's."""
    return [item for item in status.inbox if not (item.hidden or item.timed or item.by)]


def item_json(item: InboxItem) -> Json:
    return {"request_id": item.request_id, "text": item.text}


def delivery_of(item: InboxItem, status: ThreadStatus) -> Delivery:
    if item.kind == "append":
        return "stored"
    joins = item.kind == "steer" and is_under_way(status)
    return "steered" if joins else "queued"


def history_json(
    messages: Sequence[Message], reveal: Reveal, held: Collection[str], own_name: str
) -> list[Json]:
    """The messages that are not hidden. An agent in `held` shows only its checked answer."""
    shown: list[Json] = []
    for message in messages:
        if message.hidden:
            continue
        stored = {field: getattr(message, field) for field in _STORED}
        stored |= _if_set(ending=message.ending)
        if message.role == "tool":
            shown += [_result(result, reveal) | stored for result in message.tool_results]
            continue
        is_held, calls = message.agent in held, message.tool_calls
        others = _if_set(
            tool_calls=[_call(call, reveal) for call in calls],
            thinking=reveal.thinking and not is_held and message.thinking,
            agent=message.role == "assistant" and message.agent != own_name and message.agent,
            files=_files(message.files),
            sources=[] if is_held and calls else list(map(source_json, message.sources)),
            stopped=message.stopped,
            refused=message.refused,
            by=message.by,
            rating=message.rating,
        )
        text = "" if is_held and calls else message.text
        shown.append({"role": message.role, "text": text, **stored, **others})
    return shown


def shown_files(messages: Iterable[Message], reveal: Reveal) -> Iterator[StoredFile]:
    """The files that `history_json` lists."""
    for message in [each for each in messages if not each.hidden]:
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
    if covers(reveal.arguments, call.name) and (arguments := arguments_of(call)) is not None:
        data["arguments"] = arguments
    return data


def arguments_of(call: ToolCall) -> object:
    """The arguments as data, or `None` if the model wrote them badly."""
    try:
        return json.loads(call.arguments, parse_constant=str)
    except (ValueError, RecursionError):
        return None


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
