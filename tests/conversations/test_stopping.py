"""Stop keeps what was read, and a shutdown is not a Stop."""

import threading

import pytest

from agents_sync import (
    Agent,
    Cancelled,
    RunCancelledError,
    RunContext,
    Runtime,
    Token,
    ToolCallReady,
)
from agents_sync.testing import ScriptedModel, call
from support.stored import echo, texts

pytest_plugins = ["support.stored"]


def halting(runtime, *later, **options):
    model = ScriptedModel(["1. Bergen", threading.Event()], *later)
    return Agent("guide", model=model, runtime=runtime, **options)


def stopped(agent, at=Token, **options):
    session = agent.session("Towns?", **{"thread_id": "t", **options})
    next(session.observe(at))
    session.cancel()
    return session


def marks(messages):
    return list(zip(texts(messages), [each.stopped for each in messages], strict=True))


def test_the_text_stays_and_is_sent_with_the_next_turn(runtime):
    agent = halting(runtime, "West.")
    session = stopped(agent)
    kept = [("Towns?", False), ("1. Bergen", True)]
    assert marks(runtime.history("t")) == marks(session.messages) == kept
    agent.invoke("Where?", thread_id="t")
    assert marks(agent.model.requests[1].messages) == [*kept, ("Where?", False)]
    assert marks(runtime.history("t")) == [*kept, ("Where?", False), ("West.", False)]


def test_without_a_thread_the_text_is_in_the_sessions_messages():
    assert marks(stopped(halting(None), thread_id=None).messages)[-1] == ("1. Bergen", True)


def test_recovering_replaces_the_text(runtime):
    agent = halting(runtime, "1. Oslo")
    stopped(agent)
    agent.recover("t")
    assert texts(agent.model.requests[1].messages) == ["Towns?"]
    assert marks(runtime.history("t")) == [("Towns?", False), ("1. Oslo", False)]


def test_text_that_guardrails_had_yet_to_see_is_not_stored(tmp_path):
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        stopped(halting(runtime, output_guardrails=[lambda answer: None], hold_output=False))
        assert texts(runtime.history("t")) == ["Towns?"]
        assert not any(b"Bergen" in file.read_bytes() for file in tmp_path.iterdir())


def test_text_that_its_own_message_has_is_not_kept_twice(runtime):
    def look(ctx: RunContext) -> None:
        ctx.sleep(600)

    model = ScriptedModel(["I will look.", call("look")])
    stopped(Agent("guide", model=model, tools=[look], runtime=runtime), at=ToolCallReady)
    assert [each.text for each in runtime.history("t")] == ["Towns?", "I will look.", ""]


def test_a_composition_keeps_its_members_text_but_not_a_prompt(runtime):
    first = Agent("first", model=ScriptedModel("Draft"), streaming=False)
    stopped(first | halting(runtime))
    assert marks(runtime.history("t")) == [("Towns?", False), ("1. Bergen", True)]
    stopped(halting(runtime).wrap(echo(runtime)), thread_id="wrapped")
    assert texts(runtime.history("wrapped")) == ["Towns?"]


def leave(session, runtime):
    for event in session.iter_events():
        if isinstance(event, Token):
            break


def stop(session, runtime):
    next(session.observe(Token))
    runtime.cancel("t")


def close(session, runtime):
    next(session.observe(Token))
    runtime.close(0)


@pytest.mark.parametrize(
    ("end", "reason"), [(stop, "requested"), (close, "shutdown"), (leave, "abandoned")]
)
def test_a_repeated_request_goes_on_unless_somebody_asked_to_stop(url, end, reason):
    with Runtime(url) as runtime:
        agent = halting(runtime, "1. Oslo")
        session = agent.session("Towns?", thread_id="t", request_id="r")
        outcomes = session.observe(Cancelled)
        end(session, runtime)
        assert next(outcomes).cancel_reason == reason
        session.cancel()  # This waits for the thread to be free.
    with Runtime(url) as runtime:
        status, agent = runtime.status("t"), agent.with_runtime(runtime)
        assert (status.state, status.cancel_reason) == ("cancelled", reason)
        if reason == "requested":
            with pytest.raises(RunCancelledError) as raised:
                agent.invoke("Towns?", thread_id="t", request_id="r")
            assert raised.value.partial_text == "1. Bergen"
        else:
            assert agent.invoke("Towns?", thread_id="t", request_id="r") == "1. Oslo"
            assert texts(runtime.history("t")) == ["Towns?", "1. Oslo"]
            assert runtime.status("t").cancel_reason is None


def test_ctrl_c_is_a_shutdown_and_a_stop_afterwards_makes_it_final(runtime):
    agent = Agent("a", model=ScriptedModel(KeyboardInterrupt()), runtime=runtime)
    with pytest.raises(KeyboardInterrupt):
        agent.invoke("hi", thread_id="t", request_id="r")
    assert runtime.status("t").cancel_reason == "shutdown"
    assert runtime.cancel("t")
    with pytest.raises(RunCancelledError):
        agent.invoke("hi", thread_id="t", request_id="r")


def test_an_abandoned_request_stays_cancelled_once_the_thread_has_moved_on(runtime):
    agent = halting(runtime, "Next.")
    leave(agent.session("Towns?", thread_id="t", request_id="r"), runtime)
    agent.invoke("Other", thread_id="t")
    with pytest.raises(RunCancelledError):
        agent.invoke("Towns?", thread_id="t", request_id="r")


def test_the_text_of_a_member_that_a_guarded_agent_runs_is_not_stored(runtime):
    def ask(ctx: RunContext) -> str:
        return ctx.run(halting(None), "Towns?")

    model, checks = ScriptedModel(call("ask")), [lambda answer: None]
    stopped(Agent("a", model=model, tools=[ask], output_guardrails=checks, runtime=runtime))
    assert "1. Bergen" not in texts(runtime.history("t"))
