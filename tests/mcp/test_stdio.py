"""A child process that starts badly, misbehaves or has to end."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agents_sync import DeadlineExceededError, RunCancelledError
from agents_sync.mcp import McpError, McpServer, handshake, session
from agents_sync.mcp.process import INHERITED_VARIABLES, ServerProcess
from support.clocks import Clock
from support.mcp.servers import (
    NEW,
    OLD,
    agent_calling,
    fake_command,
    is_running,
    listening,
    tool_names,
    use,
)
from support.processes import python_command, run_python
from support.waiting import PATIENCE, wait_until


def python(code):
    return [sys.executable, "-I", "-S", "-c", code]


def pid_of(server):
    return int(use(server, "pid"))


def channel_of(server):
    [only] = server._pool._sessions.values()
    return only._channel


def test_nothing_starts_before_first_use(stdio, log):
    stdio().close()
    assert log("started") == []


def test_a_missing_program_is_named_without_its_arguments():
    with McpServer.stdio(["no-such-mcp-program", "--token", "server-secret"]) as server:
        with pytest.raises(McpError, match="could not be started.*on PATH") as error:
            tool_names(server)
    assert "'no-such-mcp-program'" in str(error.value)
    assert "secret" not in str(error.value) + repr(server)


def test_a_crash_at_the_start_shows_the_end_of_stderr_and_no_secret():
    code = """import os, sys
print("noise\\n" * 100_000, file=sys.stderr)
print("\\x1b[31mBad key\\x1b[0m \\x1b]0;x", os.environ["KEY"], file=sys.stderr)
sys.exit(2)"""
    with McpServer.stdio(python(code), env={"KEY": "sk-1234567890"}) as server:
        with pytest.raises(McpError, match="exited with status 2") as error:
            tool_names(server)
    assert str(error.value).endswith("Bad key \ufffd]0;x [hidden]")
    assert len(str(error.value)) < 1500


def test_secret_arguments_are_hidden_from_stderr():
    arguments = ["--api-key", "first-one", "--TOKEN=second-one", "db://ann:third-one@host:5432/x"]
    with McpServer.stdio([*python("import sys; sys.exit(sys.argv[1:])"), *arguments]) as server:
        with pytest.raises(McpError) as error:
            tool_names(server)
    shown = ["--api-key", "[hidden]", "--TOKEN=[hidden]", "db://ann:[hidden]@host:5432/x"]
    assert str(error.value).endswith(str(shown))


def test_a_server_that_never_answers_times_out_and_is_ended():
    with McpServer.stdio(python("import time; time.sleep(600)"), timeout=0.2) as server:
        with pytest.raises(McpError, match="timed out after 0.2 s. If it needs longer"):
            tool_names(server)


def test_a_run_can_be_stopped_while_the_server_starts():
    with McpServer.stdio(python("import time; time.sleep(600)"), timeout=600) as server:
        with ThreadPoolExecutor(2) as threads:
            for run in [threads.submit(tool_names, server, timeout=0.3) for _ in range(2)]:
                assert isinstance(run.exception(), DeadlineExceededError)


@pytest.mark.parametrize("revision", [OLD, NEW])
def test_a_death_fails_the_call_which_is_not_resent_and_the_next_call_works(stdio, log, revision):
    server = stdio(revision=revision)
    first = use(server, "pid")
    with pytest.raises(McpError, match=r"status 3\.\nThe end of its stderr:\nOut of memory"):
        use(server, "die", {"last_words": "Out of memory"})
    assert use(server, "pid") != first
    assert len(log("call", name="die")) == 1


def test_a_call_learns_of_the_death_though_another_has_restarted_the_server(stdio, monkeypatch):
    noticed, restarted, stop = threading.Event(), threading.Event(), ServerProcess.stop

    def held_stop(process, grace):
        noticed.set()
        restarted.wait(PATIENCE)
        return stop(process, grace)

    monkeypatch.setattr(ServerProcess, "stop", held_stop)
    server = stdio()
    with ThreadPoolExecutor(1) as threads:
        dying = threads.submit(use, server, "die")
        assert noticed.wait(PATIENCE)
        assert use(server, "echo", {"text": "back"}) == "back"
        restarted.set()
        with pytest.raises(McpError, match="exited with status 3"):
            dying.result()


def test_a_death_between_calls_goes_unnoticed(stdio):
    server = stdio()
    first = int(use(server, "pid"))
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: not is_running(first))
    assert int(use(server, "pid")) != first


def test_a_death_is_seen_though_a_grandchild_holds_the_pipes(stdio):
    server = stdio()
    grandchild = int(use(server, "spawn"))
    with pytest.raises(McpError, match="exited with status 3"):
        use(server, "die")
    wait_until(lambda: not is_running(grandchild))


@pytest.mark.parametrize("revision", [OLD, NEW])
def test_a_slow_call_is_cancelled_and_its_server_is_kept(
    stdio, log, revision, monkeypatch, time_out
):
    monkeypatch.setattr("agents_sync.mcp.session._PING_SECONDS", 30)
    server = stdio(revision=revision)
    pid = pid_of(server)
    with pytest.raises(McpError, match="timed out after 60 s"):
        time_out(server, "wait", once=lambda: log("waiting"))
    log.wait_for("cancelled")
    assert pid_of(server) == pid


def test_a_stuck_server_is_replaced(stdio, log, monkeypatch, time_out):
    monkeypatch.setattr("agents_sync.mcp.session._PING_SECONDS", 0.1)
    server = stdio()
    pid = pid_of(server)
    with pytest.raises(McpError, match=r"(?s)timed out.*waiting for a lock"):
        time_out(server, "freeze", once=lambda: b"a lock" in channel_of(server)._stderr)
    assert pid_of(server) != pid
    wait_until(lambda: not is_running(pid))
    assert len(log("call", name="freeze")) == 1


def test_a_stuck_server_is_replaced_though_its_call_was_cancelled_first(stdio, monkeypatch):
    monkeypatch.setattr("agents_sync.mcp.session._PING_SECONDS", 0.1)
    server = stdio()
    pid = int(use(server, "pid"))
    run = agent_calling(server, "freeze").session("Go.")
    run.start()
    wait_until(lambda: b"a lock" in channel_of(server)._stderr)
    run.cancel()
    with pytest.raises(RunCancelledError):
        run.result()
    wait_until(lambda: not server._pool._users)
    Clock(monkeypatch, session).advance(60)
    assert int(use(server, "pid")) != pid


def test_a_full_pipe_does_not_block_the_caller(stdio):
    server = stdio()
    pid = pid_of(server)
    server._timeout = 0.3
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(McpError, match="timed out"):
        use(server, "echo", {"text": "x" * 2**20})
    os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"line": '{"jsonrpc": "2.0", "id": 4, "res'}, "sent a malformed message"),
        ({"line": "debug: loading\n", "times": 100_000}, "keeps writing.*debug: loading.*stderr"),
        ({"line": "x", "times": 33 * 2**20}, "over the limit of 32 MiB"),
    ],
)
def test_garbage_fails_the_call_and_the_next_call_works(stdio, arguments, message):
    server = stdio()
    with pytest.raises(McpError, match=message) as error:
        use(server, "write", arguments)
    assert len(str(error.value).splitlines()[0]) < 700  # The server's stderr may follow.
    assert use(server, "echo", {"text": "fine"}) == "fine"


def test_stray_output_is_skipped_but_explains_a_timeout(stdio, time_out):
    server = stdio("banner", "crlf")
    assert use(server, "write", {"line": "[" * 10_000, "then": "fine"}) == "fine"
    logged = json.dumps({"level": "debug", "got": {"jsonrpc": "2.0"}})
    assert use(server, "write", {"line": logged, "then": "fine"}) == "fine"
    channel, crash = channel_of(server), {"line": "Segmentation fault"}
    with pytest.raises(McpError, match="timed out.*not JSON-RPC: Segmentation fault"):
        time_out(server, "write", crash, once=lambda: channel._stray_line == crash["line"])


@pytest.mark.parametrize("quirk", ["ignore-unknown", "crash-on-unknown"])
def test_an_older_server_that_dislikes_the_probe_still_works(stdio, quirk, monkeypatch):
    if quirk == "ignore-unknown":
        monkeypatch.setattr(handshake, "_DISCOVER_SECONDS", 0.1)
    assert use(stdio(quirk, revision="2024-11-05"), "echo", {"text": "old"}) == "old"


def test_a_newer_server_that_is_slow_to_start_still_works(stdio, log, monkeypatch):
    monkeypatch.setattr(handshake, "_DISCOVER_SECONDS", 0)
    assert use(stdio(revision=NEW), "echo", {"text": "new"}) == "new"
    assert log("received", method="initialize")


def test_an_unknown_revision_is_refused(stdio):
    with pytest.raises(McpError, match="another revision of the protocol: 2023-01-01"):
        tool_names(stdio(revision="2023-01-01"))


def test_the_servers_own_requests_are_answered(stdio):
    server = stdio()
    assert json.loads(use(server, "request", {"method": "ping"}))["result"] == {}
    assert json.loads(use(server, "request", {"method": "roots/list"}))["error"]["code"] == -32601


def test_a_question_that_could_be_another_calls_is_declined(stdio, log):
    server = stdio(on_question=lambda question: 2)
    assert use(server, "book") == "Booked 2."
    with ThreadPoolExecutor(1) as threads:
        threads.submit(use, server, "wait")
        log.wait_for("waiting")
        assert use(server, "book") == "decline"
        server.close()


def test_the_server_inherits_no_keys(stdio, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-ours")
    seen = json.loads(use(stdio(env={"GIVEN": "yes"}), "environment"))
    assert (seen["GIVEN"], seen["PATH"]) == ("yes", os.environ["PATH"])
    assert seen.keys() <= {"GIVEN", "LC_CTYPE", *INHERITED_VARIABLES}  # Python may set LC_CTYPE.


def test_env_as_a_function_gives_each_tenant_a_process(stdio, log):
    server = stdio(env=lambda ctx: {"TOKEN": f"for-{ctx.tenant_id}"})
    for tenant in "aba":
        assert json.loads(use(server, "environment", tenant_id=tenant))["TOKEN"] == f"for-{tenant}"
    assert len(log("started")) == 2


def test_a_tenant_keeps_its_process_while_more_tenants_than_the_pool_holds_take_turns(
    stdio, monkeypatch
):
    monkeypatch.setattr("agents_sync.mcp.targets.StdioTarget.capacity", 1)
    server = stdio()
    a, _, _, a_again = [use(server, "pid", tenant_id=tenant) for tenant in "abca"]
    assert a == a_again
    monkeypatch.setattr("agents_sync.mcp.pool._RECENT_SECONDS", 0)
    use(server, "pid", tenant_id="b")
    wait_until(lambda: not is_running(int(a)))


def test_tenants_do_not_share_a_process(stdio):
    server = stdio()
    a, b, a_again = [use(server, "pid", tenant_id=tenant) for tenant in "aba"]
    assert a == a_again != b


def test_close_lets_the_server_exit_by_itself(stdio, log, monkeypatch):
    monkeypatch.setattr("agents_sync.mcp.stdio._EXIT_SECONDS", PATIENCE)
    server = stdio()
    pid = int(use(server, "pid"))
    server.close()
    assert log("end of input")
    assert not is_running(pid)


def test_a_server_that_nothing_refers_to_is_ended(log):
    pid = int(use(McpServer.stdio(fake_command("stdio", OLD, log)), "pid"))
    gc.collect()
    wait_until(lambda: not is_running(pid))


PROGRAM = """
    import os, sys
    from agents_sync.mcp import McpServer, stdio
    from support.mcp.servers import use
    stdio._EXIT_SECONDS = 0.2
    server = McpServer.stdio(sys.argv[1:])
    print(use(server, "pid"), use(server, "spawn"))
    if os.fork() == 0:  # A child that lives on must not keep the server alive.
        sys.stdin.read()
        os._exit(0)
    print("forked")
    sys.stdin.read() if os.environ["ENDING"] == "kill" else None
"""


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_no_process_outlives_ours(log, ending):
    command = python_command(PROGRAM, *fake_command("stdio", OLD, log, "stubborn"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | {"ENDING": ending}, **pipes) as program:
        pids = [int(pid) for pid in program.stdout.readline().split()]
        assert (len(pids), program.stdout.readline()) == (2, b"forked\n")
        if ending == "kill":
            assert all(map(is_running, pids))
            program.kill()
        program.wait()
        wait_until(lambda: not any(map(is_running, pids)))


def test_a_fork_during_the_start_leaves_the_child_no_pipe():
    run_python("""
        import os, subprocess, threading
        from agents_sync.mcp.process import ServerProcess

        reading, writing = os.pipe()

        def fork():
            if os.fork() == 0:
                os.close(writing)
                os.read(reading, 1)  # The child lives as long as its parent.
                os._exit(0)

        forker, popen = threading.Thread(target=fork), subprocess.Popen

        def popen_then_fork(command, **options):
            started = popen(command, **options)
            if command == ["cat"]:
                forker.start()
                forker.join(0.2)  # It ends this soon only if the fork is not held back.
            return started

        subprocess.Popen = popen_then_fork
        process = ServerProcess(["cat"], {}, None)
        forker.join()
        process.stdin.close()
        assert process.stop(grace=10) == "exited with status 0"
    """)


CANCELLED_GREENLET = """
    import gevent.monkey; gevent.monkey.patch_all()
    import asyncio, gevent.util, pathlib, sys
    from agents_sync import RunCancelledError
    from agents_sync.mcp import McpServer
    from support.mcp.servers import Log, agent_calling, use

    log, target = Log(pathlib.Path(sys.argv[1])), sys.argv[2:]
    server = McpServer.http(*target) if target[0].startswith("http:") else McpServer.stdio(target)
    run = agent_calling(server, "wait").session("Go.")
    waiting = gevent.spawn(gevent.util.wrap_errors(RunCancelledError, run.result))
    log.wait_for("waiting")
    assert use(server, "echo", {"text": "meanwhile"}) == "meanwhile"
    assert asyncio._get_running_loop() is None  # Django's ORM would refuse to work.
    run.cancel()
    assert isinstance(waiting.get(), RunCancelledError)
    log.wait_for("cancelled")
"""


@pytest.mark.parametrize(("transport", "revision"), [("stdio", OLD), ("http", NEW)])
def test_under_gevent_a_call_blocks_nobody_and_can_be_cancelled(transport, revision, log, stack):
    target = fake_command(transport, revision, log)
    target = target if transport == "stdio" else [stack.enter_context(listening(target))]
    assert run_python(CANCELLED_GREENLET, log.path, *target).stderr == ""


HOSTED = """
    import os, sys, threading
    from concurrent.futures import ThreadPoolExecutor
    from agents_sync.mcp import McpServer
    from support.mcp.servers import use
    from support.waiting import wait_until

    is_http = sys.argv[1].startswith("http:")
    server = McpServer.http(sys.argv[1]) if is_http else McpServer.stdio(sys.argv[1:])

    def identity():
        texts = [f"{os.getpid()}-{n}" * 5000 for n in range(20)]
        with ThreadPoolExecutor(10) as threads:
            echoes = threads.map(lambda text: use(server, "echo", {"text": text}), texts)
        assert list(echoes) == texts
        return use(server, "whoami" if is_http else "pid")

    parents = identity()
    wait_until(lambda: all("watchdog" not in each.name for each in threading.enumerate()))
    if (child := os.fork()) == 0:
        assert identity() != parents
        sys.exit()
    assert identity() == parents
    assert os.waitpid(child, 0)[1] == 0
    assert identity() == parents
"""


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize("host", ["threads", "gevent"])
def test_a_forked_child_connects_anew_and_leaves_the_parent_alone(host, transport, log, stack):
    target = fake_command(transport, OLD, log)
    target = target if transport == "stdio" else [stack.enter_context(listening(target))]
    patch = "\n    import gevent.monkey; gevent.monkey.patch_all()" * (host == "gevent")
    assert run_python(patch + HOSTED, *target).stderr == ""
