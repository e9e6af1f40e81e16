"""The store's tables. `Conversation` is public, and the others may change with any release."""

from typing import Any, NoReturn

from django.conf import settings
from django.contrib.contenttypes.fields import GenericForeignKey
from django.contrib.contenttypes.models import ContentType
from django.db import models
from django.utils.translation import gettext_lazy as _

from agents_sync.checks import MAX_ID_LENGTH
from agents_sync.django.deletion import cascade_within_database, delete_unread
from agents_sync.django.fields import IdField, UnicodeField
from agents_sync.errors import UsageError

__all__ = ["Conversation"]


def _id(verbose_name: Any = None, *, null: bool = False) -> IdField:
    return IdField(verbose_name, max_length=MAX_ID_LENGTH, null=null, blank=null)


def _unique(table: str, *fields: str) -> list[models.UniqueConstraint]:
    return [models.UniqueConstraint(fields=fields, name=f"agents_sync_{table}_key")]


class Conversation(models.Model):
    """A stored conversation. Filter it, join it, point at it and delete it like any other model.

    Its public fields are `thread_id`, `tenant_id`, `title`, `user`, `about`, `created_at` and
    `updated_at`. `user_key` and `about_key` are the ids as the runtime has them. `user` and `about`
    are `None` if those name no row, as a guest's id does. Only the `Runtime` changes a row.
    """

    thread_id = _id(_("conversation ID"))
    tenant_id = _id(_("tenant"), null=True)
    title = UnicodeField(_("title"), blank=True)
    created_at = models.DateTimeField(_("started"))
    updated_at = models.DateTimeField(_("last activity"))

    # These relations have no constraints, since a router may keep their tables in another database.
    user_key = _id(null=True)
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL,
        cascade_within_database,
        related_name="agent_conversations",
        verbose_name=_("user"),
        null=True,
        blank=True,
        db_constraint=False,
    )
    about_key = _id(null=True)
    content_type = models.ForeignKey(
        ContentType,
        models.DO_NOTHING,
        related_name="+",
        null=True,
        blank=True,
        db_constraint=False,
        db_index=False,
    )
    object_id = _id(null=True)
    about = GenericForeignKey()

    # The rest is the store's own. See `ThreadRecord`.
    incarnation = IdField(max_length=32)
    last_seq = models.BigIntegerField(default=0)
    message_count = models.BigIntegerField(default=0)
    fence = models.BigIntegerField(default=0)
    leased_until = models.FloatField(default=0)
    cancel_requested = models.BigIntegerField(default=0)
    watched_until = models.FloatField(default=0)
    state = models.CharField(max_length=16, default="new")
    cancel_reason = IdField(max_length=64, null=True)
    renamed = models.IntegerField(default=0)
    inbox_version = models.BigIntegerField(default=0)
    due_at = models.FloatField(null=True)
    head = UnicodeField(null=True)
    #: The title as a JSON string. In `title`, characters that a database refuses are replaced.
    exact_title = UnicodeField(null=True)
    metadata = UnicodeField(null=True)
    compaction = UnicodeField(null=True)
    inbox = UnicodeField(null=True)
    search = UnicodeField(default="")

    class Meta:
        verbose_name = _("conversation")
        verbose_name_plural = _("conversations")
        default_permissions = ("view", "delete")
        permissions = [
            ("decide_conversation", "Can decide what waits for approval"),
            ("take_over_conversation", "Can take over and hand back conversation"),
            ("reply_conversation", "Can reply in conversation"),
            ("stop_conversation", "Can stop conversation"),
        ]
        constraints = _unique("thread", "thread_id") + _unique("incarnation", "incarnation")
        # No index has three ids in it, which could be more bytes than a database allows.
        indexes = [
            models.Index(fields=["updated_at", "thread_id"]),
            models.Index(fields=["state", "updated_at", "thread_id"]),
            models.Index(fields=["tenant_id", "updated_at", "thread_id"]),
            models.Index(fields=["tenant_id", "state", "updated_at", "thread_id"]),
            models.Index(fields=["user_key", "updated_at"]),
            models.Index(fields=["about_key", "updated_at"]),
            models.Index(fields=["content_type", "object_id"]),
            models.Index(fields=["cancel_reason", "updated_at"]),
            models.Index(fields=["leased_until"]),
            models.Index(fields=["due_at"]),
        ]

    def __str__(self) -> str:
        return str(self.title or self.thread_id)

    def save(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse to save, which would overwrite the lease and the state with stale values."""
        raise UsageError(
            "A Conversation cannot be saved. Start one with a turn, and change it with "
            "runtime.update_thread or runtime.reassign."
        )


class Approval(Conversation):
    """A proxy that exists so that the admin's index can list the approvals page."""

    class Meta:
        proxy = True
        verbose_name = _("approval")
        verbose_name_plural = _("approvals")
        default_permissions = ()


class Part(models.Model):
    """A row of a conversation's content."""

    conversation = models.ForeignKey(Conversation, delete_unread, related_name="+", db_index=False)

    class Meta:
        abstract = True
        default_permissions = ()


class Event(Part):
    seq = models.BigIntegerField()
    body = UnicodeField()

    class Meta(Part.Meta):
        constraints = _unique("event", "conversation", "seq")


class Message(Part):
    seq = models.BigIntegerField()
    body = UnicodeField()
    search = UnicodeField()

    class Meta(Part.Meta):
        constraints = _unique("message", "conversation", "seq")


class Task(Part):
    #: Stands in for `name`, which can be longer than a database will index.
    digest = IdField(max_length=64)
    name = UnicodeField()
    body = UnicodeField()
    search = UnicodeField()

    class Meta(Part.Meta):
        constraints = _unique("task", "conversation", "digest")


class Request(Part):
    request_id = _id()
    body = UnicodeField()

    class Meta(Part.Meta):
        constraints = _unique("request", "conversation", "request_id")


class FileChunk(Part):
    digest = _id()
    seq = models.IntegerField()
    body = models.BinaryField()

    class Meta(Part.Meta):
        constraints = _unique("filechunk", "conversation", "digest", "seq")


class Rating(Part):
    message_id = _id()
    value = models.SmallIntegerField()
    #: The comment as JSON text.
    comment = UnicodeField()

    class Meta(Part.Meta):
        constraints = _unique("rating", "conversation", "message_id")
        indexes = [models.Index(fields=["value", "conversation"])]


class SavedResult(models.Model):
    """A finished item of `map(resume=)`."""

    digest = IdField(max_length=64, primary_key=True)
    tenant_id = _id(null=True)
    user_key = _id(null=True)
    saved_at = models.FloatField()
    body = UnicodeField()

    class Meta:
        default_permissions = ()
        indexes = [
            models.Index(fields=["tenant_id", "saved_at"]),
            models.Index(fields=["user_key"]),
        ]


class ModelCall(models.Model):
    """What one call to a model used. It holds no content, and outlives its conversation."""

    tenant_id = _id(_("tenant"), null=True)
    user_key = _id(null=True)
    thread_id = _id(null=True)
    used_at = models.FloatField()
    #: The date in UTC, which a database could not work out without tables of time zones.
    day = models.DateField()
    model = UnicodeField(_("model"))
    cost = models.FloatField(null=True)
    estimated = models.IntegerField(default=0)
    input_tokens = models.BigIntegerField(default=0)
    output_tokens = models.BigIntegerField(default=0)
    cached_tokens = models.BigIntegerField(default=0)
    reasoning_tokens = models.BigIntegerField(default=0)
    cache_write_tokens = models.BigIntegerField(default=0)
    web_searches = models.BigIntegerField(default=0)
    #: The call's own id, or that of a reservation which ran out and which the row stands for.
    call_id = IdField(max_length=128, null=True, unique=True)

    class Meta:
        verbose_name = _("usage")
        verbose_name_plural = _("usage")
        default_permissions = ("view",)
        indexes = [
            models.Index(fields=["tenant_id", "used_at"]),
            models.Index(fields=["user_key", "used_at"]),
            models.Index(fields=["thread_id"]),
            models.Index(fields=["day"]),
        ]


class Total(models.Model):
    """What a tenant, or one of its users, has spent in the current hour, day or month."""

    tenant = _id()
    holder = _id()
    per = models.CharField(max_length=8)
    starts_at = models.FloatField(default=0)
    ends_at = models.FloatField(default=0)
    cost = models.FloatField(default=0)
    tokens = models.BigIntegerField(default=0)
    turns = models.BigIntegerField(default=0)

    class Meta:
        default_permissions = ()
        constraints = _unique("total", "tenant", "holder", "per")


class Reservation(models.Model):
    id = IdField(max_length=128, primary_key=True)
    tenant = _id()
    holder = _id()
    leased_until = models.FloatField()
    cost = models.FloatField()
    tokens = models.BigIntegerField()
    running = models.BigIntegerField()
    estimate = UnicodeField(null=True)

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["tenant"])]


class Imported(models.Model):
    """Something that `manage.py agents import` has copied, and must not copy again."""

    digest = IdField(max_length=64, primary_key=True)
    #: For a conversation, a digest of its state when it was copied.
    version = models.CharField(max_length=64)

    class Meta:
        default_permissions = ()
