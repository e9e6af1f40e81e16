"""The journal of a run that holds a stored thread."""

import json
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from agents_sync._concurrency import forks
from agents_sync.codec import Storable, encode
from agents_sync.conversations.contents import Contents, cuts_text, task_record
from agents_sync.conversations.files import digests_in, digests_of, loaded, plain
from agents_sync.conversations.records import (
    Head,
    head_text,
    head_write,
    read_events,
    release,
)
from agents_sync.conversations.rewinding import Rewind
from agents_sync.errors import ClaimLostError, StoreError, ThreadStateError
from agents_sync.events import (
    Cancelled,
    Completed,
    DurableEvent,
    ModelCallCompleted,
    Outcome,
    Suspended,
    ThreadRewound,
)
from agents_sync.frozen import copy_with
from agents_sync.kernel.history import History
from agents_sync.kernel.journal import Journal, TaskResult
from agents_sync.model import File, Message
from agents_sync.store.base import Claim, Store, UsageRow, Write
from agents_sync.store.titles import title_of
from agents_sync.streaming.broadcaster import Broadcaster

T = TypeVar("T")

INPUT_TASK = "input"
#: Holds the turns that this one replaced, until its tasks are cleared. A block puts them back.
_REPLACED_TASK = "~replaced"


class StoredJournal(Journal):
    """Call `begin_turn` or `continue_turn` first.

    Nothing is written until the first commit, so a refusal changes nothing.
    """

    head: Head

    def __init__(
        self, broadcaster: Broadcaster, store: Store, claim: Claim, contents: Contents
    ) -> None:
        super().__init__(broadcaster, contents.history())
        self.claim = claim
        self._store = store
        self._contents = contents
        self._origin = forks.Origin()
        self._seq = claim.thread.last_seq
        self._order = 0
        self._earlier: Mapping[str, Any] = {}
        #: What the first commit must also write.
        self._opening = Write()
        #: The digests of the files that the turn's tasks have stored.
        self._digests = contents.task_digests
        self._rewind: Rewind | None = None

    def begin_turn(self, head: Head, previous: Head | None, rewind: Rewind | None = None) -> None:
        """This ends the `previous` turn, if it was unfinished.

        The `rewind` is committed with the query, so a query that is refused removes nothing.
        """
        unfinished = previous.kept(self._contents.turn) if previous else ()
        self.history = self._contents.history(*unfinished)
        self.head = copy_with(head, first_message=self.history.length)
        self.turn_id = head.turn_id
        write = self._ending_tasks(head_write(self.head), unfinished, self._contents.results)
        ended = self._ended(previous) if previous else []
        filed = {turn.key: head_text(turn) for turn in ended}
        self._opening, self._digests = copy_with(write, requests={**filed, **write.requests}), set()
        if rewind:
            self._rewind = copy_with(rewind, removed_heads=[*rewind.removed_heads, *ended])
            self.history = History(rewind.kept, cuts=rewind.cuts)
            self.head = copy_with(head, first_message=self.history.length)

    def _ended(self, turn: Head) -> list[Head]:
        """The head to file for a turn that crashed or was suspended, now that another begins."""
        if turn.state == "running":
            return [copy_with(turn, last_seq=self._seq)]
        if turn.state == "suspended":
            return [copy_with(turn, state="cancelled", cancel_reason="requested", pending=())]
        return []

    def continue_turn(self, head: Head) -> None:
        contents = self._contents
        self.head, self.turn_id, self._opening = head, head.turn_id, head_write(head)
        self._earlier, self._order = contents.results, contents.last_order
        self.messages += map(loaded, contents.turn)
        incarnation = self.claim.thread.incarnation
        self._count(list(read_events(self._store, incarnation, head.seq_before_turn)))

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

    def read_file(self, record: Mapping[str, Any]) -> File:
        return plain(self._contents.files.file(record))

    def commit(self, events: Sequence[DurableEvent], results: Mapping[str, TaskResult]) -> None:
        if (rewind := self._rewind) and INPUT_TASK in results:
            head, record = self.head, self._record_of(rewind)
            rewound = ThreadRewound(turns=rewind.turns, agent_id=head.agent_id, run_id=head.run_id)
            events = [*events, rewound]
            results = {**results, _REPLACED_TASK: TaskResult(record, record)}
        super().commit(events, results)

    def _record_of(self, rewind: Rewind) -> dict[str, Any]:
        """All that is needed to undo `rewind`, as JSON data."""
        return {
            "messages": json.loads(self._contents.files.record(rewind.removed, {})),
            "requests": {turn.key: head_text(turn) for turn in rewind.removed_heads},
            "title": self.claim.thread.title,
            "compaction": self.claim.thread.compaction,
        }

    def _was_written(self, events: Sequence[DurableEvent]) -> bool:
        """If the store cannot say, the next write finds out: it refuses a number that is taken."""
        self._check_process()
        with suppress(StoreError):
            incarnation = self.claim.thread.incarnation
            found = self._store.events(incarnation, events[0].seq - 1, 1) if events else []
            if found and found == [events[0].to_json()]:
                self._opening = Write()
                return True
        return False

    def _write(self, events: Sequence[DurableEvent], results: Mapping[str, TaskResult]) -> None:
        self._check_process()
        tasks, files = {}, dict[str, File]()
        changes: dict[str, Any] = {}
        for key, result in results.items():
            self._order += 1
            record = task_record(self._order, result.stored, result.messages)
            tasks[key] = self._contents.files.record(record, files)
            if result.cuts:
                changes["compaction"] = cuts_text({**self.history.cuts, **result.cuts})
            if result.messages and not (self.messages or self.history.length):
                changes["title"] = title_of(result.messages[0].text)
        data = {digest: file.data for digest, file in files.items()}
        self._digests |= data.keys()
        usage = self._usage_of(events)
        write = self._opening
        if self._rewind and _REPLACED_TASK in results:
            self._digests |= digests_of(self._rewind.removed)
            write = copy_with(
                head_write(self.head), clear_tasks=write.clear_tasks, keep_files=write.keep_files
            )
            write = self._rewind.applied_to(write, self.claim.thread)
        self._send(write, events, tasks=tasks, files=data, usage=usage, **changes)

    def _write_last(self, events: Sequence[DurableEvent], outcome: Outcome) -> None:
        self._check_process()
        try:
            write = self._last_write(outcome, events[-1].seq) if events else Write()
            self._send(
                write, events, usage=self._usage_of([*self._unwritten, *events]), release=True
            )
        except BaseException:
            release(self._store, self.claim)
            raise

    def _last_write(self, outcome: Outcome, last_seq: int) -> Write:
        head = self._last_head(outcome, copy_with(self.head, last_seq=last_seq))
        write, results = self._opening, {**self._earlier, **self._results}
        # How many messages this turn was to replace, and does not.
        spared = len(self._rewind.removed) if self._rewind and INPUT_TASK not in results else 0
        if head.state == "blocked":  # The first query is also the thread's title.
            write = copy_with(write, erase=True, clear_title=not (self.history.length or spared))
            if replaced := results.get(_REPLACED_TASK):
                spared, write = len(replaced["messages"]), _putting_back(write, replaced)
        if spared:
            head = copy_with(head, first_message=self.history.length + spared)
        own = head_write(head)
        write = copy_with(
            write,
            head=own.head,
            state=own.state,
            cancel_reason=own.cancel_reason,
            requests={**write.requests, **own.requests},
        )
        if head.state in ("completed", "blocked"):
            return self._ending_tasks(write, self.kept_messages(), results)
        return write

    def _last_head(self, outcome: Outcome, head: Head) -> Head:
        if isinstance(outcome, Completed) and self.answer:
            output, usage, reason = self.answer.stored, outcome.usage, outcome.finish_reason
            return copy_with(
                head, state="completed", output=output, usage=usage, finish_reason=reason
            )
        if isinstance(outcome, Suspended):
            return copy_with(
                head, state="suspended", pending=outcome.pending, not_run=tuple(self.not_run)
            )
        if block := self.blocked_by:
            return copy_with(head, state="blocked", blocked_by=(block.guardrail, block.phase))
        if isinstance(outcome, Cancelled):
            why, text = outcome.cancel_reason, self._stopped_text
            return copy_with(head, state="cancelled", cancel_reason=why, stopped_text=text)
        return copy_with(
            head, state="failed", refused=self._refused, stopped_text=self._stopped_text
        )

    def _ending_tasks(self, write: Write, kept: Sequence[Message], tasks: Container[str]) -> Write:
        """`write`, which now also removes the turn's `tasks`, and the files that only they have."""
        messages = [*write.messages, *[self._contents.files.record(each, {}) for each in kept]]
        erase = write.erase or _REPLACED_TASK in tasks
        write = copy_with(write, messages=messages, clear_tasks=True, erase=erase)
        if self._digests and self._digests - (needed := digests_in(messages)):
            return copy_with(write, keep_files=needed | self._contents.history_digests())
        return write

    def _check_process(self) -> None:
        """A tool's forked child has a copy of the claim, and may unwind through the run."""
        if self._origin.inherited:
            raise ClaimLostError("This run belongs to the process that this one was forked from.")

    def _usage_of(self, events: Sequence[DurableEvent]) -> list[UsageRow]:
        return [
            UsageRow(model=call.model, usage=call.usage, cost=call.estimated_cost)
            for call in events
            if type(call) is ModelCallCompleted
            if call.usage and call.inner_run_id not in self._billed
        ]

    def _send(self, write: Write, events: Sequence[DurableEvent], **changes: Any) -> None:
        numbered = [(event.seq, event.to_json()) for event in events]
        self._store.commit(self.claim, copy_with(write, events=numbered, **changes))
        self._opening = Write()


def _putting_back(write: Write, replaced: Mapping[str, Any]) -> Write:
    """`write`, which now also restores the turns that `StoredJournal._record_of` saved."""
    return copy_with(
        write,
        messages=list(map(encode, replaced["messages"])),
        requests=replaced["requests"],
        title=replaced["title"],
        compaction=replaced["compaction"],
    )
