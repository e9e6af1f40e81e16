"""`manage.py agents`."""

import shutil

import pytest

from support.django_app import MARIADB
from support.processes import ROOT

SQLITE = pytest.param("sqlite", marks=pytest.mark.slow)
POSTGRES = pytest.param("psycopg", marks=pytest.mark.postgres)

PRELUDE = """
        import io, pytest, runpy, sys, time
        from datetime import timedelta
        from django.core.management import CommandError, call_command
        from agents_sync import *
        from agents_sync.django.models import Conversation
        from shop.agents import runtime, support
        from shop.models import User

        def agents(*arguments):
            call_command("agents", *arguments, stdout=(out := io.StringIO()))
            return out.getvalue()
"""

SAME = """
        def everything(runtime):
            found = runtime.threads(all_tenants=True)
            return runtime.usage(all_tenants=True, by=["user", "thread", "day"]), {
                each.thread_id: (
                    {**vars(each), "output": each.output, "created_at": round(each.created_at, 3),
                     "updated_at": round(each.updated_at, 3)},
                    runtime.history(each.thread_id, tenant_id=each.tenant_id),
                    runtime.events(each.thread_id, tenant_id=each.tenant_id),
                )
                for each in found
            }

        url, folder = sys.argv[1:]
        before = open(url[10:], "rb").read() if url.startswith("sqlite") else None
        said = agents("import", url)
        assert before is None or open(url[10:], "rb").read() == before
        assert "Imported 0 conversations and 0 model calls" in agents("import", url)
        with Runtime(url) as old:
            usage, conversations = everything(old)
        assert f"Imported {len(conversations)} conversations" in said and len(conversations) > 5
        new_usage, new = everything(runtime)
        assert new == conversations
        assert [(row.usage, row.day) for row in new_usage] == [(r.usage, r.day) for r in usage]
        assert "Imported 0 conversations and 0 model calls" in agents("import", url)

        if folder.endswith("2"):
            plain = Runtime("django://default")
            made = runpy.run_path(f"{folder}/make.py")["agents"](plain, [])
            for runnable in vars(made).values():
                if isinstance(runnable, Runnable) and runnable.name not in plain._queue.registered:
                    plain.register(runnable)
            assert plain.work("queued").state == plain.work("answered").state == "completed"
"""


@pytest.mark.parametrize(
    ("kind", "saved"),
    [
        pytest.param("sqlite", "format_1/released", marks=SQLITE.marks),
        pytest.param("sqlite", "format_2/runs", marks=SQLITE.marks),
        pytest.param("sqlite", "format_3/runs", marks=SQLITE.marks),
        pytest.param("psycopg", "format_2/runs", marks=POSTGRES.marks),
        pytest.param("mariadb", "format_2/runs", marks=MARIADB.marks),
    ],
)
def test_a_released_store_is_imported_whole_and_once(kind, saved, make_project, request, tmp_path):
    saved = ROOT / "compat_tests" / saved
    if kind == "psycopg":  # The old tables are in the project's own database.
        import psycopg

        with psycopg.connect(url := request.getfixturevalue("postgres_url")) as connection:
            connection.execute(saved.with_suffix(".sql").read_text())
    else:
        url = f"sqlite:///{shutil.copy(saved.with_suffix('.db'), tmp_path)}"
    make_project().python(PRELUDE + SAME, url, saved.parent)


@pytest.mark.parametrize("kind", [SQLITE])
def test_a_later_import_copies_what_is_new_and_overwrites_nothing(make_project):
    project = make_project()
    (project.folder / "moving.py").write_text(
        "from agents_sync.web import Owner\nfrom shop.models import User\n"
        "def assign(status):\n    return Owner(1, User.objects.get(username=status.tenant_id))"
    )
    code = """
        ann = User.objects.create_user("ann")
        old = support.with_runtime(Runtime("sqlite:///old.db"))
        for name in "grows", "deleted", "both":
            old.invoke("Hi", thread_id=name, tenant_id="ann")
        answer = old.runtime.history("grows", tenant_id="ann")[-1]
        old.runtime.rate("grows", answer.id, -1, "No.", tenant_id="ann")
        later = {"after": timedelta(days=1), "attachments": [File(b"x", "text/plain")]}
        old.submit("Later", thread_id="grows", tenant_id="ann", **later)
        list(old.map(["One"], resume="night", tenant_id="ann"))
        command = ["import", "sqlite:///old.db", "--assign", "moving.assign"]
        assert "3 conversations and 4 model calls" in agents(*command)
        assert ann.agent_conversations.count() == 3
        assert runtime.usage(tenant_id="1", user_id=ann)[0].cost == pytest.approx(4 * 0.007)
        from agents_sync.django.models import FileChunk, SavedResult
        assert (FileChunk.objects.count(), SavedResult.objects.count()) == (1, 2)  # With its job.

        pk = Conversation.objects.get(thread_id="grows").pk
        runtime.delete_thread("deleted", tenant_id="1")
        support.invoke("Here", thread_id="both", tenant_id="1")
        assert "Imported 0 conversations" in agents(*command)
        for name in "grows", "both":
            old.invoke("There", thread_id=name, tenant_id="ann")
        with pytest.raises(CommandError, match="1 conversation left out"):
            agents(*command)
        grown, both = (runtime.history(name, tenant_id="1") for name in ("grows", "both"))
        assert (grown[1].rating_comment, grown[2].text, both[2].text) == ("No.", "There", "Here")
        assert runtime.status("grows", tenant_id="1").inbox[0].text == "Later"
        assert Conversation.objects.get(thread_id="grows").pk == pk
        assert Conversation.objects.count() == 2
    """
    assert "'both' was left out: it has gone on both" in project.python(PRELUDE + code).stderr


@pytest.mark.parametrize("kind", [SQLITE])
def test_an_import_that_was_cut_short_goes_on_and_undoes_no_rating_or_move(make_project):
    code = """
        from unittest.mock import patch
        from agents_sync.django.store import content

        def rate(runtime, name):
            runtime.rate(name, runtime.history(name)[1].id, 1)

        old = support.with_runtime(Runtime("sqlite:///old.db"))
        for name in "moved", "rated_here", "rated_there":
            old.invoke("Hi", thread_id=name)
        with patch.object(content, "_set_tasks", side_effect=[None, SystemExit]):
            with pytest.raises(SystemExit):
                agents("import", "sqlite:///old.db")
        assert "2 conversations and 3 model calls" in agents("import", "sqlite:///old.db")

        runtime.reassign("moved", to_user="ann")
        rate(runtime, "rated_here"), rate(old.runtime, "rated_there")
        for name in "moved", "rated_here":
            old.invoke("There", thread_id=name)
        with pytest.raises(CommandError, match="2 conversations left out"):
            agents("import", "sqlite:///old.db")
        assert runtime.status("moved").user_id == "ann"
        assert len(runtime.threads(rating=1)) == 2
    """
    make_project().python(PRELUDE + code)


@pytest.mark.parametrize("kind", [SQLITE])
def test_the_commands_use_the_projects_store(make_project):
    project = make_project()
    code = """
        support.submit("Hello there", thread_id="t1")
        assert agents("sweep") == "Found 1 turn to run.\\n"
        assert "t1" in agents("threads") and "t1" in agents("threads", "list", "--search", "hello")
        assert "You said: Hello there" in agents("threads", "show", "t1")
        assert "support" in agents("log", "t1")
        with pytest.raises(CommandError, match="no thread 't2'"):
            agents("threads", "delete", "t2")
    """
    project.python(PRELUDE + code)
    run = ["run", "--agent", "shop.agents:support", "--thread", "t2", "Hi"]
    assert project.manage("agents", *run).stdout.strip() == "You said: Hi"
    assert project.manage("agents", "submit", *run[1:], "--request-id", "r").stdout == "r\n"
    assert project.manage("agents", "sweep").stdout == "Found 1 turn to run.\n"
    assert "sweep" in project.manage("agents", "--help").stdout
