"""The example, the benchmark and the soak, each started as the docs say, at a small size."""

import re
import signal
import socket
import subprocess
import sys

import pytest

from support import ROOT
from support.ports import free_port
from support.processes import python_command
from support.provider_server import Call, Hold
from support.waiting import PATIENCE, wait_until
from support.web import Client, text_of

pytestmark = pytest.mark.workers


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_one_command_starts_the_example_and_ctrl_c_ends_it(tmp_path, provider_server, monkeypatch):
    port, hold = free_port(), Hold()
    for name, value in (provider_server.environ | {"MODEL": "ollama:m", "PORT": port}).items():
        monkeypatch.setenv(name, str(value))
    provider_server.reply(Call("book_pickup", {"number": 1042, "day": "Friday"}))
    provider_server.reply("It ", "is ", hold, "booked.")
    command, client = [sys.executable, ROOT / "examples/workers/run.py"], Client(port)
    with (
        open(tmp_path / "out", "w") as out,
        subprocess.Popen(command, cwd=tmp_path, stdout=out, stderr=out) as example,
    ):
        try:
            wait_until(lambda: "Open http" in (tmp_path / "out").read_text(), 2 * PATIENCE)
            assert listens(port)
            [item] = list(client.ask("Collect 1042."))[-1]["pending"]
            answers = {"answers": [{"id": item["id"], "kind": "approve"}]}
            first = client.post("answers", answers)
            assert text_of(first.until("token", text="is ")) == "It is "
            first.close()
            reloaded = client.get("events")
            assert text_of(reloaded.until("token", text="is ")) == "It is "
            hold.event.set()
            assert text_of(rest := list(reloaded)) == "booked."
            assert rest[-1]["output"] == "It is booked."
        finally:
            hold.event.set()
            client.hang_up()
            example.send_signal(signal.SIGINT)
            example.wait(PATIENCE)
            print(output := (tmp_path / "out").read_text())
    assert example.returncode == 0
    redis_port = re.search(r"redis://.*127.0.0.1:(\d+)", output)[1]
    assert not listens(port)
    assert not listens(int(redis_port))


def benchmark(name, *args, sabotage=""):
    code = f"""
        import sys
        sys.path.insert(0, {str(ROOT / "benchmarks")!r})
        import {name}
        {sabotage}
        sys.exit({name}.main())
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(python_command(code, *args), **pipes) as process:
        try:
            return process.communicate()[0], process.returncode
        finally:
            process.terminate()  # Unlike a kill, this lets it stop its servers.


def test_the_relays_benchmark_runs():
    output, _ = benchmark("relay", "--streams", 3, "--tokens", 10, "--tries", 1)
    assert re.search(r"Tokens that a follower missed +\| +0 \|", output), output


def test_the_short_soak_loses_and_doubles_nothing():
    output, status = benchmark("soak_workers", "--turns", 40, "--kills", 2, "--quiet", 0)
    assert status == 0, output
    assert re.search(r"40 turns, 2 kills .*, [1-9]\d* recoveries", output)


def test_every_turn_of_a_quiet_tenant_completes_beside_a_noisy_one():
    """The ratio of the times is left to the full soak, since it depends on the machine's load."""
    output, _ = benchmark("soak_workers", "--turns", 0, "--quiet", 10)
    assert re.search(r"\{'deadly': \d+\} failed, [3-5]\d\d still queued", output), output
    assert "Quiet tenant" in output and "did not complete" not in output, output


def test_the_soak_notices_a_lost_turn_and_a_task_that_ran_twice():
    sabotage = """
        from agents_sync import Runtime
        from support.workers import Cluster

        passed, follow = Cluster.passed, Runtime.follow
        Cluster.passed = lambda *args: passed(*args) * 2
        Runtime.follow = lambda *args: list(follow(*args))[:-2]
    """
    output, status = benchmark(
        "soak_workers", "--turns", 1, "--kills", 0, "--quiet", 0, sabotage=sabotage
    )
    assert status == 1
    failed = re.findall(r"^FAILED (.+): 1", output, re.MULTILINE)
    assert failed == ["not completed", "follower's events", "a finished task ran again"]
