"""What the transport and the SSE shortcut assume of other libraries."""

import http.client
import inspect
import io
import json
from types import SimpleNamespace

import urllib3
from hypothesis import given, settings
from hypothesis import strategies as st
from requests.adapters import HTTPAdapter
from sseclient import SSEClient
from urllib3.connection import HTTPConnection, HTTPSConnection

from agents_sync.providers import OpenAIClient
from agents_sync.providers.http import connection
from agents_sync.providers.http.framing import Frames
from tests.providers.frames import hello, pieces
from tests.providers.sockets import CHUNKED, LAST_CHUNK, Server, answer_all, chunk

CHANGED = "A library changed a private part that providers/http/connection.py relies on."


def test_the_methods_that_we_override_are_still_the_ones_in_use():
    for caller, name in [
        (HTTPConnection.connect, "self._new_conn()"),
        (HTTPSConnection.connect, "self._new_conn()"),
        (http.client.HTTPConnection.getresponse, "self.response_class("),
        (urllib3.HTTPConnectionPool._new_conn, "self.ConnectionCls("),
        (urllib3.HTTPSConnectionPool._new_conn, "**self.conn_kw"),
        (HTTPAdapter.send, "self.get_connection_with_tls_context("),
        (HTTPAdapter.send, "self.cert_verify("),
        (HTTPAdapter.send, "self.build_response("),
    ]:
        assert name in inspect.getsource(caller), CHANGED


def test_http_client_tracks_chunks_as_we_do():
    data = io.BufferedReader(io.BytesIO(CHUNKED + chunk(b"abc") + chunk(b"de") + LAST_CHUNK))
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda *_: data))
    response.begin()
    states = [(response.chunk_left, response.fp.peek()[:2])]
    for size in (1, 2):
        response.read1(size)
        states.append((response.chunk_left, response.fp.peek()[:2]))
    assert states == [(None, b"3\r"), (2, b"bc"), (0, b"\r\n")], CHANGED


def test_a_reply_is_read_through_our_own_response_class(monkeypatch):
    seen, finish = [], connection.HttpResponse.finish

    def spy(self):
        seen.append(type(self._raw._original_response))
        finish(self)

    monkeypatch.setattr(connection.HttpResponse, "finish", spy)
    with Server(answer_all) as server, OpenAIClient("m", base_url=server.url) as client:
        client.chat(hello())
    assert seen == [connection._BurstResponse], CHANGED


DATA = st.dictionaries(st.just("a"), st.text("a :{}\r\n\u2028\x85é")).map(
    lambda value: json.dumps(value, ensure_ascii=False)
)
OTHER_LINES = st.sampled_from(
    ["event: a", "event: response.a_b.c", "event:b", "id: 1", ": data: {}", "retry: 5", "x: y"]
)
EVENT = st.tuples(
    st.lists(OTHER_LINES, max_size=2),
    st.tuples(st.sampled_from(["data: ", "data:", "data:  "]), DATA, st.sampled_from(["", " "])),
    st.lists(OTHER_LINES, max_size=1),
    st.booleans(),
)


@settings(max_examples=300)
@given(st.lists(EVENT, min_size=1), st.sampled_from(["\n", "\n", "\r\n", "\r"]), st.integers(1, 99))
def test_the_shortcut_for_one_line_events_reads_as_sseclient_does(events, ending, size):
    lines = []
    for before, (field, value, space), after, in_two_lines in events:
        data = [field + value[0], field + value[1:]] if in_two_lines else [field + value + space]
        lines += [*before, *data, *after, ""]
    body = "".join(line + ending for line in lines).encode()
    expected = [json.loads(event.data) for event in SSEClient([body]).events()]
    assert len(expected) == len(events)
    assert list(Frames(pieces(body, size), json_lines=False)) == expected
