"""Creating the tables, or migrating them from format 1, in one transaction.

A process of the previous release checks the format only when it connects, so it may still be
connected afterwards. All its claims and commits begin by selecting `lease_until`. Format 2 calls
that column `held_until`, which makes them fail before they can write anything.
"""

import json

from agents_sync.store.sql import schema
from agents_sync.store.sql import usage as sql_usage
from agents_sync.store.sql.dialect import Dialect, Sql
from agents_sync.store.sql.migrations import format_1

_BATCH = 500

_KEPT_COLUMNS = (
    "id, thread_id, incarnation, tenant_id, last_seq, message_count, fence, cancel_requested, "
    "updated_at, padding, head"
)


def bring_up_to_date(sql: Sql, dialect: Dialect, place: str) -> None:
    """Call in a transaction that keeps other processes out. One of them may have just done this."""
    found = schema.version(sql, dialect, place)
    if found == schema.VERSION:
        return
    if found == 0:
        schema.create_tables(sql, dialect, [*schema.TABLES, *dialect.own_tables])
        sql.run("INSERT INTO agents_sync_schema VALUES (?)", [schema.VERSION])
    else:
        dialect.add_thread_columns(sql, dialect)
        sql.run("DROP INDEX IF EXISTS agents_sync_threads_by_tenant")
        sql.run("DELETE FROM agents_sync_threads WHERE tenant_id = ?", [format_1.HIDDEN_TENANT])
        schema.create_tables(sql, dialect, schema.NEW_IN_FORMAT_2)
        _describe_threads(sql)
        _record_usage(sql)
        sql.run("UPDATE agents_sync_schema SET agents_sync_version = ?", [schema.VERSION])
    schema.create_indexes(sql)


def alter_threads(sql: Sql, dialect: Dialect) -> None:
    """For PostgreSQL, where the table thus keeps its grants and its sequence."""
    sql.run("ALTER TABLE agents_sync_threads RENAME lease_until TO held_until")
    sql.run(
        """ALTER TABLE agents_sync_threads
        ADD created_at DOUBLE PRECISION NOT NULL DEFAULT 0,
        ADD watched_until DOUBLE PRECISION NOT NULL DEFAULT 0,
        ADD state TEXT NOT NULL DEFAULT 'new', ADD cancel_reason TEXT,
        ADD renamed INTEGER NOT NULL DEFAULT 0,
        ADD title TEXT, ADD metadata TEXT, ADD compaction TEXT"""
    )


def rebuild_threads(sql: Sql, dialect: Dialect) -> None:
    """For SQLite, which can only add a column at the end of a row, where the content must be."""
    sql.run("PRAGMA legacy_alter_table = ON")  # The user's own views must not follow the rename.
    sql.run("ALTER TABLE agents_sync_threads RENAME TO agents_sync_threads_format_1")
    schema.create_tables(sql, dialect, ["agents_sync_threads"])
    sql.run(
        f"INSERT INTO agents_sync_threads ({_KEPT_COLUMNS}, held_until) "
        f"SELECT {_KEPT_COLUMNS}, lease_until FROM agents_sync_threads_format_1"
    )
    sql.run("DROP TABLE agents_sync_threads_format_1")


def _describe_threads(sql: Sql) -> None:
    """Give each thread its state, its time of creation and its title."""
    last_id = 0
    while threads := sql.run(
        f"""SELECT id, updated_at, head, {format_1.STATE},
            (SELECT body FROM agents_sync_events WHERE thread = t.id AND seq = 1),
            (SELECT body FROM agents_sync_messages WHERE thread = t.id AND seq = 1),
            (SELECT body FROM agents_sync_tasks WHERE thread = t.id AND task_key = 'input')
        FROM agents_sync_threads t WHERE id > ? ORDER BY id LIMIT {_BATCH}""",
        [last_id],
    ):
        changes = []
        for id, updated_at, head, state, event, message, task in threads:
            created_at = min(format_1.time_of(event) or updated_at, updated_at)
            title = format_1.title(message, task)
            title = title and json.dumps(title)
            changes.append((state, created_at, sql.padding(head, title), title, id))
        sql.run_many(
            "UPDATE agents_sync_threads SET state = ?, created_at = ?, padding = ?, title = ? "
            "WHERE id = ?",
            changes,
        )
        last_id = threads[-1][0]


def _record_usage(sql: Sql) -> None:
    """Add a usage row for each model call in the event logs."""
    last = (0, 0)
    while calls := sql.run(
        f"""SELECT thread, seq, body, (SELECT tenant_id FROM agents_sync_threads WHERE id = thread)
        FROM agents_sync_events WHERE (thread, seq) > (?, ?) AND {format_1.IS_MODEL_CALL}
        ORDER BY thread, seq LIMIT {_BATCH}""",
        last,
    ):
        rows = [format_1.usage(body, tenant_id) for _, _, body, tenant_id in calls]
        sql_usage.record(sql, [row for row in rows if row])
        last = calls[-1][:2]
