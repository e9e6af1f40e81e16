"""A conversation's history as the SDK's `UIMessage`s, for the `messages` option of `useChat`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from agents_sync.web.ai_sdk.tools import FAILED, CallIds, StoredCall, pending_call, stored_calls
from agents_sync.web.ai_sdk.turns import answer_id
from agents_sync.web.sse.frames import Json

_STEP = {"type": "step-start"}


class TurnMessages(NamedTuple):
    """Converts one turn's messages from the form of the route `history` to the SDK's."""

    turn_id: str
    own_name: str
    #: The URL of the route that serves the conversation's files, if there is one.
    file_url: str | None
    is_typed: bool
    feedback: bool

    def of(self, messages: Sequence[Json]) -> list[Json]:
        """Convert the messages. All that the agent said between two people's becomes one."""
        calls = list(stored_calls(self.turn_id, messages, self.own_name))
        shown: list[Json] = []
        ids = {"user": self.turn_id, "agent": answer_id(self.turn_id)}
        for author, group in groupby(messages, _author):
            said = list(group)
            for some in [said] if author == "agent" else [[each] for each in said]:
                first, last = some[0], some[-1]
                is_steer = author == "user" and bool(shown)
                id = first["id"] if is_steer else ids.pop(author, first["id"])
                parts = self._query(first) if author == "user" else self._answer(some, calls)
                role = "user" if author == "user" else "assistant"
                metadata = metadata_of(last, feedback=self.feedback)
                message = {"id": id, "role": role, "parts": parts}
                shown.append({**message, "metadata": metadata} if metadata else message)
        return shown

    def _query(self, query: Json) -> list[Json]:
        files = [
            {
                "type": "file",
                "mediaType": file["media_type"],
                "url": f"{self.file_url}?digest={file['digest']}",
                **({"filename": file["name"]} if file["name"] else {}),
            }
            for file in (query.get("files", ()) if self.file_url else ())
        ]
        return [*files, {"type": "text", "text": query["text"]}]

    def _answer(self, messages: Sequence[Json], calls: Sequence[StoredCall]) -> list[Json]:
        parts: list[Json] = []
        for message in messages:
            if message["role"] == "assistant":
                parts += [_STEP, *_texts(message)]
                parts += [_tool(call) for call in calls if call.message is message and call.result]
        last = messages[-1]
        if self.is_typed and last.get("text") and not last.keys() & {"tool_calls", "ending", "by"}:
            with suppress(ValueError, RecursionError):
                data = json.loads(last["text"], parse_constant=str)
                parts.append({"type": "data-output", "id": "output", "data": data})
        has_ended = "ending" in last or not (last["role"] == "tool" or "tool_calls" in last)
        return [*parts, *source_parts(messages)] if has_ended else parts


def _author(message: Json) -> str:
    return "user" if message["role"] == "user" else "staff" if "by" in message else "agent"


def metadata_of(last: Json, *, feedback: bool) -> Json:
    """What a message's `metadata` says, given the last stored message in it."""
    metadata = {"by": last["by"]} if "by" in last else {}
    if ending := last.get("ending"):
        metadata |= {"stopped": True} if ending == "stopped" else {"ending": ending}
    if feedback and last.get("role") == "assistant":
        metadata |= {"message_id": last["id"], "rating": last.get("rating")}
    return metadata


def source_parts(messages: Sequence[Json]) -> Iterator[Json]:
    """The sources that an answer cites. The same form serves as a part and as a chunk."""
    cited = [source for message in messages for source in message.get("sources", ())]
    for id, source in {str(each["number"] or each["url"]): each for each in cited}.items():
        part = {"sourceId": id, "title": source["title"]}
        if source["url"]:
            yield {"type": "source-url", **part, "url": source["url"]}
        else:
            yield {"type": "source-document", **part, "mediaType": "text/plain"}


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
