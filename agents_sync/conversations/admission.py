"""Whether a request may run on its thread, and where in the thread's turn it begins.

A request is checked before it claims, so that a refusal or a repeated request creates no thread,
writes nothing and is in nobody's way. It is checked again if the thread has moved on by then.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from agents_sync.codec import Record
from agents_sync.conversations.cancelling import end_turn
from agents_sync.conversations.contents import Contents
from agents_sync.conversations.journal import INPUT_TASK, StoredJournal
from agents_sync.conversations.outcomes import stored_outcome
from agents_sync.conversations.records import Head, read_head, release
from agents_sync.conversations.rewinding import plan_rewind
from agents_sync.conversations.storage import Storage
from agents_sync.errors import ThreadBusyError, ThreadStateError
from agents_sync.events import Completed, Outcome, Suspended
from agents_sync.frozen import copy_with, frozen
from agents_sync.kernel.answers import Answer, checked_answers
from agents_sync.kernel.journal import new_id
from agents_sync.kernel.request import RequestKind, RunRequest
from agents_sync.store import rules
from agents_sync.store.base import Claim, Store, ThreadRow
from agents_sync.streaming.broadcaster import Broadcaster

ANSWER = Record(Answer)

_RELEASE_SECONDS = 1.0

_ALLOWED_STATES = {
    "new": ("new", "running", "completed", "failed", "cancelled", "blocked"),
    "resume": ("suspended",),
    "recover": ("running", "failed", "cancelled"),
}
_REMEDIES = {
    "new": "has no turn to go on with. Start one",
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


@frozen()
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
    if row and row.cancel_requested and row.state == "suspended" and not row.held:
        row.check_tenant(request.tenant_id)
        end_turn(storage, row)  # Its run has yet to do that, and a new claim would clear the flag.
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
            return _open(storage, claim, request, plan, run_id, shape, broadcaster)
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
    if earlier and (outcome := _earlier_outcome(request, earlier, row)):
        return outcome
    rules.check_claimable(row, request.tenant_id)
    head = read_head(row.head)
    if earlier and (head is None or earlier.turn_id != head.turn_id):
        if earlier.state == "cancelled":
            return stored_outcome(earlier)
        raise ThreadStateError(
            f"Request {request.request_id!r} never finished, and thread {row.thread_id!r} has had "
            "other turns since. Use a new request_id."
        )
    if not earlier:
        _check_state(row.thread_id, head, request)
    if head is None or (request.kind == "new" and not earlier):
        return _Plan()
    if head.shape != shape and not (head.state == "queued" and head.queued_as == "new"):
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


def _check_state(thread_id: str, head: Head | None, request: RunRequest) -> None:
    state, kind = head.state if head else "new", request.kind
    if kind == "work":
        if not (head and head.is_unfinished and head.agent_id == request.member.name):
            raise ThreadBusyError(f"Another worker has taken the turn on thread {thread_id!r}.")
    elif state == "queued":
        raise ThreadBusyError(
            f"Thread {thread_id!r} has a turn that waits for a worker. Follow it, or cancel it."
        )
    elif state not in _ALLOWED_STATES[kind] and request.keep_turns is None:
        raise _wrong_state(thread_id, state, kind)


def _wrong_state(thread_id: str, state: str, kind: RequestKind) -> ThreadStateError:
    verb = "start a turn" if kind == "new" else kind
    return ThreadStateError(f"Cannot {verb}: thread {thread_id!r} {_REMEDIES[state]}.")


def _earlier_outcome(request: RunRequest, turn: Head, row: ThreadRow) -> Outcome | None:
    """The outcome that a repeated request already has, or `None` if it is to be continued."""
    under_way = turn.state == "queued" or (
        turn.state == "running" and not turn.last_seq and row.held
    )
    if request.queue and under_way:
        return Suspended(pending=())
    if turn.can_continue:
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
    storage: Storage,
    claim: Claim,
    request: RunRequest,
    plan: _Plan,
    run_id: str,
    shape: str,
    broadcaster: Broadcaster,
) -> Admitted:
    store, row, keep = storage.store, claim.thread, request.keep_turns
    # With compaction, each agent reads just the messages that it sends.
    contents = Contents(store, row, row.message_count if row.compaction and keep is None else 0)
    journal = StoredJournal(broadcaster, store, claim, contents)
    if plan.turn and INPUT_TASK in contents.results:
        request, head = _continued(request, plan.turn, contents.last_order)
        journal.continue_turn(_for_run(copy_with(head, run_id=run_id, shape=shape), request))
        journal.new_answers = {answer_key(a.id): journal.result(a, ANSWER) for a in plan.answers}
    elif request.kind == "new":
        head = Head(
            state="running",
            turn_id=new_id(),
            run_id=run_id,
            agent_id=request.member.name,
            shape=shape,
            seq_before_turn=row.last_seq,
            request_id=request.request_id,
        )
        previous = read_head(row.head)
        rewind = None if keep is None else plan_rewind(store, row, contents, lambda n: n - keep)
        if previous and previous.state == "suspended" and not rewind:
            raise _wrong_state(row.thread_id, previous.state, request.kind)
        if rewind and storage.relay:
            storage.relay.erase([row.incarnation], claim.fence - 1)
        journal.begin_turn(_for_run(head, request), previous, rewind)
    else:
        raise ThreadStateError(
            f"The turn on thread {row.thread_id!r} ended before its input was stored. "
            "Send the input again."
        )
    return Admitted(claim, request, journal)


def _continued(request: RunRequest, turn: Head, tasks: int) -> tuple[RunRequest, Head]:
    """The request and the head of a run that goes on with `turn`, which has finished `tasks`."""
    head = copy_with(turn.without_ending(), state="running", last_seq=0)
    kind: RequestKind = "resume" if request.kind == "resume" else "recover"
    if turn.state == "queued" and turn.queued_as:
        kind = turn.queued_as
    if request.kind != "work":
        head = copy_with(head, queued_as=None, timeout=None, crashes=0)
    elif turn.state != "queued":  # A shutdown counts too: a tool may have called `sys.exit`.
        in_a_row = turn.crashes if tasks == turn.tasks_at_crash else 0
        head = copy_with(head, crashes=in_a_row + 1, tasks_at_crash=tasks)
    return copy_with(request, kind=kind), head


def _for_run(head: Head, request: RunRequest) -> Head:
    if not request.queue:
        return head
    timeout = None if request.timeout == math.inf else request.timeout
    return copy_with(head, state="queued", queued_as=request.kind, timeout=timeout)
