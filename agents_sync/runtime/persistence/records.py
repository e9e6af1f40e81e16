"""What the runtime keeps in a store, beside events. Every name here is part of the format."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, cast, get_args

from agents_sync.codec import decode, encode
from agents_sync.errors import StoreError
from agents_sync.events import DurableEvent, Event, Pending, Usage
from agents_sync.model import Message, Text, Thinking, ToolCall, ToolResult
from agents_sync.store.base import Claim, Store, ThreadRow, Write

TurnState = Literal["running", "completed", "suspended", "failed", "cancelled", "blocked"]

_PAGE = 256
_PARTS: dict[str, Any] = {
    "text": Text,
    "thinking": Thinking,
    "tool_call": ToolCall,
    "tool_result": ToolResult,
}


@dataclass(frozen=True, kw_only=True)
class Head:
    """A thread's latest turn. A copy is filed under the turn's `key`, and outlives it."""

    state: TurnState
    turn_id: str
    run_id: str
    agent_id: str
    shape: str
    seq_before_turn: int
    request_id: str | None = None
    pending: tuple[Pending, ...] = ()
    output: Any = None
    usage: Usage | None = None
    finish_reason: str = "stop"
    #: The guardrail's name and its phase.
    blocked_by: tuple[str, str] | None = None
    #: The number of the turn's last event, once it has stopped.
    last_seq: int = 0

    @property
    def key(self) -> str:
        """No request id begins with a space."""
        return self.request_id or f" {self.turn_id}"


def record(value: object) -> str:
    try:
        return encode(value)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise StoreError(
            "A message or a result cannot be stored, since part of it has no JSON form. "
            "A model client's provider_data must be plain data."
        ) from error


def head_write(head: Head) -> Write:
    text = record({name: value for name, value in vars(head).items() if value not in (None, ())})
    filed = head.request_id or head.state != "running"
    return Write(head=text, requests={head.key: text} if filed else {})


def release(store: Store, claim: Claim) -> None:
    """Give a claim up. If it cannot be released, its lease runs out instead."""
    with suppress(StoreError):
        store.commit(claim, Write(release=True))


def task_record(order: int, result: object, messages: Sequence[Message]) -> str:
    return record({"order": order, "result": result, "said": messages})


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise StoreError(
            "A stored record cannot be read: it is damaged, or from a newer release. "
            "Upgrade, or restore the database from a backup."
        ) from error


def read_head(text: str | None) -> Head | None:
    """Every turn reads one, so `decode` is kept for the rare part."""
    if text is None:
        return None
    with _reading():
        data = json.loads(text)
        if data["state"] not in get_args(TurnState):
            raise ValueError("unknown state")
        data["pending"] = tuple([decode(Pending, item) for item in data.get("pending", ())])
        if "usage" in data:
            data["usage"] = Usage(**data["usage"])
        if "blocked_by" in data:
            data["blocked_by"] = tuple(data["blocked_by"])
        return Head(**data)


def read_message(data: dict[str, Any]) -> Message:
    """Every turn reads the whole history, and `decode` is too slow for that."""
    parts = tuple([_PARTS[part["kind"]](**part) for part in data["content"]])
    return Message(data["role"], parts, data["agent"], data.get("stopped", False))


@dataclass(frozen=True)
class Contents:
    """A thread's finished turns, and its current turn's results and messages."""

    history: tuple[Message, ...]
    results: Mapping[str, Any]
    turn: tuple[Message, ...]
    last_order: int


def read_contents(store: Store, row: ThreadRow) -> Contents:
    if row.head is None:  # The head comes with a thread's first commit.
        return Contents((), {}, (), 0)
    content = store.content(row.incarnation)
    with _reading():
        history = json.loads(f"[{','.join(content.messages)}]")
        tasks = {key: json.loads(text) for key, text in content.tasks.items()}
        in_order = sorted(tasks.values(), key=lambda task: task["order"])
        return Contents(
            history=tuple(map(read_message, history)),
            results={key: task["result"] for key, task in tasks.items()},
            turn=tuple(read_message(message) for task in in_order for message in task["said"]),
            last_order=in_order[-1]["order"] if in_order else 0,
        )


def read_page(store: Store, incarnation: str, after_seq: int) -> list[DurableEvent]:
    texts = store.events(incarnation, after_seq, _PAGE)
    with _reading():
        return [cast(DurableEvent, Event.from_json(text)) for text in texts]


def read_events(
    store: Store, incarnation: str, after_seq: int, up_to: float = math.inf
) -> Iterator[DurableEvent]:
    while after_seq < up_to and (page := read_page(store, incarnation, after_seq)):
        yield from (event for event in page if event.seq <= up_to)
        after_seq = page[-1].seq
