from contextlib import ExitStack

import pytest

from agents_sync._concurrency import watchdog
from agents_sync.mcp import McpServer, request, session
from support.clocks import Clock
from support.consumers import in_thread
from support.mcp.servers import OLD, Log, fake_command, listening, use
from support.waiting import wait_until


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "server.log")


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def stdio(log, stack):
    """Makes clients of the fake server over stdio."""

    def make(*quirks, revision=OLD, **options):
        command = fake_command("stdio", revision, log, *quirks)
        return stack.enter_context(McpServer.stdio(command, **options))

    return make


@pytest.fixture
def http(log, stack):
    """Starts the fake server over HTTP, and makes a client of it."""

    def make(*quirks, revision=OLD, path="/mcp", **options):
        url = stack.enter_context(listening(fake_command("http", revision, log, *quirks)))
        return stack.enter_context(McpServer.http(url.replace("/mcp", path), **options))

    return make


@pytest.fixture
def time_out(monkeypatch):
    """Calls a tool, and lets the default time-out of 60 s pass as soon as `once()` is true."""
    clock = Clock(monkeypatch, request, session, watchdog)

    def call(server, name, arguments=None, *, once):
        result = in_thread(use, server, name, arguments)
        wait_until(once)
        clock.advance(60)
        watchdog.watchdog._thread.wake()
        return result()

    return call
