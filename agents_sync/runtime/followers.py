"""Subscriptions to whole threads, whichever process writes to them.

Nothing here reads events. A mailbox is only told how far the log goes, and its own dispatcher
fetches a page at a time, so a long log or a slow listener costs no memory and delays no run.
One watch thread lives while anyone is subscribed.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from agents_sync.errors import StoreError
from agents_sync.events import DisconnectReason, DurableEvent
from agents_sync.runtime.feed import Feed
from agents_sync.runtime.mailbox import Mailbox, Policy
from agents_sync.runtime.records import read_page
from agents_sync.runtime.subscription import AnyListener, Subscription
from agents_sync.runtime.workers import Background
from agents_sync.store.base import Store, ThreadRow

_UNTIL_NOTIFIED = 3600.0


class _Follower:
    def __init__(self, store: Store, tenant_id: str | None, policy: Policy, after_seq: int) -> None:
        self._store = store
        self._tenant_id = tenant_id
        self._incarnation = ""
        self.mailbox = Mailbox(policy, self._fetch, after_seq)

    def _fetch(self, after_seq: int) -> Sequence[DurableEvent]:
        return read_page(self._store, self._incarnation, after_seq)

    def show(self, row: ThreadRow | None, local: tuple[ThreadRow, Feed] | None) -> None:
        """Bind to the first incarnation seen, if it is the tenant's, and never to another."""
        if row and row.tenant_id != self._tenant_id:
            self.mailbox.disconnect(DisconnectReason.TENANT_MISMATCH)
        elif self._incarnation and (row is None or row.incarnation != self._incarnation):
            self.mailbox.disconnect(DisconnectReason.THREAD_DELETED)
        elif row:
            self._incarnation = row.incarnation
            if local and local[0].incarnation == row.incarnation:
                # The store may be ahead of the live events; the feed keeps both in order.
                local[1].follow(self.mailbox, local[0].last_seq)
            else:
                self.mailbox.put_backlog(row.last_seq)


@dataclass
class _Topic:
    followers: list[_Follower] = field(default_factory=list)
    sightings: int = 0


class Followers:
    def __init__(self, store: Store, poll_interval: float, watch: bool) -> None:
        self._store = store
        self._poll_interval = poll_interval
        self._watch = watch
        self._thread = Background("watch", self._step)
        self._unwatch: Callable[[], None] | None = None
        # Guards the three below. A row read from the store counts only if its topic has had no
        # sighting meanwhile: else an old "no such thread" could pass for a deletion.
        self._lock = threading.Lock()
        self._topics: dict[str, _Topic] = {}
        self._local_runs: dict[str, tuple[ThreadRow, Feed]] = {}
        self._changed: set[str | None] = set()

    def subscribe(
        self,
        thread_id: str,
        tenant_id: str | None,
        listener: AnyListener,
        policy: Policy,
        after_seq: int,
    ) -> Subscription:
        follower = _Follower(self._store, tenant_id, policy, after_seq)
        with self._lock:
            self._topics.setdefault(thread_id, _Topic()).followers.append(follower)
        self._refresh(thread_id)
        on_end = partial(self._unsubscribe, thread_id, follower)
        subscription = Subscription(follower.mailbox, listener, on_end)
        subscription._start()
        if self._watch:
            self._thread.poke()
        return subscription

    def _unsubscribe(self, thread_id: str, follower: _Follower) -> None:
        with self._lock:
            topic = self._topics[thread_id]
            topic.followers.remove(follower)
            if not topic.followers:
                del self._topics[thread_id]
        self._thread.wake()

    def run_began(self, row: ThreadRow, feed: Feed) -> None:
        with self._lock:
            self._local_runs[row.thread_id] = (row, feed)
            self._show(row.thread_id, row)

    def run_ended(self, thread_id: str, feed: Feed) -> None:
        with self._lock:
            if self._local_runs.get(thread_id, (None, None))[1] is feed:
                del self._local_runs[thread_id]
        self._notice(thread_id)  # another process may have written while the run was followed

    def deleted(self, row: ThreadRow) -> None:
        with self._lock:
            local = self._local_runs.get(row.thread_id)
            reused = local and local[0].incarnation != row.incarnation
            if not reused:
                self._show(row.thread_id, None)

    def close(self) -> None:
        with self._lock:
            for thread_id in self._topics:
                self._fail(thread_id, StoreError("The runtime was closed."))

    def _show(self, thread_id: str, row: ThreadRow | None) -> None:
        if topic := self._topics.get(thread_id):
            topic.sightings += 1
            for follower in topic.followers:
                follower.show(row, self._local_runs.get(thread_id))

    def _fail(self, thread_id: str, error: Exception) -> None:
        for follower in self._topics.get(thread_id, _Topic()).followers:
            follower.mailbox.disconnect(DisconnectReason.REPLAY_FAILED, error)

    def _refresh(self, thread_id: str) -> None:
        while topic := self._topics.get(thread_id):
            sightings = topic.sightings
            try:
                row = self._store.thread(thread_id)
            except Exception as error:
                with self._lock:
                    self._fail(thread_id, error)
                return
            with self._lock:
                if self._topics.get(thread_id) is topic and topic.sightings == sightings:
                    self._show(thread_id, row)
                    return

    def _notice(self, thread_id: str | None) -> None:
        if self._watch and (thread_id is None or thread_id in self._topics):
            with self._lock:
                self._changed.add(thread_id)
            self._thread.wake()

    def _step(self) -> float | None:
        with self._lock:
            changed, self._changed = self._changed, set()
            followed = list(self._topics)
        if not followed:
            if self._unwatch:
                self._unwatch()
                self._unwatch = None
            return None
        if self._unwatch is None:
            try:
                self._unwatch = self._store.watch(self._notice)
            except Exception:
                self._unwatch = None  # poll meanwhile: a read will say what is wrong
            changed.add(None)
        notified = self._store.notifies and self._unwatch is not None
        for thread_id in followed:
            if not notified or None in changed or thread_id in changed:
                self._refresh(thread_id)
        return _UNTIL_NOTIFIED if notified else self._poll_interval
