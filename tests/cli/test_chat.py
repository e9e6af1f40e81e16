"""The REPL and its display, with input and output that are not a terminal."""

import io
import re
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from agents_sync import (
    Agent,
    Answer,
    Block,
    ConfigurationError,
    KeepRecent,
    Parallel,
    Price,
    ProviderError,
    Retry,
    RunContext,
    RunSuspendedError,
    Runtime,
    Skill,
    Summarize,
    ToolError,
    Usage,
    tool,
)
from agents_sync.cli import live_show
from agents_sync.cli.screen import Screen
from agents_sync.model import EndChunk, SearchFinishedChunk, ThinkingChunk
from agents_sync.testing import ScriptedModel, call
from support.waiting import PATIENCE

NASTY = "\x1b]0;title\x07\x9b2J\u202e[/red]"
TOOK = r"<?[\d.]+ m?s"


@dataclass
class City:
    name: str


def weather(city: str) -> str:
    return f"Rain in {city}."


def agent(*replies, name="helper", **options):
    return Agent(name, model=ScriptedModel(*replies), **options)


def texts(request):
    return [message.text for message in request.messages]


def payer(*replies, **options):
    paid = []

    @tool(needs_approval=True)
    def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    return agent(*replies, tools=[pay], **options), paid


def test_a_web_search_is_shown(chat):
    shown = chat(
        agent([SearchFinishedChunk("s", f"Oslo{NASTY}", error="unavailable"), "No."]), "Hi"
    )
    assert re.search(r"searched the web: Oslo[^\x1b]*\(unavailable\)", shown)


def test_a_turn_shows_thinking_tools_the_answer_and_usage(chat):
    model = ScriptedModel(
        [ThinkingChunk("Hmm."), "Looking.", call("weather", city="Oslo")],
        "It is **wet**.",
        usage=Usage(1000, 5),
        price=Price(1, 2),
    )
    shown = chat(Agent("helper", model=model, tools=[weather]), "Weather?")
    assert re.search(
        rf'› Weather\?\n\n● helper\nHmm.\nLooking.\n✓ weather\(city="Oslo"\)  {TOOK}\n'
        rf"  Rain in Oslo.\nIt is wet.\n{TOOK} · 2,000 in, 10 out · \$0.0020\n",
        shown,
    ), shown
    assert "\x1b" not in shown


def test_it_keeps_the_conversation_until_clear(chat):
    helper = agent("A", "B", "C")
    shown = chat(
        helper, "one", "", "two\r", "/HELP", "/nope", "/clear", "/etc/hosts?", "/quit", "x"
    )
    assert list(map(texts, helper.model.requests)) == [
        ["one"],
        ["one", "A", "two"],
        ["/etc/hosts?"],
    ]
    assert "/retry" in shown and "There is no command /nope" in shown


def test_clear_keeps_a_stored_thread_and_names_the_new_one(chat):
    with Runtime("memory://") as runtime:
        helper = agent("A", "B", runtime=runtime)
        shown = chat(helper, "one", "/clear", "two", thread_id="t", tenant_id="acme")
        new = re.search(r"in thread (\S+)\.", shown)[1]
        for thread, said in ("t", ["one", "A"]), (new, ["two", "B"]):
            assert [each.text for each in runtime.history(thread, tenant_id="acme")] == said


def test_without_a_thread_nothing_is_stored_but_the_worker_context_holds(chat):
    entered = []

    @contextmanager
    def worker():
        entered.append(True)
        yield

    with Runtime("memory://", worker_context=worker) as runtime:
        chat(agent("A", runtime=runtime), "one")
        assert entered and runtime.threads() == []


def test_what_cannot_work_is_refused_at_once():
    with pytest.raises(ConfigurationError, match="not a str"):
        live_show("ollama:m")
    with pytest.raises(ConfigurationError, match="needs a store"):
        live_show(agent(), thread_id="t")


def test_a_failed_turn_keeps_the_repl_and_can_be_retried(chat):
    helper = agent(["Half", ProviderError("Down.")], "Whole.", "Next.")
    shown = chat(helper, "one", "/retry", "/retry", "two")
    assert re.search(r"(?s)Half\nError: Down\..*Whole\..*no failed or cancelled turn.*Next", shown)
    assert texts(helper.model.requests[2]) == ["one", "Whole.", "two"]


def test_tools_that_fail_are_shown(chat):
    def polite() -> str:
        raise ToolError("Not today.")

    def rude() -> str:
        raise KeyError("k")

    shown = chat(agent(call("polite"), call("rude"), tools=[polite, rude]), "go")
    assert re.search(rf"✗ polite\(\)  errored, {TOOK}\n  Not today.\n✗ rude\(\)  KeyError", shown)
    assert "Error: KeyError: 'k' (test_chat.py, line" in shown


def test_a_new_attempt_starts_afresh(chat):
    broken = ["Wrong", ProviderError("Cut.", retryable=True, retry_after=0)]
    shown = chat(agent(broken, "Right.", middleware=[Retry()]), "go")
    assert "↻ attempt 2\nRight." in shown and "Wrong" not in shown


def test_text_that_was_printed_before_a_new_attempt_is_disowned(chat):
    broken = [*["Wrong.\n\n"] * 30, ProviderError("Cut.", retryable=True, retry_after=0)]
    shown = chat(agent(broken, "Right.", middleware=[Retry()]), "go")
    assert "Wrong.\n↻ attempt 2: the text above no longer counts\nRight." in shown


def test_a_typed_answer_is_shown_once_as_its_value(chat):
    shown = chat(agent("nonsense", '{"name": "Oslo"}', output_type=City), "go")
    assert "↻ asked again for a valid answer\nCity(name='Oslo')\n" in shown
    assert "nonsense" not in shown and '"name"' not in shown


def test_what_a_guardrail_rewrites_or_blocks_does_not_stay(chat):
    def guard(text: str) -> str:
        if "block" in text:
            raise Block("no")
        return "Redacted."

    shown = chat(agent("secret", "secret block", output_guardrails=[guard]), "one", "two")
    assert "Redacted." in shown and "blocked the output" in shown and "secret" not in shown


def test_answers_that_are_not_streamed_are_shown(chat):
    assert "● helper\nQuiet.\n" in chat(agent("Quiet.", streaming=False), "go")
    coded = Agent("code", input_type=City, skills=[Skill("s", implemented_by=lambda c: c.name * 2)])
    shown = chat(coded, "Oslo", '{"name": "Oslo"}')
    assert "takes City, written as JSON" in shown and "● code\nOsloOslo\n" in shown


def test_an_answer_that_was_cut_short_says_so(chat):
    assert "cut short (the token limit)" in chat(
        agent(["A", EndChunk(None, "length")], allow_cut_off=True), "go"
    )


def test_each_speaker_is_named_and_the_answer_is_not_repeated(chat):
    billing = agent("Refunded.", name="billing")
    child = agent("Found.", name="scout")
    boss = agent(
        call("scout", task="look"),
        call("transfer_to_billing"),
        name="boss",
        subagents=[child],
        handoffs=[billing],
    )
    shown = chat(agent("Draft.", name="writer") | boss, "go")
    assert re.findall("● (.*)", shown) == ["writer", "boss › scout", "boss", "billing"]
    assert "→ hands over to billing" in shown and shown.count("Refunded.") == 1


def test_parallel_speakers_are_not_mixed(chat):
    barrier = threading.Barrier(2)

    def script(word):
        return [piece for n in range(40) for piece in (barrier.wait, f"{word}{n}\n\n")]

    shown = chat(Parallel(agent(script("a"), name="x"), agent(script("b"), name="x")), "go")
    sections = [section.split() for section in shown.split("● x\n")[1:]]
    assert sorted(each[:40] for each in sections) == [
        [f"{word}{n}" for n in range(40)] for word in "ab"
    ]


@pytest.mark.parametrize(
    ("typed", "payments", "told"),
    [
        (["Y"], [5], "paid"),
        (["", "yes but less", "no, too much"], [], "The user rejected this call. too much"),
        (["e nonsense", 'e {"amount": "x"}', 'e {"amount": 3}'], [3], "paid"),
    ],
)
def test_approvals_need_no_store(chat, typed, payments, told):
    helper, paid = payer(call("pay", amount=5), "Done.")
    shown = chat(helper, "go", *typed)
    assert "? helper wants to call pay(amount=5)" in shown and "Done." in shown
    assert paid == payments
    assert helper.model.requests[1].messages[-1].tool_results[0].content.endswith(told)


def test_a_question_is_asked_inline(chat):
    def pick(ctx: RunContext) -> str:
        return ctx.ask("Which one?")

    shown = chat(agent(call("pick"), "Done.", tools=[pick]), "go", "the red one")
    assert "? helper asks: Which one?\nReply: the red one\n" in shown and "  the red one" in shown


def test_a_thread_left_waiting_is_asked_about_at_the_next_start(chat):
    with Runtime("memory://") as runtime:
        helper, paid = payer(call("pay", amount=5), "Done.", runtime=runtime)
        chat(helper, "go", thread_id="t")
        assert runtime.status("t").state == "suspended" and not paid
        assert "Done." in chat(helper, "y", thread_id="t")
        assert paid == [5]


def test_nothing_from_a_model_or_a_tool_reaches_the_terminal_raw(chat):
    @tool(needs_approval=True)
    def echo(ctx: RunContext, text: str) -> str:
        ctx.progress("app.step", 1, text)
        ctx.emit("app.done", 1, {text: text})
        return ctx.ask(text) + text

    calls = [ThinkingChunk(NASTY), *NASTY, call(NASTY, **{NASTY: 1}), call("echo", text=NASTY)]
    shown = chat(agent(calls, ValueError(NASTY), tools=[echo]), "go", "y", "ok")
    assert shown.replace("\n", "").isprintable()
    for line in ("✗ ", "? helper wants", "· app.step", "? helper asks", "· app.done", "Error: "):
        assert re.search(rf"(?m)^{re.escape(line)}.*\\u001b\]0;title.*\\u202e\[/red\]", shown), line


def test_with_an_input_it_shows_one_turn_and_returns_or_raises(capsys, monkeypatch):
    assert live_show(agent('{"name": "Oslo"}', output_type=City), "Where?") == City("Oslo")
    assert capsys.readouterr().out.startswith("› Where?\n\n● helper\nCity(name='Oslo')\n")
    with pytest.raises(ProviderError, match="Down"):
        live_show(agent(ProviderError("Down.")), "go")
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    with pytest.raises(RunSuspendedError):
        live_show(payer(call("pay", amount=5))[0], "go")


def test_a_prompt_that_one_agent_writes_for_another_is_not_shown_as_the_answer(chat):
    wrapped = agent("Be brief.", name="coach").wrap(agent("Be brief.", streaming=False))
    shown = chat(wrapped, "go")
    assert "● coach (writing a prompt)\nBe brief.\n\n● helper\nBe brief.\n" in shown


def on_message(monkeypatch, words, action):
    """Call `action` once the REPL has said something with `words` in it."""
    say = Screen.say

    def say_and_act(screen, text="", style=""):
        say(screen, text, style)
        if words in text:
            action()

    monkeypatch.setattr(Screen, "say", say_and_act)


def test_a_turn_of_another_process_is_followed_to_its_answer(chat, store, monkeypatch):
    began, go_on = threading.Event(), threading.Event()
    on_message(monkeypatch, "Its last turn is running", go_on.set)
    with Runtime(store) as there, Runtime(store, poll_interval=0.01) as here:
        slow = [began.set, lambda: go_on.wait(PATIENCE), "Done."]
        helper, _ = payer(call("pay", amount=5), slow, "Next.", runtime=there)
        with pytest.raises(RunSuspendedError) as waiting:
            helper.invoke("go", thread_id="t")
        helper.resume_session("t", [Answer.approve(waiting.value.pending[0].id, by="ann")]).start()
        assert began.wait(PATIENCE)
        shown = chat(helper.with_runtime(here), "more", thread_id="t")
    assert re.search(rf"(?s)✓ pay  {TOOK}, answered by ann\nDone\..*› more.*Next\.", shown), shown


def test_a_turn_waits_for_the_tool_of_a_cancelled_run(chat, monkeypatch):
    go_on = threading.Event()
    on_message(monkeypatch, "Waiting for the last run", go_on.set)

    def stuck() -> str:
        runtime.cancel("t", wait=False)
        return str(go_on.wait(PATIENCE))

    with Runtime("memory://") as runtime:
        helper = agent(call("stuck"), "Next.", tools=[stuck], runtime=runtime)
        shown = chat(helper, "one", "two", thread_id="t")
    assert re.search(r"(?s)The run was cancelled\.\n.*Waiting for the last run.*Next\.", shown)


def test_regenerate_replaces_the_last_answer(chat):
    helper = agent("Old.", "New.", "Next.")
    assert "New." in chat(helper, "one", "/regenerate", "two")
    assert [each.text for each in helper.model.requests[-1].messages] == ["one", "New.", "two"]


def test_rewind_takes_the_last_turn_out(chat):
    helper = agent("A", "B", "C")
    shown = chat(helper, "/rewind", "one", "two", "/rewind", "three")
    assert (
        "Error: There is no turn to" in shown
        and "Removed 1 turn:\n\n› two\n\n● helper\nB\n" in shown
    )
    assert texts(helper.model.requests[2]) == ["one", "A", "three"]


@pytest.mark.parametrize(
    ("policy", "done"),
    [
        (KeepRecent(200), "left out"),
        (Summarize(200, ScriptedModel(lambda _: "Gist.")), "summarised"),
    ],
)
def test_compaction_is_noted_and_its_summary_is_not_an_answer(chat, policy, done):
    shown = chat(agent(lambda request: "Yes.", compaction=policy), *["word " * 50] * 5)
    assert re.search(
        rf"· history compacted: \d+ old messages {done}, about \d+ → \d+ tokens", shown
    )
    assert "Gist." not in shown


def test_a_queued_turn_is_followed_once_a_worker_takes_it(chat, monkeypatch):
    on_message(monkeypatch, "Its last turn is queued", lambda: runtime.work("t", None))
    with Runtime("memory://", queue=lambda thread_id, tenant_id: None) as runtime:
        runtime.register(helper := agent("Done.", runtime=runtime))
        helper.submit("go", thread_id="t")
        assert "● helper\nDone.\n" in chat(helper, thread_id="t")
