"""Whether a request may run on its conversation, and which turn it begins or continues.

A request is checked before it claims, so that a refused or repeated request creates no
conversation, writes nothing and blocks no other. It is checked again after the claim, if the
conversation has changed in between.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

from agents_sync.codec import to_text
from agents_sync.conversations import states
from agents_sync.conversations.answering import checked_answers, expiries
from agents_sync.conversations.appending import append_waiting
from agents_sync.conversations.cancelling import end_turn, take_claim
from agents_sync.conversations.files import digest_of
from agents_sync.conversations.inbox import Item, inbox_of
from agents_sync.conversations.outcomes import stored_outcome
from agents_sync.conversations.records import read_head
from agents_sync.conversations.request import StoredRequest
from agents_sync.conversations.states import Action, Head, Phase
from agents_sync.conversations.storage import Storage
from agents_sync.errors import (
    InputError,
    StoreError,
    TakenOverError,
    ThreadBusyError,
    ThreadStateError,
)
from agents_sync.events import Completed, Outcome, Suspended
from agents_sync.kernel.answers import Answer
from agents_sync.limits.meter import Meter
from agents_sync.model import File
from agents_sync.store import rules
from agents_sync.store.base import Claim, Store, ThreadRow

_RELEASE_SECONDS = 1.0
#: These actions go on with a turn that the limits have counted already.
_COUNTED = (*states.CONTINUING, "deliver")


class Plan(NamedTuple):
    """What an admitted request does to the conversation, whose latest turn is `head`."""

    action: Action
    head: Head | None = None
    answers: Sequence[Answer] = ()
    #: The inbox item that the new turn delivers, if any.
    item: Item | None = None


class Admission(NamedTuple):
    """An admitted request, with its claim. `shape` is the digest of its runnable's structure."""

    claim: Claim
    #: The request, with its input validated.
    request: StoredRequest
    plan: Plan
    shape: str


def admit(
    storage: Storage,
    request: StoredRequest,
    open_meter: Callable[[str | None], Meter],
    *,
    submitting: bool,
) -> Admission | Outcome:
    """Claim the request's conversation, or give the outcome that its `request_id` already has.

    `open_meter(user_id)` gives the run's meter, whose limits may refuse the request.
    """
    assert request.thread_id is not None
    thread_id, has_input = request.thread_id, request.kind == "new" and not request.regenerates
    creates = has_input and not (request.hidden or request.declines)
    row = _settled_row(storage, thread_id, request)
    if row is None and not creates:
        raise rules.not_found(thread_id)
    request, shape = request.validated(), request.member._shape()
    if has_input:
        check_storable(request)

    def plan_for(row: ThreadRow, phase: Phase) -> Plan | Outcome:
        return _plan(storage.store, row, phase, request, shape, submitting)

    plan = plan_for(row, states.phase(row)) if row else Plan("begin")
    if isinstance(plan, Outcome):
        return plan
    meter = open_meter(row.user_id if row else request.user)
    meter.admit(is_new=plan.action not in _COUNTED, runs=not submitting)
    claim = take_claim(
        storage,
        thread_id,
        request.tenant_id,
        row,
        create=creates,
        user_id=request.user_id,
        about=request.about,
    )
    try:
        if not _is_as_planned(row, claim.thread):
            plan = plan_for(claim.thread, states.phase_unclaimed(claim.thread))
        if not isinstance(plan, Outcome):
            return Admission(claim, request, plan, shape)
    except BaseException:
        storage.give_back(claim)
        raise
    storage.give_back(claim)
    return plan


def _is_as_planned(seen: ThreadRow | None, claimed: ThreadRow) -> bool:
    if seen is None:
        return not (claimed.last_seq or claimed.inbox_version)
    return seen.same_log(claimed) and seen.inbox_version == claimed.inbox_version


def _settled_row(storage: Storage, thread_id: str, request: StoredRequest) -> ThreadRow | None:
    """Read the conversation's row, after ending a stopped turn or appending waiting messages."""
    row = storage.find(thread_id, request.tenant_id, request.user_id)
    if row is None:
        return None
    if states.is_held(row) and (local := storage.claims.find(row)) and local.holder.stopping:
        local.holder.broadcaster.ended.wait(_RELEASE_SECONDS)  # It is about to free its claim.
    elif states.phase(row) == "stopping":
        end_turn(storage, row)
    elif row.inbox and not states.is_held(row) and inbox_of(row).of_kind("append"):
        append_waiting(storage, row)
    else:
        return row
    return storage.find(thread_id, request.tenant_id, request.user_id)


def check_storable(request: StoredRequest) -> None:
    try:
        request.member._input.store(request.input)
    except StoreError as error:
        raise InputError(str(error)) from error


def next_work(row: ThreadRow, phase: Phase) -> Plan | None:
    """Return what a worker should do on the conversation now, if anything."""
    head, inbox = read_head(row.head), inbox_of(row)
    if inbox.taken_over_by:
        return None
    if states.allows(phase, "work"):
        return Plan("work", head)
    if head and states.allows(phase, "expire") and (answers := expiries(head.pending, row.now)):
        return Plan("expire", head, answers)
    if states.allows(phase, "deliver") and (item := inbox.next_turn(row.now)):
        return Plan("deliver", head, item=item)
    return None


def _plan(
    store: Store, row: ThreadRow, phase: Phase, request: StoredRequest, shape: str, submitting: bool
) -> Plan | Outcome:
    if request.kind == "work":
        plan = _workers_plan(row, phase, request)
    else:
        plan = Plan(_action(request), read_head(row.head))
        repeated = _repeat(store, row, phase, request, plan.head, submitting)
        if isinstance(repeated, Outcome):
            return repeated
        inbox = inbox_of(row)
        if by := inbox.taken_over_by:
            raise TakenOverError(
                f"Thread {row.thread_id!r} was taken over by {by!r}, so its agent does not run. "
                "Submit messages, or call runtime.hand_back()."
            )
        plan = repeated or plan
        states.check(row.thread_id, phase, plan.action)
        if plan.action == "begin" and any(_goes_first(item, request) for item in inbox.items):
            raise ThreadBusyError(
                f"Thread {row.thread_id!r} has an earlier message in its inbox. Submit this one "
                'with if_busy="queue", or first run that one with runtime.work(), or withdraw it.'
            )
    action, head = plan.action, plan.head
    if action == "decline" and head and {item.id for item in head.pending} != {*request.declines}:
        raise ThreadStateError(
            f"Thread {row.thread_id!r} waits for other items than those declined."
        )
    if head is None or action not in states.CONTINUING:
        return plan
    if head.shape != shape and not (
        phase == "queued" and head.queued_as == "new" and not head.carried
    ):
        raise ThreadStateError(
            f"The structure has changed: the turn on thread {row.thread_id!r} was begun by "
            f"{head.agent_id!r}, which had other members or skills than "
            f"{request.member.name!r} has. Continue with the same code, or cancel the thread and "
            "start a new turn."
        )
    if action == "resume":
        check_edit = request.member._check_edit
        return Plan(
            action, head, checked_answers(request.answers, head.pending, check_edit, row.now)
        )
    return plan


def _goes_first(item: Item, request: StoredRequest) -> bool:
    """Whether a waiting item must be delivered before the request may begin a turn.

    A user waits only for messages that they can see and withdraw, and nobody waits for a timer.
    Otherwise a late sweep would shut the user out. A steer that the new turn will read is no
    obstacle either: `Session.steer` leaves one if its run fails, and there may be no worker.
    """
    if item.kind == "append" or item.timed or (item.own and not request.hidden):
        return False
    member = request.member
    return not (item.kind == "steer" and item.agent_id == member.name and member._reads_steers)


def _action(request: StoredRequest) -> Action:
    if request.kind != "new":
        return request.kind
    if request.regenerates:
        return "regenerate"
    if request.declines:
        return "decline"
    return "begin" if request.keep_turns is None else "edit"


def _workers_plan(row: ThreadRow, phase: Phase, request: StoredRequest) -> Plan:
    """Return the next work. Raises if that is no longer the turn that the worker came for."""
    plan = next_work(row, phase)
    turn = plan and (plan.item or plan.head)
    if plan and turn and (turn.agent_id, turn.key) == (request.member.name, request.works_on):
        return plan
    raise ThreadBusyError(f"Another worker has taken the turn on thread {row.thread_id!r}.")


def _repeat(
    store: Store,
    row: ThreadRow,
    phase: Phase,
    request: StoredRequest,
    head: Head | None,
    submitting: bool,
) -> Plan | Outcome | None:
    """Handle a request id that was used before: continue its turn, or return its outcome.

    Returns `None` if the id is new.
    """
    key = request.key
    earlier = key and (inbox_of(row).find(key) or read_head(store.request(row.incarnation, key)))
    if not earlier:
        return None
    if earlier.input_digest:
        check_repeat(earlier, input_digest(request.input, request.attachments))
    if isinstance(earlier, Item) or earlier.is_receipt:
        if submitting:
            return Suspended(pending=())
        error = ThreadBusyError if isinstance(earlier, Item) else ThreadStateError
        raise error(
            f"Request {request.request_id!r} went into the inbox of thread {row.thread_id!r}. "
            "Follow it, or use a new request_id."
        )
    is_latest = head is not None and head.key == earlier.key
    if not earlier.can_continue:
        return _earlier_outcome(request, earlier)
    is_newer = earlier.seq_before_turn >= row.last_seq  # It has begun since `row` was read.
    if submitting and (
        is_newer or (is_latest and (earlier.phase == "queued" or phase == "running"))
    ):
        return Suspended(pending=())
    if is_newer or (phase in ("starting", "running") and not is_latest):
        states.check(row.thread_id, "running", "repeat")
    return Plan("repeat", head) if is_latest else _overtaken(row, earlier)


def _overtaken(row: ThreadRow, turn: Head) -> Outcome:
    """Return the outcome of an unfinished turn that later turns have followed, or raise."""
    if turn.cancel_reason:
        return stored_outcome(turn)
    raise ThreadStateError(
        f"Request {turn.request_id!r} never finished, and thread {row.thread_id!r} has had "
        "other turns since. Use a new request_id."
    )


def _earlier_outcome(request: StoredRequest, turn: Head) -> Outcome:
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


def check_repeat(earlier: Head | Item, digest: str) -> None:
    """Raise if a request id is sent with another input than it was at first."""
    if earlier.input_digest not in ("", digest):
        raise InputError(
            f"Request {earlier.request_id!r} was first sent with another input or other files. "
            "Give each new input a new request_id."
        )


def input_digest(input: object, files: Sequence[File]) -> str:
    """A digest that is the same, in any process, for equal inputs with the same files."""
    text = json.dumps([_in_order(input), *map(digest_of, files)])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _in_order(value: Any) -> object:
    """Return `value` as lists and text, with its sets and its dicts' keys sorted."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif hasattr(type(value), "model_fields"):
        value = dict(value)
    if isinstance(value, Mapping | Set):
        items = value.items() if isinstance(value, Mapping) else value
        return sorted(map(_in_order, items), key=json.dumps)
    return list(map(_in_order, value)) if isinstance(value, list | tuple) else to_text(value)
