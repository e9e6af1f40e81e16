"""`CeleryQueue` with no broker, and Django's tasks as a queue."""

import pytest
from celery import Celery
from celery.exceptions import Retry

from agents_sync import ConfigurationError, Runtime, StoreError
from agents_sync.celery import CeleryQueue
from agents_sync.store import MemoryStore
from support import ROOT
from support.processes import run_python
from support.stored import echo, raising


@pytest.fixture
def app():
    with Celery(broker="memory://", set_as_current=False) as app:
        yield app


def served(app, store="memory://", **options):
    agent = echo(Runtime(store, queue=CeleryQueue(app, **options)))
    agent.runtime.register(agent)
    return agent


def test_an_eager_app_runs_the_turn_in_submit(app):
    app.conf.task_always_eager = True
    agent = served(app, store := MemoryStore())
    agent.submit("hello", thread_id="t")
    assert agent.runtime.status("t").output == "re: hello"
    store.claim("t", None, 30, create=False)
    assert app.tasks["agents_sync.work"].delay("t", None).successful()


def test_the_task_follows_the_projects_serializer_but_not_its_time_limits(app):
    app.conf.update(task_serializer="pickle", accept_content=["pickle"])
    app.conf.update(task_soft_time_limit=60, task_time_limit=300)
    served(app)
    task = app.tasks["agents_sync.work"]
    assert task.serializer == "pickle"
    assert 3600 < task.soft_time_limit < task.time_limit


def test_two_runtimes_share_an_app_by_name(app):
    app.conf.task_always_eager = True
    served(app)
    with pytest.raises(ConfigurationError, match="its own name="):
        CeleryQueue(app)
    agent = served(app, name="second")
    agent.submit("hello", thread_id="t")
    assert agent.runtime.status("t").state == "completed"


def test_mistakes_in_setting_up_are_named(app):
    for wrong in (Celery, "redis://127.0.0.1"):
        with pytest.raises(ConfigurationError, match="takes your Celery app"):
            CeleryQueue(wrong)
    queue = CeleryQueue(app)
    with pytest.raises(ConfigurationError, match="has no runtime"):
        app.tasks["agents_sync.sweep"]()
    Runtime("memory://", queue=queue)
    with pytest.raises(ConfigurationError, match="serves one runtime"):
        Runtime("memory://", queue=queue)


def test_a_message_outlasts_a_store_that_is_down(app):
    served(app, store := MemoryStore())
    store.thread = raising(StoreError("down"))
    with pytest.raises(Retry):
        app.tasks["agents_sync.work"]("t", None)


def test_a_message_for_a_thread_that_is_gone_does_nothing(app):
    agent = served(app)
    agent.submit("hello", thread_id="reused", tenant_id="bob")
    for thread_id in ("deleted", "reused"):
        app.tasks["agents_sync.work"](thread_id, "ann")
    assert agent.runtime.status("reused", tenant_id="bob").state == "queued"


@pytest.mark.workers
def test_the_example_for_djangos_tasks(tmp_path, provider_server):
    """A real `db_worker` runs the turn, in another process than the one that submits it."""
    set_up = f"""
        import sys, django
        from django.conf import settings
        from django.core.management import call_command

        sys.path.append({str(ROOT / "examples/workers")!r})
        settings.configure(
            INSTALLED_APPS=["django_tasks_db"],
            DATABASES={{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}}}},
            TASKS={{"default": {{"BACKEND": "django_tasks_db.DatabaseBackend"}}}},
        )
        django.setup()
        from with_django_tasks import runtime, support
    """
    submit = """
        call_command("migrate", verbosity=0)
        support.submit("Hi.", thread_id="t", tenant_id="7")
        print(runtime.status("t", tenant_id="7").state)
    """
    work = """
        call_command("db_worker", "--batch", "--no-startup-delay", "--no-reload", verbosity=0)
        print(runtime.status("t", tenant_id="7").output)
    """
    provider_server.respond = lambda request: ["Hello."]
    options = {"cwd": tmp_path, "env": provider_server.environ | {"MODEL": "ollama:test-model"}}
    assert run_python(set_up + submit, **options).stdout == "queued\n"
    assert run_python(set_up + work, **options).stdout.endswith("Hello.\n")
