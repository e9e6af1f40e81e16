"""The memory store's threads, and the indexes over them. The store's lock guards all of it."""

import heapq
import math
import os
import time
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from agents_sync.store.base import StoredState, ThreadRow, Write
from agents_sync.store.selection import Selection

_Position = tuple[float, str]


@dataclass(slots=True, eq=False)
class Thread:
    thread_id: str
    tenant_id: str | None
    incarnation: str
    created_at: float
    updated_at: float
    state: StoredState = "new"
    cancel_reason: str | None = None
    head: str | None = None
    title: str | None = None
    renamed: bool = False
    metadata: str | None = None
    compaction: str | None = None
    fence: int = 0
    held_until: float = -math.inf  # By the monotonic clock.
    watched_until: float = 0.0
    cancel_requested: bool = False
    events: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    tasks: dict[str, str] = field(default_factory=dict)
    requests: dict[str, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    @property
    def held(self) -> bool:
        return self.held_until > time.monotonic()

    @property
    def position(self) -> _Position:
        return self.updated_at, self.thread_id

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
            created_at=self.created_at,
            state=self.state,
            cancel_reason=self.cancel_reason,
            cancel_requested=self.cancel_requested,
            message_count=len(self.messages),
            title=self.title,
            metadata=self.metadata,
            compaction=self.compaction,
            watched_until=self.watched_until,
            watched=self.watched_until > time.time(),
        )

    def remove_content(self, write: Write) -> None:
        if write.keep_messages is not None:
            del self.messages[write.keep_messages :]
        if write.keep_files is not None:
            self.files = {key: self.files[key] for key in self.files.keys() & write.keep_files}
        if write.clear_tasks:
            self.tasks.clear()
        if write.clear_title and not self.renamed:
            self.title = None
        for request_id in write.drop_requests:
            self.requests.pop(request_id, None)

    def add_content(self, write: Write) -> None:
        self.events += [text for _, text in write.events]
        self.messages += write.messages
        self.tasks.update(write.tasks)
        self.requests.update(write.requests)
        for digest, data in write.files.items():
            self.files.setdefault(digest, data)
        if write.head is not None:
            self.head = write.head
        if write.compaction is not None:
            self.compaction = write.compaction
        if self.title is None:
            self.title = write.title


class Threads:
    def __init__(self) -> None:
        self.by_id: dict[str, Thread] = {}
        self.by_incarnation: dict[str, Thread] = {}
        #: Every held thread, and perhaps some whose leases have run out.
        self.claimed: set[Thread] = set()
        # Sorted positions, under each key that `_keys` gives. Ctrl-C can stop a change half way,
        # so an entry may be stale, and readers check it against its thread.
        self._indexes: dict[object, list[_Position]] = {}

    def create(self, thread_id: str, tenant_id: str | None) -> Thread:
        now = time.time()
        thread = Thread(thread_id, tenant_id, os.urandom(16).hex(), now, now)
        self._index(thread.position, _keys(tenant_id, "new", None))
        self.by_id[thread_id] = self.by_incarnation[thread.incarnation] = thread
        return thread

    def remove(self, thread: Thread) -> None:
        del self.by_id[thread.thread_id], self.by_incarnation[thread.incarnation]
        self.claimed.discard(thread)
        self._unindex(thread.position, _keys(thread.tenant_id, thread.state, thread.cancel_reason))

    def apply(self, thread: Thread, write: Write, lease: float) -> None:
        old = thread.position, _keys(thread.tenant_id, thread.state, thread.cancel_reason)
        state = write.state or thread.state
        reason = write.cancel_reason if write.state else thread.cancel_reason
        now = time.time()
        self._index((now, thread.thread_id), _keys(thread.tenant_id, state, reason))
        thread.remove_content(write)
        thread.add_content(write)
        thread.state, thread.cancel_reason, thread.updated_at = state, reason, now
        thread.held_until = -math.inf if write.release else time.monotonic() + lease
        if write.release:
            self.claimed.discard(thread)
        self._unindex(*old)

    def page(self, selection: Selection, limit: int) -> list[ThreadRow]:
        rows = (thread.row() for thread in self._candidates(selection))
        return list(islice(filter(selection.matches, rows), min(limit, len(self.by_id))))

    def _candidates(self, selection: Selection) -> Iterator[Thread]:
        """The newest first. Few of them fail to match."""
        if selection.state == "running":
            self.claimed = {thread for thread in self.claimed if thread.held}
            yield from sorted(self.claimed, key=lambda thread: thread.position, reverse=True)
            return
        keys: list[object]
        if selection.cancel_reason is not None:
            keys = [(selection.cancel_reason,)]
        elif selection.all_tenants:
            keys = list(selection.stored_states)
        else:
            keys = [(selection.tenant_id, state) for state in selection.stored_states]
        walks = [_walk_back(self._indexes.get(key, []), selection.before) for key in keys]
        for position in heapq.merge(*walks, reverse=True):
            thread = self.by_id.get(position[1])
            if thread and thread.position == position:
                yield thread

    def _index(self, position: _Position, keys: Iterable[object]) -> None:
        for key in keys:
            insort(self._indexes.setdefault(key, []), position)

    def _unindex(self, position: _Position, keys: Iterable[object]) -> None:
        for key in keys:
            index = self._indexes[key]
            del index[bisect_left(index, position)]
            if not index:
                del self._indexes[key]


def _keys(tenant_id: str | None, state: str, cancel_reason: str | None) -> list[object]:
    keys: list[object] = [state, (tenant_id, state)]
    return keys if cancel_reason is None else [*keys, (cancel_reason,)]


def _walk_back(index: list[_Position], before: _Position | None) -> Iterator[_Position]:
    end = len(index) if before is None else bisect_left(index, before)
    return map(index.__getitem__, range(end - 1, -1, -1))
