import io
import json
import sys
from dataclasses import dataclass

import pytest

from agents_sync import Agent, Parallel, ProviderError, Retry, Runtime, Skill, Summarize, tool
from agents_sync.cli.drafts import show_drafts
from agents_sync.cli.markdown import MarkdownStream
from agents_sync.cli.pipes import MAX_INPUT_CHARACTERS
from agents_sync.model import EndChunk
from agents_sync.testing import ScriptedModel, call
from support.terminal import run


@dataclass
class City:
    name: str


def agent(*replies, name="helper", **options):
    return Agent(name, model=ScriptedModel(*replies), **options)


def noisy() -> str:
    print("noise")
    return "ok"


def cut():
    return ["Wrong", ProviderError("Cut.", retryable=True, retry_after=0)]


ONLY_THE_ANSWER = {
    "text before a call": lambda: agent(["Wrong", call("noisy")], "Right", tools=[noisy]),
    "pipeline": lambda: agent("Wrong") | agent("Right"),
    "wrap": lambda: agent("Wrong", name="coach").wrap(agent("Right")),
    "retry": lambda: agent(cut(), "Right", middleware=[Retry()]),
    "blank first": lambda: agent([" ", "\n"], "Right"),
    "guardrail": lambda: agent("Wrong", output_guardrails=[lambda text: "Right"]),
    "transform": lambda: agent("right", skills=[Skill("s", transform_output=lambda t: t.title())]),
    "handoff": lambda: agent(["Wrong", call("transfer_to_b")], handoffs=[agent("Right", name="b")]),
    "not streamed": lambda: agent("Right", streaming=False),
    "code": lambda: Agent("a", skills=[Skill("s", implemented_by=lambda text: "Right")]),
    "own newline": lambda: agent(["Right\r", "\n"]),
}


@pytest.mark.parametrize("make", ONLY_THE_ANSWER.values(), ids=ONLY_THE_ANSWER)
def test_only_the_answer_goes_to_stdout(cli, make):
    result = cli("run", "go", agent=make())
    assert (result.exit_code, result.stdout_bytes) == (0, b"Right\n")


NOISY_APP = """
import subprocess, sys
from agents_sync import Agent
from agents_sync.testing import ScriptedModel, call

def child() -> str:
    return str(subprocess.call([sys.executable, "-c", "print('noise')"]))

child()
helper = Agent("a", model=ScriptedModel(call("child"), "Right"), tools=[child])
"""


def test_what_a_child_process_prints_is_not_the_answer(tmp_path):
    (tmp_path / "app.py").write_text(NOISY_APP)
    result = run("run", "go", "--agent", "app:helper", cwd=tmp_path)
    assert result == (0, "Right\n", "noise\nnoise\n")


def test_typed_answers_are_json(cli):
    typed = agent("nonsense", '```json\n{"name": "Ås\\u009b"}\n```', output_type=City)
    assert cli("run", "go", agent=typed).stdout == '{"name": "Ås\\u009b"}\n'
    assert cli("run", "go", agent=Parallel(agent("a"), agent("b"))).stdout == '["a", "b"]\n'


def test_a_typed_input_is_read_as_json(cli):
    helper = agent("ok", input_type=City)
    assert cli("run", input='{"name": "Oslo"}\n', agent=helper).exit_code == 0
    assert cli("run", "Oslo", agent=helper).exit_code == 2


def test_the_last_step_of_a_pipeline_streams(cli):
    streamed = agent("Draft") | agent(["Half", ProviderError("Down.")])
    result = cli("run", "go", agent=streamed)
    assert (result.exit_code, result.stdout, result.stderr) == (1, "Half\n", "Error: Down.\n")


def test_no_stream_prints_all_or_nothing(cli):
    result = cli("run", "go", "--no-stream", agent=agent(["Half", ProviderError("Down.")]))
    assert (result.exit_code, result.stdout) == (1, "")


def test_streamed_text_that_was_not_the_answer_is_an_error(cli):
    result = cli("run", "go", agent=agent(["Wrong", call("invented")], "Right"))
    assert (result.exit_code, result.stdout) == (1, "Wrong\nRight\n")
    assert "--no-stream" in result.stderr


def test_an_answer_that_was_cut_short_comes_with_a_warning(cli):
    result = cli("run", "go", agent=agent(["A", EndChunk(None, "length")], allow_cut_off=True))
    assert (result.exit_code, result.stdout) == (0, "A\n") and "token limit" in result.stderr


@pytest.mark.parametrize(
    ("words", "piped", "prompt"),
    [
        (["sum", "up"], b"", "sum up"),
        (["sum up"], b" \n", "sum up"),
        ([], b"  a\nb\n", "  a\nb"),
        (["sum up"], b"\xef\xbb\xbf\xc3\xa5\r\nb\r\n", "sum up\n\nå\nb"),
    ],
)
def test_piped_input_joins_the_prompt(cli, words, piped, prompt):
    helper = agent("ok")
    assert cli("run", *words, input=piped, agent=helper).exit_code == 0
    assert helper.model.requests[0].messages[0].text == prompt


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_piped_text_is_read_as_a_file_is(cli, encoding):
    agent = Agent("a", model=ScriptedModel(lambda request: request.messages[-1].text))
    result = cli("run", agent=agent, input="plat;prix\r\nCrème brûlée;6 €\r\n".encode(encoding))
    assert result.stdout == "plat;prix\nCrème brûlée;6 €\n"


@pytest.mark.parametrize(
    ("words", "piped", "message"),
    [
        ([" "], b"", "no prompt"),
        (["go"], bytes(range(256)), "not text"),
        (["\udce5"], b"", "not text"),
        (["go"], b"x" * (MAX_INPUT_CHARACTERS + 1), "more than 4,000,000"),
        (["go", "--thread", "t"], b"", "--store"),
        (["go", "--store", "memory://"], b"", "--thread"),
        (["go", "--store", "memory://", "--thread", "a\x1b"], b"", "control character"),
        (["go", "--timeout", "0"], b"", "positive"),
        (["go", "--model", "ollama:m"], b"", "one of --model"),
        (["go", "--base-url", "http://127.0.0.1"], b"", "go with --model"),
    ],
    ids=range(10),
)
def test_bad_usage_is_refused_before_the_model_is_asked(cli, words, piped, message):
    helper = agent()
    result = cli("run", *words, input=piped, agent=helper)
    assert (result.exit_code, result.stdout, helper.model.requests) == (2, "", [])
    assert message in result.stderr and "\x1b" not in result.stderr


@pytest.mark.parametrize(
    ("spec", "status", "message"),
    [
        ("cli_app:box.helper", 0, "loading"),
        ("./cli_app.py:box.helper", 0, "loading"),
        ("cli_app", 2, "MODULE:ATTRIBUTE"),
        ("cli_app:nope", 2, "no attribute 'nope'"),
        ("cli_app:box", 2, "Name an agent"),
        ("cli_missing:a", 2, "No module named 'cli_missing'"),
        ("cli_broken:a", 2, "ZeroDivisionError: division by zero (cli_broken.py, line 1)"),
    ],
)
def test_agent_is_imported_from_the_current_folder(
    cli, tmp_path, monkeypatch, spec, status, message
):
    (tmp_path / "cli_broken.py").write_text("1 / 0")
    (tmp_path / "cli_app.py").write_text(
        "from agents_sync import Agent, Skill\nprint('loading', flush=True)\n"
        "class box:\n  helper = Agent('a', skills=[Skill('s', implemented_by=lambda t: t)])"
    )
    monkeypatch.chdir(tmp_path)
    result = cli("run", "echo", "--agent", spec)
    sys.modules.pop("cli_app", None)
    assert (result.exit_code, result.stdout) == (status, "" if status else "echo\n")
    assert message in result.stderr


def test_a_tools_own_errors_are_failures_even_if_they_look_like_ours(cli):
    def leaky() -> str:
        raise BrokenPipeError("\x1b[2J")

    result = cli("run", "go", agent=agent(call("leaky"), tools=[leaky]))
    assert result.exit_code == 1 and "BrokenPipeError: \\u001b[2J" in result.stderr


def test_a_suspended_run_says_what_it_waits_for_and_chat_answers(cli, store):
    @tool(needs_approval=True)
    def pay(amount: int) -> str:
        return "paid"

    helper = agent(call("pay", amount=5), call("pay", amount=5), "Done.", tools=[pay])
    thread = ("--store", store, "--thread", "t")
    for flags, remedy in ((), "pass --store"), (thread, "same agent"), (thread, "same agent"):
        result = cli("run", "go", *flags, agent=helper)
        assert (result.exit_code, result.stdout) == (1, "")
        assert "pay(amount=5)" in result.stderr and remedy in result.stderr
    assert "Done." in cli("chat", *thread, input="y\n", agent=helper).stdout


def test_a_timeout_fails_the_run(cli):
    result = cli("run", "go", "--timeout", "0.01", agent=agent([60.0]))
    assert result.exit_code == 1 and "timeout" in result.stderr


def test_a_run_that_is_cancelled_from_elsewhere_fails(cli):
    with Runtime("memory://") as runtime:
        helper = agent([lambda: runtime.cancel("t", wait=False), 60.0], runtime=runtime)
        result = cli("run", "go", "--thread", "t", agent=helper)
    assert (result.exit_code, result.stderr) == (1, "Error: The run was cancelled.\n")


def test_json_has_a_subagents_events_and_the_exact_text(cli):
    boss = agent(call("b", task="x"), ["\x1b\r\n."], subagents=[agent("Found.", name="b")])
    lines = [
        json.loads(line) for line in cli("run", "go", "--json", agent=boss).stdout.splitlines()
    ]
    assert "agent.nested" in {line["type"] for line in lines}
    assert lines[-1]["output"] == "\x1b\r\n."


def test_a_run_that_a_shutdown_cancelled_says_so(cli):
    runtime = Runtime("memory://")
    helper = agent([lambda: runtime.close(0), 60.0], runtime=runtime)
    result = cli("run", "go", "--thread", "t", agent=helper)
    assert result.exit_code == 1 and "since its process shut down" in result.stderr


def test_a_prompt_is_never_a_draft(monkeypatch):
    drafted = []
    monkeypatch.setattr(MarkdownStream, "add", lambda stream, text: drafted.append(text))
    session = agent("Be brief.", name="coach").wrap(agent("Right")).session("go")
    assert show_drafts(session.iter_events(), io.StringIO()).output == "Right"
    assert drafted == ["Right"]


def test_a_summary_of_the_history_is_not_part_of_the_answer(cli, store):
    summarizer = ScriptedModel(lambda request: "Gist.")
    helper = agent(lambda request: "Yes.", compaction=Summarize(200, summarizer))
    for _ in range(5):
        result = cli("run", "word " * 50, "--store", store, "--thread", "t", agent=helper)
        assert (result.exit_code, result.stdout) == (0, "Yes.\n")
    assert summarizer.requests
