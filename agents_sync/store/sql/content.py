"""The tables of a thread's content: events, messages, tasks, requests, files and ratings.

In SQLite a row of content takes whole pages, so short messages share a row. They are joined by
a character that JSON text cannot contain, and the row's `seq` is the number of its last message.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence

from agents_sync.errors import StoreError
from agents_sync.store import rules
from agents_sync.store.base import Content, Rating, Write
from agents_sync.store.record import Found
from agents_sync.store.search import searchable
from agents_sync.store.sql.dialect import MAX_INTEGER, Sql, insert, with_content

THREAD = "(SELECT id FROM agents_sync_threads WHERE incarnation = ?)"

SEPARATOR = "\x1e"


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
    messages = [message for seq, _, body in rows if seq for message in body.split(SEPARATOR)]
    if messages:  # The first and last rows may reach beyond the range.
        first = rows[-1][0] - len(messages)
        messages = messages[start - first : None if stop is None else max(stop - first, 0)]
    return Content(messages, {key: body for seq, key, body in rows if not seq})


def write(sql: Sql, found: Found, write: Write) -> None:
    """Remove and add what `write` asks. Call it before the thread's own row is changed."""
    thread, kept = found.id, found.record.kept_messages(write)
    if kept < found.record.message_count:
        _truncate_messages(sql, thread, kept)
    if write.messages:
        _append_messages(sql, thread, kept, write.messages)
    if write.events:
        sql.run_many(
            "INSERT INTO agents_sync_events VALUES (?, ?, ?)",
            [(thread, seq, body) for seq, body in write.events],
        )
    if write.clear_tasks:
        sql.run("DELETE FROM agents_sync_tasks WHERE thread = ?", [thread])
    if write.tasks:
        set_tasks(sql, thread, write.tasks)
    if write.drop_requests:
        _delete(sql, thread, "requests", "request_id", write.drop_requests)
    if write.requests:
        set_requests(sql, thread, write.requests)
    if write.files or write.inbox or write.keep_files is not None:
        _write_files(sql, thread, write)
    if write.keep_ratings is not None:
        rated = _keys(sql, thread, "ratings", "message_id")
        _delete(sql, thread, "ratings", "message_id", rated.difference(write.keep_ratings))


def set_tasks(sql: Sql, thread: int, tasks: Mapping[str, str]) -> None:
    rows = [
        with_content(
            sql,
            {"thread": thread, "digest": hashlib.sha256(key.encode()).hexdigest(), "task_key": key},
            body=body,
            search=searchable(body).encode(),
        )
        for key, body in tasks.items()
    ]
    insert(sql, "tasks", rows, replacing="thread, digest")


def set_requests(sql: Sql, thread: int, requests: Mapping[str, str]) -> None:
    rows = [
        with_content(sql, {"thread": thread, "request_id": key}, body=body)
        for key, body in requests.items()
    ]
    insert(sql, "requests", rows, replacing="thread, request_id")


def rate(sql: Sql, thread: int, message_id: str, rating: Rating | None) -> None:
    if rating is None:
        _delete(sql, thread, "ratings", "message_id", [message_id])
    else:
        columns = {"thread": thread, "message_id": message_id, "rating": rating.value}
        row = with_content(sql, columns, comment=json.dumps(rating.comment))
        insert(sql, "ratings", [row], replacing="thread, message_id")


def _keys(sql: Sql, thread: int, table: str, column: str) -> set[str]:
    rows = sql.run(f"SELECT {column} FROM agents_sync_{table} WHERE thread = ?", [thread])
    return {key for (key,) in rows}


def _delete(sql: Sql, thread: int, table: str, column: str, keys: Collection[str]) -> None:
    if keys:
        statement = f"DELETE FROM agents_sync_{table} WHERE thread = ? AND {column} = ?"
        sql.run_many(statement, [(thread, key) for key in keys])


def _write_files(sql: Sql, thread: int, write: Write) -> None:
    digests, added = _keys(sql, thread, "files", "digest"), rules.added_files(write)
    dropped = rules.dropped_files(digests, write)
    _delete(sql, thread, "files", "digest", dropped)
    for digest in added.keys() - (digests - dropped):
        row = with_content(sql, {"thread": thread, "digest": digest}, body=added[digest])
        insert(sql, "files", [row])


def _append_messages(sql: Sql, thread: int, count: int, messages: Sequence[str]) -> None:
    """Add to a thread that has `count` messages, filling its last row first."""
    if any(SEPARATOR in message for message in messages):
        raise StoreError("A message must be JSON text. Nothing was written.")
    body, search = "", b""
    if count and sql.pack_bytes:
        last = "FROM agents_sync_messages WHERE thread = ? AND seq = ?"
        if short := sql.run(
            f"SELECT body, search {last} AND length(body) < ?", [thread, count, sql.pack_bytes]
        ):
            [(body, search)] = short
            sql.run(f"DELETE {last}", [thread, count])
    rows = []
    for seq, message in enumerate(messages, count + 1):
        body = body + SEPARATOR + message if body else message
        search = b" ".join(filter(None, [search, searchable(message).encode()]))
        if len(body) >= sql.pack_bytes or seq == count + len(messages):
            rows.append(with_content(sql, {"thread": thread, "seq": seq}, body=body, search=search))
            body, search = "", b""
    insert(sql, "messages", rows)


def _truncate_messages(sql: Sql, thread: int, count: int) -> None:
    later = "FROM agents_sync_messages WHERE thread = ? AND seq > ?"
    [(seq, body)] = sql.run(f"SELECT seq, body {later} ORDER BY seq LIMIT 1", [thread, count])
    sql.run(f"DELETE {later}", [thread, count])
    if kept := body.split(SEPARATOR)[: count - seq]:
        _append_messages(sql, thread, count - len(kept), kept)
