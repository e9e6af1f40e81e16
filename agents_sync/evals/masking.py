"""Passing every text of a case through the application's mask, before it is exported."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from agents_sync.errors import InputError
from agents_sync.model import File, Message, Text, ToolCall, ToolResult

Mask = Callable[[str], str]


def masked(data: Any, mask: Mask) -> Any:
    """JSON data with its keys, texts and numbers masked."""
    if isinstance(data, list):
        return [masked(each, mask) for each in data]
    if isinstance(data, dict):
        items: dict[str, Any] = {}
        for key, value in data.items():
            name = _text(key, mask)  # Two keys may be masked alike.
            items[f"{name} {len(items) + 1}" if name in items else name] = masked(value, mask)
        return items
    if isinstance(data, str):
        return _text(data, mask)
    if type(data) in (int, float):  # A phone number or a card's may have been read as one.
        return data if (text := _text(str(data), mask)) == str(data) else text
    return data


def _text(text: str, mask: Mask) -> str:
    """Mask a text. One that is JSON stays JSON, and escapes in it hide nothing from the mask."""
    if text.startswith(("{", "[")):
        with suppress(json.JSONDecodeError):
            data = json.loads(text)
            return (
                text if (new := masked(data, mask)) == data else json.dumps(new, ensure_ascii=False)
            )
    result = mask(text) if text else text
    if not isinstance(result, str):
        raise InputError(f"mask must return text, not {type(result).__name__}.")
    return result


def masked_message(message: Message, mask: Mask) -> Message:
    """The message, masked. It is built anew, so that what is not named here is left out."""
    parts: list[Any] = []
    for part in message.content:
        if isinstance(part, Text):
            parts.append(Text(_text(part.text, mask)))
        elif isinstance(part, File):
            parts.append(_file(part, mask))
        elif isinstance(part, ToolCall):
            parts.append(ToolCall(part.id, part.name, _text(part.arguments, mask)))
        elif isinstance(part, ToolResult):
            parts.append(_result(part, mask))
    by, refused, hidden = masked(message.by, mask), message.refused, message.hidden
    return Message(message.role, tuple(parts), message.agent, refused=refused, by=by, hidden=hidden)


def _result(result: ToolResult, mask: Mask) -> ToolResult:
    data = masked(result.data, mask)
    return ToolResult(
        result.call_id,
        result.name,
        json.dumps(data, ensure_ascii=False) if result.is_json else data,
        files=tuple([_file(each, mask) for each in result.files]),
        outcome=result.outcome,
        note=_text(result.note, mask),
        is_json=result.is_json,
    )


def _file(file: File, mask: Mask) -> File:
    if not file.is_text:
        raise InputError(
            f"A mask cannot read {file.name or 'a file'} ({file.media_type}). Leave this case out, "
            "or pass mask=None if nothing in it is personal."
        )
    name = masked(file.name, mask)
    if name and file.markdown is not None:  # Only its text is kept, without the document's author.
        name += ".md"
    return File(_text(file.text(), mask).encode() or b"\n", name=name, encoding="utf-8")
