"""A conversation's inbox: the messages that wait for it, and who has taken it over.

The store keeps it as one JSON document, which any process may change by compare-and-set, with no
claim. An item leaves in the very commit that puts its message into the conversation. So it is
delivered exactly once or withdrawn, whatever crashes or races. The names of the fields of `Item`
and `Inbox` are part of the store's format.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from agents_sync.codec import encode
from agents_sync.codec.plain import from_fields
from agents_sync.conversations.files import ThreadFiles, loaded
from agents_sync.conversations.records import head_text, reading
from agents_sync.conversations.states import Head, request_key
from agents_sync.errors import InboxFullError
from agents_sync.frozen import copy_with, frozen
from agents_sync.model import Message
from agents_sync.model.messages import read_message
from agents_sync.store import rules
from agents_sync.store.base import (
    INBOX_FILE,
    Claim,
    InboxChangedError,
    InboxWrite,
    Store,
    ThreadRow,
    Write,
)

#: A user's items and the application's have separate room, so neither crowds the other out.
MAX_USER_ITEMS = 20
MAX_OWN_ITEMS = 100
#: For each of the two, as JSON. Files are kept apart, and do not count.
MAX_BYTES = 1024 * 1024

#: "queue" begins a turn, "steer" joins the running one if it can, and "append" calls no model.
ItemKind = Literal["queue", "steer", "append"]


@frozen(kw_only=True)
class Item:
    """A message that has passed the input guardrails, and waits to be delivered."""

    kind: ItemKind
    request_id: str
    #: The message in its stored form, and the digests of its files.
    message: Mapping[str, Any]
    digests: Sequence[str] = ()
    due: float
    timed: bool = False
    #: Whether it is the application's: hidden, timed, or written by staff.
    own: bool = False
    #: These four are for the turn that it may begin. `input` is in its stored form.
    agent_id: str = ""
    input: Any = None
    input_digest: str = ""
    timeout: float | None = None

    @property
    def key(self) -> str:
        return request_key(self.request_id, self.own)

    def file_key(self, digest: str) -> str:
        """Each item has its own copy of a file, so that withdrawing it can erase that."""
        return f"{INBOX_FILE}{self.message['id']}{digest[:32]}"

    def read(self, store: Store, incarnation: str) -> Message:
        """The message with its files. Raises `Withdrawn` if they have gone with the item."""
        files = ThreadFiles(store, incarnation)
        for digest in self.digests:
            if (data := store.file(incarnation, self.file_key(digest))) is None:
                raise Withdrawn
            files.provide(digest, data)
        with reading():
            return loaded(read_message(self.message, files.file))

    def is_spent(self, store: Store, incarnation: str) -> bool:
        """Whether a request with the same id began a turn while this item was being added."""
        return store.request(incarnation, self.key) is not None

    def receipt(self, turn: int, joined: str = "") -> Head:
        """Make the record of an item that began no turn, by which a repeat of it is recognised."""
        return Head(
            turn_id=self.message["id"],
            run_id="",
            agent_id=self.agent_id,
            shape="",
            seq_before_turn=0,
            turn=turn,
            request_id=self.request_id,
            own=self.own,
            input_digest=self.input_digest,
            joined=joined,
        )


class Withdrawn(BaseException):
    """An item left the inbox just before its delivery. Nothing was written.

    It is no failure of the run, so it is not an `Exception`.
    """


@frozen(kw_only=True)
class Inbox:
    """The stored document. Each method that changes it returns a new one."""

    #: In order of their due time, and then of their arrival.
    items: Sequence[Item] = ()
    taken_over_by: str | None = None
    #: When the first of a suspended turn's pending items expires.
    expires_at: float | None = None

    def find(self, key: str) -> Item | None:
        return next((item for item in self.items if item.key == key), None)

    def of_kind(self, kind: ItemKind) -> list[Item]:
        return [item for item in self.items if item.kind == kind]

    def next_turn(self, now: float) -> Item | None:
        """The item that is to begin the next turn, if one is due."""
        waiting = (item for item in self.items if item.kind != "append" and item.due <= now)
        return None if self.taken_over_by else next(waiting, None)

    @property
    def due_at(self) -> float | None:
        """When a sweep must next look. During a take-over, the agent's items wait."""
        if self.taken_over_by:
            return min((item.due for item in self.of_kind("append")), default=None)
        times = [item.due for item in self.items[:1]] + [self.expires_at]
        return min((each for each in times if each is not None), default=None)

    def plus(self, item: Item, thread_id: str) -> "Inbox":
        """The inbox with one more item. Raises `InboxFullError` if there is no room."""
        alike = [each for each in (*self.items, item) if each.own == item.own]
        limit = MAX_OWN_ITEMS if item.own else MAX_USER_ITEMS
        if len(alike) > limit or len(encode(alike)) > MAX_BYTES:
            whose = "the application's" if item.own else "a user's"
            raise InboxFullError(
                f"The inbox of thread {thread_id!r} has no room for this message. It takes "
                f"{limit} of {whose}, and {MAX_BYTES // 2**20} MiB of their text. Wait for it to "
                "be delivered, or withdraw some."
            )
        items = sorted([*self.items, item], key=lambda each: each.due)
        return copy_with(self, items=items).taken_over(self.taken_over_by)

    def without(self, items: Iterable[Item]) -> "Inbox":
        keys = {item.key for item in items}
        return copy_with(self, items=[item for item in self.items if item.key not in keys])

    def taken_over(self, by: str | None) -> "Inbox":
        """Return the inbox once `by` has taken over. All items but timers will only be appended."""
        items = [
            copy_with(item, kind="append") if by and not item.timed else item for item in self.items
        ]
        return copy_with(self, items=items, taken_over_by=by)


EMPTY = Inbox()


def inbox_of(row: ThreadRow) -> Inbox:
    if row.inbox is None:
        return EMPTY
    with reading():
        data = json.loads(row.inbox)
        return from_fields(Inbox, {**data, "items": [from_fields(Item, i) for i in data["items"]]})


def _replacing(row: ThreadRow, old: Inbox, new: Inbox, **more: Any) -> InboxWrite:
    is_empty = not (new.items or new.taken_over_by or new.expires_at)
    gone = [item for item in old.items if not new.find(item.key)]
    return InboxWrite(
        row.inbox_version,
        None if is_empty else encode(new),
        new.due_at,
        drop_files=[item.file_key(digest) for item in gone for digest in item.digests],
        **more,
    )


def read_again(store: Store, row: ThreadRow) -> ThreadRow:
    now = store.thread(row.thread_id)
    if now is None or now.incarnation != row.incarnation:
        raise rules.not_found(row.thread_id)
    return now


def change_inbox(
    store: Store,
    row: ThreadRow,
    change: Callable[[ThreadRow, Inbox], Inbox | None],
    files: Mapping[str, bytes] | None = None,
) -> list[Item]:
    """Replace the inbox by what `change` makes of it, unless that is `None`. This needs no claim.

    `change` is called again whenever another change comes first. The items that it removes are
    erased, and returned.
    """
    while (new := change(row, old := inbox_of(row))) is not None:
        gone = [item for item in old.items if not new.find(item.key)]
        write = _replacing(row, old, new, files=files or {}, erase=bool(gone))
        if store.write_inbox(row.incarnation, write):
            return gone
        row = read_again(store, row)
    return []


class ClaimedInbox:
    """Commits for the holder of a claim. Each commit returns the row, and so the latest inbox."""

    def __init__(self, store: Store, claim: Claim) -> None:
        self.store = store
        self.row = claim.thread
        self._claim = claim

    def refresh(self) -> None:
        self.row = self.store.thread(self.row.thread_id) or self.row
        if self.row.incarnation != self._claim.thread.incarnation:
            self.row = self._claim.thread  # It was deleted, as the next commit will find.

    def commit(
        self, write: Write, taking: Sequence[tuple[Item, Head | None]] = (), **changes: Any
    ) -> None:
        """Commit `write`, and with it take items out and file their receipts.

        `changes` are for the inbox's fields. Raises `Withdrawn` if an item has gone or changed.
        """
        if not (taking or changes):
            self.row = self.store.commit(self._claim, write)
            return
        items = [item for item, _ in taking]
        receipts = {receipt.key: head_text(receipt) for _, receipt in taking if receipt}
        write = copy_with(write, requests={**write.requests, **receipts})
        while True:
            old = inbox_of(self.row)
            if any(old.find(item.key) != item for item in items):
                raise Withdrawn
            new = copy_with(old.without(items), **changes)
            try:
                whole = copy_with(write, inbox=_replacing(self.row, old, new))
                self.row = self.store.commit(self._claim, whole)
                return
            except InboxChangedError:
                self.refresh()
