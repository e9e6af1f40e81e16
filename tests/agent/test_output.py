import enum
import json
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal, TypedDict

import pytest
from pydantic import BaseModel, Field

from agents_sync import Agent, Completed, OutputError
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


def test_the_token_limit_ends_text_but_fails_a_typed_answer_or_a_call():
    cut, ran = EndChunk(finish_reason="length"), []
    *_, last = Agent("a", model=ScriptedModel(["It is", cut])).session("Go.").iter_events()
    assert isinstance(last, Completed)
    assert (last.output, last.finish_reason) == ("It is", "length")

    def pay() -> None:
        ran.append(1)

    for reply in ("12", call("pay")):
        agent = Agent("a", model=ScriptedModel([reply, cut]), tools=[pay], output_type=int)
        with pytest.raises(OutputError, match="token limit"):
            agent.invoke("Go.")
    assert ran == []
