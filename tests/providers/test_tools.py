"""Any tool's schema is fitted to its server, and one bad tool fails no request."""

import datetime
import json
import re
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pytest
import responses
from pydantic import BaseModel, Field

from agents_sync import Agent, ProviderError, Runtime
from agents_sync.model import Message, ToolSpec
from support.provider_server import Call, HttpError, Think
from tests.providers.frames import checked, hello

TEXT = {"type": "string"}
PLACE = {"type": "object", "properties": {"city": TEXT}, "required": ["city"]}


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.fixture
def server(provider_server):
    provider_server.respond = lambda request: ["Ok."]
    return provider_server


def client_of(server, protocol):
    return server.client(protocol, **{"service": "openai"} if "openai" in protocol else {})


def tools_in(request):
    """Each tool of a request by its name, with its schema as `parameters`."""
    tools = [each.get("function", each) for each in request.body.get("tools", ())]
    return {each["name"]: {"parameters": each.get("input_schema"), **each} for each in tools}


def shown(server, protocol, schema):
    client_of(server, protocol).chat(hello(tools=(ToolSpec("f", "Do it.", schema),)))
    return tools_in(server.requests[-1])["f"]


# Each schema has arguments that it accepts.
AWKWARD = {
    "alternatives at the root": (
        {"properties": {"id": TEXT}, "oneOf": [{"required": ["id"]}, having(slug=TEXT)]},
        {"slug": "a"},
    ),
    "parts at the root": ({"allOf": [PLACE, having(zip=TEXT)]}, {"city": "a", "zip": "1"}),
    "a pointer": (
        having(start=PLACE, end={"$ref": "#/properties/start"}),
        {"start": {"city": "a"}, "end": {"city": "b"}},
    ),
    "a pointer to the root": (
        having(children={"type": "array", "items": {"$ref": "#"}}),
        {"children": [{"children": []}]},
    ),
    "old definitions": (
        having(to={"$ref": "#/definitions/a~1b"}) | {"definitions": {"a/b": PLACE}},
        {"to": {"city": "a"}},
    ),
    "a reference to nowhere": (having(to={"$ref": "other.json#/place"}), {"to": 1}),
    "a free-form object": (
        having(fields={"type": "object", "properties": {}}),
        {"fields": {"a": 1}},
    ),
    "a tuple": (
        having(at={"type": "array", "prefixItems": [TEXT, {"type": "number"}], "maxItems": 2}),
        {"at": ["a", 1]},
    ),
    "an old tuple": (having(at={"type": "array", "items": [TEXT]}), {"at": ["a", 1]}),
    "any list": (having(values={"type": "array"}), {"values": [1, "a"]}),
    "any value": (having(value=True), {"value": [1]}),
    "nulls": ({"type": "object", "properties": None, "required": None}, {}),
    "an old required": (having(a={"type": "string", "required": True}), {"a": "b"}),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_schema_is_taken_at_once_and_loses_no_valid_call(server, protocol, name):
    schema, arguments = AWKWARD[name]
    parameters = shown(server, protocol, schema)["parameters"]
    assert server.refusals == []
    assert arguments.keys() <= parameters["properties"].keys()
    jsonschema.validate(arguments, parameters)


def test_alternatives_at_the_root_are_put_in_words(server, protocol):
    description = shown(server, protocol, AWKWARD["alternatives at the root"][0])["description"]
    assert re.fullmatch(
        r'Do it.\n\nThe arguments must also fit: oneOf: .*\["slug"\].*', description
    )


def test_references_that_double_at_each_level_stay_small(server, protocol):
    levels = {
        f"n{n}": having(a={"$ref": f"#/$defs/n{n + 1}"}, b={"$ref": f"#/$defs/n{n + 1}"})
        for n in range(40)
    }
    schema = {"$ref": "#/$defs/n0", "$defs": levels | {"n40": TEXT}}
    assert len(json.dumps(shown(server, protocol, schema))) < 200_000


class Card(BaseModel):
    kind: Literal["by_card"]


class Bank(BaseModel):
    kind: Literal["by_bank"]
    iban: str


def pay(
    method: Annotated[Card | Bank, Field(discriminator="kind")],
    day: datetime.date,
    parts: Annotated[int, Field(le=12)] = 1,
) -> str:
    return "Paid."


def test_nested_types_are_written_out(server, protocol):
    Agent("a", model=server.client(protocol), tools=[pay]).invoke("Go.")
    parameters = tools_in(server.requests[0])["pay"]["parameters"]
    assert "iban" in json.dumps(parameters["properties"])
    assert "$defs" not in json.dumps(parameters)


def test_ollama_is_sent_only_what_it_keeps(server):
    Agent("a", model=server.client("ollama"), tools=[pay]).invoke("Go.")
    fields = tools_in(server.requests[0])["pay"]["parameters"]["properties"]
    assert fields["method"]["anyOf"][1]["properties"]["kind"] == TEXT | {"enum": ["by_bank"]}
    assert fields["day"] == TEXT | {"description": '(format: "date")'}
    assert "maximum: 12" in fields["parts"]["description"]


def test_a_name_that_claude_refuses_is_changed_there_and_back(server):
    received = []

    def order(größe: Decimal, gr_e: str) -> str:
        received.append((größe, gr_e))
        return "Done."

    server.reply(Think("Hm."), Call("order", '{"gr_e_2": 1.000000000000', '0000001, "gr_e": "a"}'))
    with Runtime("memory://") as runtime:
        agent = Agent("a", model=server.client("anthropic"), tools=[order], runtime=runtime)
        agent.invoke("Go.", thread_id="t")
        assert "größe" in runtime.history("t")[1].tool_calls[0].arguments
    assert received == [(Decimal("1.0000000000000000001"), "a")]
    thought, call = server.requests[1].body["messages"][1]["content"]
    assert (thought["thinking"], list(call["input"])) == ("Hm.", ["gr_e_2", "gr_e"])
    assert server.refusals == []


def test_the_streamed_arguments_have_the_own_names_too(server):
    server.reply(Call("f", '{"filter"', ': "a"}'), Call("f", '{"filter": '))
    tools = (ToolSpec("f", "", having(**{"$filter": TEXT})),)
    reply = checked(server.client("anthropic").chat_stream(hello(tools=tools)))
    assert [call.arguments for call in reply.message.tool_calls] == [
        '{"$filter": "a"}',
        '{"filter": ',
    ]


def test_a_tool_that_strict_mode_refuses_is_sent_without_it(server, caplog):
    def stock(screen: Literal['13"', '15"']) -> int:
        return 1

    def weather(city: str) -> str:
        return "Dry."

    agent = Agent("a", model=client_of(server, "openai"), tools=[weather, stock])
    assert [agent.invoke("Go.") for _ in range(2)] == ["Ok."] * 2
    strict = [[t.get("strict") for t in tools_in(each).values()] for each in server.requests]
    assert strict == [[True, True], [True, None], [True, None]]
    assert caplog.text.count("The tool 'stock' is sent with a plainer schema") == 1


@pytest.mark.parametrize("protocol", ["openai", "openai-responses"])
def test_an_answer_that_strict_mode_refuses_is_asked_for_without_it(server, protocol):
    class Laptop(BaseModel):
        size: Literal['13"', '15"']

    server.respond = lambda request: [json.dumps({"size": '13"'})]
    agent = Agent("a", model=client_of(server, protocol), output_type=Laptop)
    assert [agent.invoke("Go.").size for _ in range(2)] == ['13"'] * 2
    assert len(server.refusals) == 1


GOOD = ToolSpec("good", "", having(a=TEXT))
ODD = ToolSpec("odd", "", having(temperature=TEXT | {"pattern": "^(?!a)"}))


def refusing(word, message):
    def respond(request):
        has_it = f'"{word}":' in json.dumps(request.body.get("tools"))
        return [HttpError(400, message)] if has_it else ["Ok."]

    return respond


@pytest.mark.parametrize(
    "message",
    [
        "Invalid schema for function 'odd': in ('properties', 'temperature'), no lookaround.",
        "tools.1.custom.input_schema: JSON schema is invalid.",
        "* GenerateContentRequest.tools[0].function_declarations[1].parameters: bad",
        "JSON schema conversion failed.",
    ],
)
def test_a_keyword_that_the_server_refuses_is_put_in_words(server, protocol, message, caplog):
    server.respond = refusing("pattern", message)
    client = server.client(protocol, temperature=0)
    for _ in range(2):
        client.chat(hello(tools=(GOOD, ODD)))
    last = server.requests[-1]
    assert tools_in(last)["odd"]["parameters"] == having(
        temperature=TEXT | {"description": '(pattern: "^(?!a)")'}
    )
    assert last.body.get("options", last.body)["temperature"] == 0
    assert server.requests[-2].body == last.body
    assert "option" not in caplog.text
    assert "'good'" not in caplog.text


def test_a_tool_that_is_refused_in_every_form_is_left_out_until_it_changes(
    server, protocol, caplog
):
    server.respond = refusing("temperature", "tools[0]: this cannot be done.")
    client = client_of(server, protocol)
    assert client.chat(hello(tools=(ODD, GOOD))).message.text == "Ok."
    assert list(tools_in(server.requests[-1])) == ["good"]
    assert "The tool 'odd' is left out" in caplog.text
    before = len(server.requests)
    client.chat(hello(tools=(ODD,), allow_tools=False))
    client.chat(hello(tools=(ToolSpec("odd", "", having(b=TEXT)),)))
    assert [list(tools_in(each)) for each in server.requests[before:]] == [[], ["odd"]]


def test_no_tool_is_left_out_for_a_refusal_that_names_none(server):
    server.respond = lambda request: [HttpError(400, "Bad schema.")]
    with pytest.raises(ProviderError, match="Bad schema"):
        server.client().chat(hello(tools=(GOOD, ODD)))
    assert [len(tools_in(each)) for each in server.requests] == [2, 2]


def test_tools_are_made_plain_after_a_refusal_in_any_words(server):
    server.respond = refusing("pattern", "Request contains an invalid argument.")
    client = server.client()
    assert [client.chat(hello(tools=(GOOD, ODD))).message.text for _ in range(2)] == ["Ok."] * 2
    assert len(server.requests) == 3


def test_tools_that_were_accepted_are_not_blamed_for_a_vague_refusal(server):
    client = server.client()
    client.chat(hello(tools=(ODD,)))
    server.reply(HttpError(400, "Invalid request parameters."))
    with pytest.raises(ProviderError):
        client.chat(hello(tools=(ODD,)))
    assert len(server.requests) == 2


def test_one_tenants_bad_tool_does_not_make_a_shared_one_plain_for_the_others(server):
    shared = ToolSpec("shared", "", having(size={"type": "string", "enum": ["S", "M"]}))
    server.respond = refusing("pattern", "JSON schema conversion failed.")
    client = server.client()
    client.chat(hello(tools=(shared, ODD)))
    client.chat(hello(tools=(shared, GOOD)))
    assert tools_in(server.requests[-1])["shared"]["parameters"] == shared.parameters


def test_a_bad_call_that_groq_reports_is_not_the_tools_fault(server, caplog):
    said = "tool call validation failed: parameters for tool good did not match schema"
    error = {"error": {"code": "tool_use_failed", "message": said}}
    history = [Message.user("Hello."), Message.assistant("Hello.")]

    def good(a: str) -> str:
        return a

    agent = Agent("a", model=server.client(max_retries=0), tools=[good])
    with responses.RequestsMock() as mock:
        mock.post(f"{server.url}/v1/chat/completions", status=400, json=error)
        with pytest.raises(ProviderError) as raised:
            agent.invoke("Go.", history=history)
        assert (len(mock.calls), raised.value.retryable, caplog.text) == (1, True, "")
