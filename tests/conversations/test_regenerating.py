"""Asking for an answer again, and how each turn's ending shows in the history."""

import threading
from contextlib import suppress
from dataclasses import dataclass

import pytest

from agents_sync import (
    Agent,
    AgentsError,
    Answer,
    Block,
    MovedOnError,
    ProviderError,
    RunContext,
    RunSuspendedError,
    ThreadStateError,
    tool,
)
from agents_sync.store.base import Write
from agents_sync.testing import ScriptedModel, call
from support.stored import texts
from tests.conversations.test_inbox import NOTE, said, scripted, send, suspended

pytest_plugins = ["support.stored"]

DOWN = ProviderError("Down.")


@pytest.mark.parametrize("answer", [Answer.approve, Answer.reject])
def test_a_decided_call_stays_on_record_and_is_not_offered_again(runtime, answer):
    agent = scripted(runtime, call("refund"), "First.", "Second.", "Third.")
    agent.resume("t", [answer(suspended(agent), by="eva")])
    *kept, _ = runtime.history("t")
    assert [agent.regenerate("t"), agent.regenerate_session("t").result()] == ["Second.", "Third."]
    *after, new = runtime.history("t")
    assert ([each.id for each in after], new.text, new.turn) == ([m.id for m in kept], "Third.", 1)
    assert agent.model.requests[-1].messages == agent.model.requests[1].messages
    assert (len(runtime.rewind("t")), runtime.history("t")) == (4, [])


@pytest.mark.parametrize("ending", ["fails", "is stopped", "is blocked", "crashes"])
def test_the_old_answer_stays_unless_the_new_one_completes(runtime, ending):
    def guard(answer):
        if answer == "Darn":
            raise Block("No.")

    def crash():
        lease = runtime._storage.claims.find(runtime._store.thread("t"))
        runtime._store.commit(lease.claim, Write(release=True))

    reply = {
        "fails": ["Half", DOWN],
        "is stopped": ["Half", lambda: runtime.cancel("t", wait=False), threading.Event()],
        "is blocked": "Darn",
        "crashes": [crash, "Lost."],
    }[ending]
    guards = [guard] * (ending == "is blocked")
    agent = scripted(runtime, "Old.", reply, "New.", output_guardrails=guards)
    agent.invoke("One", thread_id="t", attachments=[NOTE])
    before = runtime.history("t")
    with pytest.raises(AgentsError):
        agent.regenerate("t")
    assert (runtime.history("t"), runtime.status("t").title) == (before, "One")
    assert [each.ending for each in runtime.history("t")] == [None, None]
    assert agent.regenerate("t") == "New."
    assert (said(runtime), agent.model.requests[-1].messages[0].files) == (["One", "New."], (NOTE,))


def test_calls_that_a_failed_regeneration_made_stay_on_record_too(runtime):
    agent = scripted(runtime, "Old.", call("refund"), DOWN)
    agent.invoke("One", thread_id="t")
    with pytest.raises(RunSuspendedError) as suspension:
        agent.regenerate("t")
    with pytest.raises(ProviderError):
        agent.resume("t", [Answer.approve(suspension.value.pending[0].id)])
    assert said(runtime) == ["One", "Old.", "Refunded."]


def test_a_regeneration_can_suspend_be_steered_and_run_on_a_worker(runtime):
    steer = lambda: send(agent, "Shorter", "steer")  # noqa: E731
    agent = scripted(runtime, call("look"), "Old.", call("refund"), [steer, "Long."])
    agent.invoke("One", thread_id="t", request_id="first")
    agent.submit_regeneration("t", request_id="again")
    [item] = runtime.work("t").pending
    assert agent.resume("t", [Answer.approve(item.id)]) == "re: Shorter"
    assert said(runtime) == ["One", "Seen.", "Refunded.", "Long.", "Shorter", "re: Shorter"]
    assert agent.regenerate("t", request_id="again") == "re: Shorter"
    assert agent.invoke("One", thread_id="t", request_id="first") == "Old."
    assert len(agent.model.requests) == 5


@dataclass
class Order:
    number: int


@pytest.mark.parametrize("first_try", ["Old.", DOWN], ids=["completed", "failed"])
def test_a_compositions_tools_do_not_run_again(runtime, first_try):
    keys = []

    @tool
    def pay(ctx: RunContext) -> str:
        keys.append(ctx.idempotency_key)
        return "Paid."

    clerk = Agent("clerk", model=ScriptedModel(call("pay"), "Notes"), tools=[pay], input_type=Order)
    writer = Agent("writer", model=ScriptedModel(first_try, DOWN, "New.", "Newer.", "Next."))
    both = (clerk | writer).with_runtime(runtime)
    with suppress(ProviderError):
        both.invoke(Order(7), thread_id="t")
    with pytest.raises(ProviderError):
        both.regenerate("t")
    assert [both.regenerate("t"), both.regenerate("t")] == ["New.", "Newer."]
    assert (len(keys), said(runtime)) == (1, ['{"number": 7}', "Newer."])

    Agent("other", model=ScriptedModel("Hi."), runtime=runtime).invoke("Two", thread_id="t")
    runtime.rewind("t")
    with pytest.raises(ThreadStateError, match="would run again"):
        both.regenerate("t")


def test_a_handoffs_target_answers_again(runtime):
    billing = Agent("billing", model=ScriptedModel("Old.", "New."))
    agent = scripted(runtime, call("transfer_to_billing"), handoffs=[billing])
    agent.invoke("One", thread_id="t")
    assert (agent.regenerate("t"), len(agent.model.requests)) == ("New.", 1)


def test_there_must_be_a_turn_and_it_must_not_wait_for_an_answer(runtime):
    agent = scripted(runtime, call("refund"))
    suspended(agent)
    with pytest.raises(ThreadStateError, match="is suspended"):
        agent.regenerate("t")
    runtime.rewind("t")
    with pytest.raises(ThreadStateError, match="has no turn"):
        agent.regenerate("t")


def test_a_client_that_has_not_seen_the_newest_turn_is_refused(runtime):
    agent = scripted(runtime)
    agent.invoke("One", thread_id="t", last_seen="")
    stale = runtime.history("t")[-1].id
    agent.invoke("Two", thread_id="t", last_seen=stale)
    before = runtime.history("t")
    for request in (
        lambda seen: agent.regenerate("t", last_seen=seen),
        lambda seen: agent.invoke("Edit", thread_id="t", keep_turns=0, last_seen=seen),
    ):
        for seen in (stale, "", "unknown"):
            with pytest.raises(MovedOnError):
                request(seen)
    assert runtime.history("t") == before
    assert agent.regenerate("t", last_seen=before[-1].id) == "re: Two"


def test_a_message_can_decline_what_a_turn_waits_for(runtime):
    agent = scripted(runtime, call("refund"))
    pending = suspended(agent)
    with pytest.raises(ThreadStateError):
        agent.invoke("No", thread_id="t", declines=["other"])
    assert agent.invoke("No", thread_id="t", declines=[pending]) == "re: No"
    [result] = agent.model.requests[-1].messages[2].tool_results
    assert (result.outcome, runtime.history("t")[2].ending) == ("rejected", None)


@pytest.mark.parametrize(
    ("reply", "kept", "ending"),
    [
        (["It is ", DOWN], ["One", "It is "], "failed"),
        (DOWN, ["One"], "failed"),
        (["It is ", "stop"], ["One", "It is "], "stopped"),
        ("Whole.", ["One", "Whole."], None),
    ],
)
def test_the_history_says_how_a_turn_ended_and_keeps_what_was_read(runtime, reply, kept, ending):
    if reply == ["It is ", "stop"]:
        reply = ["It is ", lambda: runtime.cancel("t", wait=False), threading.Event()]
    agent = scripted(runtime, reply)
    with suppress(AgentsError):
        agent.invoke("One", thread_id="t")
    first = runtime.history("t")
    agent.invoke("Two", thread_id="t")
    later = runtime.history("t")
    assert (texts(first), first[-1].ending, first[-1].turn) == (kept, ending, 1)
    assert [each.to_dict() for each in later[:-2]] == [each.to_dict() for each in first]
    assert len({each.id for each in later if each.id and each.time}) == len(later)
