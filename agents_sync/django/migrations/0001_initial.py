import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models

import agents_sync.django.deletion
import agents_sync.django.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("contenttypes", "0002_remove_content_type_name"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Imported",
            fields=[
                (
                    "digest",
                    agents_sync.django.fields.IdField(
                        max_length=64, primary_key=True, serialize=False
                    ),
                ),
                ("version", models.CharField(max_length=64)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Conversation",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "thread_id",
                    agents_sync.django.fields.IdField(
                        max_length=256, verbose_name="conversation ID"
                    ),
                ),
                (
                    "tenant_id",
                    agents_sync.django.fields.IdField(
                        blank=True, max_length=256, null=True, verbose_name="tenant"
                    ),
                ),
                ("title", agents_sync.django.fields.UnicodeField(blank=True, verbose_name="title")),
                ("created_at", models.DateTimeField(verbose_name="started")),
                ("updated_at", models.DateTimeField(verbose_name="last activity")),
                (
                    "user_key",
                    agents_sync.django.fields.IdField(blank=True, max_length=256, null=True),
                ),
                (
                    "about_key",
                    agents_sync.django.fields.IdField(blank=True, max_length=256, null=True),
                ),
                (
                    "object_id",
                    agents_sync.django.fields.IdField(blank=True, max_length=256, null=True),
                ),
                ("incarnation", agents_sync.django.fields.IdField(max_length=32)),
                ("last_seq", models.BigIntegerField(default=0)),
                ("message_count", models.BigIntegerField(default=0)),
                ("fence", models.BigIntegerField(default=0)),
                ("leased_until", models.FloatField(default=0)),
                ("cancel_requested", models.BigIntegerField(default=0)),
                ("watched_until", models.FloatField(default=0)),
                ("state", models.CharField(default="new", max_length=16)),
                ("cancel_reason", agents_sync.django.fields.IdField(max_length=64, null=True)),
                ("renamed", models.IntegerField(default=0)),
                ("inbox_version", models.BigIntegerField(default=0)),
                ("due_at", models.FloatField(null=True)),
                ("head", agents_sync.django.fields.UnicodeField(null=True)),
                ("exact_title", agents_sync.django.fields.UnicodeField(null=True)),
                ("metadata", agents_sync.django.fields.UnicodeField(null=True)),
                ("compaction", agents_sync.django.fields.UnicodeField(null=True)),
                ("inbox", agents_sync.django.fields.UnicodeField(null=True)),
                ("search", agents_sync.django.fields.UnicodeField(default="")),
                (
                    "content_type",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="contenttypes.contenttype",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        null=True,
                        on_delete=agents_sync.django.deletion.cascade_within_database,
                        related_name="agent_conversations",
                        to=settings.AUTH_USER_MODEL,
                        verbose_name="user",
                    ),
                ),
            ],
            options={
                "verbose_name": "conversation",
                "verbose_name_plural": "conversations",
                "permissions": [
                    ("decide_conversation", "Can decide what waits for approval"),
                    ("take_over_conversation", "Can take over and hand back conversation"),
                    ("reply_conversation", "Can reply in conversation"),
                    ("stop_conversation", "Can stop conversation"),
                ],
                "default_permissions": ("view", "delete"),
            },
        ),
        migrations.CreateModel(
            name="Approval",
            fields=[],
            options={
                "verbose_name": "approval",
                "verbose_name_plural": "approvals",
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("agents_sync.conversation",),
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("seq", models.BigIntegerField()),
                ("body", agents_sync.django.fields.UnicodeField()),
                (
                    "conversation",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=agents_sync.django.deletion.delete_unread,
                        related_name="+",
                        to="agents_sync.conversation",
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="FileChunk",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", agents_sync.django.fields.IdField(max_length=256)),
                ("seq", models.IntegerField()),
                ("body", models.BinaryField()),
                (
                    "conversation",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=agents_sync.django.deletion.delete_unread,
                        related_name="+",
                        to="agents_sync.conversation",
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Message",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("seq", models.BigIntegerField()),
                ("body", agents_sync.django.fields.UnicodeField()),
                ("search", agents_sync.django.fields.UnicodeField()),
                (
                    "conversation",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=agents_sync.django.deletion.delete_unread,
                        related_name="+",
                        to="agents_sync.conversation",
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ModelCall",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "tenant_id",
                    agents_sync.django.fields.IdField(
                        blank=True, max_length=256, null=True, verbose_name="tenant"
                    ),
                ),
                (
                    "user_key",
                    agents_sync.django.fields.IdField(blank=True, max_length=256, null=True),
                ),
                (
                    "thread_id",
                    agents_sync.django.fields.IdField(blank=True, max_length=256, null=True),
                ),
                ("used_at", models.FloatField()),
                ("day", models.DateField()),
                ("model", agents_sync.django.fields.UnicodeField(verbose_name="model")),
                ("cost", models.FloatField(null=True)),
                ("estimated", models.IntegerField(default=0)),
                ("input_tokens", models.BigIntegerField(default=0)),
                ("output_tokens", models.BigIntegerField(default=0)),
                ("cached_tokens", models.BigIntegerField(default=0)),
                ("reasoning_tokens", models.BigIntegerField(default=0)),
                ("cache_write_tokens", models.BigIntegerField(default=0)),
                ("web_searches", models.BigIntegerField(default=0)),
                (
                    "call_id",
                    agents_sync.django.fields.IdField(max_length=128, null=True, unique=True),
                ),
            ],
            options={
                "verbose_name": "usage",
                "verbose_name_plural": "usage",
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(
                        fields=["tenant_id", "used_at"], name="agents_sync_tenant__8e0973_idx"
                    ),
                    models.Index(
                        fields=["user_key", "used_at"], name="agents_sync_user_ke_cd0b25_idx"
                    ),
                    models.Index(fields=["thread_id"], name="agents_sync_thread__ab5e82_idx"),
                    models.Index(fields=["day"], name="agents_sync_day_02295d_idx"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Rating",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("message_id", agents_sync.django.fields.IdField(max_length=256)),
                ("value", models.SmallIntegerField()),
                ("comment", agents_sync.django.fields.UnicodeField()),
                (
                    "conversation",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=agents_sync.django.deletion.delete_unread,
                        related_name="+",
                        to="agents_sync.conversation",
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Request",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("request_id", agents_sync.django.fields.IdField(max_length=256)),
                ("body", agents_sync.django.fields.UnicodeField()),
                (
                    "conversation",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=agents_sync.django.deletion.delete_unread,
                        related_name="+",
                        to="agents_sync.conversation",
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Reservation",
            fields=[
                (
                    "id",
                    agents_sync.django.fields.IdField(
                        max_length=128, primary_key=True, serialize=False
                    ),
                ),
                ("tenant", agents_sync.django.fields.IdField(max_length=256)),
                ("holder", agents_sync.django.fields.IdField(max_length=256)),
                ("leased_until", models.FloatField()),
                ("cost", models.FloatField()),
                ("tokens", models.BigIntegerField()),
                ("running", models.BigIntegerField()),
                ("estimate", agents_sync.django.fields.UnicodeField(null=True)),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["tenant"], name="agents_sync_tenant_d21826_idx")],
            },
        ),
        migrations.CreateModel(
            name="SavedResult",
            fields=[
                (
                    "digest",
                    agents_sync.django.fields.IdField(
                        max_length=64, primary_key=True, serialize=False
                    ),
                ),
                (
                    "tenant_id",
                    agents_sync.django.fields.IdField(blank=True, max_length=256, null=True),
                ),
                (
                    "user_key",
                    agents_sync.django.fields.IdField(blank=True, max_length=256, null=True),
                ),
                ("saved_at", models.FloatField()),
                ("body", agents_sync.django.fields.UnicodeField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        fields=["tenant_id", "saved_at"], name="agents_sync_tenant__4c4000_idx"
                    ),
                    models.Index(fields=["user_key"], name="agents_sync_user_ke_c15aa8_idx"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Task",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", agents_sync.django.fields.IdField(max_length=64)),
                ("name", agents_sync.django.fields.UnicodeField()),
                ("body", agents_sync.django.fields.UnicodeField()),
                ("search", agents_sync.django.fields.UnicodeField()),
                (
                    "conversation",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=agents_sync.django.deletion.delete_unread,
                        related_name="+",
                        to="agents_sync.conversation",
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Total",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("tenant", agents_sync.django.fields.IdField(max_length=256)),
                ("holder", agents_sync.django.fields.IdField(max_length=256)),
                ("per", models.CharField(max_length=8)),
                ("starts_at", models.FloatField(default=0)),
                ("ends_at", models.FloatField(default=0)),
                ("cost", models.FloatField(default=0)),
                ("tokens", models.BigIntegerField(default=0)),
                ("turns", models.BigIntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("tenant", "holder", "per"), name="agents_sync_total_key"
                    )
                ],
            },
        ),
        migrations.AddIndex(
            model_name="conversation",
            index=models.Index(
                fields=["updated_at", "thread_id"], name="agents_sync_updated_3af052_idx"
            ),
        ),
        migrations.AddIndex(
            model_name="conversation",
            index=models.Index(
                fields=["state", "updated_at", "thread_id"], name="agents_sync_state_0d788d_idx"
            ),
        ),
        migrations.AddIndex(
            model_name="conversation",
            index=models.Index(
                fields=["tenant_id", "updated_at", "thread_id"],
                name="agents_sync_tenant__c6c336_idx",
            ),
        ),
        migrations.AddIndex(
            model_name="conversation",
            index=models.Index(
                fields=["tenant_id", "state", "updated_at", "thread_id"],
                name="agents_sync_tenant__2bb796_idx",
            ),
        ),
        migrations.AddIndex(
            model_name="conversation",
            index=models.Index(
                fields=["user_key", "updated_at"], name="agents_sync_user_ke_c797dc_idx"
            ),
        ),
        migrations.AddIndex(
            model_name="conversation",
            index=models.Index(
                fields=["about_key", "updated_at"], name="agents_sync_about_k_1567a8_idx"
            ),
        ),
        migrations.AddIndex(
            model_name="conversation",
            index=models.Index(
                fields=["content_type", "object_id"], name="agents_sync_content_583c16_idx"
            ),
        ),
        migrations.AddIndex(
            model_name="conversation",
            index=models.Index(
                fields=["cancel_reason", "updated_at"], name="agents_sync_cancel__f678c1_idx"
            ),
        ),
        migrations.AddIndex(
            model_name="conversation",
            index=models.Index(fields=["leased_until"], name="agents_sync_leased__2a87c5_idx"),
        ),
        migrations.AddIndex(
            model_name="conversation",
            index=models.Index(fields=["due_at"], name="agents_sync_due_at_5fb642_idx"),
        ),
        migrations.AddConstraint(
            model_name="conversation",
            constraint=models.UniqueConstraint(
                fields=("thread_id",), name="agents_sync_thread_key"
            ),
        ),
        migrations.AddConstraint(
            model_name="conversation",
            constraint=models.UniqueConstraint(
                fields=("incarnation",), name="agents_sync_incarnation_key"
            ),
        ),
        migrations.AddConstraint(
            model_name="event",
            constraint=models.UniqueConstraint(
                fields=("conversation", "seq"), name="agents_sync_event_key"
            ),
        ),
        migrations.AddConstraint(
            model_name="filechunk",
            constraint=models.UniqueConstraint(
                fields=("conversation", "digest", "seq"), name="agents_sync_filechunk_key"
            ),
        ),
        migrations.AddConstraint(
            model_name="message",
            constraint=models.UniqueConstraint(
                fields=("conversation", "seq"), name="agents_sync_message_key"
            ),
        ),
        migrations.AddIndex(
            model_name="rating",
            index=models.Index(
                fields=["value", "conversation"], name="agents_sync_value_2a0257_idx"
            ),
        ),
        migrations.AddConstraint(
            model_name="rating",
            constraint=models.UniqueConstraint(
                fields=("conversation", "message_id"), name="agents_sync_rating_key"
            ),
        ),
        migrations.AddConstraint(
            model_name="request",
            constraint=models.UniqueConstraint(
                fields=("conversation", "request_id"), name="agents_sync_request_key"
            ),
        ),
        migrations.AddConstraint(
            model_name="task",
            constraint=models.UniqueConstraint(
                fields=("conversation", "digest"), name="agents_sync_task_key"
            ),
        ),
    ]
