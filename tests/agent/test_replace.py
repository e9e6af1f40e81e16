import pytest

from agents_sync import Agent, ConfigurationError, Runtime
from agents_sync.testing import ScriptedModel


def look() -> str:
    return "Seen."


def test_the_copy_has_the_changes_and_all_else_of_the_original():
    model, tools = ScriptedModel("old", "7"), [look]
    with Runtime("memory://") as runtime:
        old = Agent("a", model=model, prompt="Old.", tools=tools)
        old = old.absorb(Agent("helper", model=model)).with_runtime(runtime)
        tools.clear()
        new = old.replace(prompt="New.").replace(name="b")
        assert (old.invoke("Hi."), new.invoke("Hi.")) == ("old", "7")
    first, second = model.requests
    assert (first.system, second.system, new.name, new.runtime) == ("Old.", "New.", "b", runtime)
    assert [each.name for each in second.tools] == ["look", "helper"]


def test_the_copy_shares_a_named_models_client():
    agent = Agent("a", model="ollama:llama3.2")
    assert agent.replace(prompt="New.").model is agent.model
    assert agent.replace(model="ollama:qwen3").model.model == "qwen3"


def test_the_changes_are_checked():
    agent = Agent("a", model=ScriptedModel())
    with pytest.raises(TypeError, match="promt"):
        agent.replace(promt="New.")
    with pytest.raises(ConfigurationError, match="first_tool"):
        agent.replace(first_tool="missing")
