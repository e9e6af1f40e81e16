"""Creating the tables, or migrating them from an earlier format, in one transaction.

The tables get their new shape first. Then `format_1` and `format_2` each rewrite the rows of their
format as the next one has them.

A process of an earlier release checks the format only when it connects, so it may still be
connected afterwards. All its claims and commits begin by selecting the column of the lease. Each
format gives that column a new name, which makes them fail before they can write anything.
"""

from agents_sync.store.sql import schema
from agents_sync.store.sql.dialect import Sql

_LEASE_COLUMNS = {1: "lease_until", 2: "held_until"}


def bring_up_to_date(sql: Sql, place: str) -> None:
    """Create or migrate the tables, unless another process has just done so.

    Call it in a transaction that keeps other processes out.
    """
    found = schema.version(sql, place)
    if found == schema.VERSION:
        return
    for name, table in schema.TABLES.items():
        if table.since_format > found:
            schema.create_table(sql, name)
    if found:
        _migrate(sql, found)
        sql.run("UPDATE agents_sync_schema SET agents_sync_version = ?", [schema.VERSION])
    else:
        for name, columns in sql.dialect.own_tables.items():
            sql.run(f"CREATE TABLE {name} ({columns})")
        sql.run("INSERT INTO agents_sync_schema VALUES (?)", [schema.VERSION])
    for name, definition in schema.INDEXES.items():
        unique = "UNIQUE " if name in schema.UNIQUE_INDEXES else ""
        sql.run(f"CREATE {unique}INDEX agents_sync_{name} ON agents_sync_{definition}")


def _migrate(sql: Sql, found: int) -> None:
    from agents_sync.store.sql.migrations import format_1, format_2

    for name in schema.INDEXES:
        sql.run(f"DROP INDEX IF EXISTS agents_sync_{name}")
    sql.run(f"ALTER TABLE agents_sync_threads RENAME {_LEASE_COLUMNS[found]} TO leased_until")
    present = set(sql.run(sql.dialect.columns))
    for name, table in schema.TABLES.items():
        if missing := [each for each in table.types(sql.dialect) if (name, each) not in present]:
            sql.dialect.add_columns(sql, name, missing)
    if found == 1:
        format_1.upgrade(sql)
    format_2.upgrade(sql)
