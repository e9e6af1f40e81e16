"""Replies as people give them, turned into what a server's form asks for."""

import pytest

from agents_sync import InputError
from agents_sync.mcp.questions import answer

ORDER = {
    "size": {"type": "string", "enum": ["Small", "Large"]},
    "count": {"type": "integer", "default": 1},
    "gift": {"type": "boolean"},
}
DECLINED = {"action": "decline"}


def form(fields, reply):
    schema = {"type": "object", "properties": fields, "required": list(fields)[:1]}
    return answer({"message": "?", "requestedSchema": schema}, lambda question: reply, tries=1)


@pytest.mark.parametrize(
    ("fields", "reply", "content"),
    [
        (ORDER, {"size": "Small"}, {"size": "Small", "count": 1}),
        (ORDER, '{"size": " large", "gift": "Yes"}', {"size": "Large", "count": 1, "gift": True}),
        ({"sure": {"type": "boolean"}}, "no", {"sure": False}),
        ({"price": {"type": "number"}}, "2.5\n", {"price": 2.5}),
        ({"name": {"type": "string"}}, "no", {"name": "no"}),
        ({"name": {"type": "string"}}, '{"a": 1}', {"name": '{"a": 1}'}),
        ({"tags": {"type": "array"}}, "a, b", {"tags": ["a", "b"]}),
        ({"pick": {"type": "string", "oneOf": [{"const": "A"}]}}, "a", {"pick": "A"}),
        ({}, "y", {}),
    ],
)
def test_a_reply_fills_the_form(fields, reply, content):
    assert form(fields, reply) == {"action": "accept", "content": content}


@pytest.mark.parametrize("reply", [None, "", " ", "No", False])
def test_no_reply_declines(reply):
    assert form(ORDER, reply) == form({}, reply) == DECLINED


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        ({}, "'size' is required"),
        ({"size": "Huge"}, "one of: Small, Large"),
        ({"size": "Small", "count": True}, "'count' must be a whole number"),
        ({"size": "Small", "colour": "red"}, "no field 'colour'"),
        ("Small", "a JSON object with the fields size, count, gift"),
    ],
)
def test_a_reply_that_does_not_fit_says_why(reply, problem):
    with pytest.raises(InputError, match=problem):
        form(ORDER, reply)


def test_a_link_is_shown_and_not_opened():
    params, asked = {"mode": "url", "message": "Sign in.", "url": "https://example.com/in"}, []
    assert answer(params, lambda question: asked.append(question) or "yes", 1) == {
        "action": "accept"
    }
    assert asked == [{"message": "Sign in.", "url": "https://example.com/in"}]
