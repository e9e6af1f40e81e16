"""The model can always read the schema, and a schema never keeps it from calling a tool."""

import json
from dataclasses import dataclass, make_dataclass
from typing import Annotated

import pytest

from agents_sync import Agent, ProviderError
from agents_sync.providers import AnthropicClient, OpenAIClient
from support.provider_server import Call, HttpError
from tests.providers.frames import hello
from tests.providers.test_requests import PARAMETERS, TOOLS, sent


@dataclass
class Stock:
    count: Annotated[int, "Count single mugs, never boxes."]


def count_stock() -> int:
    return 41


def enforced(body):
    return bool(body.keys() & {"response_format", "text", "output_config", "format"})


def prompt(body):
    first = (body.get("messages") or body["input"])[0]
    in_messages = first["content"] if first.get("role") == "system" else ""
    return body.get("system") or in_messages


def test_a_server_that_enforces_from_the_first_token_still_calls_the_tool(
    provider_server, protocol
):
    def respond(request):
        assert "never boxes" in prompt(request.body)
        has_result = "41" in json.dumps(request.body)
        if enforced(request.body):
            return [json.dumps({"count": 41 if has_result else 0})]
        return ["Forty-one."] if has_result else [Call("count_stock", {}, id="c")]

    provider_server.respond = respond
    model = provider_server.client(protocol)
    assert Agent("a", model=model, tools=[count_stock], output_type=Stock).invoke("?") == Stock(41)
    bodies = [request.body for request in provider_server.requests]
    assert list(map(enforced, bodies)) == [False, False, True]
    assert len(set(map(prompt, bodies))) == 1
    assert bodies[2].keys().isdisjoint({"tools", "tool_choice"})


@pytest.mark.parametrize(
    ("client", "choice"), [(OpenAIClient, "none"), (AnthropicClient, {"type": "none"})]
)
def test_a_makers_own_api_keeps_its_tools_when_none_may_be_called(client, choice):
    request = hello(tools=TOOLS, output_schema=PARAMETERS, allow_tools=False)
    body = sent(client("m", api_key="k"), request)
    assert (enforced(body), len(body["tools"]), body["tool_choice"]) == (True, 1, choice)


def test_with_no_tools_an_unknown_server_gets_the_schema_both_ways(provider_server, protocol):
    provider_server.reply('{"count": 1}')
    Agent("a", model=provider_server.client(protocol), prompt="Hi.", output_type=Stock).invoke("?")
    [request] = provider_server.requests
    assert enforced(request.body)
    assert prompt(request.body).startswith("Hi.\n\n")
    assert "never boxes" in prompt(request.body)


@pytest.mark.parametrize("client", [OpenAIClient, AnthropicClient])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (True, False)),
        ({"schema_with_tools": False}, (False, True)),
        ({"base_url": "http://127.0.0.1:1"}, (False, True)),
        ({"base_url": "http://127.0.0.1:1", "schema_with_tools": True}, (False, True)),
        ({"base_url": "http://127.0.0.1:1", "schema_with_tools": "always"}, (True, True)),
    ],
)
def test_who_gets_a_schema_beside_tools(client, options, expected):
    body = sent(client("m", api_key="k", **options), hello(tools=TOOLS, output_schema=PARAMETERS))
    assert (enforced(body), "JSON Schema" in prompt(body)) == expected


def test_a_refusal_of_the_pair_and_of_schemas_is_learned(provider_server):
    provider_server.rules.service = "groq"
    provider_server.respond = lambda request: ['{"count": 1}']
    model = provider_server.client(
        model="llama-3.3-70b", service="groq", schema_with_tools="always"
    )
    for tools in ([count_stock], [], [count_stock], []):
        assert Agent("a", model=model, tools=tools, output_type=Stock).invoke("?") == Stock(1)
    assert len(provider_server.refusals) == 2
    assert provider_server.requests[-1].body["response_format"] == {"type": "json_object"}


@pytest.mark.parametrize(
    ("field", "count", "fits"),
    [
        ((int | None,), 16, True),
        ((int | None,), 17, False),
        ((int, 0), 24, True),
        ((int, 0), 25, False),
    ],
)
def test_a_type_past_claudes_limits_goes_in_the_prompt(provider_server, field, count, fits):
    wide = make_dataclass("Wide", [(f"f{n}", *field) for n in range(count)])
    provider_server.reply(json.dumps({f"f{n}": 1 for n in range(count)}))
    Agent("a", model=provider_server.client("anthropic"), output_type=wide).invoke("?")
    [request] = provider_server.requests
    assert enforced(request.body) is fits


def test_a_grammar_that_is_too_large_is_learned_for_that_schema_only(provider_server):
    provider_server.reply(HttpError(400, "The compiled grammar is too large."))
    provider_server.respond = lambda request: ["{}"]
    client = provider_server.client("anthropic")
    for schema in (PARAMETERS, PARAMETERS, PARAMETERS | {"title": "Other"}):
        client.chat(hello(output_schema=schema))
    assert [enforced(each.body) for each in provider_server.requests] == [True, False, False, True]


def test_a_refusal_that_no_workaround_changes_is_not_repeated(provider_server):
    provider_server.reply(HttpError(400, "tools and response_format, stream_options, json_schema"))
    with pytest.raises(ProviderError):
        provider_server.client().chat(hello())
    assert len(provider_server.requests) == 1


@pytest.mark.parametrize(
    ("options", "service", "fields"),
    [
        ({"model": "o4-mini"}, None, ["max_tokens", "max_completion_tokens"]),
        ({"service": "openai"}, "mistral", ["max_completion_tokens", "max_tokens"]),
    ],
)
def test_the_name_of_the_token_limit_is_learned(provider_server, options, service, fields):
    provider_server.rules.service = service
    provider_server.respond = lambda request: ["Hi."]
    client = provider_server.client(max_tokens=300, **options)
    for _ in range(2):
        client.chat(hello())
    used = [name for each in provider_server.requests for name in each.body if "max_" in name]
    assert used == [*fields, fields[1]]


def test_claude_gets_room_to_think_unless_the_server_refuses(provider_server):
    provider_server.reply(HttpError(400, "max_tokens: 32000 > 8192, which is the maximum."))
    provider_server.reply("Hi.")
    provider_server.client("anthropic", model="claude-old").chat(hello())
    assert [each.body["max_tokens"] for each in provider_server.requests] == [32000, 8192]


def test_a_model_that_refuses_stop_has_its_text_cut_by_the_client(provider_server):
    provider_server.respond = lambda request: ["One. E", "ND Two."]
    client = provider_server.client(model="gpt-6-luna", stop="END")
    assert [client.chat(hello()).message.text for _ in range(2)] == ["One. ", "One. "]
    assert ["stop" in each.body for each in provider_server.requests] == [True, False, False]
