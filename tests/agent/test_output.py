import enum
import json
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal, TypedDict

import pytest
from pydantic import AfterValidator, BaseModel, Field

from agents_sync import Agent, Completed, Middleware, OutputError, Runtime, Skill, StoreError
from agents_sync.model import EndChunk
from agents_sync.testing import ScriptedModel, call


@dataclass
class Point:
    x: int


@dataclass
class Tree:
    children: "list[Tree]"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    full_name: str = Field(alias="fullName")


class Row(TypedDict):
    value: int


class Thread(TypedDict):
    replies: "list[Thread]"


class Mood(enum.Enum):
    GLAD = "glad"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("form", "reply", "expected"),
    [
        (Point, '{"x": 1}', Point(1)),
        (Point, '```JSON\r\n{"x": 1}\r\n```\r\n', Point(1)),
        (Point, '```{"x": 1}```', Point(1)),
        (Tree, '{"children": [{"children": []}]}', Tree([Tree([])])),
        (Thread, '{"replies": [{"replies": []}]}', {"replies": [{"replies": []}]}),
        (Row, '{"value": 1}', {"value": 1}),
        (list[Row], '{"value": [{"value": 1}]}', [{"value": 1}]),
        (list[Tree], '[{"children": []}]', [Tree([])]),
        (Pet, '{"value": {"kind": "dog", "fullName": "Rex"}}', Dog(kind="dog", fullName="Rex")),
        (Cat | Dog, '{"kind": "cat"}', Cat(kind="cat")),
        (Row | None, '{"value": 1}', {"value": 1}),
        (Point | None, '{"value": null}', None),
        (Point | str, "No such point.", "No such point."),
        (dict[str, int], '{"value": {"a": 1}}', {"a": 1}),
        (dict[str, int], '{"value": 1, "b": 2}', {"value": 1, "b": 2}),
        (Mood, '{"value": "glad"}', Mood.GLAD),
        (Mood, "glad\n", Mood.GLAD),
        (Mood, "```\nglad\n```", Mood.GLAD),
        (Literal["1", "2"], "2", "2"),
        (Decimal, '{"value": "0.1000000000000000000001"}', Decimal("0.1000000000000000000001")),
        (bool, "false", False),
        (int, '{"value": 0}', 0),
        (str, ' {"x": 1} ', ' {"x": 1} '),
    ],
)
def test_an_answer_becomes_the_declared_type(form, reply, expected):
    model = ScriptedModel(reply)
    assert repr(Agent("a", model=model, output_type=form).invoke("Go.")) == repr(expected)
    schema = model.requests[0].output_schema
    assert schema is None if form is str else schema["type"] == "object"


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (Point, " \n"),
        (Point, "It is at 1."),
        (Point, '{"x": 1'),
        (Point, '{"x": 1} {"x": 2}'),
        (Point, '{"x": 1.5}'),
        (Point, "\ud800"),
        (Mood, "\ud800"),
        (Mood, "``````"),
        (Point | str, '{"value": {"x": 1'),
        (Tree, '{"children": [' * 50_000),
        (list[int], json.dumps(["x"] * 20_000)),
        (int, "9" * 100_000),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_an_unusable_answer_is_asked_for_twice_more_with_the_schema(form, reply):
    model = ScriptedModel(lambda request: [reply])
    with pytest.raises(OutputError, match="in 3 tries") as caught:
        Agent("a", model=model, output_type=form).invoke("Go.")
    assert len(str(caught.value)) < 2000
    assert len(model.requests) == 3
    for request in model.requests[1:]:
        assert json.loads(request.messages[-1].text.splitlines()[-1]) == request.output_schema


def test_the_model_is_told_why_and_the_failed_try_is_not_kept():
    def now() -> str:
        return "noon"

    model = ScriptedModel(call("now"), '{"x": "one"}', '{"x": 1}')
    session = Agent("a", model=model, tools=[now], output_type=Point).session("Go.")
    assert session.result() == Point(1)
    *_, wrong, told = model.requests[2].messages
    assert wrong.text == '{"x": "one"}'
    assert "x: Input should be a valid integer" in told.text
    assert [request.allow_tools for request in model.requests] == [True, True, False]
    assert [message.text for message in session.messages] == ["Go.", "", "", '{"x": 1}']


def test_a_blank_text_answer_is_asked_for_again():
    assert Agent("a", model=ScriptedModel("", " \n", "Hi.")).invoke("Go.") == "Hi."
    with pytest.raises(OutputError, match="it was blank"):
        Agent("a", model=ScriptedModel("", "", "")).invoke("Go.")


@pytest.mark.parametrize("streaming", [True, False])
def test_a_cut_off_answer_fails_the_turn_and_is_kept_marked(runtime, streaming):
    cut = ["It is", EndChunk(finish_reason="length")]
    model = ScriptedModel(cut, " seven.", cut, "It is late.")
    agent = Agent("a", model=model, runtime=runtime, streaming=streaming)
    with pytest.raises(OutputError, match="allow_cut_off") as caught:
        agent.invoke("Go.", thread_id="t")
    assert caught.value.partial_text == "It is"
    kept = runtime.history("t")[1]
    assert (kept.text, kept.ending, kept.stopped) == ("It is", "cut_off", False)
    agent.invoke("Go on.", thread_id="t")
    assert model.requests[1].messages[1].text == "It is" and runtime.history("t")[1].ending

    with pytest.raises(OutputError):
        agent.invoke("Go.", thread_id="again")
    assert agent.recover("again") == "It is late."
    assert [each.text for each in runtime.history("again")] == ["Go.", "It is late."]


def test_held_text_that_was_cut_off_is_dropped(runtime):
    model = ScriptedModel(["Card 4111", EndChunk(finish_reason="length")])
    guarded = {"output_guardrails": [lambda text: text], "hold_output": True}
    with pytest.raises(OutputError) as caught:
        Agent("a", model=model, runtime=runtime, **guarded).invoke("Go.", thread_id="t")
    assert caught.value.partial_text == "" and len(runtime.history("t")) == 1


def test_allow_cut_off_accepts_text_but_not_a_typed_answer_or_a_call():
    cut, ran = EndChunk(finish_reason="length"), []
    session = Agent("a", model=ScriptedModel(["It is", cut]), allow_cut_off=True).session("Go.")
    *_, last = session.iter_events()
    assert isinstance(last, Completed)
    assert (last.output, last.finish_reason) == ("It is", "length")
    assert session.messages[-1].ending == "cut_off"

    def pay() -> None:
        ran.append(1)

    for reply in ("12", call("pay")):
        agent = Agent(
            "a", model=ScriptedModel([reply, cut]), tools=[pay], output_type=int, allow_cut_off=True
        )
        with pytest.raises(OutputError, match="token limit"):
            agent.invoke("Go.")
    assert ran == []


Fraction = Annotated[float, AfterValidator(lambda percent: percent / 100)]


class Fixed(Middleware):
    def __init__(self, answer):
        self.answer = answer

    def wrap_turn(self, ctx, input, call_next):
        return self.answer


def fraction(name="a", **options):
    return Agent(name, output_type=Fraction, **options)


@pytest.mark.parametrize(
    "agent",
    [
        fraction(model=ScriptedModel("50")),
        fraction(model=ScriptedModel("50"), middleware=[Middleware()]),
        fraction(model=ScriptedModel(), middleware=[Fixed(50)]),
        fraction(model=ScriptedModel("50"), output_guardrails=[lambda value: value]),
        fraction(model=ScriptedModel("50"), skills=[Skill("s", transform_output=float)]),
        fraction(skills=[Skill("s", implemented_by=lambda query: 50)]),
        fraction(
            model=ScriptedModel(call("transfer_to_b")),
            handoffs=[fraction("b", model=ScriptedModel("50"))],
        ),
    ],
    ids=["model", "passed on", "middleware", "guardrail", "transform", "code", "handoff"],
)
def test_a_validator_transforms_an_answer_once(agent):
    assert agent.invoke("Go.") == 0.5


def test_an_answer_of_middleware_or_of_another_agent_is_checked():
    with pytest.raises(OutputError, match="must give"):
        fraction(model=ScriptedModel(), middleware=[Fixed("half")]).invoke("Go.")
    counter = Agent("b", model=ScriptedModel("1"), output_type=int)
    model = ScriptedModel(call("transfer_to_b"))
    assert repr(Agent("a", model=model, output_type=float, handoffs=[counter]).invoke("?")) == "1.0"


class Person(TypedDict):
    full_name: Annotated[str, Field(alias="fullName")]


def test_a_typed_dict_with_an_alias_crosses_every_boundary():
    writer = Agent("a", model=ScriptedModel('{"fullName": "Ada"}'), output_type=Person)
    keep = Skill("keep", implemented_by=lambda person: person)
    keeper = Agent("b", skills=[keep], input_type=Person, output_type=Person)
    with Runtime("memory://") as runtime:
        both = (writer | keeper).with_runtime(runtime)
        for _ in range(2):
            assert both.invoke("Who?", thread_id="t", request_id="r") == {"full_name": "Ada"}


def test_on_a_thread_a_value_that_its_validator_would_change_again_is_refused():
    with Runtime("memory://") as runtime, pytest.raises(StoreError, match="come back the same"):
        fraction(model=ScriptedModel("50"), runtime=runtime).invoke("Go.", thread_id="t")
