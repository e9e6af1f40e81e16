"""Telling other processes of commits, in batches and after the commits themselves.

A transaction with a NOTIFY in it holds a server-wide lock until it is on disk, so such commits go
one at a time. A NOTIFY on its own has nothing to put on disk. There is no thread here: one writer
sends the whole batch, and the writers that waited behind it find their ids already sent.

A notification is lost if its process dies after the commit. The runtime polls to cover that.
"""

import threading
from collections.abc import Collection

from agents_sync._concurrency.semaphore import FairSemaphore
from agents_sync.store.sql.dialect import Sql

CHANNEL = "agents_sync"


class Notifier:
    def __init__(self, sending: FairSemaphore) -> None:
        self._sending = sending
        self._lock = threading.RLock()  # Guards _batch, so that nobody adds to a sent one.
        self._batch: set[str] = set()

    def send(self, sql: Sql, thread_ids: Collection[str]) -> None:
        """Return once some writer has tried to send these ids. Call outside a transaction."""
        with self._lock:
            batch = self._batch
            batch.update(thread_ids)
        self._sending.hold(lambda: self._send_batch(sql, batch))

    def _send_batch(self, sql: Sql, batch: set[str]) -> None:
        with self._lock:
            if batch is not self._batch:  # A writer ahead in the queue has sent it.
                return
            self._batch = set()
        sql.run(
            f"SELECT pg_notify('{CHANNEL}', id) FROM unnest(CAST(? AS TEXT[])) AS id", [list(batch)]
        )
