"""Whether a job may run on its thread, and where in the thread's turn it begins."""

from dataclasses import dataclass, replace

from agents_sync.codec import Record
from agents_sync.errors import ThreadBusyError, ThreadStateError
from agents_sync.events import Cancelled, Completed, Outcome, Suspended
from agents_sync.runtime.answers import Answer, checked_answers
from agents_sync.runtime.engine import Storage
from agents_sync.runtime.feed import Feed
from agents_sync.runtime.job import Job
from agents_sync.runtime.journal import Entry, new_id
from agents_sync.runtime.records import Head, read_contents, read_head
from agents_sync.runtime.thread_journal import ThreadJournal, release
from agents_sync.store.base import Claim, Store, ThreadRow

INPUT_TASK = "input"
ANSWER = Record(Answer)


def answer_key(pending_id: str) -> str:
    return f"!{pending_id}"


@dataclass(frozen=True)
class Admitted:
    claim: Claim
    journal: ThreadJournal
    job: Job
    answers: dict[str, Entry]


def admit(storage: Storage, job: Job, run_id: str, feed: Feed) -> Admitted | Outcome:
    """Claim the job's thread, or give the outcome that its `request_id` already has."""
    thread_id = job.thread_id
    assert thread_id is not None
    store = storage.store
    row = store.thread(thread_id)
    if row:
        row.check_tenant(job.tenant_id)
    job = replace(job, input=job.accept())
    if row and (holder := storage.holders.get(row.incarnation)) and holder.stopping:
        holder.feed.ended.wait(storage.lease)  # a run just cancelled is about to let go
    try:
        claim = store.claim(thread_id, job.tenant_id, storage.lease, create=job.kind == "new")
    except ThreadBusyError:
        earlier = row and _earlier_request(store, row, job)
        if earlier and earlier.state == "completed":
            return _outcome(job, earlier)
        raise
    try:
        admitted = _open(store, claim, job, run_id, feed)
    except BaseException:
        release(store, claim)
        raise
    if isinstance(admitted, Outcome):
        release(store, claim)
    return admitted


def _earlier_request(store: Store, row: ThreadRow, job: Job) -> Head | None:
    return read_head(store.request(row.incarnation, job.request_id)) if job.request_id else None


def _outcome(job: Job, head: Head) -> Outcome:
    outcome: Outcome = Cancelled()
    if head.state == "suspended":
        outcome = Suspended(pending=head.pending)
    elif head.state == "completed":
        try:
            output = job.member._output.restore(head.output)
        except ValueError as error:
            raise ThreadStateError(
                f"Request {job.request_id!r} was answered by {head.agent_id!r}, and not with a "
                f"{job.member._output.name}. Use a new request_id."
            ) from error
        outcome = Completed(output=output, usage=head.usage, finish_reason=head.finish_reason)
    return outcome


def _open(store: Store, claim: Claim, job: Job, run_id: str, feed: Feed) -> Admitted | Outcome:
    row = claim.thread
    head = read_head(row.head)
    contents = read_contents(store, row)
    if earlier := _earlier_request(store, row, job):
        if earlier.state in ("completed", "suspended", "cancelled"):
            return _outcome(job, earlier)
        if head is None or earlier.turn_id != head.turn_id:
            raise ThreadStateError(
                f"Request {job.request_id!r} never finished, and thread {row.thread_id!r} has had "
                "other turns since. Use a new request_id."
            )
        if INPUT_TASK in contents.results or head.state == "blocked":
            job = replace(job, kind="recover")

    _check_state(job, head)
    if job.kind == "new" or head is None:
        head = Head(
            state="running",
            turn_id=new_id(),
            run_id=run_id,
            agent_id=job.member.name,
            shape=job.member._shape(),
            seq_before_turn=row.last_seq,
            request_id=job.request_id,
        )
        return Admitted(claim, ThreadJournal(feed, store, claim, head, contents, new=True), job, {})

    if INPUT_TASK not in contents.results:
        raise ThreadStateError(
            f"The turn on thread {row.thread_id!r} ended before its input was stored. "
            "Send the input again."
        )
    if head.shape != job.member._shape():
        raise ThreadStateError(
            f"The structure has changed: the turn on thread {row.thread_id!r} was begun by "
            f"{head.agent_id!r}, which had other members or skills than "
            f"{job.member.name!r} has. Continue with the same code, or cancel the thread and "
            "start a new turn."
        )
    answers = []
    if job.kind == "resume":
        answers = checked_answers(job.answers, head.pending, job.member._check_edit)
    head = replace(head, state="running", run_id=run_id, pending=())
    journal = ThreadJournal(feed, store, claim, head, contents, new=False)
    entries = {answer_key(answer.id): journal.entry(answer, ANSWER) for answer in answers}
    return Admitted(claim, journal, job, entries)


_NEEDS = {
    "new": (None, "running", "completed", "failed", "cancelled", "blocked"),
    "resume": ("suspended",),
    "recover": ("running", "failed", "cancelled"),
}
_REMEDIES = {
    None: "has no turn yet. Start one",
    "running": "was interrupted. Recover it, or start a new turn",
    "failed": "has a failed turn. Recover it, or start a new turn",
    "cancelled": "has a cancelled turn. Recover it, or start a new turn",
    "blocked": "had its turn blocked by a guardrail. Start a new turn",
    "completed": "has completed its turn. The answer is in runtime.status(thread_id).output",
    "suspended": "is suspended. Answer it with resume(), or drop it with runtime.cancel()",
}


def _check_state(job: Job, head: Head | None) -> None:
    state = head.state if head else None
    if state not in _NEEDS[job.kind]:
        verb = "start a turn" if job.kind == "new" else job.kind
        raise ThreadStateError(f"Cannot {verb}: thread {job.thread_id!r} {_REMEDIES[state]}.")
