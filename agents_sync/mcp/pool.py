"""A server's sessions: one for each tenant and set of credentials, and a bounded number idle."""

import atexit
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from agents_sync._concurrency.forks import ForkAware, inherited
from agents_sync.mcp.channel import start_thread
from agents_sync.mcp.session import Session

_CLOSE_SECONDS = 5.0
#: A session that was used this recently may be in the middle of a turn, whose state the server
#: holds. For such sessions a pool grows to `_GROWTH` times its capacity.
_RECENT_SECONDS = 300.0
_GROWTH = 4


class SessionPool(ForkAware):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._reset()
        self._follow_forks()
        _pools.add(self)

    def _reset(self) -> None:
        # Guards all three. Taking a session and counting its user in one hold stops eviction from
        # closing a session that is about to be used.
        self._lock = threading.RLock()
        self._sessions: dict[Hashable, Session] = {}  # The least recently used comes first.
        self._users: Counter[Session] = Counter()
        self._used_at: weakref.WeakKeyDictionary[Session, float] = weakref.WeakKeyDictionary()

    def _after_fork_in_child(self) -> None:
        inherited.append(self._sessions)
        self._reset()

    @contextmanager
    def lease(self, key: Hashable, create: Callable[[], Session]) -> Iterator[Session]:
        with self._lock:
            session = self._sessions.pop(key) if key in self._sessions else create()
            self._sessions[key] = session
            users = self._users
            users[session] += 1
        try:
            yield session
        finally:
            with self._lock:
                self._used_at[session] = time.monotonic()
                users[session] -= 1
                if not users[session]:
                    del users[session]
                evicted = self._evict()
            if evicted:
                start_thread("evict", lambda: _close(evicted))

    def _evict(self) -> list[Session]:
        if (excess := len(self._sessions) - self._capacity) <= 0:
            return []
        idle = [key for key, session in self._sessions.items() if session not in self._users]
        cutoff = time.monotonic() - _RECENT_SECONDS
        old = [key for key in idle[:excess] if self._used_at[self._sessions[key]] <= cutoff]
        too_many = idle[: max(0, len(self._sessions) - _GROWTH * self._capacity)]
        return [self._sessions.pop(key) for key in {*old, *too_many}]

    def take_all(self) -> list[Session]:
        with self._lock:
            sessions, self._sessions = self._sessions, {}
        return list(sessions.values())

    def close(self) -> None:
        _close(self.take_all())


def _close(sessions: Sequence[Session]) -> None:
    """Close the sessions in parallel, so that many stuck servers take no longer than a few."""
    for session in sessions:
        session.close()
    give_up_at = time.monotonic() + _CLOSE_SECONDS
    for session in sessions:
        if time.monotonic() < give_up_at:
            session.wait_closed()


_pools: weakref.WeakSet[SessionPool] = weakref.WeakSet()
atexit.register(lambda: _close([session for pool in list(_pools) for session in pool.take_all()]))
