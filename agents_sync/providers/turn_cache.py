"""Encoding each finished turn of a long conversation once, and not again for every request.

Messages are frozen, so the same objects always give the same result. What is kept for a turn goes
when its query is freed, so it lasts only as long as somebody holds the conversation.
"""

import re
import weakref
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, NamedTuple

from agents_sync.model import Message
from agents_sync.providers.history import merge_messages

Items = list[dict[str, Any]]

#: A shorter conversation is quick to encode, and nothing of it is kept.
_FEWEST_MESSAGES = 32


class _Turn(NamedTuple):
    query: "weakref.ref[Message]"
    #: The messages after the query.
    rest: Sequence[Message]
    #: All that decided its encoding, besides the messages.
    form: object
    call_ids: list[str]
    items: Items


# By the `id` of the query. Each use is one atomic operation, so there is no lock.
_turns: dict[int, _Turn] = {}


def encoded(
    messages: Sequence[Message], call_id: re.Pattern[str], encode: Callable[..., Items], *args: Any
) -> Items:
    """The same as `encode(merge_messages(messages, call_id), *args)`.

    `encode` must treat each turn by itself. Requests share the items, so nothing may change them.
    """
    if len(messages) < _FEWEST_MESSAGES:
        return encode(merge_messages(messages, call_id), *args)
    items: Items = []
    taken: set[str] = set()
    form, start, count = (call_id, encode, args), 0, len(messages)
    while start < count:
        if turn := _turns.get(id(messages[start])):
            _, rest, its_form, ids, its_items = turn
            stop = start + 1 + len(rest)
            if (
                stop < count
                and all(map(is_, rest, messages[start + 1 : stop]))
                and its_form == form
                and taken.isdisjoint(ids)
                and (id(messages[stop]) in _turns or _is_query(messages[stop]))
            ):
                items += its_items
                taken.update(ids)
                start = stop
                continue
        stop = next((at for at in range(start + 1, count) if _is_break(messages, at)), count)
        merged = merge_messages(messages[start:stop], call_id, taken=taken)
        items += (new := encode(merged, *args))
        ids = [call.id for each in merged for call in each.calls]
        # An id that had to be changed depends on the earlier turns.
        is_alone = ids == [call.id for each in messages[start:stop] for call in each.tool_calls]
        if is_alone and stop < count and _is_query(messages[start]):
            _keep(messages[start:stop], form, ids, new)
        start = stop
    return items


def _is_query(message: Message) -> bool:
    return message.role == "user" and bool(message.text.strip())


def _is_break(messages: Sequence[Message], at: int) -> bool:
    """Whether a query follows an answer here, so that nothing is merged or paired across them."""
    last = messages[at - 1]
    is_answer = last.role == "assistant" and not last.tool_calls and bool(last.text.strip())
    return is_answer and _is_query(messages[at])


def _keep(turn: Sequence[Message], form: object, call_ids: list[str], items: Items) -> None:
    key, forget = id(turn[0]), _turns.pop
    query = weakref.ref(turn[0], lambda _: forget(key, None))
    # A turn that has its own query again would keep that alive, and so itself.
    if not any(each is turn[0] for each in turn[1:]):
        _turns[key] = _Turn(query, turn[1:], form, call_ids, items)
