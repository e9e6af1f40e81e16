"""Text that is invalid as written is read another way, if exactly one other way is valid."""

import datetime
import json
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field

from agents_sync import Agent, OutputError
from agents_sync.model import ToolCall
from agents_sync.testing import ScriptedModel


@dataclass
class Trip:
    city: str
    nights: int = 1
    stops: list[str] = field(default_factory=list)


class Cat(BaseModel):
    kind: Literal["cat"]
    toys: list[str]


class Bill(BaseModel):
    kind: Literal["bill"]
    toys: str = ""
    total: Decimal = Field(Decimal(0), alias="Total", ge=0)


@dataclass
class Tree:
    children: "list[Tree]"


OSLO = '{"city": "Oslo", "nights": 3}'
EXACT = "12.345678901234567891"

#: A type, the JSON that a model writes for it, and the value that is meant.
VALUES = [
    (Trip, json.dumps(OSLO), Trip("Oslo", 3)),
    (Trip, json.dumps(json.dumps(OSLO)), Trip("Oslo", 3)),
    (Trip, '{"city": "[1]", "stops": "[\\"Bergen\\"]"}', Trip("[1]", 1, ["Bergen"])),
    (Trip, '{"city": "Oslo", "nights": null, "stops": null}', Trip("Oslo")),
    (list[Trip], json.dumps([OSLO]), [Trip("Oslo", 3)]),
    (list[int], '"[2, 3]"', [2, 3]),
    (dict[str, list[int]], '{"a": "[1]"}', {"a": [1]}),
    (tuple[str, list[int]], '["[1]", "[1]"]', ("[1]", [1])),
    (Trip | None, '"null"', None),
    (Literal[1, 2], '"2"', 2),
    (Literal["all"] | list[int], '"[1]"', [1]),
    (str | list[int], '"[1]"', "[1]"),
    (dict[str, Any], '{"a": "[1]", "b": null, "c": 0.5}', {"a": "[1]", "b": None, "c": 0.5}),
    (Cat | Bill, '{"kind": "cat", "toys": "[]"}', Cat(kind="cat", toys=[])),
    (Cat | Bill, '{"kind": "bill", "toys": "[]", "Total": null}', Bill(kind="bill", toys="[]")),
    (Tree, '{"children": "[{\\"children\\": \\"[]\\"}]"}', Tree([Tree([])])),
    (Decimal, EXACT, Decimal(EXACT)),
    (Decimal | None, "1.10", Decimal("1.10")),
    (list[Decimal], f'"[{EXACT}, 1e-400]"', [Decimal(EXACT), Decimal("1e-400")]),
    (tuple[Decimal, float], f"[{EXACT}, 0.1]", (Decimal(EXACT), 0.1)),
    (Cat | Bill, f'{{"kind": "bill", "Total": {EXACT}}}', Bill(kind="bill", Total=EXACT)),
    (Annotated[Decimal, Field(strict=True, gt=1)], EXACT, Decimal(EXACT)),
]

NOT_VALUES = [
    (Trip, '{"city": null}'),
    (Trip, json.dumps(OSLO[:-1])),
    (list[int], "[1, null]"),
    (list[int], '"1, 2"'),
    (datetime.date, '"[1]"'),
    (Decimal, '"\\"1\\" "'),
]


def answer(form, text):
    return Agent("a", model=ScriptedModel(lambda request: text), output_type=form).invoke("Go.")


def argument(form, text):
    """What the tool gets, in a list, and what the model is told."""
    got = []

    def take(value: form) -> None:
        got.append(value)

    model = ScriptedModel(ToolCall("c", "take", text), "Done.")
    Agent("a", model=model, tools=[take]).invoke("Go.")
    return got, model.requests[1].messages[-1].tool_results[0].content


@pytest.mark.parametrize(("form", "text", "value"), VALUES)
def test_arguments_and_answers_are_read_alike(form, text, value):
    boxed = f'{{"value": {text}}}'
    for arguments in (boxed, json.dumps(boxed), f"```json\n{boxed}\n```"):
        assert repr(argument(form, arguments)[0]) == repr([value])
    assert repr(answer(form, text if form in (Trip, Tree) else boxed)) == repr(value)


@pytest.mark.parametrize(("form", "text"), NOT_VALUES)
def test_nothing_else_is_guessed(form, text):
    got, told = argument(form, f'{{"value": {text}}}')
    assert got == []
    assert "not valid: value" in told


@pytest.mark.parametrize(
    "text",
    [
        f"Here you are: {OSLO}",
        f"```json\r\n{OSLO}\r\n```\r\nSee [1] for {{prices}}.",
        f'I\'d say "Oslo".\n```\n{OSLO}\n```\nThat is, {OSLO}.',
        'Sure! {"nights": 3, "note": "a } ``` \\" [", "city": "Oslo"} [source](a.md)',
    ],
)
def test_one_whole_value_is_found_in_prose(text):
    assert answer(Trip, text) == Trip("Oslo", 3)


@pytest.mark.parametrize(
    ("form", "text", "value"),
    [
        (list[int], 'The primes: {"value": [2, 3]}.', [2, 3]),
        (list[int], "The primes: [2, 3].", [2, 3]),
        (list[int], json.dumps('{"value": [2, 3]}'), [2, 3]),
        (int, "It is:\n```json\n42\n```", 42),
        (Decimal, f'So {{"value": {EXACT}}}', Decimal(EXACT)),
    ],
)
def test_a_boxed_answer_is_found_in_prose(form, text, value):
    assert answer(form, text) == value


@pytest.mark.parametrize(
    "text",
    [
        f'Either {OSLO} or {{"city": "Rome"}}.',
        f'{{"trip": {OSLO}, "other": ',
        f'Here: {{"trip": {OSLO}, oops}}',
        f'{OSLO} No, wait: {{"city": "Rome",}}',
        f'{OSLO} No, wait: {{"city": "Ro',
        '{"city": "Oslo"}, "nights": 3}',
        f'{{"name": "book", "arguments": {OSLO}}}',
        "[" * 100_000 + "]" * 100_000,
        "So " + "[" * 100_000 + "]" * 100_000,
        "{} [x] " * 20_000,
        '{"' + '\\"' * 100_000,
    ],
    ids=lambda text: text[:50],
)
def test_broken_or_ambiguous_json_is_never_repaired(text):
    with pytest.raises(OutputError, match="no usable Trip"):
        answer(Trip, text)


def test_the_model_is_told_what_is_wrong_inside_the_value_that_it_wrote():
    model = ScriptedModel('Here: {"city": 1}', OSLO)
    Agent("a", model=model, output_type=Trip).invoke("Go.")
    assert "city: Input should be a valid string" in model.requests[1].messages[-1].text


def test_a_string_that_is_wrong_as_a_string_is_explained_as_one():
    _, told = argument(Annotated[str, Field(min_length=5)], '{"value": "123"}')
    assert "at least 5 characters" in told


def test_a_validator_does_not_see_the_same_value_twice():
    seen = []

    def refuse(value):
        seen.append(value)
        raise ValueError("No.")

    argument(Annotated[int, AfterValidator(refuse)], '{"value": 1}')
    assert seen == [1]


@pytest.mark.parametrize("wrapping", ["{}", "Here it is: {}", "```json\n{}\n```"])
def test_a_real_line_break_inside_a_string_is_read_as_one(wrapping):
    @dataclass
    class Recipe:
        steps: str

    def save(steps: str) -> str:
        return steps

    written = wrapping.format('{"steps": "Slice.\r\n\n\tGrill."}')
    model = ScriptedModel(ToolCall("1", "save", written), written)
    recipe = Agent("cook", model=model, tools=[save], output_type=Recipe).invoke("Toast?")
    assert recipe.steps == model.requests[1].messages[-1].tool_results[0].content
    assert recipe.steps == "Slice.\r\n\n\tGrill."


def test_a_call_with_a_real_line_break_is_sent_back_as_valid_json():
    def save(steps: str, price: Decimal) -> None: ...

    model = ScriptedModel(ToolCall("1", "save", '{\n"steps": "a\nb", "price": 1.10}'), "Saved.")
    Agent("cook", model=model, tools=[save]).invoke("Save it.")
    [sent] = model.requests[1].messages[1].tool_calls
    assert sent.arguments == '{\n"steps": "a\\nb", "price": 1.10}'
