"""A conversation's heads and log, as a store keeps them. Every name here is part of the format."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import fields
from typing import cast

from agents_sync.codec import decode, encode
from agents_sync.codec.plain import from_fields
from agents_sync.conversations import states
from agents_sync.conversations.states import Head
from agents_sync.errors import StoreError
from agents_sync.events import DurableEvent, Event, Pending, Usage
from agents_sync.model.messages import read_sources
from agents_sync.store.base import Store, ThreadRow, Write

_PAGE = 256
_TURN = re.compile(r'"turn":(\d{1,9})')
_HEAD_DEFAULTS = {field.name: field.default for field in fields(Head)} | dict.fromkeys(
    ["state", "first_message"]
)


def head_text(head: Head) -> str:
    given = vars(head).items()
    return encode({name: value for name, value in given if value != _HEAD_DEFAULTS[name]})


def with_head(write: Write, head: Head) -> Write:
    """Return a copy of `write` that also stores `head` as the conversation's."""
    return states.with_head(write, head, head_text)


@contextmanager
def reading() -> Iterator[None]:
    """Turn any failure to parse a stored record within the block into a `StoreError`."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise StoreError(
            "A stored record cannot be read: it is damaged, or from a newer release. "
            "Upgrade, or restore the database from a backup."
        ) from error


def read_head(text: str | None) -> Head | None:
    """Parse a stored head. Every turn does this, so only pending items use the slower `decode`."""
    if text is None:
        return None
    with reading():
        data = json.loads(text)
        data["pending"] = tuple([decode(Pending, item) for item in data.get("pending", ())])
        for name in data.keys() & {"not_run", "declined", "answered_by", "blocked_by"}:
            data[name] = tuple(data[name])
        if "sources" in data:
            data["sources"] = read_sources(data)
        if "usage" in data:
            data["usage"] = from_fields(Usage, data["usage"])
        head = from_fields(Head, data)
        if not states.is_known(head):
            raise ValueError("unknown state")
        return head


def latest(row: ThreadRow) -> Head | None:
    """The head of the conversation's latest turn, if it has one."""
    head = read_head(row.head)
    return head if head and head.phase != "new" else None


def with_output(store: Store, incarnation: str, turn: Head) -> Head | None:
    """The turn's head with its output, if it completed. `None` if it has since been removed."""
    if turn.phase != "completed" or turn.output is not None:
        return turn
    filed = read_head(store.request(incarnation, turn.key))
    return filed if filed and filed.run_id == turn.run_id else None


def filed_heads(store: Store, incarnation: str, numbers: Set[int] | None = None) -> list[Head]:
    """The heads of all the turns that have ended, or have a request id, and the receipts.

    With `numbers`, it gives only those turns', and does not parse the others.
    """
    texts: Iterable[str] = store.requests(incarnation).values()
    if numbers is not None:
        texts = [text for text in texts if not numbers.isdisjoint(map(int, _TURN.findall(text)))]
    heads = [
        head for head in map(read_head, texts) if head and (numbers is None or head.turn in numbers)
    ]
    return sorted(heads, key=lambda head: head.seq_before_turn)


def read_page(store: Store, incarnation: str, after_seq: int) -> list[DurableEvent]:
    texts = store.events(incarnation, after_seq, _PAGE)
    with reading():
        return [cast(DurableEvent, Event.from_json(text)) for text in texts]


def read_events(
    store: Store, incarnation: str, after_seq: int, up_to: float = math.inf
) -> Iterator[DurableEvent]:
    while after_seq < up_to and (page := read_page(store, incarnation, after_seq)):
        yield from (event for event in page if event.seq <= up_to)
        after_seq = page[-1].seq
