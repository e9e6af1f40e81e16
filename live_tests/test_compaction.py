"""A real model summarises a conversation, and then answers from its summary."""

import pytest

from agents_sync import Agent, Completed, HistoryCompacted, Middleware, Summarize
from agents_sync.model import Message
from support.provider_server import client_for

# The limit covers the download.
pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]

FACT = "Remember this: my dog is called Biscuit."


def test_a_fact_outlives_the_turn_that_was_summarised(large_model):
    sent = []

    class Watch(Middleware):
        def wrap_model(self, ctx, call, call_next):
            sent.append(call.request.messages)
            return call_next(call)

    history = [Message.user(FACT), Message.assistant("Your dog is called Biscuit.")]
    for number in range(2, 12):
        history += [
            Message.user(f"What is the result when {number} is added to {number}?"),
            Message.assistant(f"The result is {2 * number}."),
        ]
    model = client_for("ollama", large_model.url, large_model.model, temperature=0, max_tokens=60)
    agent = Agent("live", model=model, compaction=Summarize(240), middleware=[Watch()])
    *events, outcome = agent.session("What is my dog called?", history=history).iter_events()
    assert isinstance(outcome, Completed), outcome
    [compacted] = [event for event in events if isinstance(event, HistoryCompacted)]
    assert compacted.summarized
    assert compacted.tokens_after < compacted.tokens_before
    summary, *recent = sent[-1]
    assert "Biscuit" in summary.text
    assert not any("Biscuit" in message.text for message in recent)
    assert "Biscuit" in outcome.output
