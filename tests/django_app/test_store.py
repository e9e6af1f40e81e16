"""The suites that every store passes, run on the app's store in each kind of database."""

import re

import pytest

from support.django_app import MARIADB, POSTGRES, PSYCOPG2
from support.processes import ROOT

CONTRACT = ["tests/store/test_contract.py"]
INBOX = ["tests/conversations/test_inbox.py"]
PROCESSES = [
    "compat_tests/test_durable_processes.py",
    "compat_tests/test_durable_inbox.py",
    "tests/limits/test_processes.py",
    "-k",
    "not valid",  # Those are about providers.
]
SQLITE = pytest.param("sqlite", marks=pytest.mark.slow)
PGBOUNCER = pytest.param("pgbouncer", marks=pytest.mark.postgres)


def run_suites(project, paths):
    """Return how many tests passed. Every process that they start sets Django up."""
    (project.folder / "sitecustomize.py").write_text("import django; django.setup()")
    plugins = ["-p", "support.django_app.as_store"]
    done = project.pytest(*plugins, "--tb=short", *paths, cwd=ROOT)
    print(done.stdout)
    return int(re.search(r"(\d+) passed", done.stdout)[1])


@pytest.mark.parametrize("kind", [SQLITE, POSTGRES, PSYCOPG2, MARIADB, PGBOUNCER])
def test_the_contract(make_project):
    assert run_suites(make_project(), CONTRACT) > 60


@pytest.mark.parametrize("kind", [SQLITE, POSTGRES, PSYCOPG2, MARIADB])
def test_the_inbox_and_its_forced_races(make_project):
    assert run_suites(make_project(), INBOX) > 60


@pytest.mark.parametrize("kind", [POSTGRES, MARIADB])
def test_a_slow_commit_is_not_missed_by_a_first_check_and_delays_no_renewal(make_project, kind):
    waits = "MARIADB_WAITS" if kind == "mariadb" else "POSTGRES_WAITS"
    make_project().python(f"""
        import sys
        sys.path.append({str(ROOT)!r})
        from agents_sync.store import open_store
        from support import slow_commits as slow

        with open_store("django://default") as store:
            slow.a_first_check_counts_a_call_that_is_being_committed(store, slow.{waits})
            slow.it_delays_no_other_renewal(store)
    """)


@pytest.mark.parametrize("kind", [POSTGRES, MARIADB])
def test_a_reservation_that_is_renewed_as_it_runs_out_still_counts(make_project):
    make_project().python("""
        import threading
        from agents_sync.django import models
        from agents_sync.django.store.database import Database
        from agents_sync.store import Cap, Reservation, open_store

        def renew():
            models.Reservation.objects.update(leased_until=1e12)

        def select_then_renew(db, model, *args, select=Database.select, **options):
            rows = select(db, model, *args, **options)
            if model is models.Reservation:  # A renewal that began in time commits only now.
                (renewing := threading.Thread(target=renew)).start()
                renewing.join()
            return rows

        with open_store("django://default") as store:
            assert store.reserve(Reservation("first", None, None, -1, running=1), []) == []
            Database.select = select_then_renew
            assert store.reserve(Reservation("next", None, None, 9, running=1), [Cap("running", 1)])
    """)


@pytest.mark.parametrize("kind", [SQLITE])
def test_deleting_a_queued_conversation_sends_for_the_next_in_line(make_project):
    make_project().python("""
        from agents_sync import Agent, Limit, Runtime
        from agents_sync.django.models import Conversation
        from agents_sync.testing import ScriptedModel

        sent = []
        queue = lambda thread_id, tenant_id: sent.append(thread_id)
        with Runtime("django://default", queue=queue, limits=[Limit(running=1)]) as runtime:
            runtime.register(agent := Agent("a", model=ScriptedModel(), runtime=runtime))
            for name in ("first", "second"):
                agent.submit("Hi", thread_id=name)
            assert sent == ["first"]
            Conversation.objects.filter(thread_id="first").delete()
            assert sent == ["first", "second"]
    """)


@pytest.mark.parametrize("kind", [SQLITE, POSTGRES, PSYCOPG2, MARIADB])
def test_crashes_races_and_limits_across_processes(make_project):
    assert run_suites(make_project(), PROCESSES) > 12
