"""The interface between the shared SQL code and each of SQLite and PostgreSQL."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

#: How many threads one statement names. Older SQLite takes 999 parameters.
BATCH = 500


class Sql(Protocol):
    """A connection. Statements mark their parameters with `?`."""

    #: Messages are appended to one row until it has this many bytes.
    pack_bytes: int

    def run(self, statement: str, parameters: Sequence[object] = (), /) -> list[Any]: ...

    def run_many(self, statement: str, rows: Iterable[Sequence[object]], /) -> None: ...

    def padding(self, *content: str | bytes | None) -> bytes | None:
        """The value for a row's `padding` column, which lets the database erase `content`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """The SQL in which the two differ."""

    #: Seconds since 1970, by the clock that all the database's clients share.
    now: str
    #: Ends a SELECT whose rows nobody else may change before the transaction ends.
    for_update: str
    #: The aggregate function that joins texts with a separator.
    join: str
    #: The type of a key that numbers itself.
    serial: str
    #: Selects (table, column) for every table whose name begins with ours.
    columns: str
    #: Tables that only this database needs.
    own_tables: dict[str, str]
    #: Gives a format 1 table of threads the columns of format 2.
    add_thread_columns: Callable[[Sql, "Dialect"], None]


def marks(values: Sequence[object]) -> str:
    """A parameter's mark for each value."""
    return ", ".join("?" * len(values))
