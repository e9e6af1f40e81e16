"""`Storage`: a store, with this process's claims on it and its subscriptions to it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from agents_sync._log import logger
from agents_sync.checks import UserScope
from agents_sync.conversations.claims import Claims
from agents_sync.conversations.parsed import ParsedHistories
from agents_sync.conversations.states import Head, is_queued
from agents_sync.conversations.subscriptions import Subscriptions
from agents_sync.errors import StoreError
from agents_sync.kernel.run import Registry, Run
from agents_sync.limits.ledger import Ledger
from agents_sync.store.base import Claim, Selection, ThreadRow, Write
from agents_sync.streaming.feed import Feed
from agents_sync.streaming.mailbox import Mailbox

if TYPE_CHECKING:
    from agents_sync.conversations.relay.relay import Relay

_PAGE_SIZE = 500


class Queue(Protocol):
    """What a `Storage` needs of `queue.TurnQueue`."""

    @property
    def has_workers(self) -> bool: ...

    def start(self) -> None: ...

    def tell(self, thread_id: str, tenant_id: str | None) -> None: ...

    def context_maker(self, name: str) -> Callable[[Any], object] | None: ...

    def advance(self, storage: "Storage", row: ThreadRow) -> object: ...


class Storage:
    """What one runtime's stored conversations share in one process."""

    def __init__(
        self,
        registry: Registry,
        ledger: Ledger,
        queue: Queue,
        lease: float,
        poll_interval: float,
        watch: bool,
        relay: "Relay | None",
    ) -> None:
        self.registry = registry
        self.ledger = ledger
        self.store = store = ledger.store
        self.relay = relay
        self.lease = lease
        self.poll_interval = poll_interval
        self.claims = Claims(store, lease, poll_interval)
        self.subscriptions = Subscriptions(store, self.claims, poll_interval, watch)
        self.parsed = ParsedHistories()
        self._queue = queue
        self.has_queue = queue.has_workers
        self.context_maker = queue.context_maker

    def check_open(self) -> None:
        """Call this before using the store. It also starts a queue that has threads of its own."""
        self.registry.check_open()
        self._queue.start()

    def find(self, thread_id: str, tenant_id: str | None, user_id: UserScope) -> ThreadRow | None:
        """Read a conversation's row. Raises `TenantMismatchError` if it is someone else's."""
        self.check_open()
        row = self.store.thread(thread_id)
        if row:
            row.check_tenant(tenant_id, user_id)
        return row

    def tell_queue(self, thread_id: str, tenant_id: str | None) -> None:
        self._queue.tell(thread_id, tenant_id)

    def advance(self, thread_id: str) -> None:
        """Act on a conversation's inbox, now that it has changed or a turn has ended."""
        try:
            if (row := self.store.thread(thread_id)) and row.inbox:
                self._queue.advance(self, row)
        except StoreError as error:
            logger.warning("The inbox of thread %r waits for the next sweep: %s", thread_id, error)

    def hold(self, claim: Claim, holder: Run, head: Head) -> None:
        """Keep a run's lease alive, and connect the run to its conversation's followers."""
        holder.broadcaster.record(claim.thread.last_seq)
        self.claims.keep(claim, holder, head)  # Before the refresh, which may wait on the store.
        if self.relay and head.phase != "queued":
            self.relay.publish(claim, holder.id, holder.broadcaster)
        self.subscriptions.refresh(claim.thread.thread_id)

    def release(self, claim: Claim) -> None:
        """Give a claim up. If it cannot be released, its lease runs out instead."""
        with suppress(StoreError):
            self.store.commit(claim, Write(release=True))

    def give_back(self, claim: Claim) -> None:
        """Release the claim of a refused request, and act on what came into the inbox meanwhile."""
        self.release(claim)
        self.advance(claim.thread.thread_id)

    def drop(self, claim: Claim, run_id: str, *, erase: bool) -> None:
        """Undo `hold`. This does not block, and can be repeated."""
        if self.relay:
            self.relay.finish(run_id, erase=erase)
        self.claims.drop(claim)
        self.subscriptions.notice(claim.thread.thread_id)

    def feed(self, thread_id: str, mailbox: Mailbox) -> Feed:
        if self.relay:
            return self.relay.feed(mailbox, partial(self.subscriptions.notice, thread_id))
        return Feed(mailbox)

    def note_deleted(self, rows: Sequence[ThreadRow]) -> None:
        """Stop this process's runs on threads that have been deleted, and tell their followers."""
        gone = {row.incarnation for row in rows}
        self.parsed.forget(gone)
        self.claims.lose_all(lambda lease: lease.claim.thread.incarnation in gone)
        for row in rows:
            self.subscriptions.refresh(row.thread_id)
        if self.relay:
            self.relay.erase(gone)
        self.note_dequeued(rows)

    def note_dequeued(self, rows: Sequence[ThreadRow]) -> None:
        """Send for the turns behind those of these rows that were queued, and now will not run."""
        for owner in {(row.tenant_id, row.user_id) for row in rows if is_queued(row)}:
            self.move_line_up(*owner)

    def move_line_up(self, tenant_id: str | None, user_id: str | None) -> None:
        """Send the queued turns for which this owner has a place under `Limit(running=)`."""
        try:
            if self.has_queue and (allowance := self.ledger.allowance(tenant_id, user_id)).places:
                self.ledger.on_place_freed(self.ledger, allowance)
        except Exception:  # The application's function for the limit may not know this tenant.
            logger.exception("The queued turns of tenant %r wait for the next sweep", tenant_id)

    def rows(self, selection: Selection, page_size: int | None = None) -> Iterator[ThreadRow]:
        """Yield the rows that `selection` matches, reading a page at a time."""
        size = min(page_size or _PAGE_SIZE, _PAGE_SIZE)
        while True:
            page = self.store.thread_page(selection, size)
            yield from page
            if len(page) < size:
                return
            last = (page[-1].updated_at, page[-1].thread_id)
            if selection.oldest_first:
                selection = selection._replace(after=last)
            else:
                selection = selection._replace(before=last)
