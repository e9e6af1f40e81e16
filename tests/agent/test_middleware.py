from dataclasses import replace

import pytest

from agents_sync import (
    Agent,
    Answer,
    Budget,
    BudgetExceededError,
    ConfigurationError,
    DeadlineExceededError,
    Deny,
    Fallback,
    Message,
    Middleware,
    ModelCallCompleted,
    ModelCallStarted,
    Price,
    ProviderError,
    Retry,
    RunSuspendedError,
    Runtime,
    Token,
    ToolCallFinished,
    ToolExecuted,
    Usage,
    tool,
)
from agents_sync.kernel.scope import Scope
from agents_sync.model import LlmRequest, LlmResponse
from agents_sync.testing import ScriptedModel, call
from support.provider_server import Cut
from support.stored import echo, texts, worker
from tests.compose.parts import code, of, says, suspend

DOWN = ProviderError("down", status=503, retryable=True)


def run(model, *middleware, **options):
    agent = Agent("a", model=model, middleware=middleware, **options)
    return list(agent.session("go").iter_events())


def hooks(**functions):
    return type("Hooks", (Middleware,), {k: staticmethod(f) for k, f in functions.items()})()


def noting(name, notes):
    def around(what):
        def wrap(ctx, value, call_next):
            notes.append(f"{name}({what}")
            result = call_next(value)
            notes.append(f"){name}")
            return result

        return wrap

    return hooks(**{f"wrap_{what}": around(what) for what in ("turn", "model", "tool")})


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(Scope, "sleep", lambda self, seconds: waits.append(seconds))
    return waits


def test_the_first_registered_is_outermost():
    notes = []
    worker(None, middleware=[noting("x", notes), noting("y", notes)]).invoke("go")
    inner = [f"x({what} y({what} )y )x" for what in ["model", "tool", "tool", "tool", "model"]]
    assert " ".join(notes) == f"x(turn y(turn {' '.join(inner)} )y )x"


def test_on_recovery_it_wraps_the_turn_again_but_no_finished_task():
    runtime, notes = Runtime("memory://"), []
    with pytest.raises(ZeroDivisionError):
        worker(runtime, lambda task, key: 1 / (task != "c")).invoke("go", thread_id="t")
    worker(runtime, middleware=[noting("x", notes)]).recover("t")
    assert " ".join(notes) == "x(turn x(tool )x x(model )x )x"


def test_turn_middleware_that_tries_again_repeats_no_finished_task():
    def again(ctx, input, call_next):
        try:
            return call_next(input)
        except ZeroDivisionError:
            return call_next(input)

    def note(task, key):
        ran.append(task)
        return 1 / (ran != ["plan", "a", "b"])

    ran = []
    assert worker(None, note, middleware=[hooks(wrap_turn=again)]).invoke("go") == "ABC"
    assert ran == ["plan", "a", "b", "b", "c", "answer"]


def test_it_may_change_a_request_the_arguments_and_a_result():
    def system(ctx, call, call_next):
        return call_next(replace(call, request=replace(call.request, system="Changed.")))

    def double(ctx, call, call_next):
        return call_next(replace(call, arguments={"name": call.arguments["name"] * 2})) + "."

    agent = worker(None, middleware=[hooks(wrap_model=system, wrap_tool=double)])
    assert agent.invoke("go") == "AA.BB.CC."
    assert {request.system for request in agent.model.requests} == {"Changed."}


def test_a_denied_tool_does_not_run_or_ask_and_the_model_is_told():
    def deny(ctx, call, call_next):
        raise Deny("Not today.")

    ran = []
    pay = tool(lambda: ran.append(1), name="pay", needs_approval=True)
    model = ScriptedModel(call("pay"), lambda request: texts(request.messages)[-1])
    events = run(model, hooks(wrap_tool=deny), tools=[pay])
    assert (events[-1].output, ran) == ("This call was denied. Not today.", [])
    assert [event.outcome for event in of(ToolExecuted, events)] == ["denied"]
    assert [event.is_error for event in of(ToolCallFinished, events)] == [True]


def test_an_approvers_edit_goes_through_middleware_too():
    def limit(ctx, call, call_next):
        if call.arguments["amount"] > 10:
            raise Deny("Too much.")
        return call_next(call)

    @tool(needs_approval=True)
    def pay(amount: int) -> str:
        """Pay."""
        return "paid"

    model = ScriptedModel(call("pay", amount=1), lambda request: texts(request.messages)[-1])
    agent = Agent("a", model=model, tools=[pay], middleware=[hooks(wrap_tool=limit)])
    agent = agent.with_runtime(Runtime("memory://"))
    with pytest.raises(RunSuspendedError) as raised:
        agent.invoke("go", thread_id="t")
    assert "Too much" in agent.resume(
        "t", [Answer.edit(raised.value.pending[0].id, {"amount": 99})]
    )


def test_retry_numbers_attempts_under_one_task(provider_server, protocol):
    provider_server.reply("half", Cut())
    provider_server.reply("whole")
    events = run(provider_server.client(protocol), Retry(delay=0))
    assert [(event.attempt, event.text) for event in of(Token, events)] == [
        (1, "half"),
        (2, "whole"),
    ]
    assert [event.attempt for event in of(ModelCallStarted, events)] == [1, 2]
    assert [event.attempts for event in of(ModelCallCompleted, events)] == [2]
    assert len({event.task_id for event in events if hasattr(event, "task_id")}) == 1
    assert (events[-1].output, of(ModelCallCompleted, events)[0].provider) == (
        "whole",
        protocol.partition("-")[0],
    )


def test_no_tool_runs_from_an_abandoned_attempt():
    ran = []
    model = ScriptedModel([call("pay"), DOWN], "ok")
    events = run(model, Retry(delay=0), tools=[tool(lambda: ran.append(1), name="pay")])
    assert (events[-1].output, ran) == ("ok", [])
    assert [event.is_error for event in of(ToolCallFinished, events)] == [True]


def test_retry_doubles_its_wait_unless_told_and_then_gives_up(waits):
    told = ProviderError("busy", status=429, retryable=True, retry_after=7)
    model = ScriptedModel(DOWN, told, DOWN, DOWN, DOWN, "never")
    assert run(model, Retry(5, delay=20))[-1].cause is DOWN
    assert waits[1] == 7
    for wait, longest in zip(waits, [20, 7, 80, 120], strict=True):
        assert 0.75 * longest <= wait <= longest


@pytest.mark.parametrize(
    "error",
    [
        ProviderError("bad key", status=401),
        ProviderError("tomorrow", status=429, retryable=True, retry_after=86400),
        OSError("not the provider's"),
    ],
    ids=str,
)
def test_what_retry_cannot_help_is_raised_at_once(waits, error):
    assert (run(ScriptedModel(error, "never"), Retry())[-1].cause, waits) == (error, [])


def test_a_deadline_interrupts_the_wait():
    agent = Agent("a", model=ScriptedModel(DOWN, "never"), middleware=[Retry(delay=120)])
    with pytest.raises(DeadlineExceededError):
        agent.invoke("go", timeout=0.05)


@pytest.mark.parametrize("retry_first", [True, False])
def test_fallback_and_retry_nest_in_the_order_given(retry_first):
    order = []

    def model(name, *replies):
        return ScriptedModel(*[[lambda: order.append(name), each] for each in replies], model=name)

    middleware = [Retry(2, delay=0), Fallback(model("b", DOWN, "ok"))]
    events = run(model("a", DOWN, DOWN), *middleware[:: 1 if retry_first else -1])
    assert "".join(order) == ("abab" if retry_first else "aabb")
    assert [(each.model, each.attempts) for each in of(ModelCallCompleted, events)] == [("b", 4)]


def test_fallback_raises_the_last_error_and_starts_afresh_at_each_call():
    last = ProviderError("last")
    first = ScriptedModel(DOWN, "first")
    agent = Agent("a", model=first, middleware=[Fallback(ScriptedModel(DOWN), ScriptedModel(last))])
    with pytest.raises(ProviderError, match="last"):
        agent.invoke("go")
    assert agent.invoke("go") == "first"


@pytest.mark.parametrize(
    "make",
    [
        lambda: Retry(0),
        lambda: Retry(delay=-1),
        lambda: Retry(delay=121),
        lambda: Fallback(),
        lambda: Fallback([ScriptedModel()]),
        lambda: echo(None, middleware=[Retry]),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ConfigurationError):
        make()


def test_each_attempt_that_returns_is_counted_at_its_own_price():
    def second_opinion(ctx, call, call_next):
        call_next(call)
        call_next(replace(call, client=unpriced))
        return call_next(replace(call, client=dear))

    usage = Usage(1_000_000, 500_000, cached_tokens=250_000)
    cheap = ScriptedModel("one", usage=usage, price=Price(4, 2, cached_input=1))
    unpriced = ScriptedModel("two", usage=usage)
    dear = ScriptedModel("three", usage=usage, price=Price(8, 20))
    events = run(cheap, hooks(wrap_model=second_opinion))
    assert [(each.attempts, each.estimated_cost) for each in of(ModelCallCompleted, events)] == [
        (1, 4.25),
        (2, None),
        (3, 18),
    ]
    assert (events[-1].output, events[-1].usage) == ("three", usage + usage + usage)


def test_no_usage_means_no_cost():
    [completed] = of(ModelCallCompleted, run(ScriptedModel("ok", price=Price(1, 1))))
    assert (completed.usage, completed.estimated_cost) == (None, None)


def test_middleware_that_answers_by_itself_makes_no_attempt():
    cache = hooks(wrap_model=lambda ctx, call, call_next: LlmResponse(Message.assistant("kept")))
    events = run(ScriptedModel(), cache)
    assert (events[-1].output, of(ModelCallStarted, events)) == ("kept", [])
    assert [event.attempts for event in of(ModelCallCompleted, events)] == [0]


@pytest.mark.parametrize("hook", ["wrap_turn", "wrap_model"])
@pytest.mark.parametrize("streams", [False, True])
def test_a_hooks_own_call_is_accounted_but_not_shown(hook, streams):
    judge = ScriptedModel("private", model="judge", usage=Usage(100, 0), price=Price(10_000, 0))

    def consult(ctx, value, call_next):
        client, request = ctx.accounted(judge), LlmRequest((Message.user("Fine?"),))
        list(client.chat_stream(request)) if streams else client.chat(request)
        return call_next(value)

    events = run(ScriptedModel("ok", usage=Usage(1, 1)), hooks(**{hook: consult}))
    assert [(e.model, e.attempts, e.estimated_cost) for e in of(ModelCallCompleted, events)] == [
        ("judge", 0, 1),
        ("scripted", 1, None),
    ]
    assert ([event.text for event in of(Token, events)], events[-1].usage) == (
        ["ok"],
        Usage(101, 1),
    )


def test_an_accounted_call_counts_against_the_budget_and_stops_with_the_run():
    def consulting(judge, **options):
        def consult(text, ctx):
            ctx.accounted(judge).chat(LlmRequest((Message.user(text),)))

        return echo(None, input_guardrails=[consult], **options)

    with pytest.raises(BudgetExceededError):
        consulting(ScriptedModel("ok", usage=Usage(99, 0)), budget=Budget(max_tokens=50)).invoke(
            "x"
        )
    with pytest.raises(DeadlineExceededError):
        consulting(ScriptedModel([3600.0])).invoke("x", timeout=0.05)


def twice(ctx, value, call_next):
    try:
        return call_next(value)
    except ProviderError:
        return call_next(value)


def test_tool_middleware_that_tries_a_subagent_again_repeats_no_finished_task():
    charged = []

    def charge() -> str:
        """Charge the card."""
        charged.append(1)
        return "Charged."

    def reply(request):
        if request.messages[-1].role == "user":
            return call("charge")
        return DOWN if len(child.model.requests) == 2 else "Paid."

    child = says("child", reply, tools=[charge])
    script = call("child", task="Pay."), "Done."
    parent = says("parent", *script, subagents=[child], middleware=[hooks(wrap_tool=twice)])
    assert (parent.invoke("go"), charged) == ("Done.", [1])


def test_an_answer_given_in_a_failures_place_stands_in_a_replay():
    def apologise(ctx, input, call_next):
        try:
            return call_next(input)
        except ProviderError:
            return "Sorry."

    first = says("first", DOWN, "Another answer.", middleware=[hooks(wrap_turn=apologise)])
    send = code("send", lambda text, ctx: f"{ctx.ask(f'Send {text}?')}: {text}")
    with Runtime("memory://") as runtime:
        whole = (first | send).with_runtime(runtime)
        *events, outcome = whole.resume_session("t", suspend(whole, "go")).iter_events()
    assert outcome.output == "yes: Sorry."
    assert "first" not in {event.agent_id for event in events}


def test_model_and_tool_middleware_stay_with_their_agent_and_the_turns_goes_along():
    notes = []
    target = says("target", call("look"), "Seen.", tools=[tool(lambda: "it", name="look")])
    first = says(
        "a", call("transfer_to_target"), handoffs=[target], middleware=[noting("x", notes)]
    )
    assert first.invoke("go") == "Seen."
    assert " ".join(notes) == "x(turn x(model )x x(tool )x )x"


@pytest.mark.parametrize("method", ["wrap_turn", "wrap_model", "wrap_tool"])
def test_async_middleware_is_refused(method):
    async def later(ctx, value, call_next): ...

    with pytest.raises(ConfigurationError, match=f"Hooks.{method} cannot be `async def`"):
        hooks(**{method: later})


def test_another_input_after_a_failure_is_read_with_the_finished_calls_results():
    def reworded(ctx, input, call_next):
        try:
            return call_next(input)
        except ProviderError:
            return call_next("Pay, briefly.")

    charged = []
    charge = tool(lambda: charged.append(1) or "Charged.", name="charge")
    middleware = [hooks(wrap_turn=reworded)]
    agent = says("a", call("charge"), DOWN, "Paid.", tools=[charge], middleware=middleware)
    assert (agent.invoke("Pay."), charged) == ("Paid.", [1])
    query, _, result = texts(agent.model.requests[-1].messages)
    assert (query, result) == ("Pay, briefly.", "Charged.")
