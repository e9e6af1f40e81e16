"""System checks for the usual mistakes. Only `check_subjects` makes queries."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.apps import apps
from django.contrib.contenttypes.fields import GenericRelation
from django.contrib.contenttypes.models import ContentType
from django.core import checks
from django.db import connections, router

from agents_sync.django import runtimes
from agents_sync.django.models import Conversation
from agents_sync.runtime import setup_of
from agents_sync.store import MemoryStore


@checks.register("agents_sync")
def check_setup(**kwargs: Any) -> list[checks.CheckMessage]:
    alias = runtimes.database()
    return [*_database(alias), *_runtimes(alias), *_relations(alias)]


@checks.register(checks.Tags.database)
def check_subjects(databases: Sequence[str] | None = None, **kwargs: Any) -> list[checks.Warning]:
    """Warn of `about` models with no `GenericRelation`. `migrate` and `check --database` run it."""
    alias = runtimes.database()
    if alias not in (databases or ()) or router.db_for_write(ContentType) != alias:
        return []
    if Conversation._meta.db_table not in connections[alias].introspection.table_names():
        return []
    used = ContentType.objects.filter(pk__in=Conversation._base_manager.values("content_type"))
    return [
        checks.Warning(
            "Deleting one of these leaves behind the conversations that are about it.",
            hint='Add to the model: conversations = GenericRelation("agents_sync.Conversation")',
            obj=model,
            id="agents_sync.W004",
        )
        for each in used.using(alias)
        if (model := each.model_class()) and not _declares_relation(model)
    ]


def _database(alias: str) -> Iterator[checks.CheckMessage]:
    connection = connections[alias]
    options = connection.settings_dict["OPTIONS"]
    if connection.vendor not in ("sqlite", "postgresql", "mysql"):
        yield checks.Error(
            f"agents_sync.django cannot keep conversations in the database {alias!r}.",
            hint="Use SQLite, PostgreSQL or MariaDB.",
            id="agents_sync.E001",
        )
    elif connection.vendor == "sqlite" and not (
        str(options.get("transaction_mode")).upper() in ("IMMEDIATE", "EXCLUSIVE")
        and "journal_mode=wal" in "".join(options.get("init_command", "").lower().split())
    ):
        yield checks.Warning(
            'While an agent runs, your own transactions can fail with "database is locked".',
            hint=f'Set DATABASES["{alias}"]["OPTIONS"] = {{"transaction_mode": "IMMEDIATE", '
            '"init_command": "PRAGMA journal_mode=WAL"}',
            id="agents_sync.W001",
        )


def _runtimes(alias: str) -> Iterator[checks.CheckMessage]:
    found = [
        each
        for each in runtimes.discover()
        if not isinstance(setup_of(each).store, MemoryStore | None)
    ]
    aliases = set(map(runtimes.alias_of, found))
    if aliases == {None}:
        yield checks.Warning(
            "No Runtime uses the app's tables, so the admin and the models have no conversations.",
            hint=f'Use Runtime("django://{alias}"), and copy the old store with '
            "`manage.py agents import URL`.",
            id="agents_sync.W002",
        )
    for other in sorted(filter(None, aliases - {alias})):
        yield checks.Error(
            f"A Runtime uses django://{other}, but the ORM looks for conversations in {alias!r}.",
            hint=f"Use django://{alias}, or add a router that sends the app agents_sync to "
            f"{other!r}.",
            id="agents_sync.E002",
        )
    if any(each.has_workers and not each.runnables for each in map(setup_of, found)):
        yield checks.Warning(
            "A Runtime has a queue, but no agent whose turns its workers could run.",
            hint="Call runtime.register(agent) in the app's agents.py.",
            id="agents_sync.W003",
        )


def _relations(alias: str) -> Iterator[checks.CheckMessage]:
    for model in apps.get_models():
        if _declares_relation(model) and router.db_for_write(model) != alias:
            yield checks.Error(
                f"Its GenericRelation cannot reach the conversations in the database {alias!r}.",
                hint="Keep both in one database, or remove the relation.",
                obj=model,
                id="agents_sync.E003",
            )


def _declares_relation(model: Any) -> bool:
    return any(
        isinstance(field, GenericRelation) and field.related_model is Conversation
        for field in model._meta.private_fields
    )
