"""The REPL in a real pseudo-terminal, against a provider on a real socket."""

import re
import shlex
import textwrap

import pytest

from support.provider_server import Call, Cut, Hold, HttpError, Think
from support.terminal import COMMAND, Terminal
from support.waiting import PATIENCE

APP = """
    import os, time
    from agents_sync import Agent, Parallel, Retry, RunContext, tool

    @tool(needs_approval=True)
    def pay(amount: int) -> str:
        return f"paid {amount}"

    def slow(ctx: RunContext) -> str:
        print("a tool's own print")
        while not os.path.exists("go"):
            ctx.sleep(0.01)
        return "finished"

    def stuck() -> str:
        print("now stuck")
        while not os.path.exists("go"):
            time.sleep(0.01)
        return "finished"

    helper = Agent("helper", model="ollama:m", tools=[pay, slow, stuck], middleware=[Retry()])
    both = Parallel(helper, helper)
"""


@pytest.fixture
def terminal(provider_server, tmp_path):
    (tmp_path / "app.py").write_text(textwrap.dedent(APP))

    def open_terminal(*args, env=None, agent="helper", **size):
        command = [*COMMAND, *(args or ["chat"]), "--agent", f"app:{agent}"]
        return Terminal(command, env=provider_server.environ | (env or {}), cwd=tmp_path, **size)

    return open_terminal


def test_markdown_streams_and_neither_ctrl_c_nor_a_failure_ends_the_repl(terminal, provider_server):
    provider_server.reply(Think("Pondering."), "Some **bold** words", Hold())
    provider_server.reply(HttpError(403, "Not allowed."))
    provider_server.reply("Still here.")
    with terminal() as user:
        user.enter("one")
        user.expect("Pondering.\nSome bold words")
        row = next(y for y, line in enumerate(user.screen.display) if "Some bold" in line)
        assert [user.screen.buffer[row][x].bold for x in (0, 5)] == [False, True]
        user.send("\x03")
        assert provider_server.requests[0].closed.wait(PATIENCE)
        user.expect("Cancelled.")
        user.enter("two")
        user.expect("Not allowed.")
        user.prompt()
        user.send("\x03")
        user.expect("/quit leaves")
        user.enter("three")
        user.expect("Still here.")
        user.prompt()
        user.send("\x04")
        assert user.status() == 0
        assert user.text.count("Some bold words") == 1
        assert "Traceback" not in user.text and not user.screen.cursor.hidden


def test_tools_run_in_view_and_approvals_are_inline(terminal, provider_server, tmp_path):
    provider_server.reply(Call("slow", {}))
    provider_server.reply(Call("pay", {"amount": 5}))
    provider_server.reply("Done.")
    provider_server.reply(Call("pay", {"amount": 6}))
    provider_server.reply("Fresh.")
    with terminal() as user:
        user.enter("go")
        user.wait(lambda shown: re.search(r"[⠀-⣿] slow\(\) .*s\n", shown) and "own print" in shown)
        (tmp_path / "go").touch()
        user.enter("y", "Approve? [y/n/e]")
        user.enter("again")
        user.prompt("Approve? [y/n/e]")
        user.send("\x03")
        user.enter("new")
        user.expect("Fresh.")
        user.enter("/quit")
        assert user.status() == 0
        assert "✓ slow()" in user.text and "paid 5\nDone." in user.text
        assert "paid 6" not in user.text and not re.search("[⠀-⣿]", user.text)


def test_a_new_attempt_wipes_the_text(terminal, provider_server):
    provider_server.reply("First try.\n\nMore of it.", hold := Hold(), Cut())
    provider_server.reply("Second try.")
    with terminal() as user:
        user.enter("go")
        user.expect("More of it.")
        hold.event.set()
        user.expect("Second try.")
        user.prompt()
        assert "↻ attempt 2" in user.text and "First try" not in user.text


def test_an_answer_taller_than_the_screen_is_left_exactly_once(terminal, provider_server):
    paragraphs = [f"para{n}\n\n" for n in range(30)]
    code = ["```\n", *[f"code{n}\n" for n in range(60)]]
    provider_server.reply(*paragraphs, one := Hold(), *code, two := Hold(), "```\nend0")
    with terminal(rows=10) as user:
        user.enter("go")
        user.expect("para29")
        one.event.set()
        user.expect("code59")
        two.event.set()
        user.expect("end0")
        user.prompt()
        words = re.findall(r"(?:para|code|end)\d+", user.text)
        assert words == [each.strip() for each in [*paragraphs, *code[1:], "end0"]]


def test_a_dumb_terminal_gets_plain_lines(terminal, provider_server):
    provider_server.reply("Some **words**.")
    with terminal(env={"TERM": "dumb"}) as user:
        user.enter("go")
        user.expect("› go\n\n● helper\nSome words.")
        user.enter("/quit")
        assert user.status() == 0 and "\x1b" not in user.raw


def test_agents_that_write_at_once_are_both_in_view(terminal, provider_server):
    hold = Hold()
    for word in ("left", "right"):
        provider_server.reply(*[f"{word}{n}\n" for n in range(30)], hold)
    with terminal(agent="both", rows=12) as user:
        user.enter("go")
        user.wait(lambda shown: "left29" in shown and "right29" in shown)
        hold.event.set()
        user.prompt()
        for word in ("left", "right"):
            assert re.findall(rf"{word}(\d+)", user.text) == [str(n) for n in range(30)]


@pytest.mark.parametrize("args", [["chat"], ["run", "go"]])
def test_escape_sequences_are_text_and_no_color_is_respected(terminal, provider_server, args):
    tail = "\n\n# Title\n\n[a](http://x.test) `b`\n\n```python\nx = 1\n```\n\nEnd."
    provider_server.reply("\x1b", "]0;owned\x07 \x1b", "[2J \x9b31m", tail)
    with terminal(*args, env={"NO_COLOR": "1"}) as user:
        if args == ["chat"]:
            user.enter("go")
            user.expect("End.")
            user.enter("/quit")
        assert user.status() == 0  # `run` did not wait for a terminal's input
        assert "\\u001b]0;owned\\u0007 \\u001b[2J \\u009b31m" in user.text
        assert user.screen.title == "" and "\x1b]" not in user.raw
        codes = {
            code for each in re.findall(r"\x1b\[([\d;]*)m", user.raw) for code in each.split(";")
        }
        assert codes <= {"", "0", "1", "2", "3", "4"}


def test_typing_during_a_turn_leaves_no_stale_line_and_waits_for_the_prompt(
    terminal, provider_server
):
    provider_server.reply("First line.", hold := Hold(), " More.")
    provider_server.reply("Next.")
    with terminal() as user:
        user.enter("go")
        user.expect("First line.")
        user.send("\r\rahead\r")
        hold.event.set()
        user.expect("Next.")
        user.prompt()
        assert (user.text.count("● helper"), user.text.count("ahead")) == (2, 1), user.text


@pytest.mark.parametrize("with_the_query", [False, True])
def test_a_yes_typed_before_the_question_approves_nothing(
    terminal, provider_server, with_the_query
):
    provider_server.reply("Paying.", hold := Hold(), Call("pay", {"amount": 5}))
    provider_server.reply("Done.")
    with terminal() as user:
        user.prompt()
        user.send("go\ry\r" if with_the_query else "go\r")
        user.expect("Paying.")
        user.send("" if with_the_query else "y\r")
        hold.event.set()
        user.wait(lambda shown: shown.endswith("[y/n/e]") or "Done." in shown)
        assert "Done." not in user.text
        user.enter("n", "Approve? [y/n/e]")
        user.expect("Done.")
        assert "paid 5" not in user.text


def test_a_turn_waits_for_the_tool_that_a_cancelled_one_left_running(
    terminal, provider_server, tmp_path
):
    provider_server.reply(Call("stuck", {}))
    provider_server.reply("Free again.")
    with terminal() as user:
        user.enter("one")
        user.expect("now stuck")
        user.send("\x03")
        user.enter("two")
        user.wait(lambda shown: "Waiting" in shown or "Error" in shown)
        assert "Error" not in user.text
        (tmp_path / "go").touch()
        user.expect("Free again.")


def test_run_shows_a_draft_in_a_terminal_and_leaves_only_the_answer(terminal, provider_server):
    provider_server.reply("Let me see.", one := Hold(), Call("invented", {}))
    provider_server.reply("It is", two := Hold(), " **so**.")
    with terminal("run", "go") as user:
        user.expect("Let me see.")
        one.event.set()
        user.expect("It is")
        two.event.set()
        assert user.status() == 0
        assert user.text == "It is **so**." and not user.screen.cursor.hidden


@pytest.mark.parametrize("ending", ["", " & wait"], ids=["foreground", "background"])
def test_run_leaves_the_terminal_as_it_was(provider_server, tmp_path, ending):
    (tmp_path / "app.py").write_text(textwrap.dedent(APP))
    provider_server.reply("Fine.")
    run = shlex.join([*COMMAND, "run", "go", "--agent", "app:helper"])
    script = f'before=$(stty -g); {run}{ending}; [ "$before" = "$(stty -g)" ]'
    with Terminal(["bash", "-mc", script], env=provider_server.environ, cwd=tmp_path) as user:
        assert user.status() == 0 and "Fine." in user.text
