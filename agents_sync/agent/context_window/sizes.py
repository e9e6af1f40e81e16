"""How large messages are, and smaller forms of them. Sizes are estimates, in tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from agents_sync.model import File, Message, Part, Text, ToolCall, ToolResult
from agents_sync.model.messages import files_in

_BYTES_PER_TOKEN = 4
_MESSAGE_TOKENS = 4
_NOTE_TOKENS = 20
_IMAGE_TOKENS = 1500
_PDF_BYTES_PER_TOKEN = 40


def tokens(messages: Iterable[Message]) -> int:
    return sum([_MESSAGE_TOKENS + sum(map(part_tokens, each.content)) for each in messages])


def part_tokens(part: Part) -> int:
    if isinstance(part, File):
        if part.is_text:
            return part.size // _BYTES_PER_TOKEN
        return max(_IMAGE_TOKENS, 0 if part.is_image else part.size // _PDF_BYTES_PER_TOKEN)
    if isinstance(part, ToolResult):
        return text_tokens(part.content) + sum(map(part_tokens, part.files))
    return text_tokens(part.arguments if isinstance(part, ToolCall) else part.text)


def text_tokens(text: str) -> int:
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return size // _BYTES_PER_TOKEN


def turns_of(messages: Sequence[Message]) -> list[Sequence[Message]]:
    """The messages, split before each query. No call is parted from its result."""
    starts = [index for index, each in enumerate(messages) if each.role == "user" or not index]
    return [messages[start:stop] for start, stop in pairwise([*starts, len(messages)])]


def shortened(text: str, limit: int) -> str:
    """The text within about `limit` tokens. If it is cut, its start and its end are kept."""
    size = text_tokens(text)
    if size <= limit:
        return text
    keep = len(text) * max(limit - _NOTE_TOKENS, 0) // size
    start, end = text[: keep - keep // 4], text[len(text) - keep // 4 :]
    return f"{start}\n[{len(text) - keep} characters were left out here, to save room.]\n{end}"


def with_short_results(message: Message, limit: int) -> Message:
    """A tool's message with the text of its result within `limit` tokens."""
    if message.role != "tool":
        return message
    results = [replace(r, content=shortened(r.content, limit)) for r in message.tool_results]
    return replace(message, content=tuple(results))


def without_files(message: Message) -> Message:
    """The message with a note in place of each file."""
    if not files_in(message):
        return message
    parts: list[Part] = []
    for part in message.content:
        if isinstance(part, ToolResult):
            content = "".join([part.content, *map(_note, part.files)])
            parts.append(replace(part, content=content, files=()))
        else:
            parts.append(Text(_note(part)) if isinstance(part, File) else part)
    return replace(message, content=tuple(parts))


def _note(file: File) -> str:
    return f"\n[The file {file.name or file.media_type!r} was left out here, to save room.]"
