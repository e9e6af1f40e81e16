"""From a function to what the model is shown, and back. Every annotation here is a string."""

from __future__ import annotations

import datetime
import enum
import functools
import socket
from dataclasses import dataclass
from typing import Annotated, Literal, NotRequired, TypedDict, Unpack

import pytest
from pydantic import BaseModel, Field
from typing_extensions import Doc

from agents_sync import Agent, ConfigurationError, RunContext, UsageError, tool
from agents_sync import RunContext as Context
from agents_sync.agent.tools.signature import read_docstring
from agents_sync.testing import ScriptedModel, call


class Unit(enum.Enum):
    C = "celsius"


@dataclass
class Node:
    name: str
    children: list[Node]


class Place(BaseModel):
    city: str


class Span(TypedDict):
    start: datetime.date


def use(function, **arguments):
    """The spec that the model sees, and the result of its calling the tool."""
    model = ScriptedModel(
        lambda r: "Done." if r.messages[1:] else call(r.tools[0].name, **arguments)
    )
    Agent("a", model=model, tools=[function]).invoke("Go.")
    return model.requests[0].tools[0], model.requests[1].messages[-1].tool_results[0]


def convert(prefix: str, unit: Unit) -> str:
    """Convert.

    Args:
        unit: The unit.
    """
    return prefix + unit.name


class Converter:
    """A class."""

    def method(self, unit: Unit) -> str:
        """Convert.

        :param unit: The unit.
        """
        return ">" + unit.name

    @tool(timeout=30)
    def decorated(self, unit: Unit) -> str:
        """Convert.

        :param unit: The unit.
        """
        return ">" + unit.name

    __call__ = method


class Undocumented:
    """Convert.

    :param unit: The unit.
    """

    async def __call__(self, unit: Unit) -> str:
        return ">" + unit.name


CALLABLES = {
    "method": Converter().method,
    "decorated method": Converter().decorated,
    "object": Converter(),
    "async object": Undocumented(),
    "positional partial": functools.partial(convert, ">"),
    "keyword partial": functools.partial(convert, prefix=">"),
    "partial of a tool": functools.partial(tool(convert), prefix=">"),
    "partial of a cached function": functools.partial(functools.cache(convert), prefix=">"),
}


@pytest.mark.parametrize("dress", [lambda f: f, tool], ids=["bare", "tool"])
@pytest.mark.parametrize("kind", CALLABLES)
def test_any_callable_is_a_tool(kind, dress):
    spec, result = use(dress(CALLABLES[kind]), unit="celsius")
    assert spec.description == "Convert."
    assert spec.parameters["properties"] == {
        "unit": {"$ref": "#/$defs/Unit", "description": "The unit."}
    }
    assert result.content == ">C"


def test_the_model_cannot_override_what_a_partial_has_bound():
    _, result = use(tool(functools.partial(convert, prefix=">")), unit="celsius", prefix="!")
    assert result.is_error
    assert "prefix: Extra inputs" in result.content


@pytest.mark.parametrize(
    "dress", [lambda f: functools.partial(f, prefix=">"), lambda f: tool(f, name="other")]
)
def test_wrapping_a_tool_does_not_lose_its_need_for_approval(dress):
    gated = dress(tool(convert, needs_approval=True))
    arguments = {} if isinstance(gated, functools.partial) else {"prefix": ">"}
    with pytest.raises(UsageError, match="must wait for an approval"):
        use(gated, unit="celsius", **arguments)


def test_tool_leaves_a_plain_function_and_the_original_alone():
    assert tool(convert, name="other", needs_approval=True)(">", Unit.C) == ">C"
    assert use(convert, prefix=">", unit="celsius")[0].name == "convert"


def test_arguments_arrive_as_the_declared_types():
    got = []

    def plan(tree: Node, place: Place, span: Span, mode: Literal["a", 1], n: int | None = None):
        got.extend([tree, place, span, mode, n])

    tree = {"name": "a", "children": [{"name": "b", "children": []}]}
    spec, _ = use(plan, tree=tree, place={"city": "Oslo"}, span={"start": "2020-01-02"}, mode=1)
    day = datetime.date(2020, 1, 2)
    assert got == [Node("a", [Node("b", [])]), Place(city="Oslo"), {"start": day}, 1, None]
    assert spec.parameters["required"] == ["tree", "place", "span", "mode"]


MISSING = object()


@pytest.mark.filterwarnings("error")
def test_defaults_and_fields():
    def search(
        query: Annotated[str, Field(description="Words.")],
        page: int = Field(description="Which."),
        limit: int = Field(3, le=10, description="How many."),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        after: str = MISSING,
    ):
        """Search.

        Args:
            limit: The field's own description wins.
        """
        return [query, page, limit, tags, after is MISSING]

    spec, result = use(search, query="q", page=1)
    assert result.content == '["q", 1, 3, [], true]'
    assert spec.parameters["required"] == ["query", "page"]
    properties = spec.parameters["properties"]
    assert properties["query"]["description"] == "Words."
    assert properties["limit"] == {
        "type": "integer",
        "default": 3,
        "maximum": 10,
        "description": "How many.",
    }
    assert use(search, query="q", page=1, limit=11)[1].is_error


def test_a_default_of_none_may_be_written_out():
    def page(n: int = None):  # noqa: RUF013
        return [n]

    assert use(page, n=None)[1].content == "[null]"


def test_a_parameter_may_have_a_name_that_pydantic_keeps():
    def odd(model_config: int, _private: int, schema: int, title: int, field0: int):
        return [model_config, _private, schema, title, field0]

    spec, result = use(odd, model_config=1, _private=2, schema=3, title=4, field0=5)
    assert list(spec.parameters["properties"])[:4] == [
        "model_config",
        "_private",
        "schema",
        "title",
    ]
    assert result.content == "[1, 2, 3, 4, 5]"


def test_the_context_is_injected_however_it_is_spelled():
    def who(a: RunContext, b: Context, *, c: RunContext | None = None):
        return [a.agent_id, b.agent_id, c.agent_id]

    spec, result = use(who)
    assert spec.parameters["properties"] == {}
    assert result.content == '["a", "a", "a"]'


class Filters(TypedDict):
    year: int
    author: NotRequired[str]


def test_starred_parameters_are_left_empty():
    def lookup(word: str, *more, ctx: RunContext, **options):
        return [word, more, options]

    spec, result = use(lookup, word="owl")
    assert list(spec.parameters["properties"]) == ["word"]
    assert result.content == '["owl", [], {}]'
    assert use(lookup, word="owl", debug=True)[1].is_error


def test_unpacked_keywords_are_parameters():
    def search(**filters: Unpack[Filters]):
        return filters

    spec, result = use(search, year="1999")
    assert list(spec.parameters["properties"]) == ["year", "author"]
    assert spec.parameters["required"] == ["year"]
    assert result.content == '{"year": 1999}'


@dataclass
class Stay:
    nights: Annotated[int, "Said."]


class Room(BaseModel):
    beds: Annotated[int, "Said."] = Field(alias="Beds")


def test_text_in_an_annotation_describes_a_parameter_or_a_field():
    def book(
        stay: Annotated[Stay, "Said."],
        room: Annotated[Room, Doc("Said.")],
        floor: Annotated[int, "Said."] | None = None,
        year: Annotated[int, "Not said.", Field(description="Said.")] = None,  # noqa: RUF013
    ):
        return [floor, year]

    spec, result = use(book, stay={"nights": 1}, room={"Beds": 1}, year=None)
    for schema in (spec.parameters, *spec.parameters["$defs"].values()):
        assert {each["description"] for each in schema["properties"].values()} == {"Said."}
    assert result.content == "[null, null]"


DOCSTRINGS = {
    "google": "Look.\n\nArgs:\n    key (str): What to\n        find: a word.\n\n    n: How many.",
    "sphinx": "Look.\n\n:param str key: What to\n    find: a word.\n:type n: int\n"
    ":param n: How many.",
    "numpy": "Look.\n\nParameters\n----------\nkey : str\n    What to\n    find: a word.\n"
    "n\n    How many.",
    "letter case": "Look.\n\nARGS: \n  key: What to find: a word.\n  n : How many.",
}


@pytest.mark.parametrize(
    "rest", ["", "\n\nReturns\n-------\nstr\n    It.", "\n\nReturns:\n    x: It."]
)
@pytest.mark.parametrize("style", DOCSTRINGS)
def test_docstring_styles(style, rest):
    if style == "numpy":
        rest = rest.replace("Returns:", "Returns\n-------")
    description, parameters = read_docstring(DOCSTRINGS[style] + rest)
    assert parameters == {"key": "What to find: a word.", "n": "How many."}
    assert description.split() == f"Look.{rest}".split()


def test_a_docstring_may_begin_with_its_arguments():
    def look(key: str):
        """Args:
        key: What to find.
        """

    assert use(look, key="a")[0].parameters["properties"]["key"]["description"] == "What to find."


def untyped(city): ...
def starred(*cities: str): ...
def unknown(city: Nowhere): ...  # noqa: F821
def opaque(connection: socket.socket): ...
def generator(n: int):
    yield n


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (untyped, "'city' of tool 'untyped' has no type"),
        (starred, "cannot be passed by name"),
        (unknown, "cannot be found"),
        (opaque, "use context="),
        (generator, "is a generator"),
        (functools.partial(generator), "is a generator"),
        (lambda: 1, r"Use tool\(function, name="),
        (tool(convert, name=""), "1 to 64"),
        (tool(convert, name=3), "1 to 64"),
        (dict, "no signature"),
        ("convert", "A tool is a function"),
    ],
)
def test_an_unusable_tool_is_refused_at_construction(function, message):
    with pytest.raises(ConfigurationError, match=message):
        Agent("a", model=ScriptedModel(), tools=[function])
