"""`Store` on Django's models. `ThreadRecord` makes every decision, as in the other stores.

Each write locks its conversation's row first. Nothing tells other processes of a commit, so they
poll.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from django.db import connections
from django.db.models import F

from agents_sync.checks import UserScope
from agents_sync.django import lending, models
from agents_sync.django.models import Conversation
from agents_sync.django.store import content, ledger, threads
from agents_sync.django.store.database import Database
from agents_sync.django.store.pool import Pool
from agents_sync.errors import UsageError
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
from agents_sync.store.record import Found, ThreadRecord
from agents_sync.store.sql.dialect import BATCH, MAX_INTEGER, batches

T = TypeVar("T")


class DjangoStore(Store):
    """Keeps conversations in the database `alias`. Only `manage.py migrate` makes its tables."""

    def __init__(self, alias: str, *, read_only: bool = False) -> None:
        self.alias = alias
        self._read_only = read_only
        self._pool = Pool(alias)

    def __repr__(self) -> str:
        return f"<DjangoStore {self.alias}>"

    def check_caller(self) -> None:
        if lending.in_transaction(connections[self.alias]):
            raise UsageError(
                f"This call writes to the database {self.alias!r} on a connection of its own, so "
                "inside atomic() it could wait for ever for your transaction, and would not be "
                "rolled back with it. Move it after the block, or into transaction.on_commit(). "
                "With ATOMIC_REQUESTS, mark the view with @transaction.non_atomic_requests."
            )

    def _read(self, work: Callable[[Database], T]) -> T:
        return self._pool.call(lambda connection: work(Database(connection)), atomic=False)

    def _write(self, work: Callable[[Database], T], *, by_a_run: bool = False) -> T:
        """Call `work` in a transaction, perhaps more than once.

        A run that has begun may write from inside a tool's `atomic()`, since it touches only its
        own rows. SQLite is the exception: it has one lock, which the tool holds.
        """
        if self._read_only:
            raise rules.read_only()
        if not by_a_run or connections[self.alias].vendor == "sqlite":
            self.check_caller()
        return self._pool.call(lambda connection: work(Database(connection)), atomic=True)

    def _values(self, model: Any, incarnation: str, *columns: str, **where: Any) -> list[Any]:
        return self._read(
            lambda db: list(content.of(db, model, incarnation, **where).values_list(*columns))
        )

    def thread(self, thread_id: str) -> ThreadRow | None:
        found = self._read(lambda db: threads.find(db, thread_id=thread_id))
        return found.row() if found else None

    def thread_page(self, selection: Selection, limit: int) -> list[ThreadRow]:
        return [each.row() for each in self._read(lambda db: threads.page(db, selection, limit))]

    def due_threads(
        self, until: float, *, limit: int, after: tuple[float, str] | None = None
    ) -> list[ThreadRow]:
        return [each.row() for each in self._read(lambda db: threads.due(db, until, limit, after))]

    def events(self, incarnation: str, after_seq: int, limit: int) -> list[str]:
        # A log has no gaps.
        first, last = (min(seq, MAX_INTEGER) for seq in (after_seq + 1, after_seq + limit))
        rows = self._values(models.Event, incarnation, "seq", "body", seq__range=(first, last))
        return [body for _, body in sorted(rows)]

    def content(self, incarnation: str, start: int = 0, stop: int | None = None) -> Content:
        return self._read(lambda db: content.read(db, incarnation, start, stop))

    def request(self, incarnation: str, request_id: str) -> str | None:
        rows = self._values(models.Request, incarnation, "body", request_id=request_id)
        return str(rows[0][0]) if rows else None

    def requests(self, incarnation: str) -> Mapping[str, str]:
        return dict(self._values(models.Request, incarnation, "request_id", "body"))

    def file(self, incarnation: str, digest: str) -> bytes | None:
        chunks = dict(self._values(models.FileChunk, incarnation, "seq", "body", digest=digest))
        return b"".join([chunks[seq] for seq in sorted(chunks)]) if chunks else None

    def ratings(self, incarnation: str) -> Mapping[str, Rating]:
        return self._read(lambda db: content.ratings(db, incarnation))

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
        def work(db: Database) -> Claim:
            # This is a loop since another process may create it first, and then delete it.
            while not (found := threads.find(db, lock=True, thread_id=thread_id)):
                if not create:
                    raise rules.not_found(thread_id)
                threads.create(db, ThreadRecord.new(thread_id, tenant_id, user_id, about, db.now()))
            threads.update(db, found, found.record.for_claim(tenant_id, user_id, lease, found.now))
            return Claim(thread=found.row(), lease=lease)

        return self._write(work)

    def commit(self, claim: Claim, write: Write) -> ThreadRow:
        def work(db: Database) -> ThreadRow:
            found = threads.lock(db, claim.thread.incarnation)
            if found is None:
                raise rules.claim_lost(claim)
            changes = found.record.for_commit(claim, write, found.now)
            content.write(db, found, write)
            threads.update(db, found, changes)
            row = found.row()
            ledger.record(
                db, [(row.now, call) for call in rules.usage_of(row, write)], write.settles
            )
            return row

        return self._write(work, by_a_run=True)

    def standing(self, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
        def work(db: Database) -> list[Standing]:
            leases: dict[str, Any] = {}
            # Everyone locks in the same order, so two transactions cannot deadlock.
            for batch in batches(sorted({claim.thread.incarnation for claim in claims})):
                rows = db.rows(Conversation, incarnation__in=batch).order_by("incarnation")
                rows = rows.select_for_update() if renew else rows
                columns = ("incarnation", "fence", "leased_until", "cancel_requested")
                leases |= {key: lease for key, *lease in rows.values_list(*columns)}
            now = db.now()
            standings, renewed = list[Standing](), dict[float, list[str]]()
            for claim in claims:
                fence, until, cancel_requested = leases.get(claim.thread.incarnation, (0, 0.0, 0))
                standings.append(rules.standing(claim, fence, until > now, cancel_requested))
                if renew and standings[-1] != "lost":
                    renewed.setdefault(claim.lease, []).append(claim.thread.incarnation)
            for seconds, incarnations in renewed.items():
                for batch in batches(incarnations):
                    db.rows(Conversation, incarnation__in=batch).update(leased_until=now + seconds)
            return standings

        return self._write(work, by_a_run=True) if renew else self._read(work)

    def request_cancel(self, incarnation: str, fence: int) -> None:
        claimed = {"incarnation": incarnation, "fence": fence}
        self._write(lambda db: db.rows(Conversation, **claimed).update(cancel_requested=F("fence")))

    def write_inbox(self, incarnation: str, inbox: InboxWrite) -> bool:
        def work(db: Database) -> bool:
            found = threads.lock(db, incarnation)
            if not (found and (changes := found.record.for_inbox(inbox))):
                return False
            content.write(db, found, Write(inbox=inbox))
            threads.update(db, found, changes)
            return True

        return self._write(work)

    def update_thread(
        self,
        incarnation: str,
        *,
        title: str | None = None,
        metadata: str | None = None,
        owner: tuple[str | None, str | None] | None = None,
    ) -> None:
        def work(db: Database) -> None:
            found = threads.lock(db, incarnation)
            if found and (changes := found.record.for_update(title, metadata, owner)):
                threads.update(db, found, changes)

        self._write(work)

    def rate(self, thread: ThreadRow, message_id: str, rating: Rating | None) -> bool:
        def work(db: Database) -> bool:
            found = threads.lock(db, thread.incarnation)
            if found is None or found.record.last_seq != thread.last_seq:
                return False
            content.rate(db, found.id, message_id, rating)
            return True

        return self._write(work)

    def mark_watched(self, incarnation: str, seconds: float) -> None:
        def work(db: Database) -> None:
            if found := threads.lock(db, incarnation):
                until = max(found.record.watched_until, found.now + seconds)
                threads.update(db, found, {"watched_until": until})

        self._write(work, by_a_run=True)

    def delete(self, incarnation: str) -> None:
        self._write(lambda db: _delete(db, threads.lock_all(db, [incarnation])))

    def delete_threads(self, selection: Selection, limit: int) -> list[ThreadRow]:
        def work(incarnations: list[str], db: Database) -> list[ThreadRow]:
            # A turn may have begun on a conversation since the page was read.
            locked = threads.lock_all(db, incarnations)
            return _delete(
                db, [each for each in locked if each.record.matches(selection, each.now)]
            )

        while page := self.thread_page(selection, min(limit, BATCH)):
            if deleted := self._write(partial(work, [row.incarnation for row in page])):
                return deleted
        return []

    def reserve(self, reservation: Reservation, caps: Sequence[Cap]) -> list[Excess]:
        return self._write(lambda db: ledger.reserve(db, reservation, caps))

    def renew(self, reservations: Sequence[Reservation]) -> None:
        self._write(lambda db: ledger.renew(db, reservations), by_a_run=True)

    def record_usage(self, rows: Sequence[UsageRow], *, settles: Collection[str] = ()) -> None:
        def work(db: Database) -> None:
            now = db.now()
            ledger.record(db, [(now, row) for row in rows], settles)

        # A failure would be tried again, and the rows would turn up in a later test.
        if not lending.has_outlived_test(connections[self.alias]):
            self._write(work, by_a_run=True)

    def usage(self, query: UsageQuery) -> list[UsageRow]:
        return self._read(lambda db: ledger.usage(db, query))

    def save_result(
        self, key: str, body: str, *, tenant_id: str | None, user_id: str | None
    ) -> None:
        def work(db: Database) -> None:
            owner = {"tenant_id": tenant_id, "user_key": user_id}
            row = {"digest": key, **owner, "saved_at": db.now(), "body": body}
            db.insert(models.SavedResult, [row], replacing="digest")

        self._write(work)

    def saved_result(self, key: str) -> str | None:
        rows = self._read(
            lambda db: db.select(models.SavedResult, ("body",), lock=False, digest=key)
        )
        return str(rows[0][0]) if rows else None

    def delete_results(self, selection: Selection, limit: int) -> int:
        def work(db: Database) -> int:
            rows = threads.owned(db.rows(models.SavedResult), selection)
            if selection.before:
                rows = rows.filter(saved_at__lt=selection.before[0])
            keys = list(rows.values_list("pk", flat=True)[: min(limit, BATCH)])
            db.rows(models.SavedResult, pk__in=keys).only("pk").delete()
            return len(keys)

        return self._write(work)

    def close(self) -> None:
        self._pool.close()


def _delete(db: Database, locked: Sequence[Found]) -> list[ThreadRow]:
    """The ORM deletes them, so that the application's own foreign keys have their effect."""
    db.rows(Conversation, pk__in=[found.id for found in locked]).delete()
    return [found.row() for found in locked]
