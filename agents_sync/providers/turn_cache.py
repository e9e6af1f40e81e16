"""Encoding each finished turn of a long conversation once, and not again for every request.

Messages are frozen, so the same objects always give the same result. A result is dropped when any
of its messages is freed, so it lasts only as long as somebody holds the conversation. Turns that
are found again are joined into blocks, so that a request takes few steps however long it is.
"""

import re
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from agents_sync.model import Message
from agents_sync.model.messages import has_files
from agents_sync.providers.history import merge_messages
from agents_sync.providers.http.bodies import Json, joined, serialised

T = TypeVar("T")

#: A shorter conversation is quick to encode, and nothing of it is kept.
_FEWEST_MESSAGES = 16
#: No turn is joined to a block beyond this. A change to one message costs its whole block.
_BLOCK_MESSAGES = 64


class _Reference(weakref.ref[Message]):
    """A block's reference to one of its messages. Its callback drops the block."""

    __slots__ = ()


class _Block(NamedTuple):
    """One or more whole turns with no file in them, and their encoding."""

    #: The `id` of each message, and a reference to each.
    ids: list[int]
    references: list[_Reference]
    #: All that decided its encoding, besides the messages.
    form: object
    call_ids: list[str]
    items: list[Any]


# By the `id` of the first message. Each use is one atomic operation, so there is no lock.
_blocks: dict[int, _Block] = {}


def encoded(
    messages: Sequence[Message],
    call_id: re.Pattern[str],
    encode: Callable[..., list[T]],
    *args: Any,
    server_blocks: bool = False,
) -> list[T]:
    """The same as `encode(merge_messages(messages, call_id, server_blocks=...), *args)`.

    `encode` must treat each turn by itself. Requests share the items, so nothing may change them.
    """
    if len(messages) < _FEWEST_MESSAGES:
        return encode(merge_messages(messages, call_id, server_blocks=server_blocks), *args)
    items: list[T] = []
    taken: set[str] = set()
    starts: set[int] = set()  # A turn that is repeated gets items of its own.
    form, start, count = (call_id, encode, args, server_blocks), 0, len(messages)
    previous = None
    while start < count:
        block = None if id(messages[start]) in starts else _block_at(messages, start)
        starts.add(id(messages[start]))
        if block and block.form == form and taken.isdisjoint(block.call_ids):
            items += block.items
            taken.update(block.call_ids)
            start += len(block.ids)
            previous = _join(messages, start, previous, block) if previous else block
            continue
        stop = next((at for at in range(start + 1, count) if _is_break(messages, at)), count)
        turn = messages[start:stop]
        merged = merge_messages(turn, call_id, server_blocks=server_blocks, taken=taken)
        items += (new := encode(merged, *args))
        if stop < count and not has_files(turn):
            call_ids = [call.id for each in merged for call in each.calls]
            # An id that had to be changed depends on the earlier turns.
            if call_ids == [call.id for each in turn for call in each.tool_calls]:
                _drop_blocks_with(turn[0])
                _keep(turn, form, call_ids, new)
        start, previous = stop, None
    return items


def encoded_json(
    first: list[Any],
    messages: Sequence[Message],
    call_id: re.Pattern[str],
    encode: Callable[..., list[Any]],
    *args: Any,
) -> Json:
    """The JSON of `first + encoded(messages, call_id, encode, *args)`. The text is what is kept."""
    if len(messages) < _FEWEST_MESSAGES:
        return Json(serialised(first + encode(merge_messages(messages, call_id), *args)))
    return joined(_as_json(first, list) + encoded(messages, call_id, _as_json, encode, *args))


def _as_json(source: list[Any], encode: Callable[..., list[Any]], *args: Any) -> list[bytes]:
    items = encode(source, *args) if source else []
    return [serialised(items)[1:-1]] if items else []


def unseen(messages: Sequence[Message]) -> list[Message]:
    """The messages that are not cached. Only they can have files."""
    found, start = [], 0
    while start < len(messages):
        if block := _block_at(messages, start):
            start += len(block.ids)
        else:
            found.append(messages[start])
            start += 1
    return found


def _block_at(messages: Sequence[Message], start: int) -> _Block | None:
    """The block that has the messages from `start` on, if a query comes after them."""
    if block := _blocks.get(id(messages[start])):
        stop = start + len(block.ids)
        is_same = stop < len(messages) and block.ids == list(map(id, messages[start:stop]))
        if is_same and _is_query(messages[stop]):
            return block
    return None


def _is_query(message: Message) -> bool:
    return message.role == "user" and bool(message.text.strip())


def _is_break(messages: Sequence[Message], at: int) -> bool:
    """Whether a query follows an answer here, so that nothing is merged or paired across them."""
    if not _is_query(messages[at]):
        return False
    last = messages[at - 1]
    return last.role == "assistant" and not last.tool_calls and bool(last.text.strip())


def _join(messages: Sequence[Message], stop: int, first: _Block, second: _Block) -> _Block:
    """Make one block of the two that end at `stop`, if they fit. Returns the last block there."""
    size = len(first.ids) + len(second.ids)
    if size > _BLOCK_MESSAGES:
        return second
    _blocks.pop(second.ids[0], None)
    call_ids, items = first.call_ids + second.call_ids, first.items + second.items
    return _keep(messages[stop - size : stop], first.form, call_ids, items)


def _drop_blocks_with(message: Message) -> None:
    """Drop any block that has this message, or a sliding window would leave a copy at each step."""
    for reference in weakref.getweakrefs(message):
        if type(reference) is _Reference:
            reference.__callback__(reference)


def _keep(
    messages: Sequence[Message], form: object, call_ids: list[str], items: list[Any]
) -> _Block:
    ids = list(map(id, messages))
    drop = partial(_blocks.pop, ids[0])  # It is called with the reference, as the default.
    references = [_Reference(each, drop) for each in messages]
    block = _blocks[ids[0]] = _Block(ids, references, form, call_ids, items)
    return block
