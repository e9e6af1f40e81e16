"""Replies of OpenAI's Responses API.

A reply is a list of items: reasoning, messages and calls. A message whose phase is "commentary"
is a remark on the way to the answer. It is given as thinking, so it never becomes the answer.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from agents_sync.events import Usage
from agents_sync.model import (
    ArgumentsChunk,
    LlmChunk,
    Part,
    SearchFinishedChunk,
    SearchStartedChunk,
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
    source_in,
    string,
    usage_from,
)
from agents_sync.providers.faults import Fault, reported
from agents_sync.providers.http.bodies import present
from agents_sync.providers.openai.responses_items import checksum

# The type of item that each delta adds to.
_DELTAS = {
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.function_call_arguments.delta": "function_call",
}
_ENDS = ("response.completed", "response.incomplete", "response.failed")


@dataclass(slots=True, eq=False, repr=False)
class _Item:
    kind: str
    #: The latest form in which the server sent it.
    wire: dict[str, Any]
    pieces: list[str] = field(default_factory=list)
    is_answer: bool = False
    is_done: bool = False
    #: Whether this is the first text after a search, and so begins a paragraph.
    follows_search: bool = False
    call: PartialCall | None = None
    provider_data: dict[str, Any] | None = None


class ResponsesDecoder(Decoder):
    protocol = "responses"

    def __init__(self, server: str = "") -> None:
        super().__init__(server)
        self._items: list[_Item] = []
        self._by_id: dict[object, _Item] = {}
        self._by_index: dict[object, _Item] = {}
        self._refused = False
        self._failed = False
        self._searches = 0

    def feed(self, frame: dict[str, Any]) -> Iterator[LlmChunk]:
        kind = frame.get("type") or ""
        if kind == "response.output_text.delta":
            item, text = self._by_id.get(frame.get("item_id")), frame["delta"]
            # This is a shortcut for nearly every frame.
            if item and item.is_answer and item.pieces and text and type(text) is str:
                item.pieces.append(text)
                yield TextChunk(text)
                return
        if item_kind := _DELTAS.get(kind):
            self._refused = self._refused or kind == "response.refusal.delta"
            item_id, index = frame.get("item_id"), frame.get("output_index")
            item = self._find(item_kind, item_id, index)
            item = item or self._add({"type": item_kind, "id": item_id}, index)
            yield from self._extend(item, string(frame["delta"]))
        elif kind == "response.output_item.added":
            item = self._add(frame["item"], frame.get("output_index"))
            yield from self._announce(item)
            if item.kind == "web_search_call":
                yield SearchStartedChunk(string(item.wire["id"]))
        elif kind == "response.output_item.done":
            wire, index = frame["item"], frame.get("output_index")
            item = self._find(wire["type"], wire.get("id"), index) or self._add(wire, index)
            yield from self._complete(item, wire)
        elif kind == "response.reasoning_summary_part.added":
            item = self._find("reasoning", frame.get("item_id"), frame.get("output_index"))
            if item and item.pieces:
                yield from self._extend(item, "\n\n")
        elif kind in _ENDS:
            yield from self._end(frame["response"], kind.removeprefix("response."))
        elif kind == "error" or frame.get("error"):
            raise reported(frame)
        elif not kind and "output" in frame:  # The whole reply at once.
            yield from self._end(frame, "completed")

    def _find(self, kind: str, item_id: object, index: object) -> _Item | None:
        """The item that a frame belongs to, by its id or else its index.

        Some gateways change an item's id in each frame, and some servers reuse an index.
        """
        if (item := self._by_id.get(item_id)) and item.kind == kind:
            return item
        item = self._by_index.get(index)
        return item if item and item.kind == kind and not item.is_done else None

    def _add(self, wire: dict[str, Any], index: object) -> _Item:
        item = self._by_index[index] = _Item(string(wire["type"]), wire)
        item.is_answer = item.kind == "message" and wire.get("phase") != "commentary"
        if item.kind == "function_call":
            item.call = PartialCall(pieces=item.pieces)
        if wire.get("id"):
            self._by_id[wire["id"]] = item
        self._items.append(item)
        return item

    def _announce(self, item: _Item, *, even_unnamed: bool = False) -> Iterator[LlmChunk]:
        call = item.call
        if call and not call.id and (item.wire.get("name") or even_unnamed):
            call.name = string(item.wire.get("name"))
            yield self.start(call, item.wire.get("call_id"))
            for piece in call.pieces:
                yield ArgumentsChunk(call.id, piece)

    def _extend(self, item: _Item, text: str) -> Iterator[LlmChunk]:
        if not text:
            return
        if item.is_answer and not item.pieces and self._has_searched():
            item.follows_search = True
            yield TextChunk("\n\n")
        item.pieces.append(text)
        if item.call is None:
            yield TextChunk(text) if item.is_answer else ThinkingChunk(text)
        elif item.call.id:
            yield ArgumentsChunk(item.call.id, text)

    def _has_searched(self) -> bool:
        """Whether there is text so far, and a search since the last of it."""
        has_searched = False
        for each in reversed(self._items):
            if each.is_answer and each.pieces:
                return has_searched
            has_searched = has_searched or each.kind == "web_search_call"
        return False

    def _search_result(self, wire: dict[str, Any]) -> SearchFinishedChunk:
        action = wire.get("action") or {}
        failed = wire.get("status") in ("failed", "incomplete")
        # Opening a page, and looking in one, are free.
        self._searches += action.get("type", "search") == "search" and not failed
        query = "; ".join(action.get("queries") or ()) or action.get("query") or action.get("url")
        pages = tuple(filter(None, map(source_in, action.get("sources") or ())))
        return SearchFinishedChunk(
            wire["id"], string(query), pages, wire["status"] if failed else ""
        )

    def _complete(self, item: _Item, wire: dict[str, Any]) -> Iterator[LlmChunk]:
        """Take an item's final form, and give whatever its deltas did not."""
        item.wire, item.is_done = item.wire | present(wire), True
        yield from self._announce(item)
        whole = ""
        if item.kind == "function_call":
            whole = arguments_text(wire.get("arguments"))
        elif item.kind == "reasoning":
            parts = wire.get("summary") or wire.get("content") or ()
            whole = "\n\n".join([string(part.get("text")) for part in parts])
        elif item.kind == "web_search_call":
            yield self._search_result(item.wire)
        elif item.kind == "message":
            parts = wire.get("content") or ()
            for part in parts if item.is_answer else ():
                for annotation in part.get("annotations") or ():
                    self.cite(annotation)
            self._refused = self._refused or any(part.get("refusal") for part in parts)
            whole = "".join([string(part.get("text") or part.get("refusal")) for part in parts])
        if whole.startswith(streamed := "".join(item.pieces)):
            yield from self._extend(item, whole[len(streamed) :])

    def _end(self, response: dict[str, Any], status: str) -> Iterator[LlmChunk]:
        status = response.get("status") or status
        if response.get("error"):
            raise reported(response)
        if status == "failed":
            self._failed = True  # Azure gives the cause in a frame that follows.
            return
        if status not in ("completed", "incomplete"):
            raise Fault("gave up on its reply", string(status), "Try again.", retryable=True)
        streamed_kinds = {item.kind for item in self._items}
        for index, wire in enumerate(response.get("output") or ()):
            item = self._find(wire["type"], wire.get("id"), index)
            if wire["type"] not in streamed_kinds:
                item = self._add(wire, index)
            if item and not item.is_done:
                yield from self._complete(item, wire)
        self.ended = True
        self.identify(response)
        if usage := response.get("usage"):
            billed = (response.get("tool_usage") or {}).get("web_search") or {}
            searches = count(billed.get("num_requests", self._searches))
            self.usage = (
                replace(_usage(usage), web_searches=searches) if searches else _usage(usage)
            )
        limit = count(response.get("max_output_tokens"))
        if status == "incomplete":
            self.detail = string((response.get("incomplete_details") or {}).get("reason"))
            self.reason = "content_filter" if self.detail == "content_filter" else "length"
        elif self._refused:
            self.reason = "refusal"
        elif limit and self.usage and self.usage.output_tokens == limit:
            self.reason = "length"  # Ollama calls a reply that it cut off "completed".
        else:
            self.reason = "stop"

    def finish(self) -> Iterator[LlmChunk]:
        if self._failed:
            raise Fault("gave up on its reply", "the response failed", "Try again.", retryable=True)
        return super().finish()

    def flush(self) -> Iterator[LlmChunk]:
        for item in self._items:
            yield from self._announce(item, even_unnamed=True)
        if not any(item.call or (item.is_answer and item.pieces) for item in self._items):
            remarks = [item for item in self._items if item.kind == "message" and item.pieces]
            if remarks and self.reason == "stop":  # No answer followed, so this must be it.
                answer = self._add({"type": "message"}, None)
                yield from self._extend(answer, "".join(remarks[-1].pieces))
        self._note_ids()

    def _note_ids(self) -> None:
        """Keep each message's phase, and the ids of the items that follow a reasoning item."""
        after_reasoning = False
        for item in self._items:
            call, wire, text = item.call, item.wire, "".join(item.pieces)
            data = {"phase": wire["phase"]} if wire.get("phase") else {}
            if after_reasoning and wire.get("id"):
                fields = (call.id, call.name, text or "{}") if call else (text,)
                data |= {"id": wire["id"], "checksum": checksum(*fields)}
            after_reasoning = after_reasoning or item.kind == "reasoning"
            (call or item).provider_data = self._own(data) if data else None

    def content(self) -> Iterator[Part]:
        for item, following in zip(self._items, [*self._items[1:], None], strict=False):
            text, own = "".join(item.pieces), item.provider_data
            if item.kind == "reasoning":
                yield from self._reasoning(text, item, following)
            elif item.call:
                yield item.call.whole()
            elif text:
                yield from [Text("\n\n")] if item.follows_search else []
                yield Text(text, provider_data=own) if item.is_answer else Thinking(text, own)

    def _reasoning(self, text: str, item: _Item, following: _Item | None) -> Iterator[Part]:
        fields = ("type", "id", "content", "encrypted_content")
        wire = {name: item.wire[name] for name in fields if item.wire.get(name)}
        # An item that is only an id refers to something that the server was told not to keep.
        if item.is_done and following and ("encrypted_content" in wire or "content" in wire):
            wire["summary"] = item.wire.get("summary") or []
            yield Thinking(text, self._own({"item": wire, "next": following.wire.get("id")}))
        elif text:
            yield Thinking(text)


def _usage(usage: dict[str, Any]) -> Usage:
    cache = usage.get("input_tokens_details") or {}
    return usage_from(
        count(usage.get("input_tokens")),
        count(usage.get("output_tokens")),
        count(cache.get("cached_tokens")),
        count((usage.get("output_tokens_details") or {}).get("reasoning_tokens")),
        count(cache.get("cache_write_tokens")),
    )
