"""What a follower of a conversation is told: the whole log, or one turn and its outcome."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from agents_sync.checks import UserScope
from agents_sync.conversations.claims import Lease
from agents_sync.conversations.inbox import inbox_of
from agents_sync.conversations.outcomes import stored_outcome
from agents_sync.conversations.records import read_events, read_head, read_page, with_output
from agents_sync.conversations.states import Head, is_held, request_key
from agents_sync.errors import StoreError, TenantMismatchError, ThreadStateError
from agents_sync.events import DisconnectReason, DurableEvent, Failed
from agents_sync.store import rules
from agents_sync.store.base import Store, ThreadRow
from agents_sync.streaming.feed import Feed
from agents_sync.streaming.mailbox import Mailbox, MailboxPolicy

Feeds = Callable[[str, Mailbox], Feed]

#: The tenant and the user within which a follower stays.
Owner = tuple[str | None, UserScope]


class Follower(ABC):
    """Turns each fresh read of a conversation's row into events for one mailbox.

    It binds to the first incarnation of its conversation that it sees, and never to another.
    """

    mailbox: Mailbox
    #: Whether it needs the watch thread even with `Runtime(watch=False)`.
    needs_watch = False
    #: The error to raise if there is nothing to follow.
    refusal: Exception | None = None

    def __init__(self, store: Store, thread_id: str, owner: Owner) -> None:
        self._store = store
        self.thread_id = thread_id
        self._owner = owner
        self._lock = threading.RLock()  # Guards `incarnation`, and lets one update run at a time.
        self.incarnation = ""

    def update(self, bound_to: str, row: ThreadRow | None, local: Lease | None) -> None:
        """Act on a fresh `row`. `local` is the lease on its claim, if this process holds that.

        `bound_to` is the incarnation that this follower had before the row was read.
        """
        with self._lock:
            if self.incarnation != bound_to:
                return
            if row and not row.belongs_to(*self._owner):
                self._other_owner(row)
            elif bound_to and (row is None or row.incarnation != bound_to):
                self.mailbox.disconnect(DisconnectReason.THREAD_DELETED)
            else:
                self.incarnation = row.incarnation if row else ""
                self._show(row, local)

    def fail(self, error: Exception) -> None:
        self.mailbox.disconnect(DisconnectReason.REPLAY_FAILED, error)

    @abstractmethod
    def _other_owner(self, row: ThreadRow) -> None: ...

    @abstractmethod
    def _show(self, row: ThreadRow | None, local: Lease | None) -> None: ...


class LogFollower(Follower):
    """Follows the whole log, for `subscribe`.

    Its mailbox is told only how far the log goes, and fetches a page at a time by itself. So a
    long log or a slow listener costs no memory and delays no run.
    """

    def __init__(
        self,
        store: Store,
        feeds: Feeds,
        thread_id: str,
        owner: Owner,
        policy: MailboxPolicy,
        after: int,
    ) -> None:
        super().__init__(store, thread_id, owner)
        self.mailbox = Mailbox(policy, self._fetch, after)
        self._feed = feeds(thread_id, self.mailbox)

    def _fetch(self, after_seq: int) -> Sequence[DurableEvent]:
        return read_page(self._store, self.incarnation, after_seq)

    def _other_owner(self, row: ThreadRow) -> None:
        self.mailbox.disconnect(DisconnectReason.TENANT_MISMATCH)

    def _show(self, row: ThreadRow | None, local: Lease | None) -> None:
        # The store may be ahead of a local run's live events. The run keeps both in order.
        last_seq = local.claim.thread.last_seq if local else row.last_seq if row else 0
        read = partial(read_events, self._store, self.incarnation)
        try:
            self._feed.put_backlog(self.incarnation, last_seq, read)
        except StoreError as error:
            self.fail(error)
        if local:
            self._feed.join(local.holder.broadcaster, local.holder.id, last_seq)
        elif row and not is_held(row):
            self._feed.no_run(last_seq)


class TurnFollower(Follower):
    """Follows one turn to its outcome, for `follow`.

    Its mailbox is given the events themselves, so that an event loop can read it.
    """

    needs_watch = True

    def __init__(
        self,
        store: Store,
        feeds: Feeds,
        thread_id: str,
        owner: Owner,
        mailbox: Mailbox,
        request_id: str | None,
    ) -> None:
        super().__init__(store, thread_id, owner)
        self.mailbox = mailbox
        self._feed = feeds(thread_id, mailbox)
        self._request_id = request_id
        self._turn: Head | None = None
        self._seen = (0, 0, False, False)

    def _refuse(self, error: Exception) -> None:
        if not self.mailbox.closed:  # A second read must not replace the error that was sent.
            self.refusal = error
            self.mailbox.end(Failed(cause=error))

    def _other_owner(self, row: ThreadRow) -> None:
        try:
            row.check_tenant(*self._owner)
        except TenantMismatchError as error:
            self._refuse(error)

    def _show(self, row: ThreadRow | None, local: Lease | None) -> None:
        try:
            if row is None:
                self._refuse(rules.not_found(self.thread_id))
            else:
                self._advance(row, local if is_held(row) else None)
        except StoreError as error:
            self.fail(error)

    def _advance(self, row: ThreadRow, local: Lease | None) -> None:
        moment = (row.fence, row.last_seq, not is_held(row), local is not None)
        if moment < self._seen:  # A later read has overtaken this one.
            return
        self._seen = moment
        latest = local.head if local else read_head(row.head)
        turn = self._find_turn(row, latest)
        if turn is None:
            if not self._waits(row) and (not is_held(row) or (latest and latest.is_running)):
                which = f"request {self._request_id!r}" if self._request_id else "turn"
                self._refuse(ThreadStateError(f"Thread {self.thread_id!r} has no {which}."))
            return
        self._turn, running = turn, turn is latest and is_held(row) and turn.is_running
        waiting = turn is latest and turn.awaits_worker
        last_seq = turn.last_seq or (row.last_seq if turn is latest else 0)
        if running and local:
            self._put_log(turn, local.claim.thread.last_seq)
            self._join(turn, local)
            return
        if turn.phase == "blocked":
            self._feed.erased()
        else:
            self._replay(turn)
        self._put_log(turn, last_seq)
        if not (running or waiting):
            last = list(read_events(self._store, row.incarnation, max(last_seq - 1, 0), last_seq))
            if ended := with_output(self._store, row.incarnation, turn):
                self._feed.end(stored_outcome(ended, *last))
            else:
                self._refuse(
                    ThreadStateError(f"The turn on thread {self.thread_id!r} was removed.")
                )
        elif not is_held(row):
            self._feed.no_run(last_seq)

    def _waits(self, row: ThreadRow) -> bool:
        """Whether the request is in the inbox, and its turn is worth waiting for."""
        return any(map(inbox_of(row).find, self._keys()))

    def _put_log(self, turn: Head, up_to: int) -> None:
        after = max(self._feed.seq, self._begins_after(turn))
        self._feed.put(self.incarnation, read_events(self._store, self.incarnation, after, up_to))

    def _begins_after(self, turn: Head) -> int:
        return turn.seq_before_turn

    def _join(self, turn: Head, local: Lease) -> None:
        """Connect the mailbox to the turn's run, which is under way in this process."""
        self._feed.join(local.holder.broadcaster, local.holder.id, local.claim.thread.last_seq)

    def _replay(self, turn: Head) -> None:
        """Give the mailbox what this process has kept of the turn's latest run."""

    def _find_turn(self, row: ThreadRow, latest: Head | None) -> Head | None:
        """The followed turn as it now stands, or `None` if that cannot be told from `row`."""
        if self._turn is None and is_held(row) and not (latest and latest.is_running):
            return None  # A run has claimed the thread, and has yet to say which turn it is on.
        if latest and latest.phase == "new":  # It was rewound to before any turn that it knows.
            latest = None
        if latest and not (self._turn or self._request_id):
            return latest
        keys = [self._turn.key] if self._turn else self._keys()
        while keys and not inbox_of(row).find(key := keys.pop(0)):
            if latest and key == latest.key:
                return latest
            filed = read_head(self._store.request(row.incarnation, key))
            if filed and filed.is_receipt:  # A steer's turn is the one that it joined.
                keys = [filed.joined] if filed.joined else []
            elif filed:
                return filed
        return self._turn

    def _keys(self) -> list[str]:
        """The keys that the request may have. The application's ids come before a user's."""
        id = self._request_id
        return [request_key(id, own=True), id] if id else []
