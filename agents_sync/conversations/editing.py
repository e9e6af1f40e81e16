"""Removing a conversation's last turns, as an edit and a rewind both do, and who may do it.

An edit removes nothing while it is under way. Its head says how many messages it `replaces`, and
`Contents` hides those. The commit that ends the turn erases them, unless a guardrail blocked it:
then they are simply no longer hidden.
"""

from collections.abc import Mapping, Sequence

from agents_sync.conversations.contents import Contents, cuts_before, cuts_text
from agents_sync.conversations.records import filed_heads
from agents_sync.conversations.states import Head
from agents_sync.errors import MovedOnError, ThreadStateError
from agents_sync.frozen import copy_with
from agents_sync.model import Message
from agents_sync.model.history import Cut
from agents_sync.store.base import Write
from agents_sync.store.titles import title_of


def turn_starts(messages: Sequence[Message], after: int = 0) -> list[int]:
    """The index of the first message of each turn whose number is above `after`."""
    numbers = [0, *[message.turn for message in messages]]
    return [index for index, each in enumerate(messages) if each.turn > max(numbers[index], after)]


def title_for(messages: Sequence[Message]) -> str | None:
    """The title that a conversation gets from the first thing that its user said."""
    queries = (each for each in messages if each.role == "user" and not each.hidden)
    return next((title_of(each.text) for each in queries), None)


def turns_from(contents: Contents, length: int, number: int) -> list[Head]:
    """Return the filed heads and receipts from turn `number` on, which starts at index `length`."""
    return [
        turn
        for turn in filed_heads(contents.store, contents.row.incarnation)
        if (turn.turn >= number if turn.is_receipt else turn.first_message >= length)
    ]


def removing(write: Write, length: int, keys: set[str], cuts: Mapping[str, Cut]) -> Write:
    """Add to `write` the erasure of the messages from `length` on, and of any summary of them.

    The heads that are filed under `keys` are erased too.
    """
    compaction = cuts_text(cuts_before(cuts, length))
    keys = {*write.drop_requests, *keys}
    return copy_with(write, keep_messages=length, drop_requests=keys, compaction=compaction)


def check_last_seen(thread_id: str, messages: Sequence[Message], last_seen: str) -> None:
    """Raise if a shown message follows `last_seen`, other than the rest of that turn's answer."""
    ids = ["", *[message.id for message in messages]]
    if last_seen in ids:
        seen = ids.index(last_seen)
        number = messages[seen - 1].turn if seen else 0
        shown = [each for each in messages[seen:] if not each.hidden]
        if not any(each.turn != number or each.role == "user" or each.by for each in shown):
            return
    raise MovedOnError(
        f"Thread {thread_id!r} has moved on since message {last_seen!r}. Read its history again."
    )


def check_editor(
    contents: Contents, messages: Sequence[Message], length: int, editor: str | None
) -> None:
    """Raise if removing the messages from `length` on would lose what another person did."""
    if editor is None:
        return
    turns = turns_from(contents, length, messages[length].turn)
    turns += [contents.head] if contents.head else []
    people = {message.by for message in messages[length:]}
    people |= {name for turn in turns if turn.first_message >= length for name in turn.answered_by}
    if people - {None, editor}:
        raise ThreadStateError(
            f"These turns of thread {contents.row.thread_id!r} hold another person's message or "
            "decision, so they cannot be removed. Send a new message instead."
        )
