"""Each recorded quirk of a provider's stream, through a whole agent, whole and in pieces."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from agents_sync import (
    Agent,
    Budget,
    Failed,
    ModelCallCompleted,
    ProviderError,
    ThinkingDelta,
    Token,
    ToolCallFinished,
    ToolCallStarted,
)
from support import ROOT
from support.provider_server import PROTOCOLS, client_for

CASES = {path.stem: path for path in sorted(ROOT.glob("tests/providers/wire/*.json"))}


@contextmanager
def serving(status, content_type, body, size):
    """The URL of a server that answers with `body`, in HTTP chunks of `size` bytes."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            self.end_headers()
            with suppress(ConnectionError):
                for piece in [*[body[i : i + size] for i in range(0, len(body), size)], b""]:
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_the_cases_are_found():
    assert {name.partition("-")[0] for name in CASES} == set(PROTOCOLS)


@pytest.mark.parametrize("size", [3, 1 << 20], ids=["pieces", "whole"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, size):
    case = json.loads(CASES[name].read_bytes())
    expect, ran = case["expect"], []

    def lookup(key: str) -> None:
        ran.append({"name": "lookup", "arguments": {"key": key}})

    def now() -> None:
        ran.append({"name": "now", "arguments": {}})

    with serving(case["status"], case["content_type"], case["body"].encode(), size) as url:
        model = client_for(case["provider"], url, max_retries=0)
        agent = Agent("a", model=model, tools=[lookup, now], budget=Budget(max_model_calls=1))
        *events, outcome = agent.session("Go.").iter_events()

    def only(kind):
        return [event for event in events if isinstance(event, kind)]

    assert ran == expect.get("tool_calls", [])
    if "error" in expect:
        assert isinstance(outcome, Failed)
        assert isinstance(outcome.cause, ProviderError)
        assert expect["error"] in str(outcome.cause)
        return
    assert "".join(event.text for event in only(Token)) == expect.get("text", "")
    assert "".join(event.text for event in only(ThinkingDelta)) == expect.get("thinking", "")
    ids = [event.call_id for event in only(ToolCallStarted)]
    assert ids == [event.call_id for event in only(ToolCallFinished)]
    assert len(set(ids) - {""}) == len(ran)
    for count, value in expect.get("usage", {}).items():
        assert getattr(only(ModelCallCompleted)[0].usage, count) == value
    if ran:
        assert outcome.cause.limit == "max_model_calls"
    else:
        assert outcome.output == expect["text"]


@pytest.mark.parametrize("status", [200, 502])
def test_an_html_page_gives_one_short_error(protocol, status):
    page = b"<!DOCTYPE html><html><title>Sign in</title>" + b"<p>Filler.</p>" * 5000
    with serving(status, "text/html", page, 4096) as url:
        with pytest.raises(ProviderError, match="(?i)html|web page") as caught:
            Agent("a", model=client_for(protocol, url, max_retries=0)).invoke("Go.")
    assert len(str(caught.value)) < 1000
