"""Our requests fit the official SDKs' types, and those SDKs can read the mock's replies."""

import json
from collections import abc
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import anthropic
import ollama
import openai
import pytest
from anthropic.types.message_create_params import MessageCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParams
from openai.types.responses.response_create_params import ResponseCreateParams
from typing_extensions import NotRequired, Required, get_type_hints, is_typeddict  # noqa: UP035

from agents_sync import Agent, Runtime, WebSearch
from agents_sync.model import LlmRequest, Message
from support.file_rules import files_in
from support.files import CSV, PDF, PNG
from support.provider_server import Call, Cite, Finish, Search, Think
from tests.providers.test_files import returned

USER = [{"role": "user", "content": "Hi"}]
REPLY = (Think("Hm."), "Hel", "lo", Call("find", '{"a"', ": 1}", id="c1"), Finish(7, 3))
EXPECTED = ("Hello", "find", {"a": 1}, 7, 3)


@cache
def hints(kind):
    return get_type_hints(kind, include_extras=True)


def fits(value, kind):
    """Whether JSON has a type, with no unknown field. pydantic would skip an `Iterable`'s items."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Required, NotRequired, Annotated):
        return fits(value, arguments[0])
    if origin in (Union, UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is Literal:
        return value in arguments
    if is_typeddict(kind):
        fields = hints(kind)
        needed = {name for name, each in fields.items() if get_origin(each) is Required}
        has_fields = isinstance(value, dict) and needed <= value.keys() <= fields.keys()
        return has_fields and all(fits(each, fields[name]) for name, each in value.items())
    if origin is dict:
        return isinstance(value, dict)
    if origin in (list, abc.Iterable, abc.Sequence):
        return isinstance(value, list) and all(fits(each, arguments[0]) for each in value)
    if kind in (object, Any):
        return True
    return isinstance(value, int | float if kind is float else origin or kind)


def test_the_check_can_fail():
    body = {"model": "m", "max_tokens": 1, "messages": USER}
    assert fits(body, MessageCreateParams)
    for wrong in ({"extra": 1}, {"max_tokens": "1"}, {"messages": [{"role": "user"}]}):
        assert not fits(body | wrong, MessageCreateParams)


@dataclass
class Found:
    n: int


def find(a: int) -> str:
    return "Found."


OPTIONS = {
    "openai": {"service": "openai", "reasoning_effort": "low", "temperature": 0.5, "stop": "END"},
    "openai-responses": {"reasoning_effort": "low", "temperature": 0.5},
    "anthropic": {"thinking": {"type": "adaptive"}, "effort": "low", "cache": "1h", "stop": "END"},
    "ollama": {"think": True, "num_ctx": 99, "temperature": 0.5, "stop": "END"},
}


@pytest.mark.parametrize("streaming", [True, False])
def test_our_requests_fit_the_types(provider_server, protocol, streaming):
    think = [] if protocol == "openai" else [Think("Hm.")]  # OpenAI's Chat API shows no thinking.
    for reply in (REPLY[1:], ["One."], ['{"n": 1}'], ['{"n": 2}']):
        provider_server.reply(*think, *reply)
    model = provider_server.client(protocol, max_tokens=99, **OPTIONS[protocol])
    with Runtime("memory://") as runtime:
        options = {"tools": [find], "output_type": Found, "streaming": streaming}
        agent = Agent("a", model=model, prompt="Be brief.", runtime=runtime, **options)
        assert [agent.invoke("Go.", thread_id="t").n for _ in range(2)] == [1, 2]
    check_types(provider_server, protocol)


@pytest.mark.parametrize("protocol", ["openai-responses", "anthropic"])
def test_searches_fit_the_types(provider_server, protocol):
    provider_server.respond = lambda request: [
        Search("a"),
        Search("b", error="unavailable"),
        Cite("So."),
    ]
    tools = [WebSearch(max_uses=2, allowed_domains=["example.com"])]
    with Runtime("memory://") as runtime:
        agent = Agent("a", model=provider_server.client(protocol), tools=tools, runtime=runtime)
        for _ in range(2):
            agent.invoke("Go.", thread_id="t")
    check_types(provider_server, protocol)


def test_a_forced_call_fits_the_types(provider_server, protocol):
    provider_server.reply(Call("find", {"a": 1}))
    provider_server.reply("Found.")
    model = provider_server.client(protocol, max_tokens=99)
    Agent("a", model=model, tools=[find], first_tool=find).invoke("Go.")
    check_types(provider_server, protocol)


def test_files_fit_the_types(provider_server, protocol):
    provider_server.reply("Seen.")
    files = (PNG, CSV) if protocol == "ollama" else (PNG, PDF, CSV)
    messages = (Message.user("Look.", files), *returned(*files), *returned(*files, is_error=True))
    provider_server.client(protocol, max_tokens=99).chat(LlmRequest(messages))
    assert len(list(files_in(protocol, provider_server.requests[0].body))) == 3 * (len(files) - 1)
    check_types(provider_server, protocol)


def check_types(provider_server, protocol):
    kinds = {
        "openai": CompletionCreateParams,
        "openai-responses": ResponseCreateParams,
        "anthropic": MessageCreateParams,
    }
    for request in provider_server.requests:
        if protocol == "ollama":
            # The SDK takes an image in a wrapper, which it removes when it sends the request.
            messages = [dict(each) for each in request.body["messages"]]
            for each in filter(lambda message: "images" in message, messages):
                each["images"] = [ollama.Image(value=data) for data in each["images"]]
            built = ollama._types.ChatRequest(**request.body | {"messages": messages})
            known = built.model_dump(exclude_none=True)
            # The server has these two fields, as the live tests show, and the SDK does not.
            assert request.body.keys() - known.keys() <= {"truncate", "shift"}
            assert known["messages"] == request.body["messages"]
            assert (
                ollama.Options(**request.body["options"]).model_dump(exclude_none=True)
                == request.body["options"]
            )
        else:
            assert fits(request.body, kinds[protocol]), request.body


@pytest.fixture
def url(provider_server):
    provider_server.respond = lambda request: REPLY
    return provider_server.url


def test_openais_sdk_reads_chat_completions(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="k", _strict_response_validation=True) as sdk:
        with sdk.chat.completions.stream(model="m", messages=USER) as stream:
            streamed = stream.get_final_completion()
        whole = sdk.chat.completions.create(model="m", messages=USER)
    for reply in (streamed, whole):
        message, usage = reply.choices[0].message, reply.usage
        call = message.tool_calls[0].function
        found = (message.content, call.name, json.loads(call.arguments))
        assert (*found, usage.prompt_tokens, usage.completion_tokens) == EXPECTED


def test_openais_sdk_reads_responses_and_may_send_them_back(url, provider_server):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="k", _strict_response_validation=True) as sdk:
        with sdk.responses.stream(model="m", input=USER) as stream:
            streamed = stream.get_final_response()
        whole = sdk.responses.create(model="m", input=USER)
        result = {"type": "function_call_output", "call_id": "c1", "output": "Found."}
        sdk.responses.create(model="m", input=[*USER, *whole.output, result], store=False)
        with pytest.raises(openai.BadRequestError, match="without its required following item"):
            sdk.responses.create(model="m", input=[*USER, whole.output[0]], store=False)
    for reply in (streamed, whole):
        call, usage = reply.output[-1], reply.usage
        found = (reply.output_text, call.name, json.loads(call.arguments))
        assert (*found, usage.input_tokens, usage.output_tokens) == EXPECTED


def test_anthropics_sdk_reads_messages_and_may_send_them_back(url):
    with anthropic.Anthropic(base_url=url, api_key="k", _strict_response_validation=True) as sdk:
        fields = {"model": "m", "max_tokens": 99}
        with sdk.messages.stream(messages=USER, **fields) as stream:
            streamed = stream.get_final_message()
        whole = sdk.messages.create(messages=USER, **fields)
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1"}]}
        messages = [*USER, {"role": "assistant", "content": whole.content}, result]
        sdk.messages.create(messages=messages, **fields)
        with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
            sdk.messages.create(messages=messages, system="Changed.", **fields)
    for reply in (streamed, whole):
        (_, text, call), usage = reply.content, reply.usage
        assert (
            text.text,
            call.name,
            call.input,
            usage.input_tokens,
            usage.output_tokens,
        ) == EXPECTED


def test_ollamas_sdk_reads_chats(url):
    with ollama.Client(url) as sdk:
        for lines in (list(sdk.chat("m", USER, stream=True)), [sdk.chat("m", USER)]):
            [call] = [call.function for line in lines for call in line.message.tool_calls or ()]
            found = ("".join(line.message.content for line in lines), call.name, call.arguments)
            assert (*found, lines[-1].prompt_eval_count, lines[-1].eval_count) == EXPECTED
