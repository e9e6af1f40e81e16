"""Whether a request may run on its conversation, and which turn it begins or continues.

A request is checked before it claims, so that a refusal or a repeated request creates no
conversation, writes nothing and is in nobody's way. It is checked again if the conversation has
moved on by then.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

from agents_sync.codec import to_text
from agents_sync.conversations import states
from agents_sync.conversations.cancelling import end_turn, take_claim
from agents_sync.conversations.files import digest_of
from agents_sync.conversations.outcomes import stored_outcome
from agents_sync.conversations.records import read_head
from agents_sync.conversations.states import Action, Head, Phase
from agents_sync.conversations.storage import Storage
from agents_sync.errors import InputError, StoreError, ThreadStateError
from agents_sync.events import Completed, Outcome, Suspended
from agents_sync.kernel.answers import Answer, checked_answers
from agents_sync.kernel.request import RunRequest
from agents_sync.limits.meter import Meter
from agents_sync.model import File
from agents_sync.store import rules
from agents_sync.store.base import Claim, Store, ThreadRow

_RELEASE_SECONDS = 1.0
#: The actions that go on with a turn, which the limits have counted already.
_CONTINUING = ("resume", "recover", "work", "repeat")


class Plan(NamedTuple):
    """What an admitted request does to the conversation, whose latest turn is `head`."""

    action: Action
    head: Head | None = None
    answers: Sequence[Answer] = ()


class Admission(NamedTuple):
    claim: Claim
    #: With its input validated.
    request: RunRequest
    plan: Plan
    shape: str


def admit(
    storage: Storage,
    request: RunRequest,
    open_meter: Callable[[str | None], Meter],
    *,
    submitting: bool,
) -> Admission | Outcome:
    """Claim the request's conversation, or give the outcome that its `request_id` already has.

    `open_meter(user_id)` gives the run's meter, whose limits may refuse the request.
    """
    assert request.thread_id is not None
    thread_id, is_new = request.thread_id, request.kind == "new"
    row = _settled_row(storage, thread_id, request)
    if row is None and not is_new:
        raise rules.not_found(thread_id)
    request, shape = request.validated(), request.member._shape()
    if is_new:
        _check_storable(request)

    def plan_for(row: ThreadRow, phase: Phase) -> Plan | Outcome:
        return _plan(storage.store, row, phase, request, shape, submitting)

    plan = plan_for(row, states.phase(row)) if row else Plan("begin")
    if isinstance(plan, Outcome):
        return plan
    meter = open_meter(row.user_id if row else request.user)
    with meter.admitting(is_new=plan.action not in _CONTINUING, runs=not submitting):
        claim = take_claim(
            storage,
            thread_id,
            request.tenant_id,
            row,
            create=is_new,
            user_id=request.user_id,
            about=request.about,
        )
    try:
        if not row.same_log(claim.thread) if row else claim.thread.head:
            plan = plan_for(claim.thread, states.phase_unclaimed(claim.thread))
        if not isinstance(plan, Outcome):
            return Admission(claim, request, plan, shape)
    except BaseException:
        storage.release(claim)
        raise
    storage.release(claim)
    return plan


def _settled_row(storage: Storage, thread_id: str, request: RunRequest) -> ThreadRow | None:
    """The conversation's row, once a turn that is being stopped has ended."""
    row = storage.store.thread(thread_id)
    if row is None:
        return None
    row.check_tenant(request.tenant_id, request.user_id)
    if states.is_held(row) and (local := storage.claims.find(row)) and local.holder.stopping:
        local.holder.broadcaster.ended.wait(_RELEASE_SECONDS)  # It is about to free its claim.
    elif states.phase(row) == "stopping":
        end_turn(storage, row)
    else:
        return row
    if row := storage.store.thread(thread_id):
        row.check_tenant(request.tenant_id, request.user_id)
    return row


def _check_storable(request: RunRequest) -> None:
    try:
        request.member._input.store(request.input)
    except StoreError as error:
        raise InputError(str(error)) from error


def _plan(
    store: Store, row: ThreadRow, phase: Phase, request: RunRequest, shape: str, submitting: bool
) -> Plan | Outcome:
    head, action = read_head(row.head), _action(request)
    if request.request_id and (
        earlier := read_head(store.request(row.incarnation, request.request_id))
    ):
        _check_same_input(request, earlier)
        is_latest = head is not None and head.turn_id == earlier.turn_id
        if submitting and is_latest and (earlier.phase == "queued" or phase == "running"):
            return Suspended(pending=())
        if not earlier.can_continue:
            return _earlier_outcome(request, earlier)
        if not is_latest:
            return _overtaken(row, earlier)
        action = "repeat"
    states.check(row.thread_id, phase, action)
    if head is None or action in ("begin", "edit"):
        return Plan(action, head)
    if action == "work" and head.agent_id != request.member.name:
        states.check(row.thread_id, "starting", action)
    if head.shape != shape and not (phase == "queued" and head.queued_as == "new"):
        raise ThreadStateError(
            f"The structure has changed: the turn on thread {row.thread_id!r} was begun by "
            f"{head.agent_id!r}, which had other members or skills than "
            f"{request.member.name!r} has. Continue with the same code, or cancel the thread and "
            "start a new turn."
        )
    if action == "resume":
        answers = checked_answers(request.answers, head.pending, request.member._check_edit)
        return Plan(action, head, answers)
    return Plan(action, head)


def _action(request: RunRequest) -> Action:
    if request.kind != "new":
        return request.kind
    return "begin" if request.keep_turns is None else "edit"


def _overtaken(row: ThreadRow, turn: Head) -> Outcome:
    """The outcome of repeating an unfinished turn's request after other turns, if it has one."""
    if turn.cancel_reason:
        return stored_outcome(turn)
    raise ThreadStateError(
        f"Request {turn.request_id!r} never finished, and thread {row.thread_id!r} has had "
        "other turns since. Use a new request_id."
    )


def _earlier_outcome(request: RunRequest, turn: Head) -> Outcome:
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


def _check_same_input(request: RunRequest, turn: Head) -> None:
    if turn.input_digest and turn.input_digest != input_digest(request.input, request.attachments):
        raise other_input(request.request_id)


def other_input(request_id: str | None) -> InputError:
    return InputError(
        f"Request {request_id!r} was first sent with another input or other files. "
        "Give each new input a new request_id."
    )


def input_digest(input: object, files: Sequence[File]) -> str:
    """A digest that is the same, in any process, for equal inputs with the same files."""
    text = json.dumps([_in_order(input), *map(digest_of, files)])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _in_order(value: Any) -> object:
    """`value` as lists and text, without the chance order of its sets and its dicts' keys."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif hasattr(type(value), "model_fields"):
        value = dict(value)
    if isinstance(value, Mapping | Set):
        items = value.items() if isinstance(value, Mapping) else value
        return sorted(map(_in_order, items), key=json.dumps)
    return list(map(_in_order, value)) if isinstance(value, list | tuple) else to_text(value)
