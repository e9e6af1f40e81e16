"""A refusal that a plainer or a shorter request would avoid does not fail a conversation."""

import json

import pytest
import responses

from agents_sync import Agent, File, InputError, ProviderError, Runtime
from agents_sync.model import LlmRequest, Message, Text, Thinking, ToolCall, ToolResult
from agents_sync.providers import workarounds
from support.provider_server import Call, HttpError
from tests.providers.frames import delta, hello, sse

PDF = File(b"%PDF-1.4 small\n%%EOF", "application/pdf", "invoice.pdf")


@pytest.fixture
def server(provider_server):
    provider_server.respond = lambda request: ["Ok."]
    return provider_server


@pytest.mark.parametrize(
    ("protocol", "model", "options"),
    [
        ("openai", "gpt-6-luna", {"temperature": 0, "top_p": 0.5}),
        ("openai-responses", "gpt-6-luna", {"temperature": 0}),
        ("openai", "gpt-4o", {"reasoning_effort": "low"}),
        ("openai-responses", "gpt-4o", {"reasoning_effort": "low"}),
        ("anthropic", "claude-sonnet-5-6", {"temperature": 0, "top_p": 0.5}),
        (
            "anthropic",
            "claude-sonnet-5-6",
            {"thinking": {"type": "enabled", "budget_tokens": 2048}},
        ),
        ("ollama", "llama3.2", {"think": True}),
    ],
)
def test_a_refused_option_is_left_out_with_one_warning(server, caplog, protocol, model, options):
    client = server.client(protocol, model=model, **options)
    assert [client.chat(hello()).message.text for _ in range(2)] == ["Ok."] * 2
    assert len(server.refusals) == len(caplog.records) == len(options)
    for name in options:
        assert f"The option {name} is left out" in caplog.text


def test_an_option_stays_if_the_request_fails_without_it_too(server, caplog):
    for _ in range(2):
        server.reply(HttpError(400, "The temperature outside is too high."))
    client = server.client(temperature=0)
    with pytest.raises(ProviderError):
        client.chat(hello())
    client.chat(hello())
    assert (server.requests[-1].body["temperature"], caplog.text) == (0, "")


def test_one_odd_refusal_does_not_change_requests_for_good(server, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(workarounds, "monotonic", lambda: now[0])
    client = server.client(temperature=0, top_p=0.5)
    sent = []
    for now[0], refusal in [(0, "No temperature."), (599, "No top_p."), (600, ""), (1199, "")]:
        if refusal:
            server.reply(HttpError(400, refusal))
        client.chat(hello())
        sent.append(server.requests[-1].body.keys() & {"temperature", "top_p"})
    assert sent == [{"top_p"}, set(), {"temperature"}, {"temperature", "top_p"}]


def test_a_refusal_inside_a_stream_is_answered_too(server):
    refusal = {"error": {"type": "invalid_request_error", "message": "No temperature."}}
    with responses.RequestsMock() as mock:
        for frame in (refusal, delta("stop", content="Ok.")):
            mock.post(f"{server.url}/v1/chat/completions", body=sse(frame))
        assert server.client(temperature=0).chat(hello()).message.text == "Ok."


@pytest.mark.parametrize("service", [None, "groq"])
def test_a_conversation_outgrows_the_accounts_tokens_per_minute(server, service):
    server.rules.tokens_per_minute, server.rules.service = 2000, service
    server.respond = lambda request: ["word " * 600]
    with Runtime("memory://") as runtime:
        agent = Agent("a", model=server.client(), runtime=runtime)
        assert all(agent.invoke("Go on.", thread_id="t") for _ in range(6))
    assert "Request too large" in server.refusals[0]


def own(server, **data):
    return {"openai": {"server": server.client().server, **data}}


def test_mistrals_plain_model_can_follow_its_reasoning_model(server):
    server.rules.service = "mistral"
    said = Message("assistant", (Thinking("Hm.", own(server, field="content")), Text("One.")))
    request = LlmRequest((Message.user("1"), said, Message.user("2")))
    assert server.client(service="mistral").chat(request).message.text == "Ok."
    assert server.refusals == ["Reasoning input is not enabled for this model"]


@pytest.mark.parametrize("service", ["gemini", "openrouter"])
def test_a_signature_that_is_no_longer_valid_is_left_out(server, service):
    signed = own(server, extra_content={"google": {"thought_signature": "c2ln"}})
    parts = (
        Thinking("", own(server, details=[{"data": "c2ln"}])),
        ToolCall("c", "f", "{}", signed),
    )
    result = Message("tool", (ToolResult("c", "f", "Done."),))
    server.reply(HttpError(400, "Corrupted thought signature."))
    request = LlmRequest((Message.user("Go."), Message("assistant", parts), result))
    server.client(service=service).chat(request)
    refused, accepted = [json.dumps(each.body) for each in server.requests]
    assert ("c2ln" in refused, "c2ln" in accepted) == (True, False)
    assert ("skip_thought_signature" in accepted) == (service == "gemini")


def test_azure_gets_a_pdf_on_its_responses_api(server):
    def invoice() -> File:
        return PDF

    server.rules.service = "azure"
    agent = Agent("a", model=server.client(service="azure"), tools=[invoice])
    agent.invoke("Total?", attachments=[PDF])
    server.reply(Call("invoice", {}))
    agent.invoke("Total?")
    sent = [(each.protocol, "file_data" in json.dumps(each.body)) for each in server.requests]
    assert sent == [("openai-responses", True), ("openai", False), ("openai-responses", True)]
    with pytest.raises(InputError, match="on Chat Completions takes no PDF"):
        server.client(service="azure", api="chat").check_file(PDF)
