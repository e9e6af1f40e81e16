"""The table of conversations: its rows as `ThreadRecord`s, one at a time or in pages."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, fields, replace
from datetime import datetime
from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_user_model
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import ValidationError
from django.db import router
from django.db.models import Model, OuterRef, Q, QuerySet, Subquery
from django.db.models.lookups import IsNull

from agents_sync.django.fields import moment
from agents_sync.django.models import Conversation, Message, Part, Rating, Task
from agents_sync.django.store.database import Clock, Database
from agents_sync.store import search
from agents_sync.store.base import Selection
from agents_sync.store.record import Changes, Found, ThreadRecord
from agents_sync.store.sql.dialect import MAX_INTEGER, batches

# On the model, `user` and `about` are relations and `title` is plain text, so these are renamed.
_RENAMED = {"user_id": "user_key", "about": "about_key", "title": "exact_title"}
_COLUMNS = ("id", *[_RENAMED.get(each.name, each.name) for each in fields(ThreadRecord)])
_TIMES = ("created_at", "updated_at")
_REFUSED_BY_DATABASES = re.compile("[\0\ud800-\udfff]")


def record_of(conversation: Conversation) -> ThreadRecord:
    values = [getattr(conversation, column) for column in _COLUMNS]
    return _found(values, 0.0).record


def find(db: Database, thread_id: str, *, lock: bool = False) -> Found | None:
    return _select(db, lock=lock, thread_id=thread_id)


def _select(db: Database, *, lock: bool, **equal: str) -> Found | None:
    for *values, now in db.select(Conversation, _COLUMNS, lock=lock, **equal):
        zone = db.connection.timezone if settings.USE_TZ else None
        for index, value in enumerate(values):
            if isinstance(value, datetime) and value.tzinfo is None:
                values[index] = value.replace(tzinfo=zone)
        # The statement may have waited for the lock, so read the clock again.
        return _found(values, db.now() if lock else now)
    return None


def lock(db: Database, incarnation: str) -> Found | None:
    return _select(db, lock=True, incarnation=incarnation)


def lock_all(db: Database, incarnations: Iterable[str]) -> list[Found]:
    # Everyone locks in the same order, so two transactions cannot deadlock.
    rows: list[Any] = []
    for batch in batches(sorted(incarnations)):
        locked = db.rows(Conversation, incarnation__in=batch).select_for_update()
        rows += locked.order_by("incarnation").values_list(*_COLUMNS)
    now = db.now()
    return [_found(values, now) for values in rows]


def create(db: Database, record: ThreadRecord) -> None:
    """Insert a conversation, dated now, unless another process has just inserted its id."""
    now = db.now()
    record = replace(record, created_at=now, updated_at=now)
    new = Conversation(**_columns(record, asdict(record)))
    db.rows(Conversation).bulk_create([new], ignore_conflicts=True)


def update(db: Database, found: Found, changes: Changes) -> None:
    """Change a row that is locked, and `found.record` with it."""
    found.record.apply(changes)
    values = _columns(found.record, changes)
    for name in values.keys() & _TIMES:
        values[name] = db.connection.ops.adapt_datetimefield_value(values[name])
    if "user_id" in values:
        user: Any = Conversation._meta.get_field("user")
        values["user_id"] = user.get_db_prep_save(values["user_id"], db.connection)
    db.update(Conversation, found.id, values)


def delete(db: Database, ids: Sequence[int]) -> None:
    """Delete conversations through the ORM, so that the application's foreign keys take effect."""
    db.rows(Conversation, pk__in=ids).delete()


def selected(rows: QuerySet[Any], selection: Selection, now: Callable[[], float]) -> QuerySet[Any]:
    rows = owned(rows, selection)
    equal = {
        "about_key": selection.about,
        "state": selection.state,
        "cancel_reason": selection.cancel_reason,
    }
    rows = rows.filter(**{name: value for name, value in equal.items() if value is not None})
    if selection.held is not None:  # A number can bound an index scan, and a clock cannot.
        rows = rows.filter(**{f"leased_until__{'gt' if selection.held else 'lte'}": now()})
    for lookup, bound in (("lt", selection.before), ("gt", selection.after)):
        if bound:
            rows = rows.filter(_beyond("updated_at", lookup, moment(bound[0]), bound[1]))
    if selection.rating is not None:
        rows = rows.filter(_has_row(Rating, value=selection.rating))
    return rows.filter(matching(selection.search))


def page(db: Database, selection: Selection, limit: int) -> list[Found]:
    rows = selected(db.rows(Conversation), selection, db.now)
    # Unless the order names the index's first column, PostgreSQL sorts all rows of no tenant.
    order = ["updated_at", "thread_id"]
    if db.connection.vendor == "postgresql" and not selection.all_tenants:
        order.insert(0, "tenant_id")
    rows = rows.order_by(*order)
    return _fetch(rows if selection.oldest_first else rows.reverse(), limit)


def due(db: Database, until: float, limit: int, after: tuple[float, str] | None) -> list[Found]:
    rows = db.rows(Conversation, due_at__lte=min(until, float(MAX_INTEGER)))
    if after:
        rows = rows.filter(_beyond("due_at", "gt", *after))
    return _fetch(rows.order_by("due_at", "thread_id"), limit)


def owned(rows: QuerySet[Any], scope: Any) -> QuerySet[Any]:
    """Filter `rows` to the tenant and the user that a `Selection` or a `UsageQuery` names."""
    if not scope.all_tenants:
        rows = rows.filter(tenant_id=scope.tenant_id)
    return rows if scope.user_id is ... else rows.filter(user_key=scope.user_id)


def matching(text: str) -> Q:
    """The conversations that have each word of `text` in their title, a message or a task."""
    condition = Q()
    for word in search.words(text):
        contains = {"search__contains": word}
        condition &= Q(**contains) | _has_row(Message, **contains) | _has_row(Task, **contains)
    return condition


def subject_of(about: str | None) -> tuple[type[Model], Any] | None:
    """The model and the primary key that an id such as `shop.order:7` names."""
    label, _, key = (about or "").partition(":")
    try:
        model = apps.get_model(label)
    except (LookupError, ValueError):
        return None
    pk = primary_key(model, key)
    return None if pk is None else (model, pk)


def primary_key(model: type[Model], key: str) -> Any:
    """The primary key whose text is exactly `key`, or `None`. A guest "007" is not user 7."""
    try:
        pk = model._meta.pk.to_python(key)
    except ValidationError:
        return None
    if isinstance(pk, int) and abs(pk) > MAX_INTEGER:  # SQLite's driver would raise.
        return None
    return pk if key and str(pk) == key else None


def _user(key: str | None) -> Any:
    model = get_user_model()
    if (pk := primary_key(model, key or "")) is None:
        return None
    # A replica may not yet have a user who has just signed up.
    users = model._base_manager.using(router.db_for_write(model)).filter(pk=pk)
    return pk if pk in users.values_list("pk", flat=True) else None


def _columns(record: ThreadRecord, changes: Changes) -> dict[str, Any]:
    """The model's values for changes to a record, with those that follow from them."""
    values = {_RENAMED.get(name, name): value for name, value in changes.items()}
    for name in values.keys() & _TIMES:
        values[name] = moment(values[name])
    if "title" in changes:
        title = json.loads(record.title) if record.title else ""
        values["title"] = _REFUSED_BY_DATABASES.sub("\ufffd", title)
    if "title" in changes or "head" in changes:
        values["search"] = record.own_search
    if "user_id" in changes:
        values["user_id"] = _user(record.user_id)
    if "about" in changes and (subject := subject_of(record.about)):
        values["content_type_id"] = ContentType.objects.get_for_model(subject[0]).pk
        values["object_id"] = str(subject[1])
    return values


def _beyond(column: str, lookup: str, value: object, thread_id: str) -> Q:
    """`(column, thread_id)` is less or greater than a position, in a form that uses an index."""
    later = Q(**{f"{column}__{lookup}": value}) | Q(**{f"thread_id__{lookup}": thread_id})
    return Q(**{f"{column}__{lookup}e": value}) & later


def _has_row(model: type[Part], **conditions: object) -> Q:
    """The condition that a conversation has such a row.

    `Exists` is avoided, since a database may then read that table's rows for every conversation.
    """
    rows = model._base_manager.filter(conversation=OuterRef("pk"), **conditions)
    return Q(IsNull(Subquery(rows.values("pk")[:1]), False))


def _fetch(rows: QuerySet[Conversation], limit: int) -> list[Found]:
    timed = rows.annotate(now=Clock()).values_list(*_COLUMNS, "now")
    return [_found(values, now) for *values, now in timed[: min(limit, MAX_INTEGER)]]


def _found(values: Iterable[Any], now: float) -> Found:
    row: Any = [each.timestamp() if isinstance(each, datetime) else each for each in values]
    return Found(row[0], ThreadRecord(*row[1:]), float(now))
