"""The tables of a conversation's content: events, messages, tasks, requests, files and ratings."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from django.db.models import QuerySet

from agents_sync.django import models
from agents_sync.django.store.database import STATEMENT_BYTES, Database
from agents_sync.store import rules
from agents_sync.store.base import Content, Rating, Write
from agents_sync.store.record import Found
from agents_sync.store.search import searchable
from agents_sync.store.sql.dialect import MAX_INTEGER, batches

# One statement, so that the messages and the tasks are of one moment.
_CONVERSATION = f"(SELECT id FROM {models.Conversation._meta.db_table} WHERE incarnation = %s)"
_READ = (
    f"SELECT seq, NULL, body FROM {models.Message._meta.db_table} "
    f"WHERE conversation_id = {_CONVERSATION} AND seq > %s AND seq <= %s UNION ALL "
    f"SELECT 0, name, body FROM {models.Task._meta.db_table} "
    f"WHERE conversation_id = {_CONVERSATION} ORDER BY 1"
)


def of(db: Database, model: type[models.Part], incarnation: str, **where: Any) -> QuerySet[Any]:
    return db.rows(model, conversation__incarnation=incarnation, **where)


def read(db: Database, incarnation: str, start: int, stop: int | None) -> Content:
    last = MAX_INTEGER if stop is None else min(stop, MAX_INTEGER)
    rows = db.run(_READ, [incarnation, min(start, MAX_INTEGER), last, incarnation])
    tasks = {name: body for seq, name, body in rows if not seq}
    return Content([body for seq, _, body in rows if seq], tasks)


def write(db: Database, found: Found, write: Write) -> None:
    """Remove and add what `write` asks. Call it before the conversation's own row is changed."""
    id, kept = found.id, found.record.kept_messages(write)
    if kept < found.record.message_count:
        _delete_rows(db.rows(models.Message, conversation_id=id, seq__gt=kept))
    if write.clear_tasks:
        db.delete(models.Task, "conversation_id", id)
    _delete(db, models.Request, id, "request_id", write.drop_requests)
    if write.keep_ratings is not None:
        rated = _keys(db, models.Rating, id, "message_id")
        _delete(db, models.Rating, id, "message_id", rated.difference(write.keep_ratings))
    if write.files or write.inbox or write.keep_files is not None:
        _write_files(db, id, write)

    events = [{"conversation_id": id, "seq": seq, "body": body} for seq, body in write.events]
    db.insert(models.Event, events)
    _append_messages(db, id, kept, write.messages)
    _set_tasks(db, id, write.tasks)
    requests = [
        {"conversation_id": id, "request_id": key, "body": body}
        for key, body in write.requests.items()
    ]
    db.insert(models.Request, requests, replacing="conversation_id, request_id")


def ratings(db: Database, incarnation: str) -> dict[str, Rating]:
    rows = of(db, models.Rating, incarnation).values_list("message_id", "value", "comment")
    return {id: Rating(value, json.loads(comment)) for id, value, comment in rows}


def rate(db: Database, id: int, message_id: str, rating: Rating | None) -> None:
    if rating is None:
        _delete(db, models.Rating, id, "message_id", [message_id])
    else:
        key = {"conversation_id": id, "message_id": message_id}
        row = {**key, "value": rating.value, "comment": json.dumps(rating.comment)}
        db.insert(models.Rating, [row], replacing="conversation_id, message_id")


def _append_messages(db: Database, id: int, count: int, messages: Sequence[str]) -> None:
    rows = [
        {"conversation_id": id, "seq": seq, "body": body, "search": searchable(body)}
        for seq, body in enumerate(messages, count + 1)
    ]
    db.insert(models.Message, rows)


def _set_tasks(db: Database, id: int, tasks: Mapping[str, str]) -> None:
    rows = [
        {
            "conversation_id": id,
            "digest": hashlib.sha256(name.encode()).hexdigest(),
            "name": name,
            "body": body,
            "search": searchable(body),
        }
        for name, body in tasks.items()
    ]
    db.insert(models.Task, rows, replacing="conversation_id, digest")


def _write_files(db: Database, id: int, write: Write) -> None:
    digests, added = _keys(db, models.FileChunk, id, "digest"), rules.added_files(write)
    dropped = rules.dropped_files(digests, write)
    _delete(db, models.FileChunk, id, "digest", dropped)
    for digest in added.keys() - (digests - dropped):
        data = added[digest]
        for seq, start in enumerate(range(0, len(data) or 1, STATEMENT_BYTES)):
            key = {"conversation_id": id, "digest": digest, "seq": seq}
            db.insert(models.FileChunk, [{**key, "body": data[start : start + STATEMENT_BYTES]}])


def _keys(db: Database, model: type[models.Part], id: int, column: str) -> set[str]:
    return {key for key, _ in db.select(model, (column,), lock=False, conversation_id=id)}


def _delete(
    db: Database, model: type[models.Part], id: int, column: str, keys: Collection[str]
) -> None:
    for batch in batches(list(keys)):
        _delete_rows(db.rows(model, conversation_id=id, **{f"{column}__in": batch}))


def _delete_rows(rows: QuerySet[Any]) -> None:
    """Delete rows. If a signal receiver makes Django load them first, it loads only their keys."""
    rows.only("pk").delete()
