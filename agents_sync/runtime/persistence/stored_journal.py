"""The journal of a run that holds a stored thread."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from agents_sync.codec import Storable
from agents_sync.errors import ClaimLostError, StoreError, ThreadStateError
from agents_sync.events import Cancelled, Completed, DurableEvent, Outcome, Suspended
from agents_sync.model import Message
from agents_sync.model.messages import well_formed
from agents_sync.runtime.delivery.broadcaster import Broadcaster
from agents_sync.runtime.persistence.journal import Journal, TaskResult
from agents_sync.runtime.persistence.records import (
    Contents,
    Head,
    head_write,
    read_events,
    record,
    release,
    task_record,
)
from agents_sync.store.base import Claim, Store, Write

T = TypeVar("T")


class StoredJournal(Journal):
    head: Head

    def __init__(
        self,
        broadcaster: Broadcaster,
        store: Store,
        claim: Claim,
        head: Head,
        contents: Contents,
        *,
        new: bool,
    ) -> None:
        """Open a new turn, which closes any unfinished one, or else go on with the current one.

        Nothing is written until the first commit, so a refusal changes nothing.
        """
        unfinished = well_formed(contents.turn) if new else ()
        super().__init__(broadcaster, contents.history + unfinished)
        self.turn_id = head.turn_id
        self.claim = claim
        self._store = store
        self._pid = os.getpid()
        self.head = head
        self._seq = claim.thread.last_seq
        self._opening = replace(
            head_write(head), messages=list(map(record, unfinished)), clear_tasks=new
        )
        self._earlier = {} if new else contents.results
        self._order = 0 if new else contents.last_order
        if not new:
            self.messages += contents.turn
            self._count(list(read_events(store, claim.thread.incarnation, head.seq_before_turn)))

    def result(self, value: T, codec: Storable[T], messages: Sequence[Message] = ()) -> TaskResult:
        return TaskResult(value, codec.store(value), messages)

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

    def _was_written(self, events: Sequence[DurableEvent]) -> bool:
        """If the store cannot say, the next write finds out: it refuses a number that is taken."""
        self._check_process()
        with suppress(StoreError):
            found = self._store.events(self.claim.thread.incarnation, self._seq, 1)
            if events and found == [events[0].to_json()]:
                self._opening = Write()
                return True
        return False

    def _write(self, events: Sequence[DurableEvent], results: Mapping[str, TaskResult]) -> None:
        self._check_process()
        tasks = {}
        for key, result in results.items():
            self._order += 1
            tasks[key] = task_record(self._order, result.stored, result.messages)
        self._send(replace(self._opening, tasks=tasks), events)

    def _write_last(self, events: Sequence[DurableEvent], outcome: Outcome) -> None:
        self._check_process()
        try:
            self._send(self._last_write(outcome, events[-1].seq), events)
        except BaseException:
            release(self._store, self.claim)
            raise

    def _last_write(self, outcome: Outcome, last_seq: int) -> Write:
        head, messages = replace(self.head, last_seq=last_seq), list(self._opening.messages)
        if isinstance(outcome, Completed) and self.answer:
            head = replace(head, state="completed", output=self.answer.stored, usage=outcome.usage)
            head = replace(head, finish_reason=outcome.finish_reason)
            messages += map(record, well_formed(self.messages))
        elif isinstance(outcome, Suspended):
            head = replace(head, state="suspended", pending=outcome.pending)
        elif block := self.blocked_by:
            head = replace(head, state="blocked", blocked_by=(block.guardrail, block.phase))
        else:
            head = replace(head, state="cancelled" if isinstance(outcome, Cancelled) else "failed")
        return replace(
            head_write(head),
            messages=messages,
            clear_tasks=self._opening.clear_tasks or head.state in ("completed", "blocked"),
            erase=head.state == "blocked",
            release=True,
        )

    def _check_process(self) -> None:
        """A tool's forked child has a copy of the claim, and may unwind through the run."""
        if os.getpid() != self._pid:
            raise ClaimLostError("This run belongs to the process that this one was forked from.")

    def _send(self, write: Write, events: Sequence[DurableEvent]) -> None:
        numbered = [(event.seq, event.to_json()) for event in events]
        self._store.commit(self.claim, replace(write, events=numbered))
        self._opening = Write()
