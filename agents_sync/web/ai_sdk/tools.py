"""Tool calls as the SDK shows them, alike in a stream and in the history."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from agents_sync.codec import encode
from agents_sync.web.sse.frames import Frame, Json

#: The protocol has no questions, so each is a call of this tool, for the page to answer.
ASK = "ask"
FAILED = "The tool call failed."
WAITING = ("needs_approval", "asked")


class CallIds:
    """Gives each tool call a unique id for the SDK, although a model may use its own ids again."""

    def __init__(self, message_id: str, log: Iterable[Frame] = ()) -> None:
        """`log` has the turn's frames so far."""
        self._message_id = message_id
        self._ended: Counter[tuple[str, str]] = Counter()
        for data in (frame.data for frame in log):
            if data["type"] == "agent.tool_executed" and data["outcome"] not in WAITING:
                self.end(data["agent_id"], data["call_id"])

    def of(self, agent: str, call_id: str) -> str:
        """The id of the call that has yet to end."""
        key = encode([self._message_id, agent, call_id, self._ended[agent, call_id]])
        return hashlib.sha256(key.encode()).hexdigest()[:20]

    def end(self, agent: str, call_id: str) -> None:
        self._ended[agent, call_id] += 1


class StoredCall(NamedTuple):
    """A stored tool call, with its message and result in the form of the route `history`."""

    id: str
    message: Json
    call: Json
    result: Json | None


def stored_calls(message_id: str, messages: Sequence[Json], own_name: str) -> Iterator[StoredCall]:
    """The calls in one turn's messages."""
    ids = CallIds(message_id)
    for index, message in enumerate(messages):
        agent, results = message.get("agent", own_name), {}
        for later in messages[index + 1 : index + 1 + len(message.get("tool_calls", ()))]:
            if later["role"] != "tool":
                break
            results[later["call_id"]] = later
        for call in message.get("tool_calls", ()):
            call_id = call["call_id"]
            yield StoredCall(ids.of(agent, call_id), message, call, results.get(call_id))
            ids.end(agent, call_id)


def pending_call(item: Json, ids: CallIds) -> tuple[str, str, Json]:
    """The id, the tool's name and the input of the part that shows a pending item."""
    if item["kind"] == "question":
        return item["id"], ASK, {"question": item["question"]}
    return ids.of(item["agent_id"], item["call_id"]), item["tool_name"], item["arguments"]
