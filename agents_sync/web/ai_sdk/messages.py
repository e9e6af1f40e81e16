"""A thread's history as the SDK's `UIMessage`s, for the `messages` option of `useChat`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from agents_sync.web.ai_sdk.tools import FAILED, CallIds, StoredCall, pending_call, stored_calls
from agents_sync.web.ai_sdk.turns import answer_id
from agents_sync.web.sse.frames import Json

_STEP = {"type": "step-start"}


def query_message(id: str, query: Json, file_url: str | None) -> Json:
    """`file_url` is that of the route that serves the thread's files, if there is one."""
    files = [
        {
            "type": "file",
            "mediaType": file["media_type"],
            "url": f"{file_url}?digest={file['digest']}",
            **({"filename": file["name"]} if file["name"] else {}),
        }
        for file in (query.get("files", ()) if file_url else ())
    ]
    return {"id": id, "role": "user", "parts": [*files, {"type": "text", "text": query["text"]}]}


def answer_message(id: str, messages: Sequence[Json], own_name: str, *, is_typed: bool) -> Json:
    """All that followed the query `id`."""
    calls = list(stored_calls(id, messages, own_name))
    parts: list[Json] = []
    for message in messages:
        if message["role"] == "assistant":
            parts += [_STEP, *_texts(message)]
            parts += [_tool(call) for call in calls if call.message is message and call.result]
    last = messages[-1] if messages else {}
    if is_typed and last.get("text") and not last.keys() & {"tool_calls", "stopped"}:
        with suppress(ValueError, RecursionError):
            data = json.loads(last["text"], parse_constant=str)
            parts.append({"type": "data-output", "id": "output", "data": data})
    metadata = {"metadata": {"stopped": True}} if last.get("stopped") else {}
    return {"id": answer_id(id), "role": "assistant", "parts": parts, **metadata}


def with_pending(answer: Json, pending: list[Json], ids: CallIds) -> Json:
    parts = []
    for item in pending:
        id, name, input = pending_call(item, ids)
        part = {"type": f"tool-{name}", "toolCallId": id, "input": input}
        if item["kind"] == "approval":
            parts.append({**part, "state": "approval-requested", "approval": {"id": item["id"]}})
        else:
            parts.append({**part, "state": "input-available"})
    return {**answer, "parts": [*answer["parts"], *parts], "metadata": {"pending": pending}}


def _texts(message: Json) -> Iterator[Json]:
    for kind, field in (("reasoning", "thinking"), ("text", "text")):
        if message.get(field):
            yield {"type": kind, "text": message[field], "state": "done"}


def _tool(stored: StoredCall) -> Json:
    result = stored.result or {}
    part = {
        "type": f"tool-{stored.call['tool_name']}",
        "toolCallId": stored.id,
        "input": stored.call.get("arguments", {}),
        "providerExecuted": True,
    }
    if result.get("rejected"):
        return {**part, "state": "output-denied", "approval": {"id": stored.id, "approved": False}}
    if result["is_error"]:
        return {**part, "state": "output-error", "errorText": FAILED}
    return {**part, "state": "output-available", "output": result.get("result")}
