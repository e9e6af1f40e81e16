"""Replies of Anthropic's Messages API."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from agents_sync.events import Usage
from agents_sync.model import (
    ArgumentsChunk,
    FinishReason,
    LlmChunk,
    Part,
    SearchFinishedChunk,
    SearchStartedChunk,
    Text,
    TextChunk,
    Thinking,
    ThinkingChunk,
)
from agents_sync.model.messages import RESULT_TOKENS
from agents_sync.model.web_search import SEARCH_NAME
from agents_sync.providers.decoder import (
    Decoder,
    PartialCall,
    arguments_text,
    count,
    source_in,
    string,
)
from agents_sync.providers.faults import Fault, reported
from agents_sync.providers.history import arguments_object
from agents_sync.providers.http.bodies import serialised

_REASONS: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
    "pause_turn": "pause",
}
# The kind of block that each delta belongs in, which also names the field with its text.
_DELTAS = {"text_delta": "text", "thinking_delta": "thinking"}


@dataclass(slots=True)
class _Block:
    kind: str
    start: dict[str, Any]
    pieces: list[str] = field(default_factory=list)
    signature: list[str] = field(default_factory=list)
    citations: list[dict[str, Any]] = field(default_factory=list)
    call: PartialCall | None = None
    #: Whether this is the first text after a search, and so begins a paragraph.
    follows_search: bool = False

    def whole(self) -> dict[str, Any]:
        """The block as it is sent back, with the input that was streamed."""
        text = "".join(self.pieces)
        return self.start | {"input": arguments_object(text) or {}} if text else self.start


class AnthropicDecoder(Decoder):
    """Decodes one reply.

    `unfinished` are earlier calls of the server's own tools, whose results begin this reply.
    """

    protocol = "anthropic"

    def __init__(self, server: str = "", unfinished: Iterable[dict[str, Any]] = ()) -> None:
        super().__init__(server)
        self._queries = {use["id"]: _query(use) for use in unfinished}
        self._has_searched = False  # Whether a search has come since the last text.
        self._blocks: list[_Block] = []
        self._by_index: dict[object, _Block] = {}
        self._counts: dict[str, Any] = {}

    def feed(self, frame: dict[str, Any]) -> Iterator[LlmChunk]:
        kind = frame.get("type")
        if kind == "content_block_delta":
            if chunk := self._delta(frame.get("index"), frame["delta"]):
                if self._has_searched and type(chunk) is TextChunk:
                    yield from self._new_paragraph(self._by_index[frame.get("index")])
                yield chunk
        elif kind == "content_block_start":
            yield from self._open(frame.get("index"), self.frames.as_written()["content_block"])
        elif kind == "content_block_stop":
            if block := self._by_index.get(frame.get("index")):
                yield from self._close(block)
        elif kind == "message_start":
            self.identify(frame["message"])
            self._count(frame["message"].get("usage"))
        elif kind == "message_delta":
            self._count(frame.get("usage"))
            self._stop(frame.get("delta") or {})
        elif kind == "message_stop":
            self.reason, self.ended = self.reason or "stop", True
        elif kind == "error" or frame.get("error"):
            raise reported(frame)
        elif kind == "message":  # The whole reply at once.
            self._count(frame.get("usage"))
            self.identify(frame)
            self._stop(frame)
            self.reason = self.reason or "stop"
            content = self.frames.as_written()["content"] or ()  # Ollama may send null.
            for index, start in enumerate(content):
                yield from self._open(index, start)
                yield from self._close(self._blocks[-1])

    def _open(self, index: object, start: dict[str, Any]) -> Iterator[LlmChunk]:
        block = self._add(index, start)
        if block.kind == "tool_use":
            block.call = PartialCall(name=string(start.get("name")), pieces=block.pieces)
            yield self.start(block.call, start.get("id"))
        elif block.kind in ("text", "thinking") and (text := string(start.get(block.kind))):
            block.pieces.append(text)
            if self._has_searched and block.kind == "text":
                yield from self._new_paragraph(block)
            yield TextChunk(text) if block.kind == "text" else ThinkingChunk(text)
        elif block.kind == "web_search_tool_result":
            self._has_searched = True
            yield self._search_result(string(start["tool_use_id"]), start["content"])
        for citation in start.get("citations") or ():
            self._cite(block, citation)

    def _new_paragraph(self, block: _Block) -> Iterator[LlmChunk]:
        """Put a blank line between the texts before and after a search. Claude writes none."""
        self._has_searched = False
        if any(each.kind == "text" and each.pieces for each in self._blocks if each is not block):
            block.follows_search = True
            yield TextChunk("\n\n")

    def _search_result(self, search_id: str, content: Any) -> SearchFinishedChunk:
        query = self._queries.get(search_id, "")
        if isinstance(content, dict):  # A search that failed still has status 200.
            return SearchFinishedChunk(search_id, query, error=string(content["error_code"]))
        return SearchFinishedChunk(search_id, query, tuple(filter(None, map(source_in, content))))

    def _cite(self, block: _Block, citation: dict[str, Any]) -> None:
        if citation.get("type") == "web_search_result_location":
            block.citations.append(citation)
            self.cite(citation)

    def _add(self, index: object, start: dict[str, Any]) -> _Block:
        block = self._by_index[index] = _Block(string(start["type"]), start)
        self._blocks.append(block)
        return block

    def _delta(self, index: object, delta: dict[str, Any]) -> LlmChunk | None:
        kind = delta["type"]
        if name := _DELTAS.get(kind):
            block = self._by_index.get(index)
            if block is None or block.kind != name:  # Some imitators start no block.
                block = self._add(index, {"type": name})
            if text := string(delta.get(name)):
                block.pieces.append(text)
                return TextChunk(text) if name == "text" else ThinkingChunk(text)
        elif kind == "citations_delta":
            self._cite(self._by_index[index], delta["citation"])
        elif kind == "signature_delta":
            self._by_index[index].signature.append(string(delta.get("signature")))
        elif kind == "input_json_delta" and (text := string(delta.get("partial_json"))):
            block = self._by_index[index]
            if block.kind in ("text", "thinking"):
                raise TypeError(f"tool input in a {block.kind} block")
            block.pieces.append(text)
            if block.call:
                return ArgumentsChunk(block.call.id, text)
        return None

    def _close(self, block: _Block) -> Iterator[LlmChunk]:
        if block.call and not block.pieces and block.start.get("input"):
            block.pieces.append(arguments_text(block.start["input"]))
            yield ArgumentsChunk(block.call.id, block.pieces[0])
        elif block.kind == "server_tool_use" and block.start.get("name") == SEARCH_NAME:
            search_id = string(block.start["id"])
            if search_id not in self._queries:
                self._queries[search_id] = _query(block.whole())
                yield SearchStartedChunk(search_id, self._queries[search_id])

    def _stop(self, fields: dict[str, Any]) -> None:
        reason = fields.get("stop_reason")
        if details := fields.get("stop_details"):
            said = [string(details.get(name)) for name in ("category", "explanation")]
            self.detail = ": ".join(filter(None, said))
        if reason == "schema_enforcement_failed":
            what = "could not make its reply fit the schema"
            raise Fault(what, reason, "Try again, or simplify the type.", retryable=True)
        if reason:
            self.reason = _REASONS.get(reason, "stop")

    def _count(self, usage: dict[str, Any] | None) -> None:
        if not usage:
            return
        counts = self._counts
        counts.update({name: value for name, value in usage.items() if value is not None})
        # The totals leave out the tokens of Claude's own compaction, which are billed too.
        passes = [counts, *[p for p in counts.get("iterations", ()) if p["type"] == "compaction"]]

        def total(name: str) -> int:
            return sum([count(each.get(name)) for each in passes])

        cached, written = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
        self.usage = Usage(
            total("input_tokens") + written + cached,
            total("output_tokens"),
            cached,
            count((counts.get("output_tokens_details") or {}).get("thinking_tokens")),
            written,
            web_searches=count((counts.get("server_tool_use") or {}).get("web_search_requests")),
        )

    def flush(self) -> Iterator[LlmChunk]:
        for block in self._blocks:
            yield from self._close(block)

    def content(self) -> Iterator[Part]:
        for block in self._blocks:
            text = "".join(block.pieces)
            if block.call:
                yield block.call.whole()
            elif block.kind == "text":
                cited = self._own({"citations": block.citations}) if block.citations else None
                yield from [Text("\n\n")] if block.follows_search else []
                yield from [Text(text, provider_data=cited)] if text else []
            elif block.kind == "thinking":
                signature = "".join(block.signature) or string(block.start.get("signature"))
                yield Thinking(text, self._own({"signature": signature}) if signature else None)
            else:  # Redacted thinking or a server-side tool, kept only to be sent back.
                data = self._own({"block": block.whole()})
                if "tool_use_id" in block.start:
                    data[RESULT_TOKENS] = len(serialised(block.start)) // 4
                yield Thinking("", data)


def _query(use: dict[str, Any]) -> str:
    return string((use.get("input") or {}).get("query"))
