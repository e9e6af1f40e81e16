"""What the commit that ends a turn does with its messages, its tasks and what it replaces.

While a turn may go on, its messages stay in its tasks. Once it has completed or been blocked, or
another turn begins, they move into the history and the tasks are cleared. The same commit settles
an edit or a regeneration: the messages that it was hiding are erased, or else shown again.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from agents_sync.conversations import editing, states
from agents_sync.conversations.contents import Contents, task_record
from agents_sync.conversations.files import digests_in, digests_of
from agents_sync.conversations.records import filed_heads, head_text
from agents_sync.conversations.states import Head
from agents_sync.frozen import copy_with
from agents_sync.model import Message
from agents_sync.model.history import Cut
from agents_sync.store.base import Write


class Remains(NamedTuple):
    """What a turn leaves behind when it ends."""

    #: What goes into the history, appended messages included.
    messages: Sequence[Message]
    #: The digests of the files in its tasks.
    digests: Set[str]
    cuts: Mapping[str, Cut]
    #: The stored results that outlive it, for a regeneration.
    kept_tasks: Mapping[str, Any] = {}
    #: False if it ended before its query was stored.
    has_query: bool = True


def close_turn(
    write: Write, head: Head, contents: Contents, remains: Remains, *, for_good: bool = False
) -> tuple[Write, Head]:
    """Add the changes that end the turn to `write`. Returns that write, and the head to store.

    `for_good` says that another turn is beginning, so this one can never be continued.
    """
    if head.is_open and not for_good:
        return write, head
    completed, blocked = head.phase == "completed", head.phase == "blocked"
    said, needed = remains.messages, remains.digests
    if said and blocked and head.replaces and not head.carried:
        # What people added during the edit now follows the turns that it was to replace.
        [last] = contents.fetch(end := head.first_message + head.replaces - 1, end + 1)
        said = [copy_with(each, turn=each.turn - head.turn + last.turn) for each in said]
    if for_good or completed or blocked or head.carried:
        record, kept = contents.files.record, enumerate(remains.kept_tasks.items(), 1)
        tasks = {key: record(task_record(order, result, ()), {}) for order, (key, result) in kept}
        messages = [*write.messages, *[record(each, {}) for each in said]]
        write = copy_with(write, messages=messages, tasks=tasks, clear_tasks=True, erase=blocked)
        needed = digests_in([*messages, *tasks.values()]) if needed or head.replaces else needed
    replaces = bool(head.replaces) and (completed if head.carried else not blocked)
    erases = replaces or (blocked and remains.has_query)
    if erases or remains.digests - needed:
        staying = contents.fetch(0, head.first_message if replaces else None)
        write = copy_with(write, keep_files={*needed, *digests_of([*staying, *said])})
        if erases:
            write = copy_with(write, keep_ratings={each.id for each in (*staying, *said)})
        if blocked and erases:
            write = _without_traces(write, head, contents, [*staying, *said])
    if replaces:
        # A regeneration is of the same turn, whose earlier requests and decisions stay on record.
        gone = [] if head.carried else editing.turns_from(contents, head.first_message, head.turn)
        keys = {turn.key for turn in gone} - {head.key}
        write = editing.removing(write, head.first_message, keys, remains.cuts)
    elif head.replaces and not head.carried:
        head = copy_with(head, first_message=head.first_message + head.replaces)
    return write, copy_with(head, replaces=0) if head.replaces else head


def close_for_good(
    contents: Contents, previous: Head | None, unfinished: Sequence[Message]
) -> Write:
    """Make the write that moves the previous turn's `unfinished` messages into the history."""
    if previous is None or not (contents.results or previous.is_open):
        return Write(clear_tasks=True)
    remains = Remains(unfinished, contents.task_digests, contents.cuts)
    write, ended = close_turn(Write(), previous, contents, remains, for_good=True)
    if not previous.is_open:
        return write
    if ended.phase == "suspended":
        ended = states.move(ended, "suspended", "stop")
    ended = copy_with(ended, last_seq=ended.last_seq or contents.row.last_seq)
    return copy_with(write, requests={ended.key: head_text(ended)})


def _without_traces(write: Write, head: Head, contents: Contents, left: Sequence[Message]) -> Write:
    """Add the removal of a blocked turn's traces: a title made from it, and its steers' digests."""
    receipts = {
        receipt.key: head_text(copy_with(receipt, input_digest=""))
        for receipt in filed_heads(contents.store, contents.row.incarnation)
        if receipt.joined == head.key
    }
    requests = {**write.requests, **receipts}
    return copy_with(write, clear_title=True, title=editing.title_for(left), requests=requests)
