"""Estimates of how many tokens messages have."""

import weakref
from collections.abc import Iterable
from functools import partial

from agents_sync.model.files import File
from agents_sync.model.messages import RESULT_TOKENS, Message, Part, Thinking, ToolCall, ToolResult

_BYTES_PER_TOKEN = 4
_MESSAGE_TOKENS = 4
_IMAGE_TOKENS = 1500
_PDF_BYTES_PER_TOKEN = 40

# Under a limit the whole history is measured before each call, so whole blocks of messages are
# remembered. The key is a hash of their `id`s. The value is their tokens, and a reference to each,
# whose callback drops the entry. Each use is one atomic operation, so there is no lock.
_blocks: dict[int, tuple[int, object]] = {}
_BLOCK_MESSAGES = 32


def tokens(messages: Iterable[Message]) -> int:
    """The estimated size of these messages in a request."""
    messages, total, start = tuple(messages), 0, 0
    while len(block := messages[start : start + _BLOCK_MESSAGES]) == _BLOCK_MESSAGES:
        if not (known := _blocks.get(key := hash(tuple(map(id, block))))):
            drop = partial(_blocks.pop, key)  # It is called with the reference, as the default.
            known = _blocks[key] = _measured(block), [weakref.ref(each, drop) for each in block]
        total, start = total + known[0], start + _BLOCK_MESSAGES
    return total + _measured(block)


def _measured(messages: Iterable[Message]) -> int:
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
