"""A real model, through each of the four protocols that Ollama serves."""

from dataclasses import dataclass
from typing import Literal

import pytest

from agents_sync import (
    Agent,
    Budget,
    Cancelled,
    Completed,
    ModelCallCompleted,
    ProviderError,
    Token,
)
from agents_sync.model import LlmRequest, Message
from support.provider_server import client_for

# The limit covers the download.
pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]

QUESTION = "What is the capital of France?"


@dataclass
class Capital:
    city: Literal["London", "Paris", "Rome"]


@pytest.fixture
def model(small_model, protocol):
    return client_for(protocol, small_model.url, small_model.model, temperature=0, max_tokens=100)


def test_text_streams_and_usage_is_reported(model):
    *events, outcome = Agent("live", model=model).session(QUESTION).iter_events()
    tokens = [event.text for event in events if isinstance(event, Token)]
    (call,) = [event for event in events if isinstance(event, ModelCallCompleted)]
    assert isinstance(outcome, Completed)
    assert "Paris" in outcome.output
    assert len(tokens) > 1
    assert "".join(tokens) == outcome.output
    assert outcome.usage == call.usage
    assert outcome.usage.input_tokens > len(QUESTION.split())
    assert outcome.usage.output_tokens >= len(tokens)


def test_text_without_streaming(model):
    assert "Paris" in Agent("live", model=model, streaming=False).invoke(QUESTION)


@pytest.mark.parametrize("protocol", ["openai", "openai-responses", "ollama"])
def test_typed_output(model):
    assert Agent("live", model=model, output_type=Capital).invoke(QUESTION) == Capital("Paris")


def test_a_cut_reply_is_not_a_normal_stop(small_model, protocol):
    model = client_for(protocol, small_model.url, small_model.model, temperature=0, max_tokens=3)
    assert model.chat(LlmRequest((Message.user("Write a long story."),))).finish_reason == "length"


def test_ollama_refuses_a_conversation_that_it_would_otherwise_truncate(small_model):
    model = client_for("ollama", small_model.url, small_model.model, num_ctx=256)
    history = [Message.user("word " * 600), Message.assistant("Yes.")]
    with pytest.raises(ProviderError, match="num_ctx") as caught:
        model.chat(LlmRequest((*history, Message.user(QUESTION))))
    assert caught.value.kind == "context_overflow"


def test_cancel_ends_the_stream_and_the_client_works_again(model):
    agent = Agent("live", model=model)
    session = agent.session("Write a very long story about a lighthouse.")
    events = []
    for event in session.iter_events(buffer_size=1):  # So the run cannot end before the cancel.
        events.append(event)
        if isinstance(event, Token):
            session.cancel()
    (first,) = [event.text for event in events if isinstance(event, Token)]
    assert isinstance(events[-1], Cancelled)
    assert events[-1].partial_text.startswith(first)
    assert not any(isinstance(event, ModelCallCompleted) for event in events)
    assert "Paris" in agent.invoke(QUESTION)


def test_an_unknown_model_is_named(small_model, protocol):
    agent = Agent("live", model=client_for(protocol, small_model.url, "no-such-model"))
    with pytest.raises(ProviderError, match="no-such-model"):
        agent.invoke(QUESTION)


@dataclass
class Weather:
    city: str
    celsius: int


def test_a_tool_and_then_a_typed_answer(large_model, protocol):
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return f"It is 7 degrees Celsius in {city}."

    model = client_for(protocol, large_model.url, large_model.model, temperature=0, max_tokens=100)
    budget = Budget(max_model_calls=4)
    typed = protocol != "anthropic"  # Ollama holds no reply to a schema in that protocol.
    kind = Weather if typed else str
    agent = Agent("live", model=model, tools=[get_weather], output_type=kind, budget=budget)
    answer = agent.invoke("What is the weather in Oslo?")
    assert answer == Weather("Oslo", 7) if typed else "7" in answer
    assert asked == ["Oslo"]


def test_a_turn_begins_with_the_first_tool_though_ollama_cannot_force_it(large_model, protocol):
    called = []

    def look_up_customer() -> str:
        """Look up who the customer is."""
        called.append("look_up_customer")
        return "The customer is Ingrid."

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        called.append("get_weather")
        return f"It is 7 degrees Celsius in {city}."

    model = client_for(protocol, large_model.url, large_model.model, temperature=0, max_tokens=200)
    tools = [get_weather, look_up_customer]
    agent = Agent("live", model=model, tools=tools, first_tool=look_up_customer)
    assert agent.invoke("What is the weather in Oslo?")
    assert called[0] == "look_up_customer"
