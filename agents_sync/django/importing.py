"""Copying a SQLite or PostgreSQL store into the app's tables.

Each conversation is copied in one transaction, with an `Imported` row that says how far it had got.
So a second import copies only what is new, and does not bring back what was deleted since.
"""

import hashlib
import json
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from agents_sync.checks import as_id, check_id
from agents_sync.conversations.status import ThreadStatus, status_of
from agents_sync.django import models
from agents_sync.django.store import content, ledger, threads
from agents_sync.django.store.database import Database
from agents_sync.django.store.store import DjangoStore
from agents_sync.errors import ConfigurationError
from agents_sync.events import Usage
from agents_sync.store import Rating, SqliteStore, UsageRow, Write, open_store
from agents_sync.store.record import Found, ThreadRecord
from agents_sync.store.rules import OlderFormatError
from agents_sync.store.sql import threads as source_threads
from agents_sync.store.sql.content import THREAD
from agents_sync.store.sql.dialect import BATCH, MAX_INTEGER, batches
from agents_sync.store.sql.store import SqlStore
from agents_sync.web import Owner

Assign = Callable[[ThreadStatus], Owner | None]
_Ids = tuple[str | None, str | None]


@dataclass
class Report:
    copied: int = 0
    unchanged: int = 0
    calls: int = 0
    #: Why each of these conversations was not copied.
    left_out: dict[str, str] = field(default_factory=dict)


def import_store(url: str, target: DjangoStore, assign: Assign | None = None) -> Report:
    with _source(url) as source:
        job = _Import(source, target, assign)
        job.copy_conversations()
        job.copy_usage()
        job.copy_results()
        return job.report


@contextmanager
def _source(url: str) -> Iterator[SqlStore]:
    """The store, in the current format. An older SQLite file is migrated in a temporary copy."""
    with ExitStack() as stack:
        store = stack.enter_context(open_store(url, read_only=True))
        if not isinstance(store, SqlStore):
            raise ConfigurationError("Import a sqlite:/// or a postgresql:// store.")
        try:
            store.thread("any")
        except OlderFormatError:
            if isinstance(store, SqliteStore):
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "copy.db")
                original = Path(url.strip().partition(":///")[2]).expanduser().absolute()
                with (
                    closing(sqlite3.connect(f"{original.as_uri()}?mode=ro", uri=True)) as old,
                    closing(sqlite3.connect(copy)) as new,
                ):
                    old.backup(new)
                url = f"sqlite:///{copy}"
            store = stack.enter_context(open_store(url))
            assert isinstance(store, SqlStore)
        yield store


class _Import:
    def __init__(self, source: SqlStore, target: DjangoStore, assign: Assign | None) -> None:
        self.report = Report()
        self._source = source
        self._target = target
        self._assign = assign
        # The new owner of each conversation, and the new owners of each old owner's conversations.
        self._threads: dict[tuple[str | None, str], _Ids] = {}
        self._owners: dict[_Ids, set[_Ids]] = {}

    def copy_conversations(self) -> None:
        last = 0
        while page := self._select(f"id > ? ORDER BY id LIMIT {BATCH}", last):
            last = max(found.id for found in page)
            for found in page:
                if reason := self._copy(found):
                    self.report.left_out[found.record.thread_id] = reason

    def _select(self, where: str, value: object) -> list[Found]:
        return self._source._read(lambda sql: source_threads.select(sql, where, [value]))

    def _copy(self, found: Found) -> str | None:
        """Copy one conversation, or return why not."""
        old, source, key = found.record, self._source, found.record.incarnation
        record = self._assigned(found)
        ratings = dict(source.ratings(key))
        there = _version(old, ratings)
        if self._target._read(lambda db: _marks(db, [key])).get(key, "").startswith(there):
            self.report.unchanged += 1
            return None
        digests = f"SELECT digest FROM agents_sync_files WHERE thread = {THREAD}"
        stored = source.content(key)
        write = Write(
            events=list(enumerate(source.events(key, 0, MAX_INTEGER), 1)),
            messages=stored.messages,
            tasks=stored.tasks,
            requests=source.requests(key),
            files={d: source.file(key, d) or b"" for (d,) in source._query(digests, [key])},
        )
        again = self._select("incarnation = ?", key)
        if [(_version(each.record, ratings), each.row().held) for each in again] != [
            (there, False)
        ]:
            return "a run is using it. Stop the processes that use the old store."
        reason = self._target._write(partial(_write_conversation, record, write, ratings, there))
        self.report.copied += reason is None
        return reason

    def _assigned(self, found: Found) -> ThreadRecord:
        old = record = found.record
        if (
            self._assign
            and (owner := self._assign(status_of(self._source, found.row()))) is not None
        ):
            if not isinstance(owner, Owner):
                raise ConfigurationError("The function of --assign must return an Owner or None.")
            ids = {name: as_id(name, value) for name, value in vars(owner).items()}
            for name, value in ids.items():
                check_id(name, value)
            ids["about"] = ids["about"] or old.about
            record = replace(old, **ids)
        new = self._threads[old.tenant_id, old.thread_id] = (record.tenant_id, record.user_id)
        self._owners.setdefault((old.tenant_id, old.user_id), set()).add(new)
        return record

    def _new_owner(self, tenant_id: str | None, user_id: str | None, thread_id: Any = None) -> _Ids:
        """The tenant and user that a row of usage, or a saved result, gets here.

        It follows its conversation. If it has none, it goes where all of its old owner's
        conversations went.
        """
        if not self._assign:
            return tenant_id, user_id
        if known := self._threads.get((tenant_id, thread_id)):
            return known
        owners = self._owners.get((tenant_id, user_id), set())
        if len(owners) == 1:
            return next(iter(owners))
        tenants = {tenant for tenant, _ in owners}
        return (tenants.pop() if len(tenants) == 1 else tenant_id), user_id

    def copy_usage(self) -> None:
        """Copy the usage rows.

        They have no key, so each is identified by its values and by how many equal rows came before
        it.
        """
        columns = "used_at, tenant_id, user_id, thread_id, model, cost, estimated"
        select = (
            f"SELECT {columns}, {', '.join(ledger.COUNTS)} FROM agents_sync_usage WHERE used_at"
        )
        last = -1.0
        while page := self._source._query(f"{select} > ? ORDER BY used_at LIMIT {BATCH}", [last]):
            last = page[-1][0]
            page = [row for row in page if row[0] < last]
            page += self._source._query(f"{select} = ?", [last])
            calls, seen = {}, Counter[Any]()
            for row in map(tuple, page):
                at, tenant_id, user_id, thread_id, model, cost, estimated, *counts = row
                seen[row] += 1
                tenant_id, user_id = self._new_owner(tenant_id, user_id, thread_id)
                call = UsageRow(
                    tenant_id=tenant_id,
                    user_id=user_id,
                    thread_id=thread_id,
                    model=model,
                    cost=cost,
                    estimated_calls=estimated,
                    usage=Usage(*counts),
                )
                calls[_digest([row, seen[row]])] = (at, call)
            self.report.calls += self._target._write(partial(_write_calls, calls))

    def copy_results(self) -> None:
        select = "SELECT digest, tenant_id, user_id, saved_at, body FROM agents_sync_results"
        last = ""
        while page := self._source._query(
            f"{select} WHERE digest > ? ORDER BY digest LIMIT {BATCH}", [last]
        ):
            last, rows = page[-1][0], {}
            for digest, tenant_id, user_id, saved_at, body in page:
                owner = dict(
                    zip(("tenant_id", "user_key"), self._new_owner(tenant_id, user_id), strict=True)
                )
                row = {"digest": digest, **owner, "saved_at": saved_at, "body": body}
                rows[_digest([digest, saved_at])] = row
            self._target._write(partial(_write_results, rows))


def _version(record: ThreadRecord, ratings: Mapping[str, Rating]) -> str:
    """A digest that changes whenever a run or a user changes the conversation.

    A migration does not change it. `Imported.version` is the digest in the old store followed by
    the digest here.
    """
    rated = sorted((id, each.value, each.comment) for id, each in ratings.items())
    progress = [record.last_seq, record.inbox_version, record.title, record.metadata]
    return _digest([*progress, record.tenant_id, record.user_id, rated])[:32]


def _digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _marks(db: Database, digests: list[str]) -> dict[str, str]:
    marks: dict[str, str] = {}
    for batch in batches(digests):
        marks |= db.rows(models.Imported, digest__in=batch).values_list("digest", "version")
    return marks


def _write_conversation(
    record: ThreadRecord, write: Write, ratings: dict[str, Rating], there: str, db: Database
) -> str | None:
    key = record.incarnation
    imported = _marks(db, [key]).get(key, "")
    here = threads.find(db, record.thread_id, lock=True)
    if here and here.record.incarnation != key:
        return "another conversation here has its id."
    if imported and not here:
        return "it was deleted here, and has gone on in the old store."
    if here:
        version = _version(here.record, content.ratings(db, key))
        if not imported.endswith(version) or here.row().held:
            return "it has gone on both here and in the old store."
        # The row stays, since the application's own may point at it.
        for part in models.Part.__subclasses__():
            db.delete(part, "conversation_id", here.id)
    else:
        threads.create(db, record)
    if (found := threads.lock(db, key)) is None:
        return "another conversation here has its id."
    found.record.message_count = 0  # So that the messages are numbered from the start.
    content.write(db, found, write)
    for message_id, rating in ratings.items():
        content.rate(db, found.id, message_id, rating)
    changes = {name: getattr(record, name) for name in record.__slots__}
    threads.update(db, found, changes | {"leased_until": 0.0})
    mark = {"digest": key, "version": there + _version(record, ratings)}
    db.insert(models.Imported, [mark], replacing="digest")
    return None


def _unmarked(db: Database, by_digest: dict[str, Any]) -> list[Any]:
    """Return the values that have not been imported before, and mark them as imported."""
    done = _marks(db, list(by_digest))
    new = {digest: value for digest, value in by_digest.items() if digest not in done}
    db.insert(models.Imported, [{"digest": digest, "version": ""} for digest in new])
    return list(new.values())


def _write_calls(calls: dict[str, Any], db: Database) -> int:
    ledger.record(db, new := _unmarked(db, calls))
    return len(new)


def _write_results(rows: dict[str, Any], db: Database) -> None:
    db.insert(models.SavedResult, _unmarked(db, rows), replacing="digest")
