"""Reading a whole database in bounded memory, whatever its records hold."""

from collections.abc import Iterator
from typing import Any

from agents_sync.store.sql.dialect import BATCH, Sql

#: How much JSON is held at a time, unless one record is larger.
BATCH_BYTES = 2**20

#: What a damaged record raises. It is left as it is, and must not keep the others from opening.
UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def thread_ids(sql: Sql) -> Iterator[int]:
    last = 0
    statement = f"SELECT id FROM agents_sync_threads WHERE id > ? ORDER BY id LIMIT {BATCH}"
    while rows := sql.run(statement, [last]):
        yield from (id for (id,) in rows)
        [last] = rows[-1]


def bodies(
    sql: Sql, table: str, thread: int, key: str, *, name: str = "", where: str = "1 = 1"
) -> Iterator[list[tuple[Any, str]]]:
    """A thread's rows in order of `key`, in batches. Each is its `name` or key, and its body.

    The caller may change or delete the rows of a batch before it asks for the next.
    """
    rows = f"FROM agents_sync_{table} WHERE thread = ? AND {where}"
    sizes = sql.run(f"SELECT {key}, length(body) {rows} ORDER BY {key}", [thread])
    first, total = 0, 0
    for index, (last, size) in enumerate(sizes):
        total += size
        if total >= BATCH_BYTES or index == len(sizes) - 1:
            yield sql.run(
                f"SELECT {name or key}, body {rows} AND {key} BETWEEN ? AND ? ORDER BY {key}",
                [thread, sizes[first][0], last],
            )
            first, total = index + 1, 0


def begins(column: str, prefix: str) -> str:
    return f"substr({column}, 1, {len(prefix)}) = '{prefix}'"


def is_event(*names: str) -> str:
    """Whether an event's row has one of these types, in SQL. The type is its first field."""
    conditions = [begins("body", f'{{"type":"agent.{name}"') for name in names]
    return f"({' OR '.join(conditions)})"
