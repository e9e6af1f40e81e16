"""`Fallback` takes a model in every form that an agent does."""

import pytest

from agents_sync import Agent, ConfigurationError, Fallback, ProviderError
from agents_sync.testing import ScriptedModel

DOWN = ProviderError("Down.")


def test_a_function_needs_no_key_until_the_model_before_it_fails(monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    spare = Fallback(lambda ctx: "anthropic:spare")
    agent = Agent("a", model=ScriptedModel("Hi.", DOWN), middleware=[spare])
    assert agent.invoke("go") == "Hi."
    with pytest.raises(ConfigurationError, match="ANTHROPIC_API_KEY") as raised:
        agent.invoke("go")
    assert raised.value.__context__ is DOWN


def test_a_function_chooses_by_the_context():
    spares = {"free": ScriptedModel("Hi."), "pro": ScriptedModel("Good evening.")}
    spare = Fallback(lambda ctx: spares[ctx.context])
    agent = Agent("a", model=ScriptedModel(DOWN, DOWN), middleware=[spare])
    assert [agent.invoke("go", context=plan) for plan in spares] == ["Hi.", "Good evening."]


def test_an_override_replaces_a_function_too():
    agent = Agent("a", model=ScriptedModel(), middleware=[Fallback(lambda ctx: 1 / 0)])
    with agent.override(model=ScriptedModel(DOWN, "Hi.")):
        assert agent.invoke("go") == "Hi."


def test_a_function_that_cannot_take_the_context_is_refused():
    with pytest.raises(ConfigurationError, match=r"'Fallback'.*function of \(ctx\)"):
        Fallback(lambda: "ollama:spare")
