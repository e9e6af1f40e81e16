"""The interface between the shared SQL code and each of SQLite and PostgreSQL."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

#: How many rows one statement names. Older SQLite takes 999 parameters.
BATCH = 500
MAX_INTEGER = 2**63 - 1


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Dialect:
    """The SQL in which the two differ."""

    #: Seconds since 1970, by the clock that all the database's clients share.
    now: str
    #: Ends a SELECT whose rows nobody else may change before the transaction ends.
    for_update: str
    #: Like `for_update`, but leaves out the rows that it would have to wait for.
    unless_locked: str
    #: Follows FROM, around a table and its WHERE, if rows with an `id` come and go at every call.
    short_lived: str
    #: The aggregate function that joins texts with a separator.
    join: str
    #: Whether the column in the braces contains the bytes that are the parameter.
    contains: str
    #: Rounds the positive number in the braces down.
    floor: str
    #: The type of a key that numbers itself.
    serial: str
    #: Selects (table, column) for every table whose name begins with ours.
    columns: str
    #: The columns that `Sql.erasable` adds, with their types. They go just before the content.
    erasure_columns: Mapping[str, str]
    #: Tables that only this database needs.
    own_tables: Mapping[str, str]
    #: Gives a table of an earlier format the columns that it lacks.
    add_columns: Callable[["Sql", str, Sequence[str]], None]


class Sql(Protocol):
    """A connection. Statements mark their parameters with `?`."""

    dialect: Dialect
    #: Messages are appended to one row until it has this many bytes.
    pack_bytes: int

    def run(self, statement: str, parameters: Sequence[object] = (), /) -> list[Any]: ...

    def change(self, statement: str, parameters: Sequence[object], /) -> int:
        """Run an INSERT, UPDATE or DELETE, and return how many rows it changed."""

    def run_many(self, statement: str, rows: Iterable[Sequence[object]], /) -> None: ...

    def erasable(self, *content: str | bytes | None) -> dict[str, object]:
        """The other columns to set, so that a row with all of this `content` can be erased."""


def marks(values: Collection[object]) -> str:
    """A parameter's mark for each value."""
    return ", ".join("?" * len(values))


def batches(values: Sequence[Any]) -> list[Sequence[Any]]:
    return [values[start : start + BATCH] for start in range(0, len(values), BATCH)]


def with_content(sql: Sql, columns: dict[str, Any], **content: str | bytes) -> dict[str, Any]:
    """A row for `insert`, whose `content` can later be erased."""
    return {**columns, **sql.erasable(*content.values()), **content}


def insert(sql: Sql, table: str, rows: Sequence[Mapping[str, Any]], replacing: str = "") -> None:
    """Insert rows that have the same columns. `replacing` names the key of any to overwrite."""
    if rows:
        statement = _insertion(table, tuple(rows[0]), replacing)
        sql.run_many(statement, [tuple(row.values()) for row in rows])


@cache
def _insertion(table: str, columns: tuple[str, ...], key: str) -> str:
    statement = f"INSERT INTO agents_sync_{table} ({', '.join(columns)}) VALUES ({marks(columns)})"
    if not key:
        return statement
    changes = [f"{name} = excluded.{name}" for name in columns if name not in key.split(", ")]
    return f"{statement} ON CONFLICT ({key}) DO UPDATE SET {', '.join(changes)}"


class Where:
    """Conditions that must all hold, with their parameters."""

    def __init__(self, *conditions: str) -> None:
        self._conditions = list(conditions)
        self.parameters: list[object] = []

    def __str__(self) -> str:
        return " AND ".join(self._conditions) or "1 = 1"

    def add(self, condition: str, *parameters: object) -> None:
        self._conditions.append(condition)
        self.parameters += parameters

    def equal(self, column: str, value: object) -> None:
        """`None` matches null, and `...` matches anything."""
        if value is None:
            self.add(f"{column} IS NULL")
        elif value is not ...:
            self.add(f"{column} = ?", value)

    def owned_by(self, tenant_id: str | None, all_tenants: bool, user_id: object) -> None:
        self.equal("tenant_id", ... if all_tenants else tenant_id)
        self.equal("user_id", user_id)
