"""A real model, through each of the three protocols that Ollama serves."""

from dataclasses import dataclass
from typing import Literal

import pytest

from agents_sync import Agent, Cancelled, Completed, ModelCallCompleted, ProviderError, Token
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


@pytest.mark.parametrize("protocol", ["openai", "ollama"])
def test_typed_output(model):
    assert Agent("live", model=model, output_type=Capital).invoke(QUESTION) == Capital("Paris")


def test_typed_output_where_the_server_enforces_no_schema(large_model):
    # Ollama's /v1/messages ignores the schema, and the small model cannot write JSON unaided.
    model = client_for(
        "anthropic", large_model.url, large_model.model, temperature=0, max_tokens=40
    )
    prompt = 'Reply with JSON alone, in the form {"city": "..."}.'
    agent = Agent("live", model=model, prompt=prompt, output_type=Capital)
    assert agent.invoke(QUESTION) == Capital("Paris")


def test_cancel_ends_the_stream_and_the_client_works_again(model):
    agent = Agent("live", model=model)
    session = agent.session("Write a very long story about a lighthouse.")
    events = []
    for event in session.iter_events():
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
