"""Which model an agent calls, and what a refusal does."""

import copy

import pytest

from agents_sync import (
    Agent,
    ConfigurationError,
    Fallback,
    OutputError,
    ProviderError,
    Retry,
    Skill,
    ToolCallFinished,
    Usage,
)
from agents_sync.agent import models
from agents_sync.model import EndChunk
from agents_sync.providers import OpenAIClient
from agents_sync.testing import ScriptedModel, call


def look() -> str:
    return "Seen."


def test_a_function_chooses_the_model_for_each_call():
    clients = [ScriptedModel('"b"'), ScriptedModel(call("look")), ScriptedModel("Done.")]
    skills = [Skill("a"), Skill("b")]
    agent = Agent("a", model=lambda ctx: ctx.context.pop(0), tools=[look], skills=skills)
    assert agent.invoke("Go.", context=clients) == "Done."
    assert (clients, agent.model) == ([], None)


def test_each_name_gets_one_client(monkeypatch):
    made = []

    def client_of(name):
        made.append(name)
        return ScriptedModel(lambda request: name)

    monkeypatch.setattr(models, "client_of", client_of)
    agent = Agent("a", model=lambda ctx: ctx.context)
    assert [agent.invoke("Go.", context=name) for name in "aba"] == ["a", "b", "a"]
    assert made == ["a", "b"]


def test_no_key_is_needed_until_the_first_call():
    agent = Agent("a", model=lambda ctx: "openai:gpt-6.1-terra")
    with pytest.raises(ConfigurationError, match="OPENAI_API_KEY"):
        agent.invoke("Go.")


@pytest.mark.parametrize("model", [lambda: "x", ScriptedModel, 3])
def test_what_is_no_model_is_refused_when_the_agent_is_built(model):
    with pytest.raises(ConfigurationError, match="model"):
        Agent("a", model=model)


def test_a_function_that_gives_no_model_is_named():
    with pytest.raises(ConfigurationError, match=r"model function of 'a' .* not a NoneType"):
        Agent("a", model=lambda ctx: None).invoke("Go.")


def test_a_deep_copy_shares_the_client_and_the_store(runtime, provider_server):
    provider_server.reply("Hello.")
    agent = Agent("a", model=provider_server.client("openai"), runtime=runtime)
    secure = Agent("b", model=OpenAIClient("m", base_url="https://127.0.0.1:1/v1", api_key=""))
    twin, _ = copy.deepcopy([agent, agent | secure])
    assert twin.invoke("Hi.", thread_id="t") == "Hello."
    assert len(runtime.history("t")) == 2


@pytest.mark.parametrize("reason", ["refusal", "content_filter"])
@pytest.mark.parametrize("before", [[], ["Here is how"], [call("look")]])
def test_a_refused_reply_fails_the_turn_and_is_not_kept(runtime, reason, before):
    model = ScriptedModel([*before, EndChunk(Usage(3, 2), reason)], "Hello.")
    agent = Agent("a", model=model, tools=[look], middleware=[Retry()], runtime=runtime)
    session = agent.session("How?", thread_id="t")
    *events, outcome = session.iter_events()
    assert not isinstance(outcome.cause, OutputError)
    assert isinstance(outcome.cause, ProviderError)
    assert (outcome.cause.kind, session.usage) == ("content_filter", Usage(3, 2))
    assert all(event.is_error for event in events if isinstance(event, ToolCallFinished))
    agent.invoke("Hi.", thread_id="t")
    assert {message.role for message in model.requests[1].messages} == {"user"}


def test_a_fallback_takes_over_after_a_refusal():
    model = ScriptedModel(["No", EndChunk(finish_reason="refusal")])
    assert Agent("a", model=model, middleware=[Fallback(ScriptedModel("Yes"))]).invoke("?") == "Yes"
