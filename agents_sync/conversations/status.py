"""`ThreadStatus`: a snapshot of a stored conversation, as users see it."""

import json
from dataclasses import field
from functools import partial
from typing import Any

from agents_sync.codec.typed import OutputCodec
from agents_sync.conversations import states
from agents_sync.conversations.inbox import Item, ItemKind, inbox_of
from agents_sync.conversations.records import read_head, reading, with_output
from agents_sync.conversations.states import Head, ListedState
from agents_sync.errors import StoreError, ThreadStateError
from agents_sync.events import Pending
from agents_sync.events.outcomes import CancelReason
from agents_sync.frozen import frozen
from agents_sync.store.base import Store, ThreadRow


@frozen(kw_only=True)
class InboxItem:
    """A message that waits in a conversation's inbox. `due` is a Unix time.

    A "queue" item is to begin a turn, a "steer" to join the running one, and an "append" to be
    added with no model call. A `timed` one was submitted with `after=`.
    """

    request_id: str
    kind: ItemKind
    text: str
    due: float
    timed: bool = False
    hidden: bool = False
    by: str | None = None


def inbox_item(item: Item) -> InboxItem:
    message = item.message
    with reading():
        text = "".join([part["text"] for part in message["content"] if part["kind"] == "text"])
    return InboxItem(
        request_id=item.request_id,
        kind=item.kind,
        text=text,
        due=item.due,
        timed=item.timed,
        hidden=message.get("hidden", False),
        by=message.get("by"),
    )


class _ReadOnUse:
    """The field `ThreadStatus.output`. Given a `partial`, it calls that when it is first read."""

    def __set__(self, status: object, value: object) -> None:
        vars(status)["output"] = None if value is self else value

    def __get__(self, status: object, owner: type) -> Any:
        if status is None:
            return self
        if isinstance(value := vars(status)["output"], partial):
            value = vars(status)["output"] = value()
        return value


@frozen(kw_only=True)
class ThreadStatus:
    """A thread as of one moment.

    `state` is "interrupted" if its run crashed, or its lease ran out, and "new" if it has no
    latest turn. `output` is the latest turn's, as JSON data, once that is "completed". `run_id`
    and `agent_id` are those of the latest run that stored anything. Times are Unix time.

    A status from `Runtime.threads` reads its `output` from the store when that is first used.
    That raises if the store has been closed, or the turn removed, by then.
    """

    thread_id: str
    state: ListedState
    pending: tuple[Pending, ...] = ()
    output: Any = field(default=_ReadOnUse(), compare=False, repr=False)
    run_id: str | None = None
    agent_id: str | None = None
    last_seq: int = 0
    updated_at: float = 0.0
    created_at: float = 0.0
    tenant_id: str | None = None
    title: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict, hash=False)
    request_id: str | None = None
    cancel_reason: CancelReason | None = None
    user_id: str | None = None
    #: What it concerns, as its first turn said.
    about: str | None = None
    #: The messages that wait, in the order in which they are due.
    inbox: tuple[InboxItem, ...] = ()
    taken_over_by: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "output": self.output}


def is_under_way(status: ThreadStatus) -> bool:
    """Whether the conversation's turn is running, or is queued for a worker."""
    return status.state in states.UNDER_WAY


def status_of(store: Store, row: ThreadRow) -> ThreadStatus:
    with reading():
        metadata = json.loads(row.metadata or "{}")
    known: dict[str, Any] = {"state": states.listed_state(row)}
    if head := read_head(row.head):
        known |= {"run_id": head.run_id, "agent_id": head.agent_id, "request_id": head.request_id}
    if head and not states.is_held(row):
        known |= {
            "pending": head.pending,
            "output": partial(_output, store, row, head),
            "cancel_reason": "requested" if head.phase == "stopped" else head.cancel_reason,
        }
    inbox = inbox_of(row)
    return ThreadStatus(
        thread_id=row.thread_id,
        tenant_id=row.tenant_id,
        user_id=row.user_id,
        about=row.about,
        last_seq=row.last_seq,
        updated_at=row.updated_at,
        created_at=row.created_at,
        title=row.title,
        metadata=metadata,
        inbox=tuple(map(inbox_item, inbox.items)),
        taken_over_by=inbox.taken_over_by,
        **known,
    )


def _output(store: Store, row: ThreadRow, head: Head) -> Any:
    try:
        turn = with_output(store, row.incarnation, head)
    except StoreError as error:
        raise StoreError(
            f"The output of thread {row.thread_id!r} cannot be read. A status from threads() reads "
            f"it on first use, so use it before you close the runtime. {error}"
        ) from error
    if turn is None:
        raise ThreadStateError(
            f"The output of thread {row.thread_id!r} has been removed since it was listed. A "
            "status from threads() reads it on first use, so use it before you delete or rewind."
        )
    return turn.output and OutputCodec.plain(turn.output)
