"""HTTP errors and retries, and what an error may say."""

import re
import time
import traceback
from email.utils import formatdate

import pytest
import responses

from agents_sync.errors import ProviderError
from agents_sync.providers import OllamaClient, OpenAIClient
from support.clocks import skip_retry_waits
from support.provider_server import client_for
from tests.providers.frames import delta, hello, sse

URL = "http://127.0.0.1:1"
ANYWHERE = re.compile(".*")
OK = sse(delta("stop", content="ok"))
KEY = "sk-" + "secret" * 5


@pytest.fixture
def mock():
    with responses.RequestsMock(assert_all_requests_are_fired=False) as mock:
        yield mock


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    return skip_retry_waits(monkeypatch)


def failure(client=None):
    with pytest.raises(ProviderError) as caught:
        list((client or client_for("openai", URL)).chat_stream(hello()))
    assert type(caught.value) is ProviderError
    return caught.value


@pytest.mark.parametrize(
    ("status", "advice", "attempts"),
    [
        *[(status, "", 3) for status in (408, 409, 429, 500, 503, 529)],
        *[(status, "", 1) for status in (400, 401, 403, 404, 422)],
        (400, "true", 3),
        (500, "false", 1),
    ],
)
def test_which_statuses_are_retried(mock, protocol, status, advice, attempts):
    mock.post(ANYWHERE, json={"error": "Why."}, status=status, headers={"X-Should-Retry": advice})
    error = failure(client_for(protocol, URL))
    assert (len(mock.calls), error.status, error.retryable) == (attempts, status, attempts > 1)
    assert f"answered HTTP {status}: Why." in str(error)


def test_waits_double_up_to_eight_seconds(mock, waits):
    mock.post(ANYWHERE, status=500)
    failure(client_for("openai", URL, max_retries=6))
    for wait, most in zip(waits, [0.5, 1, 2, 4, 8, 8], strict=True):
        assert 0.75 * most <= wait <= most


@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [
        ({"Retry-After": "3", "retry-after-ms": "20"}, 0.02, 0.02),
        ({"Retry-After": "1.5"}, 1.5, 1.5),
        ({"Retry-After": "0"}, 0, 0),
        ({"Retry-After": lambda: formatdate(time.time() + 100, usegmt=True)}, 60, 100),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0, 0),
        *[({"Retry-After": odd}, 0.375, 0.5) for odd in ("nan", "-1", "soon", "1 Jan 99999 0:0")],
    ],
)
def test_retry_after(mock, waits, headers, least, most):
    headers = {name: value() if callable(value) else value for name, value in headers.items()}
    mock.post(ANYWHERE, status=429, headers=headers)
    mock.post(ANYWHERE, body=OK)
    assert client_for("openai", URL).chat(hello()).message.text == "ok"
    assert least <= waits[0] <= most


def test_a_caller_that_retries_by_itself_gets_one_request(mock):
    mock.post(ANYWHERE, status=429)
    with pytest.raises(ProviderError) as caught:
        client_for("openai", URL).chat(hello(retries=False))
    assert (len(mock.calls), caught.value.retryable) == (1, True)


def test_a_long_retry_after_is_left_to_the_caller(mock, waits):
    mock.post(ANYWHERE, status=429, headers={"Retry-After": "3600"})
    assert (failure().retry_after, waits) == (3600, [])


def test_an_error_in_the_stream_is_retried_only_before_the_first_chunk(mock):
    overloaded = {"error": {"type": "overloaded_error", "message": "Busy"}}
    mock.post(ANYWHERE, body=sse(delta(content=""), overloaded))
    mock.post(ANYWHERE, body=sse(delta(content="a"), overloaded))
    assert "reported an error: Busy" in str(failure())
    assert len(mock.calls) == 2


def test_a_server_that_refuses_stream_options_is_not_sent_them_again(mock):
    mock.post(ANYWHERE, status=400, json={"error": {"message": "Unknown: stream_options"}})
    mock.post(ANYWHERE, body=OK)
    client = client_for("openai", URL, max_retries=0)
    for _ in range(2):
        list(client.chat_stream(hello()))
    assert [b"stream_options" in call.request.body for call in mock.calls] == [True, False, False]


def test_an_unknown_model(mock):
    mock.post(ANYWHERE, status=404, json={"error": "model 'lama' not found"})
    assert str(failure(OllamaClient("lama"))) == (
        "lama at http://127.0.0.1:11434/api/chat answered HTTP 404: model 'lama' not found. "
        "Run `ollama pull lama`, or check the address."
    )


@pytest.mark.parametrize("status", [200, 502])
def test_an_html_page_is_named_and_not_quoted(mock, protocol, status):
    page = "<!DOCTYPE html>\n<html>\n<title>Sign in</title>\n" + "<p>text</p>" * 9999
    mock.post(ANYWHERE, status=status, body=page)
    message = str(failure(client_for(protocol, URL)))
    assert 'an HTML page titled "Sign in"' in message
    assert "<" not in message


@pytest.mark.parametrize("body", ["\x1b[2J\r\n" + "x" * 10**6, "[" * 10**5, '"\\ud83e"'], ids=len)
def test_a_servers_text_is_one_short_printable_line(mock, body):
    mock.post(ANYWHERE, status=400, body=body)
    message = str(failure())
    assert message.isprintable()
    assert len(message) < 800


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (401, f'{{"error": {{"message": "Bad key {KEY}"}}}}'),
        (500, "x" * 590 + KEY),
        (200, f'data: {{"error": "{KEY}"}}\n\n'),
        (200, f"data: {KEY}\n\n"),
        (200, f"<title>{KEY}</title>"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize(
    "options",
    [
        {"base_url": URL, "api_key": KEY},
        {"base_url": URL, "extra_headers": {"X-Gateway-Token": f"Bearer {KEY}"}},
        {"base_url": f"{URL}?key={KEY}"},
        {"base_url": URL.replace("//", f"//me:{KEY}@")},
    ],
    ids=["api_key", "header", "query", "password"],
)
def test_a_key_that_the_server_echoes_is_hidden(mock, status, body, options):
    mock.post(ANYWHERE, status=status, body=body)
    client = OpenAIClient("m", **options)
    error = failure(client)
    assert (error.__cause__, error.__context__) == (None, None)
    assert "[hidden]" in str(error)
    assert "sk-sec" not in f"{client!r} {vars(error)} {traceback.format_exception(error)}"


def test_a_redirect_is_not_followed(mock):
    mock.post(ANYWHERE, status=307, headers={"Location": "http://127.0.0.1:2/v1?sig=abc"})
    assert "a redirect to http://127.0.0.1:2/v1. Redirects are not" in str(failure())
    assert len(mock.calls) == 1


def test_neither_cookies_nor_netrc_reach_a_request(mock, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    mock.post(ANYWHERE, body=OK, headers={"Set-Cookie": "user=1"})
    client = OpenAIClient("m", base_url=URL, api_key=KEY)
    for _ in range(2):
        client.chat(hello())
    headers = mock.calls[1].request.headers
    assert (headers["Authorization"], headers.get("Cookie")) == (f"Bearer {KEY}", None)
