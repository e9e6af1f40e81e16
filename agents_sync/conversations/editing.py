"""Turns that replace earlier ones, and the removal of turns that rewinding shares with them.

An edit removes nothing while it is under way. Its head says how many messages it `replaces`, and
`Contents` hides those. The commit that ends the turn erases them, unless a guardrail blocked it:
then they are simply no longer hidden.
"""

from collections.abc import Mapping, Sequence

from agents_sync.conversations.contents import Contents, cuts_before, cuts_text
from agents_sync.conversations.records import filed_heads
from agents_sync.conversations.states import Head
from agents_sync.frozen import copy_with
from agents_sync.kernel.history import Cut
from agents_sync.model import Message
from agents_sync.store.base import Write
from agents_sync.store.titles import title_of


def turn_starts(messages: Sequence[Message]) -> list[int]:
    """The index of each turn's first message."""
    return [index for index, message in enumerate(messages) if message.role == "user"]


def end_edit(
    write: Write, head: Head, contents: Contents, cuts: Mapping[str, Cut]
) -> tuple[Write, Head]:
    """Add to the `write` that ends the turn of `head` what becomes of the turns that it replaces.

    The write must already say which files the turn itself still needs, in `keep_files`.
    """
    length = head.first_message
    if head.phase != "blocked":
        _, removed = split_turns(contents, length)
        keys = {turn.key for turn in removed} - {head.key}
        keep_files = {*(write.keep_files or ()), *contents.history_digests(length)}
        write = copy_with(removing(write, length, keys, cuts), keep_files=keep_files)
        return write, copy_with(head, replaces=0)
    if not length:
        write = copy_with(write, title=title_of(contents.fetch(0, 1)[0].text))
    write = copy_with(write, keep_files=contents.history_digests())
    return write, copy_with(head, replaces=0, first_message=length + head.replaces)


def removing(write: Write, length: int, keys: set[str], cuts: Mapping[str, Cut]) -> Write:
    """`write`, which now also erases the messages from `length` on, any summary of them, and the
    heads that are filed under `keys`.
    """
    compaction = cuts_text(cuts_before(cuts, length))
    return copy_with(write, keep_messages=length, drop_requests=keys, compaction=compaction)


def split_turns(contents: Contents, length: int) -> tuple[list[Head], list[Head]]:
    """The filed heads of the turns before the message at `length`, and those of the rest."""
    filed = filed_heads(contents.store, contents.row.incarnation)
    kept = [turn for turn in filed if turn.first_message < length]
    return kept, [turn for turn in filed if turn.first_message >= length]
