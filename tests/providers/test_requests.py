"""What each client sends."""

import json
import re
from dataclasses import replace

import pytest
import responses

from agents_sync.errors import ProviderError
from agents_sync.model import LlmRequest, Message, Text, Thinking, ToolCall, ToolResult, ToolSpec
from agents_sync.providers import AnthropicClient, OllamaClient, OpenAIClient
from support.provider_server import Call, Think, client_for
from tests.providers.frames import DONE, WIRE, checked, delta, hello, lines, sse

URL = "http://127.0.0.1:1"
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
CLOSED = PARAMETERS | {"additionalProperties": False}
TOOLS = (ToolSpec("lookup", "Look it up.", PARAMETERS),)
FUNCTION = {"name": "lookup", "description": "Look it up.", "parameters": PARAMETERS}
OK = {
    OpenAIClient: sse(delta("stop", content="ok")),
    AnthropicClient: sse({"type": "message_stop"}),
    OllamaClient: lines({"done": True}),
}
MISTRAL, DEEPSEEK = "https://api.mistral.ai/v1", "https://api.deepseek.com"
GROQ, OPENROUTER = "https://api.groq.com/openai/v1", "https://openrouter.ai/api/v1"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/openai"


def exchange(client, request, body=None):
    """The body that was sent, and the reply. Nothing leaves the process."""
    with responses.RequestsMock() as mock:
        mock.post(re.compile(".*"), body=body or OK[type(client)])
        reply = checked(client.chat_stream(request))
        return json.loads(mock.calls[0].request.body), reply


def sent(client, request):
    return exchange(client, request)[0]


def compatible(url=URL, **options):
    return OpenAIClient("m", base_url=url, api_key="key", **options)


def resent(client, body, to=None):
    """The assistant message that goes back after this reply."""
    message = exchange(client, hello(), body)[1].message
    return sent(to or client, LlmRequest((Message.user("Hello"), message)))["messages"][1]


def result(call_id, content="found", is_error=False):
    return Message("tool", (ToolResult(call_id, "lookup", content, is_error),))


TURN = LlmRequest(
    (
        Message.user("Hello"),
        Message("assistant", (Text("Wait."), ToolCall("c1", "lookup", '{"key":"é"}'))),
        result("c1", "no", is_error=True),
    ),
    system="Be brief.",
    tools=TOOLS,
    output_schema=PARAMETERS,
)
SAMPLING = {"temperature": 0, "top_p": 0.5, "max_tokens": 2000, "stop": "END"}


def test_openai_body():
    call = {"name": "lookup", "arguments": '{"key":"é"}'}
    assert sent(OpenAIClient("m", api_key="key", reasoning_effort="low", **SAMPLING), TURN) == {
        "model": "m",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hello"},
            {
                "role": "assistant",
                "content": "Wait.",
                "tool_calls": [{"id": "c1", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "c1", "content": "no"},
        ],
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": [
            {"type": "function", "function": FUNCTION | {"parameters": CLOSED, "strict": True}}
        ],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": CLOSED, "strict": True},
        },
        "reasoning_effort": "low",
        "temperature": 0,
        "top_p": 0.5,
        "max_completion_tokens": 2000,
        "stop": ["END"],
    }


def test_anthropic_body():
    options = {"thinking": {"type": "adaptive"}, "effort": "low", **SAMPLING}
    call = {"type": "tool_use", "id": "c1", "name": "lookup", "input": {"key": "é"}}
    answer = {"type": "tool_result", "tool_use_id": "c1", "content": "no", "is_error": True}
    assert sent(AnthropicClient("m", api_key="key", **options), TURN) == {
        "model": "m",
        "system": "Be brief.",
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
            {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, call]},
            {"role": "user", "content": [answer]},
        ],
        "stream": True,
        "tools": [{"name": "lookup", "description": "Look it up.", "input_schema": PARAMETERS}],
        "output_config": {"format": {"type": "json_schema", "schema": CLOSED}, "effort": "low"},
        "thinking": {"type": "adaptive"},
        "temperature": 0,
        "top_p": 0.5,
        "max_tokens": 2000,
        "stop_sequences": ["END"],
        "cache_control": {"type": "ephemeral"},
    }


def test_ollama_body():
    call = {"id": "c1", "function": {"name": "lookup", "arguments": {"key": "é"}}}
    turn = replace(TURN, output_schema=None)
    assert sent(OllamaClient("m", think=False, num_ctx=99, **SAMPLING), turn) == {
        "model": "m",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
            {"role": "tool", "tool_name": "lookup", "tool_call_id": "c1", "content": "no"},
        ],
        "stream": True,
        "tools": [{"type": "function", "function": FUNCTION}],
        "think": False,
        "truncate": False,
        "shift": False,
        "options": {
            "temperature": 0,
            "top_p": 0.5,
            "num_predict": 2000,
            "num_ctx": 99,
            "stop": ["END"],
        },
    }


def test_a_schema_that_cannot_be_enforced_is_still_asked_for():
    mapping = {"type": "object", "additionalProperties": {"type": "integer"}}
    request = hello(output_schema=mapping)
    described = sent(compatible(), request)["response_format"]["json_schema"]
    assert (described["schema"], described["strict"]) == (mapping, False)
    body = sent(client_for("anthropic", URL), request)
    assert "output_config" not in body
    assert json.dumps(mapping) in body["system"]
    body = sent(compatible(DEEPSEEK), request)
    assert body["response_format"] == {"type": "json_object"}
    assert json.dumps(mapping) in body["messages"][0]["content"]


def test_extra_body_adds_merges_and_removes():
    extra = {"keep_alive": 0, "options": {"seed": 1}, "think": None}
    body = sent(OllamaClient("m", temperature=1, think=True, extra_body=extra), hello())
    assert (body["keep_alive"], body["options"]) == (0, {"temperature": 1, "seed": 1})
    assert "think" not in body


def test_tools_in_extra_body_join_the_agents_own():
    hosted = {"type": "web_fetch_20250910", "name": "web_fetch"}
    client = AnthropicClient("m", api_key="k", extra_body={"tools": [hosted]})
    assert [tool["name"] for tool in sent(client, TURN)["tools"]] == ["lookup", "web_fetch"]
    assert sent(client, hello())["tools"] == [hosted]


def test_chat_asks_for_no_stream_and_gives_the_same_reply(provider_server, protocol):
    with provider_server.client(protocol) as client:
        for _ in range(2):
            provider_server.reply(Think("Hm."), "Wait.", Call("lookup", {"key": "a"}, id="c1"))
        whole, streamed = client.chat(hello()), checked(client.chat_stream(hello()))
    assert [request.body["stream"] for request in provider_server.requests] == [False, True]
    assert "stream_options" not in provider_server.requests[0].body
    for reply in (whole, streamed):
        assert (reply.message.thinking, reply.message.text) == ("Hm.", "Wait.")
        assert [json.loads(call.arguments) for call in reply.message.tool_calls] == [{"key": "a"}]
        assert (reply.finish_reason, reply.usage.total_tokens) == ("tool_calls", 15)


def test_anthropic_gets_its_thinking_back_in_order_and_nobody_else_does():
    client = AnthropicClient("m", api_key="key")
    body = WIRE["anthropic-signed-and-redacted-thinking"]["body"]
    assert resent(client, body)["content"][:2] == [
        {"type": "thinking", "thinking": "The index may know.", "signature": "c2lnLXR3bw=="},
        {"type": "redacted_thinking", "data": "b3BhcXVl"},
    ]
    for other in (client_for("anthropic", URL), compatible(), OllamaClient("m")):
        assert not re.search("index may|c2ln|b3Bh", json.dumps(resent(client, body, other)))


def test_a_paused_reply_goes_back_with_the_servers_own_tool_use():
    use = {"type": "server_tool_use", "id": "s1", "name": "search", "input": {}}
    piece = {"type": "input_json_delta", "partial_json": '{"q":1}'}
    body = sse(
        {"type": "content_block_start", "index": 0, "content_block": use},
        {"type": "content_block_delta", "index": 0, "delta": piece},
        {"type": "message_delta", "delta": {"stop_reason": "pause_turn"}},
    )
    client = client_for("anthropic", URL)
    reply = exchange(client, hello(), body)[1]
    assert (reply.message.tool_calls, reply.finish_reason) == ((), "pause")
    assert resent(client, body)["content"] == [use | {"input": {"q": 1}}]
    assert len(sent(compatible(), LlmRequest((Message.user("a"), reply.message)))["messages"]) == 1


def test_a_thinking_budget_is_dropped_for_a_turn_that_began_without_thinking():
    client = client_for("anthropic", URL, thinking={"type": "enabled", "budget_tokens": 9000})
    assert "thinking" not in sent(client, TURN)
    body = sent(client, hello())
    assert body["max_tokens"] > body["thinking"]["budget_tokens"]


def test_deepseek_gets_reasoning_content_on_every_assistant_message():
    body = WIRE["openai-reasoning-content-field"]["body"]
    assert resent(compatible(DEEPSEEK), body)["reasoning_content"] == "Half of ten is five."
    assert sent(compatible(DEEPSEEK), TURN)["messages"][2]["reasoning_content"] == ""
    plain = {"role": "assistant", "content": "5"}
    assert resent(compatible(DEEPSEEK), body, compatible(MISTRAL)) == plain
    assert resent(compatible(GROQ), body) == plain


def test_openrouter_details_are_merged_counted_once_and_resent():
    def detail(text, **more):
        return {"type": "reasoning.text", "index": 0, "text": text, **more}

    secret = {"type": "reasoning.encrypted", "index": 1, "data": "xyz"}
    body = sse(
        delta(reasoning="a", reasoning_details=[detail("a")]),
        delta(reasoning="b", reasoning_details=[detail("b", signature="sig")]),
        delta("stop", content="c", reasoning_details=[detail("", signature=""), secret]),
    )
    client = compatible(OPENROUTER)
    assert exchange(client, hello(), body)[1].message.thinking == "ab"
    assert resent(client, body)["reasoning_details"] == [detail("ab", signature="sig"), secret]


@pytest.mark.parametrize("place", ["on the call", "in its own fragment", "on the delta"])
def test_geminis_signature_goes_back_on_the_first_call(place):
    extra = {"extra_content": {"google": {"thought_signature": "sig"}}}
    call = {"function": {"name": "lookup", "arguments": "{}"}}
    frames = {
        "on the call": [delta(tool_calls=[call | extra, call])],
        "in its own fragment": [delta(tool_calls=[call, call]), delta(tool_calls=[extra])],
        "on the delta": [delta(**extra), delta(tool_calls=[call, call])],
    }[place]
    first, second = resent(compatible(GEMINI), sse(*frames) + DONE)["tool_calls"]
    assert first["extra_content"] == extra["extra_content"]
    assert "extra_content" not in second
    assert "sig" not in str(resent(compatible(GEMINI), sse(*frames) + DONE, compatible(MISTRAL)))


def test_gemini_is_told_that_a_foreign_call_has_no_signature():
    call = sent(compatible(GEMINI), TURN)["messages"][2]["tool_calls"][0]
    assert call["extra_content"]["google"]["thought_signature"].startswith("skip")


def test_mistral():
    client = compatible(MISTRAL, max_tokens=5)
    body = sent(client, LlmRequest((*TURN.messages, Message.user("Stop"))))
    assert body.keys() == {"model", "messages", "stream", "max_tokens"}
    assert [message["role"] for message in body["messages"][2:]] == ["tool", "assistant", "user"]
    assert re.fullmatch("[a-zA-Z0-9]{9}", body["messages"][2]["tool_call_id"])
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "text", "text": "Yes."},
    ]
    assert resent(client, sse(delta("stop", content=parts)))["content"] == parts


def test_ollama_gets_its_thinking_back():
    body = lines({"message": {"thinking": "Hm.", "content": "Yes."}, "done": True})
    assert resent(OllamaClient("m"), body)["thinking"] == "Hm."


ROUGH = LlmRequest(
    (
        result("orphan"),
        Message.user("One \udcff"),
        Message("assistant", (Thinking("unsigned"), Text(" "))),
        Message.user("Two"),
        Message("assistant", (Text(""), ToolCall("x", "lookup", '{"a": "1'), ToolCall("x", "a.b"))),
        result("x", ""),
        result("x", "second"),
        Message("assistant", (ToolCall("x", "lookup", "[]"), ToolCall("f.g:0" * 20, "", "\ud83e"))),
        result("x", "third"),
        Message.user("Three"),
    )
)


def test_a_rough_history_is_made_valid_for_openai():
    messages = sent(compatible(), ROUGH)["messages"]
    roles = ["user", *["assistant", "tool", "tool"] * 2, "user"]
    assert [message["role"] for message in messages] == roles
    assert messages[0]["content"] == "One ?\n\nTwo"
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    results = [message for message in messages if message["role"] == "tool"]
    ids = [call["id"] for call in calls]
    assert ids == [message["tool_call_id"] for message in results]
    assert len({each for each in ids if re.fullmatch(r"[\w-]{1,40}", each)}) == 4
    assert [call["function"]["name"] for call in calls] == ["lookup", "a_b", "lookup", "unnamed"]
    assert {call["function"]["arguments"] for call in calls} == {"{}"}
    assert [message["content"] for message in results[:3]] == ["(no output)", "second", "third"]
    assert sent(compatible(), ROUGH)["messages"] == messages


def test_a_rough_history_is_made_valid_for_anthropic():
    client = client_for("anthropic", URL)
    messages = sent(client, ROUGH)["messages"]
    assert [(m["role"], [block["type"] for block in m["content"]]) for m in messages] == [
        ("user", ["text", "text"]),
        ("assistant", ["tool_use", "tool_use"]),
        ("user", ["tool_result", "tool_result"]),
        ("assistant", ["tool_use", "tool_use"]),
        ("user", ["tool_result", "tool_result", "text"]),
    ]
    calls = messages[1]["content"] + messages[3]["content"]
    assert [call["input"] for call in calls] == [{}] * 4
    assert len({call["id"] for call in calls}) == 4
    first, last = sent(client, LlmRequest((Message.assistant("So \n"),)))["messages"]
    assert (first["role"], last["content"][0]["text"]) == ("user", "So")


def test_a_rough_history_is_made_valid_for_ollama():
    messages = sent(OllamaClient("m"), ROUGH)["messages"]
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    assert [call["function"]["arguments"] for call in calls] == [{}] * 4
    assert "unsigned" not in str(messages)


@pytest.mark.parametrize(
    "request_",
    [
        "Hello",
        LlmRequest("Hello"),
        LlmRequest(({"role": "user"},)),
        LlmRequest((Message("system", (Text("a"),)),)),
        LlmRequest((Message("user", "Hello"),)),
        LlmRequest((Message.user(5),)),
        hello(tools=(ToolSpec("f", "", {"type": object()}),)),
    ],
)
def test_a_request_of_the_wrong_type(protocol, request_):
    with pytest.raises(ProviderError, match="cannot be sent"):
        client_for(protocol, URL).chat(request_)
