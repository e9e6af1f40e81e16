"""The table of threads: reading its rows, one at a time or in pages, and changing them."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import get_args

from agents_sync.store import search
from agents_sync.store.base import Selection, StoredState
from agents_sync.store.record import Changes, Found, ThreadRecord
from agents_sync.store.sql.dialect import MAX_INTEGER, Sql, Where, batches, marks

_TABLE = "agents_sync_threads"
_COLUMNS = ", ".join(["id", *[each.name for each in fields(ThreadRecord)]])
_CONTENT = ("head", "title", "metadata", "compaction", "inbox")


def select(
    sql: Sql, where: str, parameters: Sequence[object], *, lock: bool = False
) -> list[Found]:
    # The outer SELECT reads the clock after the inner one has waited for its lock.
    return _fetch(
        sql,
        f"SELECT found.*, {sql.dialect.now} FROM (SELECT {_COLUMNS} FROM {_TABLE} "
        f"WHERE {where} {sql.dialect.for_update if lock else ''}) AS found",
        parameters,
    )


def find(sql: Sql, thread_id: str, *, lock: bool = False) -> Found | None:
    found = select(sql, "thread_id = ?", [thread_id], lock=lock)
    return found[0] if found else None


def lock(sql: Sql, incarnation: str) -> Found | None:
    found = select(sql, "incarnation = ?", [incarnation], lock=True)
    return found[0] if found else None


def lock_all(sql: Sql, incarnations: Iterable[str]) -> list[Found]:
    # Everyone locks in the same order, so two transactions cannot deadlock.
    found = []
    for batch in batches(sorted(incarnations)):
        where = f"incarnation IN ({marks(batch)}) ORDER BY incarnation"
        found += select(sql, where, batch, lock=True)
    return found


def create(sql: Sql, new: ThreadRecord) -> None:
    """Insert a thread, dated now, unless another process has just inserted one with its id."""
    now = sql.dialect.now
    sql.run(
        f"INSERT INTO {_TABLE} (thread_id, incarnation, tenant_id, user_id, about, created_at, "
        f"updated_at) VALUES (?, ?, ?, ?, ?, {now}, {now}) ON CONFLICT DO NOTHING",
        [new.thread_id, new.incarnation, new.tenant_id, new.user_id, new.about],
    )


def update(sql: Sql, found: Found, changes: Changes) -> None:
    """Change a row that was selected with its lock, and `found.record` with it."""
    record = found.record
    record.apply(changes)
    if not changes.keys().isdisjoint(_CONTENT):
        text = record.own_search.encode()
        content = [getattr(record, name) for name in _CONTENT]
        changes = {**changes, **sql.erasable(*content, text), "search": text}
    sql.run(
        f"UPDATE {_TABLE} SET {' = ?, '.join(changes)} = ? WHERE id = ?",
        [*changes.values(), found.id],
    )


def delete(sql: Sql, ids: Sequence[int]) -> None:
    """Delete these threads and their content."""
    for table in ("events", "messages", "tasks", "requests", "files", "ratings"):
        sql.run(f"DELETE FROM agents_sync_{table} WHERE thread IN ({marks(ids)})", ids)
    sql.run(f"DELETE FROM {_TABLE} WHERE id IN ({marks(ids)})", ids)


def page(sql: Sql, selection: Selection, limit: int) -> list[Found]:
    """Read a page of threads.

    This takes the first `limit` from each index range that applies, and then the first of those.
    An index for each combination of filters would be simpler, but every commit would pay for it.
    """
    table, limit = _TABLE, min(limit, MAX_INTEGER)
    now = f"(SELECT {sql.dialect.now})"  # A subquery is read once, and can bound an index scan.
    where = _conditions(sql, selection)
    if selection.held is False:
        where.add(f"leased_until <= {now}")
    elif selection.held:
        # Held threads are few. The LIMIT makes the database find them before it filters them.
        table = (
            f"(SELECT * FROM {table} WHERE leased_until > 0 AND leased_until > {now} "
            f"LIMIT {MAX_INTEGER})"
        )

    index = _index_for(selection)
    states = [selection.state] if selection.state else get_args(StoredState)
    if "state" in index:
        ranges = [(f"{where} AND state = ?", [*where.parameters, state]) for state in states]
    else:
        if selection.state:  # The concatenation keeps the database off the indexes of states.
            where.add("state || '' = ?", selection.state)
        ranges = [(str(where), where.parameters)]

    direction = "" if selection.oldest_first else " DESC"
    order = f"updated_at{direction}, thread_id{direction}"
    # Unless the order names the index's first columns, PostgreSQL sorts the threads of no tenant.
    index_order = "".join(f"{column}{direction}, " for column in index) + order
    firsts = " UNION ALL ".join(
        f"SELECT * FROM (SELECT id, updated_at, thread_id FROM {table} AS t WHERE {condition} "
        f"ORDER BY {index_order} LIMIT ?) AS firsts"
        for condition, _ in ranges
    )
    return _fetch(
        sql,
        f"SELECT {_COLUMNS}, {now} FROM (SELECT id AS chosen FROM ({firsts}) AS merged "
        f"ORDER BY {order} LIMIT ?) AS page JOIN {_TABLE} ON id = chosen ORDER BY {order}",
        [*[value for _, values in ranges for value in (*values, limit)], limit],
    )


def due(sql: Sql, until: float, limit: int, after: tuple[float, str] | None) -> list[Found]:
    where = Where("due_at IS NOT NULL")
    where.add("due_at <= ?", until)
    if after:
        where.add("(due_at, thread_id) > (?, ?)", *after)
    return _fetch(
        sql,
        f"SELECT {_COLUMNS}, {sql.dialect.now} FROM {_TABLE} WHERE {where} "
        "ORDER BY due_at, thread_id LIMIT ?",
        [*where.parameters, min(limit, MAX_INTEGER)],
    )


def _index_for(selection: Selection) -> tuple[str, ...]:
    """The first columns of the index that holds the fewest threads which fail to match."""
    if selection.held:
        return ()
    if selection.cancel_reason is not None:
        return ("cancel_reason",)
    if selection.all_tenants:
        return ("state",)
    if isinstance(selection.user_id, str):
        return ("tenant_id", "user_id")
    return ("tenant_id", "state" if selection.about is None else "about")


def _conditions(sql: Sql, selection: Selection) -> Where:
    """The selection's conditions, except those on the state and the lease. The table is `t`."""
    where = Where()
    where.owned_by(selection.tenant_id, selection.all_tenants, selection.user_id)
    for column in ("about", "cancel_reason"):
        if (value := getattr(selection, column)) is not None:
            where.equal(column, value)
    for comparison, bound in (("<", selection.before), (">", selection.after)):
        if bound:
            where.add(f"(updated_at, thread_id) {comparison} (?, ?)", *bound)
    if selection.rating is not None:
        where.add(_has_row("ratings", "rating = ?"), selection.rating)
    in_title, in_row = (sql.dialect.contains.format(f"{name}.search") for name in "tc")
    anywhere = f"({in_title} OR {_has_row('messages', in_row)} OR {_has_row('tasks', in_row)})"
    for word in search.words(selection.search):
        where.add(anywhere, *[word.encode()] * 3)
    return where


def _has_row(table: str, condition: str) -> str:
    """The condition that a thread has such a row.

    EXISTS is avoided, since PostgreSQL may then read that table's rows for every thread.
    """
    return (
        f"(SELECT 1 FROM agents_sync_{table} AS c WHERE c.thread = t.id AND {condition} LIMIT 1) "
        "IS NOT NULL"
    )


def _fetch(sql: Sql, statement: str, parameters: Sequence[object]) -> list[Found]:
    rows = sql.run(statement, parameters)
    return [Found(row[0], ThreadRecord(*row[1:-1]), row[-1]) for row in rows]
