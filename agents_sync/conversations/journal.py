"""The journal of a run on a stored conversation. It owns the claim, from `open` to `close`.

Nothing is written until the first commit, so a refusal changes nothing. Each commit is one `Write`.
The first also stores what `opening.py` has prepared, and the last what `closing.py` adds.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

from agents_sync.codec import Storable
from agents_sync.conversations import states
from agents_sync.conversations.admission import admit, input_digest
from agents_sync.conversations.cancelling import end_if_stopping
from agents_sync.conversations.closing import Remains, close_turn
from agents_sync.conversations.contents import cuts_text, task_record
from agents_sync.conversations.editing import title_for
from agents_sync.conversations.files import plain
from agents_sync.conversations.inbox import ClaimedInbox, Item, Withdrawn, inbox_of
from agents_sync.conversations.opening import UNREAD, Opening, open_turn
from agents_sync.conversations.records import read_events, with_head
from agents_sync.conversations.regenerating import before_the_answer, worth_keeping
from agents_sync.conversations.request import StoredRequest
from agents_sync.conversations.states import Head
from agents_sync.conversations.steering import InboxSteering, Steering
from agents_sync.conversations.storage import Storage
from agents_sync.errors import (
    ClaimLostError,
    StoreError,
    ThreadBusyError,
    ThreadStateError,
    for_visitor,
)
from agents_sync.events import (
    Cancelled,
    Completed,
    DurableEvent,
    Failed,
    Outcome,
    Suspended,
    ThreadRewound,
)
from agents_sync.frozen import copy_with
from agents_sync.kernel.journal import (
    INPUT_TASK,
    Commit,
    TaskResult,
)
from agents_sync.kernel.request import RequestKind
from agents_sync.kernel.run import Run
from agents_sync.limits.ledger import Charge, split
from agents_sync.limits.meter import Meter, StoreBackedJournal
from agents_sync.model import File, Message
from agents_sync.store.base import Claim, Write

T = TypeVar("T")


class StoredJournal(StoreBackedJournal):
    """A journal whose commits go to the store, under a claim on the conversation."""

    #: Whether the run only stores its request for a worker.
    submitting = False
    head: Head
    inbox: ClaimedInbox
    _opening: Opening

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self.storage = storage
        self._claim: Claim | None = None
        self._holds_claim = False
        self._is_first_commit = True
        self._is_worker = False
        self._order = 0
        #: What to commit before the run's code begins, such as answers. `None` makes no commit.
        self._opening_results: Mapping[str, TaskResult] | None = None
        #: The charges in the commit under way. If that fails, they go into the next.
        self._paying: list[Charge] = []
        #: The stored results of the turn's tasks, in order, and the digests of their files.
        self._stored: dict[str, Any] = {}
        self._digests: set[str] = set()
        #: By the key of the task whose commit takes it out of the inbox: an item, and its receipt.
        self._taking: dict[str, tuple[Item, Head | None]] = {}

    # Opening

    def open(self, run: Run) -> Outcome | None:
        try:
            earlier_outcome = super().open(run)
            # An item is taken now, while finding it withdrawn can still refuse the run.
            if self._taking and self._opening_results:
                self.commit([], self._opening_results)
                self._opening_results = None
        except Withdrawn:
            raise ThreadBusyError("The message was withdrawn before its turn began.") from None
        except Exception as error:
            # A worker that cannot open its turn would only send for that turn again.
            is_stuck = run.request.kind == "work" and not isinstance(error, ThreadBusyError)
            if self.meter:
                self.meter.withdraw(wake_others=not is_stuck)
            raise
        if earlier_outcome and self.meter:
            self.meter.withdraw()
        return earlier_outcome

    def _open(self, run: Run) -> Outcome | None:
        def open_meter(user_id: str | None) -> Meter:
            self.meter = meter = Meter(self.storage.ledger, run, user_id)
            return meter

        storage, request = self.storage, cast(StoredRequest, run.request)
        self._is_worker = request.kind == "work"
        admitted = admit(storage, request, open_meter, submitting=self.submitting)
        if isinstance(admitted, Outcome):
            return admitted
        claim, request, plan, _ = admitted
        self._claim, self._holds_claim, row = claim, True, claim.thread
        self._opening = opening = open_turn(storage, admitted, run.id)
        self.head = self._first_head(opening.head, opening.kind)
        self.inbox, self._seq = ClaimedInbox(storage.store, claim), row.last_seq
        self.turn_id, self.history, self.given = self.head.turn_id, opening.history, opening.given
        self._opening_results, self.messages = opening.results, list(opening.messages)
        if opening.continues:
            contents, self._opening_results = opening.contents, opening.results or {}
            self._stored, self._order = dict(contents.results), contents.last_order
            self._digests = set(contents.task_digests)
            self.spent.add(
                [*read_events(storage.store, row.incarnation, self.head.seq_before_turn)]
            )
        elif self.head.carried:  # It may keep some of the previous tasks.
            self._digests = set(opening.contents.task_digests)
        if plan.item:
            self._taking[INPUT_TASK] = plan.item, None
        if opening.turns_replaced and storage.relay:
            storage.relay.erase([row.incarnation], claim.fence - 1)
        run.request = copy_with(request, kind=opening.kind, user_id=row.user_id, about=row.about)
        listening = request.member._reads_steers
        steering = InboxSteering(self.inbox, self.head, self._taking, listening=listening)
        run.extensions[Steering] = steering
        storage.hold(claim, run, self.head)
        return None

    def _first_head(self, head: Head, kind: RequestKind) -> Head:
        return head

    def before_executing(self, run: Run) -> None:
        """A run that continues a turn commits at once, so that the attempt is on record."""
        if self._opening_results is not None:
            run.commit([], self._opening_results)

    # Tasks

    def result(self, value: T, codec: Storable[T], messages: Sequence[Message] = ()) -> TaskResult:
        """This is where a message gets its id, its time and its turn."""
        now, number = time.time(), self.head.turn
        stamped = [
            copy_with(each, id=each.id or self.next_id(), time=now, turn=number)
            for each in messages
        ]
        return TaskResult(value, codec.store(value), stamped)

    def has(self, key: str) -> bool:
        return key in self._stored

    def finished(self) -> list[str]:
        return list(self._stored)

    def recall(self, key: str, codec: Storable[T]) -> tuple[T] | None:
        found = super().recall(key, codec)
        if key not in self._stored or (found and found[0] is not UNREAD):
            return found
        try:
            return (codec.restore(self._stored[key]),)
        except (ValueError, TypeError, KeyError) as error:
            raise ThreadStateError(
                f"The stored result of task {key!r} no longer fits its type. Continue with the "
                "code that began this turn, or start a new turn."
            ) from error

    def read_file(self, record: Mapping[str, Any]) -> File:
        return plain(self._opening.contents.files.file(record))

    # Committing

    def commit(self, events: Sequence[DurableEvent], results: Mapping[str, TaskResult]) -> None:
        if (turns := self._opening.turns_replaced) and INPUT_TASK in results:
            events = [*events, self._stamp(ThreadRewound(turns=turns))]
        super().commit(events, results)

    def _write(self, commit: Commit) -> None:
        tasks, files, changes = {}, dict[str, File](), dict[str, Any]()
        for key, result in commit.results.items():
            self._order += 1
            record = task_record(self._order, result.stored, result.messages)
            tasks[key] = self._opening.contents.files.record(record, files)
            if result.cuts:
                changes["compaction"] = cuts_text({**self.history.cuts, **result.cuts})
            if key == INPUT_TASK and result.messages:
                changes |= self._title(result.messages)
        self._digests |= files.keys()
        write, head = self._first_write(), self._head_after(commit)
        if self._is_first_commit or head is not self.head:
            write = with_head(write, head)
        data = {digest: file.data for digest, file in files.items()}
        taking = [self._taking[key] for key in commit.results if key in self._taking]
        write = self._with_events(write, commit.events, tasks=tasks, files=data, **changes)
        self.inbox.commit(write, taking)

    def _first_write(self) -> Write:
        return self._opening.write if self._is_first_commit else Write()

    def _title(self, query: Sequence[Message]) -> dict[str, Any]:
        """The conversation's first query is its title, unless it has been given one."""
        if self._opening.turns_replaced and not title_for(self.history.since(0)):
            return {"title": title_for(query), "clear_title": True}
        return {} if self.inbox.row.title else {"title": title_for(query)}

    def _head_after(self, commit: Commit) -> Head:
        query = commit.results.get(INPUT_TASK) if self._opening.with_query else None
        if query is None:
            return self.head
        head = copy_with(self.head, **self._opening.with_query)
        if head.input_digest not in ("", input_digest(query.value, query.messages[0].files)):
            return copy_with(head, input_digest="")  # A guardrail has rewritten the input.
        return head

    def _apply(self, commit: Commit) -> None:
        self.head, self._is_first_commit = self._head_after(commit), False
        for key, result in commit.results.items():
            self._stored[key] = result.stored
        paid, self._paying = self._paying, []
        self.storage.ledger.paid(paid)
        super()._apply(commit)

    def _was_written(self, events: Sequence[DurableEvent]) -> bool:
        """Ask the store. If it cannot say, the next write finds out: it refuses a taken number."""
        incarnation = self._own_claim().thread.incarnation
        with suppress(StoreError):
            found = self.storage.store.events(incarnation, events[0].seq - 1, 1) if events else []
            return bool(found) and found == [events[0].to_json()]
        return False

    def _with_events(self, write: Write, events: Sequence[DurableEvent], **changes: Any) -> Write:
        """`write`, ready to be committed with its events and the model calls that are unpaid."""
        self._own_claim()
        assert self.meter is not None
        self._paying += self.meter.take_unpaid(last=changes.get("release", False))
        usage, settles = split(self._paying)
        numbered = [(event.seq, event.to_json()) for event in events]
        return copy_with(write, events=numbered, usage=usage, settles=settles, **changes)

    def _own_claim(self) -> Claim:
        """The claim. A tool's forked child has a copy of it, and may unwind through the run."""
        if self._claim is None or self.storage.registry.origin.inherited:
            raise ClaimLostError("This run belongs to the process that this one was forked from.")
        return self._claim

    # Closing

    def close(self, outcome: Outcome | None, *, timed_out: bool = False) -> None:
        try:
            self._close(outcome, timed_out)
        finally:
            if self.meter and not self.storage.registry.origin.inherited:
                unpaid, self._paying = self._paying, []  # Calls count even if the claim is lost.
                self.meter.close(unpaid)

    def _close(self, outcome: Outcome | None, timed_out: bool) -> None:
        claim = self._claim
        if claim is None:
            return
        try:
            super().close(outcome, timed_out=timed_out)
            if isinstance(outcome, Suspended) and not self.submitting:
                end_if_stopping(self.storage, claim.thread.thread_id)
        except KeyboardInterrupt:
            if isinstance(outcome, Cancelled):  # A second Ctrl-C must not wait for the store again.
                assert self.meter is not None
                self._holds_claim = self.meter.may_block = False
            raise
        finally:
            try:
                if self._holds_claim and not self.storage.registry.origin.inherited:
                    self.storage.release(claim)
            finally:
                self.storage.drop(claim, self._run_id, erase=self.blocked_by is not None)
                self._claim = None
                if hasattr(self, "_opening"):
                    self._opening.contents.files.forget()
        # A worker that was refused tells no queue, which would only send it here again.
        if self.inbox.row.inbox if outcome else not self._is_worker:
            self.storage.advance(claim.thread.thread_id)

    def _write_last(self, events: Sequence[DurableEvent], outcome: Outcome) -> None:
        write = self._last_write(outcome, events[-1].seq) if events else Write()
        write = self._with_events(write, events, release=True)
        pending = outcome.pending if isinstance(outcome, Suspended) else ()
        if times := [item.expires_at for item in pending if item.expires_at]:
            self.inbox.commit(write, expires_at=min(times))
        elif self.inbox.row.inbox and inbox_of(self.inbox.row).expires_at:
            self.inbox.commit(write, expires_at=None)
        else:
            self.inbox.commit(write)
        self._holds_claim = False

    def _last_write(self, outcome: Outcome, last_seq: int) -> Write:
        action, facts = self._how_it_ended(outcome)
        if isinstance(outcome, Failed):
            facts["for_visitor"] = for_visitor(self.blocked_by or outcome.cause) or None
        head = states.move(self.head, "running", action, last_seq=last_seq, **facts)
        messages = (*head.remains(self.messages[head.carried :]), *self._opening.later)
        kept, has_query = self._kept_tasks(head), INPUT_TASK in self._stored
        remains = Remains(messages, self._digests, self.history.cuts, kept, has_query)
        write, head = close_turn(self._first_write(), head, self._opening.contents, remains)
        return with_head(write, head)

    def _how_it_ended(self, outcome: Outcome) -> tuple[states.Action, dict[str, Any]]:
        ending = self.ending
        if isinstance(outcome, Completed) and self.answer:
            output, usage, reason = self.answer.stored, outcome.usage, outcome.finish_reason
            facts = {"output": output, "usage": usage, "finish_reason": reason}
            return "complete", {**facts, "sources": outcome.sources}
        if isinstance(outcome, Suspended):
            return "suspend", {"pending": outcome.pending, "not_run": tuple(self.not_run)}
        if block := self.blocked_by:
            return "block", {"blocked_by": (block.guardrail, block.phase), "input_digest": ""}
        if isinstance(outcome, Cancelled):
            return states.CANCELS[outcome.cancel_reason], {"stopped_text": ending.text}
        cut_off = ending.kind == "cut_off"
        return "fail", {"refused": ending.refused, "stopped_text": ending.text, "cut_off": cut_off}

    def _kept_tasks(self, head: Head) -> Mapping[str, Any]:
        """What a composition's turn keeps of its tasks, so that it can be regenerated."""
        if head.phase == "completed":
            if not (self.answer and self.answer.messages):  # An agent wrote the history itself.
                return {}
            return worth_keeping(before_the_answer(self._stored))
        is_composed = not any(message.tool_calls for message in self.messages)
        keeps = head.carried and is_composed and head.phase != "blocked"
        return worth_keeping(self._stored) if keeps else {}
