"""A long conversation's messages are parsed once, and what is kept of them is never stale."""

import gc
import weakref

import pytest

from agents_sync import Agent, File, Runtime
from agents_sync.conversations import parsed
from agents_sync.testing import ScriptedModel

TURNS = 20


@pytest.fixture
def agent(tmp_path):
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        yield Agent("a", model=ScriptedModel(lambda request: "Yes."), runtime=runtime)


def sent(agent, text, thread_id="t", **options):
    agent.invoke(text, thread_id=thread_id, **options)
    return agent.model.requests[-1].messages


def talk(agent, thread_id="t"):
    return [sent(agent, f"Query {number}", thread_id) for number in range(TURNS)][-1]


def test_a_turn_reuses_the_messages_that_the_last_one_parsed(agent):
    assert talk(agent)[0] is sent(agent, "More")[0]


def test_what_another_process_replaces_is_not_sent_or_kept(agent, tmp_path):
    erased = weakref.ref(talk(agent)[-3])
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as other:
        other.rewind("t", 2)
        for text in ("Other", "Words"):
            agent.with_runtime(other).invoke(text, thread_id="t")
    agent.model.requests.clear()
    queries = [each.text for each in sent(agent, "More") if each.role == "user"]
    assert queries[-4:] == [f"Query {TURNS - 3}", "Other", "Words", "More"]
    gc.collect()
    assert erased() is None


def test_a_file_is_read_by_each_turn_for_itself(agent):
    sent(agent, "Read", attachments=[File(b"Note", "text/plain", "note.txt")])
    before, after = talk(agent)[0].files[0], sent(agent, "More")[0].files[0]
    assert (after.data, after is before) == (b"Note", False)


@pytest.mark.parametrize("why", ["deleted", "crowded out"])
def test_a_history_is_let_go(agent, monkeypatch, why):
    monkeypatch.setattr(parsed, "_MOST_CHARACTERS", 9000)
    first = weakref.ref(talk(agent)[0])
    agent.model.requests.clear()
    gc.collect()
    assert first() is not None
    if why == "deleted":
        agent.runtime.delete_thread("t")
    else:
        talk(agent, "other")
    gc.collect()
    assert first() is None
