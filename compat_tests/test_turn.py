"""A turn over a real socket, in each provider's protocol."""

import json
import re
import socket
from dataclasses import dataclass

import pytest

from agents_sync import (
    Agent,
    Budget,
    BudgetExceededError,
    Completed,
    ConfigurationError,
    DurableEvent,
    Event,
    Failed,
    InputError,
    ModelCallCompleted,
    Outcome,
    OutputError,
    Price,
    ProviderError,
    ThinkingDelta,
    Token,
    ToolCallArgumentsDelta,
    ToolCallFinished,
    Usage,
)
from support.provider_server import Call, Cut, Finish, HttpError, Think, client_for


@dataclass
class Weather:
    celsius: int


def weather(city: str) -> str:
    """The weather in a city."""
    if city == "Atlantis":
        raise LookupError("sunk")
    return f"7 in {city}"


def names(events):
    return [type(event).__name__ for event in events]


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def test_a_plain_turn(provider_server, protocol):
    provider_server.reply("It is ", "sunny ☀.", Finish(10, 5))
    model = provider_server.client(protocol, price=Price(1e6, 2e6))
    session = Agent("a", model=model).session("Weather?")
    events = list(session.iter_events())
    assert names(events) == [
        "RunStarted",
        "SkillStarted",
        "ModelCallStarted",
        "Token",
        "Token",
        "ModelCallCompleted",
        "SkillCompleted",
        "RunCompleted",
        "Completed",
    ]
    assert [event.text for event in only(Token, events)] == ["It is ", "sunny ☀."]
    assert [event.seq for event in only(DurableEvent, events)] == [1, 2, 3]
    assert {(e.agent_id, e.run_id, e.path) for e in events} == {("a", session.run_id, ())}
    assert (events[-1].output, events[-1].usage) == ("It is sunny ☀.", Usage(10, 5))
    [call] = only(ModelCallCompleted, events)
    assert (call.model, call.attempts, call.estimated_cost) == ("test-model", 1, 20)
    assert [Event.from_json(event.to_json()) for event in events] == events


@pytest.mark.parametrize("streaming", [True, False])
def test_each_call_is_started_given_its_arguments_and_finished_once(
    provider_server, protocol, streaming
):
    calls = Call("weather", '{"city": ', '"Oslo"}'), Call("weather", '{"town"', ': "Rome"}')
    provider_server.reply(Think("Hm."), "Let me look.", *calls)
    provider_server.reply('{"celsius"', ": 7}")
    model = provider_server.client(protocol)
    agent = Agent("a", model=model, tools=[weather], output_type=Weather, streaming=streaming)
    events = list(agent.session("Weather?").iter_events())

    deltas = ["ToolCallArgumentsDelta"] * (2 if streaming and protocol != "ollama" else 1)
    good, bad = only(ToolCallFinished, events)
    for finished, ready in ((good, ["ToolCallReady"]), (bad, [])):
        own = [e for e in events if getattr(e, "call_id", None) == finished.call_id]
        assert names(own) == [
            "ToolCallStarted",
            *deltas,
            *ready,
            "ToolCallFinished",
            "ToolExecuted",
        ]
        written = "".join(e.delta_json for e in only(ToolCallArgumentsDelta, own))
        assert json.loads(written) == finished.arguments
    assert (good.result, good.is_error, bad.is_error) == ("7 in Oslo", False, True)
    assert "7 in Oslo" in json.dumps(provider_server.requests[1].body)
    assert (events[-1].output, events[-1].usage) == (Weather(7), Usage(20, 10))
    texts = [event.text for event in only(Token | ThinkingDelta, events)]
    assert texts == (["Hm.", "Let me look.", '{"celsius"', ": 7}"] if streaming else [])
    assert not re.search(
        "Oslo|Rome|Hm|look", "".join(e.to_json() for e in only(DurableEvent, events))
    )


OSLO = Call("weather", {"city": "Oslo"}, id="call_1")
TURNS = {
    "text": ([["Sunny."]], {}, "Sunny."),
    "text before a call": ([["Let me look.", OSLO], ["Sunny."]], {}, "Sunny."),
    "text cut by the limit": ([["Sun", Finish(length=True)]], {"allow_cut_off": True}, "Sun"),
    "asked again": ([["Mild."], ['{"celsius": 7}']], {"output_type": Weather}, Weather(7)),
    "never valid": ([["Mild."]] * 3, {"output_type": Weather}, OutputError),
    "unknown model": ([[HttpError(404, "No such model.")]], {}, ProviderError),
    "cut short": ([["Sun", OSLO, Cut()]], {}, ProviderError),
    "the tool raises": ([[Call("weather", {"city": "Atlantis"})]], {}, LookupError),
    "calls": ([[OSLO], [OSLO]], {"budget": Budget(max_model_calls=2)}, BudgetExceededError),
    "tools": ([[OSLO]], {"budget": Budget(max_tool_calls=0)}, BudgetExceededError),
    "tokens": ([[OSLO]], {"budget": Budget(max_tokens=14)}, BudgetExceededError),
}


@pytest.mark.parametrize("turn", TURNS)
def test_invoke_equals_a_collected_session(provider_server, protocol, turn):
    replies, options, expected = TURNS[turn]
    for reply in replies * 2:
        provider_server.reply(*reply)
    agent = Agent("a", model=provider_server.client(protocol), tools=[weather], **options)
    session = agent.session("Weather?")
    events = list(session.iter_events())
    [outcome] = only(Outcome, events)
    assert outcome is events[-1]
    if isinstance(expected, type):
        assert names(events[-2:]) == ["RunFailed", "Failed"]
        for run in (session.result, lambda: agent.invoke("Weather?")):
            with pytest.raises(expected) as caught:
                run()
            assert repr(caught.value) == repr(outcome.cause)
    else:
        assert isinstance(outcome, Completed)
        assert outcome.output == session.result() == agent.invoke("Weather?") == expected
    bodies = [json.dumps(request.body) for request in provider_server.requests]
    assert bodies[: len(replies)] == bodies[len(replies) :]


def test_no_tool_runs_from_a_reply_that_was_cut_short(provider_server, protocol):
    provider_server.reply(OSLO, Cut())
    agent = Agent("a", model=provider_server.client(protocol), tools=[weather])
    events = list(agent.session("Weather?").iter_events())
    assert isinstance(events[-1], Failed)
    assert not {"ToolCallReady", "ToolCallFinished", "ToolExecuted"} & set(names(events))


def test_a_server_that_ignores_the_schema_still_gives_a_typed_answer(provider_server, protocol):
    def respond(request):
        sees_schema = "celsius" in json.dumps(request.body["messages"][-1])
        return ['{"celsius": 7}' if sees_schema else "Mild."]

    provider_server.respond = respond
    agent = Agent("a", model=provider_server.client(protocol), output_type=Weather)
    assert agent.invoke("Weather?") == Weather(7)


def test_a_model_is_named_with_the_usual_variables(provider_server, protocol, monkeypatch):
    for name, value in provider_server.environ.items():
        monkeypatch.setenv(name, value)
    provider_server.reply("It is ", "sunny.")
    session = Agent("a", model=f"{protocol}:some:model").session("Weather?")
    assert list(session.iter_text()) == ["It is ", "sunny."]
    [request] = provider_server.requests
    assert (request.protocol, request.body["model"]) == (protocol, "some:model")


@pytest.mark.parametrize("maker", ["openai", "anthropic"])
def test_a_missing_key_is_named_at_construction(maker):
    with pytest.raises(ConfigurationError, match=f"{maker.upper()}_API_KEY"):
        Agent("a", model=f"{maker}:some-model")


def test_a_server_that_is_down_is_named(protocol):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        agent = Agent("a", model=client_for(protocol, f"http://{address}", max_retries=0))
        with pytest.raises(ProviderError, match=address):
            agent.invoke("Weather?")


@pytest.mark.parametrize("query", [" \r\n", None, 7])
def test_a_refusal_is_raised_before_any_event_or_request(provider_server, query):
    agent = Agent("a", model=provider_server.client())
    for run in (agent.session(query).iter_events, lambda: agent.invoke(query)):
        with pytest.raises(InputError):
            run()
    assert provider_server.requests == []
