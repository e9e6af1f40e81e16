"""One connection, as the store's parts use it during a call.

Building a query costs the ORM more than running it costs the database. So the few statements that
every commit makes are plain SQL, written from the models' fields. All else uses querysets.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from django.db.models import FloatField, Func, Model, QuerySet
from django.db.models.constants import OnConflict

from agents_sync.store.sql.dialect import BATCH

M = TypeVar("M", bound=Model)

#: MariaDB refuses a statement of over 16 MiB by default, and escaping can double a value.
STATEMENT_BYTES = 4 * 2**20

# Seconds since 1970. Django's `Now()` follows the session's time zone on MariaDB.
_CLOCKS = {
    "postgresql": "date_part('epoch', clock_timestamp())",
    "mysql": "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)",
}


class Clock(Func):
    """The time by the clock that all of the database's clients share."""

    output_field = FloatField()

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
        clock = _CLOCKS.get(connection.vendor)
        return (clock, ()) if clock else ("%s", (round(time.time(), 6),))


class Database:
    def __init__(self, connection: Any) -> None:
        self.connection = connection

    def rows(self, model: type[M], **conditions: Any) -> QuerySet[M]:
        return model._base_manager.using(self.connection.alias).filter(**conditions)

    def run(self, statement: str, parameters: Sequence[object] = ()) -> list[Any]:
        with self.connection.cursor() as cursor:
            cursor.execute(statement, parameters)
            return list(cursor.fetchall()) if cursor.description else []

    def now(self) -> float:
        """The time, in the whole microseconds that a `DateTimeField` keeps."""
        clock = _CLOCKS.get(self.connection.vendor)
        return round(float(self.run(f"SELECT {clock}")[0][0]) if clock else time.time(), 6)

    def select(
        self, model: type[Model], columns: tuple[str, ...], *, lock: bool, **equal: object
    ) -> list[Any]:
        """Rows as the driver gives them. Each ends with the time at which the statement began."""
        quote, vendor = self.connection.ops.quote_name, self.connection.vendor
        where = " AND ".join([f"{quote(column)} = %s" for column in equal])
        return self.run(
            f"SELECT {_names(quote('%s'), columns)}, {_CLOCKS.get(vendor) or repr(self.now())} "
            f"FROM {model._meta.db_table} WHERE {where}"
            + (" FOR UPDATE" if lock and vendor != "sqlite" else ""),
            list(equal.values()),
        )

    def update(self, model: type[Model], pk: int, values: Mapping[str, object]) -> None:
        """`values` are by column, and ready for the driver."""
        columns = _names(self.connection.ops.quote_name("%s") + " = %%s", tuple(values))
        statement = f"UPDATE {model._meta.db_table} SET {columns} WHERE id = %s"
        self.run(statement, [*values.values(), pk])

    def delete(self, model: type[Model], column: str, value: object) -> int:
        """Returns how many rows it deleted."""
        with self.connection.cursor() as cursor:
            cursor.execute(f"DELETE FROM {model._meta.db_table} WHERE {column} = %s", [value])
            return int(cursor.rowcount)

    def insert(
        self, model: type[Model], rows: Sequence[Mapping[str, object]], replacing: str = ""
    ) -> None:
        """Insert rows that have the same columns. `replacing` names the key of any to overwrite."""
        if not rows:
            return
        ops, columns = self.connection.ops, tuple(rows[0])
        conflict = ""
        if replacing:
            key = replacing.split(", ")
            others = [column for column in columns if column not in key]
            conflict = ops.on_conflict_suffix_sql(None, OnConflict.UPDATE, others, key)
        start = f"INSERT INTO {model._meta.db_table} ({_names(ops.quote_name('%s'), columns)})"
        marks = f"({', '.join(['%s'] * len(columns))})"
        for batch in _statements(rows):
            values = [value for row in batch for value in row.values()]
            self.run(f"{start} VALUES {', '.join([marks] * len(batch))} {conflict}", values)

    def insert_if_new(self, model: type[Model], row: Mapping[str, object]) -> bool:
        """Insert a row unless one of its unique values is taken, and return whether it did."""
        ops = self.connection.ops
        with self.connection.cursor() as cursor:
            cursor.execute(
                f"{ops.insert_statement(OnConflict.IGNORE)} {model._meta.db_table} "
                f"({_names(ops.quote_name('%s'), tuple(row))}) "
                f"VALUES ({', '.join(['%s'] * len(row))}) "
                f"{ops.on_conflict_suffix_sql(None, OnConflict.IGNORE, None, None)}",
                list(row.values()),
            )
            return bool(cursor.rowcount)


@cache
def _names(form: str, columns: tuple[str, ...]) -> str:
    return ", ".join(form % column for column in columns)


def _statements(rows: Sequence[Mapping[str, object]]) -> Iterator[Sequence[Mapping[str, object]]]:
    """Split rows so that no statement has too many parameters or bytes."""
    start, size = 0, 0
    for index, row in enumerate(rows):
        length = sum([len(value) for value in row.values() if isinstance(value, str | bytes)])
        if index > start and (
            size + length > STATEMENT_BYTES or (index - start) * len(row) > BATCH
        ):
            yield rows[start:index]
            start, size = index, 0
        size += length
    yield rows[start:]
