"""What the runs of one `Runtime` share."""

import os
import threading
from typing import TYPE_CHECKING

from agents_sync.errors import ConfigurationError, UsageError
from agents_sync.runtime.followers import Followers
from agents_sync.runtime.leases import Leases
from agents_sync.runtime.thread_journal import ThreadJournal
from agents_sync.runtime.workers import WorkerContext
from agents_sync.store.base import Store, ThreadRow

if TYPE_CHECKING:
    from agents_sync.runtime.run import Run


class Storage:
    """A store, with this process's claims on it and subscriptions to it."""

    def __init__(self, store: Store, lease: float, poll_interval: float, watch: bool) -> None:
        self.store = store
        self.lease = lease
        self.poll_interval = poll_interval
        self.leases = Leases(store, lease, poll_interval)
        self.followers = Followers(store, poll_interval, watch)
        #: The local run that holds each incarnation. Only its holder writes an entry.
        self.holders: dict[str, Run] = {}

    def holder(self, row: ThreadRow) -> "Run | None":
        """The local run whose claim `row` shows, and not an earlier or a later one."""
        run = self.holders.get(row.incarnation)
        if run and isinstance(run.journal, ThreadJournal) and run.journal.claim.fence == row.fence:
            return run
        return None


class Engine:
    def __init__(self, storage: Storage | None, worker_context: WorkerContext | None) -> None:
        self.pid = os.getpid()
        self.worker_contexts = tuple(filter(None, [worker_context]))
        self._storage = storage
        # Guards both. Checking and adding in one hold stops a run from starting unseen by `close`.
        self._lock = threading.Lock()
        self._runs: set[Run] = set()
        self.closed = False

    @property
    def storage(self) -> Storage:
        if self._storage is None:
            raise ConfigurationError(
                "A thread needs a store. Pass runtime=Runtime('sqlite:///runs.db'), "
                "or use .with_runtime(...)."
            )
        return self._storage

    def check_open(self) -> None:
        if self.closed:
            raise UsageError("This runtime has been closed. Make a new Runtime.")

    def add(self, run: "Run") -> None:
        with self._lock:
            self.check_open()
            self._runs.add(run)

    def remove(self, run: "Run") -> None:
        with self._lock:
            self._runs.discard(run)

    def stop_admitting(self) -> list["Run"]:
        """Refuse new runs, and return those under way."""
        with self._lock:
            self.closed = True
            return list(self._runs)
