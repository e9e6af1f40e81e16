"""What a guardrail removes stays removed, by whichever way a message reaches a conversation."""

import threading
from datetime import timedelta

import pytest

from agents_sync import Agent, Branch, File
from agents_sync.testing import ScriptedModel, call
from support.waiting import PATIENCE

CARD = "4111111111111111"
WAYS = ["invoke", "queue", "steer", "session", "timer", "taken over", "regenerate"]


def mask(text: str) -> str:
    return text.replace(CARD, "[card]")


def router(name, *targets, **options):
    """An agent that hands every turn to the first of its targets."""
    model = ScriptedModel(lambda request: call(request.tools[0].name))
    return Agent(name, model=model, handoffs=targets, **options)


def guarding(shape, model, **guardrails):
    """A runnable whose answer `model` gives, behind the guardrails."""
    plain, guarded = Agent("last", model=model), Agent("last", model=model, **guardrails)
    sorter = Agent("sorter", model=ScriptedModel(lambda request: "go"))

    def member(agent):
        return Branch(sorter, {str: agent}, pass_input=True)

    return {
        "itself": guarded,
        "target": router("first", guarded),
        "between": router("first", router("middle", plain, **guardrails)),
        "member": member(guarded),
        "member's target": member(router("first", plain, **guardrails)),
    }[shape]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("shape", ["itself", "target", "between", "member", "member's target"])
def test_what_an_input_guardrail_removes_never_reaches_the_model_behind_it(runtime, shape, way):
    began, go = threading.Event(), threading.Event()
    replies = iter(["Fine.", [began.set, go, "Hm."]])
    model = ScriptedModel(lambda request: next(replies, "Fine."))
    agent = guarding(shape, model, input_guardrails=[mask]).with_runtime(runtime)
    runtime.register(agent)
    secret = {"thread_id": "t", "attachments": [File(CARD.encode(), name="card.txt")]}

    agent.invoke(CARD, **secret)
    with agent.stream("Wait.", thread_id="t") as session:
        assert began.wait(PATIENCE)
        if way in ("queue", "steer"):
            agent.submit(CARD, if_busy=way, **secret)
        elif way == "session":
            assert session.steer(CARD)
        go.set()
        session.result()
    if way == "timer":
        agent.submit(CARD, after=timedelta(), **secret)
    elif way == "taken over":
        runtime.take_over("t", by="eva")
        agent.submit(CARD, **secret)
        runtime.hand_back("t")
    elif way in ("invoke", "regenerate"):
        agent.invoke(CARD, **secret)
    if way in ("regenerate", "taken over"):
        agent.regenerate("t")
    runtime.sweep()
    agent.invoke("And?", thread_id="t")

    messages = [message for request in model.requests for message in request.messages]
    read = [m.text for m in messages] + [file.text() for m in messages for file in m.files]
    assert [each.text for each in model.requests[-1].messages].count("[card]") == 2
    assert CARD not in "".join(read)


@pytest.mark.parametrize("shape", ["itself", "target", "between", "member", "member's target"])
def test_an_output_guardrail_holds_every_turns_answer(runtime, shape):
    model = ScriptedModel(lambda request: CARD)
    agent = guarding(shape, model, output_guardrails=[mask]).with_runtime(runtime)
    for _ in range(2):
        assert "".join(agent.session("Hi.", thread_id="t").iter_text()) == "[card]"
    assert "".join(agent.regenerate_session("t").iter_text()) == "[card]"
    assert CARD not in repr(runtime.history("t"))
    assert not list(runtime.threads(search=CARD))


def test_an_agent_that_a_handoff_can_go_round_does_not_guard_the_target(runtime):
    last = Agent("last", model=ScriptedModel(lambda request: CARD))
    agent = router("first", last, router("side", last, output_guardrails=[mask]), runtime=runtime)
    assert [agent.invoke("Hi.", thread_id="t") for _ in range(2)] == [CARD, CARD]
