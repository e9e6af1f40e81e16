"""A visitor who is refused is shown the application's message, and nothing else of the cause."""

import pytest

from agents_sync import Agent, Block, Limit, Price, Runtime, Usage
from agents_sync.testing import ScriptedModel, call
from agents_sync.web import Refuse

SORRY = "Bitte <später> wieder."


def look() -> str:
    return "Seen."


@pytest.fixture
def limited(stack, store):
    def make(limit, *replies):
        model = ScriptedModel(*replies, usage=Usage(0, 1), price=Price(input=0, output=1e6))
        runtime = stack.enter_context(Runtime(store, limits=[limit], poll_interval=0.01))
        return Agent("a", model=model, tools=[look], runtime=runtime)

    return make


@pytest.mark.parametrize("submit", [False, True])
def test_a_turn_past_a_limit_gets_429_with_its_message(serve, limited, submit):
    agent = limited(Limit(turns=0, per="hour", message=SORRY))
    reply = serve(agent, submit=submit).ask()
    assert (reply.status, reply.json()) == (429, {"error": "limit_reached", "message": SORRY})
    assert 1 <= int(reply.headers["Retry-After"]) <= 3600
    assert not agent.runtime.threads(all_tenants=True)


def test_a_limit_with_no_message_does_not_tell_its_amount(serve, limited):
    site = serve(limited(Limit(cost=0.75, per="day"), "Hi."))
    list(site.ask())
    assert site.ask().json()["message"] == "A usage limit has been reached. Try again later."


def test_a_turn_that_reaches_a_limit_ends_with_its_message(serve, limited, elsewhere):
    site = serve(limited(Limit(cost=1, per="day", message=SORRY), call("look")))
    live = list(site.ask())[-1]
    assert (live["error_type"], live["message"]) == ("LimitExceededError", SORRY)
    elsewhere()
    assert list(site.get("events"))[-1] == live


def test_a_blocks_message_is_shown_and_its_reason_is_not(serve, make_agent, elsewhere):
    def block(text):
        raise Block("SECRET", message=SORRY)

    site = serve(make_agent(input_guardrails=[block]))
    for start in (site.ask, lambda: site.get("events")):
        stream = start()
        assert list(stream)[-1]["message"] == SORRY
        assert "SECRET" not in stream.text
        elsewhere()


def test_authorize_may_refuse_in_its_own_words(serve, make_agent):
    def authorize(request, thread_id):
        raise Refuse(SORRY, status=402)

    reply = serve(make_agent(), authorize=authorize).ask()
    assert (reply.status, reply.json()) == (402, {"error": "refused", "message": SORRY})
