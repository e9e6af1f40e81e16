"""Whether a request may run on its thread, and where in the thread's turn it begins.

A request is checked before it claims, so that a refusal or a repeated request creates no thread,
writes nothing and is in nobody's way. It is checked again if the thread has moved on by then.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from agents_sync.codec import Record
from agents_sync.errors import ThreadStateError
from agents_sync.events import Completed, Outcome
from agents_sync.runtime.answers import Answer, checked_answers
from agents_sync.runtime.delivery.broadcaster import Broadcaster
from agents_sync.runtime.persistence.journal import new_id
from agents_sync.runtime.persistence.outcomes import stored_outcome
from agents_sync.runtime.persistence.records import Head, read_contents, read_head, release
from agents_sync.runtime.persistence.storage import Storage
from agents_sync.runtime.persistence.stored_journal import StoredJournal
from agents_sync.runtime.request import RunRequest
from agents_sync.store import rules
from agents_sync.store.base import Claim, Store, ThreadRow

INPUT_TASK = "input"
ANSWER = Record(Answer)

_RELEASE_SECONDS = 1.0

_ALLOWED_STATES = {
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


class Admitted(NamedTuple):
    claim: Claim
    request: RunRequest
    journal: StoredJournal


@dataclass(frozen=True)
class _Plan:
    """The turn to go on with, or none for a new one, and the answers that it gets."""

    turn: Head | None = None
    answers: Sequence[Answer] = ()


def admit(
    storage: Storage, request: RunRequest, run_id: str, broadcaster: Broadcaster
) -> Admitted | Outcome:
    """Claim the request's thread, or give the outcome that its `request_id` already has."""
    store, thread_id = storage.store, request.thread_id
    assert thread_id is not None
    row = store.thread(thread_id)
    if row and row.held and (local := storage.claims.find(row)) and local.holder.stopping:
        row.check_tenant(request.tenant_id)
        local.holder.broadcaster.ended.wait(_RELEASE_SECONDS)  # It is about to free its claim.
        row = store.thread(thread_id)
    if row:
        row.check_tenant(request.tenant_id)
    elif request.kind != "new":
        raise rules.not_found(thread_id)
    request, shape = request.validated(), request.member._shape()
    plan = _plan(store, row, request, shape) if row else _Plan()
    if isinstance(plan, Outcome):
        return plan

    claim = store.claim(thread_id, request.tenant_id, storage.lease, create=request.kind == "new")
    try:
        if not (row and row.same_log(claim.thread)):
            plan = _plan(store, replace(claim.thread, held=False), request, shape)
        if not isinstance(plan, Outcome):
            return _open(store, claim, request, plan, run_id, shape, broadcaster)
    except BaseException:
        release(store, claim)
        raise
    release(store, claim)
    return plan


def _plan(store: Store, row: ThreadRow, request: RunRequest, shape: str) -> _Plan | Outcome:
    earlier = (
        read_head(store.request(row.incarnation, request.request_id))
        if request.request_id
        else None
    )
    if earlier and (outcome := _earlier_outcome(request, earlier)):
        return outcome
    rules.check_claimable(row, request.tenant_id)
    head = read_head(row.head)
    if earlier and (head is None or earlier.turn_id != head.turn_id):
        raise ThreadStateError(
            f"Request {request.request_id!r} never finished, and thread {row.thread_id!r} has had "
            "other turns since. Use a new request_id."
        )
    state = head.state if head else None
    if state not in _ALLOWED_STATES[request.kind]:
        verb = "start a turn" if request.kind == "new" else request.kind
        raise ThreadStateError(f"Cannot {verb}: thread {row.thread_id!r} {_REMEDIES[state]}.")
    if head is None or (request.kind == "new" and not earlier):
        return _Plan()
    if head.shape != shape:
        raise ThreadStateError(
            f"The structure has changed: the turn on thread {row.thread_id!r} was begun by "
            f"{head.agent_id!r}, which had other members or skills than "
            f"{request.member.name!r} has. Continue with the same code, or cancel the thread and "
            "start a new turn."
        )
    if request.kind == "resume":
        return _Plan(
            head, checked_answers(request.answers, head.pending, request.member._check_edit)
        )
    return _Plan(head)


def _earlier_outcome(request: RunRequest, turn: Head) -> Outcome | None:
    """What a repeated request came to, unless it is to be continued."""
    if turn.state in ("running", "failed"):
        return None
    outcome = stored_outcome(turn)
    if not isinstance(outcome, Completed):
        return outcome
    try:
        return replace(outcome, output=request.member._output.restore(turn.output))
    except ValueError as error:
        raise ThreadStateError(
            f"Request {request.request_id!r} was answered by {turn.agent_id!r}, and not "
            f"with a {request.member._output.name}. Use a new request_id."
        ) from error


def _open(
    store: Store,
    claim: Claim,
    request: RunRequest,
    plan: _Plan,
    run_id: str,
    shape: str,
    broadcaster: Broadcaster,
) -> Admitted:
    row = claim.thread
    contents = read_contents(store, row)
    if plan.turn and INPUT_TASK in contents.results:
        head = replace(plan.turn, state="running", run_id=run_id, pending=())
        journal = StoredJournal(broadcaster, store, claim, head, contents, new=False)
        journal.new_answers = {answer_key(a.id): journal.result(a, ANSWER) for a in plan.answers}
        request = replace(request, kind="recover") if request.kind == "new" else request
        return Admitted(claim, request, journal)
    if request.kind != "new":
        raise ThreadStateError(
            f"The turn on thread {row.thread_id!r} ended before its input was stored. "
            "Send the input again."
        )
    head = Head(
        state="running",
        turn_id=new_id(),
        run_id=run_id,
        agent_id=request.member.name,
        shape=shape,
        seq_before_turn=row.last_seq,
        request_id=request.request_id,
    )
    return Admitted(
        claim, request, StoredJournal(broadcaster, store, claim, head, contents, new=True)
    )
