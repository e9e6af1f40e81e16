import datetime
import enum
import json
from dataclasses import dataclass
from typing import Any, Generic, NotRequired, TypedDict, TypeVar

import pytest
from pydantic import BaseModel, Field

from agents_sync import ConfigurationError, StoreError
from agents_sync.codec import codec_for, explain, jsonable, to_text

T = TypeVar("T")


@dataclass(frozen=True)
class A:
    x: int


@dataclass(frozen=True)
class B:
    x: int


@dataclass(frozen=True, slots=True)
class Holder:
    item: A | B
    more: "tuple[Holder, ...]" = ()


class Model(BaseModel):
    item: A | B = Field(alias="Item")


class Colour(enum.Enum):
    RED = "red"


class Tree(TypedDict):
    """A tree."""

    label: str
    children: "NotRequired[list[Tree]]"


class Loose(Tree, total=False):
    note: str


class Box(TypedDict, Generic[T]):
    item: T


@dataclass
class Garden:
    trees: list[Loose]


@dataclass(eq=False)
class Plain:
    x: int


class Derived(Plain):
    pass


class Login(BaseModel):
    item: A | B
    password: str | None = Field(None, exclude=True)


def through_a_store(form, value):
    codec = codec_for(form)
    return codec.restore(json.loads(json.dumps(codec.store(value))))


@pytest.mark.parametrize(
    ("form", "value"),
    [
        (str, "a\udc80"),
        (A | B, A(1)),
        (A | B, B(1)),
        (A | B | None, None),
        (tuple[A | B, str], (B(1), "x")),
        (tuple[A, str] | tuple[B, str], (B(1), "x")),
        (list[A | B], [B(1), A(1), B(2)]),
        (dict[int, A | B], {3: B(1)}),
        (Holder, Holder(B(1), (Holder(A(2)), Holder(B(3))))),
        (Model, Model(Item=B(1))),
        (str | Colour, Colour.RED),
        (list[str | datetime.date], ["2020-01-02", datetime.date(2020, 1, 2)]),
        (list[int] | tuple[int, ...], (1, 2)),
        (Tree, {"label": "a", "children": [{"label": "b"}]}),
        (Any, {"a": [1, None]}),
    ],
)
def test_a_stored_value_comes_back_the_same(form, value):
    assert repr(through_a_store(form, value)) == repr(value)


@pytest.mark.parametrize(
    ("form", "value"),
    [
        (Any, A(1)),
        (Any, (1, 2)),
        (Any, object()),
        (Plain, Derived(1)),
        (list[A], [B(1)]),
        (Login, Login(item=B(1), password="secret")),
    ],
)
def test_a_value_that_would_come_back_different_is_refused(form, value):
    with pytest.raises(StoreError, match="cannot be stored"):
        codec_for(form).store(value)


def test_a_class_with_no_equality_is_compared_by_its_fields():
    assert through_a_store(list[Plain], [Plain(4)])[0].x == 4


def test_typings_own_typed_dicts_work_wherever_they_are():
    garden = codec_for(Garden).parse('{"trees": [{"label": "a", "children": [{"label": "b"}]}]}')
    assert garden == Garden([{"label": "a", "children": [{"label": "b"}]}])
    definitions = codec_for(Garden).schema()["$defs"]
    assert definitions["Loose"]["required"] == ["label"]
    assert definitions["Tree"]["description"] == "A tree."
    assert codec_for(Box[int]).parse('{"item": 1}') == {"item": 1}
    with pytest.raises(ValueError, match="integer"):
        codec_for(Box[int]).parse('{"item": "one"}')


def test_a_typed_dict_keeps_its_config_and_is_left_as_it_was():
    class Strict(TypedDict):
        x: int

    Strict.__pydantic_config__ = {"extra": "forbid"}
    assert Strict.__annotations__  # From Python 3.14, the first read stores them on the class.
    before = dict(vars(Strict))
    with pytest.raises(ValueError, match="Extra inputs"):
        codec_for(list[Strict]).parse('[{"x": 1, "y": 2}]')
    assert vars(Strict) == before


@dataclass
class Dangling:
    x: "Missing"  # noqa: F821


@pytest.mark.parametrize("form", [Dangling, "Weather", 3, [str], {"type": "object"}, A(1)])
def test_what_is_not_a_type_is_refused_at_once(form):
    with pytest.raises(ConfigurationError, match="not a type that pydantic can check"):
        codec_for(form)


def test_plain_data_is_a_copy_that_any_json_parser_reads():
    value = {"n": [float("nan"), float("-inf")], "name\udc80": A(1), "colour": Colour.RED}
    data = jsonable(value)
    assert data == {"n": ["NaN", "-Infinity"], "name\udc80": {"x": 1}, "colour": "red"}
    assert data["n"] is not value["n"]


def test_what_has_no_json_form_raises_value_error():
    circle, deep = [], []
    circle.append(circle)
    for _ in range(100_000):
        deep = [deep]
    for value in (object(), b"\xff", circle, deep, 10**5000):
        with pytest.raises(ValueError):
            jsonable(value)


def test_text_stays_text_and_the_rest_becomes_json():
    values = ['"é"', Colour.RED, None, {"é": A(1)}]
    assert [to_text(value) for value in values] == ['"é"', "red", "null", '{"é": {"x": 1}}']


def test_an_explanation_is_short_and_does_not_repeat_the_value():
    with pytest.raises(ValueError) as caught:
        codec_for(dict[str, int]).validate({"k" * 10_000 + str(n): "secret" for n in range(100)})
    said = explain(caught.value)
    assert "valid integer" in said
    assert "secret" not in said
    assert len(said) < 4000
