"""The tables of a thread's content: events, messages, tasks, requests and files.

In SQLite a row of content takes whole pages, so short messages share a row. They are joined by
a character that JSON text cannot contain, and the row's `seq` is the number of its last message.
"""

import hashlib
from collections.abc import Sequence

from agents_sync.errors import StoreError
from agents_sync.store.base import Content, Write
from agents_sync.store.sql.dialect import Sql, marks
from agents_sync.store.sql.threads import MAX_INTEGER, Thread

THREAD = "(SELECT id FROM agents_sync_threads WHERE incarnation = ?)"

_SEPARATOR = "\x1e"
_REPLACE = "DO UPDATE SET padding = excluded.padding, body = excluded.body"


def read(sql: Sql, incarnation: str, start: int, stop: int | None) -> Content:
    where, parameters = f"thread = {THREAD} AND seq > ?", [incarnation, min(start, MAX_INTEGER)]
    if stop is not None:
        where += (
            " AND seq <= coalesce((SELECT min(seq) FROM agents_sync_messages "
            f"WHERE thread = {THREAD} AND seq >= ?), {MAX_INTEGER})"
        )
        parameters += [incarnation, min(stop, MAX_INTEGER)]
    rows = sql.run(
        f"SELECT seq, NULL, body FROM agents_sync_messages WHERE {where} UNION ALL "
        f"SELECT 0, task_key, body FROM agents_sync_tasks WHERE thread = {THREAD} ORDER BY 1",
        [*parameters, incarnation],
    )
    messages = [message for seq, _, body in rows if seq for message in body.split(_SEPARATOR)]
    if messages:  # The first and last rows may reach beyond the range.
        first = rows[-1][0] - len(messages)
        messages = messages[start - first : None if stop is None else max(stop - first, 0)]
    return Content(messages, {key: body for seq, key, body in rows if not seq})


def remove(sql: Sql, thread: Thread, write: Write) -> None:
    """Remove what `write` asks to have removed."""
    if (kept := thread.kept_messages(write)) < thread.message_count:
        _truncate_messages(sql, thread.id, kept)
    if write.clear_tasks:
        sql.run("DELETE FROM agents_sync_tasks WHERE thread = ?", [thread.id])
    if write.drop_requests:
        sql.run_many(
            "DELETE FROM agents_sync_requests WHERE thread = ? AND request_id = ?",
            [(thread.id, request_id) for request_id in write.drop_requests],
        )
    if write.keep_files is not None:
        sql.run_many(
            "DELETE FROM agents_sync_files WHERE thread = ? AND digest = ?",
            [(thread.id, digest) for digest in _digests(sql, thread) - set(write.keep_files)],
        )


def add(sql: Sql, thread: Thread, write: Write) -> None:
    """Add what `write` asks to have added."""
    if write.events:
        sql.run_many(
            "INSERT INTO agents_sync_events VALUES (?, ?, ?)",
            [(thread.id, seq, body) for seq, body in write.events],
        )
    if write.messages:
        _append_messages(sql, thread.id, thread.kept_messages(write), write.messages)
    if write.tasks:
        sql.run_many(
            "INSERT INTO agents_sync_tasks VALUES (?, ?, ?, ?, ?) "
            f"ON CONFLICT (thread, digest) {_REPLACE}",
            [
                (thread.id, hashlib.sha256(key.encode()).hexdigest(), key, sql.padding(body), body)
                for key, body in write.tasks.items()
            ],
        )
    if write.requests:
        sql.run_many(
            "INSERT INTO agents_sync_requests VALUES (?, ?, ?, ?) "
            f"ON CONFLICT (thread, request_id) {_REPLACE}",
            [(thread.id, key, sql.padding(body), body) for key, body in write.requests.items()],
        )
    if write.files:
        for digest in write.files.keys() - _digests(sql, thread):
            data = write.files[digest]
            sql.run(
                "INSERT INTO agents_sync_files VALUES (?, ?, ?, ?)",
                [thread.id, digest, sql.padding(data), data],
            )


def delete_all(sql: Sql, threads: Sequence[Thread]) -> None:
    """Delete these threads, with all that they have."""
    ids = [thread.id for thread in threads]
    for table in ("events", "messages", "tasks", "requests", "files"):
        sql.run(f"DELETE FROM agents_sync_{table} WHERE thread IN ({marks(ids)})", ids)
    sql.run(f"DELETE FROM agents_sync_threads WHERE id IN ({marks(ids)})", ids)


def _digests(sql: Sql, thread: Thread) -> set[str]:
    rows = sql.run("SELECT digest FROM agents_sync_files WHERE thread = ?", [thread.id])
    return {digest for (digest,) in rows}


def _append_messages(sql: Sql, thread: int, count: int, messages: Sequence[str]) -> None:
    """Add to a thread that has `count` messages, filling its last row first."""
    if any(_SEPARATOR in message for message in messages):
        raise StoreError("A message must be JSON text. Nothing was written.")
    body: str | None = None
    if count and sql.pack_bytes:
        last = "FROM agents_sync_messages WHERE thread = ? AND seq = ?"
        if short := sql.run(
            f"SELECT body {last} AND length(body) < ?", [thread, count, sql.pack_bytes]
        ):
            [(body,)] = short
            sql.run(f"DELETE {last}", [thread, count])
    rows = []
    for seq, message in enumerate(messages, count + 1):
        body = message if body is None else body + _SEPARATOR + message
        if len(body) >= sql.pack_bytes or seq == count + len(messages):
            rows.append((thread, seq, sql.padding(body), body))
            body = None
    sql.run_many("INSERT INTO agents_sync_messages VALUES (?, ?, ?, ?)", rows)


def _truncate_messages(sql: Sql, thread: int, count: int) -> None:
    later = "FROM agents_sync_messages WHERE thread = ? AND seq > ?"
    [(seq, body)] = sql.run(f"SELECT seq, body {later} ORDER BY seq LIMIT 1", [thread, count])
    sql.run(f"DELETE {later}", [thread, count])
    if kept := body.split(_SEPARATOR)[: count - seq]:
        _append_messages(sql, thread, count - len(kept), kept)
