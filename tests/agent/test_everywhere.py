"""The agent's features hold in every composition, and in every way of running."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest

from agents_sync import (
    Agent,
    Answer,
    AskAgain,
    Middleware,
    RunSuspendedError,
    Runtime,
    Toolset,
    tool,
)
from agents_sync.testing import ScriptedModel, call
from compat_tests.compositions import OPERATORS, AgentPlan, At, InjectedError, World, flatten, mix

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


class Busy(AgentPlan):
    """Answers as a plain leaf does, by way of a model function, a toolset and a refused answer."""

    def build(self, world, name):
        async def work(**arguments):
            return world.step("tool", arguments["text"])

        class Tools(Toolset):
            def tools(self, ctx):
                return [tool(work, parameters=TEXT, needs_approval=world.gated)]

        def reply(request):
            query, last = request.messages[0].text, request.messages[-1]
            results = [each for message in request.messages for each in message.tool_results]
            if not results:
                return [call("functions.work", text=query), call("hidden")]
            assert results[1].content.endswith("The tools are: work.")
            if last.role == "tool":
                return "Draft."
            return world.step("answer", request.system, query, results[0].content)

        def finished(answer):
            if answer == "Draft.":
                raise AskAgain("Finish it.")

        model = ScriptedModel(reply)
        return Agent(
            name,
            model=lambda ctx: model,
            prompt="own",
            tools=[Tools(), tool(lambda: 1 / 0, name="hidden", enabled=lambda ctx: False)],
            output_guardrails=[finished],
        )


def approving(root):
    try:
        return root.invoke("hello", thread_id="t")
    except RunSuspendedError:
        while pending := root.runtime.status("t").pending:
            with suppress(RunSuspendedError):
                return root.resume("t", [Answer.approve(pending[0].id)])


def recovering(root):
    with pytest.raises(InjectedError):
        root.invoke("hello", thread_id="t")
    return root.recover("t")


WAYS = {
    "invoke": lambda root: root.invoke("hello"),
    "session": lambda root: root.session("hello", thread_id="t").result(),
    "async": lambda root: asyncio.run(root.ainvoke("hello")),
    "approval": approving,
    "recovery": recovering,
}

every_operator = pytest.mark.parametrize("operator", OPERATORS, ids=lambda kind: str(kind()))


@every_operator
@pytest.mark.parametrize("way", WAYS)
def test_every_feature_at_once(runtime, operator, way):
    plan, world = operator(Busy(), Busy()), World(gated=way == "approval")
    if way == "recovery":
        plan.build(rehearsal := World(), "root").invoke("hello")
        world.fail_at = next(step for step in rehearsal.steps if step[0] == "answer")
    root = plan.build(world, "root").with_runtime(runtime)
    assert WAYS[way](root) == plan.expect(At(), "hello")[0]


@every_operator
def test_the_runtimes_middleware_is_around_every_agent(operator):
    seen = Counter()

    class Count(Middleware):
        def wrap_model(self, ctx, call, call_next):
            seen["ModelCallCompleted", ctx.path] += 1
            return call_next(call)

        def wrap_tool(self, ctx, call, call_next):
            seen["ToolExecuted", ctx.path] += 1
            return call_next(call)

    plan = operator(AgentPlan(), AgentPlan())
    with Runtime(middleware=[Count()]) as runtime:
        plan.build(World(), "root").with_runtime(runtime).invoke("hello")
    events = [(each.kind, each.path) for each in flatten(plan.expect(At(), "hello")[1])]
    assert seen == Counter(e for e in events if e[0] in ("ModelCallCompleted", "ToolExecuted"))


@every_operator
def test_what_the_runtimes_guardrail_removes_is_in_no_byte_of_the_store(operator, tmp_path):
    plan = operator(AgentPlan(), AgentPlan())
    guardrails = [lambda query: query.replace("4111-1111", "[card]")]
    with Runtime(f"sqlite:///{tmp_path}/runs.db", input_guardrails=guardrails) as runtime:
        root = plan.build(World(), "root").with_runtime(runtime)
        assert root.invoke("my 4111-1111", thread_id="t") == plan.expect(At(), "my [card]")[0]
        stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"my [card]" in stored
    assert b"4111-1111" not in stored


@every_operator
def test_an_override_reaches_every_member(operator):
    world = World(leaf_model=ScriptedModel())  # which fails if it is called
    root = operator(AgentPlan(), AgentPlan()).build(world, "root")
    model = ScriptedModel(lambda request: mix(request.messages[0].text))
    with root.override(model=model):
        root.session("hello").result()
    assert model.requests
    assert not [step for step in world.steps if step[0] == "model"]
