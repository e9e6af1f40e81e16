"""The logic of a store that keeps its threads in the tables of a relational database.

The SQLite, PostgreSQL and Django stores all use it. Each supplies its own transactions,
and three modules of functions that read and write its tables. `C` is its type of connection.

Each read is one statement, so it sees one moment. Each write locks its thread's row first, asks
`ThreadRecord` what to change, and writes that.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Generic, Protocol, TypeVar

from agents_sync.checks import UserScope
from agents_sync.store import rules
from agents_sync.store.base import (
    Claim,
    Content,
    InboxWrite,
    Rating,
    Selection,
    Standing,
    Store,
    ThreadRow,
    Write,
)
from agents_sync.store.ledger import Cap, Excess, Reservation, UsageQuery, UsageRow
from agents_sync.store.record import Changes, Found, ThreadRecord
from agents_sync.store.sql.dialect import BATCH

T = TypeVar("T")
C = TypeVar("C")
C_contra = TypeVar("C_contra", contravariant=True)


class ThreadTable(Protocol[C_contra]):
    """The functions of a back end's `threads.py`."""

    def find(self, db: C_contra, thread_id: str, /, *, lock: bool = False) -> Found | None: ...
    def lock(self, db: C_contra, incarnation: str, /) -> Found | None: ...
    def lock_all(self, db: C_contra, incarnations: Iterable[str], /) -> list[Found]: ...
    def page(self, db: C_contra, selection: Selection, limit: int, /) -> list[Found]: ...
    def due(
        self, db: C_contra, until: float, limit: int, after: tuple[float, str] | None, /
    ) -> list[Found]: ...
    def create(self, db: C_contra, new: ThreadRecord, /) -> None: ...
    def update(self, db: C_contra, found: Found, changes: Changes, /) -> None: ...
    def delete(self, db: C_contra, ids: Sequence[int], /) -> None: ...


class ContentTables(Protocol[C_contra]):
    """The functions of a back end's `content.py`."""

    def read(self, db: C_contra, incarnation: str, start: int, stop: int | None, /) -> Content: ...
    def write(self, db: C_contra, found: Found, write: Write, /) -> None: ...
    def rate(self, db: C_contra, id: int, message_id: str, rating: Rating | None, /) -> None: ...


class LedgerTables(Protocol[C_contra]):
    """The functions of a back end's `ledger.py`."""

    def reserve(self, db: C_contra, /, asked: Reservation, caps: Sequence[Cap]) -> list[Excess]: ...
    def renew(self, db: C_contra, /, reservations: Sequence[Reservation]) -> None: ...
    def usage(self, db: C_contra, query: UsageQuery, /) -> list[UsageRow]: ...


class RelationalStore(Store, Generic[C]):
    """The methods that all such stores share. A subclass adds those that are one query."""

    _threads: ThreadTable[C]
    _content: ContentTables[C]
    _ledger: LedgerTables[C]

    @abstractmethod
    def _read(self, work: Callable[[C], T], *, slow: bool = False) -> T:
        """Call `work`, perhaps more than once, outside any transaction.

        `slow` says that it may read a large part of the database.
        """

    @abstractmethod
    def _write(
        self,
        work: Callable[[C], T],
        *,
        erase: bool = False,
        leases_only: bool = False,
        by_a_run: bool = False,
        bills: Sequence[str | None] = (),
    ) -> T:
        """Call `work` in a transaction, perhaps more than once, and commit exactly one call.

        The options describe the write, and a back end may ignore them:

        - `erase`: what it removes should leave no trace in the database's files.
        - `leases_only`: it writes nothing that matters once the store's clients have died.
        - `by_a_run`: a run that has begun makes it, and it touches only that run's rows.
        - `bills`: it will record usage for these tenants.
        """

    @abstractmethod
    def _now(self, db: C) -> float:
        """The time by the clock that all of the database's clients share."""

    @abstractmethod
    def _standings(self, db: C, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
        """Do the work of `standing`."""

    @abstractmethod
    def _record(
        self, db: C, rows: Sequence[UsageRow], settles: Sequence[Reservation], now: float
    ) -> None:
        """Add rows of usage at the time `now`, and end these reservations."""

    def _announce(self, db: C, thread_id: str) -> None:
        """Have watchers told of this thread once the transaction has committed."""

    def thread(self, thread_id: str) -> ThreadRow | None:
        found = self._read(lambda db: self._threads.find(db, thread_id))
        return found.row() if found else None

    def thread_page(self, selection: Selection, limit: int) -> list[ThreadRow]:
        slow = bool(selection.search or selection.rating)
        page = self._read(lambda db: self._threads.page(db, selection, limit), slow=slow)
        return [found.row() for found in page]

    def due_threads(
        self, until: float, *, limit: int, after: tuple[float, str] | None = None
    ) -> list[ThreadRow]:
        page = self._read(lambda db: self._threads.due(db, until, limit, after))
        return [found.row() for found in page]

    def content(self, incarnation: str, start: int = 0, stop: int | None = None) -> Content:
        return self._read(lambda db: self._content.read(db, incarnation, start, stop))

    def claim(
        self,
        thread_id: str,
        tenant_id: str | None,
        lease: float,
        *,
        create: bool,
        user_id: UserScope = ...,
        about: str | None = None,
    ) -> Claim:
        def work(db: C) -> Claim:
            # Another process may create the thread first and then delete it, so this can repeat.
            while not (found := self._threads.find(db, thread_id, lock=True)):
                if not create:
                    raise rules.not_found(thread_id)
                new = ThreadRecord.new(thread_id, tenant_id, user_id, about, 0.0)
                self._threads.create(db, new)
                self._announce(db, thread_id)
            changes = found.record.for_claim(tenant_id, user_id, lease, found.now)
            self._threads.update(db, found, changes)
            return Claim(thread=found.row(), lease=lease)

        return self._write(work, leases_only=True)

    def commit(self, claim: Claim, write: Write) -> ThreadRow:
        def work(db: C) -> ThreadRow:
            found = self._threads.lock(db, claim.thread.incarnation)
            if found is None:
                raise rules.claim_lost(claim)
            changes = found.record.for_commit(claim, write, found.now)
            self._content.write(db, found, write)
            self._threads.update(db, found, changes)
            row = found.row()
            if write.usage or write.settles:
                self._record(db, write.usage, write.settles, row.now)
            if write.events or write.inbox:
                self._announce(db, row.thread_id)
            return row

        bills = [call.tenant_id for call in write.usage]
        return self._write(work, erase=write.erases, by_a_run=True, bills=bills)

    def standing(self, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
        work = partial(self._standings, claims=claims, renew=renew)
        return self._write(work, leases_only=True, by_a_run=True) if renew else self._read(work)

    def write_inbox(self, incarnation: str, inbox: InboxWrite) -> bool:
        def work(db: C) -> bool:
            found = self._threads.lock(db, incarnation)
            if not (found and (changes := found.record.for_inbox(inbox))):
                return False
            self._content.write(db, found, Write(inbox=inbox))
            self._threads.update(db, found, changes)
            self._announce(db, found.record.thread_id)
            return True

        return self._write(work, erase=inbox.erase)

    def update_thread(
        self,
        incarnation: str,
        *,
        title: str | None = None,
        metadata: str | None = None,
        owner: tuple[str | None, str | None] | None = None,
    ) -> None:
        def work(db: C) -> None:
            found = self._threads.lock(db, incarnation)
            if found and (changes := found.record.for_update(title, metadata, owner)):
                self._threads.update(db, found, changes)
                if owner:
                    self._announce(db, found.record.thread_id)

        self._write(work)

    def rate(self, thread: ThreadRow, message_id: str, rating: Rating | None) -> bool:
        def work(db: C) -> bool:
            found = self._threads.lock(db, thread.incarnation)
            if found is None or found.record.last_seq != thread.last_seq:
                return False
            self._content.rate(db, found.id, message_id, rating)
            return True

        return self._write(work)

    def mark_watched(self, incarnation: str, seconds: float) -> None:
        def work(db: C) -> None:
            if found := self._threads.lock(db, incarnation):
                until = max(found.record.watched_until, found.now + seconds)
                self._threads.update(db, found, {"watched_until": until})

        self._write(work, leases_only=True, by_a_run=True)

    def delete(self, incarnation: str) -> None:
        self._write(
            lambda db: self._delete(db, self._threads.lock_all(db, [incarnation])), erase=True
        )

    def delete_threads(self, selection: Selection, limit: int) -> list[ThreadRow]:
        def work(incarnations: list[str], db: C) -> list[ThreadRow]:
            # A turn may have begun on a thread since the page was read.
            locked = self._threads.lock_all(db, incarnations)
            return self._delete(db, [f for f in locked if f.record.matches(selection, f.now)])

        while page := self.thread_page(selection, min(limit, BATCH)):
            incarnations = [row.incarnation for row in page]
            if deleted := self._write(partial(work, incarnations), erase=True):
                return deleted
        return []

    def reserve(self, reservation: Reservation, caps: Sequence[Cap]) -> list[Excess]:
        work = partial(self._ledger.reserve, asked=reservation, caps=caps)
        return self._write(work, leases_only=True)

    def renew(self, reservations: Sequence[Reservation]) -> None:
        work = partial(self._ledger.renew, reservations=reservations)
        self._write(work, leases_only=True, by_a_run=True)

    def record_usage(
        self, rows: Sequence[UsageRow], *, settles: Sequence[Reservation] = ()
    ) -> None:
        def work(db: C) -> None:
            self._record(db, rows, settles, self._now(db))

        bills = [row.tenant_id for row in rows]
        self._write(work, leases_only=not rows, by_a_run=True, bills=bills)

    def usage(self, query: UsageQuery) -> list[UsageRow]:
        return self._read(lambda db: self._ledger.usage(db, query), slow=True)

    def _delete(self, db: C, locked: Sequence[Found]) -> list[ThreadRow]:
        if locked:
            self._threads.delete(db, [found.id for found in locked])
        for found in locked:
            self._announce(db, found.record.thread_id)
        return [found.row() for found in locked]
