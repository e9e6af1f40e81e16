"""The journal of a run that holds a stored thread."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from agents_sync.codec import Storable, encode
from agents_sync.errors import GuardrailError, StoreError, ThreadStateError
from agents_sync.events import Cancelled, Completed, DurableEvent, Failed, Outcome, Suspended
from agents_sync.model import Message
from agents_sync.model.messages import well_formed
from agents_sync.runtime.feed import Feed
from agents_sync.runtime.journal import Entry, Journal
from agents_sync.runtime.records import Contents, Head, read_events
from agents_sync.store.base import Claim, Store, Write

T = TypeVar("T")


def release(store: Store, claim: Claim) -> None:
    """Give a claim up. If the store will not have it, the lease runs out instead."""
    with suppress(StoreError):
        store.commit(claim, Write(release=True))


class ThreadJournal(Journal):
    stored = True

    def __init__(
        self, feed: Feed, store: Store, claim: Claim, head: Head, contents: Contents, *, new: bool
    ) -> None:
        """Open a new turn, which closes any unfinished one, or else go on with the current one.

        Nothing is written until the first commit, so a refusal changes nothing.
        """
        unfinished = well_formed(contents.said) if new else ()
        super().__init__(feed, contents.history + unfinished)
        self.turn_id = head.turn_id
        self._store = store
        self._claim = claim
        self._head = head
        self._seq = claim.thread.last_seq
        self._opening = Write(
            messages=[encode(message) for message in unfinished],
            clear_tasks=new,
            **self._head_changes(head),
        )
        self._earlier = {} if new else contents.results
        self._order = 0 if new else contents.last_order
        if not new:
            self.said += contents.said
            self._count(list(read_events(store, claim.thread.incarnation, head.seq_before_turn)))

    def entry(self, value: T, codec: Storable[T], said: Sequence[Message] = ()) -> Entry:
        return Entry(value, codec.store(value), said)

    def recall(self, key: str, codec: Storable[T]) -> tuple[T] | None:
        found = super().recall(key, codec)
        if found or key not in self._earlier:
            return found
        try:
            return (codec.restore(self._earlier[key]),)
        except (ValueError, TypeError, KeyError) as error:
            raise ThreadStateError(
                f"The stored result of task {key!r} no longer fits its type. Continue with the "
                "code that began this turn, or start a new turn."
            ) from error

    def _head_changes(self, head: Head) -> dict[str, Any]:
        text = encode(head)
        return {"head": text, "requests": {head.request_id: text} if head.request_id else {}}

    def _write(self, events: Sequence[DurableEvent], entries: Mapping[str, Entry]) -> None:
        tasks = {}
        for key, entry in entries.items():
            self._order += 1
            tasks[key] = encode({"order": self._order, "result": entry.stored, "said": entry.said})
        self._send(replace(self._opening, tasks=tasks), events)

    def _write_last(
        self, events: Sequence[DurableEvent], outcome: Outcome, answer: Entry | None
    ) -> None:
        write = replace(self._opening, release=True)
        match outcome:
            case Completed(usage=usage, finish_reason=reason) if answer:
                head = replace(self._head, state="completed", output=answer.stored)
                head = replace(head, usage=usage, finish_reason=reason)
                said = [encode(message) for message in well_formed(self.said)]
                write = replace(write, messages=[*write.messages, *said], clear_tasks=True)
            case Suspended(pending=pending):
                head = replace(self._head, state="suspended", pending=pending)
            case Failed(cause=GuardrailError()):
                head = replace(self._head, state="blocked")
                write = replace(write, clear_tasks=True, erase=True)
            case _:
                cancelled = isinstance(outcome, Cancelled)
                head = replace(self._head, state="cancelled" if cancelled else "failed")
        try:
            self._send(replace(write, **self._head_changes(head)), events)
        except BaseException:
            release(self._store, self._claim)
            raise

    def _send(self, write: Write, events: Sequence[DurableEvent]) -> None:
        numbered = [(event.seq, event.to_json()) for event in events]
        self._store.commit(self._claim, replace(write, events=numbered))
        self._opening = Write()
