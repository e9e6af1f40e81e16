"""Taking a thread's last turns out of its history, with all that is stored of their content."""

import time
from dataclasses import replace

from agents_sync.errors import ThreadBusyError, ThreadStateError
from agents_sync.events import ThreadRewound
from agents_sync.model import Message
from agents_sync.model.messages import files_in
from agents_sync.runtime.persistence.contents import Contents, cuts_text
from agents_sync.runtime.persistence.files import digest_of, loaded
from agents_sync.runtime.persistence.journal import new_id
from agents_sync.runtime.persistence.records import Head, head_text, read_head, release
from agents_sync.runtime.persistence.storage import Storage
from agents_sync.store import rules
from agents_sync.store.base import Claim, Store, Write


def rewind(storage: Storage, thread_id: str, tenant_id: str | None, turns: int) -> list[Message]:
    store = storage.store
    rules.require_format_2(store, "rewind")
    claim = store.claim(thread_id, tenant_id, storage.lease, create=False)
    try:
        removed = _rewind(store, claim, turns)
    except BaseException:
        release(store, claim)
        raise
    storage.subscriptions.refresh(thread_id)
    if storage.relay:
        storage.relay.erase([claim.thread.incarnation], claim.fence)
    return removed


def _rewind(store: Store, claim: Claim, turns: int) -> list[Message]:
    row, head = claim.thread, read_head(claim.thread.head)
    if head and head.state == "queued":
        raise ThreadBusyError(f"Thread {row.thread_id!r} has a queued turn. Cancel it first.")
    contents = Contents(store, row)
    messages = [*contents.messages, *(head.kept(contents.turn) if head else ())]
    queries = [index for index, message in enumerate(messages) if message.role == "user"]
    if head is None or turns > len(queries):
        raise ThreadStateError(
            f"Cannot rewind {turns} turn(s): thread {row.thread_id!r} has {len(queries)}."
        )
    length = queries[-turns]
    removed = list(map(loaded, messages[length:]))
    filed = list(filter(None, map(read_head, store.requests(row.incarnation).values())))
    filed.sort(key=lambda turn: turn.seq_before_turn)
    dropped = _turns_at(queries[-turns:], filed, head)
    remaining = [turn for turn in filed if turn.key not in dropped]
    previous = remaining[-1] if remaining and length else None
    if not (previous and previous.state == "completed" and previous.first_message is not None):
        previous = Head(
            state="new",
            turn_id=new_id(),
            run_id=head.run_id,
            agent_id=head.agent_id,
            shape=head.shape,
            seq_before_turn=row.last_seq,
        )
    cuts = {
        agent: replace(cut, files_from=min(cut.files_from, length))
        for agent, cut in contents.cuts.items()
        if cut.start <= length
    }
    seq = row.last_seq + 1
    event = ThreadRewound(turns=turns, agent_id=head.agent_id, seq=seq, time=time.time())
    write = Write(
        events=[(seq, event.to_json())],
        head=head_text(previous),
        state=previous.state,
        clear_tasks=True,
        clear_title=not length,
        compaction=cuts_text(cuts) if row.compaction else None,
        keep_messages=length,
        keep_files={digest_of(file) for each in messages[:length] for file in files_in(each)},
        drop_requests=dropped,
        release=True,
    )
    store.commit(claim, write)
    return removed


def _turns_at(queries: list[int], filed: list[Head], head: Head) -> set[str]:
    """The keys of the filed turns whose queries are at these indexes, which are the last ones.

    Format 1 did not say where a turn's query is. Of its turns, as many of the last are taken as
    there are queries left over.
    """
    placed = {turn.first_message for turn in [*filed, head]}
    unplaced = [turn for turn in filed if turn.first_message is None and turn.state != "blocked"]
    left_over = len([index for index in queries if index not in placed])
    later = [t for t in filed if t.first_message is not None and t.first_message >= queries[0]]
    return {turn.key for turn in [*later, *unplaced[::-1][:left_over]]}
