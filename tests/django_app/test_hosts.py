"""The app's store under real servers, pools and queues."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from support import ROOT
from support.django_app import MARIADB, POSTGRES
from support.waiting import PATIENCE
from support.web import Server

POOL = pytest.param("pool", marks=pytest.mark.postgres)

# The preloading parent uses the store, so that its workers inherit a connection.
APP = """
from site_.{interface} import application
from shop.agents import runtime
from threading import Thread
(thread := Thread(target=runtime.threads)).start(), thread.join()
"""
SIGN_IN = """
    from django.test import Client
    from shop.models import User

    (client := Client()).force_login(ann := User.objects.create_user("ann"))
    print(client.cookies["sessionid"].value, ann.tickets.create().pk)
"""
SERVERS = {
    "wsgi": "-m gunicorn app:application --preload -w 2 --threads 4 -b 127.0.0.1:{port}",
    "asgi": "-m uvicorn app:application --port {port} --lifespan off",
}


@pytest.mark.servers
@pytest.mark.parametrize("kind", [POOL])
@pytest.mark.parametrize("interface", SERVERS)
def test_more_chats_at_once_than_djangos_pool_has_connections(make_project, interface):
    project = make_project()
    (project.folder / "app.py").write_text(APP.format(interface=interface))
    session, ticket = project.python(SIGN_IN).stdout.split()
    cookies = {"sessionid": session, "csrftoken": "a" * 32}

    def chat(number):
        url = f"{server.url}tickets/{ticket}/chat/t{number}/turns"
        options = {"cookies": cookies, "headers": {"X-CSRFToken": "a" * 32}, "timeout": PATIENCE}
        return requests.post(url, json={"input": "count"}, **options).text

    with Server(SERVERS[interface].split(), project.folder, project.env) as server:
        server.wait_until_up()
        with ThreadPoolExecutor(6) as pool:
            streams = list(pool.map(chat, range(12)))
        assert all('"type":"agent.completed"' in each for each in streams), server.log
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(PATIENCE)
        assert "Traceback" not in server.log


@pytest.mark.parametrize("kind", [POSTGRES, MARIADB])
def test_a_turn_survives_the_loss_of_the_stores_connections(make_project):
    make_project().python("""
        from django.db import connection
        from agents_sync import Agent, Runtime
        from agents_sync.testing import ScriptedModel, call

        def drop_the_others() -> int:
            with connection.cursor() as cursor:
                if connection.vendor == "mysql":
                    cursor.execute(
                        "SELECT id FROM information_schema.processlist "
                        "WHERE db = DATABASE() AND id <> CONNECTION_ID()"
                    )
                    return len([cursor.execute("KILL %s", each) for each in cursor.fetchall()])
                cursor.execute(
                    "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                    "WHERE datname = current_database() AND pid <> pg_backend_pid()"
                )
                return len(cursor.fetchall())

        model = ScriptedModel(call("drop_the_others"), "Done.")
        runtime = Runtime("django://default", poll_interval=60)
        agent = Agent("a", model=model, tools=[drop_the_others], runtime=runtime)
        assert agent.invoke("Go", thread_id="t") == "Done."
        assert runtime.history("t")[2].tool_results[0].data > 0
    """)


@pytest.mark.workers
@pytest.mark.parametrize("kind", ["sqlite"])
def test_djangos_tasks_run_a_submitted_turn(make_project):
    project = make_project(
        "INSTALLED_APPS += ['django_tasks_db']\n"
        "TASKS = {'default': {'BACKEND': 'django_tasks_db.DatabaseBackend'}}"
    )
    project.python(
        f"""
        import sys
        from django.core.management import call_command
        from agents_sync.testing import ScriptedModel
        sys.path.append({str(ROOT / "examples/workers")!r})
        from with_django_tasks import runtime, support

        support.submit("Hi", thread_id="t")
        with support.override(model=ScriptedModel("Hello.")):
            call_command("db_worker", "--batch", "--no-startup-delay", "--no-reload")
        assert runtime.status("t").output == "Hello."
        """,
        env={"STORE": "django://default"},
    )
