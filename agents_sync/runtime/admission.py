"""Whether a job may run on its thread, and where in the thread's turn it begins.

A job is judged before it claims, so that a refusal or a repeated request creates no thread,
writes nothing and is in nobody's way. It is judged again if the thread has moved on by then.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from agents_sync.codec import Record
from agents_sync.errors import GuardrailError, ThreadStateError
from agents_sync.events import Cancelled, Completed, Failed, Outcome, Suspended
from agents_sync.runtime.answers import Answer, checked_answers
from agents_sync.runtime.engine import Storage
from agents_sync.runtime.feed import Feed
from agents_sync.runtime.job import Job
from agents_sync.runtime.journal import Entry, new_id
from agents_sync.runtime.records import Head, read_contents, read_head
from agents_sync.runtime.thread_journal import ThreadJournal, release
from agents_sync.store import rules
from agents_sync.store.base import Claim, Store, ThreadRow

INPUT_TASK = "input"
ANSWER = Record(Answer)

_LETTING_GO_SECONDS = 1.0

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


def answer_key(pending_id: str) -> str:
    return f"!{pending_id}"


@dataclass(frozen=True)
class Admitted:
    claim: Claim
    journal: ThreadJournal
    job: Job
    answers: dict[str, Entry]


@dataclass(frozen=True)
class _Plan:
    """The turn to go on with, or none for a new one, and the answers that it gets."""

    turn: Head | None = None
    answers: Sequence[Answer] = ()


def admit(storage: Storage, job: Job, run_id: str, feed: Feed) -> Admitted | Outcome:
    """Claim the job's thread, or give the outcome that its `request_id` already has."""
    store, thread_id = storage.store, job.thread_id
    assert thread_id is not None
    row = store.thread(thread_id)
    if row and row.held and (holder := storage.holder(row)) and holder.stopping:
        row.check_tenant(job.tenant_id)
        holder.feed.ended.wait(_LETTING_GO_SECONDS)  # a run just cancelled is about to let go
        row = store.thread(thread_id)
    if row:
        row.check_tenant(job.tenant_id)
    elif job.kind != "new":
        raise rules.not_found(thread_id)
    job, shape = replace(job, input=job.accept()), job.member._shape()
    plan = _judge(store, row, job, shape) if row else _Plan()
    if isinstance(plan, Outcome):
        return plan

    claim = store.claim(thread_id, job.tenant_id, storage.lease, create=job.kind == "new")
    try:
        if not (row and row.same_log(claim.thread)):
            plan = _judge(store, replace(claim.thread, held=False), job, shape)
        if not isinstance(plan, Outcome):
            return _open(store, claim, job, plan, run_id, shape, feed)
    except BaseException:
        release(store, claim)
        raise
    release(store, claim)
    return plan


def _judge(store: Store, row: ThreadRow, job: Job, shape: str) -> _Plan | Outcome:
    earlier = read_head(store.request(row.incarnation, job.request_id)) if job.request_id else None
    if earlier and (outcome := _outcome(job, earlier)):
        return outcome
    rules.check_claimable(row, job.tenant_id)
    head = read_head(row.head)
    if earlier and (head is None or earlier.turn_id != head.turn_id):
        raise ThreadStateError(
            f"Request {job.request_id!r} never finished, and thread {row.thread_id!r} has had "
            "other turns since. Use a new request_id."
        )
    state = head.state if head else None
    if state not in _NEEDS[job.kind]:
        verb = "start a turn" if job.kind == "new" else job.kind
        raise ThreadStateError(f"Cannot {verb}: thread {row.thread_id!r} {_REMEDIES[state]}.")
    if head is None or (job.kind == "new" and not earlier):
        return _Plan()
    if head.shape != shape:
        raise ThreadStateError(
            f"The structure has changed: the turn on thread {row.thread_id!r} was begun by "
            f"{head.agent_id!r}, which had other members or skills than "
            f"{job.member.name!r} has. Continue with the same code, or cancel the thread and "
            "start a new turn."
        )
    if job.kind == "resume":
        return _Plan(head, checked_answers(job.answers, head.pending, job.member._check_edit))
    return _Plan(head)


def _outcome(job: Job, request: Head) -> Outcome | None:
    """What a request came to, unless it failed, crashed or is still running."""
    match request.state:
        case "suspended":
            return Suspended(pending=request.pending)
        case "cancelled":
            return Cancelled()
        case "blocked":
            guardrail, phase = request.blocked_by or ("", "")
            message = f"Guardrail {guardrail!r} blocked the {phase} of request {job.request_id!r}."
            return Failed(cause=GuardrailError(message, guardrail=guardrail, phase=phase))
        case "completed":
            try:
                output = job.member._output.restore(request.output)
            except ValueError as error:
                raise ThreadStateError(
                    f"Request {job.request_id!r} was answered by {request.agent_id!r}, and not "
                    f"with a {job.member._output.name}. Use a new request_id."
                ) from error
            reason = request.finish_reason
            return Completed(output=output, usage=request.usage, finish_reason=reason)
    return None


def _open(
    store: Store, claim: Claim, job: Job, plan: _Plan, run_id: str, shape: str, feed: Feed
) -> Admitted:
    row = claim.thread
    contents = read_contents(store, row)
    if plan.turn and INPUT_TASK in contents.results:
        head = replace(plan.turn, state="running", run_id=run_id, pending=())
        journal = ThreadJournal(feed, store, claim, head, contents, new=False)
        answers = {answer_key(each.id): journal.entry(each, ANSWER) for each in plan.answers}
        job = replace(job, kind="recover") if job.kind == "new" else job
        return Admitted(claim, journal, job, answers)
    if job.kind != "new":
        raise ThreadStateError(
            f"The turn on thread {row.thread_id!r} ended before its input was stored. "
            "Send the input again."
        )
    head = Head(
        state="running",
        turn_id=new_id(),
        run_id=run_id,
        agent_id=job.member.name,
        shape=shape,
        seq_before_turn=row.last_seq,
        request_id=job.request_id,
    )
    return Admitted(claim, ThreadJournal(feed, store, claim, head, contents, new=True), job, {})
