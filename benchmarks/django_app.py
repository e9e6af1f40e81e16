"""Check the Django app on PostgreSQL: python benchmarks/django_app.py [--small] [--postgres URL]

A stored turn with one tool call may take at most 2.5 times as long as on `PostgresStore`, in the
same server. Each of the admin's lists must be rendered within half a second among 100,000
conversations. Those are copies of 100 real ones, spread over 90 days, 1,000 users and 10 tenants.
The two sides of each row alternate, and each figure is a median of wall times.
"""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import django
import psycopg
import servers
from django.conf import settings
from django.core.management import call_command
from django.db import connections
from limits import compared, turn
from report import number, table
from store_scaling import row

from agents_sync import Agent, Price, RunSuspendedError, Runtime, Usage, tool
from agents_sync.testing import ScriptedModel, call
from support.django_app import postgres_settings

REAL = 100
ALIASES = ("default", "many")
QUESTION = "Where is the parcel that I ordered last week? It has still not arrived."
ANSWER = "It left our warehouse on Monday, and should be with you tomorrow. " * 4
urlpatterns = []


class Router:
    """Sends every query to the database that is being measured."""

    alias = "default"

    def db_for_write(self, model, **hints):
        return Router.alias

    db_for_read = db_for_write


def set_up(url):
    """A project with the admin, and with a schema for each of `ALIASES`."""
    with psycopg.connect(url) as connection:
        for alias in ALIASES:
            connection.execute(f"CREATE SCHEMA app_{alias}")
    contrib = ["admin", "auth", "contenttypes", "sessions", "messages"]
    processors = ["template.context_processors.request", "contrib.auth.context_processors.auth"]
    settings.configure(
        SECRET_KEY="benchmark",
        ALLOWED_HOSTS=["testserver"],
        ROOT_URLCONF=__name__,
        STATIC_URL="/static/",
        INSTALLED_APPS=[*(f"django.contrib.{name}" for name in contrib), "agents_sync.django"],
        DATABASES={a: postgres_settings(url, options=f"-csearch_path=app_{a}") for a in ALIASES},
        DATABASE_ROUTERS=[Router()],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            "django.contrib.messages.middleware.MessageMiddleware",
        ],
        TEMPLATES=[
            {
                "BACKEND": "django.template.backends.django.DjangoTemplates",
                "APP_DIRS": True,
                "OPTIONS": {"context_processors": [f"django.{name}" for name in processors]},
            }
        ],
    )
    django.setup()
    from django.contrib import admin
    from django.urls import path

    from agents_sync.django.admin import ConversationAdmin, register

    class OwnTenants(ConversationAdmin):
        def get_tenants(self, request):
            return None if request.user.is_superuser else ["tenant-1", "tenant-2", "tenant-3"]

    register(admin.site, OwnTenants)
    urlpatterns.append(path("admin/", admin.site.urls))


def converse(runtime):
    """Of 100 conversations, 2 wait for approval, 1 is taken over and 10 are rated."""

    def reply(request):
        last = request.messages[-1]
        return ANSWER if last.tool_results else call("refund" if "refund" in last.text else "look")

    look = tool(lambda: "Seen.", name="look")
    refund = tool(lambda: "Refunded.", name="refund", needs_approval=True)
    model = ScriptedModel(reply, usage=Usage(100, 10), price=Price(input=1, output=5))
    agent = Agent("a", model=model, tools=[look, refund], runtime=runtime)
    for n in range(REAL):
        try:
            agent.invoke("Please refund it." if n < 2 else QUESTION, thread_id=str(n))
        except RunSuspendedError:
            continue
        if n == 2:
            runtime.take_over(str(n), by="eva")
        elif n <= 12:
            runtime.rate(str(n), runtime.history(str(n))[-1].id, 1 if n > 4 else -1)


def multiply(alias, size):
    """Copy the real conversations in SQL, since 100,000 turns would take half an hour."""
    from agents_sync.django import models

    copies, age = size // REAL, f"n * {90 * 86400 // (size // REAL)}"
    owner = {
        "thread_id": "thread_id || '-' || n",
        "tenant_id": "'tenant-' || n % 10",
        "user_key": "'user-' || (n + thread_id::int * 10) % 1000",
    }
    earlier = f"- {age} * interval '1 second'"
    part = {"conversation_id": f"conversation_id + n * {REAL}"}
    changes = {
        models.Conversation: owner
        | {"id": f"id + n * {REAL}", "incarnation": "md5(incarnation || n)"}
        | {name: f"{name} {earlier}" for name in ("created_at", "updated_at")},
        models.ModelCall: owner
        | {"call_id": "call_id || n", "used_at": f"used_at - {age}", "day": f"day {earlier}"},
        **dict.fromkeys([models.Message, models.Task, models.Rating], part),
    }
    with connections[alias].cursor() as cursor:
        for model, changed in changes.items():
            same = {each.column: each.column for each in model._meta.fields if not each.primary_key}
            values, name = same | changed, model._meta.db_table
            cursor.execute(
                f"INSERT INTO {name} ({', '.join(values)}) SELECT {', '.join(values.values())} "
                f"FROM {name}, generate_series(1, {copies - 1}) n ORDER BY n DESC"
            )
        cursor.execute("VACUUM ANALYZE")
    assert models.Conversation.objects.count() == size


def signed_in(name):
    from django.contrib.auth.models import Permission, User
    from django.test import Client

    user = User.objects.create_user(name, is_staff=True, is_superuser=name == "superuser")
    user.user_permissions.set(Permission.objects.filter(content_type__app_label="agents_sync"))
    client = Client()
    client.force_login(user)
    return client


def pages():
    """Each list's name, its URL and its query."""
    from agents_sync.django.admin.display import STATES

    week = datetime.now(UTC) - timedelta(days=7)
    queries = {
        "conversations": {},
        "page 5": {"p": 5},
        "a tenant": {"tenant_id": "tenant-1"},
        "the past 7 days": {"updated_at__gte": str(week)},
        **{f"state {state}": {"is": state} for state in STATES},
        **{f"rated {value}": {"rated": value} for value in ("up", "down")},
        "search, common words": {"q": "parcel warehouse"},
        "search, a user": {"q": "user-1"},
        "search in vain": {"q": "absent"},
        "search, one word in vain": {"q": "parcel warehouse absent"},
    }
    yield from ((name, "conversation", query) for name, query in queries.items())
    yield "approvals", "approval", {}
    yield from ((f"usage, {days} days", "modelcall", {"days": days}) for days in (30, 90))


def lists(who, clients, tries):
    def seconds(alias, model, query):
        Router.alias, began = alias, time.perf_counter()
        response = clients[alias].get(f"/admin/agents_sync/{model}/", query)
        if response.status_code != 200:
            raise RuntimeError(f"The list of {model} gave {response.status_code} for {query}.")
        return time.perf_counter() - began

    for name, *page in pages():
        times = [[seconds(alias, *page) for alias in ALIASES] for _ in range(tries)]
        few, many = map(statistics.median, zip(*times, strict=True))
        figures = f"{number(few * 1e3)} → {number(many * 1e3)} ms"
        yield row(f"{who}: {name}", figures, many, 0.5, " s")


def measure(url, small):
    set_up(url)
    clients = {"superuser": {}, "staff": {}}
    for alias, size in zip(ALIASES, (1000, 2000 if small else 100_000), strict=True):
        Router.alias = alias
        call_command("migrate", database=alias, verbosity=0)
        with Runtime(f"django://{alias}") as runtime:
            converse(runtime)
        multiply(alias, size)
        for who in clients:
            clients[who][alias] = signed_in(who)
    for who in clients:
        yield from lists(who, clients[who], 1 if small else 5)
    with Runtime(url) as plain, Runtime("django://many") as app:
        turns = turn(plain, "acme"), turn(app, "acme")
        yield compared(
            "a stored turn, on PostgresStore and the app", *turns, 1 if small else 11, 2.5
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="fewer conversations and rounds")
    parser.add_argument("--postgres", metavar="URL", help="an empty database")
    args = parser.parse_args()
    with ExitStack() as stack:
        url = args.postgres or stack.enter_context(servers.running())[0].url()
        rows = [["Work", "Figures", "Measured", "Aim", "Verdict"], *measure(url, args.small)]
    print(table(rows))
    return any(each[-1] == "missed" for each in rows)


if __name__ == "__main__":
    sys.exit(main())
