"""A store that lasts as long as its process."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from agents_sync.store import rules
from agents_sync.store.base import Claim, Content, Standing, Store, ThreadRow, Write
from agents_sync.store.forks import ForkAware
from agents_sync.store.watchers import Watcher, tell


@dataclass(slots=True)
class _Thread:
    thread_id: str
    tenant_id: str | None
    incarnation: str
    updated_at: float
    head: str | None = None
    fence: int = 0
    lease_until: float = -math.inf
    cancel_requested: bool = False
    events: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    tasks: dict[str, str] = field(default_factory=dict)
    requests: dict[str, str] = field(default_factory=dict)

    @property
    def held(self) -> bool:
        return self.lease_until > time.monotonic()

    def row(self) -> ThreadRow:
        return ThreadRow(
            thread_id=self.thread_id,
            tenant_id=self.tenant_id,
            incarnation=self.incarnation,
            last_seq=len(self.events),
            head=self.head,
            fence=self.fence,
            held=self.held,
            updated_at=self.updated_at,
        )


class MemoryStore(Store, ForkAware):
    """Keeps threads in this process, for tests and scripts. A forked child gets its own copy."""

    notifies = True

    def __init__(self) -> None:
        # Guards everything below, and every _Thread. Take it with a bare `with`: Ctrl-C inside a
        # context manager written in Python would leave it locked.
        self._lock = threading.Lock()
        self._by_id: dict[str, _Thread] = {}
        self._by_incarnation: dict[str, _Thread] = {}
        self._watchers: dict[object, Watcher] = {}
        self._closed = False
        self._follow_forks()

    def __repr__(self) -> str:
        return "MemoryStore()"

    def thread(self, thread_id: str) -> ThreadRow | None:
        with self._lock:
            self._check_open()
            thread = self._by_id.get(thread_id)
            return thread.row() if thread else None

    def threads(self, tenant_id: str | None) -> list[ThreadRow]:
        with self._lock:
            self._check_open()
            rows = [t.row() for t in self._by_id.values() if t.tenant_id == tenant_id]
        return sorted(rows, key=lambda row: row.updated_at, reverse=True)

    def claim(self, thread_id: str, tenant_id: str | None, lease: float, *, create: bool) -> Claim:
        with self._lock:
            self._check_open()
            thread = self._by_id.get(thread_id)
            if thread is None:
                if not create:
                    raise rules.not_found(thread_id)
                thread = _Thread(thread_id, tenant_id, os.urandom(16).hex(), time.time())
                self._by_id[thread_id] = self._by_incarnation[thread.incarnation] = thread
            rules.check_claimable(thread.row(), tenant_id)
            thread.fence += 1
            thread.lease_until = time.monotonic() + lease
            thread.cancel_requested = False
            claim = Claim(thread=thread.row(), lease=lease)
        if claim.fence == 1:
            self._changed(thread_id)
        return claim

    def commit(self, claim: Claim, write: Write) -> None:
        with self._lock:
            self._check_open()
            thread = self._held_by(claim)
            if thread is None:
                raise rules.claim_lost(claim)
            rules.check_sequence(len(thread.events), write)
            thread.events += [text for _, text in write.events]
            thread.messages += write.messages
            if write.clear_tasks:
                thread.tasks.clear()
            thread.tasks.update(write.tasks)
            thread.requests.update(write.requests)
            if write.head is not None:
                thread.head = write.head
            thread.lease_until = -math.inf if write.release else time.monotonic() + claim.lease
            thread.updated_at = time.time()
        if write.events:
            self._changed(thread.thread_id)

    def standing(self, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
        standings: list[Standing] = []
        with self._lock:
            self._check_open()
            for claim in claims:
                thread = self._held_by(claim)
                if thread is None:
                    standings.append("lost")
                    continue
                standings.append("cancel_requested" if thread.cancel_requested else "held")
                if renew:
                    thread.lease_until = time.monotonic() + claim.lease
        return standings

    def request_cancel(self, incarnation: str, fence: int) -> None:
        with self._lock:
            self._check_open()
            thread = self._by_incarnation.get(incarnation)
            if thread and thread.fence == fence:
                thread.cancel_requested = True

    def delete(self, incarnation: str) -> None:
        with self._lock:
            self._check_open()
            thread = self._by_incarnation.pop(incarnation, None)
            if thread is None:
                return
            del self._by_id[thread.thread_id]
        self._changed(thread.thread_id)

    def events(self, incarnation: str, after_seq: int, limit: int) -> list[str]:
        with self._lock:
            self._check_open()
            thread = self._by_incarnation.get(incarnation)
            return thread.events[after_seq : after_seq + limit] if thread else []

    def content(self, incarnation: str) -> Content:
        with self._lock:
            self._check_open()
            thread = self._by_incarnation.get(incarnation)
            return Content(list(thread.messages), dict(thread.tasks)) if thread else Content([], {})

    def request(self, incarnation: str, request_id: str) -> str | None:
        with self._lock:
            self._check_open()
            thread = self._by_incarnation.get(incarnation)
            return thread.requests.get(request_id) if thread else None

    def watch(self, changed: Watcher) -> Callable[[], None]:
        key = object()
        with self._lock:
            self._check_open()
            self._watchers[key] = changed

        def stop() -> None:
            with self._lock:
                self._watchers.pop(key, None)

        return stop

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._by_id, self._by_incarnation = {}, {}
            watchers, self._watchers = self._watchers, {}
        tell(watchers.values(), None)

    def _check_open(self) -> None:
        if self._closed:
            raise rules.closed()

    def _held_by(self, claim: Claim) -> _Thread | None:
        thread = self._by_incarnation.get(claim.thread.incarnation)
        return thread if thread and thread.fence == claim.fence and thread.held else None

    def _changed(self, thread_id: str) -> None:
        with self._lock:
            watchers = list(self._watchers.values())
        tell(watchers, thread_id)

    def _before_fork(self) -> None:
        self._lock.acquire()

    def _after_fork_in_parent(self) -> None:
        self._lock.release()

    def _after_fork_in_child(self) -> None:
        self._lock = threading.Lock()
        self._watchers = {}
