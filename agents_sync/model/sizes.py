"""Estimates of how many tokens messages have."""

from collections.abc import Iterable

from agents_sync.model.files import File
from agents_sync.model.messages import RESULT_TOKENS, Message, Part, Thinking, ToolCall, ToolResult

_BYTES_PER_TOKEN = 4
_MESSAGE_TOKENS = 4
_IMAGE_TOKENS = 1500
_PDF_BYTES_PER_TOKEN = 40


def tokens(messages: Iterable[Message]) -> int:
    return sum([_MESSAGE_TOKENS + sum(map(part_tokens, each.content)) for each in messages])


def part_tokens(part: Part) -> int:
    if isinstance(part, File):
        if part.is_text:
            return part._text_size // _BYTES_PER_TOKEN
        return max(_IMAGE_TOKENS, 0 if part.is_image else part.size // _PDF_BYTES_PER_TOKEN)
    if isinstance(part, ToolResult):
        return text_tokens(part.content) + sum(map(part_tokens, part.files))
    if isinstance(part, ToolCall):
        return text_tokens(part.arguments)
    return text_tokens(part.text) or search_tokens(part)


def search_tokens(part: Part) -> int:
    """The size of what the provider's own search found, if this part holds that."""
    data = part.provider_data if type(part) is Thinking else None
    return int(data.get(RESULT_TOKENS, 0)) if data else 0


def text_tokens(text: str) -> int:
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return size // _BYTES_PER_TOKEN
