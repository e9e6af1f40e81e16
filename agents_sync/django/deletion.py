"""What happens when the ORM deletes a conversation, or a user who has some."""

from contextlib import suppress
from functools import partial
from typing import Any

from django.apps import apps
from django.db import connections, models, router, transaction
from django.db.models import F

from agents_sync._log import logger
from agents_sync.conversations.states import is_queued
from agents_sync.runtime import open_runtimes, setup_of


def delete_unread(collector: Any, field: Any, rows: Any, using: str) -> None:
    """An `on_delete` that deletes a conversation's content in one statement for each table.

    `CASCADE` would load every row for the admin's confirmation page, or for a signal's receiver.
    """
    collector.fast_deletes.append(rows)


def cascade_within_database(collector: Any, field: Any, rows: Any, using: str) -> None:
    """`CASCADE`, unless a router keeps conversations elsewhere. Then `erase_user` deletes them."""
    if router.allow_migrate_model(using, field.model) and rows:
        if router.routers:
            users = field.related_model._base_manager.using(using)
            owners = users.filter(pk__in={row.user_id for row in rows})
            rows = rows.exclude(user__in=[each for each in owners if _shares_key(each, using)])
        models.CASCADE(collector, field, rows, using)


# Without this mark, Django reads the rows before it calls the function.
delete_unread.lazy_sub_objs = True  # type: ignore[attr-defined]
cascade_within_database.lazy_sub_objs = True  # type: ignore[attr-defined]


def stop_run(sender: Any, instance: Any, using: str, **kwargs: Any) -> None:
    """End the claim of a conversation's run, before its content is deleted.

    The update waits for a commit that is under way, and its lock holds back the next one. A row
    that the run added meanwhile would make the deletion fail.
    """
    sender._base_manager.using(using).filter(pk=instance.pk).update(fence=F("fence") + 1)
    for storage in filter(None, [setup_of(runtime).storage for runtime in open_runtimes()]):
        if storage.relay:  # Redis may still have the text of its last answer.
            transaction.on_commit(partial(storage.relay.erase, {instance.incarnation}), using)
        if storage.has_queue and storage.ledger.limits and is_queued(instance):
            owner = instance.tenant_id, instance.user_key
            transaction.on_commit(partial(storage.move_line_up, *owner), using)


def erase_user(sender: Any, instance: Any, using: str, **kwargs: Any) -> None:
    """Delete what the cascade misses.

    It misses the results of `map`, rows in another database, and a conversation that began after
    Django listed what to delete. Most of this waits for the commit, since the user's deletion may
    be rolled back.
    """
    alias = router.db_for_write(apps.get_model("agents_sync", "Conversation"))
    key = str(instance.pk)
    if router.routers and _shares_key(instance, using):
        logger.warning(
            "The conversations of user %s were kept, since another database has another user with "
            "that key. Call runtime.delete_threads(tenant_id=..., user_id=...) for them.",
            key,
        )
        return

    def erase(*names: str) -> None:
        for name in names:
            model = apps.get_model("agents_sync", name)
            model._base_manager.using(alias).filter(user_key=key).delete()

    if alias == using:
        erase("SavedResult")
    transaction.on_commit(partial(erase, "Conversation", "SavedResult"), using)


def _shares_key(user: Any, using: str) -> bool:
    """Whether somebody else has this user's key, as when each tenant's users have a database.

    Conversations name only the key, so nothing then says which of them are this user's. A replica
    has the same user, and does not count.
    """
    model = type(user)
    same = {name: getattr(user, name) for name in (model.USERNAME_FIELD, "password")}
    for alias in connections:
        is_replica = connections.settings[alias]["TEST"]["MIRROR"]
        if alias == using or is_replica or not router.allow_migrate_model(alias, model):
            continue
        others = model._base_manager.using(alias).filter(pk=user.pk).exclude(**same)
        with suppress(AssertionError):  # A test may use only the databases that it names.
            tables = connections[alias].introspection.table_names()
            if model._meta.db_table in tables and others.exists():
                return True
    return False
