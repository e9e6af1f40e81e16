"""A database in the first stored format, which every release must be able to go on with."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from agents_sync import (
    GuardrailError,
    Runtime,
    TenantMismatchError,
    Usage,
)
from support.stored import answer_all, kinds, texts

FOLDER = Path(__file__).with_name("format_1")
make = SimpleNamespace(**runpy.run_path(str(FOLDER / "make.py")))
FOUND = "order 7 ✓"


@pytest.fixture
def shop(tmp_path):
    """The agents that wrote the file, on a copy of it. `ran` has the tasks that they run now."""
    with Runtime(f"sqlite:///{shutil.copy(FOLDER / 'runs.db', tmp_path)}") as runtime:
        ran = []
        yield SimpleNamespace(runtime=runtime, ran=ran, **vars(make.agents(runtime, ran)))


def test_every_thread_can_be_read(shop):
    statuses = shop.runtime.threads()
    assert {each.thread_id: each.state for each in statuses} == {
        "finished": "completed",
        **{state: state for state in ("failed", "interrupted", "blocked", "cancelled")},
        **dict.fromkeys(["suspended", "composed", "graph", "desk", "boss"], "suspended"),
    }
    for status in statuses:
        log = shop.runtime.events(status.thread_id)
        assert [event.seq for event in log] == list(range(1, status.last_seq + 1))
        assert bool(shop.runtime.history(status.thread_id)) == (status.state != "blocked")


def test_a_finished_thread_is_read_and_continued(shop):
    log, history = shop.runtime.events("finished"), shop.runtime.history("finished")
    turn = ["RunStarted", "ModelCallCompleted", "UserEvent", "ToolExecuted", "ModelCallCompleted"]
    assert kinds(log) == [*turn, "RunCompleted"] * 2
    assert (log[1].usage, log[1].estimated_cost) == (Usage(10, 5), 0.00002)
    assert (log[2].name, log[2].payload) == ("shop.looked", {"order": 7})
    assert (log[3].tool_name, log[3].call_id) == ("look", history[1].tool_calls[0].id)
    assert texts(history) == ["first", "", FOUND, FOUND, "second", "", FOUND, FOUND]
    assert history[3].content[0].provider_data == {"anthropic": {"signature": "abc"}}
    assert shop.clerk.invoke("third", thread_id="finished") == FOUND
    assert list(shop.clerk.model.requests[0].messages[:-1]) == history


def test_requests_and_tenants_are_remembered(shop):
    session = shop.clerk.session("first", thread_id="finished", request_id="r1")
    assert (session.result(), session.usage) == (FOUND, Usage(20, 10, cached_tokens=2))
    typed = shop.sort.invoke("sort", thread_id="typed", tenant_id="acme", request_id="r1")
    assert typed == make.Exchange(7)
    with pytest.raises(TenantMismatchError):
        shop.runtime.status("typed")
    with pytest.raises(GuardrailError, match="'polite' blocked the input"):
        shop.clerk.invoke("rude", thread_id="blocked", request_id="r1")
    assert shop.ran == []


def test_a_half_answered_turn_is_resumed(shop):
    question, approval = shop.runtime.status("suspended").pending
    assert (question.question, approval.arguments) == ("Which account?", {"amount": 5})
    assert answer_all(shop.clerk, "suspended") == "paid 5 to Ada"
    assert texts(shop.runtime.history("suspended"))[3].endswith("paid 4 to Ada")
    assert shop.ran[0] == "2df860961b84c1d166900de2:tool-0-1"
    assert "look" not in shop.ran


def test_unfinished_turns_are_recovered_or_closed(shop):
    assert (shop.clerk.recover("interrupted"), shop.ran) == (FOUND, [])
    assert shop.clerk.invoke("fail", thread_id="failed", request_id="r1") == FOUND
    assert shop.ran == ["model"]
    assert shop.clerk.invoke("next", thread_id="cancelled") == FOUND
    assert texts(shop.runtime.history("cancelled"))[:3] == ["pay", "", FOUND]


@pytest.mark.parametrize(
    ("name", "output", "ran"),
    [
        ("composed", ("PAY 9", "paid 5 to Ada"), ["model"]),
        ("graph", make.Notes(["line", "line", "Ada"]), []),
        ("desk", "paid 5 to Ada", ["model"]),
        ("boss", "paid 5 to Ada", ["model", "boss"]),
    ],
)
def test_a_composition_is_resumed_with_no_task_repeated(shop, name, output, ran):
    assert answer_all(getattr(shop, name), name) == output
    assert [task for task in shop.ran if ":" not in task] == ran
