"""A conversation as the `messages` of Anthropic's API, with the thinking that is still valid.

Claude signs each thinking block together with all that came before it: the system prompt, the
tools, the messages and the previous thinking block. It refuses a block if any of that differs.
So each block is stored with two marks: `prefix`, a digest of everything before it but thinking,
and `follows`, which identifies the previous thinking block that was sent. A request carries the
newest block whose prefix still matches, and the chain of blocks that it follows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any, Literal

from agents_sync.model import File, Message, Part, Text, Thinking, ToolCall, ToolResult
from agents_sync.providers import turn_cache
from agents_sync.providers.files import encoded, true_type
from agents_sync.providers.history import (
    CALL_ID,
    MergedMessage,
    arguments_object,
    own_data,
    result_text,
)
from agents_sync.providers.http.bodies import serialised

Block = dict[str, Any]

#: Any other type of block comes from a tool that the server ran.
_OWN_TYPES = {"text", "image", "document", "tool_use", "tool_result"}


@dataclass(slots=True, eq=False)
class _Thought:
    """A thinking block, and its stored marks. With no block, it records that none was valid."""

    block: Block | None
    data: dict[str, Any]

    @property
    def id(self) -> str:
        signed = self.block and (self.block.get("signature") or self.block.get("data"))
        return sha256(serialised(signed)).hexdigest()[:16] if signed else ""


_Item = tuple[str, Block | _Thought]  # With the role of its message.


class Conversation:
    """One request's messages. `preamble` is its system prompt and tools."""

    def __init__(
        self,
        preamble: object,
        history: Sequence[Message],
        server: str,
        *,
        thinking: Literal["valid", "none", "all"],
    ) -> None:
        self._preamble = preamble
        self._server = server
        self._earlier_were_refused = thinking == "none"
        #: The uses of the server's own tools that the reply to this request will finish.
        self.unfinished: list[Block] = []
        items = turn_cache.encoded(history, CALL_ID, _flattened, server, server_blocks=True)
        self._blocks = _with_valid_ends(items)
        blocks = [item for _, item in items if type(item) is dict]
        if any(block["type"] not in _OWN_TYPES or "citations" in block for block in blocks):
            self._blocks = self._paired(self._blocks)
        thoughts = [item for _, item in self._blocks if isinstance(item, _Thought)]
        self._sent = thoughts if thinking == "all" else []
        if thoughts and thinking == "valid":
            self._sent = self._valid_chain()

    def messages(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []
        sent = set(self._sent)
        for role, item in self._blocks:
            block = (item.block if item in sent else None) if isinstance(item, _Thought) else item
            if block is None:
                continue
            if messages and messages[-1]["role"] == role:
                messages[-1]["content"].append(block)
            else:
                messages.append({"role": role, "content": [block]})
        return messages

    def marked(self, reply: tuple[Part, ...]) -> tuple[Part, ...]:
        """The reply to this request, with the marks on each of its thinking blocks."""
        if not any(
            type(_block(part, self._server)) is _Thought for part in reply if type(part) is Thinking
        ):
            if not self._earlier_were_refused:
                return reply
            # The server refused the earlier blocks. This keeps later requests from trying them.
            reply = (Thinking("", {"anthropic": {"server": self._server, "reset": True}}), *reply)
        prefix = sha256(serialised(self._preamble))
        for role, item in self._blocks:
            if type(item) is not _Thought:
                prefix.update(serialised((role, item)))
        follows = self._sent[-1].id if self._sent else ""
        parts = []
        for part in reply:
            block = _block(part, self._server)
            if isinstance(block, _Thought) and isinstance(part, Thinking):
                marks = {"prefix": prefix.hexdigest()[:24], "follows": follows}
                part = replace(part, provider_data={"anthropic": block.data | marks})
                follows = block.id
            elif block:
                prefix.update(serialised(("assistant", block)))
            parts.append(part)
        return tuple(parts)

    def _paired(self, items: list[_Item]) -> list[_Item]:
        """Drop each server-side tool call, result or citation whose counterpart is missing.

        The server refuses those. A use may lack its result only if the reply to this request can
        begin with it, which is when no text and no file of the user's follows.
        """
        blocks = [item for _, item in items if isinstance(item, dict)]
        uses = {block["id"] for block in blocks if block["type"] == "server_tool_use"}
        results = {
            b["tool_use_id"]: b for b in blocks if _is_served(b) and b["tool_use_id"] in uses
        }
        for block in reversed(blocks):
            if block["type"] in ("text", "image", "document"):
                break
            if block["type"] == "server_tool_use" and block["id"] not in results:
                self.unfinished.append(block)
        kept = results.keys() | {block["id"] for block in self.unfinished}
        lists = [each["content"] for each in results.values() if isinstance(each["content"], list)]
        pages = {page.get("url") for found in lists for page in found}
        return [
            (role, _citing_only(pages, item) if isinstance(item, dict) else item)
            for role, item in items
            if not isinstance(item, dict)
            or not (item["type"] == "server_tool_use" or _is_served(item))
            or (item.get("tool_use_id") or item["id"]) in kept
        ]

    def _valid_chain(self) -> list[_Thought]:
        """The thinking blocks to send, oldest first."""
        prefix = sha256(serialised(self._preamble))
        valid: dict[str, _Thought] = {}
        follows: dict[_Thought, _Thought | None] = {}
        newest = None
        for role, item in self._blocks:
            if not isinstance(item, _Thought):
                prefix.update(serialised((role, item)))
                continue
            previous = item.data.get("follows", "")
            is_unchanged = item.data.get("prefix") == prefix.hexdigest()[:24]
            if not is_unchanged or (previous and previous not in valid):
                continue
            follows[item] = valid[previous] if previous else None
            newest = valid[item.id] = item
        chain = []
        while newest:
            chain.append(newest)
            newest = follows[newest]
        return chain[::-1]


def _flattened(history: list[MergedMessage], server: str) -> list[_Item]:
    items: list[_Item] = []
    for merged in history:
        calls = iter(merged.calls)
        for part in merged.parts:
            if block := _block(next(calls) if type(part) is ToolCall else part, server):
                items.append((merged.role, block))
        for call, result in zip(merged.calls, merged.results, strict=True):
            items.append(("user", _result(call, result)))
        for result in merged.results:
            items += [("user", _file(file)) for file in result.files if result.is_error]
    return items


def _with_valid_ends(items: list[_Item]) -> list[_Item]:
    """Make the user speak first, and strip trailing space from a reply to be continued."""
    if not items:
        return items
    role, last = items[-1]
    if role == "assistant" and isinstance(last, dict) and last["type"] == "text":
        items = [*items[:-1], (role, last | {"text": last["text"].rstrip()})]
    start: _Item = "user", {"type": "text", "text": "(start)"}
    return items if items[0][0] == "user" else [start, *items]


def _block(part: Part, server: str) -> Block | _Thought | None:
    if type(part) is Text:
        text: Block = {"type": "text", "text": part.text}
        if part.provider_data and (data := own_data(part, "anthropic", server)):
            text["citations"] = data["citations"]
        return text if part.text.strip() else None
    if type(part) is ToolCall:
        arguments = arguments_object(part.arguments) or {}
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
    if type(part) is Thinking and (data := own_data(part, "anthropic", server)):
        block: Block | None = data.get("block")
        if block and block.get("type") != "redacted_thinking":
            return block  # The use or the result of a tool that the server runs.
        if signature := data.get("signature"):
            block = {"type": "thinking", "thinking": part.text, "signature": signature}
        return _Thought(block, data) if block or data.get("reset") else None
    return _file(part) if isinstance(part, File) else None


def _citing_only(pages: set[str], block: Block) -> Block:
    """The block, with no citations if any of them is of another page."""
    if all(each["url"] in pages for each in block.get("citations", ())):
        return block
    return {key: value for key, value in block.items() if key != "citations"}


def _is_served(block: Block) -> bool:
    """Whether this is the result of a tool that the server ran."""
    kind: str = block["type"]
    return kind.endswith("_tool_result") and kind != "mcp_tool_result"


def _file(file: File) -> Block:
    source = {"type": "base64", "media_type": true_type(file), "data": encoded(file)}
    if file.is_image:
        return {"type": "image", "source": source}
    title = {"title": file.name[:500]} if file.name else {}
    return {"type": "document", "source": source, **title}


def _result(call: ToolCall, result: ToolResult) -> Block:
    """A tool result's block. An error may hold only text, so its files are sent afterwards."""
    text = result_text(result)
    files = [] if result.is_error else list(map(_file, result.files))
    return {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": text}, *files] if files else text,
        "is_error": result.is_error,
    }
