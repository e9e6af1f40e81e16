"""Configuration, boundaries, skills and budgets."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from agents_sync import (
    Agent,
    Budget,
    BudgetExceededError,
    ConfigurationError,
    InputError,
    OutputError,
    Retry,
    RunContext,
    Skill,
    SkillStarted,
    Token,
    Usage,
    tool,
)
from agents_sync.testing import ScriptedModel, call
from support.waiting import PATIENCE


@dataclass
class Order:
    item: str


def now() -> str:
    return "noon"


def today() -> str:
    return "Monday"


async def later(a, b=None): ...


def agent(**options):
    return Agent("a", **{"model": ScriptedModel(), **options})


CODE = Skill("code", implemented_by=str.upper)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Agent(""), "needs a name"),
        (lambda: Agent("a"), "needs a model"),
        (lambda: agent(model="gpt-4o"), "openai:"),
        (lambda: agent(model=ScriptedModel), "an instance"),
        (lambda: agent(prompt=None), r"function of \(ctx\), not a NoneType"),
        (lambda: agent(prompt=lambda: "Hi."), r"function of \(ctx\)"),
        (lambda: agent(prompt=later), "async def"),
        (lambda: agent(description=None), "must be text"),
        (lambda: agent(tools=now), "must be a list"),
        (lambda: agent(tools=[now, tool(today, name="now")]), "two tools named 'now'"),
        (lambda: agent(tools=[agent()]), "subagents="),
        (lambda: agent(on_error="Sorry."), r"function of \(exception, call\)"),
        (lambda: agent(on_error=lambda error: ""), r"function of \(exception, call\)"),
        (lambda: agent(on_error=later), "async def"),
        (lambda: agent(budget=0), "Budget objects"),
        (lambda: agent(middleware=[Retry]), "Middleware objects"),
        (lambda: agent(input_type="Order"), "not a type"),
        (lambda: agent(output_type=type[int] | threading.Event), "not a type"),
        (lambda: agent(skills=[CODE, Skill("code")]), "two skills"),
        (lambda: agent(skills=[CODE], tools=[now]), "all code"),
        (lambda: agent(skills=[Skill("s", implemented_by="")]), "must be a plain function"),
        (lambda: Agent("a", skills=[CODE, Skill("b", implemented_by=str)]), "select_skill="),
        (lambda: Skill("s", str.upper), "description must be text"),
        (lambda: Skill("s", implemented_by=str.upper, prompt="Hi."), "is code"),
        (lambda: tool("name"), "takes a function and keywords"),
        (lambda: tool(timeout=0), "timeout"),
        (lambda: tool(on_error=lambda: ""), "on_error"),
        (lambda: Budget(max_tokens=False), "whole number"),
        (lambda: Budget(max_model_calls=-1), "None for no limit"),
        (lambda: Budget(max_duration=float("nan")), "max_duration"),
    ],
)
def test_wrong_configuration_is_refused_at_construction(build, message):
    with pytest.raises(ConfigurationError, match=message):
        build()


@pytest.mark.parametrize(("form", "value"), [(str, " \n"), (str, None), (Order, "tea")])
def test_a_wrong_input_never_reaches_the_model(form, value):
    model = ScriptedModel()
    with pytest.raises(InputError):
        agent(model=model, input_type=form).invoke(value)
    assert model.requests == []


def test_a_typed_input_is_shown_as_json_under_a_prompt_made_for_the_call():
    model = ScriptedModel("Yes.")
    shop = agent(model=model, input_type=Order, prompt=lambda ctx: f"Serve {ctx.context}.")
    shop.invoke(Order("té"), context="Ada")
    [request] = model.requests
    assert (request.system, request.messages[0].text) == ("Serve Ada.", '{"item": "té"}')


def test_a_prompt_function_must_return_text():
    with pytest.raises(OutputError, match="must return text, not NoneType"):
        agent(prompt=lambda ctx: None).invoke("Go.")


def test_one_agent_serves_many_threads_at_once():
    together = threading.Barrier(8, timeout=PATIENCE)
    echo = agent(model=ScriptedModel(lambda request: [together.wait, request.messages[0].text]))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo.invoke, "abcdefgh")) == list("abcdefgh")


def test_a_code_skill_needs_no_model_and_its_output_is_checked():
    def order(text: str, ctx: RunContext):
        return Order(text) if ctx.context else text

    shop = Agent("shop", skills=[Skill("order", implemented_by=order)], output_type=Order)
    assert shop.invoke("tea", context=True) == Order("tea")
    with pytest.raises(OutputError, match="must give Order"):
        shop.invoke("tea")


def test_a_skill_has_its_own_prompt_and_tools_or_else_the_agents():
    model = ScriptedModel(lambda request: "Yes.")
    skills = [Skill("own", prompt="Own.", tools=[today]), Skill("bare", tools=[]), Skill("plain")]
    both = agent(model=model, prompt="Ours.", tools=[now], skills=skills, select_skill=lambda q: q)
    for skill in skills:
        both.invoke(skill.name)
    assert [(r.system, [t.name for t in r.tools]) for r in model.requests] == [
        ("Own.", ["today"]),
        ("Ours.", []),
        ("Ours.", ["now"]),
    ]
    with pytest.raises(OutputError, match="are own, bare, plain"):
        both.invoke("other")


def test_the_model_chooses_a_skill_unseen():
    model = ScriptedModel("neither", '{"value": "chat"}', "Hi.")
    session = agent(model=model, skills=[CODE, Skill("chat", "Small talk.")]).session("Go.")
    events = list(session.iter_events())
    assert "- chat: Small talk." in model.requests[0].system
    assert [e.skill_name for e in events if isinstance(e, SkillStarted)] == ["chat"]
    assert [e.text for e in events if isinstance(e, Token)] == ["Hi."]
    assert [message.text for message in session.messages] == ["Go.", "Hi."]


def test_transform_output_makes_the_value_and_its_value_error_asks_again():
    model = ScriptedModel("many", "12")
    counter = agent(model=model, skills=[Skill("count", transform_output=int)], output_type=int)
    assert counter.invoke("Go.") == 12
    assert model.requests[0].output_schema is None
    assert "invalid literal" in model.requests[1].messages[-1].text


@pytest.mark.parametrize(
    ("budget", "limit", "requests", "runs"),
    [
        (None, "max_model_calls", 25, 50),
        (Budget(max_model_calls=0), "max_model_calls", 0, 0),
        (Budget(max_model_calls=None), "max_tool_calls", 51, 100),
        (Budget(max_tool_calls=3), "max_tool_calls", 2, 2),
        (Budget(max_tokens=20), "max_tokens", 3, 4),
    ],
)
def test_a_budget_stops_each_turn_at_its_limit(budget, limit, requests, runs):
    ran = []
    model = ScriptedModel(lambda request: [call("t"), call("t")], usage=Usage(6, 4))
    looping = agent(model=model, tools=[tool(lambda: ran.append(1), name="t")], budget=budget)
    for turn in (1, 2):
        with pytest.raises(BudgetExceededError, match=limit) as caught:
            looping.invoke("Go.")
        assert caught.value.limit == limit
        assert (len(model.requests), len(ran)) == (requests * turn, runs * turn)


def test_max_duration_interrupts_the_model():
    slow = agent(model=ScriptedModel([threading.Event()]), budget=Budget(max_duration=0.01))
    with pytest.raises(BudgetExceededError, match="max_duration"):
        slow.invoke("Go.")


@pytest.mark.parametrize("setting", ["model", "prompt", "budget"])
def test_a_setting_cannot_be_assigned_since_that_would_change_nothing(setting):
    agent = Agent("a", model=ScriptedModel())
    with pytest.raises(AttributeError):
        setattr(agent, setting, getattr(agent, setting))


def test_a_conversation_is_not_given_to_a_namesake_of_the_agent_that_has_it():
    def passing(name, *targets):
        model = ScriptedModel(call(f"transfer_to_{targets[-1].name}"))
        return Agent(name, model=model, handoffs=targets)

    right, wrong = (Agent("x", model=ScriptedModel(text, text)) for text in ("right", "wrong"))
    front = passing("front", passing("b", wrong), passing("c", right))
    first = front.session("Hello.")
    assert first.result() == "right"
    with pytest.raises(ConfigurationError, match="two agents named 'x'"):
        front.invoke("Again.", history=first.messages)
