"""Cancellation, pooling, time-outs, TLS, proxies, forks and gevent, on real sockets."""

import gzip
import socket
import ssl
import threading
import weakref
from contextlib import ExitStack

import pytest
import trustme

from agents_sync.errors import ProviderError
from agents_sync.model import EndChunk, LlmRequest, Message, TextChunk
from agents_sync.model.cancel import Interrupted
from agents_sync.providers import OllamaClient, OpenAIClient
from agents_sync.providers.http import connection, transport
from agents_sync.providers.http.connection import HttpResponse
from support.signals import unnoticed_ctrl_c
from support.waiting import PATIENCE, wait_until
from tests.providers.frames import DONE, hello
from tests.providers.sockets import (
    CHUNKED,
    LAST_CHUNK,
    TOKEN,
    UNTIL_CLOSE,
    WHOLE_REPLY,
    Server,
    answer_all,
    chunk,
    in_thread,
    proxy_to,
    read_head,
    read_request,
    wait_for_close,
)

ROUTES = ["http", "https", "http by proxy", "https by proxy", "https by tls proxy"]


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    ca, path = trustme.CA(), tmp_path_factory.mktemp("ca") / "ca.pem"
    ca.cert_pem.write_to_path(path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("127.0.0.1", "model.test").configure_cert(context)
    return context, path


@pytest.fixture
def connect(authority):
    """Start a server with these scripts, and give it with a client that takes `route` to it."""
    context, bundle = authority
    with ExitStack() as stack:

        def connect(*scripts, route="http", **options):
            server = Server(*scripts, tls=context if route.startswith("https") else None)
            stack.enter_context(server)
            server.proxied = []
            if "proxy" in route:
                tls = context if "tls" in route else None
                proxy = stack.enter_context(Server(proxy_to(server, server.proxied), tls=tls))
                options["proxy"] = proxy.url.replace("//", "//me:open%20sesame@")
            options = {"ca_bundle": bundle, "max_retries": 0, **options}
            return server, stack.enter_context(OpenAIClient("m", base_url=server.url, **options))

        yield connect


class Stall:
    """A script that reads and sends so much, then waits for the client to leave."""

    def __init__(self, sends=b"", reads=read_request):
        self.sends, self.reads = sends, reads
        self.reached, self.closed = threading.Event(), threading.Event()
        self.may_read = threading.Event()
        self.may_read.set()

    def __call__(self, sock):
        self.reads(sock)
        sock.sendall(self.sends)
        self.reached.set()
        assert self.may_read.wait(PATIENCE)
        wait_for_close(sock)
        self.closed.set()


def says_hi(client):
    return client.chat(hello()).message.text == "Hi"


def assert_cancels(client, request, ready):
    chunks = []
    call = in_thread(lambda: chunks.extend(client.chat_stream(request)))
    wait_until(lambda: ready(chunks) or call.done())
    request.cancel.cancel()
    assert isinstance(call.exception(PATIENCE), Interrupted)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("reused", [False, True])
@pytest.mark.parametrize(
    "sends",
    [b"", b"HTTP/1.1 200", CHUNKED + chunk(TOKEN), UNTIL_CLOSE + TOKEN],
    ids=["before headers", "in headers", "chunked body", "body until close"],
)
def test_cancel_while_waiting(connect, route, reused, sends):
    stall = Stall(sends)

    def script(sock):
        if reused:
            read_request(sock)
            sock.sendall(WHOLE_REPLY)
        stall(sock)

    _, client = connect(script, answer_all, route=route, max_retries=2)
    assert not reused or says_hi(client)
    assert_cancels(client, hello(), lambda got: got if TOKEN in sends else stall.reached.is_set())
    assert stall.closed.wait(PATIENCE)
    assert says_hi(client)


@pytest.mark.parametrize("route", ROUTES)
def test_cancel_while_sending(connect, route):
    stall = Stall(reads=read_head)
    stall.may_read.clear()
    _, client = connect(stall, answer_all, route=route)
    request = LlmRequest((Message.user("x" * 40_000_000),))
    assert_cancels(client, request, lambda _: stall.reached.is_set())
    stall.may_read.set()
    assert stall.closed.wait(PATIENCE)
    assert says_hi(client)


@pytest.mark.parametrize("phase", ["handshake", "tunnel", "handshake in tunnel"])
def test_cancel_before_the_connection_is_ready(phase):
    def reads(sock):
        if phase == "handshake in tunnel":
            read_head(sock)
            sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        sock.recv(1)

    stall = Stall(reads=reads)
    with Server(stall) as server:
        proxy = server.url if "tunnel" in phase else None
        url = server.url.replace("http", "https")
        client = OpenAIClient("m", base_url=url, proxy=proxy, connect_timeout=600)
        assert_cancels(client, hello(), lambda _: stall.reached.is_set())
        assert stall.closed.wait(PATIENCE)


@pytest.fixture
def deaf_url():
    """The address of a listener whose queue is full, so that connecting to it hangs."""
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        for _ in range(4):
            filler = stack.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(listener.getsockname())
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_cancel_while_connecting(deaf_url, monkeypatch):
    waits, wait = [], connection.wait_for_write
    monkeypatch.setattr(
        connection, "wait_for_write", lambda *a: waits.append(wait(*a)) or waits[-1]
    )
    client = OpenAIClient("m", base_url=deaf_url, connect_timeout=600)
    assert_cancels(client, hello(), lambda _: False in waits)


def test_connect_timeout(deaf_url):
    client = OpenAIClient("m", base_url=deaf_url, connect_timeout=0.1, max_retries=0)
    with pytest.raises(ProviderError, match="no connection within 0.1 s"):
        client.chat(hello())


def test_cancel_while_waiting_to_retry(connect, monkeypatch):
    busy = b"HTTP/1.1 429 Busy\r\nRetry-After: 100\r\nContent-Length: 0\r\n\r\n"
    _, client = connect(Stall(busy), max_retries=1)
    request, waits = hello(), []
    sleep = request.cancel.sleep
    monkeypatch.setattr(request.cancel, "sleep", lambda s: waits.append(s) or sleep(s))
    assert_cancels(client, request, lambda _: waits)
    assert waits == [100]


def test_a_cancelled_request_is_not_sent(connect):
    server, client = connect(answer_all)
    request = hello()
    request.cancel.cancel()
    with pytest.raises(Interrupted):
        client.chat(request)
    assert not server.connections


def test_cancel_closes_at_once_and_drops_what_was_read(connect):
    stall = Stall(CHUNKED + chunk(TOKEN * 3))
    request = hello()
    stream = connect(stall)[1].chat_stream(request)
    assert next(stream) == TextChunk("Hi")
    request.cancel.cancel()
    assert stall.closed.wait(PATIENCE)
    with pytest.raises(Interrupted):
        next(stream)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("sends", [CHUNKED + chunk(TOKEN), UNTIL_CLOSE + TOKEN], ids=["a", "b"])
def test_closing_the_generator_closes_the_socket(connect, route, sends):
    stall = Stall(sends)
    _, client = connect(stall, answer_all, route=route)
    stream = client.chat_stream(hello())
    assert next(stream) == TextChunk("Hi")
    stream.close()
    assert stall.closed.wait(PATIENCE)
    assert says_hi(client)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("sends", [b"", CHUNKED + chunk(TOKEN)], ids=["before headers", "body"])
def test_ctrl_c_closes_the_socket(connect, route, sends):
    stall = Stall(sends)
    _, client = connect(stall, answer_all, route=route)
    with unnoticed_ctrl_c(stall.reached):
        client.chat(hello())
    assert stall.closed.wait(PATIENCE)
    assert says_hi(client)


@pytest.mark.parametrize("route", ROUTES)
def test_a_read_goes_on_after_a_time_slice_ends(connect, route, monkeypatch):
    sliced = threading.Event()

    def slices(seconds):
        while True:
            yield 0.001
            sliced.set()

    def answer_late(sock):
        read_request(sock)
        sliced.clear()
        assert sliced.wait(PATIENCE)
        sock.sendall(WHOLE_REPLY)

    monkeypatch.setattr(connection, "time_slices", slices)
    assert says_hi(connect(answer_late, route=route)[1])


def test_an_error_that_is_kept_does_not_keep_its_response(connect, monkeypatch):
    responses = []

    def recording(raw, holder):
        responses.append(weakref.ref(raw))
        return HttpResponse(raw, holder)

    monkeypatch.setattr(connection, "HttpResponse", recording)
    stream = connect(Stall(CHUNKED + chunk(TOKEN)))[1].chat_stream(hello())
    next(stream)
    with pytest.raises(KeyboardInterrupt) as kept:
        stream.throw(KeyboardInterrupt())
    assert kept.tb and [each() for each in responses] == [None]


def test_a_closed_connection_leaves_no_finalizer_to_swallow_a_ctrl_c(connect):
    def finalizers():
        references = weakref.getweakrefs(pool)
        return [each for each in references if getattr(each.__callback__, "alive", False)]

    _, client = connect(answer_all)
    assert says_hi(client)
    pool = client._transport._idle[0]._pool
    assert finalizers()
    client.close()
    assert not finalizers()


@pytest.mark.parametrize("route", ROUTES)
def test_a_connection_is_reused_and_a_late_cancel_misses_it(connect, route):
    server, client = connect(answer_all, route=route)
    for _ in range(3):
        request = hello()
        stream = client.chat_stream(request)
        assert [type(next(stream)), type(next(stream))] == [TextChunk, EndChunk]
        request.cancel.cancel()
        stream.close()
    assert len(server.connections) == 1
    assert len(server.proxied) == ("proxy" in route)
    assert all(b"Basic bWU6b3BlbiBzZXNhbWU=" in head for head in server.proxied)


@pytest.mark.parametrize("end", [LAST_CHUNK, b"0\r\nX-Trailer: 1\r\n\r\n"])
def test_a_connection_is_reused_however_its_body_ends(connect, end, monkeypatch):
    def answer(sock):
        while True:
            read_request(sock)
            sock.sendall(WHOLE_REPLY.removesuffix(LAST_CHUNK) + end)

    monkeypatch.setattr("agents_sync.providers.http.connection._END_GRACE_SECONDS", PATIENCE)
    server, client = connect(answer)
    assert says_hi(client) and says_hi(client)
    assert len(server.connections) == 1


def test_a_connection_that_the_server_closed_is_replaced(connect):
    server, client = connect(lambda s: (read_request(s), s.sendall(WHOLE_REPLY)), answer_all)
    assert says_hi(client)
    wait_until(lambda: server.connections[0].fileno() == -1)
    assert says_hi(client)


def test_a_connection_that_was_idle_for_long_is_replaced(connect, monkeypatch):
    server, client = connect(answer_all)
    monkeypatch.setattr(transport, "MAX_IDLE_SECONDS", 0)
    assert says_hi(client) and says_hi(client)
    assert len(server.connections) == 2


def test_close_ends_idle_connections_and_lets_busy_ones_finish(connect):
    server, client = connect(answer_all)
    busy = client.chat_stream(hello())
    next(busy)
    assert says_hi(client)
    client.close()
    wait_until(lambda: server.connections[1].fileno() == -1)
    assert [type(rest) for rest in busy] == [EndChunk]
    wait_until(lambda: server.connections[0].fileno() == -1)


@pytest.mark.parametrize(
    "sends", [CHUNKED + chunk(TOKEN + DONE), UNTIL_CLOSE + TOKEN + DONE], ids=["chunked", "close"]
)
def test_a_body_held_open_after_its_end_does_not_stall(connect, sends):
    stall = Stall(sends)
    _, client = connect(stall, answer_all)
    assert says_hi(client)
    assert stall.closed.wait(PATIENCE)
    assert says_hi(client)


def test_a_token_does_not_wait_for_the_end_of_its_http_chunk(connect):
    stream = connect(Stall(CHUNKED + chunk(TOKEN) + chunk(TOKEN)[:-2]))[1].chat_stream(hello())
    assert [next(stream), next(stream)] == [TextChunk("Hi")] * 2
    stream.close()


def test_gzip_and_chunk_extensions(connect):
    body = gzip.compress(TOKEN + DONE)
    head = CHUNKED.replace(b"OK\r\n", b"OK\r\nContent-Encoding: gzip\r\n")
    sends = head + chunk(body[:9]) + b"1;a=b\r\n" + body[9:10] + b"\r\n" + chunk(body[10:])
    assert says_hi(connect(Stall(sends + LAST_CHUNK))[1])


@pytest.mark.parametrize("sends", [b"", CHUNKED + chunk(TOKEN)], ids=["before headers", "body"])
def test_idle_timeout(connect, sends):
    stall = Stall(sends)
    with pytest.raises(ProviderError, match=r"timed out. Raise idle_timeout \(0.1 s\)"):
        connect(stall, idle_timeout=0.1)[1].chat(hello())
    assert stall.closed.wait(PATIENCE)


def test_a_broken_reply_is_retried_only_before_its_first_chunk(connect, monkeypatch):
    def sending(data):
        return lambda sock: (read_request(sock), sock.sendall(data))

    scripts = sending(b""), sending(CHUNKED), sending(CHUNKED + chunk(TOKEN)), answer_all
    server, client = connect(*scripts, max_retries=9)
    request = hello()
    monkeypatch.setattr(request.cancel, "sleep", lambda seconds: None)
    with pytest.raises(ProviderError, match="broke off its reply") as caught:
        list(client.chat_stream(request))
    assert caught.value.retryable
    assert len(server.connections) == 3


def test_a_server_or_proxy_that_is_down():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ProviderError, match="answer: Connection refused. Start Ollama with"):
            OllamaClient("m", base_url=url, max_retries=0).chat(hello())
        with pytest.raises(ProviderError, match="through the proxy: Connection refused"):
            OllamaClient("m", base_url=url, proxy=url, max_retries=0).chat(hello())


def test_certificates_and_host_names_are_checked(connect, authority):
    server, client = connect(answer_all, route="https", ca_bundle=None, max_retries=2)
    misnamed = server.url.replace("127.0.0.1", "localhost")
    for model in (client, OpenAIClient("m", base_url=misnamed, ca_bundle=authority[1])):
        with pytest.raises(ProviderError, match="cannot be trusted.*ca_bundle") as caught:
            model.chat(hello())
        assert not caught.value.retryable


def test_proxy_and_authorities_from_the_environment(connect, authority, monkeypatch):
    server, _ = connect(answer_all, route="https")
    heads = []
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(authority[1]))
    with Server(proxy_to(server, heads)) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        with OpenAIClient("m", base_url="https://model.test") as client:  # Only the proxy knows it.
            assert says_hi(client)
        assert heads[0].startswith(b"CONNECT model.test:443")
        with OpenAIClient("m", base_url=server.url) as client:
            assert says_hi(client)
        assert len(heads) == 1


@pytest.mark.parametrize(
    ("host", "proxied"),
    [
        *[(host, False) for host in ("LocalHost", "a.localhost", "127.1.2.3", "[::1]", "0.0.0.0")],
        *[("direct.test", False), ("localhost.test", True), ("192.0.2.1", True)],
    ],
)
def test_which_hosts_take_the_environments_proxy(monkeypatch, host, proxied):
    monkeypatch.setenv("HTTP_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", "direct.test")
    assert bool(OllamaClient("m", base_url=host)._transport.proxy) is proxied


def test_an_error_that_may_be_the_proxys_names_it():
    with Server(Stall(b"HTTP/1.1 502 Bad\r\nContent-Length: 0\r\n\r\n")) as proxy:
        login = proxy.url.replace("//", "//me:hush@")
        client = OllamaClient("m", base_url="model.test", proxy=login, max_retries=0)
        with pytest.raises(ProviderError, match=r"proxy at 127.0.0.1:\d+. .*NO_PROXY"):
            client.chat(hello())
