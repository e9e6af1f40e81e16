"""A store, with this process's claims on it and subscriptions to it."""

from agents_sync.runtime.persistence.claims import Claims, Holder
from agents_sync.runtime.persistence.records import release
from agents_sync.runtime.persistence.subscriptions import Subscriptions
from agents_sync.store.base import Claim, Store


class Storage:
    def __init__(self, store: Store, lease: float, poll_interval: float, watch: bool) -> None:
        self.store = store
        self.lease = lease
        self.poll_interval = poll_interval
        self.claims = Claims(store, lease, poll_interval)
        self.subscriptions = Subscriptions(store, self.claims, poll_interval, watch)

    def hold(self, claim: Claim, holder: Holder) -> None:
        """Keep a run's lease alive, and connect the run to those who follow its thread."""
        self.claims.keep(claim, holder)  # First, since the next line may wait on the store.
        self.subscriptions.refresh(claim.thread.thread_id)

    def release(self, claim: Claim) -> None:
        release(self.store, claim)

    def drop(self, claim: Claim) -> None:
        """Undo `hold`. This does not block, and can be repeated."""
        self.claims.drop(claim)
        self.subscriptions.notice(claim.thread.thread_id)
