"""The Responses API: its requests, its reasoning items, and the move to it."""

import json
from dataclasses import replace

import pytest

from agents_sync import Agent, ProviderError, Runtime, Usage
from agents_sync.model import LlmRequest, Message, Text, ToolCall
from agents_sync.providers import OpenAIClient
from support.provider_server import Call, Finish, HttpError, Think
from tests.providers.frames import WIRE, checked, decode, hello, sse
from tests.providers.test_requests import CLOSED, FUNCTION, TURN, exchange, result

OK = sse({"type": "response.completed", "response": {}})
CURRENT = "gpt-6.1-terra"


def weather(city: str) -> str:
    return f"7 in {city}"


def kinds(request):
    return [item.get("type") or item["role"] for item in request.body["input"]]


def ended(status="completed", **fields):
    return sse({"type": f"response.{status}", "response": {"status": status, **fields}})


def test_body():
    client = OpenAIClient(
        "m", api_key="k", api="responses", reasoning_effort="low", max_tokens=99, stop="END"
    )
    assert exchange(client, TURN, OK)[0] == {
        "model": "m",
        "input": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "Wait."},
            {
                "type": "function_call",
                "call_id": "c1",
                "name": "lookup",
                "arguments": '{"key":"é"}',
            },
            {"type": "function_call_output", "call_id": "c1", "output": "no"},
        ],
        "stream": True,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "tools": [{"type": "function", **FUNCTION, "parameters": CLOSED, "strict": True}],
        "text": {
            "format": {"type": "json_schema", "name": "answer", "schema": CLOSED, "strict": True}
        },
        "reasoning": {"effort": "low"},
        "max_output_tokens": 99,
    }


def test_auto_moves_to_responses_when_told_to_and_stays(provider_server):
    provider_server.reply(Think("Hm."), Call("weather", {"city": "Oslo"}))
    provider_server.reply("Seven.")
    provider_server.reply("Again.")
    model = provider_server.client("openai", model=CURRENT, max_retries=0, max_tokens=500)
    assert Agent("a", model=model, tools=[weather]).invoke("Weather?") == "Seven."
    assert Agent("b", model=model).invoke("Hi") == "Again."
    sent = provider_server.requests
    assert [request.protocol for request in sent] == ["openai", *["openai-responses"] * 3]
    assert len({request.connection for request in sent}) == 1
    assert kinds(sent[2]) == ["user", "reasoning", "function_call", "function_call_output"]


def test_chat_never_moves(provider_server):
    model = provider_server.client("openai", model=CURRENT, api="chat")
    with pytest.raises(ProviderError, match="use /v1/responses"):
        Agent("a", model=model, tools=[weather]).invoke("Weather?")
    assert [each.protocol for each in provider_server.requests] == ["openai"] * 2  # Then plain.


def test_a_gateway_that_lacks_responses_gives_both_errors_and_is_not_moved_to(provider_server):
    provider_server.reply(HttpError(404, "No such route."))
    provider_server.reply("Hi.")
    model = provider_server.client("openai", model=CURRENT)
    with pytest.raises(ProviderError, match="v1/responses .*No such route.*Function tools"):
        Agent("a", model=model, tools=[weather]).invoke("Weather?")
    assert model.chat(hello()).message.text == "Hi."
    assert provider_server.requests[-1].protocol == "openai"


@pytest.mark.parametrize("streaming", [True, False])
def test_reasoning_goes_back_in_order_from_a_stored_thread(provider_server, tmp_path, streaming):
    calls = [Call("weather", {"city": city}) for city in ("Oslo", "Rome")]
    provider_server.reply(Think("One."), "Looking.", Think("Two."), *calls)
    provider_server.reply(Think("Three."), "Seven.")
    provider_server.reply("Bye.")
    model = provider_server.client("openai-responses")
    for query in ("Weather?", "Thanks."):
        with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
            agent = Agent("a", model=model, tools=[weather], runtime=runtime, streaming=streaming)
            agent.invoke(query, thread_id="t")
    assert provider_server.refusals == []
    last = provider_server.requests[-1]
    assert kinds(last) == [
        *["user", "reasoning", "message", "reasoning", "function_call", "function_call"],
        *["function_call_output", "function_call_output", "reasoning", "message", "user"],
    ]
    assert last.body["input"][2]["phase"] == "final_answer"


CHANGES = {
    "text rewritten": lambda think, text: (think, replace(text, text="Other.")),
    "text replaced": lambda think, text: (think, Text("Other.")),
    "text swapped for a call": lambda think, text: (think, ToolCall("c", "weather")),
    "reasoning dropped": lambda think, text: (text,),
    "text dropped": lambda think, text: (think,),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_reply_goes_back_with_no_reasoning_and_no_ids(provider_server, change):
    provider_server.reply(Think("Hm."), "Yes.")
    provider_server.reply("Ok.")
    client = provider_server.client("openai-responses")
    changed = Message("assistant", CHANGES[change](*client.chat(hello()).message.content))
    client.chat(LlmRequest((Message.user("a"), changed, Message.user("b"))))
    assert provider_server.refusals == []
    assert not any("id" in item for item in provider_server.requests[1].body["input"])


def test_the_finished_reasoning_item_goes_back_to_its_own_host_only():
    client = OpenAIClient("m", api_key="k", api="responses")
    reply = exchange(client, hello(), WIRE["openai-responses-reasoning-and-calls"]["body"])[1]
    request = LlmRequest((Message.user("a"), reply.message, result("call_1"), result("call_2")))
    assert exchange(client, request, OK)[0]["input"][1]["encrypted_content"] == "d2hvbGU="
    other = OpenAIClient("m", base_url="http://127.0.0.1:1/v1", api="responses")
    assert "rs_1" not in json.dumps(exchange(other, request, OK)[0])


def test_reasoning_that_the_server_cannot_read_is_left_out(provider_server):
    provider_server.reply(Think("Hm."), "Yes.")
    provider_server.reply("Ok.")
    client = provider_server.client("openai-responses")
    said = client.chat(hello()).message
    said.content[0].provider_data["responses"]["item"]["encrypted_content"] = "another account's"
    assert client.chat(LlmRequest((Message.user("a"), said, Message.user("b")))).message.text
    assert kinds(provider_server.requests[-1]) == ["user", "assistant", "user"]


def test_commentary_goes_back_with_its_phase():
    client = OpenAIClient("m", api_key="k", api="responses")
    body = WIRE["openai-responses-commentary-before-the-answer"]["body"]
    reply = exchange(client, hello(), body)[1]
    assert exchange(client, LlmRequest((reply.message,)), OK)[0]["input"] == [
        {"role": "assistant", "content": "Looking.", "phase": "commentary"},
        {"role": "assistant", "content": "Five ☀", "phase": "final_answer"},
    ]


def test_commentary_that_nothing_follows_is_the_answer():
    message = {"type": "message", "phase": "commentary", "content": [{"text": "Five."}]}
    assert decode("openai-responses", ended(output=[message])).message.text == "Five."


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (ended("incomplete", incomplete_details={"reason": "max_output_tokens"}), "length"),
        (ended("incomplete", incomplete_details={"reason": "content_filter"}), "content_filter"),
        (ended("incomplete", incomplete_details={"reason": "something_new"}), "length"),
        (ended(output=[{"type": "message", "content": [{"refusal": "No."}]}]), "refusal"),
        (sse({"type": "response.refusal.delta", "delta": "No."}) + ended(), "refusal"),
        (ended(max_output_tokens=20, usage={"output_tokens": 20}), "length"),
        (ended(max_output_tokens=20, usage={"output_tokens": 19}), "stop"),
    ],
)
def test_finish_reasons(body, reason):
    assert decode("openai-responses", body).finish_reason == reason


@pytest.mark.parametrize(
    ("pieces", "text"),
    [(["a E", "N", "D b", " c"], "a "), (["a EN", "d", " E"], "a ENd E"), (["a!b END"], "a")],
)
def test_stop_is_applied_by_the_client(provider_server, pieces, text):
    provider_server.reply(*pieces, Finish(3, 4))
    client = provider_server.client("openai-responses", stop=["END", "!"])
    reply = checked(client.chat_stream(hello()))
    assert (reply.message.text, reply.usage, reply.finish_reason) == (text, Usage(3, 4), "stop")


def test_a_thread_may_change_protocol_between_turns(provider_server):
    order = ["openai-responses", "anthropic", "openai", "ollama", "anthropic", "openai-responses"]
    with Runtime("memory://") as runtime:
        for protocol in order:
            provider_server.reply(Think("Hm."), Call("weather", {"city": "Oslo"}, id="same"))
            provider_server.reply(Think("So."), "Seven.")
            model = provider_server.client(protocol)
            agent = Agent("a", model=model, tools=[weather], runtime=runtime)
            assert agent.invoke("Weather?", thread_id="t") == "Seven."
    assert provider_server.refusals == []
    assert kinds(provider_server.requests[-1]).count("function_call_output") == len(order)
