"""Tools that are described by a JSON Schema."""

import functools
import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents_sync import Agent, ConfigurationError, RunContext, tool
from agents_sync.agent.json_schema import Schema
from agents_sync.model import ToolCall
from agents_sync.testing import ScriptedModel

SEARCH = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "ctx": {"type": "string"},
        "from": {"type": "integer", "maximum": 10, "default": 1, "x-note": "kept"},
        "tags": {"$ref": "#/definitions/a~1b"},
        "elsewhere": {"$ref": "other.json#/definitions/a~1b"},
    },
    "required": ["ctx"],
    "additionalProperties": False,
    "definitions": {"a/b": {"type": "array", "items": {"type": "string"}}},
}


def echo(ctx: RunContext, /, **arguments):
    return {"context": ctx.context, **arguments}


def use(function, schema, arguments):
    model = ScriptedModel(ToolCall("c", "t", json.dumps(arguments)), "Done.")
    tools = [tool(function, name="t", parameters=schema)]
    Agent("a", model=model, tools=tools).invoke("Go.", context="mine")
    return model.requests[0].tools[0], model.requests[1].messages[-1].tool_results[0]


def test_the_schema_is_sent_whole_and_the_arguments_come_as_keywords():
    arguments = {"ctx": "theirs", "from": 2, "elsewhere": 5}
    spec, result = use(echo, SEARCH, arguments)
    assert json.dumps(spec.parameters) == json.dumps(SEARCH)
    assert json.loads(result.content) == {"context": "mine", **arguments}


def test_arguments_are_read_as_those_of_any_tool():
    _, result = use(echo, SEARCH, json.dumps({"ctx": "[]", "from": None, "tags": '["a"]'}))
    assert json.loads(result.content) == {"context": "mine", "ctx": "[]", "tags": ["a"]}


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ({}, "ctx: Field required"),
        ({"ctx": "", "from": 11}, "from: Input should be at most 10"),
        ({"ctx": "", "tags": [1]}, "tags.0: Input should be of type string"),
        ({"ctx": "", "other": 1}, "other: Not permitted"),
        ([1], "Input should be an object"),
    ],
)
def test_arguments_that_do_not_fit_go_back_to_the_model(arguments, fault):
    _, result = use(echo, SEARCH, arguments)
    assert (result.content, result.is_error) == (
        f"The arguments for t are not valid: {fault}",
        True,
    )


@pytest.mark.parametrize("name", ["ctx", "account", "unknown"])
def test_an_open_schema_gives_no_way_to_what_is_not_the_models(name):
    def pay(ctx: RunContext, account, euros=0):
        raise AssertionError("It must not run.")

    _, result = use(functools.partial(pay, account="ours"), {}, {name: "theirs"})
    assert result.is_error
    assert name in result.content


@pytest.mark.parametrize(
    ("function", "schema", "message"),
    [
        (echo, '{"type": "object"}', "not a str"),
        (echo, {"type": "array"}, "JSON Schema of an object"),
        (echo, {"properties": {"a": int}}, "plain data"),
        (lambda b=1: b, {"properties": {"a": {}}}, r"'a'.*\*\*arguments"),
        (lambda a, b: b, {"properties": {"a": {}}}, "'b'"),
    ],
)
def test_a_schema_that_cannot_work_is_refused_when_the_agent_is_built(function, schema, message):
    with pytest.raises(ConfigurationError, match=f"(?i)tool 't'.*{message}"):
        Agent("a", model=ScriptedModel(), tools=[tool(function, name="t", parameters=schema)])


def test_a_schema_that_only_refers_to_itself_does_not_fail_the_run():
    _, result = use(echo, {"properties": {"a": {"$ref": "#/properties/a"}}}, {"a": 1})
    assert "nested too deeply" in result.content


KEYS = st.sampled_from("ab")
DATA = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, 2.5, 4, "", "a", "ba"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=4,
)
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
BOUNDS = (
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength minItems "
    "maxItems minProperties maxProperties"
)


def schemas(inner):
    values = {
        "type": TYPES | st.lists(TYPES, min_size=1, unique=True),
        "const": DATA,
        "enum": st.lists(DATA, min_size=1, max_size=3),
        "required": st.lists(KEYS, unique=True),
        "pattern": st.just("^a"),
        "uniqueItems": st.booleans(),
        "$ref": st.just("#/$defs/text"),
        **dict.fromkeys(BOUNDS.split(), st.integers(1, 2)),
        **dict.fromkeys(["properties", "patternProperties"], st.dictionaries(KEYS, inner)),
        **dict.fromkeys(["items", "additionalProperties", "not", "if", "then", "else"], inner),
        **dict.fromkeys(
            ["anyOf", "oneOf", "allOf", "prefixItems"], st.lists(inner, min_size=1, max_size=2)
        ),
    }
    entry = st.one_of([st.tuples(st.just(key), value) for key, value in values.items()])
    return st.lists(entry, min_size=1, max_size=3).map(dict)


@settings(max_examples=200)
@given(schemas(schemas(st.booleans())), st.lists(DATA, min_size=5, max_size=5))
def test_the_checker_agrees_with_jsonschema(schema, samples):
    schema["$defs"] = {"text": {"type": "string"}}
    theirs = jsonschema.Draft202012Validator(schema)
    for data in samples:
        assert Schema(schema).fits(data, schema) == theirs.is_valid(data)
