"""Listeners, middleware and input guardrails on a `Runtime`."""

import asyncio
from dataclasses import replace

import pytest

from agents_sync import (
    Agent,
    Answer,
    Block,
    Completed,
    ConfigurationError,
    Disconnected,
    GuardrailError,
    Middleware,
    Outcome,
    RunContext,
    RunSuspendedError,
    Runtime,
    Token,
    Usage,
    tool,
)
from agents_sync.model import LlmRequest, Message
from agents_sync.model.chunks import from_chunks
from agents_sync.testing import ScriptedModel, call
from support.consumers import names, playing, runtime_threads, texts
from support.stored import echo

WAYS = {
    "invoke": lambda agent: agent.invoke("go"),
    "stored": lambda agent: agent.invoke("go", thread_id="t"),
    "session": lambda agent: agent.session("go").result(),
    "async": lambda agent: asyncio.run(agent.ainvoke("go")),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_listener_has_had_every_event_when_the_result_comes(way):
    expected, heard = list(playing("a", "b").session("go").iter_events()), []
    with Runtime("memory://", listeners=[heard.append]) as runtime:
        assert not runtime_threads()
        assert WAYS[way](playing("a", "b", runtime=runtime)) == "ab"
        assert (names(heard), texts(heard)) == (names(expected), ["a", "b"])


def test_it_hears_each_run_of_a_turn_and_no_repeated_request():
    pay, heard = tool(lambda: "Paid.", name="pay", needs_approval=True), []
    with Runtime("memory://", listeners=[heard.append]) as runtime:
        agent = Agent("a", model=ScriptedModel(call("pay"), "Done."), tools=[pay], runtime=runtime)
        with pytest.raises(RunSuspendedError) as caught:
            agent.invoke("go", thread_id="t", request_id="r")
        agent.resume("t", [Answer.approve(caught.value.pending[0].id)])
        agent.invoke("go", thread_id="t", request_id="r")
        assert [each for each in heard if hasattr(each, "seq")] == runtime.events("t")
    assert names(each for each in heard if isinstance(each, Outcome)) == ["Suspended", "Completed"]


def test_a_listener_that_raises_loses_that_run_only():
    heard = []

    def fussy(event):
        heard.append(event)
        assert not (isinstance(event, Token) and event.text == "bad")

    with Runtime(listeners=[fussy]) as runtime:
        assert playing("bad", runtime=runtime).invoke("go") == "bad"
        assert isinstance(heard[-1], Disconnected)
        playing("good", runtime=runtime).invoke("go")
        assert isinstance(heard[-1], Completed)


class Noting(Middleware):
    def __init__(self, name, notes):
        self.name, self.notes = name, notes

    def wrap_turn(self, ctx, input, call_next):
        self.notes.append(f"{self.name} turn {ctx.agent_id}")
        return call_next(input)

    def wrap_model(self, ctx, call, call_next):
        self.notes.append(f"{self.name} model {call.client.model}")
        return call_next(call)

    def wrap_tool(self, ctx, call, call_next):
        self.notes.append(f"{self.name} tool {call.name}")
        return call_next(call)


def test_the_runtimes_middleware_is_outside_the_agents_own():
    notes, model = [], ScriptedModel(call("work"), "Done.")
    with Runtime(middleware=[Noting("runtime", notes)]) as runtime:
        options = {"middleware": [Noting("own", notes)], "runtime": runtime}
        Agent("a", model=model, tools=[tool(lambda: "", name="work")], **options).invoke("go")
    steps = ["turn a", "model scripted", "tool work", "model scripted"]
    assert notes == [f"{name} {step}" for step in steps for name in ("runtime", "own")]


class Redact(Middleware):
    def wrap_model(self, ctx, call, call_next):
        messages = tuple(Message.user(m.text.replace("4111", "#")) for m in call.request.messages)
        return call_next(replace(call, request=replace(call.request, messages=messages)))


@pytest.mark.parametrize("streams", [False, True])
def test_an_accounted_call_goes_through_it_and_counts_once(streams):
    side = ScriptedModel("A summary.", usage=Usage(10, 5))

    def work(ctx: RunContext) -> str:
        client, request = ctx.accounted(side), LlmRequest((Message.user("card 4111"),))
        reply = from_chunks(client.chat_stream(request)) if streams else client.chat(request)
        return reply.message.text

    with Runtime(middleware=[Redact()]) as runtime:
        model = ScriptedModel(call("work"), "Done.")
        session = Agent("a", model=model, tools=[work], runtime=runtime).session("go")
        session.result()
    assert (side.requests[0].messages[0].text, session.usage) == ("card #", Usage(10, 5))


def test_middleware_that_makes_an_accounted_call_does_not_call_itself():
    notes, judge = [], ScriptedModel("Fine.", model="judge")

    class Judge(Middleware):
        def wrap_model(self, ctx, call, call_next):
            ctx.accounted(judge).chat(call.request)
            return call_next(call)

    with Runtime(middleware=[Judge(), Noting("inner", notes)]) as runtime:
        playing("a", runtime=runtime).invoke("go")
    assert notes == ["inner turn a", "inner model judge", "inner model scripted"]


def test_middleware_that_invokes_another_agent_does_not_lose_the_policy_there():
    """Only `ctx.accounted` skips the middleware that is calling it."""
    notes = []

    class Consult(Noting):
        def wrap_model(self, ctx, call, call_next):
            if ctx.agent_id == "a":
                echo(runtime).invoke("go")
            return super().wrap_model(ctx, call, call_next)

    with Runtime(middleware=[Consult("runtime", notes)]) as runtime:
        playing("a", runtime=runtime).invoke("go")
    assert notes.count("runtime model scripted") == 2


def test_its_input_guardrails_come_first_and_a_block_stores_nothing():
    def no_cards(query, ctx: RunContext):
        if "4111" in query:
            raise Block(f"No cards, {ctx.context}.")
        return f"{query} runtime"

    with Runtime("memory://", input_guardrails=[no_cards]) as runtime:
        agent = echo(runtime, input_guardrails=[lambda query: f"{query} own"])
        assert agent.invoke("go") == "re: go runtime own"
        with pytest.raises(GuardrailError, match="No cards, Ann"):
            agent.invoke("4111", thread_id="t", context="Ann")
        assert (runtime.history("t"), runtime.status("t").state) == ([], "blocked")


async def awaitable(value):
    """Neither a listener nor a guardrail may be async."""


@pytest.mark.parametrize(
    "options",
    [
        {"listeners": print},
        {"listeners": [awaitable]},
        {"middleware": [Redact]},
        {"middleware": Redact()},
        {"input_guardrails": [awaitable]},
        {"input_guardrails": ["no"]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_mistake_is_found_when_the_runtime_is_built(options):
    with pytest.raises(ConfigurationError):
        Runtime(**options)
