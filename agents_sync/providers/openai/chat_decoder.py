"""Chat Completions replies, as OpenAI and its many imitators send them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from agents_sync.events import Usage
from agents_sync.model import (
    ArgumentsChunk,
    FinishReason,
    LlmChunk,
    Part,
    Text,
    TextChunk,
    Thinking,
    ThinkingChunk,
)
from agents_sync.providers.decoder import (
    Decoder,
    PartialCall,
    arguments_text,
    count,
    string,
    usage_from,
)
from agents_sync.providers.faults import Fault, malformed, reported
from agents_sync.providers.history import arguments_object

# Beside OpenAI's own reasons, these are the ones that Gemini, Mistral and gateways pass on.
_REASONS: dict[str, FinishReason] = {
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "content_filter": "content_filter",
    "content_filtered": "content_filter",
    "guardrail_intervened": "content_filter",
    "safety": "content_filter",
    "recitation": "content_filter",
    "prohibited_content": "content_filter",
    "refusal": "refusal",
}
_FAILURES = (
    "error",
    "abort",
    "insufficient_system_resource",
    "function_call_filter",
    "malformed_function_call",
)
_STREAMED_DETAILS = ("text", "summary")


@dataclass(slots=True, eq=False, repr=False)
class _Call(PartialCall):
    wire_id: Any = None
    renamed: bool = False  # Its name came again, and no arguments since.
    checks_left: int = 8  # Bounds the parsing in `is_complete`, which keeps time linear.

    def is_complete(self) -> bool:
        if not (self.checks_left and self.pieces and self.pieces[-1].rstrip().endswith("}")):
            return False
        complete = arguments_object("".join(self.pieces)) is not None
        self.checks_left -= not complete
        return complete


class OpenAIDecoder(Decoder):
    protocol = "openai"

    def __init__(self, server: str = "") -> None:
        super().__init__(server)
        self._answered = False
        self._refused = False
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._thinking_field = ""
        self._details: dict[object, dict[str, Any]] = {}
        self._order: list[_Call] = []
        self._by_index: dict[object, _Call] = {}  # The latest call at each index.
        self._by_id: dict[object, _Call] = {}
        self._loose_extra: Any = None

    def feed(self, frame: dict[str, Any]) -> Iterator[LlmChunk]:
        choices: Any = frame.get("choices")
        if frame.get("error") or (choices is None and frame.get("message")):
            raise reported(frame)
        if usage := frame.get("usage") or ("x_groq" in frame and _groq_usage(frame)):
            self.usage = _usage(usage)
        for choice in choices or ():
            if choice.get("index"):  # A further alternative, asked for with `n`.
                continue
            if not self._answered:
                self._answered = True
                self.identify(frame)
            if delta := choice.get("delta") or choice.get("message"):
                text = delta.get("content")
                if type(text) is not str or len(delta) > 1:
                    if "tool_calls" in delta and _has_object_arguments(delta):
                        written = self.frames.as_written()["choices"][choices.index(choice)]
                        delta = written.get("delta") or written["message"]
                    yield from self._delta(delta)
                elif text:  # Nearly every frame of a reply is this.
                    self._text.append(text)
                    yield TextChunk(text)
            if choice.get("error"):
                raise reported(choice)
            if reason := choice.get("finish_reason"):
                self._stop(string(reason))
            elif "message" in choice and "delta" not in choice:
                self.reason = "stop"

    def _stop(self, reason: str) -> None:
        name, _, detail = reason.partition(":")  # As in "content_filter: RECITATION".
        name = name.strip().lower()
        if name in _FAILURES:
            raise Fault("gave up on its reply", reason, "Try again.", retryable=True)
        if self.reason in (None, "stop"):  # Some gateways follow any reason with a "stop".
            self.reason, self.detail = _REASONS.get(name, "stop"), detail.strip()

    def recover(self, fault: Fault) -> Iterator[LlmChunk]:
        """Turn Groq's error about a bad tool call or bad JSON back into the reply that it quotes.

        The agent's own checks then tell the model what was wrong.
        """
        code, written = fault.fields.get("code"), fault.fields.get("failed_generation")
        if code not in ("tool_use_failed", "json_validate_failed"):
            raise fault
        written = written if isinstance(written, str) else ""
        call = arguments_object(written) or {}
        if code == "json_validate_failed" and written:
            yield from [] if self._text else [self._say(written)]
        elif code == "tool_use_failed" and call.get("name") and "arguments" in call:
            yield from self._fragment({"function": call})
        else:
            fault.retryable = True
            raise fault
        self.reason = "stop"

    def finish(self) -> Iterator[LlmChunk]:
        if self.ended and not self._answered:
            raise malformed("an end marker with no reply before it")
        if self.ended or self.reason:
            self.reason = "refusal" if self._refused else self.reason or "stop"
        return super().finish()

    def _delta(self, delta: dict[str, Any]) -> Iterator[LlmChunk]:
        details = delta.get("reasoning_details")
        detailed = "".join([self._merge_detail(detail) for detail in details]) if details else ""
        # Where several of these come together, they repeat one text.
        field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if thought := string(delta.get(field)) or detailed:
            yield self._think(thought, field)
        content = delta.get("content")
        if isinstance(content, list):
            yield from self._parts(content)
        elif text := string(content):
            yield self._say(text)
        if refusal := delta.get("refusal"):
            self._refused = True
            yield self._say(string(refusal))
        for fragment in delta.get("tool_calls") or ():
            yield from self._fragment(fragment)
        if legacy := delta.get("function_call"):
            yield from self._fragment({"function": legacy})
        self._loose_extra = delta.get("extra_content") or self._loose_extra

    def _parts(self, parts: list[Any]) -> Iterator[LlmChunk]:
        for part in parts:
            if part.get("type") == "thinking":
                inner = part.get("thinking")
                if isinstance(inner, list):
                    inner = "".join([string(piece.get("text")) for piece in inner])
                if thought := string(inner):
                    yield self._think(thought, "content")
            elif text := string(part.get("text")):
                yield self._say(text)

    def _say(self, text: str) -> TextChunk:
        self._text.append(text)
        return TextChunk(text)

    def _think(self, text: str, field: str) -> ThinkingChunk:
        self._thinking.append(text)
        self._thinking_field = field
        return ThinkingChunk(text)

    def _merge_detail(self, detail: dict[str, Any]) -> str:
        """Add a piece of OpenRouter's `reasoning_details`, and return its readable text."""
        # Encrypted items come whole, and may share an index.
        key = object() if detail.get("data") else (detail.get("index"), detail.get("type"))
        merged = self._details.setdefault(key, {})
        for name, value in detail.items():
            if name in _STREAMED_DETAILS:
                merged.setdefault(name, []).append(string(value))
            elif value or name not in merged:
                merged[name] = value
        return string(detail.get("text") or detail.get("summary"))

    def _fragment(self, fragment: dict[str, Any]) -> Iterator[LlmChunk]:
        function = fragment.get("function") or {}
        index, wire_id = fragment.get("index"), fragment.get("id") or None
        name, text = string(function.get("name")), arguments_text(function.get("arguments"))
        extra = fragment.get("extra_content")
        if not (name or text or wire_id) and index not in self._by_index:
            self._loose_extra = extra or self._loose_extra
            return
        call = self._continued(index, wire_id, name)
        if call and (name or call.renamed) and text.startswith("{") and call.is_complete():
            if wire_id and wire_id == call.wire_id and text == "".join(call.pieces):
                text = ""  # The same call, sent once more.
            else:
                name, call = name or call.name, None
        if call is None:
            call = _Call()
            self._order.append(call)
        call.wire_id = call.wire_id or wire_id
        call.renamed = bool(name and call.pieces and not text)
        if index is not None:
            self._by_index[index] = call
        if wire_id:
            self._by_id[index, wire_id] = self._by_id[None, wire_id] = call
        if extra:
            call.provider_data = self._own({"extra_content": extra})
        if text:
            call.pieces.append(text)
            if call.id:
                yield ArgumentsChunk(call.id, text)
        if name and not call.id:
            call.name = name
            yield from self._announce(call)

    def _continued(self, index: Any, wire_id: Any, name: str) -> _Call | None:
        """The call that a fragment adds to. Neither its index nor its id can be relied on."""
        call = self._by_id.get((index, wire_id))
        if call is None and not name:
            call = self._by_id.get((None, wire_id))
        if call is None:
            latest = self._order[-1] if self._order else None
            call = latest if index is None else self._by_index.get(index)
            if call and name and wire_id and call.wire_id and call.name:
                return None
        return None if call and name and call.name not in ("", name) else call

    def _announce(self, call: _Call) -> Iterator[LlmChunk]:
        yield self.start(call, call.wire_id)
        for piece in call.pieces:
            yield ArgumentsChunk(call.id, piece)

    def flush(self) -> Iterator[LlmChunk]:
        for call in self._order:
            if call.pieces and not call.id:  # Never named: the model will be told so.
                yield from self._announce(call)
        if self._loose_extra and self._order and not self._order[0].provider_data:
            self._order[0].provider_data = self._own({"extra_content": self._loose_extra})

    def content(self) -> Iterator[Part]:
        if self._thinking or self._details:
            details = [
                {k: "".join(v) if k in _STREAMED_DETAILS else v for k, v in detail.items()}
                for detail in self._details.values()
            ]
            resend = {"details": details} if details else {"field": self._thinking_field}
            yield Thinking("".join(self._thinking), self._own(resend))
        if self._text:
            yield Text("".join(self._text))
        yield from [call.whole() for call in self._order if call.id]


def _has_object_arguments(delta: dict[str, Any]) -> bool:
    functions = [fragment.get("function") or {} for fragment in delta["tool_calls"] or ()]
    return any(isinstance(function.get("arguments"), dict) for function in functions)


def _groq_usage(frame: dict[str, Any]) -> Any:
    return (frame["x_groq"] or {}).get("usage")


def _usage(usage: dict[str, Any]) -> Usage:
    hits, misses = usage.get("prompt_cache_hit_tokens"), usage.get("prompt_cache_miss_tokens")
    cache = usage.get("prompt_tokens_details") or {}
    prompt = count(usage.get("prompt_tokens")) or count(hits) + count(misses)
    completion = count(usage.get("completion_tokens"))
    reasoning = count((usage.get("completion_tokens_details") or {}).get("reasoning_tokens"))
    # Gemini counts thinking in the total only.
    unlisted = max(count(usage.get("total_tokens")) - prompt - completion, 0) if prompt else 0
    return usage_from(
        prompt,
        completion + unlisted,
        count(cache.get("cached_tokens") or hits),
        reasoning or unlisted,
        count(cache.get("cache_write_tokens")),
    )
