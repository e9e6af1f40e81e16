"""The table of threads: reading its rows, one at a time or in pages, and changing them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agents_sync.store.base import Claim, Standing, StoredState, ThreadRow, Write
from agents_sync.store.selection import Selection
from agents_sync.store.sql.dialect import Dialect, Sql
from agents_sync.store.sql.leases import Lease

MAX_INTEGER = 2**63 - 1


class Thread(NamedTuple):
    """A row of agents_sync_threads, and the time at which it was read."""

    id: int
    thread_id: str
    incarnation: str
    tenant_id: str | None
    last_seq: int
    message_count: int
    fence: int
    held_until: float
    cancel_requested: int
    updated_at: float
    created_at: float
    watched_until: float
    state: StoredState
    cancel_reason: str | None
    renamed: int
    head: str | None
    #: A JSON string, since a user's text may have characters that a database refuses.
    title: str | None
    metadata: str | None
    compaction: str | None
    now: float

    def row(self) -> ThreadRow:
        return ThreadRow(
            thread_id=self.thread_id,
            tenant_id=self.tenant_id,
            incarnation=self.incarnation,
            last_seq=self.last_seq,
            head=self.head,
            fence=self.fence,
            held=self.held_until > self.now,
            updated_at=self.updated_at,
            created_at=self.created_at,
            state=self.state,
            cancel_reason=self.cancel_reason,
            cancel_requested=bool(self.cancel_requested),
            message_count=self.message_count,
            title=self.title and json.loads(self.title),
            metadata=self.metadata,
            compaction=self.compaction,
            watched_until=self.watched_until,
            watched=self.watched_until > self.now,
        )

    def standing(self, claim: Claim) -> Standing:
        return Lease(self.fence, self.held_until, self.cancel_requested).standing(claim, self.now)

    def kept_messages(self, write: Write) -> int:
        if write.keep_messages is None:
            return self.message_count
        return min(write.keep_messages, self.message_count)

    def changes(self, write: Write, lease: float) -> dict[str, object]:
        """The columns that a commit sets."""
        changes: dict[str, object] = {
            "last_seq": self.last_seq + len(write.events),
            "message_count": self.kept_messages(write) + len(write.messages),
            "held_until": 0.0 if write.release else self.now + lease,
            "updated_at": self.now,
        }
        if write.state is not None:
            changes |= {"state": write.state, "cancel_reason": write.cancel_reason}
        if write.head is not None:
            changes["head"] = write.head
        if write.compaction is not None:
            changes["compaction"] = write.compaction
        if write.clear_title and not self.renamed:
            changes["title"] = None
        if write.title is not None and changes.get("title", self.title) is None:
            changes["title"] = json.dumps(write.title)
        return changes


_TABLE = "agents_sync_threads"
_COLUMNS = ", ".join(Thread._fields[:-1])
_CONTENT = ("head", "title", "metadata", "compaction")
_NEWEST_FIRST = "updated_at DESC, thread_id DESC"


def select(
    sql: Sql, dialect: Dialect, where: str, parameters: Sequence[object], *, lock: bool = False
) -> list[Thread]:
    # The outer SELECT reads the clock after the inner one has waited for its lock.
    return _fetch(
        sql,
        f"SELECT found.*, {dialect.now} FROM (SELECT {_COLUMNS} FROM {_TABLE} "
        f"WHERE {where} {dialect.for_update if lock else ''}) AS found",
        parameters,
    )


def update(sql: Sql, thread: Thread, changes: Mapping[str, Any]) -> None:
    """Set columns of a row that was selected with its lock."""
    if not changes.keys().isdisjoint(_CONTENT):
        content = [changes.get(name, getattr(thread, name)) for name in _CONTENT]
        changes = {**changes, "padding": sql.padding(*content)}
    sql.run(
        f"UPDATE agents_sync_threads SET {' = ?, '.join(changes)} = ? WHERE id = ?",
        [*changes.values(), thread.id],
    )


def of_tenant(tenant_id: str | None, all_tenants: bool = False) -> tuple[str, list[object]]:
    """A condition and its parameters."""
    if all_tenants:
        return "1 = 1", []
    return ("tenant_id IS NULL", []) if tenant_id is None else ("tenant_id = ?", [tenant_id])


def page(sql: Sql, dialect: Dialect, selection: Selection, limit: int) -> list[Thread]:
    """Take the newest `limit` from each index range that applies, and then the newest of those.

    An index for each combination of filters would be simpler, but every commit would pay for it.
    """
    table, limit = _TABLE, min(limit, MAX_INTEGER)
    now = f"(SELECT {dialect.now})"  # As a subquery it is read once, and can bound an index scan.
    where, values = of_tenant(selection.tenant_id, selection.all_tenants)
    if selection.before:
        where += " AND (updated_at, thread_id) < (?, ?)"
        values += selection.before
    if selection.cancel_reason is not None:
        where += " AND cancel_reason = ?"
        values.append(selection.cancel_reason)
    if selection.skip_held or selection.state not in (None, "running"):
        where += f" AND held_until <= {now}"

    order, ranges = _NEWEST_FIRST, [(where, values)]
    if selection.state == "running":
        # Held threads are few. The LIMIT makes the database find them before it filters them.
        table = (
            f"(SELECT id, thread_id, tenant_id, updated_at, cancel_reason FROM {table} "
            f"WHERE held_until > 0 AND held_until > {now} LIMIT {MAX_INTEGER}) AS held"
        )
    elif selection.cancel_reason is None:
        ranges = [(f"{where} AND state = ?", [*values, state]) for state in selection.stored_states]
        if not selection.all_tenants:  # Or PostgreSQL would sort all the threads of no tenant.
            order = f"tenant_id DESC, state DESC, {order}"
    elif selection.state:  # The concatenation keeps the database to the index of reasons.
        ranges = [(f"{where} AND state || '' = ?", [*values, *selection.stored_states])]

    newest = " UNION ALL ".join(
        f"SELECT * FROM (SELECT id, updated_at, thread_id FROM {table} WHERE {condition} "
        f"ORDER BY {order} LIMIT ?) AS newest"
        for condition, _ in ranges
    )
    return _fetch(
        sql,
        f"SELECT {_COLUMNS}, {now} FROM (SELECT id AS chosen FROM ({newest}) AS merged "
        f"ORDER BY {_NEWEST_FIRST} LIMIT ?) AS page JOIN {_TABLE} ON id = chosen "
        f"ORDER BY {_NEWEST_FIRST}",
        [*[value for _, values in ranges for value in (*values, limit)], limit],
    )


def _fetch(sql: Sql, statement: str, parameters: Sequence[object]) -> list[Thread]:
    return [Thread._make(row) for row in sql.run(statement, parameters)]
