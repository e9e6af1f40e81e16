"""Subscriptions to whole threads, whichever process writes to them.

Nothing here reads events. A mailbox is only told how far the log goes, and its own dispatcher
fetches a page at a time, so a long log or a slow listener costs no memory and delays no run.
Only a fresh read of the thread's row decides what a follower is told: a run's or a deleter's
own copy may be of a thread that is long gone. One watch thread lives while anyone is subscribed.
"""

import threading
from collections.abc import Callable, Sequence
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
        self.incarnation = ""
        self.mailbox = Mailbox(policy, self._fetch, after_seq)

    def _fetch(self, after_seq: int) -> Sequence[DurableEvent]:
        return read_page(self._store, self.incarnation, after_seq)

    def show(self, row: ThreadRow | None, local: tuple[ThreadRow, Feed] | None) -> None:
        """Bind to the first incarnation seen, if it is the tenant's, and never to another."""
        if row and row.tenant_id != self._tenant_id:
            self.mailbox.disconnect(DisconnectReason.TENANT_MISMATCH)
        elif self.incarnation and (row is None or row.incarnation != self.incarnation):
            self.mailbox.disconnect(DisconnectReason.THREAD_DELETED)
        elif row:
            self.incarnation = row.incarnation
            if local:
                # The store may be ahead of the live events; the feed keeps both in order.
                local[1].follow(self.mailbox, local[0].last_seq)
            else:
                self.mailbox.put_backlog(row.last_seq)

    def fail(self, error: Exception) -> None:
        self.mailbox.disconnect(DisconnectReason.REPLAY_FAILED, error)


class Followers:
    def __init__(self, store: Store, poll_interval: float, watch: bool) -> None:
        self._store = store
        self._poll_interval = poll_interval
        self._watch = watch
        self._thread = Background("watch", self._step)
        self._unwatch: Callable[[], None] | None = None
        # Guards all below, and each follower's incarnation. A follower and a run each sign in
        # before they refresh, so whichever comes second brings the two together.
        self._lock = threading.Lock()
        self._followers: dict[str, list[_Follower]] = {}
        self._local_runs: dict[str, dict[Feed, ThreadRow]] = {}
        self._changed: set[str | None] = set()
        self._closed = False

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
            self._followers.setdefault(thread_id, []).append(follower)
            if self._closed:
                follower.fail(_closed())
        on_end = partial(self._unsubscribe, thread_id, follower)
        try:
            self.refresh(thread_id)
            if self._watch:
                self._thread.poke()
        except BaseException:
            on_end()
            raise
        subscription = Subscription(follower.mailbox, listener, on_end)
        subscription._start()
        return subscription

    def _unsubscribe(self, thread_id: str, follower: _Follower) -> None:
        with self._lock:
            self._followers[thread_id].remove(follower)
            if not self._followers[thread_id]:
                del self._followers[thread_id]
            idle = not self._followers
        if idle:
            self._thread.wake()

    def run_began(self, row: ThreadRow, feed: Feed) -> None:
        """Blocks on the store, if the thread is followed."""
        with self._lock:
            self._local_runs.setdefault(row.thread_id, {})[feed] = row
        self.refresh(row.thread_id)

    def run_ended(self, thread_id: str, feed: Feed) -> None:
        with self._lock:
            runs = self._local_runs.get(thread_id, {})
            if runs.pop(feed, None) and not runs:
                del self._local_runs[thread_id]
        self._notice(thread_id)  # a commit that seemed to fail may have been made

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for followers in self._followers.values():
                for follower in followers:
                    follower.fail(_closed())

    def refresh(self, thread_id: str) -> None:
        """Read the thread's row and tell its followers, if it has any.

        A read can be overtaken. So it counts only for those who were there before it and are
        still bound as they were: an old "no such thread" must not pass for a deletion. A new
        binding may itself be old news, so another read follows it.
        """
        while thread_id in self._followers:
            with self._lock:
                before = {each: each.incarnation for each in self._followers.get(thread_id, ())}
            try:
                row = self._store.thread(thread_id)
            except Exception as error:
                for follower in before:
                    follower.fail(error)
                return
            with self._lock:
                local = self._local_run(row) if row else None
                for follower, incarnation in before.items():
                    if follower.incarnation == incarnation:
                        follower.show(row, local)
                if all(each.incarnation == incarnation for each, incarnation in before.items()):
                    return

    def _local_run(self, row: ThreadRow) -> tuple[ThreadRow, Feed] | None:
        """The run of this runtime that has the thread's latest claim."""
        for feed, claimed in self._local_runs.get(row.thread_id, {}).items():
            if claimed.same_claim(row):
                return claimed, feed
        return None

    def _notice(self, thread_id: str | None) -> None:
        if self._watch and (thread_id is None or thread_id in self._followers):
            with self._lock:
                self._changed.add(thread_id)
            self._thread.wake()

    def _step(self) -> float | None:
        with self._lock:
            changed, self._changed = self._changed, set()
            followed = [] if self._closed else list(self._followers)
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
                self.refresh(thread_id)
        return _UNTIL_NOTIFIED if notified else self._poll_interval


def _closed() -> StoreError:
    return StoreError("The runtime was closed. Subscribe again, on a new one, after last_seq.")
