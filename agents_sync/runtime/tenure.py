"""A run's hold on its stored thread, as the rest of the process sees it."""

from typing import TYPE_CHECKING

from agents_sync.errors import ClaimLostError
from agents_sync.runtime.engine import Storage
from agents_sync.runtime.thread_journal import release
from agents_sync.store.base import Claim, Standing

if TYPE_CHECKING:
    from agents_sync.runtime.run import Run


class Tenure:
    def __init__(self, run: "Run", storage: Storage, claim: Claim) -> None:
        self._run = run
        self._storage = storage
        self._claim = claim

    def begin(self) -> None:
        """Keep the lease alive, and show the run to the thread's followers and cancellers."""
        storage, thread = self._storage, self._claim.thread
        storage.holders[thread.incarnation] = self._run
        storage.leases.keep(self._claim, self._changed)  # first: followers may wait on the store
        storage.followers.run_began(thread, self._run.feed)

    def _changed(self, standing: Standing) -> None:
        if standing == "cancel_requested":
            self._run.cancel()
        elif not self._run.ending.closing:  # or else it was the run that let go
            self.lose()

    def lose(self) -> None:
        self._run.fail(
            ClaimLostError(
                f"The run lost its claim on thread {self._claim.thread.thread_id!r}: its lease ran "
                "out, or the thread was deleted. Recover the thread, and consider a longer lease=."
            )
        )
        self.end()

    def give_back(self) -> None:
        """Free the claim of a run that has written nothing. Blocks on the store."""
        release(self._storage.store, self._claim)

    def end(self) -> None:
        storage, thread = self._storage, self._claim.thread
        storage.leases.drop(self._claim)
        storage.followers.run_ended(thread.thread_id, self._run.feed)
        if storage.holders.get(thread.incarnation) is self._run:
            storage.holders.pop(thread.incarnation, None)
