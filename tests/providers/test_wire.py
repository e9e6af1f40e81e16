"""Every sample in wire/, whole and in pieces, decoded alone and read from a socket."""

import json

import pytest

from agents_sync.errors import ProviderError
from support.provider_server import client_for
from tests.providers.frames import WIRE, checked, decode, hello, pieces
from tests.providers.sockets import LAST_CHUNK, Server, chunk, read_request


def assert_meets(expect, get_reply):
    if "error" in expect:
        with pytest.raises(ProviderError) as caught:
            get_reply()
        assert expect["error"] in f"{caught.value} {getattr(caught.value, 'quote', '')}"
        return
    reply = get_reply()
    calls = [
        {"name": call.name, "arguments": json.loads(call.arguments)}
        for call in reply.message.tool_calls
    ]
    assert reply.message.text == expect.get("text", "")
    assert reply.message.thinking == expect.get("thinking", "")
    assert calls == expect.get("tool_calls", [])
    assert reply.finish_reason == ("tool_calls" if calls else "stop")
    for name, value in expect.get("usage", {}).items():
        assert getattr(reply.usage, name) == value


@pytest.mark.parametrize("name", WIRE)
def test_in_reads_of_any_size_and_with_any_line_ending(name):
    case = WIRE[name]
    body = case["body"].encode().replace(b"\r\n", b"\n")
    for ending in (b"\n", b"\r\n") if case["provider"] == "ollama" else (b"\n", b"\r\n", b"\r"):
        for start in (b"", b"\xef\xbb\xbf", b"\n \n"):
            for size in (1, 2, 3, 7, 100, 65536):
                sent = start + body.replace(b"\n", ending)
                assert_meets(case["expect"], lambda b=sent, n=size: decode(case["provider"], b, n))


@pytest.mark.parametrize("framing", ["length", "chunked", "split chunks", "close"])
@pytest.mark.parametrize("name", WIRE)
def test_from_a_socket(name, framing):
    case = WIRE[name]
    body = case["body"].encode()
    chunked = b"".join(map(chunk, pieces(body, 5))) + LAST_CHUNK
    header, writes = {
        "length": (f"Content-Length: {len(body)}", [body]),
        "chunked": ("Transfer-Encoding: chunked", [chunked]),
        "split chunks": ("Transfer-Encoding: chunked", pieces(chunked, 13)),
        "close": ("Connection: close", pieces(body, 3)),
    }[framing]

    def script(sock):
        read_request(sock)
        head = f"HTTP/1.1 {case['status']} OK\r\nContent-Type: {case['content_type']}\r\n{header}"
        for data in (f"{head}\r\n\r\n".encode(), *writes):
            sock.sendall(data)

    with Server(script) as server, client_for(case["provider"], server.url, max_retries=0) as model:
        assert_meets(case["expect"], lambda: checked(model.chat_stream(hello())))
