"""Pydantic's schemas, in the forms that providers take."""

import copy
import datetime
import enum
import json
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from agents_sync.providers.schema import ANTHROPIC, OPENAI, inlined, rooted, strict


class Colour(enum.Enum):
    RED = "red"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    colour: Colour = Field(Colour.RED, description="Of the door.")
    rooms: int = Field(ge=1)
    built: datetime.date | None = None
    default: set[str]  # A field that is named as a keyword is.


class Tree(BaseModel):
    children: list["Tree"]


@pytest.mark.parametrize("grammar", [OPENAI, ANTHROPIC])
def test_objects_are_closed_and_unsupported_keywords_become_words(grammar):
    original = Home.model_json_schema()
    untouched = copy.deepcopy(original)
    closed = strict(original, grammar)
    fields = closed["properties"]
    assert original == untouched
    assert closed["additionalProperties"] is closed["$defs"]["Cat"]["additionalProperties"] is False
    assert fields["pet"].keys() == {"anyOf", "title"}
    assert fields["colour"] == {
        "anyOf": [{"$ref": "#/$defs/Colour"}],
        "description": 'Of the door. (default: "red")',
    }
    assert fields["built"]["anyOf"][0] == {"type": "string", "format": "date"}
    assert fields["default"]["description"] == "(uniqueItems: true)"
    if grammar is OPENAI:
        assert (closed["required"], fields["rooms"]["minimum"]) == (list(fields), 1)
    else:
        assert closed["required"] == original["required"]
        assert fields["rooms"]["description"] == "(minimum: 1)"


def test_a_tools_optional_parameters_stay_optional():
    assert strict(Home.model_json_schema(), OPENAI, may_require=False) is None


@pytest.mark.parametrize("kind", [dict[str, int], dict, Any, list, tuple[int, str]])
@pytest.mark.parametrize("grammar", [OPENAI, ANTHROPIC])
def test_open_types_have_no_strict_form(kind, grammar):
    assert strict(create_model("Open", value=(kind, ...)).model_json_schema(), grammar) is None


def test_recursion():
    schema = Tree.model_json_schema()
    assert strict(schema, ANTHROPIC) is None
    for form in (strict(schema, OPENAI), rooted(schema), inlined(schema)):
        assert (form["type"], "$ref" in form) == ("object", False)
        assert form["properties"]["children"]["items"] == {"$ref": "#/$defs/Tree"}
        assert "Tree" in form["$defs"]


def test_references_are_written_out():
    flat = inlined(Home.model_json_schema())
    assert flat["properties"]["colour"]["enum"] == ["red"]
    assert flat["properties"]["colour"]["description"] == "Of the door."
    assert "$ref" not in json.dumps(flat)


def test_a_tool_with_no_parameters():
    assert rooted({}) == {"type": "object", "properties": {}}
