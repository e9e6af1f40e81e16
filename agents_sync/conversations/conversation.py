"""The one handle on a stored conversation, which `Runtime`, the routes and the commands share."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from types import EllipsisType
from typing import Any

from agents_sync._concurrency.event_loop import running_loop
from agents_sync.checks import UserScope, check_id, check_limit, check_owner, check_seq
from agents_sync.codec import encode, jsonable
from agents_sync.conversations import editing, playing, rewinding, states
from agents_sync.conversations.cancelling import cancel_thread
from agents_sync.conversations.contents import Contents
from agents_sync.conversations.files import digests_of, loaded
from agents_sync.conversations.followers import LogFollower, TurnFollower
from agents_sync.conversations.records import filed_heads, latest, read_events, read_head
from agents_sync.conversations.states import Head
from agents_sync.conversations.status import ThreadStatus, status_of
from agents_sync.conversations.storage import Storage
from agents_sync.errors import InputError, StoreError
from agents_sync.events import DurableEvent, StreamEvent
from agents_sync.model import Message
from agents_sync.store import rules
from agents_sync.store.base import ThreadRow
from agents_sync.streaming.listeners import CAPACITY, AnyListener, Subscription, wanted
from agents_sync.streaming.mailbox import Mailbox, MailboxPolicy
from agents_sync.streaming.playback import Playback
from agents_sync.streaming.stream import Stream
from agents_sync.streaming.tape import Cursor

MAX_TITLE_LENGTH = 200
MAX_METADATA_BYTES = 16 * 1024

_FIRST_COMMIT_SECONDS = 5.0
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Conversation:
    """A stored conversation as one tenant, or one of its users, sees it. It need not exist yet.

    Each method reads the store afresh and blocks on it. For anyone else's conversation it raises
    `TenantMismatchError`. `Runtime` documents the methods that it has too.
    """

    storage: Storage
    thread_id: str
    tenant_id: str | None
    user_id: UserScope = ...

    def __post_init__(self) -> None:
        check_id("thread_id", self.thread_id, optional=False)
        check_owner(self.tenant_id, self.user_id)

    @property
    def has_relay(self) -> bool:
        return self.storage.relay is not None

    # Reading

    def find(self) -> ThreadRow | None:
        self.storage.registry.check_open()
        row = self.storage.store.thread(self.thread_id)
        if row:
            row.check_tenant(self.tenant_id, self.user_id)
        return row

    def row(self) -> ThreadRow:
        """Like `find`, but raises `ThreadNotFoundError`."""
        row = self.find()
        if row is None:
            raise rules.not_found(self.thread_id)
        return row

    def status(self) -> ThreadStatus:
        return status_of(self.row())

    def events(
        self, after_seq: int = 0, up_to: float = math.inf, row: ThreadRow | None = None
    ) -> list[DurableEvent]:
        """Part of the log. With a `row`, it goes no further than it did when that was read."""
        up_to = min(up_to, row.last_seq) if row else up_to
        row = row or self.find()
        check_seq(after_seq)
        store = self.storage.store
        return list(read_events(store, row.incarnation, after_seq, up_to)) if row else []

    def history(self) -> list[Message]:
        """The messages. A file's bytes are read only when they are used."""
        row = self.find()
        while row and (head := read_head(row.head)):
            contents = Contents(self.storage.store, row, head)
            now = self.find()
            # The head says how to read the contents, so the two must be of one moment.
            if now and (now.incarnation, now.head) == (row.incarnation, row.head):
                waits = states.is_held(row) and not (head.stopped_text or head.refused)
                if waits or head.phase in ("queued", "suspended"):
                    return [*contents.messages, *contents.turn]
                return [*contents.messages, *contents.ended_turn()]
            row = now
        return []

    def history_with_files(self) -> list[Message]:
        while True:
            messages = self.history()
            try:
                return list(map(loaded, messages))
            except StoreError:  # A rewind, a block or a deletion may have taken a file meanwhile.
                if digests_of(self.history()) >= digests_of(messages):
                    raise

    # Turns

    def turn(self, request_id: str) -> Head | None:
        """The turn that a request began, if the conversation is there and has one."""
        row = self.find()
        return read_head(self.storage.store.request(row.incarnation, request_id)) if row else None

    def turns(self) -> list[Head]:
        """The heads of all its turns, in order."""
        row = self.find()
        if row is None:
            return []
        heads, last = filed_heads(self.storage.store, row.incarnation), latest(row)
        if last and last.replaces:
            heads = [turn for turn in heads if turn.first_message < last.first_message]
        return [*[turn for turn in heads if turn.turn_id != last.turn_id], last] if last else heads

    def latest_turn(self) -> Head | None:
        """The latest turn. If a run is starting, this waits for it to say which turn it is on."""
        limit = time.monotonic() + _FIRST_COMMIT_SECONDS
        while (row := self.find()) and states.phase(row) == "starting" and time.monotonic() < limit:
            if (head := latest(row)) and head.phase == "queued":
                break
            time.sleep(_POLL_SECONDS)
        return latest(row) if row else None

    def is_under_way(self, turn: Head) -> bool:
        """Whether a run has the turn, or a worker will run it."""
        row = self.row()
        head = latest(row)
        if head is None or head.turn_id != turn.turn_id:
            return False
        return states.phase(row) == "running" or head.awaits_worker

    def has_taken(self, request_id: str) -> bool:
        """Whether the latest turn is that request's, and needs no new run."""
        head = self.latest_turn()
        if head is None or head.request_id != request_id:
            return False
        if self.is_under_way(head):
            return True
        if states.is_held(self.row()):
            return False
        return not ((turn := self.turn(request_id)) and turn.can_continue)

    # Following

    def subscribe(
        self, listener: AnyListener, after_seq: int, policy: MailboxPolicy
    ) -> Subscription:
        self.find()
        check_seq(after_seq)
        storage, subscriptions = self.storage, self.storage.subscriptions
        follower = LogFollower(
            storage.store,
            storage.feed,
            self.thread_id,
            (self.tenant_id, self.user_id),
            policy,
            after_seq,
        )
        subscriptions.add(follower)
        on_end = partial(subscriptions.remove, follower)
        subscription = Subscription(follower.mailbox, listener, on_end)
        subscription._start()
        return subscription

    def follow(
        self, request_id: str | None = None, *, after_seq: int = 0, nested: bool = False
    ) -> Stream[StreamEvent[Any]]:
        check_id("request_id", request_id)
        check_seq(after_seq)
        storage, thread_id = self.storage, self.thread_id
        storage.registry.check_open()
        mailbox = Mailbox(MailboxPolicy(CAPACITY, None, "drop", wanted(nested)), None, after_seq)
        follower = TurnFollower(
            storage.store,
            storage.feed,
            thread_id,
            (self.tenant_id, self.user_id),
            mailbox,
            request_id,
        )
        return storage.subscriptions.stream(follower, blocking=running_loop() is None)

    def play(self, cursor: Cursor | None, turn: Head | None = None) -> Playback | None:
        """For a browser: all that follows `cursor`, or else `turn`, or else the latest run."""
        return playing.play(self.storage, self.row(), cursor, turn)

    def mark_watched(self, seconds: float) -> None:
        """Note that a browser is reading, so that no process abandons the run for `seconds`."""
        if row := self.find():
            self.storage.store.mark_watched(row.incarnation, seconds)

    def is_watched(self) -> bool:
        row = self.find()
        return row is not None and row.watched

    # Changing

    def cancel(self, *, wait: bool = True) -> bool:
        row = self.find()
        return row is not None and cancel_thread(self.storage, row, wait)

    def rewind(self, turns: int = 1) -> list[Message]:
        check_limit("turns", turns, InputError)
        return rewinding.rewind(self.storage, self.row(), lambda count: turns)

    def keep_turns(self, turns: int) -> None:
        """Remove all later turns. If there are none, the conversation may be busy or missing."""
        if len(editing.turn_starts(self.history())) > turns:
            rewinding.rewind(self.storage, self.row(), lambda count: count - turns)

    def update(
        self, *, title: str | None = None, metadata: Mapping[str, Any] | None = None
    ) -> ThreadStatus:
        line = None if title is None else _checked_title(title)
        text = None if metadata is None else _metadata_text(metadata)
        self.storage.store.update_thread(self.row().incarnation, title=line, metadata=text)
        return self.status()

    def reassign(self, tenant_id: UserScope, user_id: UserScope) -> ThreadStatus:
        """Whichever is `...` stays as it is."""
        if tenant_id is ... and user_id is ...:
            raise InputError("Say where the thread goes, with to_tenant=, to_user= or both.")
        row = self.row()
        tenant = row.tenant_id if isinstance(tenant_id, EllipsisType) else tenant_id
        user = row.user_id if isinstance(user_id, EllipsisType) else user_id
        check_id("to_tenant", tenant)
        check_id("to_user", user)
        self.storage.store.update_thread(row.incarnation, owner=(tenant, user))
        self.storage.subscriptions.refresh(self.thread_id)  # Its earlier owner's followers must go.
        return Conversation(self.storage, self.thread_id, tenant, user).status()

    def delete(self) -> bool:
        row = self.find()
        if row is None:
            return False
        # Followers must first learn which incarnation is deleted.
        self.storage.subscriptions.refresh(self.thread_id)
        self.storage.store.delete(row.incarnation)
        self.storage.note_deleted([row])
        return True


def _checked_title(title: object) -> str:
    if (
        not isinstance(title, str)
        or not 0 < len(line := " ".join(title.split())) <= MAX_TITLE_LENGTH
    ):
        raise InputError(f"A title is text of 1 to {MAX_TITLE_LENGTH} characters.")
    return line


def _metadata_text(metadata: object) -> str:
    if not isinstance(metadata, Mapping):
        raise InputError(f"metadata must be a dict, not a {type(metadata).__name__}.")
    try:
        text = encode(jsonable(dict(metadata)))
    except ValueError as error:
        raise InputError(f"The metadata has no JSON form: {error}") from error
    if len(text) > MAX_METADATA_BYTES:
        raise InputError(f"The metadata is over the limit of {MAX_METADATA_BYTES} bytes as JSON.")
    return text
