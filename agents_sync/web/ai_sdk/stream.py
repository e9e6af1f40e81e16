"""One turn's frames as the chunks of the SDK's UI message stream.

Only frames and revealed history come in, so `Reveal` holds here too. What no live frame has
shown, as on another process, is taken from the history when its durable frame comes.
"""

from collections.abc import Callable, Collection, Iterator, Sequence

from agents_sync.codec import encode
from agents_sync.web.ai_sdk.messages import metadata_of, source_parts
from agents_sync.web.ai_sdk.texts import Texts
from agents_sync.web.ai_sdk.tools import (
    FAILED,
    WAITING,
    CallIds,
    StoredCall,
    pending_call,
    stored_calls,
)
from agents_sync.web.ai_sdk.turns import answer_id
from agents_sync.web.sse.frames import Encoder, Frame, Json, server_sent

_DONE = "data: [DONE]\n\n"
_READING = {
    f"agent.{kind}"
    for kind in ("tool_call_ready", "tool_executed", "completed", "cancelled", "failed")
}
_FAILURES = {
    "GuardrailError": "This message or its answer was blocked.",
    "LimitExceededError": "A usage limit has been reached. Try again later.",
    "DeadlineExceededError": "The answer took too long. Try again.",
}


class MessageEncoder(Encoder):
    """Encodes one turn as one of the SDK's messages.

    `history` gives the turn's messages so far, and the `earlier` frames are sent first. When a turn
    resumes, the browser goes on with the message that it has. Then `shown` are the tool calls in
    that message, and `ids` has counted those that have ended.
    """

    def __init__(
        self,
        message_id: str,
        history: Callable[[], list[Json]],
        own_name: str,
        earlier: Sequence[Frame] = (),
        ids: CallIds | None = None,
        shown: Collection[str] = (),
        feedback: bool = False,
    ) -> None:
        self._message_id = message_id
        self._history = history
        self._own_name = own_name
        self._earlier = earlier
        self._ids = ids or CallIds(message_id)
        self._shown = set(shown)
        self._feedback = feedback
        self._texts = Texts()
        self._started = self._over = False
        #: Calls that this stream has shown, and that have no output yet.
        self._open: set[str] = set()
        #: By task, the frame with a call's result. Its durable frame says how the call ended.
        self._results: dict[str, Json] = {}
        #: The agents whose latest reply with tool calls was not streamed.
        self._unstreamed: set[str] = set()
        self._stored: dict[str, StoredCall] = {}

    def blocks(self, frames: Sequence[Frame]) -> bool:
        return bool(self._earlier) or any(frame.data["type"] in _READING for frame in frames)

    def encode(self, frames: Sequence[Frame]) -> bytes:
        chunks: list[Json] = []
        if not self._started:
            self._started = True
            start = {"type": "start", "messageId": answer_id(self._message_id)}
            chunks = [{**start, "messageMetadata": {"pending": []}} if self._shown else start]
            frames, self._earlier = [*self._earlier, *frames], ()
        for frame in frames:
            data = frame.data
            chunks += self._chunks({**data, "text": "".join(frame.texts)} if frame.texts else data)
        return "".join([*map(server_sent, chunks), _DONE if self._over else ""]).encode()

    def _chunks(self, data: Json) -> Iterator[Json]:
        texts = self._texts
        match data["type"].removeprefix("agent."), data:
            case _, {"payload": payload}:
                yield {"type": f"data-{data['type']}", "data": payload, "transient": True}
            case "token", _:
                yield from texts.add(data["task_id"], "text", data["text"])
            case "thinking_delta", _:
                yield from texts.add(data["task_id"], "reasoning", data["text"])
            case "partial_output", _:
                yield _output(data["output"])
            case "model_call_started", _:
                yield from texts.close(data["task_id"], discard=True)
                yield from self._new_step()
                texts.begin(data["task_id"])
            case "model_call_completed", _:
                streamed = texts.complete(data["task_id"])
                if data["tool_calls"]:
                    yield from texts.close(data["task_id"])
                    self._unstreamed -= {data["agent_id"]}
                    self._unstreamed |= set() if streamed else {data["agent_id"]}
            case (("live_gap" | "run_recovered"), _):
                yield from texts.discard_unfinished()
            case "tool_call_ready", _:
                yield from self._show_call(data, data.get("arguments", {}))
            case "tool_call_finished", _:
                self._results[data["task_id"]] = data
            case "tool_executed", _:
                yield from self._executed(data)
            case (("completed" | "suspended" | "cancelled" | "failed" | "disconnected") as kind, _):
                self._over = True
                yield from getattr(self, f"_{kind}")(data)

    def _new_step(self) -> Iterator[Json]:
        """Begin a step, unless a call is open. The SDK can change a call only within its step."""
        if not self._open:
            yield from self._texts.new_step()

    # Tool calls

    def _stored_call(self, id: str, *, ended: bool = False) -> StoredCall | None:
        known = self._stored.get(id)
        if known is None or (ended and known.result is None):
            calls = stored_calls(self._message_id, self._history(), self._own_name)
            self._stored = {call.id: call for call in calls}
        return self._stored.get(id)

    def _show_call(self, data: Json, input: Json) -> Iterator[Json]:
        agent = data["agent_id"]
        id = self._ids.of(agent, data["call_id"])
        if agent in self._unstreamed and (stored := self._stored_call(id)):
            self._unstreamed.remove(agent)
            yield from self._new_step()
            yield from self._whole(stored.message)
        if id not in self._shown:
            self._shown.add(id)
            self._open.add(id)
            yield _call(id, data["tool_name"], input, is_ours=True)

    def _whole(self, message: Json) -> Iterator[Json]:
        yield from self._texts.whole("reasoning", message.get("thinking", ""))
        yield from self._texts.whole("text", message["text"])

    def _executed(self, data: Json) -> Iterator[Json]:
        agent, call_id, outcome = data["agent_id"], data["call_id"], data["outcome"]
        id, ended = self._ids.of(agent, call_id), outcome not in WAITING
        result = self._results.pop(data["task_id"], None)
        is_complete = id in self._shown and (result or not ended)
        stored = None if is_complete else self._stored_call(id, ended=ended)
        # A subagent's calls are in no history and have no live frames, and are not shown.
        if stored or result:
            yield from self._show_call(data, stored.call.get("arguments", {}) if stored else {})
        if not ended:
            return
        self._ids.end(agent, call_id)
        self._open.discard(id)
        if id not in self._shown:
            return
        if outcome == "rejected":
            yield {"type": "tool-output-denied", "toolCallId": id}
        elif outcome == "succeeded":
            output = (result or (stored and stored.result) or {}).get("result")
            yield {"type": "tool-output-available", "toolCallId": id, "output": output}
        else:
            yield _failure(id, FAILED)

    # Outcomes

    def _said(self) -> tuple[Json, Iterator[Json]]:
        """The turn's last message so far, unless that is a person's, and the turn's sources."""
        said = [each for each in self._history() if "by" not in each]
        return said[-1] if said and said[-1]["role"] != "user" else {}, source_parts(said)

    def _metadata(self, last: Json) -> Iterator[Json]:
        if metadata := metadata_of(last, feedback=self._feedback):
            yield {"type": "message-metadata", "messageMetadata": metadata}

    def _completed(self, data: Json) -> Iterator[Json]:
        output, streamed = data["output"], self._texts.open_texts
        is_text, (last, sources) = isinstance(output, str), self._said()
        if output.strip() not in streamed if is_text else not streamed:
            yield from self._texts.finish(discard=True)
            yield from self._texts.new_step()
            yield from self._whole({**last, "text": output if is_text else encode(output)})
        if not is_text:
            yield _output(output)
        yield from sources
        yield from self._texts.finish()
        yield from self._metadata(last)
        reason = data["finish_reason"]
        yield {
            "type": "finish",
            "finishReason": reason if reason in ("stop", "length") else "other",
        }

    def _suspended(self, data: Json) -> Iterator[Json]:
        pending = data["pending"]
        calls = [pending_call(item, self._ids) for item in pending]
        # The SDK sends answers once its last step has no open call, such as one to a subagent.
        if self._shown.isdisjoint([id for id, _, _ in calls]):
            yield from self._texts.new_step()
        for item, (id, name, input) in zip(pending, calls, strict=True):
            yield _call(id, name, input, is_ours=False)
            if item["kind"] == "approval":
                yield {"type": "tool-approval-request", "approvalId": item["id"], "toolCallId": id}
        yield from self._texts.finish()
        metadata = {"pending": pending}
        yield {"type": "finish", "finishReason": "tool-calls", "messageMetadata": metadata}

    def _cancelled(self, data: Json) -> Iterator[Json]:
        streamed = self._texts.open_texts
        yield from self._give_up()
        yield from self._texts.new_step()  # Or else the SDK may send the last step's answers.
        last, sources = self._said()
        if last.get("stopped") and not streamed:
            yield from self._whole(last)
        yield from sources
        yield from self._metadata({**last, "ending": "stopped"})
        yield {"type": "abort", "reason": data["cancel_reason"]}

    def _failed(self, data: Json) -> Iterator[Json]:
        error, (last, sources), streamed = data["error_type"], self._said(), self._texts.open_texts
        # The history keeps text that was read before the answer broke off, and so does the page.
        kept = last.get("text", "").strip() if "ending" in last and "tool_calls" not in last else ""
        yield from self._give_up(discard=kept not in streamed)
        if kept and kept not in streamed:
            yield from self._whole(last)
        if "ending" in last:
            yield from sources
            yield from self._metadata(last)
        kind = {"error_kind": data["error_kind"]} if "error_kind" in data else {}
        text = data.get("message") or _FAILURES.get(error, "The answer failed. Try again.")
        yield _error(error, text, **kind)

    def _disconnected(self, data: Json) -> Iterator[Json]:
        yield from self._texts.finish()
        yield _error(data["reason"], "The server lost track of the answer. Load the chat again.")

    def _give_up(self, *, discard: bool = False) -> Iterator[Json]:
        yield from [_failure(id, "The tool call did not finish.") for id in sorted(self._open)]
        yield from self._texts.finish(discard=discard)


class QueuedEncoder(MessageEncoder):
    """Encodes the turn of a queued message. If that never comes, it adds no message to the page."""

    _announced = False

    def encode(self, frames: Sequence[Frame]) -> bytes:
        opening, self._announced = "" if self._announced else _delivery("queued"), True
        if not (frames or self._started):
            return opening.encode()
        if not self._started and frames[0].data["type"] == "agent.failed" and not frames[0].cursor:
            return f"{opening}{_DONE}".encode()  # No run failed: there was none to follow.
        return opening.encode() + super().encode(frames)


def delivery_stream(delivery: str) -> bytes:
    """The whole reply to a message that began no turn. It adds no message to the page."""
    return f"{_delivery(delivery)}{_DONE}".encode()


def _delivery(delivery: str) -> str:
    return server_sent({"type": "data-delivery", "data": delivery, "transient": True})


def _call(id: str, name: str, input: Json, *, is_ours: bool) -> Json:
    """A tool call's chunk. The page must answer it, unless it is marked as the provider's."""
    call = {"toolCallId": id, "toolName": name, "input": input, "providerExecuted": is_ours}
    return {"type": "tool-input-available", **call}


def _failure(id: str, text: str) -> Json:
    return {"type": "tool-output-error", "toolCallId": id, "errorText": text}


def _output(data: object) -> Json:
    return {"type": "data-output", "id": "output", "data": data}


def _error(code: str, message: str, **more: str) -> Json:
    """An error's chunk. Its text has the form of a refusal's body, so a page handles both alike."""
    return {"type": "error", "errorText": encode({"error": code, "message": message, **more})}
