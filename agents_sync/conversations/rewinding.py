"""Taking a thread's last turns out of its history, with all that is stored of their content.

`rewind` does that by itself. A turn that replaces others does it in the commit of its query: see
`StoredJournal.begin_turn`.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from agents_sync.conversations.contents import Contents, cuts_text
from agents_sync.conversations.files import digests_of, loaded
from agents_sync.conversations.records import Head, head_text, read_events, read_head, release
from agents_sync.conversations.storage import Storage
from agents_sync.errors import ThreadBusyError, ThreadStateError
from agents_sync.events import GuardrailBlocked, RunFailed, RunStarted, TaskFailed, ThreadRewound
from agents_sync.frozen import frozen
from agents_sync.kernel.history import Cut
from agents_sync.kernel.journal import new_id
from agents_sync.model import Message
from agents_sync.store.base import Claim, Store, ThreadRow, Write

#: Says how many turns to take out, given how many there are. It is called under the claim.
HowMany = Callable[[int], int]


@frozen(kw_only=True)
class Rewind:
    """What taking out the last `turns` removes, and what it leaves."""

    turns: int
    removed: Sequence[Message]
    removed_heads: Sequence[Head]
    kept: Sequence[Message]
    kept_heads: Sequence[Head]
    cuts: Mapping[str, Cut]

    def applied_to(self, write: Write, row: ThreadRow) -> Write:
        """`write`, which now also removes the turns. It leaves their files alone."""
        return replace(
            write,
            clear_title=not self.kept,
            compaction=cuts_text(self.cuts) if row.compaction else None,
            keep_messages=len(self.kept),
            drop_requests={turn.key for turn in self.removed_heads},
        )


def plan_rewind(
    store: Store, row: ThreadRow, contents: Contents, how_many: HowMany
) -> Rewind | None:
    """Gives `None` if no turn is to go. `contents` must have all of the thread's messages."""
    head = read_head(row.head)
    messages = [*contents.messages, *(head.kept(contents.turn) if head else ())]
    queries = [index for index, message in enumerate(messages) if message.role == "user"]
    if (turns := how_many(len(queries))) < 1:
        return None
    if head is None or turns > len(queries):
        raise ThreadStateError(
            f"Cannot rewind {turns} turn(s): thread {row.thread_id!r} has {len(queries)}."
        )
    length = queries[-turns]
    filed = list(filter(None, map(read_head, store.requests(row.incarnation).values())))
    filed.sort(key=lambda turn: turn.seq_before_turn)
    dropped = {turn.key for turn in filed if (turn.first_message or 0) >= length}
    if any(turn.first_message is None for turn in filed):
        kept = _turn_starts(store, row.incarnation)[: len(queries) - turns]
        dropped |= {
            turn.key
            for turn in filed
            if turn.first_message is None and turn.seq_before_turn >= (kept[-1] if kept else 0)
        }
    return Rewind(
        turns=turns,
        removed=messages[length:],
        removed_heads=[turn for turn in filed if turn.key in dropped],
        kept=messages[:length],
        kept_heads=[turn for turn in filed if turn.key not in dropped],
        cuts={
            agent: replace(cut, files_from=min(cut.files_from, length))
            for agent, cut in contents.cuts.items()
            if cut.start <= length
        },
    )


def rewind(
    storage: Storage, thread_id: str, tenant_id: str | None, how_many: HowMany
) -> list[Message]:
    store = storage.store
    claim = store.claim(thread_id, tenant_id, storage.lease, create=False)
    try:
        removed = _rewind(store, claim, how_many)
    except BaseException:
        release(store, claim)
        raise
    storage.subscriptions.refresh(thread_id)
    if storage.relay and removed:
        storage.relay.erase([claim.thread.incarnation], claim.fence)
    return removed


def _rewind(store: Store, claim: Claim, how_many: HowMany) -> list[Message]:
    row, head = claim.thread, read_head(claim.thread.head)
    if head and head.state == "queued":
        raise ThreadBusyError(f"Thread {row.thread_id!r} has a queued turn. Cancel it first.")
    plan = plan_rewind(store, row, Contents(store, row), how_many)
    if plan is None or head is None:
        release(store, claim)
        return []
    removed = list(map(loaded, plan.removed))
    previous = plan.kept_heads[-1] if plan.kept_heads and plan.kept else None
    if not (previous and previous.state == "completed" and previous.first_message is not None):
        previous = Head(
            state="new",
            turn_id=new_id(),
            run_id=head.run_id,
            agent_id=head.agent_id,
            shape=head.shape,
            seq_before_turn=row.last_seq,
        )
    seq = row.last_seq + 1
    event = ThreadRewound(turns=plan.turns, agent_id=head.agent_id, seq=seq, time=time.time())
    write = Write(
        events=[(seq, event.to_json())],
        head=head_text(previous),
        state=previous.state,
        clear_tasks=True,
        keep_files=digests_of(plan.kept),
        release=True,
    )
    store.commit(claim, plan.applied_to(write, row))
    return removed


def _turn_starts(store: Store, incarnation: str) -> list[int]:
    """The `seq` at which each turn with a query began. Format 1 kept only the log to tell that."""
    starts: list[int] = []
    blocked = False
    for event in read_events(store, incarnation, 0):
        match event:
            case RunStarted():
                starts.append(event.seq)
                blocked = False
            case GuardrailBlocked():
                blocked = True
            case RunFailed(error_type="GuardrailError") if blocked:
                del starts[-1:]
            case TaskFailed(task="input"):
                del starts[-1:]
    return starts
