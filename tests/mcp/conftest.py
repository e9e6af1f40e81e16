from contextlib import ExitStack

import pytest

from agents_sync.mcp import McpServer
from support.mcp.servers import OLD, Log, fake_command, listening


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
