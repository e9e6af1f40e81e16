import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.db import connections, transaction
from django.test import AsyncRequestFactory, RequestFactory, override_settings
from django.urls import include, path, reverse

from agents_sync import tool
from agents_sync.testing import call
from agents_sync.web.django import sse_response, urls
from support.waiting import PATIENCE, wait_until
from support.web import by_header, kinds, set_up_django, text_of

set_up_django()


@pytest.fixture(params=["django", pytest.param("django-asgi", marks=pytest.mark.servers)])
def framework(request):
    return request.param


@pytest.fixture
def database(tmp_path, monkeypatch):
    """A file, since Django never closes a database in memory."""
    monkeypatch.setitem(connections.settings["default"], "NAME", str(tmp_path / "site.db"))


def query():
    with connections["default"].cursor() as cursor:
        cursor.execute("SELECT 1")
    return connections["default"]


@pytest.mark.parametrize("path", ["/chat/t/turns", "/own"])
@pytest.mark.parametrize("timeout", [None, 30], ids=["on the run's worker", "on its own"])
def test_a_worker_closes_its_connection(serve, make_agent, database, path, timeout):
    used = []

    def look() -> str:
        """Look."""
        used.append(query())
        assert used[0].connection is not None
        return ""

    site = serve(make_agent(call("look"), "Done.", tools=[tool(look, timeout=timeout)]))
    assert kinds(site.request("POST", path, {"input": "Hello"}))[-1] == "completed"
    wait_until(lambda: used[0].connection is None)


def test_invoke_shares_the_callers_transaction_but_the_store_does_not(make_agent, database):
    def rows(sql):
        with connections["default"].cursor() as cursor:
            return cursor.execute(sql).fetchall()

    def count() -> int:
        """Count the orders."""
        return len(rows("SELECT * FROM orders"))

    def view():
        try:
            rows("CREATE TABLE orders (n)")
            with transaction.atomic():
                rows("INSERT INTO orders VALUES (1)")
                agent.invoke("Hello", thread_id="t")
                transaction.set_rollback(True)
            return count()
        finally:
            connections.close_all()

    agent = make_agent(call("count"), "Done.", tools=[count])
    with ThreadPoolExecutor(1) as pool:  # a new thread, for a new connection
        assert pool.submit(view).result() == 0
    history = agent.runtime.history("t")
    assert [result.content for message in history for result in message.tool_results] == ["1"]
    assert history[-1].text == "Done."


def test_a_stream_holds_no_transaction_and_no_connection(serve, make_agent, database):
    used = []

    def authorize(request, thread_id):
        used.append((query(), connections["default"].in_atomic_block))
        return "ann"

    site = serve(make_agent(["One ", threading.Event()]), authorize=authorize)
    site.ask().until("token")
    [(connection, atomic)] = used
    assert (connection.connection, atomic) == (None, False)


@pytest.mark.parametrize("middleware", [[], ["django.middleware.csrf.CsrfViewMiddleware"]])
def test_a_post_needs_the_csrf_token(serve, make_agent, middleware):
    with override_settings(MIDDLEWARE=middleware):
        site = serve(make_agent("Fine."))
    for headers in ({"X-CSRFToken": None}, {"X-CSRFToken": "b" * 32}, {"Cookie": None}):
        assert site.ask(headers=headers).refusal() == (403, "cross_site")
        assert site.post("cancel", headers=headers).refusal() == (403, "cross_site")
    assert kinds(site.ask())[-1] == "completed"


def test_without_the_request_it_streams_and_asks_not_to_be_reconnected(serve, make_agent):
    site = serve(make_agent(["One ", threading.Event()]))
    response = site.request("GET", "/bare", headers={"Accept-Encoding": "gzip"})
    assert response.block() == ["retry: 2147483647"]
    assert text_of(response.until("token")) == "One "


def test_urls_have_names(make_agent):
    patterns = (path("<shop>/", include(urls(make_agent(), authorize=by_header, name="help"))),)
    assert reverse("help:turns", patterns, args=["acme", "t"]) == "/acme/t/turns"


def test_middleware_may_wrap_the_stream(make_agent):
    response = sse_response(make_agent("One.").session("Hello"), RequestFactory().get("/"))
    response.streaming_content = map(bytes.upper, response.streaming_content)
    assert b'"OUTPUT":"ONE."' in b"".join(response)


def test_under_asgi_nothing_blocks_the_loop(make_agent, store):
    gate, readers = threading.Event(), set()
    agent = make_agent(["One ", gate, "two."])
    running = agent.stream("Hello", thread_id="t")
    wait_until(lambda: agent.runtime.events("t"))
    request = AsyncRequestFactory().get("/", headers={"Last-Event-ID": f"{running.run_id}-1-2"})
    read = store.thread
    store.thread = lambda id: readers.add(threading.current_thread()) or read(id)

    async def main():
        session = agent.session("Hello", thread_id="t")
        with pytest.raises(SynchronousOnlyOperation, match="sync_to_async"):
            sse_response(session, request)
        respond = sync_to_async(sse_response, thread_sensitive=False)
        response = await respond(session, request)
        assert response.is_async
        chunks = []
        async for chunk in response:
            chunks.append(chunk)
            if b"One " in chunk:
                gate.set()
        return b"".join(chunks)

    assert b'"output":"One two."' in asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert readers
    assert threading.current_thread() not in readers
