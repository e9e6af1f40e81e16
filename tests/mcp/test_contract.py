"""What holds on both transports and in both eras, with our test server and the official SDK's."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from agents_sync import (
    Answer,
    RunCancelledError,
    RunSuspendedError,
    Runtime,
    ToolError,
    UserProgress,
)
from agents_sync.mcp import McpError, McpServer, handshake, session
from agents_sync.model import File
from agents_sync.store import MemoryStore
from support.files import png
from support.mcp.servers import (
    NEW,
    OLD,
    Log,
    agent_calling,
    fake_command,
    listening,
    sdk_command,
    tool_names,
    use,
)
from support.waiting import wait_until


def kinds(transports=("stdio", "http"), revisions=(OLD, NEW)):
    cases = [
        pytest.param(
            (maker, transport, revision), id=f"{maker}-{transport}-{revision}", marks=marks
        )
        for maker, marks in (("fake", ()), ("sdk", pytest.mark.mcp))
        for transport in transports
        for revision in revisions
    ]
    return pytest.mark.parametrize("peer", cases, indirect=True)


@pytest.fixture(scope="module")
def sdk_over_http(tmp_path_factory):
    """Starts each kind of the SDK's HTTP server once, since that takes seconds."""
    started = {}
    with ExitStack() as stack:

        def start(transport):
            if transport not in started:
                log = Log(tmp_path_factory.mktemp("sdk") / "server.log")
                started[transport] = (
                    stack.enter_context(listening(sdk_command(transport, log))),
                    log,
                )
            started[transport][1].path.write_text("")
            return started[transport]

        yield start


@pytest.fixture
def peer(request, log, stack, monkeypatch, sdk_over_http):
    maker, transport, revision = request.param
    if maker == "sdk" and revision == OLD:  # It would choose the newer revision.
        monkeypatch.setattr(session, "negotiate", handshake.initialize)
    if maker == "fake":
        target = fake_command(transport, revision, log)
        target = target if transport == "stdio" else stack.enter_context(listening(target))
    elif transport == "stdio":
        target = sdk_command(transport, log)
    else:
        target, log = sdk_over_http(transport)
    make = McpServer.stdio if transport == "stdio" else McpServer.http
    return SimpleNamespace(
        log=log, connect=lambda **options: stack.enter_context(make(target, **options))
    )


@kinds()
def test_text_errors_images_and_progress_arrive(peer):
    server = peer.connect()
    text = "naïve\n\u2028🙂 " * 50_000
    assert use(server, "echo", {"text": text}) == text
    with pytest.raises(ToolError, match="No such order."):
        use(server, "fail")
    assert use(server, "picture") == ["Here.", File(png(side=1), "image/png")]

    run = agent_calling(server, "count", {"to": 2}).session("Go.")
    progress = [event for event in run.iter_events() if isinstance(event, UserProgress)]
    assert [(event.name, event.payload) for event in progress] == [
        ("mcp.progress", {"tool_name": "count", "progress": n, "total": 2, "message": f"step {n}"})
        for n in (1, 2)
    ]
    assert run.result() == "counted"


@kinds()
def test_many_threads_share_one_server_and_each_gets_its_own_result(peer):
    server = peer.connect()
    texts = [str(n) for n in range(48)]
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(lambda text: use(server, "echo", {"text": text}), texts)) == texts
    assert len(peer.log("started")) <= 1


@kinds()
def test_cancelling_a_run_cancels_its_call_on_the_server(peer):
    server = peer.connect()
    pid = use(server, "pid")
    run = agent_calling(server, "wait").session("Go.")
    run.start()
    peer.log.wait_for("waiting")
    run.cancel()
    with pytest.raises(RunCancelledError):
        run.result()
    peer.log.wait_for("cancelled")
    assert use(server, "pid") == pid


@kinds()
def test_closing_fails_the_calls_in_flight_and_the_next_use_reconnects(peer):
    server = peer.connect()
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(use, server, "wait")
        peer.log.wait_for("waiting")
        server.close()
        with pytest.raises(McpError, match="was closed during the call"):
            waiting.result()
    assert use(server, "echo", {"text": "back"}) == "back"


@kinds(revisions=[NEW])
def test_a_question_waits_as_a_pending_item(peer, tmp_path):
    server, url = peer.connect(), f"sqlite:///{tmp_path}/runs.db"
    with Runtime(url) as runtime, pytest.raises(RunSuspendedError) as suspension:
        agent_calling(server, "book", runtime=runtime).invoke("Go.", thread_id="t")
    [item] = suspension.value.pending
    assert (item.kind, item.tool_name) == ("question", "book")
    assert item.question["message"] == "How many seats?"
    assert item.question["schema"]["required"] == ["seats"]

    with Runtime(url) as runtime:
        agent = agent_calling(server, "book", runtime=runtime)
        with pytest.raises(RunSuspendedError) as suspension:
            agent.resume("t", [Answer.reply(item.id, "a few")])
        [item] = suspension.value.pending
        assert item.question["problem"] == "'seats' must be a whole number."
        assert agent.resume("t", [Answer.reply(item.id, " 4 ")]) == "Booked 4."


@kinds()
def test_a_question_that_cannot_wait_is_declined(peer):
    assert use(peer.connect(), "book") == "decline"


@kinds(revisions=[OLD])
def test_an_older_servers_question_is_declined_in_a_thread_too(peer):
    with Runtime(MemoryStore()) as runtime:
        agent = agent_calling(peer.connect(), "book", runtime=runtime)
        assert agent.invoke("Go.", thread_id="t") == "decline"


@kinds()
def test_on_question_replies_at_once(peer):
    def reply(question, ctx):
        assert question["message"] == "How many seats?"
        return {"seats": 10 // ctx.context}

    server = peer.connect(on_question=reply)
    assert use(server, "book", context=5) == "Booked 2."
    with pytest.raises(ZeroDivisionError):
        use(server, "book", context=0)


@kinds(transports=["http"])
def test_each_run_sends_its_own_headers(peer):
    server = peer.connect(headers=lambda ctx: {"Authorization": f"Bearer {ctx.context}\n"})
    users = ["ann", "bob", "cat"] * 8
    with ThreadPoolExecutor(8) as threads:
        seen = list(
            threads.map(lambda user: json.loads(use(server, "whoami", context=user)), users)
        )
    assert [token for token, _ in seen] == [f"Bearer {user}" for user in users]
    sessions = {session for _, session in seen}
    assert sessions == {None} or len(sessions) == len(set(map(tuple, seen))) == 3


@pytest.mark.mcp
@pytest.mark.parametrize("peer", [("sdk", "http-json", r) for r in (OLD, NEW)], indirect=True)
@pytest.mark.parametrize("region", ["eu", " Zürich\r\nX-Other: 1"])
def test_plain_json_replies_and_mirrored_arguments(peer, region):
    assert use(peer.connect(), "route", {"region": region}) == region


@pytest.mark.mcp
@pytest.mark.parametrize("peer", [("sdk", "http", OLD)], indirect=True)
def test_a_change_of_tools_arrives_on_the_get_stream(peer, monkeypatch):
    monkeypatch.setattr("agents_sync.mcp.http._LISTEN_START_SECONDS", 30)
    server = peer.connect()
    use(server, "add_tool", {"name": "newcomer"})
    wait_until(lambda: "newcomer" in tool_names(server))
