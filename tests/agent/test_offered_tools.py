"""Which tools a model is offered. One that was not offered is unknown, whatever hid it."""

import gc
import weakref
from dataclasses import replace

import pytest

from agents_sync import (
    Agent,
    Answer,
    ConfigurationError,
    Message,
    Middleware,
    RunSuspendedError,
    Skill,
    ToolCallStarted,
    ToolExecuted,
    Toolset,
    tool,
)
from agents_sync.agent.tools import toolset
from agents_sync.model import LlmResponse
from agents_sync.testing import ScriptedModel, call


def wipe() -> str:
    return "Gone."


def look() -> str:
    return "Seen."


def is_admin(ctx):
    return ctx.context == "admin"


class Listed(Toolset):
    def __init__(self, tools):
        self.list = tools

    def tools(self, ctx):
        return self.list(ctx)


class Hide(Middleware):
    def wrap_model(self, ctx, call, call_next):
        tools = tuple(each for each in call.request.tools if each.name != "wipe" or is_admin(ctx))
        return call_next(replace(call, request=replace(call.request, tools=tools)))


def hidden_by(way, first, guarded=wipe):
    return {
        "enabled": {"tools": [first, tool(guarded, enabled=is_admin)]},
        "toolset": {"tools": [first, Listed(lambda ctx: [guarded] if is_admin(ctx) else [])]},
        "both": {"tools": [Listed(lambda ctx: [first, tool(guarded, enabled=is_admin)])]},
        "middleware": {"tools": [first, guarded], "middleware": [Hide()]},
    }[way]


WAYS = ["enabled", "toolset", "both", "middleware"]
UNKNOWN = "There is no tool named 'wipe'. The tools are: look."


def told(model):
    return [r.content for message in model.requests[-1].messages for r in message.tool_results]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("user", "result"), [("admin", "Gone."), ("guest", UNKNOWN)])
def test_a_tool_runs_only_if_it_was_offered(way, user, result):
    model = ScriptedModel(call("wipe"), "Done.")
    Agent("a", model=model, **hidden_by(way, look)).invoke("Go.", context=user)
    assert ("wipe" in [each.name for each in model.requests[0].tools]) == (user == "admin")
    assert told(model) == [result]


@pytest.mark.parametrize("way", WAYS)
def test_an_admin_who_approves_another_call_does_not_make_it_known(runtime, way):
    model = ScriptedModel([call("look"), call("wipe")], "Done.")
    agent = Agent(
        "a", model=model, runtime=runtime, **hidden_by(way, tool(look, needs_approval=True))
    )
    with pytest.raises(RunSuspendedError) as caught:
        agent.invoke("Go.", thread_id="t", context="guest")
    agent.resume("t", [Answer.approve(caught.value.pending[0].id)], context="admin")
    assert told(model) == ["Seen.", UNKNOWN]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("user", "result"), [("admin", "Gone."), ("guest", UNKNOWN)])
def test_recovery_goes_by_what_was_offered(runtime, way, user, result):
    replies = [1, 0]
    flaky = tool(lambda: 1 // replies.pop(), name="look")
    model = ScriptedModel([call("look"), call("wipe")], "Done.")
    agent = Agent("a", model=model, runtime=runtime, **hidden_by(way, flaky))
    with pytest.raises(ZeroDivisionError):
        agent.invoke("Go.", thread_id="t", context=user)
    agent.recover("t", context="admin")
    assert told(model) == ["1", result]


@pytest.mark.parametrize("way", WAYS[:3])
def test_a_tool_that_is_withdrawn_while_its_approval_waits_does_not_run(runtime, way):
    model = ScriptedModel(call("wipe"), "Done.")
    options = hidden_by(way, look, tool(wipe, needs_approval=True))
    agent = Agent("a", model=model, runtime=runtime, **options)
    with pytest.raises(RunSuspendedError) as caught:
        agent.invoke("Go.", thread_id="t", context="admin")
    agent.resume("t", [Answer.approve(caught.value.pending[0].id)], context="guest")
    assert told(model) == ["There is no tool named 'wipe' any more. It did not run."]


class NoTools(Middleware):
    def wrap_model(self, ctx, call, call_next):
        return call_next(replace(call, request=replace(call.request, allow_tools=False)))


@pytest.mark.parametrize("name", ["wipe", "transfer_to_other", "child"])
def test_nothing_can_be_called_when_the_request_allows_no_tools(name):
    model, unused = ScriptedModel(call(name), "Mine."), ScriptedModel()
    agent = Agent(
        "a",
        model=model,
        tools=[wipe],
        handoffs=[Agent("other", model=unused)],
        subagents=[Agent("child", model=unused)],
        middleware=[NoTools()],
    )
    assert agent.invoke("Go.") == "Mine."
    assert told(model) == [f"There is no tool named {name!r}. The tools are: none."]


def test_a_cached_reply_is_held_to_the_request_that_the_cache_got():
    class Cache(Middleware):
        def wrap_model(self, ctx, asked, call_next):
            cached = LlmResponse(Message("assistant", (call("wipe"),)))
            return call_next(asked) if asked.request.messages[1:] else cached

    model = ScriptedModel("Done.")
    Agent("a", model=model, tools=[look, wipe], middleware=[Hide(), Cache()]).invoke("Go.")
    assert told(model) == [UNKNOWN]


def test_the_tools_are_listed_anew_for_each_model_call_and_inspected_once(monkeypatch):
    class Door(Toolset):
        is_open = False

        def open(self) -> None:
            self.is_open = True

        def tools(self, ctx):
            return [self.open, look] if self.is_open else [self.open]

    built, build = [], toolset.FunctionTool
    monkeypatch.setattr(toolset, "FunctionTool", lambda f: built.append(f.__name__) or build(f))
    model = ScriptedModel(call("open"), call("look"), "Done.")
    Agent("a", model=model, skills=[Skill("s", tools=[Door()])]).invoke("Go.")
    assert [len(request.tools) for request in model.requests] == [1, 2, 2]
    assert (told(model), built) == (["null", "Seen."], ["open", "look"])


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([look, Listed(lambda ctx: [look])], "two tools named 'look'.*prefix="),
        ([Listed(lambda ctx: None)], r"Listed.tools\(ctx\) must .* not a NoneType"),
    ],
)
def test_a_bad_listing_fails_the_run_before_the_model_is_called(tools, message):
    with pytest.raises(ConfigurationError, match=message):
        Agent("a", model=ScriptedModel(), tools=tools).invoke("Go.")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (tool(look, enabled=False), "enabled= of tool 'look' must be a plain function of .ctx"),
        (tool(look, enabled=lambda: True), "enabled= of tool 'look'"),
        (Listed, "an instance of Listed"),
    ],
)
def test_a_mistake_is_found_when_the_agent_is_built(bad, message):
    with pytest.raises(ConfigurationError, match=message):
        Agent("a", model=ScriptedModel(), tools=[bad])


@pytest.mark.parametrize("streaming", [True, False])
def test_the_functions_namespace_is_dropped_in_events_and_in_the_history(streaming):
    model = ScriptedModel([call("functions.look"), call("functions.wipe")], "Done.")
    session = Agent("a", model=model, tools=[look], streaming=streaming).session("Go.")
    named = [
        e.tool_name for e in session.iter_events() if type(e) in (ToolCallStarted, ToolExecuted)
    ]
    assert named == ["look", "functions.wipe", "look", "<unknown>"]
    assert session.messages[1].tool_calls[0].name == "look"
    assert told(model)[0] == "Seen."


def plugin(name):
    return tool(lambda: name, name=name)


def test_tenants_with_different_tools_do_not_evict_each_others(monkeypatch):
    built, build = [], toolset.FunctionTool
    monkeypatch.setattr(toolset, "FunctionTool", lambda f: built.append(1) or build(f))
    model = ScriptedModel(lambda request: request.tools[0].name)
    agent = Agent("a", model=model, tools=[Listed(lambda ctx: ctx.context)])
    tenants = {name: [plugin(name)] for name in ("ann", "bob", "eva")}
    for name in [*tenants] * 3:
        assert agent.invoke("Go.", context=tenants[name]) == name
    assert len(built) == 3


def test_a_function_made_for_one_request_is_not_kept():
    made = []

    def fresh(ctx):
        made.append(weakref.ref(function := plugin(ctx.context)))
        return [function]

    model = ScriptedModel(lambda request: request.tools[0].name)
    agent = Agent("a", model=model, tools=[Listed(fresh)])
    for name in ("ann", "bob", "eva"):
        assert agent.invoke("Go.", context=name) == name
        gc.collect()
    assert [each() for each in made] == [None] * 3
