"""How an admitted run begins: the head of its turn, the history that it reads, and its first write.

This only reads. `StoredJournal` makes the write with the run's first commit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import time
from typing import Any

from agents_sync.conversations import closing, editing, regenerating, states
from agents_sync.conversations.admission import Admission, input_digest
from agents_sync.conversations.contents import Contents, cuts_before
from agents_sync.conversations.files import loaded
from agents_sync.conversations.inbox import Item
from agents_sync.conversations.states import Head
from agents_sync.conversations.storage import Storage
from agents_sync.errors import ThreadStateError
from agents_sync.frozen import copy_with
from agents_sync.kernel.journal import ANSWER, INPUT_TASK, TaskResult, answer_key, new_id
from agents_sync.kernel.request import RequestKind
from agents_sync.model import Message
from agents_sync.model.history import History
from agents_sync.store.base import Write

#: The value of a `TaskResult` that has only its stored form. It is restored when it is recalled.
UNREAD = object()


@dataclass
class Opening:
    """All that `StoredJournal` needs to begin or continue a turn."""

    contents: Contents
    head: Head
    history: History
    kind: RequestKind = "new"
    #: What the first commit writes besides the head, and the results that it stores, if any.
    write: Write = field(default_factory=Write)
    results: Mapping[str, TaskResult] | None = None
    #: Whether it goes on with the turn in `contents`.
    continues: bool = False
    #: The turn's messages so far, and those that it was given ready-made: see `Journal.given`.
    messages: Sequence[Message] = ()
    given: Sequence[Message] = ()
    #: The appended messages that wait for its end.
    later: Sequence[Message] = ()
    #: The head's fields that change only in the commit that stores the query.
    with_query: dict[str, Any] = field(default_factory=dict)
    #: How many turns an edit replaces in that commit.
    turns_replaced: int = 0


def open_turn(storage: Storage, admitted: Admission, run_id: str) -> Opening:
    """Begin a turn or continue the latest, as the admitted request asks. Raises if it cannot."""
    claim, request, plan, _ = admitted
    row, goes_on = claim.thread, plan.action in states.CONTINUING
    # With compaction, each agent reads just the messages that it sends.
    lazy = row.compaction not in (None, "{}") and not request.changes_history
    contents = Contents(
        storage.store, row, plan.head, lazy=lazy, going_on=goes_on, parsed=storage.parsed
    )
    contents.files.claim = claim
    if goes_on and INPUT_TASK in contents.results:
        return _continue(contents, admitted, run_id)
    if request.kind != "new" and not plan.item:
        why = "ended before its input was stored. Send the input again"
        if plan.head and plan.head.carried:
            why = "was a regeneration, which left the old answer. Regenerate again"
        raise ThreadStateError(f"The turn on thread {row.thread_id!r} {why}.")
    return _begin(contents, admitted, run_id)


def _continue(contents: Contents, admitted: Admission, run_id: str) -> Opening:
    action, turn, answers, _ = admitted.plan
    phase = states.phase_unclaimed(contents.row)
    assert turn is not None
    deciders = tuple(dict.fromkeys([*turn.answered_by, *[each.by for each in answers if each.by]]))
    changes: dict[str, Any] = {"run_id": run_id, "shape": admitted.shape, "answered_by": deciders}
    if action == "expire":
        changes |= {"queued_as": "resume", "crashes": 0}
    elif action != "work":
        changes |= {"queued_as": None, "timeout": None, "crashes": 0}
    elif phase != "queued":  # A shutdown counts too: a tool may have called `sys.exit`.
        crashes = crashes_in_a_row(turn, contents)
        changes |= {"crashes": crashes, "tasks_at_crash": contents.last_order}
    head = states.move(turn.without_ending(), phase, action, **changes)
    opening = Opening(contents, head, contents.history(), continues=True, later=contents.later)
    opening.kind = "resume" if phase == "suspended" else "recover"
    if phase == "queued" and turn.queued_as:
        opening.kind = turn.queued_as
    opening.results = {answer_key(a.id): TaskResult(a, ANSWER.store(a)) for a in answers}
    opening.messages = tuple(map(loaded, contents.turn))
    if turn.stopped_text:  # That part of an answer is replaced, and its rating goes with it.
        staying = (*contents.fetch(0, None), *contents.turn, *contents.later)
        opening.write = Write(keep_ratings={each.id for each in staying})
    if head.carried:
        _carry(opening, opening.history.since(0), head.first_message - head.carried)
    elif head.delivered:
        opening.given = opening.messages[:1]
    return opening


def crashes_in_a_row(turn: Head, contents: Contents) -> int:
    """Count the workers that have died since the turn last finished a task, the latest included."""
    return (turn.crashes if contents.last_order == turn.tasks_at_crash else 0) + 1


def _begin(contents: Contents, admitted: Admission, run_id: str) -> Opening:
    claim, request, plan, shape = admitted
    row, previous = claim.thread, plan.head
    if previous and request.declines:
        declined = [item.call_id for item in previous.pending if item.call_id]
        previous = copy_with(previous, declined=tuple(declined))
    unfinished = (*previous.remains(contents.turn), *contents.later) if previous else ()
    history = contents.history(*unfinished)
    head = Head(
        turn_id=new_id(),
        run_id=run_id,
        agent_id=request.member.name,
        shape=shape,
        seq_before_turn=row.last_seq,
        first_message=history.length,
        turn=contents.last_turn_number + 1,
        request_id=request.request_id,
        own=request.hidden,
    )
    write = closing.close_for_good(contents, previous, unfinished)
    opening = Opening(contents, head, history, write=write)
    if request.last_seen is not None:
        editing.check_last_seen(row.thread_id, history.since(0), request.last_seen)
    if plan.item:
        _deliver(opening, plan.item)
    elif request.regenerates:
        _regenerate(opening, admitted)
    else:
        if request.request_id:
            opening.with_query["input_digest"] = input_digest(request.input, request.attachments)
        if request.keep_turns is not None:
            _edit(opening, request.keep_turns, request.edited_by)
    action = "begin" if plan.action == "edit" and not opening.turns_replaced else plan.action
    states.check(row.thread_id, phase := states.phase_unclaimed(row), action)
    opening.head = states.move(opening.head, phase, action)
    return opening


def _edit(opening: Opening, keep_turns: int, edited_by: str | None) -> None:
    """Replace the later turns in the query's commit, so that a refused query removes none."""
    messages = opening.history.since(0)
    if starts := editing.turn_starts(messages, after=keep_turns):
        length, opening.turns_replaced = starts[0], len(starts)
        editing.check_editor(opening.contents, messages, length, edited_by)
        opening.head = copy_with(opening.head, turn=messages[length].turn)
        opening.with_query |= {"first_message": length, "replaces": len(messages) - length}
        opening.history = History(messages[:length], cuts=cuts_before(opening.history.cuts, length))


def _deliver(opening: Opening, item: Item) -> None:
    """Begin the turn of an item, whose message has passed the guardrails already."""
    contents = opening.contents
    message = item.read(contents.store, contents.row.incarnation)
    opening.given = (replace(message, turn=opening.head.turn, time=time()),)
    opening.results = {INPUT_TASK: TaskResult(UNREAD, item.input, opening.given)}
    opening.head = copy_with(
        opening.head,
        request_id=item.request_id,
        own=item.own,
        input_digest=item.input_digest,
        delivered=True,
        queued_as="new",
        timeout=item.timeout,
    )


def _regenerate(opening: Opening, admitted: Admission) -> None:
    contents, member, messages = opening.contents, admitted.request.member, opening.history.since(0)
    start, stop, input, kept_tasks = regenerating.plan(contents, messages, member, admitted.shape)
    opening.head = copy_with(
        opening.head,
        turn=messages[start].turn,
        first_message=stop,
        carried=stop - start,
        replaces=len(messages) - stop,
    )
    opening.results = {
        INPUT_TASK: TaskResult(input, member._input.store(input)),
        **{key: TaskResult(UNREAD, stored) for key, stored in kept_tasks.items()},
    }
    if kept_tasks and contents.head:
        # A task that it finishes must have the idempotency key that it had in the earlier try. Its
        # head then needs a request id, or it would be filed in place of that try's.
        turn_id, request_id = contents.head.turn_id, opening.head.request_id or new_id()
        opening.head = copy_with(opening.head, turn_id=turn_id, request_id=request_id)
        opening.write = copy_with(opening.write, keep_files=None)
    _carry(opening, messages[:stop], start)


def _carry(opening: Opening, messages: Sequence[Message], start: int) -> None:
    """Have a regeneration read the messages from `start` on as its own turn's."""
    carried = [replace(loaded(each), refused=False, ending=None) for each in messages[start:]]
    opening.given, opening.messages = carried, (*carried, *opening.messages)
    opening.history = History(messages[:start], cuts=cuts_before(opening.history.cuts, start))
