"""The app in projects made by `startproject`. Their own tests are in support/django_app/shop."""

import re

import pytest

from support.django_app import POSTGRES, new_database

ROUTED = """
DATABASE_ROUTERS = ["shop.routing.ChatsApart"]
INSTALLED_APPS.remove("shop.bookmarks")
"""
SLOW_SQLITE = pytest.param("sqlite", marks=pytest.mark.slow)

UNTOUCHED = """
    from django.db import connection
    assert connection.introspection.table_names() == []
"""


def assert_passed(done):
    assert int(re.search(r"Ran (\d+) tests", done.stderr)[1]) > 25
    assert "no issues" in done.stdout + done.stderr
    assert "Exception in thread" not in done.stderr, done.stderr


def test_manage_py_test_passes_in_parallel_and_leaves_the_real_database_alone(make_project):
    project = make_project(migrate=False)
    assert_passed(project.manage("test", "--parallel", 2))
    project.python(UNTOUCHED)


@pytest.mark.parametrize("kind", [SLOW_SQLITE])
def test_a_router_can_keep_conversations_in_a_second_database(make_project, request, tmp_path):
    project = make_project(ROUTED, False, chats=new_database("sqlite", request, tmp_path))
    assert_passed(project.manage("test"))


SHARDED = """
class UsersInEach:
    def db_for_write(self, model, **hints):
        return "%s" if model._meta.app_label == "agents_sync" else None

    db_for_read = db_for_write

    def allow_migrate(self, db, app_label, **hints):
        return db == "%s" if app_label == "agents_sync" else None

DATABASE_ROUTERS = [UsersInEach()]
INSTALLED_APPS.remove("shop.bookmarks")
"""


@pytest.mark.parametrize("kind", [SLOW_SQLITE])
@pytest.mark.parametrize("chats", ["default", "other"])
def test_deleting_a_user_spares_another_databases_user_with_that_key(
    make_project, request, tmp_path, chats
):
    other = new_database("sqlite", request, tmp_path)
    project = make_project(SHARDED % (chats, chats), other=other)
    project.manage("migrate", "--database", "other")
    script = """
        from agents_sync import Agent, Runtime
        from agents_sync.django.models import Conversation
        from agents_sync.testing import ScriptedModel
        from shop.models import User

        runtime = Runtime(f"django://{sys.argv[1]}")
        agent = Agent("a", model=ScriptedModel(lambda request: "Hi"), runtime=runtime)
        ann, cy = (User.objects.create_user(name) for name in ("ann", "cy"))
        User.objects.db_manager("other").create_user("bob", id=ann.pk)
        User.objects.get(pk=cy.pk).save(using="other")  # As a replica would have it.
        for name, tenant, user in [("bob", "b", ann), ("cy1", "a", cy), ("cy2", "b", cy)]:
            agent.invoke("Hello", thread_id=name, tenant_id=tenant, user_id=user)
        User.objects.all().delete()
        assert [each.thread_id for each in Conversation.objects.all()] == ["bob"]
    """
    assert project.python(script, chats).stderr.count("were kept") == 1


@pytest.mark.parametrize("kind", [SLOW_SQLITE])
def test_it_works_without_time_zones(make_project):
    assert_passed(make_project("USE_TZ = False", False).manage("test"))


@pytest.mark.parametrize("kind", [SLOW_SQLITE, POSTGRES])
def test_pytest_django_works(make_project):
    project = make_project(migrate=False)
    assert "3 passed" in project.pytest("shop/tests/for_pytest.py").stdout
    project.python(UNTOUCHED)


@pytest.mark.parametrize("kind", ["sqlite"])
def test_setting_up_needs_no_query_or_thread_and_the_migrations_are_whole(make_project):
    make_project("STATIC_ROOT = BASE_DIR / 'collected'", migrate=False).python("""
        import pathlib, threading
        from django.core.management import call_command
        from django.db.backends.signals import connection_created

        connected = []
        connection_created.connect(lambda **_: connected.append(1), weak=False)
        call_command("check", fail_level="WARNING")
        call_command("collectstatic", interactive=False)
        assert (connected, threading.active_count()) == ([], 1)
        assert pathlib.Path("collected/agents_sync/admin.css").exists()
        call_command("makemigrations", check=True)

        from agents_sync import StoreError
        from shop.agents import runtime
        try:
            runtime.threads()
        except StoreError as error:
            assert "manage.py migrate" in str(error)
        else:
            assert False
    """)


@pytest.mark.parametrize("kind", [SLOW_SQLITE])
def test_the_checks_name_the_usual_mistakes(make_project, request, tmp_path):
    project = make_project(other=new_database("sqlite", request, tmp_path))
    project.python("""
        import pytest
        from django.conf import settings
        from django.core import checks
        from django.test import override_settings
        from agents_sync import ConfigurationError, Runtime, ThreadQueue
        from shop.agents import runtime, support
        from shop.models import User

        def found(**options):
            return {each.id.removeprefix("agents_sync.") for each in checks.run_checks(**options)}

        assert found(databases=["default"]) == set()
        support.invoke("Hi", thread_id="t", about=User.objects.create_user("ann"))
        assert found(databases=["default"]) == {"W004"}
        with Runtime("django://other"), Runtime("django://default", queue=ThreadQueue()):
            assert found(tags=["agents_sync"]) == {"E002", "W003"}
        with pytest.raises(ConfigurationError, match="django://default or django://other"):
            Runtime("django://")
        runtime.close()
        settings.DATABASES["default"]["OPTIONS"].clear()
        with Runtime("sqlite:///old.db"):
            assert found() == {"W001", "W002"}

        from unittest.mock import patch
        from django.db import connections

        with patch.object(connections["default"], "vendor", "oracle"):
            assert found(tags=["agents_sync"]) == {"E001"}

        class Apart:
            def db_for_write(self, model, **hints):
                return "other" if model._meta.app_label == "agents_sync" else None

        with override_settings(DATABASE_ROUTERS=[Apart()]):
            assert found(tags=["agents_sync"]) == {"E003"}
    """)
