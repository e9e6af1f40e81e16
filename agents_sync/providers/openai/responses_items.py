"""A conversation as the `input` of the Responses API.

Nothing is stored at the server, so reasoning items go back whole. The server refuses one that
lacks the item that followed it, and refuses an item's id without the reasoning that led to it.
So a reasoning item is sent only if its follower is unchanged, and ids only after such an item.

A web search is not sent back, since the server has kept nothing for it to refer to. So the
reasoning that led to the search is left out too.
"""

import zlib
from typing import Any

from agents_sync.model import File, Part, Text, Thinking, ToolCall
from agents_sync.providers.files import data_url, pdf_name
from agents_sync.providers.history import (
    MergedMessage,
    own_data,
    result_text,
    sendable_arguments,
    texts_and_files,
)

Item = dict[str, Any]


def checksum(*fields: str) -> int:
    """Stored beside an item's id, to show later whether the item was rewritten."""
    return zlib.crc32("\0".join(fields).encode(errors="replace"))


def input_items(history: list[MergedMessage], server: str, with_reasoning: bool) -> list[Item]:
    items: list[Item] = []
    for merged in history:
        if merged.role == "user":
            parts = list(map(_input, texts_and_files(merged))) if merged.files else None
            items.append({"role": "user", "content": parts or merged.text})
            continue
        items += _assistant(merged, server, with_reasoning)
        for call, result in zip(merged.calls, merged.results, strict=True):
            text = result_text(result)
            output = [_input(text), *map(_input, result.files)] if result.files else text
            items.append({"type": "function_call_output", "call_id": call.id, "output": output})
    return items


def _input(content: str | File) -> Item:
    if isinstance(content, str):
        return {"type": "input_text", "text": content}
    if content.is_image:
        return {"type": "input_image", "image_url": data_url(content), "detail": "auto"}
    return {"type": "input_file", "filename": pdf_name(content), "file_data": data_url(content)}


def _assistant(merged: MergedMessage, server: str, with_reasoning: bool) -> list[Item]:
    calls = iter(merged.calls)
    parts = [next(calls) if type(part) is ToolCall else part for part in merged.parts]
    # Backwards, so that each reasoning item can see what follows it.
    kept: list[tuple[Item, str | None]] = []
    for part in reversed(parts):
        following_id = kept[-1][1] if kept and with_reasoning else None
        if found := _item(part, server, following_id):
            kept.append(found)
    items, after_reasoning = [], False
    for item, item_id in reversed(kept):
        after_reasoning = after_reasoning or item.get("type") == "reasoning"
        items.append(_with_id(item, item_id) if after_reasoning and item_id else item)
    return items


def _item(part: Part, server: str, following_id: str | None) -> tuple[Item, str | None] | None:
    """A part's item, and the id that the server gave it, if it is still as the server wrote it."""
    if not isinstance(part, Text | Thinking | ToolCall):
        return None
    data = own_data(part, "responses", server)
    item: Item
    if isinstance(part, ToolCall):
        arguments = sendable_arguments(part)
        item = {"type": "function_call", "call_id": part.id, "name": part.name}
        item["arguments"] = arguments
        fields: tuple[str, ...] = (part.id, part.name, arguments)
    elif "item" in data:
        is_followed = following_id is not None and data.get("next") == following_id
        return (data["item"], data["item"].get("id")) if is_followed else None
    elif part.text.strip() and (isinstance(part, Text) or data.get("phase")):
        item, fields = {"role": "assistant", "content": part.text}, (part.text,)
        if phase := data.get("phase"):
            item["phase"] = phase
    else:
        return None
    return item, data["id"] if "id" in data and data.get("checksum") == checksum(*fields) else None


def _with_id(item: Item, item_id: str) -> Item:
    if "type" in item:
        return item | {"id": item_id}
    content = [{"type": "output_text", "text": item["content"], "annotations": []}]
    return item | {"type": "message", "id": item_id, "status": "completed", "content": content}
