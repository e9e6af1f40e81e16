"""Tenants, sessions and failures over HTTP."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from agents_sync import ConfigurationError, ToolError
from agents_sync.mcp import McpError, McpServer
from agents_sync.mcp.targets import HttpTarget
from support.mcp.servers import NEW, OLD, in_run, tool_names, use

both_eras = pytest.mark.parametrize("revision", [OLD, NEW])


def bearer(ctx):
    return {"Authorization": f"Bearer {ctx.context}"}


def session_of(server, **options):
    return json.loads(use(server, "whoami", **options))[1]


@both_eras
def test_one_users_list_of_tools_never_serves_another(http, revision):
    server = http(revision=revision, headers=bearer, only=["echo", "admin"])
    for _ in range(2):
        assert tool_names(server, context="admin-token") == ["echo", "admin"]
        assert tool_names(server, context="guest-token") == ["echo"]


def test_tenants_with_the_same_headers_have_their_own_sessions(http):
    server = http(headers={"Authorization": "Bearer shared"})
    a, b, a_again = [session_of(server, tenant_id=tenant) for tenant in "aba"]
    assert a == a_again != b


def test_tenants_that_are_offered_the_same_tools_share_their_functions(http):
    server = http()
    assert in_run(server.tools, tenant_id="a") == in_run(server.tools, tenant_id="b")


def test_the_least_recently_used_idle_session_is_ended(http, log, monkeypatch):
    monkeypatch.setattr(HttpTarget, "capacity", 3)
    monkeypatch.setattr("agents_sync.mcp.pool._GROWTH", 1)
    server = http()
    with ThreadPoolExecutor(1) as threads:
        busy = threads.submit(use, server, "wait", tenant_id="busy")
        log.wait_for("waiting")
        a, b, _, _ = [session_of(server, tenant_id=tenant) for tenant in "abac"]
        assert [entry["session"] for entry in log.wait_for("deleted")] == [b]
        assert session_of(server, tenant_id="a") == a
        assert not busy.done()
        server.close()
    assert len(log("deleted")) == 4


@pytest.mark.parametrize("quirks", [(), ("not-initialized",), ("not-initialized-200",)])
def test_a_forgotten_session_is_replaced_and_the_call_runs_once(http, log, quirks):
    server = http(*quirks)
    first = session_of(server)
    use(server, "forget")
    assert session_of(server) != first
    assert len(log("call", name="whoami")) == 2


def test_a_reply_that_is_cut_off_is_resumed_without_calling_again(http, log):
    assert use(http(), "hang_up") == "resumed"
    assert len(log("call")) == 1


@both_eras
def test_a_death_during_a_call_is_an_error(http, log, revision):
    with pytest.raises(McpError, match="ended its reply before the result"):
        use(http(revision=revision), "die")
    assert len(log("call", name="die")) == 1


@both_eras
def test_a_slow_call_times_out_and_is_cancelled(http, log, revision, time_out):
    server = http(revision=revision)
    with pytest.raises(McpError, match="timed out after 60 s"):
        time_out(server, "wait", once=lambda: log("waiting"))
    log.wait_for("cancelled")
    assert use(server, "echo", {"text": "fine"}) == "fine"
    assert len(log("call", name="wait")) == 1


def test_replacing_a_silent_session_spares_its_other_calls(
    http, log, tmp_path, monkeypatch, time_out
):
    monkeypatch.setattr("agents_sync.mcp.session._PING_SECONDS", 0.05)
    server, signal = http("ignore-ping", timeout=600), tmp_path / "go"
    first = session_of(server)
    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(use, server, "wait_for_file", {"path": str(signal)})
        log.wait_for("waiting for a file")
        server._timeout = 60
        with pytest.raises(McpError, match="timed out"):
            time_out(server, "wait", once=lambda: log("waiting"))
        assert session_of(server) != first
        signal.touch()
        assert other.result() == "found"


def test_the_timeout_covers_the_end_of_the_handshake(http, monkeypatch):
    monkeypatch.setattr("agents_sync.mcp.endpoint.BRIEF_SECONDS", 600)
    with pytest.raises(McpError, match="timed out after 1 s"):
        tool_names(http("hang-on-initialized", timeout=1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"line": "oops"}, "not JSON-RPC: oops"),
        ({"line": "x", "times": 33 * 2**20}, "over the limit of 32 MiB"),
    ],
)
def test_garbage_fails_the_call_and_the_next_call_works(http, arguments, message):
    server = http()
    with pytest.raises(McpError, match=message):
        use(server, "write", arguments)
    assert use(server, "echo", {"text": "fine"}) == "fine"


def test_a_refused_token_is_not_shown(http):
    with pytest.raises(McpError, match=r"HTTP 401: Bad token: \[hidden\]\. .*OAuth") as error:
        tool_names(http(headers=bearer), context="expired-token")
    assert error.value.__cause__ is None and error.value.__suppress_context__


def test_a_token_in_a_tools_error_does_not_reach_the_model(http):
    error = {"code": -32603, "message": "secret-token has no access"}
    with pytest.raises(ToolError, match=r"^\[hidden\] has no access \(code -32603\)"):
        use(http(headers=bearer), "give", {"error": error}, context="secret-token")


def test_a_slash_at_the_end_of_the_url_does_no_harm(http):
    assert use(http(path="/mcp/\n"), "echo", {"text": "found"}) == "found"


@pytest.mark.parametrize(
    ("path", "message"),
    [("/moved", "HTTP 307: a redirect to /mcp.$"), ("/", 'an HTML page titled "Welcome"')],
)
def test_a_wrong_url_says_what_is_there(http, path, message):
    with pytest.raises(McpError, match=message):
        tool_names(http(path=path))


def test_a_server_that_is_down_is_named_by_its_host_alone():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unlistening.getsockname()[1]}"
        with McpServer.http(f"http://ann:secret@{host}/secret/mcp?key=secret") as server:
            with pytest.raises(McpError, match=f"at {host} does not answer.*running") as error:
                tool_names(server)
    assert "secret" not in str(error.value) + repr(server)


def test_a_server_that_accepts_and_says_nothing_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        with McpServer.http(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.2) as server:
            with pytest.raises(McpError, match="timed out after 0.2 s"):
                tool_names(server)


@pytest.mark.parametrize("headers", [None, {"A": None}, {"A": "secret\r\nB: 1"}, {"A b": "secret"}])
def test_bad_headers_from_a_run_are_refused_unsent(http, log, headers):
    with pytest.raises(ConfigurationError, match="headers=") as error:
        in_run(http(headers=lambda ctx: headers).tools)
    assert "secret" not in str(error.value)
    assert log("received") == []
