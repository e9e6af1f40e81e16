"""SQLite's SQL, and how its rows are laid out so that they can be erased."""

from collections.abc import Sequence

from agents_sync.store.sql import schema
from agents_sync.store.sql.dialect import Dialect, Sql


def padding(size: int, page_bytes: int) -> bytes:
    """Enough zeros to push `size` bytes of content out of the table's B-tree, onto overflow pages.

    secure_delete alone is not enough. When SQLite rebalances a tree, it leaves old copies of the
    rows that it moved, and deleting a row does not find those. Overflow pages are never moved.
    The sums are those of https://www.sqlite.org/fileformat2.html.
    """
    kept_in_tree = (page_bytes - 12) * 32 // 255 - 23
    return bytes(kept_in_tree + -size % (page_bytes - 4))


def _add_columns(sql: Sql, name: str, columns: Sequence[str]) -> None:
    """SQLite adds a column only at the end, so one that must precede content needs a new table."""
    table = schema.TABLES[name]
    if not table.content or set(columns) <= table.content.keys():
        schema.add_columns(sql, name, columns)
        return
    kept = ", ".join(column for column in table.types(sql.dialect) if column not in columns)
    sql.run("PRAGMA legacy_alter_table = ON")  # The user's own views must not follow the rename.
    sql.run(f"ALTER TABLE {name} RENAME TO {name}_before")
    schema.create_table(sql, name)
    sql.run(f"INSERT INTO {name} ({kept}) SELECT {kept} FROM {name}_before")
    sql.run(f"DROP TABLE {name}_before")


DIALECT = Dialect(
    now="agents_sync_now()",
    for_update="",
    unless_locked="",
    short_lived="{}",
    join="group_concat",
    contains="instr({}, ?) > 0",
    floor="CAST({} AS INTEGER)",
    serial="INTEGER",
    columns=r"""SELECT lower(t.name), c.name FROM sqlite_master t, pragma_table_info(t.name) c
        WHERE t.name LIKE 'agents\_sync\_%' ESCAPE '\'""",
    erasure_columns={"padding": "BYTEA"},
    own_tables={},
    add_columns=_add_columns,
)
