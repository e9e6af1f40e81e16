"""A turn begins with `first_tool`, whether its server forces a call, refuses to, or ignores it."""

import json
from dataclasses import dataclass

import pytest

from agents_sync import (
    Agent,
    Budget,
    ConfigurationError,
    OutputError,
    ProviderError,
    Runtime,
    Skill,
    ToolCallFinished,
    Toolset,
    tool,
)
from agents_sync.providers import AnthropicClient, OpenAIClient
from agents_sync.testing import ScriptedModel, call
from support.provider_server import Call, Think
from tests.providers.frames import hello
from tests.providers.test_requests import TOOLS, exchange
from tests.providers.test_responses import OK
from tests.providers.test_tools import GOOD, tools_in

WORDS = "Call the tool look now"


def look() -> str:
    return "Seen."


def pay() -> str:
    raise AssertionError("It ran before the first tool.")


def obedient(request):
    return call(request.tool_choice) if request.tool_choice else "Done."


def choices(model):
    return [request.tool_choice for request in model.requests]


@pytest.mark.parametrize(
    ("client", "options", "choice"),
    [
        (OpenAIClient, {}, {"type": "function", "function": {"name": "lookup"}}),
        (OpenAIClient, {"api": "responses"}, {"type": "function", "name": "lookup"}),
        (AnthropicClient, {}, {"type": "tool", "name": "lookup"}),
    ],
)
def test_a_makers_own_api_is_forced_and_its_prompt_is_unchanged(client, options, choice):
    def body(**fields):
        request = hello(tools=(GOOD, *TOOLS), **fields)
        return exchange(client("m", api_key="k", **options), request, options and OK)[0]

    assert body(tool_choice="lookup") == body() | {"tool_choice": choice}
    assert body(tool_choice="missing") == body()
    assert body(tool_choice="lookup", allow_tools=False) == body(allow_tools=False)


def test_a_server_that_may_ignore_it_gets_words_and_only_that_tool(provider_server, protocol):
    provider_server.reply("Let me see. ", Call("look", {}))
    provider_server.reply("Done.")
    agent = Agent("a", model=provider_server.client(protocol), tools=[pay, look], first_tool=look)
    assert "".join(agent.session("Go.").iter_text()) == "Let me see. \n\nDone."
    seen = [
        (list(tools_in(each)), WORDS in json.dumps(each.body), "tool_choice" in each.body)
        for each in provider_server.requests
    ]
    assert seen == [(["look"], True, protocol != "ollama"), (["pay", "look"], False, False)]


@pytest.mark.parametrize(
    "options",
    [{"model": "claude-sonnet-5-6"}, {"thinking": {"type": "enabled", "budget_tokens": 1024}}],
)
def test_a_model_that_refuses_forcing_is_asked_in_words_from_then_on(provider_server, options):
    model = provider_server.client("anthropic", **options)
    agent = Agent("a", model=model, tools=[look], first_tool="look")
    for _ in range(2):
        provider_server.reply(Think("Hm."), Call("look", {}))
        provider_server.reply("Done.")
        assert agent.invoke("Go.") == "Done."
    asked = provider_server.requests[3].body
    assert len(provider_server.refusals) == 1
    assert (WORDS in json.dumps(asked), asked.get("thinking")) == (True, options.get("thinking"))


@pytest.mark.parametrize("streaming", [True, False])
def test_a_reply_that_does_otherwise_is_not_shown_run_or_kept(provider_server, protocol, streaming):
    for reply in (["A guess."], [Call("pay", {}), Call("look", {})], [Call("look", {})], ["Done."]):
        provider_server.reply(*reply)
    with Runtime("memory://") as runtime:
        options = {"tools": [pay, look], "first_tool": look, "streaming": streaming}
        agent = Agent("a", model=provider_server.client(protocol), runtime=runtime, **options)
        events = list(agent.session("Go.", thread_id="t").iter_events())
        assert [each.text for each in runtime.history("t")] == ["Go.", "", "", "Done."]
    outcomes = [each.outcome for each in events if isinstance(each, ToolCallFinished)]
    assert outcomes == ["not_run", "not_run", "succeeded"]
    assert "guess" not in repr(events) + json.dumps(provider_server.requests[-1].body)


def test_a_model_that_never_calls_it_fails_the_turn():
    model, budget = ScriptedModel(lambda request: "No."), Budget(max_output_retries=1)
    with pytest.raises(OutputError, match="did not call its first tool, look, in 2 tries"):
        Agent("a", model=model, tools=[look], first_tool=look, budget=budget).invoke("Go.")


def test_a_typed_answer_follows_it():
    @dataclass
    class Count:
        n: int

    model = ScriptedModel('{"n": 0}', call("look"), '{"n": 1}')
    agent = Agent("a", model=model, tools=[look], first_tool=look, output_type=Count)
    assert agent.invoke("Go.") == Count(1)
    assert [request.allow_tools for request in model.requests] == [True] * 3


def test_each_turn_and_each_target_of_a_handoff_begins_with_its_own():
    def note() -> str:
        return "Noted."

    model = ScriptedModel(obedient)
    target = Agent("b", model="ollama:m", tools=[tool(note, name="jot")], first_tool="jot")
    agent = Agent("a", model="ollama:m", handoffs=[lambda: target], first_tool="transfer_to_b")
    with Runtime("memory://") as runtime, agent.override(model=model, runtime=runtime):
        assert [agent.invoke("Go.", thread_id="t") for _ in range(2)] == ["Done."] * 2
    assert choices(model) == ["transfer_to_b", "jot", None, "jot", None]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (["No.", ProviderError("Down."), call("look"), "Done."], ["look"] * 3 + [None]),
        ([call("look"), ProviderError("Down."), "Done."], ["look", None, None]),
    ],
)
def test_a_recovered_turn_calls_it_once(tmp_path, script, expected):
    model = ScriptedModel(*script)
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        agent = Agent("a", model=model, tools=[look], first_tool=look, runtime=runtime)
        with pytest.raises(ProviderError):
            agent.invoke("Go.", thread_id="t")
        assert agent.recover("t") == "Done."
    assert choices(model) == expected


def test_a_regenerated_answer_keeps_the_call():
    model = ScriptedModel(obedient)
    with Runtime("memory://") as runtime:
        agent = Agent("a", model=model, tools=[look], first_tool=look, runtime=runtime)
        agent.invoke("Go.", thread_id="t")
        agent.regenerate("t")
    assert choices(model) == ["look", None, None]


def test_it_is_skipped_where_the_tool_is_not_offered():
    model = ScriptedModel(obedient)
    hidden = tool(look, enabled=lambda ctx: False)
    Agent("a", model=model, tools=[hidden], first_tool=hidden).invoke("Go.")
    skills = [Skill("own", tools=[pay]), Skill("usual")]
    options = {"tools": [look], "first_tool": look, "select_skill": lambda text: text}
    for name in ("own", "usual"):
        Agent("a", model=model, skills=skills, **options).invoke(name)
    assert choices(model) == [None, None, "look", None]


def test_a_toolset_may_list_it():
    class Listed(Toolset):
        def tools(self, ctx):
            return [look]

    model = ScriptedModel(obedient)
    Agent("a", model=model, tools=[Listed()], first_tool="look").invoke("Go.")
    assert choices(model) == ["look", None]
    with pytest.raises(ConfigurationError, match="no toolset lists it"):
        Agent("a", model=model, tools=[Listed()], first_tool="lock").invoke("Go.")


def test_it_may_be_a_subagent():
    checker = Agent("fact checker", model=ScriptedModel("True."))
    model = ScriptedModel(call("fact_checker", task="Is it?"), "Yes.")
    Agent("a", model=model, subagents=[checker], first_tool=checker).invoke("Go.")
    assert choices(model) == ["fact_checker", None]


@pytest.mark.parametrize("first", ["lock", pay, "", True])
def test_it_must_be_one_of_the_tools(first):
    with pytest.raises(ConfigurationError, match="first_tool"):
        Agent("a", model=ScriptedModel(), tools=[look], first_tool=first)
