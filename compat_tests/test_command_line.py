"""What scripts rely on: the commands, their flags, their exit statuses and their stdout."""

import json
import os
import re
import signal
import subprocess
import sysconfig
from contextlib import contextmanager
from pathlib import Path

import pytest

from agents_sync import Agent, Runtime
from agents_sync.testing import ScriptedModel
from support.processes import run_python
from support.provider_server import Endless, Hold, HttpError
from support.terminal import run, start
from support.waiting import PATIENCE

TALKING = "--model --base-url --system --agent --store --thread --tenant --timeout --help"
TALKING += " --user --about"
FLAGS = {
    "chat": TALKING,
    "run": f"{TALKING} --json --no-stream",
    "threads": "--store --tenant --json --help",
    "log": "--store --tenant --user --json --follow --help",
    "eval": "--save --fail-under --help",
    "migrate": "--store --help",
    "submit": "--agent --thread --tenant --user --about --if-busy --after --hidden --request-id"
    " --help",
}


@pytest.fixture
def model(provider_server):
    return ["--model", "ollama:test-model", "--base-url", provider_server.url]


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path}/runs.db"


@contextmanager
def running(*args):
    with start(*args) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    status, out, _ = run(command, "--help")
    assert status == 0
    assert set(re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", out)) == set(FLAGS[command].split())


def test_the_installed_script(request):
    script = Path(sysconfig.get_path("scripts"), "agents-sync")
    if not (script.exists() or request.config.getoption("--installed") or os.environ.get("CI")):
        pytest.skip("The package is on the path, but not installed.")
    out = subprocess.run([script, "--help"], capture_output=True, text=True, check=True).stdout
    assert re.findall(r"(?m)^  ([a-z]+)  ", out) == sorted(FLAGS)


def test_help_imports_nothing_heavy():
    code = """
        import sys
        from agents_sync.cli import main
        main(["--help"], standalone_mode=False)
        heavy = {"rich", "prompt_toolkit", "markdown_it", "pydantic", "requests", "asyncio"}
        print(sorted(heavy & set(sys.modules)))
    """
    assert run_python(code).stdout.splitlines()[-1] == "[]"


def test_run_prints_the_answer_to_a_prompt_and_piped_input(provider_server, model):
    provider_server.reply("It is ", "**å**.")
    piped = b"\xef\xbb\xbfone\r\ntwo\r\n"
    assert run("run", "Sum up", "--system", "Be brief.", *model, input=piped) == (
        0,
        "It is **å**.\n",
        "",
    )
    sent = [message["content"] for message in provider_server.requests[0].body["messages"]]
    assert sent == ["Be brief.", "Sum up\n\none\ntwo"]


def test_run_json_prints_each_event(provider_server, model):
    provider_server.reply("Hi")
    status, out, _ = run("run", "go", "--json", *model)
    lines = [json.loads(line) for line in out.splitlines()]
    assert status == 0 and lines[-1]["output"] == "Hi"
    assert [line["type"].removeprefix("agent.") for line in lines] == [
        *["run_started", "skill_started", "model_call_started", "token"],
        *["model_call_completed", "skill_completed", "run_completed", "completed"],
    ]


def test_a_failed_run_exits_1(provider_server, model):
    provider_server.respond = lambda request: [HttpError(400, "No such model.")]
    status, out, err = run("run", "go", *model)
    assert (status, out) == (1, "") and "No such model." in err
    status, out, _ = run("run", "go", "--json", *model)
    assert (status, json.loads(out.splitlines()[-1])["type"]) == (1, "agent.failed")


@pytest.mark.parametrize("args", [["run", "go"], ["chat", "--model", "nope"], ["log", "t"]])
def test_wrong_usage_exits_2(args):
    status, out, err = run(*args)
    assert (status, out) == (2, "") and "Error: " in err


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_run_streams_and_a_signal_frees_its_thread(provider_server, model, store, number, status):
    provider_server.reply("Early", Hold())
    with running("run", "go", *model, "--store", store, "--thread", "t") as process:
        assert process.stdout.read(5) == b"Early"
        process.send_signal(number)
        assert (process.wait(PATIENCE), process.stderr.read()) == (status, b"")
    with Runtime(store) as runtime:
        assert runtime.status("t").state == "cancelled"


@pytest.mark.parametrize("rest", [Endless(), Hold()], ids=["writing", "stalled"])
def test_a_closed_pipe_cancels_the_run_quietly(provider_server, model, rest):
    provider_server.reply("Early", rest)
    with running("run", "go", *model) as process:
        assert process.stdout.read(5) == b"Early"
        process.stdout.close()
        assert (process.wait(PATIENCE), process.stderr.read()) == (141, b"")


def test_a_stored_thread_is_continued_listed_and_logged(provider_server, model, store):
    provider_server.respond = lambda request: [f"{len(request.body['messages'])} so far"]
    where = ["--store", store, "--tenant", "acme"]
    assert run("run", "one", *model, *where, "--thread", "t")[1] == "1 so far\n"
    status, out, _ = run("chat", *model, *where, "--thread", "t", input=b"two\r\n")
    assert status == 0 and "3 so far" in out and "\x1b" not in out
    listed = json.loads(run("threads", *where, "--json")[1])
    assert list(listed) == ["thread_id", "state", "agent_id", "run_id", "last_seq", "updated_at"]
    assert (listed["thread_id"], listed["state"], listed["last_seq"]) == ("t", "completed", 6)
    out = run("log", "t", *where, "--json")[1]
    assert [json.loads(line)["seq"] for line in out.splitlines()] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("ending", "status"), [("ctrl-c", 130), ("hang up", 141), ("delete", 1)])
def test_log_follows_another_process(store, ending, status):
    with Runtime(store) as runtime:
        agent = Agent("a", model=ScriptedModel("A", "B"), runtime=runtime)
        agent.invoke("one", thread_id="t")
        with running("log", "t", "--store", store, "--follow", "--json") as process:
            seen = [json.loads(process.stdout.readline())["seq"] for _ in range(3)]
            agent.invoke("two", thread_id="t")
            seen += [json.loads(process.stdout.readline())["seq"] for _ in range(3)]
            assert seen == [1, 2, 3, 4, 5, 6]
            if ending == "ctrl-c":
                process.send_signal(signal.SIGINT)
            elif ending == "hang up":
                process.stdout.close()
            else:
                runtime.delete_thread("t")
            assert process.wait(PATIENCE) == status
            assert (b"thread deleted" in process.stderr.read()) == (ending == "delete")
