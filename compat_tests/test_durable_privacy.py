"""What is never stored, and what no other tenant can reach."""

import threading
from functools import partial

import pytest

from agents_sync import (
    Agent,
    Answer,
    Block,
    Deny,
    DisconnectReason,
    GuardrailError,
    Middleware,
    ProviderError,
    Retry,
    RunContext,
    RunSuspendedError,
    Runtime,
    TenantMismatchError,
    ToolError,
    tool,
)
from agents_sync.model import ThinkingChunk
from agents_sync.store import open_store
from agents_sync.testing import ScriptedModel, call
from support.stored import Heard, echo, kinds, raising, texts
from support.waiting import PATIENCE, wait_until

pytest_plugins = ["support.stored"]

MARK = "zq9marker"


def forbid(word, text):
    if word in text:
        raise Block(f"It says {text}.")


def test_no_stored_event_holds_content(any_url):
    def act(how: str, note: str, ctx: RunContext) -> str:
        """Act."""
        errors = {"refuse": ToolError, "crash": OSError}
        if how in errors:
            raise errors[how](note)
        return ctx.ask(note) if how == "ask" else note

    class Denier(Middleware):
        def wrap_tool(self, ctx, call, call_next):
            if call.arguments.get("how") == "deny":
                raise Deny(MARK)
            return call_next(call)

    do = partial(call, "act", note=MARK)
    model = ScriptedModel(
        [MARK, ProviderError(MARK)],
        [
            ThinkingChunk(MARK),
            MARK,
            *[do(how=how) for how in ("work", "refuse", "deny")],
            call("act", **{MARK: MARK}),
            call(MARK),
            call("helper", task=MARK),
            call("gated", how="work", note=MARK),
            do(how="ask"),
        ],
        MARK,
        do(how="crash"),
        f"{MARK}-out",
    )
    with open_store(any_url) as store, Runtime(store) as runtime:
        agent = Agent(
            "a",
            model=model,
            prompt=MARK,
            tools=[act, tool(act, name="gated", needs_approval=True)],
            subagents=[Agent("helper", model=ScriptedModel(MARK))],
            middleware=[Retry(delay=0), Denier()],
            input_guardrails=[partial(forbid, f"{MARK}-in")],  # Its repr holds the marker.
            output_guardrails=[partial(forbid, f"{MARK}-out")],
            runtime=runtime,
        )
        with pytest.raises(RunSuspendedError) as first:
            agent.invoke(MARK, thread_id="t", context=MARK, request_id=MARK)
        with pytest.raises(RunSuspendedError) as second:
            agent.resume("t", [Answer.reject(first.value.pending[0].id, MARK)])
        assert agent.resume("t", [Answer.reply(second.value.pending[0].id, MARK)]) == MARK
        for query, error in [
            (MARK, OSError),
            (MARK, GuardrailError),
            (f"{MARK}-in", GuardrailError),
        ]:
            with pytest.raises(error, match=MARK):
                agent.invoke(query, thread_id="t")

        log = runtime.events("t")
        assert {"TaskFailed", "SubagentEnded", "RunFailed"} <= set(kinds(log))
        assert len({event.outcome for event in log if hasattr(event, "outcome")}) == 6
        assert [event.guardrail for event in log if hasattr(event, "phase")] == ["forbid"] * 2
        calls = {each.id for message in runtime.history("t") for each in message.tool_calls}
        assert {event.call_id for event in log if hasattr(event, "call_id")} <= calls
        stored = store.events(store.thread("t").incarnation, 0, 1000)
        assert len(stored) == len(log)
        assert [text for text in stored if MARK in text] == []


def on_disk(folder, word):
    return any(word.encode() in path.read_bytes() for path in folder.iterdir())


def test_the_callers_context_is_never_stored(tmp_path):
    seen = []

    def look(ctx: RunContext) -> str:
        """Look."""
        seen.append(ctx.context)
        return ctx.ask("Which?")

    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        model = ScriptedModel(call("look"), "Done.")
        agent = Agent("a", model=model, tools=[look], runtime=runtime)
        with pytest.raises(RunSuspendedError) as raised:
            agent.invoke("the-query", thread_id="t", context=MARK)
        assert on_disk(tmp_path, "the-query")
        assert not on_disk(tmp_path, MARK)
        agent.resume("t", [Answer.reply(raised.value.pending[0].id, "That.")])
    assert seen == [MARK, None]


@pytest.mark.parametrize("composed", [False, True])
def test_a_blocked_turn_is_in_no_byte_of_the_files(tmp_path, composed):
    seen = []

    @tool(needs_approval=True)
    def look(text: str) -> str:
        """Look."""
        return "secret-result " * 500

    def check(answer):
        seen.extend(on_disk(tmp_path, f"secret-{what}") for what in ("query", "result", "answer"))
        raise Block("secret-reason")

    model = ScriptedModel(
        call("look", text="secret-argument"), [ThinkingChunk("secret-thought"), "secret-answer"]
    )
    agent = Agent("a", model=model, tools=[look], output_guardrails=[check])
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        echo(runtime).invoke("earlier", thread_id="t")
        agent = (echo(None) | agent if composed else agent).with_runtime(runtime)
        with pytest.raises(RunSuspendedError) as raised:
            agent.invoke("secret-query", thread_id="t", request_id="r")
        with pytest.raises(GuardrailError):
            agent.resume("t", [Answer.approve(raised.value.pending[0].id)])
        assert seen == [True, True, False]  # The search works, and the answer was never written.
        assert not on_disk(tmp_path, "secret-")
        assert texts(runtime.history("t")) == ["earlier", "re: earlier"]
    assert on_disk(tmp_path, "earlier")
    assert not on_disk(tmp_path, "secret-")


def assert_shut_out(runtime, tenant):
    agent, who = echo(runtime), {"tenant_id": tenant}
    for attempt in [
        *[
            partial(method, "t", **who)
            for method in (runtime.events, runtime.history, runtime.status, runtime.cancel)
        ],
        partial(runtime.delete_thread, "t", **who),
        partial(runtime.subscribe, "t", raising(AssertionError), **who),
        partial(agent.invoke, "hello", thread_id="t", request_id="r", **who),
        partial(agent.invoke, " ", thread_id="t", **who),
        agent.session("hello", thread_id="t", **who).iter_events,
        partial(agent.resume, "t", [], **who),
        partial(agent.recover, "t", **who),
    ]:
        with pytest.raises(TenantMismatchError) as raised:
            attempt()
        assert "acme" not in str(raised.value)
    assert runtime.threads(**who) == []


@pytest.mark.parametrize(("owner", "other"), [("acme", "Acme"), ("acme", None), (None, "None")])
def test_no_tenant_reaches_anothers_thread_in_any_state(runtime, owner, other):
    go, who = threading.Event(), {"tenant_id": owner}
    model = ScriptedModel([go, call("gated")], "done")
    gated = tool(lambda: "ok", name="gated", needs_approval=True)
    agent = Agent("a", model=model, tools=[gated], runtime=runtime)
    session = agent.stream("hello", thread_id="t", request_id="r", **who)
    assert_shut_out(runtime, other)
    go.set()
    with pytest.raises(RunSuspendedError) as raised:
        session.result(PATIENCE)
    assert_shut_out(runtime, other)
    assert agent.resume("t", [Answer.approve(raised.value.pending[0].id)], **who) == "done"
    assert_shut_out(runtime, other)

    assert runtime.delete_thread("t", **who)
    reused = echo(runtime).invoke("mine", thread_id="t", request_id="r", tenant_id=other)
    assert reused == "re: mine"
    assert texts(runtime.history("t", tenant_id=other)) == ["mine", "re: mine"]
    assert runtime.events("t", tenant_id=other)[0].seq == 1
    assert_shut_out(runtime, owner)


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("reused", [True, False])
def test_a_subscriber_gets_nothing_from_a_tenant_who_takes_its_id(any_url, local, reused):
    heard = Heard()
    with open_store(any_url) as store, Runtime(store, watch=False) as mine, Runtime(store) as far:
        if reused:
            echo(far).invoke("hello", thread_id="t", tenant_id="acme")
        mine.subscribe("t", heard, tenant_id="acme")
        own = heard.until_seq(3) if reused else []
        far.delete_thread("t", tenant_id="acme")
        echo(mine if local else far).invoke("private", thread_id="t", tenant_id="other")
        with mine.subscribe("t", theirs := Heard(), tenant_id="other"):
            wait_until(lambda: len(theirs) == 3)
        assert heard.until_disconnected().reason == DisconnectReason.TENANT_MISMATCH
        assert heard[:-1] == own
