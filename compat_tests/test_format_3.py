"""Databases in the third stored format, which every release must be able to go on with."""

import runpy
import shutil
import zipfile
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import pytest

from agents_sync import (
    Answer,
    Limit,
    LimitExceededError,
    Runtime,
    TakenOverError,
    TenantMismatchError,
    Usage,
)
from support.stored import POSTGRES, answer_all, texts

FOLDER = Path(__file__).with_name("format_3")
make = SimpleNamespace(**runpy.run_path(str(FOLDER / "make.py")))
ANN, BOB = make.ANN, make.BOB
ANSWER = "It is free [2]."
FOUND = "order 7 ✓"
STATES = {
    **dict.fromkeys(["files", "compacted", "rewound"], "completed"),
    **dict.fromkeys(["cited", "document", "timer", "taken over"], "completed"),
    **dict.fromkeys(["suspended", "composed", "waiting", "expired"], "suspended"),
    **dict.fromkeys(["failed", "refused", "cut off"], "failed"),
    **dict.fromkeys(["queued", "answered"], "queued"),
    **dict.fromkeys(["stopped", "shut down"], "cancelled"),
    **{state: state for state in ("interrupted", "blocked")},
}


@pytest.fixture(params=["sqlite", POSTGRES])
def url(request, tmp_path):
    """The URL of a copy of the saved database."""
    if request.param == "sqlite":
        return f"sqlite:///{shutil.copy(FOLDER / 'runs.db', tmp_path)}"
    import psycopg

    with psycopg.connect(url := request.getfixturevalue("postgres_url")) as connection:
        connection.execute((FOLDER / "runs.sql").read_text())
    return url


@pytest.fixture
def shop(url):
    """The agents that wrote the database. `ran` has the tasks that they run now."""
    with Runtime(url) as runtime:
        ran = []
        agents = vars(make.format_2.agents(runtime, ran)) | vars(make.agents(runtime, ran))
        for name in ("clerk", "reader", "writer", "desk"):
            runtime.register(agents[name])
        yield SimpleNamespace(runtime=runtime, ran=ran, **agents)


def ids(statuses):
    return {each.thread_id for each in statuses}


def test_every_conversation_can_be_listed_and_read(shop):
    statuses = shop.runtime.threads(all_tenants=True)
    assert {each.thread_id: each.state for each in statuses} == STATES
    for status in statuses:
        log = shop.runtime.events(status.thread_id, tenant_id=status.tenant_id)
        assert [event.seq for event in log] == list(range(1, status.last_seq + 1))
        history = shop.runtime.history(status.thread_id, tenant_id=status.tenant_id)
        assert bool(history) == bool(status.title) == (status.state != "blocked")
        assert len({each.id for each in history}) == len(history)
        assert all(each.id and each.time and each.turn for each in history)


def test_conversations_are_found_by_user_subject_words_and_rating(shop):
    runtime = shop.runtime
    assert ids(runtime.threads(**BOB)) == {"document", "cut off", "taken over"}
    assert ids(runtime.threads(about="order:7", **ANN)) == {"cited"}
    assert ids(runtime.threads(search="EVA", tenant_id="shop")) == {"taken over"}
    assert ids(runtime.threads(search="GRÖSSE", tenant_id="acme")) == {"files"}
    assert ids(runtime.threads(rating=-1, tenant_id="shop")) == {"cited"}
    with pytest.raises(TenantMismatchError):
        runtime.history("cited", **BOB)


def test_an_answer_keeps_its_rating_and_its_sources_keep_their_numbers(shop):
    answer = shop.runtime.history("cited", **ANN)[-1]
    assert (answer.rating, answer.rating_comment) == (-1, "Zu kurz.")
    [source] = answer.sources
    assert (source.number, source.title, source.text) == (2, "Rückgabe", "Free for 30 days.")
    session = shop.desk.session("Are you sure?", thread_id="cited", **ANN)
    assert (session.result(), list(session.sources), shop.ran) == (ANSWER, [source], [])


def test_a_document_keeps_its_original_and_its_text(shop):
    shop.desk.invoke("Again.", thread_id="document", **BOB)
    [file] = shop.runtime.history("document", **BOB)[0].files
    assert file.name == "prices.xlsx"
    assert "xl/workbook.xml" in zipfile.ZipFile(BytesIO(file.data)).namelist()
    [sent] = shop.desk.model.requests[0].messages[0].files
    assert "| kettle | 25 |" in sent.text()


def test_a_cut_off_answer_stays_marked(shop):
    assert shop.desk.invoke("Go on.", thread_id="cut off", **BOB) == ANSWER
    _, cut, _, whole = shop.runtime.history("cut off", **BOB)
    assert (cut.text, cut.ending, cut.turn) == ("Once upon", "cut_off", 1)
    assert (whole.ending, whole.turn) == (None, 2)


def test_an_approval_in_time_runs_its_tool_and_the_queued_message_follows(shop):
    runtime = shop.runtime
    status = runtime.status("waiting", **ANN)
    [approval], (queued, timer) = status.pending, status.inbox
    far = pytest.approx(status.created_at + make.CENTURIES.total_seconds(), abs=60)
    assert (queued.text, approval.expires_at, timer.due) == ("And this?", far, far)

    assert shop.desk.resume("waiting", [Answer.approve(approval.id)], **ANN) == ANSWER
    assert shop.ran == ["refund"]
    runtime.sweep()
    *_, query, answer = runtime.history("waiting", **ANN)
    assert (query.text, query.files, answer.text) == ("And this?", (make.format_2.PHOTO,), ANSWER)
    assert runtime.status("waiting", **ANN).inbox == (timer,)
    assert runtime.withdraw("waiting", "far", **ANN)


def test_a_sweep_takes_up_what_is_due_and_leaves_the_rest(shop):
    runtime = shop.runtime
    assert [each.timed for each in runtime.status("timer", **ANN).inbox] == [True]
    runtime.sweep()
    done = ["queued", "answered", "interrupted", "shut down", "expired"]
    states = {each.thread_id: each.state for each in runtime.threads(all_tenants=True)}
    assert states == STATES | dict.fromkeys(done, "completed")
    [result] = runtime.history("expired", **ANN)[2].tool_results
    assert result.is_error and "hold" not in shop.ran
    *_, timer, answer = runtime.history("timer", **ANN)
    assert (timer.text, timer.hidden, answer.text) == ("Check again.", True, ANSWER)
    assert len(runtime.status("waiting", **ANN).inbox) == 2
    assert runtime.sweep() == 0


def test_a_take_over_holds_until_it_is_handed_back(shop):
    assert shop.runtime.status("taken over", **BOB).taken_over_by == "eva"
    with pytest.raises(TakenOverError):
        shop.desk.invoke("Hello?", thread_id="taken over", **BOB)
    shop.runtime.hand_back("taken over", **BOB)
    assert shop.desk.invoke("Hello?", thread_id="taken over", **BOB) == ANSWER
    said = [(each.text, each.by) for each in shop.runtime.history("taken over", **BOB)[2:5]]
    assert said == [("This is Eva.", "eva"), ("Thank you.", None), ("Hello?", None)]
    assert "This is Eva." in "".join(texts(shop.desk.model.requests[0].messages))


def test_the_ledger_has_each_users_calls(shop):
    rows = shop.runtime.usage(tenant_id="shop", by=["user"])
    calls = {("ann", "desk"): 5, ("ann", "label"): 2, ("bob", "desk"): 3}
    assert {(row.user_id, row.model): row.usage for row in rows} == {
        key: Usage(10 * count, 5 * count) for key, count in calls.items()
    }
    assert sum(row.cost for row in rows) == pytest.approx(0.0002)
    [row] = shop.runtime.usage(tenant_id="shop", thread_id="cited")
    assert row.usage == Usage(20, 10)


def test_limits_go_on_counting(url):
    # A call costs 0.00002, so the cap is soon reached, in the month of the writing or a later one.
    with Runtime(url, limits=[Limit(cost=0.00025, per="month"), Limit(running=1)]) as runtime:
        desk = make.agents(runtime, []).desk
        assert desk.invoke("Hello.", **ANN) == ANSWER
        with pytest.raises(LimitExceededError):
            for _ in range(30):
                desk.invoke("Hello.", **ANN)


def test_a_map_runs_only_the_rows_that_were_not_saved(shop):
    rows = shop.label.map([*make.ROWS, "pan"], resume="night", **ANN)
    assert [outcome.output for _, outcome in rows] == ["KETTLE", "GRÖSSE", "PAN"]
    assert shop.ran == ["pan"]


def test_unfinished_turns_go_on_with_no_task_repeated(shop):
    assert (shop.clerk.recover("interrupted"), shop.ran) == (FOUND, [])
    assert (shop.clerk.recover("failed"), shop.ran) == (FOUND, ["model"])
    assert answer_all(shop.clerk, "suspended") == "paid 5 to Ada"
    assert answer_all(shop.composed, "composed") == ("PAY 9", "paid 5 to Ada")
    assert {task for task in shop.ran if ":" not in task} == {"model"}


def test_a_summary_and_a_finished_request_are_not_made_again(shop):
    assert shop.clerk.invoke("first", thread_id="rewound", request_id="first") == FOUND
    assert (shop.talker.invoke("More.", thread_id="compacted"), shop.ran) == ("Yes.", [])
    assert "The gist." in shop.talker.model.requests[0].messages[0].text
