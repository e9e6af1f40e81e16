"""The journal of a run on a stored conversation. It owns the claim, from `open` to `close`.

Nothing is written until the first commit, so a refusal changes nothing. Each commit is one `Write`.
The first also stores the turn's head and closes any unfinished turn before it. The last stores how
the turn ended and releases the claim. If the turn is over for good, it also moves the turn's
messages from its tasks into the history.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from agents_sync.codec import Storable
from agents_sync.conversations import editing, states
from agents_sync.conversations.admission import Admission, admit, input_digest
from agents_sync.conversations.cancelling import end_if_stopping
from agents_sync.conversations.contents import Contents, cuts_before, cuts_text, task_record
from agents_sync.conversations.files import digests_in, loaded, plain
from agents_sync.conversations.records import head_text, read_events, with_head
from agents_sync.conversations.states import Head
from agents_sync.conversations.storage import Storage
from agents_sync.errors import ClaimLostError, StoreError, ThreadStateError, for_visitor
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
from agents_sync.kernel.history import History
from agents_sync.kernel.journal import (
    ANSWER,
    INPUT_TASK,
    Commit,
    Journal,
    TaskResult,
    answer_key,
    new_id,
)
from agents_sync.kernel.request import RequestKind
from agents_sync.kernel.run import Run
from agents_sync.limits.ledger import Charge, split
from agents_sync.limits.meter import Meter
from agents_sync.model import File, Message
from agents_sync.store.base import Claim, Write
from agents_sync.store.titles import title_of

T = TypeVar("T")


class StoredJournal(Journal):
    #: Whether the run only stores its request for a worker.
    submitting = False
    head: Head
    _contents: Contents

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self._storage = storage
        self._store = storage.store
        self._claim: Claim | None = None
        self._holds_claim = False
        self._order = 0
        #: The charges in the commit under way. If that fails, they go into the next.
        self._paying: list[Charge] = []
        #: The stored results of the turn's earlier runs.
        self._earlier: Mapping[str, Any] = {}
        #: What the first commit must write besides the head, until it has been made.
        self._opening: Write | None = Write()
        #: What the head gains in the commit of the query, and the turns that it then replaces.
        self._with_query: dict[str, Any] = {}
        self._turns_replaced = 0
        #: The digests of the files that the turn's tasks have stored.
        self._digests: set[str] = set()

    # Opening

    def _open(self, run: Run) -> Outcome | None:
        def open_meter(user_id: str | None) -> Meter:
            self.meter = meter = Meter(self._storage.ledger, run, user_id)
            return meter

        admitted = admit(self._storage, run.request, open_meter, submitting=self.submitting)
        if isinstance(admitted, Outcome):
            return admitted
        self._claim, self._holds_claim = admitted.claim, True
        claim, request, plan, _ = admitted
        row, self._seq = claim.thread, claim.thread.last_seq
        # With compaction, each agent reads just the messages that it sends.
        lazy = row.compaction not in (None, "{}") and request.keep_turns is None
        self._contents = Contents(self._store, row, plan.head, lazy)
        if plan.action not in ("begin", "edit") and INPUT_TASK in self._contents.results:
            kind = self._continue_turn(admitted)
        elif request.kind == "new":
            kind = self._begin_turn(admitted)
        else:
            raise ThreadStateError(
                f"The turn on thread {row.thread_id!r} ended before its input was stored. "
                "Send the input again."
            )
        self.head, self.turn_id = self._first_head(self.head, kind), self.head.turn_id
        run.request = copy_with(request, kind=kind, user_id=row.user_id, about=row.about)
        self._storage.hold(claim, run, self.head)
        return None

    def _first_head(self, head: Head, kind: RequestKind) -> Head:
        return head

    def _begin_turn(self, admitted: Admission) -> RequestKind:
        contents, request, row = self._contents, admitted.request, admitted.claim.thread
        unfinished = contents.ended_turn()
        self.history = contents.history(*unfinished)
        self._opening = self._closing_previous(unfinished)
        head = Head(
            turn_id=new_id(),
            run_id=self._run_id,
            agent_id=request.member.name,
            shape=admitted.shape,
            seq_before_turn=row.last_seq,
            first_message=self.history.length,
            request_id=request.request_id,
        )
        if request.request_id:
            self._with_query["input_digest"] = input_digest(request.input, request.attachments)
        if request.keep_turns is not None:
            self._plan_edit(request.keep_turns, admitted.claim)
        action = admitted.plan.action
        if action != "repeat":
            action = "edit" if self._turns_replaced else "begin"
        states.check(row.thread_id, phase := states.phase_unclaimed(row), action)
        self.head = states.move(head, phase, action)
        return "new"

    def _closing_previous(self, unfinished: Sequence[Message]) -> Write:
        """The write that ends the previous turn for good, if it did not end by itself."""
        contents, previous = self._contents, self._contents.head
        self._digests = contents.task_digests
        write = self._clearing_tasks(Write(), unfinished, previous)
        self._digests = set()
        if previous is None or not previous.is_open:
            return write
        if previous.replaces:
            write, previous = editing.end_edit(write, previous, contents, contents.cuts)
        if previous.phase == "suspended":
            previous = states.move(previous, "suspended", "stop")
        previous = copy_with(previous, last_seq=previous.last_seq or self._seq)
        return copy_with(write, requests={previous.key: head_text(previous)})

    def _plan_edit(self, keep_turns: int, claim: Claim) -> None:
        """Replace the later turns in the query's commit, so that a refused query removes none."""
        messages = self.history.since(0)
        if starts := editing.turn_starts(messages)[keep_turns:]:
            length, self._turns_replaced = starts[0], len(starts)
            self._with_query |= {"first_message": length, "replaces": len(messages) - length}
            self.history = History(messages[:length], cuts=cuts_before(self.history.cuts, length))
            if relay := self._storage.relay:
                relay.erase([claim.thread.incarnation], claim.fence - 1)

    def _continue_turn(self, admitted: Admission) -> RequestKind:
        contents, row = self._contents, admitted.claim.thread
        (action, turn, answers), phase = admitted.plan, states.phase_unclaimed(row)
        assert turn is not None
        changes: dict[str, Any] = {"run_id": self._run_id, "shape": admitted.shape}
        if action != "work":
            changes |= {"queued_as": None, "timeout": None, "crashes": 0}
        elif phase != "queued":  # A shutdown counts too: a tool may have called `sys.exit`.
            in_a_row = turn.crashes if contents.last_order == turn.tasks_at_crash else 0
            changes |= {"crashes": in_a_row + 1, "tasks_at_crash": contents.last_order}
        self.head = states.move(turn.without_ending(), phase, action, **changes)
        self.history, self._digests = contents.history(), contents.task_digests
        self._earlier, self._order = contents.results, contents.last_order
        self.messages += map(loaded, contents.turn)
        self._count(list(read_events(self._store, row.incarnation, turn.seq_before_turn)))
        self.opening_results = {answer_key(each.id): self.result(each, ANSWER) for each in answers}
        if phase == "queued" and turn.queued_as:
            return turn.queued_as
        return "resume" if action == "resume" else "recover"

    # Tasks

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

    # Committing

    def commit(self, events: Sequence[DurableEvent], results: Mapping[str, TaskResult]) -> None:
        if self._turns_replaced and INPUT_TASK in results:
            events = [*events, self._stamp(ThreadRewound(turns=self._turns_replaced))]
        super().commit(events, results)

    def _write(self, commit: Commit) -> None:
        tasks, files, changes = {}, dict[str, File](), dict[str, Any]()
        for key, result in commit.results.items():
            self._order += 1
            record = task_record(self._order, result.stored, result.messages)
            tasks[key] = self._contents.files.record(record, files)
            if result.cuts:
                changes["compaction"] = cuts_text({**self.history.cuts, **result.cuts})
            if key == INPUT_TASK and not self.history.length:
                changes["title"] = title_of(result.messages[0].text)
                changes["clear_title"] = bool(self._turns_replaced)
        self._digests |= files.keys()
        write, head = self._opening or Write(), self._head_after(commit)
        if self._opening or head is not self.head:
            write = with_head(write, head)
        data = {digest: file.data for digest, file in files.items()}
        self._send(write, commit.events, tasks=tasks, files=data, **changes)

    def _head_after(self, commit: Commit) -> Head:
        query = commit.results.get(INPUT_TASK) if self._with_query else None
        if query is None:
            return self.head
        head = copy_with(self.head, **self._with_query)
        if head.input_digest not in ("", input_digest(query.value, query.messages[0].files)):
            return copy_with(head, input_digest="")  # A guardrail has rewritten the input.
        return head

    def _apply(self, commit: Commit) -> None:
        self.head, self._opening = self._head_after(commit), None
        paid, self._paying = self._paying, []
        self._storage.ledger.paid(paid)
        super()._apply(commit)

    def _was_written(self, events: Sequence[DurableEvent]) -> bool:
        """Ask the store. If it cannot say, the next write finds out: it refuses a taken number."""
        incarnation = self._own_claim().thread.incarnation
        with suppress(StoreError):
            found = self._store.events(incarnation, events[0].seq - 1, 1) if events else []
            return bool(found) and found == [events[0].to_json()]
        return False

    def _send(self, write: Write, events: Sequence[DurableEvent], **changes: Any) -> None:
        numbered = [(event.seq, event.to_json()) for event in events]
        claim = self._own_claim()
        self._paying += self.meter.take_unpaid(last=changes.get("release", False))
        changes["usage"], changes["settles"] = split(self._paying)
        self._store.commit(claim, copy_with(write, events=numbered, **changes))

    def _own_claim(self) -> Claim:
        """The claim. A tool's forked child has a copy of it, and may unwind through the run."""
        if self._claim is None or self._storage.registry.origin.inherited:
            raise ClaimLostError("This run belongs to the process that this one was forked from.")
        return self._claim

    # Closing

    def close(self, outcome: Outcome | None, *, timed_out: bool = False) -> None:
        try:
            self._close(outcome, timed_out)
        finally:
            if self.meter and not self._storage.registry.origin.inherited:
                unpaid, self._paying = self._paying, []  # Calls count even if the claim is lost.
                self.meter.close(unpaid)

    def _close(self, outcome: Outcome | None, timed_out: bool) -> None:
        claim = self._claim
        if claim is None:
            return
        try:
            super().close(outcome, timed_out=timed_out)
            if isinstance(outcome, Suspended) and not self.submitting:
                end_if_stopping(self._storage, claim.thread.thread_id)
        except KeyboardInterrupt:
            if isinstance(outcome, Cancelled):  # A second Ctrl-C must not wait for the store again.
                self._holds_claim, self.meter = False, None
            raise
        finally:
            try:
                if self._holds_claim and not self._storage.registry.origin.inherited:
                    self._storage.release(claim)
            finally:
                self._storage.drop(claim, self._run_id, erase=self.blocked_by is not None)
                self._claim = None
                if hasattr(self, "_contents"):
                    self._contents.files.forget()

    def _write_last(self, events: Sequence[DurableEvent], outcome: Outcome) -> None:
        write = self._last_write(outcome, events[-1].seq) if events else Write()
        self._send(write, events, release=True)
        self._holds_claim = False

    def _last_write(self, outcome: Outcome, last_seq: int) -> Write:
        action, facts = self._how_it_ended(outcome)
        if isinstance(outcome, Failed):
            facts["for_visitor"] = for_visitor(self.blocked_by or outcome.cause) or None
        head = states.move(self.head, "running", action, last_seq=last_seq, **facts)
        write = self._opening or Write()
        if action == "block":  # The first query is also the conversation's title.
            has_title = not self.history.length and INPUT_TASK in {**self._earlier, **self._results}
            write = copy_with(write, erase=True, clear_title=has_title)
        if action in ("complete", "block"):
            write = self._clearing_tasks(write, self.kept_messages(), head)
        elif head.replaces and not head.is_open:
            write = copy_with(write, keep_files=self._digests)
        if head.replaces and not head.is_open:
            write, head = editing.end_edit(write, head, self._contents, self.history.cuts)
        return with_head(write, head)

    def _how_it_ended(self, outcome: Outcome) -> tuple[states.Action, dict[str, Any]]:
        ending = self.ending
        if isinstance(outcome, Completed) and self.answer:
            output, usage, reason = self.answer.stored, outcome.usage, outcome.finish_reason
            return "complete", {"output": output, "usage": usage, "finish_reason": reason}
        if isinstance(outcome, Suspended):
            return "suspend", {"pending": outcome.pending, "not_run": tuple(self.not_run)}
        if block := self.blocked_by:
            return "block", {"blocked_by": (block.guardrail, block.phase), "input_digest": ""}
        if isinstance(outcome, Cancelled):
            return states.CANCELS[outcome.cancel_reason], {"stopped_text": ending.text}
        return "fail", {"refused": ending.refused, "stopped_text": ending.text}

    def _clearing_tasks(self, write: Write, kept: Sequence[Message], turn: Head | None) -> Write:
        """`write`, which now also moves a turn's `kept` messages into the history, and removes its
        tasks with the files that only they have.
        """
        messages = [*write.messages, *[self._contents.files.record(each, {}) for each in kept]]
        write = copy_with(write, messages=messages, clear_tasks=True)
        if turn and turn.replaces:  # `end_edit` adds the history's files.
            return copy_with(write, keep_files=digests_in(messages))
        if self._digests and self._digests - (needed := digests_in(messages)):
            return copy_with(write, keep_files=needed | self._contents.history_digests())
        return write
