"""Databases in the second stored format, which every release must be able to go on with."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from agents_sync import (
    Completed,
    HistoryCompacted,
    Runtime,
    ToolExecuted,
    Usage,
)
from support.stored import POSTGRES, answer_all, kinds, texts

FOLDER = Path(__file__).with_name("format_2")
make = SimpleNamespace(**runpy.run_path(str(FOLDER / "make.py")))
FOUND = "order 7 ✓"
STATES = {
    **dict.fromkeys(["files", "compacted", "rewound"], "completed"),
    **dict.fromkeys(["suspended", "composed"], "suspended"),
    **dict.fromkeys(["failed", "refused"], "failed"),
    **dict.fromkeys(["queued", "answered"], "queued"),
    **dict.fromkeys(["stopped", "shut down"], "cancelled"),
    **{state: state for state in ("interrupted", "blocked")},
}


@pytest.fixture(params=["sqlite", POSTGRES])
def shop(request, tmp_path):
    """The agents that wrote the database, on a copy of it. `ran` has the tasks they run now."""
    if request.param == "sqlite":
        url = f"sqlite:///{shutil.copy(FOLDER / 'runs.db', tmp_path)}"
    else:
        import psycopg

        with psycopg.connect(url := request.getfixturevalue("postgres_url")) as connection:
            connection.execute((FOLDER / "runs.sql").read_text())
    with Runtime(url) as runtime:
        ran = []
        yield SimpleNamespace(runtime=runtime, ran=ran, **vars(make.agents(runtime, ran)))


def answerers(runtime, thread_id):
    return {e.answered_by for e in runtime.events(thread_id) if isinstance(e, ToolExecuted)}


def test_every_thread_can_be_listed_and_read(shop):
    runtime = shop.runtime
    statuses = runtime.threads(all_tenants=True)
    assert {each.thread_id: each.state for each in statuses} == STATES
    assert runtime.threads(all_tenants=True, limit=3, before=statuses[1]) == statuses[2:5]
    for status in statuses:
        assert status in runtime.threads(tenant_id=status.tenant_id, state=status.state)
        assert 0 < status.created_at <= status.updated_at
        log = runtime.events(status.thread_id, tenant_id=status.tenant_id)
        assert [event.seq for event in log] == list(range(1, status.last_seq + 1))
        history = runtime.history(status.thread_id, tenant_id=status.tenant_id)
        assert bool(history) == bool(status.title) == (status.state != "blocked")


def test_titles_metadata_and_files_are_kept_and_the_files_sent_again(shop):
    status = shop.runtime.status("files", tenant_id="acme")
    assert (status.title, status.metadata) == ("Größe", make.METADATA)
    assert shop.runtime.status("suspended").title == "pay pay"
    history = shop.runtime.history("files", tenant_id="acme")
    assert (history[0].files, history[2].tool_results[0].files) == ((make.PHOTO,), (make.REPORT,))
    assert shop.reader.invoke("Again.", thread_id="files", tenant_id="acme") == "Read."
    assert list(shop.reader.model.requests[0].messages[:-1]) == history


def test_usage_is_kept_for_deleted_threads_too(shop):
    rows = {(row.tenant_id, row.model): row for row in shop.runtime.usage(all_tenants=True)}
    for tenant_id in ("acme", "gone"):
        assert rows[tenant_id, "vision"].usage == Usage(20, 10)
        assert rows[tenant_id, "vision"].cost == pytest.approx(0.00004)
    assert rows[None, "small"].usage == Usage(10, 5)


def test_a_summary_is_used_and_not_made_again(shop):
    [event] = [e for e in shop.runtime.events("compacted") if isinstance(e, HistoryCompacted)]
    assert event.summarized and len(shop.runtime.history("compacted")) == 8
    assert (shop.talker.invoke("More.", thread_id="compacted"), shop.ran) == ("Yes.", [])
    summary, *rest = shop.talker.model.requests[0].messages
    assert "The gist." in summary.text and len(rest) == 8 - event.left_out + 1


def test_a_rewound_turn_stays_gone_and_the_one_before_is_remembered(shop):
    assert kinds(shop.runtime.events("rewound"))[-1] == "ThreadRewound"
    assert (shop.clerk.invoke("first", thread_id="rewound", request_id="first"), shop.ran) == (
        FOUND,
        [],
    )
    shop.clerk.invoke("other", thread_id="rewound", request_id="second")
    assert texts(shop.runtime.history("rewound"))[::4] == ["first", "other"]
    assert len(shop.runtime.rewind("rewound", 2)) == 8


def test_a_stopped_answer_is_kept_and_a_shutdown_is_continued(shop):
    reasons = [shop.runtime.status(name).cancel_reason for name in ("stopped", "shut down")]
    assert reasons == ["requested", "shutdown"]
    shop.writer.invoke("Go on.", thread_id="stopped")
    answer = shop.runtime.history("stopped")[1]
    assert (answer.text, answer.stopped) == ("Once upon", True)
    shop.writer.invoke("A story.", thread_id="shut down", request_id="r1")
    assert texts(shop.runtime.history("shut down")) == ["A story.", "Once upon a time."]


def test_a_refused_query_is_not_sent_again(shop):
    assert shop.reader.invoke("Look.", thread_id="refused") == "Read."
    assert "refuse" not in texts(shop.reader.model.requests[0].messages)
    assert shop.runtime.history("refused")[0].refused


def test_suspended_failed_and_interrupted_turns_go_on_with_no_task_repeated(shop):
    assert (shop.clerk.recover("interrupted"), shop.ran) == (FOUND, [])
    assert (shop.clerk.recover("failed"), shop.ran) == (FOUND, ["model"])
    assert "ann" in answerers(shop.runtime, "suspended")
    assert answer_all(shop.clerk, "suspended") == "paid 5 to Ada"
    assert texts(shop.runtime.history("suspended"))[3].endswith("paid 4 to Ada")
    assert answer_all(shop.composed, "composed") == ("PAY 9", "paid 5 to Ada")
    assert {task for task in shop.ran if ":" not in task} == {"model"}


def test_a_worker_takes_up_queued_turns_and_answers(shop):
    runtime = shop.runtime
    for runnable in (shop.clerk, shop.reader, shop.writer):
        runtime.register(runnable)
    assert runtime.sweep() == 4
    for name in ("queued", "answered", "interrupted", "shut down"):
        assert runtime.status(name).state == "completed"
    *_, outcome = runtime.follow("queued", "r1")
    assert isinstance(outcome, Completed) and outcome.output == "Read."
    assert shop.reader.model.requests[0].messages[0].files == (make.PHOTO,)
    assert "bob" in answerers(runtime, "answered") and "look" not in shop.ran


@pytest.mark.parametrize("thread_id", ["alone", "member"])
def test_a_turn_keeps_the_skill_that_a_function_chose(tmp_path, thread_id):
    runnables = runpy.run_path(str(FOLDER / "make_skills.py"))["runnables"](lambda input: "sales")
    with Runtime(f"sqlite:///{shutil.copy(FOLDER / 'skills.db', tmp_path)}") as runtime:
        assert answer_all(runnables[thread_id].with_runtime(runtime), thread_id) == "refunds"
