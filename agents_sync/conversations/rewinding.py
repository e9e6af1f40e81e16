"""Taking a conversation's last turns out of its history, with all that is stored of them."""

import time
from collections.abc import Callable, Sequence

from agents_sync.conversations import editing, states
from agents_sync.conversations.cancelling import take_claim
from agents_sync.conversations.closing import close_for_good
from agents_sync.conversations.contents import Contents
from agents_sync.conversations.files import digests_of, loaded
from agents_sync.conversations.records import filed_heads, read_head, with_head
from agents_sync.conversations.states import Head
from agents_sync.conversations.storage import Storage
from agents_sync.errors import ThreadStateError
from agents_sync.events import ThreadRewound
from agents_sync.frozen import copy_with
from agents_sync.kernel.journal import new_id
from agents_sync.model import Message
from agents_sync.store.base import Claim, Store, ThreadRow, Write

#: Says how many turns to take out of a history. It is called under the claim.
HowMany = Callable[[Sequence[Message]], int]


def rewind(
    storage: Storage,
    row: ThreadRow,
    how_many: HowMany,
    last_seen: str | None = None,
    edited_by: str | None = None,
) -> list[Message]:
    """Remove the last turns, and return their messages."""
    claim = take_claim(storage, row.thread_id, row.tenant_id, row)
    try:
        removed = _rewind(storage.store, claim, how_many, last_seen, edited_by)
    except BaseException:
        storage.give_back(claim)
        raise
    if not removed:
        storage.release(claim)
    storage.subscriptions.refresh(row.thread_id)
    if storage.relay and removed:
        storage.relay.erase([claim.thread.incarnation], claim.fence)
    storage.advance(row.thread_id)
    return removed


def _rewind(
    store: Store, claim: Claim, how_many: HowMany, last_seen: str | None, edited_by: str | None
) -> list[Message]:
    row, head = claim.thread, read_head(claim.thread.head)
    states.check(row.thread_id, phase := states.phase_unclaimed(row), "rewind")
    contents = Contents(store, row, head)
    messages = contents.as_ended()
    if last_seen is not None:
        editing.check_last_seen(row.thread_id, messages, last_seen)
    starts = editing.turn_starts(messages)
    if (turns := how_many(messages)) < 1:
        return []
    if turns > len(starts):
        raise ThreadStateError(
            f"Cannot rewind {turns} turn(s): thread {row.thread_id!r} has {len(starts)}."
        )
    length = starts[-turns]
    removed = list(map(loaded, messages[length:]))
    editing.check_editor(contents, messages, length, edited_by)
    keys = {turn.key for turn in editing.turns_from(contents, length, messages[length].turn)}
    filed = filed_heads(store, row.incarnation)
    kept_heads = [turn for turn in filed if not (turn.is_receipt or turn.key in keys)]
    agent_id = head.agent_id if head else ""
    # If only messages appended after an unfinished turn are removed, that turn is still in tasks.
    unfinished = messages[len(contents.messages) : length]
    latest = kept_heads[-1] if kept_heads and length and not unfinished else None
    if not (latest and latest.phase == "completed"):
        blank = Head(
            turn_id=new_id(),
            run_id=head.run_id if head else "",
            agent_id=agent_id,
            shape="",
            seq_before_turn=row.last_seq,
        )
        latest = states.move(blank, phase, "rewind")
    seq = row.last_seq + 1
    event = ThreadRewound(turns=turns, agent_id=agent_id, seq=seq, time=time.time())
    write = copy_with(
        close_for_good(contents, head, unfinished) if unfinished else Write(),
        events=[(seq, event.to_json())],
        clear_tasks=True,
        clear_title=editing.title_for(messages[:length]) is None,
        keep_ratings={message.id for message in messages[:length]},
        keep_files=digests_of(messages[:length]),
        release=True,
    )
    write = editing.removing(write, length - len(unfinished), keys, contents.cuts)
    store.commit(claim, with_head(write, latest))
    return removed
