"""The store on Django's models. Nothing tells other processes of a commit, so they poll."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from django.db import connections
from django.db.models import F

from agents_sync.django import lending, models
from agents_sync.django.models import Conversation
from agents_sync.django.store import content, leases, ledger, threads
from agents_sync.django.store.database import Database
from agents_sync.django.store.pool import Pool
from agents_sync.errors import UsageError
from agents_sync.store import rules
from agents_sync.store.base import Claim, Rating, Selection, Standing
from agents_sync.store.ledger import Reservation, UsageRow
from agents_sync.store.sql.dialect import BATCH, MAX_INTEGER
from agents_sync.store.sql.relational import RelationalStore

T = TypeVar("T")


class DjangoStore(RelationalStore[Database]):
    """Keeps conversations in the database `alias`. Only `manage.py migrate` makes its tables."""

    _threads = threads
    _content = content
    _ledger = ledger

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

    def close(self) -> None:
        self._pool.close()

    def _read(self, work: Callable[[Database], T], *, slow: bool = False) -> T:
        return self._pool.call(lambda connection: work(Database(connection)), atomic=False)

    def _write(
        self,
        work: Callable[[Database], T],
        *,
        erase: bool = False,
        leases_only: bool = False,
        by_a_run: bool = False,
        bills: Sequence[str | None] = (),
    ) -> T:
        """Call `work` in a transaction, perhaps more than once.

        A run that has begun may write from inside a tool's `atomic()`, since it touches only its
        own rows. SQLite is the exception: it has one lock, which the tool holds.
        """
        if self._read_only:
            raise rules.read_only()
        if not by_a_run or connections[self.alias].vendor == "sqlite":
            self.check_caller()
        return self._pool.call(lambda connection: work(Database(connection)), atomic=True)

    def _now(self, db: Database) -> float:
        return db.now()

    def _standings(self, db: Database, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
        return leases.standings(db, claims, renew=renew)

    def _record(
        self, db: Database, rows: Sequence[UsageRow], settles: Sequence[Reservation], now: float
    ) -> None:
        ledger.record(db, [(now, row) for row in rows], settles)

    def _values(self, model: Any, incarnation: str, *columns: str, **where: Any) -> list[Any]:
        return self._read(
            lambda db: list(content.of(db, model, incarnation, **where).values_list(*columns))
        )

    def events(self, incarnation: str, after_seq: int, limit: int) -> list[str]:
        # A log has no gaps.
        first, last = (min(seq, MAX_INTEGER) for seq in (after_seq + 1, after_seq + limit))
        rows = self._values(models.Event, incarnation, "seq", "body", seq__range=(first, last))
        return [body for _, body in sorted(rows)]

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

    def request_cancel(self, incarnation: str, fence: int) -> None:
        claimed = {"incarnation": incarnation, "fence": fence}
        self._write(lambda db: db.rows(Conversation, **claimed).update(cancel_requested=F("fence")))

    def record_usage(
        self, rows: Sequence[UsageRow], *, settles: Sequence[Reservation] = ()
    ) -> None:
        # After a test has ended, this would fail and be retried, and the rows would reach the next.
        if not lending.has_outlived_test(connections[self.alias]):
            super().record_usage(rows, settles=settles)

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
