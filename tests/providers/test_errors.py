"""An error names its kind, its cause and its remedy. A filtered reply is never a normal one."""

import json
import re
import traceback

import pytest
import responses

from agents_sync import Agent, ProviderError, ToolCallFinished
from agents_sync.model import LlmRequest, Message
from agents_sync.model.chunks import refusal_error
from agents_sync.providers import OllamaClient
from support.clocks import skip_retry_waits
from support.provider_server import Finish, HttpError, client_for
from tests.providers.frames import DONE, checked, decode, delta, hello, sse

URL = "http://127.0.0.1:1"
ANYWHERE = re.compile(".*")
KEY = "sk-" + "secret" * 5


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    return skip_retry_waits(monkeypatch)


def failure(client, request=None):
    with pytest.raises(ProviderError) as caught:
        list(client.chat_stream(request or hello()))
    return caught.value


def answered(status, error):
    with responses.RequestsMock() as mock:
        mock.post(ANYWHERE, status=status, json={"error": error})
        return failure(client_for("openai", URL))


GEMINI_LIMIT = {"code": 429, "message": "You exceeded your current quota."}
UPSTREAM = json.dumps({"error": {"message": "prompt is too long: 9 tokens > 8 maximum"}})


@pytest.mark.parametrize(
    ("status", "error", "kind", "retryable"),
    [
        (429, {"type": "insufficient_quota"}, "quota", False),
        (429, {"code": "project_spend_limit_exceeded"}, "quota", False),
        (
            429,
            GEMINI_LIMIT | {"details": [{"violations": [{"quotaId": "RequestsPerDay"}]}]},
            "quota",
            False,
        ),
        (402, "Insufficient Balance", "quota", False),
        (400, "Your credit balance is too low to access the Anthropic API.", "quota", False),
        (429, GEMINI_LIMIT, "rate_limit", True),
        (429, "Too many tokens. Reduce the length of the messages.", "rate_limit", True),
        (413, {"code": "rate_limit_exceeded", "message": "Too big"}, "context_overflow", False),
        (429, "Request too large for m on tokens per min (TPM)", "context_overflow", False),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, "quota", False),
        (400, "ContextWindowExceededError: Context Window exceeded", "context_overflow", False),
        (400, "It is loaded with context length of only 1024 tokens", "context_overflow", False),
        (400, "API key not valid. Please pass a valid API key.", "auth", False),
        (403, "Forbidden", "auth", False),
        (
            403,
            'This model requires moderation. Your input was flagged for "x"',
            "content_filter",
            False,
        ),
        (400, {"code": "content_filter", "message": "Filtered."}, "content_filter", False),
        (400, "Output blocked by content filtering policy", "content_filter", False),
        (
            400,
            "The input token count (9) exceeds the maximum number of tokens allowed (8).",
            "context_overflow",
            False,
        ),
        (400, "Please reduce the length of the messages or completion.", "context_overflow", False),
        (
            400,
            "Prompt contains 9 tokens, too large for model with 8 maximum context length",
            "context_overflow",
            False,
        ),
        (
            400,
            "input length and `max_tokens` exceed context limit: 9 + 9 > 8",
            "context_overflow",
            False,
        ),
        (500, "the request exceeds the available context size", "context_overflow", False),
        (
            400,
            {"message": "Provider returned error", "metadata": {"raw": UPSTREAM}},
            "context_overflow",
            False,
        ),
        (504, "Gateway Timeout", "timeout", True),
        (500, "Oops", None, True),
        (400, "Invalid value for 'temperature'.", None, False),
    ],
)
def test_kinds(waits, status, error, kind, retryable):
    found = answered(status, error)
    assert (found.kind, found.retryable, len(waits)) == (kind, retryable, 2 * retryable)


@pytest.mark.parametrize(
    ("error", "kind", "retryable"),
    [
        ({"type": "service_unavailable_error", "code": "server_is_overloaded"}, None, True),
        ({"type": "insufficient_quota"}, "quota", False),
        ({"code": "context_length_exceeded"}, "context_overflow", False),
        ({"code": 429}, "rate_limit", True),
        ({"code": "too_many_requests"}, "rate_limit", True),
        ({"code": "service_unavailable"}, None, True),
        ({"code": "503"}, None, True),
        ({"type": "invalid_request_error"}, None, False),
    ],
)
def test_kinds_inside_a_stream(protocol, error, kind, retryable):
    with pytest.raises(ProviderError) as caught:
        decode(protocol, sse({"error": error}))
    assert (caught.value.kind, caught.value.retryable) == (kind, retryable)


def test_an_error_inside_a_stream_has_a_status_and_the_wait_of_its_headers():
    body = sse({"error": {"type": "too_many_requests"}})
    with responses.RequestsMock() as mock:
        mock.post(ANYWHERE, body=body, headers={"Retry-After": "30"})
        error = failure(client_for("openai", URL, max_retries=0))
    assert (error.status, error.retry_after) == (429, 30)


@pytest.mark.parametrize("cause", [[], [{"type": "error", "error": {"code": "429"}}]])
def test_the_cause_of_a_failed_response_may_follow_it(cause):
    failed = {"type": "response.failed", "response": {"status": "failed", "error": None}}
    with pytest.raises(ProviderError) as caught:
        decode("openai-responses", sse(failed, *cause))
    assert (caught.value.kind, caught.value.retryable) == ("rate_limit" if cause else None, True)


@pytest.mark.parametrize(("left", "kind"), [("500", "context_overflow"), ("499", "rate_limit")])
def test_mistrals_limit_is_an_overflow_if_none_of_it_was_spent(left, kind):
    headers = {
        "x-ratelimit-limit-tokens-minute": "500",
        "x-ratelimit-remaining-tokens-minute": left,
    }
    with responses.RequestsMock() as mock:
        mock.post(ANYWHERE, status=429, json={"code": "1300", "message": "No."}, headers=headers)
        assert failure(client_for("openai", URL)).kind == kind


def test_openrouters_real_cause_is_quoted():
    error = answered(429, {"message": "Provider returned error", "metadata": {"raw": "Busy now"}})
    assert "Provider returned error: Busy now" in str(error)


def test_geminis_wait_is_read_from_the_body(waits):
    answered(429, GEMINI_LIMIT | {"details": [{"retryDelay": "27.5s"}]})
    assert waits == [27.5, 27.5]


def test_a_wrong_key(provider_server, protocol):
    provider_server.rules.key = "right"
    error = failure(provider_server.client(protocol, api_key=KEY))
    assert (error.kind, error.status, len(provider_server.requests)) == ("auth", 401, 1)
    assert "Check the key in api_key=." in str(error)
    assert "sk-sec" not in "".join(traceback.format_exception(error))


def test_a_wrong_model(provider_server, protocol):
    provider_server.rules.models = ("other",)
    with pytest.raises(ProviderError, match="test-model.*(Check the model's name|ollama pull)"):
        provider_server.client(protocol).chat(hello())


def test_a_wrong_address(provider_server, protocol):
    error = failure(client_for(protocol, f"{provider_server.url}/wrong"))
    assert re.search("/wrong/.* answered HTTP 404.*(base_url|check the address)", str(error))


def test_a_prompt_that_is_too_long(provider_server, protocol):
    provider_server.rules.window = 100
    messages = (Message.user("Question?"), Message.assistant("word " * 100), Message.user("So?"))
    error = failure(provider_server.client(protocol), LlmRequest(messages))
    assert (error.kind, error.retryable) == ("context_overflow", False)
    assert ("num_ctx" in str(error)) == (protocol == "ollama")


def test_ollama_may_be_allowed_to_truncate(provider_server):
    provider_server.rules.window = 100
    provider_server.reply("Hi.")
    client = OllamaClient("m", base_url=provider_server.url, extra_body={"truncate": True})
    client.chat(
        LlmRequest((Message.user("Question?"), Message.assistant("word " * 100), *hello().messages))
    )
    assert provider_server.requests[0].body["messages"] == [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("protocol", ["openai", "openai-responses", "anthropic"])
def test_the_request_id_is_kept(provider_server, protocol):
    provider_server.reply(HttpError(400))
    assert failure(provider_server.client(protocol)).request_id.startswith("req_")


def test_the_request_id_of_an_error_inside_a_stream_is_kept():
    with responses.RequestsMock() as mock:
        mock.post(ANYWHERE, body=sse({"error": "Oops"}), headers={"X-Request-Id": "req_1"})
        assert failure(client_for("openai", URL)).request_id == "req_1"


@pytest.mark.parametrize("protocol", ["openai", "openai-responses", "anthropic"])
@pytest.mark.parametrize("streaming", [True, False])
def test_a_filtered_reply_is_not_an_answer(provider_server, protocol, streaming):
    provider_server.reply("Step one", Finish(refused=True))
    client = provider_server.client(protocol)
    reply = checked(client.chat_stream(hello())) if streaming else client.chat(hello())
    assert refusal_error(reply).kind == "content_filter"


def test_a_refusal_says_why():
    details = {"type": "refusal", "category": "cyber", "explanation": "It could\x1b do\nharm."}
    ending = {"type": "message_delta", "delta": {"stop_reason": "refusal", "stop_details": details}}
    assert "(cyber: It could do harm.)" in str(refusal_error(decode("anthropic", sse(ending))))
    reply = decode("openai", sse(delta("content_filter: RECITATION"), delta("stop")))
    assert (reply.finish_reason, reply.finish_detail) == ("content_filter", "RECITATION")
    assert refusal_error(decode("openai", sse(delta("stop")))) is None


def test_a_call_that_gemini_lost_is_a_retryable_error():
    lost = delta("function_call_filter: MALFORMED_FUNCTION_CALL", content="Let me look.")
    with pytest.raises(ProviderError) as caught:
        decode("openai", sse(lost) + DONE)
    assert caught.value.retryable


@pytest.mark.parametrize("status", [400, 200])
def test_arguments_that_groq_refuses_go_back_to_the_model(status):
    def weather(city: str) -> str:
        raise AssertionError("It ran with bad arguments.")

    written = json.dumps({"name": "weather", "arguments": {"town": "Oslo"}})
    error = json.dumps({"error": {"code": "tool_use_failed", "failed_generation": written}})
    with responses.RequestsMock() as mock:
        body = error if status == 400 else f"event: error\ndata: {error}\n\n"
        mock.post(ANYWHERE, status=status, body=body)
        mock.post(ANYWHERE, body=sse(delta("stop", content="Sorry.")))
        agent = Agent("a", model=client_for("openai", URL), tools=[weather])
        *events, outcome = agent.session("Go.").iter_events()
        assert "city" in json.loads(mock.calls[1].request.body)["messages"][-1]["content"]
    assert [event.is_error for event in events if isinstance(event, ToolCallFinished)] == [True]
    assert outcome.output == "Sorry."


def test_json_that_groq_refuses_is_the_replys_text():
    error = {"code": "json_validate_failed", "failed_generation": '{"n": "x"}'}
    assert decode("openai", sse({"error": error})).message.text == '{"n": "x"}'
