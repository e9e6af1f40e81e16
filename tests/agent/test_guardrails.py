import threading
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import AfterValidator

from agents_sync import (
    Agent,
    Block,
    ConfigurationError,
    GuardrailError,
    Middleware,
    OutputError,
    Parallel,
    Pipeline,
    RunCancelledError,
    RunContext,
    Skill,
    ThinkingDelta,
    ThreadStateError,
    Token,
    Usage,
    UsageError,
)
from agents_sync.model import ThinkingChunk
from agents_sync.testing import ScriptedModel, call
from support.stored import echo, kinds, texts, worker
from support.waiting import PATIENCE, wait_until
from tests.compose.parts import code, says


def no_secrets(text):
    if "secret" in text:
        raise Block("It has a secret.")


def never(text):
    raise Block("Never.")


def shown(events):
    return [event.text for event in events if isinstance(event, Token | ThinkingDelta)]


def test_they_pass_or_rewrite_in_order_and_only_the_result_is_kept(runtime):
    agent = echo(
        runtime,
        input_guardrails=[lambda text: text.replace("secret", "***"), no_secrets],
        output_guardrails=[lambda text, ctx: text + ctx.context, lambda text: text.upper()],
    )
    assert agent.invoke("my secret", thread_id="t", context=" ok") == "RE: MY *** OK"
    assert texts(agent.model.requests[0].messages) == ["my ***"]
    assert texts(runtime.history("t")) == ["my ***", "RE: MY *** OK"]


def test_a_typed_answer_may_be_changed_in_place(runtime):
    @dataclass
    class Card:
        number: str

    def mask(card):
        card.number = "***"

    model = ScriptedModel([ThinkingChunk("4111"), '{"number": "4111"}'])
    agent = Agent("a", model=model, output_type=Card, output_guardrails=[mask], runtime=runtime)
    assert agent.invoke("go", thread_id="t") == Card("***")
    assert "4111" not in repr(runtime.history("t"))


@pytest.mark.parametrize("phase", ["input", "output"])
def test_a_block_deletes_the_turn_keeps_its_events_and_is_final(runtime, phase):
    echo(runtime).invoke("earlier", thread_id="t")
    agent = worker(runtime, **{f"{phase}_guardrails": [never]})
    session = agent.session("go", thread_id="t", request_id="r")
    *_, blocked, failed, outcome = session.iter_events()
    assert kinds([blocked, failed]) == ["GuardrailBlocked", "RunFailed"]
    assert (blocked.guardrail, blocked.phase) == ("never", phase)
    error = outcome.cause
    assert (error.guardrail, error.phase, error.reason) == ("never", phase, "Never.")
    assert (session.messages, session.usage) == ([], None if phase == "input" else Usage(6, 8))
    assert texts(runtime.history("t")) == ["earlier", "re: earlier"]
    assert runtime.events("t")[-2:] == [blocked, failed]
    assert runtime.status("t").state == "blocked"
    with pytest.raises(ThreadStateError, match="blocked by a guardrail"):
        agent.recover("t")
    assert echo(runtime).invoke("later", thread_id="t") == "re: later"
    with pytest.raises(GuardrailError) as again:
        agent.invoke("go", thread_id="t", request_id="r")
    assert (again.value.guardrail, again.value.phase) == ("never", phase)
    assert len(agent.model.requests) == (0 if phase == "input" else 2)


def test_a_block_keeps_the_unfinished_turn_that_it_closed(runtime):
    with pytest.raises(ZeroDivisionError):
        worker(runtime, lambda task, key: 1 / (task != "answer")).invoke("go", thread_id="t")
    with pytest.raises(GuardrailError):
        echo(runtime, input_guardrails=[never]).invoke("bad", thread_id="t")
    assert texts(runtime.history("t")) == ["go", "", "A", "B", "C"]


@pytest.mark.parametrize("place", ["pipeline", "parallel", "subagent", "handoff", "code"])
def test_a_members_block_blocks_the_whole_turn(runtime, place):
    guarded = echo(None, output_guardrails=[never])
    whole = {
        "pipeline": lambda: echo(None) | guarded,
        "parallel": lambda: Parallel(Agent("a", model=ScriptedModel(threading.Event())), guarded),
        "subagent": lambda: Agent(
            "a",
            model=ScriptedModel(call("echo", task="go")),
            subagents=[guarded],
            on_error=lambda error, call: "No handler may hide it.",
        ),
        "handoff": lambda: Agent(
            "a",
            model=ScriptedModel(call("transfer_to_echo")),
            handoffs=[echo(None)],
            output_guardrails=[never],
        ),
        "code": lambda: Agent(
            "a", skills=[Skill("s", implemented_by=lambda text: text)], output_guardrails=[never]
        ),
    }[place]()
    with pytest.raises(GuardrailError):
        whole.with_runtime(runtime).invoke("go", thread_id="t")
    assert (runtime.status("t").state, runtime.history("t")) == ("blocked", [])


def calls_another_run(runtime, **options):
    def consult() -> str:
        """Ask an agent of its own."""
        return echo(None, input_guardrails=[never]).invoke("hello")

    model = ScriptedModel(call("consult"), lambda request: texts(request.messages)[-1])
    return Agent("a", model=model, tools=[consult], runtime=runtime, **options)


def test_another_runs_block_is_an_ordinary_failure(runtime):
    with pytest.raises(GuardrailError):
        calls_another_run(runtime).invoke("go", thread_id="t")
    assert (runtime.status("t").state, runtime.history("t")[0].text) == ("failed", "go")
    assert kinds(runtime.events("t"))[-2:] == ["TaskFailed", "RunFailed"]


def test_another_runs_block_reaches_on_error(runtime):
    agent = calls_another_run(runtime, on_error=lambda error, call: error.reason)
    assert agent.invoke("go", thread_id="t") == "Never."


def test_turn_middleware_may_answer_in_a_blocked_answers_place(runtime):
    class Apologise(Middleware):
        def wrap_turn(self, ctx, input, call_next):
            try:
                return call_next(input)
            except GuardrailError:
                return "Sorry."

    agent = echo(runtime, output_guardrails=[never], middleware=[Apologise()])
    assert agent.invoke("go", thread_id="t") == "Sorry."
    assert texts(runtime.history("t")) == ["go", "Sorry."]


def test_a_verdict_is_not_asked_for_again_on_recovery(runtime):
    asked = []
    first = echo(runtime, input_guardrails=[asked.append], output_guardrails=[asked.append])
    last = Agent("last", model=ScriptedModel(OSError(), "ok"), input_guardrails=[asked.append])
    with pytest.raises(OSError):
        (first | last).invoke("go", thread_id="t")
    assert ((first | last).recover("t"), asked) == ("ok", ["go", "re: go", "re: go"])


@pytest.mark.parametrize(
    ("guardrail", "tokens"),
    [(no_secrets, ["two ", "words"]), (lambda text: "other", ["other"]), (never, [])],
)
def test_hold_output_shows_only_what_has_passed(guardrail, tokens):
    def look() -> str:
        """Look."""
        return "seen"

    model = ScriptedModel(["aside", call("look")], [ThinkingChunk("hm"), "two ", "words"])
    agent = Agent("a", model=model, tools=[look], output_guardrails=[guardrail], hold_output=True)
    assert shown(agent.session("go").iter_events()) == tokens


def test_held_text_is_not_in_a_cancelled_outcome():
    said = threading.Event()
    model = ScriptedModel(["secret", said.set, threading.Event()])
    session = Agent("a", model=model, output_guardrails=[never], hold_output=True).stream("go")
    assert said.wait(PATIENCE)
    session.cancel()
    with pytest.raises(RunCancelledError) as raised:
        session.result()
    assert raised.value.partial_text == ""


def test_with_hold_output_off_the_tokens_come_first():
    agent = echo(None, output_guardrails=[never], hold_output=False)
    assert shown(agent.session("x").iter_events()) == ["re: ", "x"]


@pytest.mark.parametrize(
    ("phase", "guardrail", "error", "message"),
    [
        ("input", lambda text: False, OutputError, "raise Block"),
        ("output", lambda text: True, OutputError, "raise Block"),
        ("input", lambda text: 7, OutputError, "Guardrail .* str"),
        ("output", lambda text: 7, OutputError, "Guardrail .* str"),
        ("input", lambda text: text.typo, AttributeError, "typo"),
        ("output", lambda text: text.typo, AttributeError, "typo"),
        ("input", lambda text, ctx: ctx.ask(text), UsageError, "cannot wait"),
        ("output", lambda text, ctx: ctx.ask(text), UsageError, "cannot wait"),
    ],
)
def test_a_faulty_guardrail_lets_nothing_through(runtime, phase, guardrail, error, message):
    with pytest.raises(error, match=message):
        echo(runtime, **{f"{phase}_guardrails": [guardrail]}).invoke("go", thread_id="t")
    assert runtime.status("t").state == "failed"
    assert texts(runtime.history("t")) == ([] if phase == "input" else ["go"])


def test_what_cannot_be_a_guardrail_is_refused_at_construction():
    async def later(text): ...

    for bad in (no_secrets, ["text"], [later], [lambda: None]):
        with pytest.raises(ConfigurationError):
            echo(None, input_guardrails=bad)


def test_a_guardrail_can_run_an_agent_and_its_work_is_deleted_too(runtime):
    def judged(text: str, ctx: RunContext) -> None:
        no_secrets(ctx.run(echo(None), text))

    session = echo(runtime, input_guardrails=[judged]).session("secret", thread_id="t")
    with pytest.raises(GuardrailError):
        session.result()
    assert (session.usage, runtime.history("t")) == (Usage(3, 4), [])


def test_a_block_outranks_a_failure_beside_it(runtime):
    checking = threading.Event()

    def slow(text, ctx):
        checking.set()
        wait_until(lambda: ctx.cancelled)
        raise Block("Never.")

    failing = Agent("a", model=ScriptedModel([checking, OSError()]))
    with pytest.raises(GuardrailError):
        Parallel(failing, echo(runtime, input_guardrails=[slow])).invoke("bad", thread_id="t")
    assert (runtime.status("t").state, runtime.history("t")) == ("blocked", [])


def test_blank_text_between_pieces_of_code_may_pass_a_guardrail():
    blank = code("blank", lambda text: "")
    assert (blank | code("count", len, gives=int, input_guardrails=[no_secrets])).invoke("x") == 0


@pytest.mark.parametrize("place", ["member", "handoff target"])
def test_only_the_outermost_agents_guardrails_rewrite_the_history(runtime, place):
    guarded = echo(runtime, input_guardrails=[lambda text: "***"])
    first = says("first", call("transfer_to_echo"), handoffs=[guarded])
    whole = Pipeline(guarded) if place == "member" else first
    whole.invoke("secret", thread_id="t")
    assert guarded.model.requests[0].messages[0].text == "***"
    assert runtime.history("t")[0].text == "secret"


def test_one_added_before_recovery_sees_only_what_is_not_yet_stored(runtime):
    with pytest.raises(OSError):
        says("a", OSError(), runtime=runtime).invoke("go", thread_id="t")
    rules = {"input_guardrails": [never], "output_guardrails": [lambda text: text.upper()]}
    assert says("a", "ok", runtime=runtime, **rules).recover("t") == "OK"


def test_a_block_deletes_the_turn_even_if_the_run_is_cancelled_while_it_unwinds(runtime):
    running = threading.Event()

    def slow(text, ctx):
        running.set()
        wait_until(lambda: ctx.cancelled)
        runtime.cancel("t", wait=False)
        return text

    def later(text):
        assert running.wait(PATIENCE)
        raise Block("Never.")

    with pytest.raises(RunCancelledError):
        whole = Parallel(code("slow", slow), echo(runtime, input_guardrails=[later]))
        whole.invoke("bad", thread_id="t")
    assert (runtime.status("t").state, runtime.history("t")) == ("blocked", [])


def test_a_value_that_passes_is_not_transformed_again():
    share = Annotated[float, AfterValidator(lambda percent: percent / 100)]
    passes = [lambda value: None, lambda value: value]
    assert says("a", "50", output_type=share, output_guardrails=passes).invoke("go") == 0.5
