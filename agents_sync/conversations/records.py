"""A thread's head and log, as a store keeps them. Every name here is part of the format."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from typing import Any, cast, get_args

from agents_sync.codec import decode, encode
from agents_sync.codec.plain import from_fields
from agents_sync.errors import StoreError
from agents_sync.events import DurableEvent, Event, Pending, Usage
from agents_sync.events.outcomes import CancelReason
from agents_sync.frozen import frozen
from agents_sync.kernel.request import RequestKind
from agents_sync.model import Message
from agents_sync.model.turns import mark_refused, well_formed, with_not_run
from agents_sync.store.base import Claim, Store, StoredState, Write

_PAGE = 256


@frozen(kw_only=True)
class Head:
    """A thread's latest turn. A copy is filed under the turn's `key`, and outlives it."""

    state: StoredState
    turn_id: str
    run_id: str
    agent_id: str
    shape: str
    seq_before_turn: int
    #: The index of its query among the thread's messages. Format 1 did not keep it.
    first_message: int | None = None
    request_id: str | None = None

    # How its latest run ended.
    pending: tuple[Pending, ...] = ()
    output: Any = None
    usage: Usage | None = None
    finish_reason: str = "stop"
    #: The guardrail's name and its phase.
    blocked_by: tuple[str, str] | None = None
    cancel_reason: CancelReason | None = None
    #: The part of an answer that had been written when it was cancelled, or cut off.
    stopped_text: str = ""
    #: Whether the provider refused its last model call for what was in it.
    refused: bool = False
    #: The ids of the calls that had not begun when it suspended.
    not_run: tuple[str, ...] = ()
    last_seq: int = 0

    # For a turn that workers run.
    #: What the next worker does: begin the turn, resume it or recover it.
    queued_as: RequestKind | None = None
    timeout: float | None = None
    #: How many workers have died in a row while the turn had `tasks_at_crash` finished tasks.
    crashes: int = 0
    tasks_at_crash: int = 0

    @property
    def key(self) -> str:
        """What it is filed under. The two kinds cannot clash: no request id begins with a space."""
        return self.request_id or f" {self.turn_id}"

    @property
    def is_unfinished(self) -> bool:
        """Whether a worker may run it: it is queued, crashed, or was stopped by a shutdown."""
        return self.state in ("queued", "running") or self.cancel_reason == "shutdown"

    @property
    def can_continue(self) -> bool:
        """Whether repeating its request continues the turn, rather than giving its outcome."""
        return self.is_unfinished or self.state == "failed" or self.cancel_reason == "abandoned"

    def without_ending(self) -> "Head":
        """Ready for another run of the turn."""
        return replace(
            self, pending=(), cancel_reason=None, stopped_text="", refused=False, not_run=()
        )

    def kept(self, turn: Sequence[Message]) -> tuple[Message, ...]:
        """The messages of this turn, which has ended, as they go into the history."""
        return ended_turn(
            turn,
            self.stopped_text,
            refused=self.refused,
            cut_off=self.state == "failed",
            not_run=self.not_run,
        )


def ended_turn(
    turn: Sequence[Message],
    stopped_text: str,
    *,
    refused: bool,
    cut_off: bool,
    not_run: Sequence[str],
) -> tuple[Message, ...]:
    """A turn's messages as a history has them. `cut_off` says that the token limit stopped it."""
    messages = well_formed(with_not_run(turn, not_run))
    if messages and stopped_text:
        answer = replace(Message.assistant(stopped_text), stopped=not cut_off, cut_off=cut_off)
        return (*messages, answer)
    # If a call has no result, it was a tool's own request that the provider refused.
    return mark_refused(messages) if refused and len(messages) == len(turn) else messages


_HEAD_DEFAULTS = {field.name: field.default for field in fields(Head)}


def head_text(head: Head) -> str:
    given = vars(head).items()
    return encode({name: value for name, value in given if value != _HEAD_DEFAULTS[name]})


def head_write(head: Head) -> Write:
    text = head_text(head)
    filed = head.request_id or head.state not in ("running", "new")
    requests = {head.key: text} if filed else {}
    return Write(head=text, requests=requests, state=head.state, cancel_reason=head.cancel_reason)


def release(store: Store, claim: Claim) -> None:
    """Give a claim up. If it cannot be released, its lease runs out instead."""
    with suppress(StoreError):
        store.commit(claim, Write(release=True))


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise StoreError(
            "A stored record cannot be read: it is damaged, or from a newer release. "
            "Upgrade, or restore the database from a backup."
        ) from error


def read_head(text: str | None) -> Head | None:
    """Every turn reads a head, so only its pending items go through the slower `decode`."""
    if text is None:
        return None
    with reading():
        data = json.loads(text)
        if data["state"] not in get_args(StoredState):
            raise ValueError("unknown state")
        data["pending"] = tuple([decode(Pending, item) for item in data.get("pending", ())])
        data["not_run"] = tuple(data.get("not_run", ()))
        if "usage" in data:
            data["usage"] = from_fields(Usage, data["usage"])
        if "blocked_by" in data:
            data["blocked_by"] = tuple(data["blocked_by"])
        return from_fields(Head, data)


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
