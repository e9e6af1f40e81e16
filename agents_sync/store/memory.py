"""A store that lasts as long as its process."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from agents_sync._concurrency.forks import ForkAware
from agents_sync.store import rules, usage
from agents_sync.store.base import (
    Claim,
    Content,
    ListedState,
    Standing,
    Store,
    ThreadRow,
    UsageRow,
    Write,
)
from agents_sync.store.memory_threads import Thread, Threads
from agents_sync.store.selection import Selection
from agents_sync.store.watchers import Watcher, call_watchers


class MemoryStore(Store, ForkAware):
    """Keeps threads in this process, for tests and scripts. A forked child gets its own copy."""

    notifies = True

    def __init__(self) -> None:
        # Guards everything below, and every Thread. Take it with a bare `with`: Ctrl-C inside a
        # context manager written in Python would leave it locked.
        self._lock = threading.RLock()
        self._threads = Threads()
        self._usage: list[tuple[float, UsageRow]] = []
        self._watchers: dict[object, Watcher] = {}
        self._closed = False
        self._follow_forks()

    def __repr__(self) -> str:
        return "MemoryStore()"

    def thread(self, thread_id: str) -> ThreadRow | None:
        with self._lock:
            self._check_open()
            thread = self._threads.by_id.get(thread_id)
            return thread.row() if thread else None

    def claim(self, thread_id: str, tenant_id: str | None, lease: float, *, create: bool) -> Claim:
        with self._lock:
            self._check_open()
            thread = self._threads.by_id.get(thread_id)
            if thread is None:
                if not create:
                    raise rules.not_found(thread_id)
                thread = self._threads.create(thread_id, tenant_id)
            rules.check_claimable(thread.row(), tenant_id)
            thread.fence += 1
            thread.held_until = time.monotonic() + lease
            thread.cancel_requested = False
            self._threads.claimed.add(thread)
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
            self._threads.apply(thread, write, claim.lease)
            self._usage += [
                (thread.updated_at, replace(row, tenant_id=thread.tenant_id)) for row in write.usage
            ]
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
                    thread.held_until = time.monotonic() + claim.lease
        return standings

    def request_cancel(self, incarnation: str, fence: int) -> None:
        with self._lock:
            self._check_open()
            thread = self._threads.by_incarnation.get(incarnation)
            if thread and thread.fence == fence:
                thread.cancel_requested = True

    def delete(self, incarnation: str) -> None:
        with self._lock:
            self._check_open()
            thread = self._threads.by_incarnation.get(incarnation)
            if thread is None:
                return
            self._threads.remove(thread)
        self._changed(thread.thread_id)

    def events(self, incarnation: str, after_seq: int, limit: int) -> list[str]:
        with self._lock:
            self._check_open()
            thread = self._threads.by_incarnation.get(incarnation)
            return thread.events[after_seq : after_seq + limit] if thread else []

    def request(self, incarnation: str, request_id: str) -> str | None:
        with self._lock:
            self._check_open()
            thread = self._threads.by_incarnation.get(incarnation)
            return thread.requests.get(request_id) if thread else None

    def thread_page(
        self,
        tenant_id: str | None = None,
        *,
        all_tenants: bool = False,
        state: ListedState | None = None,
        cancel_reason: str | None = None,
        limit: int = 50,
        before: tuple[float, str] | None = None,
    ) -> list[ThreadRow]:
        selection = Selection(tenant_id, all_tenants, state, cancel_reason, before)
        with self._lock:
            self._check_open()
            return self._threads.page(selection, limit)

    def update_thread(
        self, incarnation: str, *, title: str | None = None, metadata: str | None = None
    ) -> None:
        with self._lock:
            self._check_open()
            if thread := self._threads.by_incarnation.get(incarnation):
                if title is not None:
                    thread.title, thread.renamed = title, True
                if metadata is not None:
                    thread.metadata = metadata

    def mark_watched(self, incarnation: str, seconds: float) -> None:
        with self._lock:
            self._check_open()
            if thread := self._threads.by_incarnation.get(incarnation):
                thread.watched_until = max(thread.watched_until, time.time() + seconds)

    def delete_threads(
        self,
        tenant_id: str | None = None,
        *,
        all_tenants: bool = False,
        updated_before: float | None = None,
        limit: int = 100,
    ) -> list[ThreadRow]:
        selection = Selection.to_delete(tenant_id, all_tenants, updated_before)
        with self._lock:
            self._check_open()
            rows = self._threads.page(selection, limit)
            for row in rows:
                self._threads.remove(self._threads.by_id[row.thread_id])
        for row in rows:
            self._changed(row.thread_id)
        return rows

    def content(self, incarnation: str, start: int = 0, stop: int | None = None) -> Content:
        with self._lock:
            self._check_open()
            if thread := self._threads.by_incarnation.get(incarnation):
                return Content(thread.messages[start:stop], dict(thread.tasks))
            return Content([], {})

    def requests(self, incarnation: str) -> Mapping[str, str]:
        with self._lock:
            self._check_open()
            thread = self._threads.by_incarnation.get(incarnation)
            return dict(thread.requests) if thread else {}

    def file(self, incarnation: str, digest: str) -> bytes | None:
        with self._lock:
            self._check_open()
            thread = self._threads.by_incarnation.get(incarnation)
            return thread.files.get(digest) if thread else None

    def usage(
        self,
        tenant_id: str | None = None,
        *,
        all_tenants: bool = False,
        since: float | None = None,
        until: float | None = None,
    ) -> list[UsageRow]:
        with self._lock:
            self._check_open()
            recorded = list(self._usage)
        return usage.totals(
            row
            for at, row in recorded
            if (all_tenants or row.tenant_id == tenant_id)
            and (since is None or at >= since)
            and (until is None or at < until)
        )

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
            self._threads, self._usage = Threads(), []
            watchers, self._watchers = self._watchers, {}
        call_watchers(watchers.values(), None)

    def _check_open(self) -> None:
        if self._closed:
            raise rules.closed()

    def _held_by(self, claim: Claim) -> Thread | None:
        thread = self._threads.by_incarnation.get(claim.thread.incarnation)
        return thread if thread and thread.fence == claim.fence and thread.held else None

    def _changed(self, thread_id: str) -> None:
        with self._lock:
            watchers = list(self._watchers.values())
        call_watchers(watchers, thread_id)

    def _before_fork(self) -> None:
        self._lock.acquire()

    def _after_fork_in_parent(self) -> None:
        self._lock.release()

    def _after_fork_in_child(self) -> None:
        self._lock = threading.RLock()
        self._watchers = {}
