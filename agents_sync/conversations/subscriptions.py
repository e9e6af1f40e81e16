"""Keeps the followers of stored conversations up to date, whichever process writes to them.

Only a fresh read of a conversation's row decides what they are told, because a run's or a
deleter's own copy may be out of date. One watch thread lives while anyone follows.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agents_sync._concurrency.workers import Background
from agents_sync.conversations.claims import Claims
from agents_sync.conversations.followers import Follower, TurnFollower
from agents_sync.errors import StoreError
from agents_sync.store.base import Store
from agents_sync.streaming.stream import Producer, Stream

#: A store that notifies is still polled this often, since a crashed run notifies nobody.
NOTIFIED_POLL_SECONDS = 2.0
_POLL_SLICE = 8


class Subscriptions:
    """All of one runtime's followers, and the thread that watches the store for them."""

    def __init__(self, store: Store, claims: Claims, poll_interval: float, watch: bool) -> None:
        self._store = store
        self._claims = claims
        self._poll_interval = poll_interval
        self._watch = watch
        self._thread = Background("watch", self._step)
        self._unwatch: Callable[[], None] | None = None
        self._next_poll = 0.0
        self._unpolled: list[str] = []  # The conversations that the current poll has yet to read.
        # Guards all below. A follower and a run each register before they refresh, so whichever
        # comes second brings the two together.
        self._lock = threading.RLock()
        self._followers: dict[str, set[Follower]] = {}
        self._changed: set[str | None] = set()
        self._closed = False

    def add(self, follower: Follower, *, blocking: bool = True) -> None:
        """Keep a follower up to date until it is removed, or raise its refusal.

        If not `blocking`, the watch thread makes the follower's first read of the store.
        """
        thread_id = follower.thread_id
        with self._lock:
            self._followers.setdefault(thread_id, set()).add(follower)
            if self._closed:
                follower.fail(_closed())
        try:
            if blocking and (self._watch or follower.needs_watch):
                self._refresh(thread_id, (follower,))
            elif blocking:  # With no watch thread, this is how the others catch up too.
                self.refresh(thread_id)
            if self._watch or follower.needs_watch:
                self._thread.start()
            if not blocking:
                self.notice(thread_id)
            elif follower.refusal:
                raise follower.refusal
        except BaseException:
            self.remove(follower)
            raise

    def stream(self, follower: TurnFollower, *, blocking: bool) -> Stream[Any]:
        """Add a follower for as long as the returned stream is open."""
        stream: Stream[Any] = Stream(_FollowerProducer(self, follower), follower.mailbox)
        self.add(follower, blocking=blocking)
        return stream

    def remove(self, follower: Follower) -> None:
        with self._lock:
            followers = self._followers.get(follower.thread_id, set())
            followers.discard(follower)
            if not followers:
                self._followers.pop(follower.thread_id, None)
        self._thread.wake()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            everyone = [each for followers in self._followers.values() for each in followers]
        for follower in everyone:
            follower.fail(_closed())
        self._thread.wake()

    def refresh(self, thread_id: str) -> None:
        """Bring a conversation's followers up to date. Blocks on the store, if there are any."""
        with self._lock:
            followers = tuple(self._followers.get(thread_id, ()))
        self._refresh(thread_id, followers)

    def _refresh(self, thread_id: str, followers: tuple[Follower, ...]) -> None:
        while followers := tuple([each for each in followers if not each.mailbox.over]):
            # A later read may finish first. So this one is used only for followers whose
            # incarnation is unchanged, and is repeated if it gives any of them an incarnation.
            bound = [follower.incarnation for follower in followers]
            try:
                row = self._store.thread(thread_id)
            except Exception as error:
                for follower in followers:
                    follower.fail(error)
                return
            local = self._claims.find(row) if row else None
            for follower, incarnation in zip(followers, bound, strict=True):
                follower.update(incarnation, row, local)
            if bound == [follower.incarnation for follower in followers]:
                return

    def notice(self, thread_id: str | None) -> None:
        """Have the watch thread refresh one conversation, or all for `None`. It never blocks."""
        if thread_id is None or thread_id in self._followers:
            with self._lock:
                self._changed.add(thread_id)
            self._thread.wake()

    def _watched(self, thread_id: str) -> tuple[Follower, ...]:
        """The conversation's followers that rely on the watch thread."""
        with self._lock:
            followers = tuple(self._followers.get(thread_id, ()))
        wanted = [each for each in followers if self._watch or each.needs_watch]
        return tuple([each for each in wanted if not each.mailbox.closed])

    def _followed(self) -> list[str]:
        with self._lock:
            return list(self._followers)

    def _step(self) -> float | None:
        with self._lock:
            changed, self._changed = self._changed, set()
        if not any(map(self._watched, self._followed())):
            self._unpolled = []
            unwatch, self._unwatch = self._unwatch, None
            if unwatch:
                unwatch()
            return None
        if None in changed:
            self._next_poll = 0.0
        if not self._unpolled:
            self._begin_poll_if_due()
        # A poll goes in slices, so that a change does not wait for every other conversation's read.
        size = len(changed) + _POLL_SLICE
        polled, self._unpolled = self._unpolled[:size], self._unpolled[size:]
        for thread_id in dict.fromkeys([*changed, *polled]):
            if thread_id is not None:
                self._refresh(thread_id, self._watched(thread_id))
        if self._unpolled or not any(map(self._watched, self._followed())):
            return 0
        return self._next_poll - time.monotonic()

    def _begin_poll_if_due(self) -> None:
        if self._unwatch is None:
            with suppress(Exception):  # Poll meanwhile. A read will say what is wrong.
                self._unwatch = self._store.watch(self.notice)
            self._next_poll = 0.0
        if time.monotonic() >= self._next_poll:
            notified = self._store.notifies and self._unwatch is not None
            interval = max(self._poll_interval, NOTIFIED_POLL_SECONDS if notified else 0)
            self._next_poll = time.monotonic() + interval
            self._unpolled = list(filter(self._watched, self._followed()))


@dataclass
class _FollowerProducer(Producer):
    subscriptions: Subscriptions
    follower: TurnFollower

    def is_refusal(self, error: BaseException) -> bool:
        return error is self.follower.refusal

    def reader_left(self, *, shutdown: bool) -> None:
        self.subscriptions.remove(self.follower)


def _closed() -> StoreError:
    return StoreError("The runtime was closed. Subscribe again, on a new one, after last_seq.")
