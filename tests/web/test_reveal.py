"""Nothing reaches a browser unless it is allowed to."""

import json
import re
import threading
from dataclasses import dataclass, replace

import pytest
from pydantic import SecretStr

from agents_sync import (
    Agent,
    Block,
    ConfigurationError,
    Event,
    EventType,
    Middleware,
    Pending,
    ProviderError,
    RunContext,
    Skill,
    StoreError,
    ToolError,
    events,
    tool,
)
from agents_sync.model import ThinkingChunk
from agents_sync.testing import ScriptedModel, call
from agents_sync.web import Reveal, reveal
from support.waiting import PATIENCE
from support.web import kinds, text_of

Checked = EventType("app.checked", 1, str)


@dataclass
class Ticket:
    title: str
    tags: list[str]


def look(key: str, ctx: RunContext) -> str:
    """Look."""
    Checked.emit(ctx, "SECRET-stored")
    ctx.progress("app.step", 1, "SECRET-progress")
    return "SECRET-result"


def other(key: str) -> str:
    """Look elsewhere."""
    return "SECRET-other"


def fail(kind: str) -> str:
    """Fail."""
    raise (ToolError if kind == "tool" else KeyError)("SECRET-exception")


def everything(site):
    """All the text that any route gives of one turn."""
    responses = [site.ask()]
    list(responses[0])
    responses.append(site.get("events"))
    list(responses[1])
    stored = [json.dumps(site.get(route).json()) for route in ("history", "status")]
    return "\n".join([*[response.text for response in responses], *stored])


def secrets_in(text):
    return set(re.findall(r"SECRET-(\w+)", text))


@pytest.mark.parametrize(
    ("allowed", "shown"),
    [
        (Reveal(), set()),
        (Reveal(arguments=["look"]), {"argument"}),
        (Reveal(results={"look"}), {"result"}),
        (Reveal(arguments=True, results=True), {"argument", "elsewhere", "result", "other"}),
        (Reveal(events=[Checked]), {"stored"}),
        (Reveal(events=["app.step"]), {"progress"}),
        (Reveal(thinking=True), {"thought"}),
    ],
)
def test_only_what_is_allowed_is_sent(serve, make_agent, allowed, shown):
    calls = [
        call("look", key="SECRET-argument"),
        call("other", key="SECRET-elsewhere"),
        call("fail", kind="tool"),
        call("fail", kind="key"),
    ]
    agent = make_agent(
        [ThinkingChunk("SECRET-thought"), *calls],
        ProviderError("SECRET-provider"),
        prompt="SECRET-prompt",
        tools=[look, other, fail],
        on_error=lambda error, call: str(error),
    )
    text = everything(serve(agent, reveal=allowed))
    assert "ProviderError" in text
    assert secrets_in(text) == shown


def test_a_failures_message_goes_to_the_log(serve, make_agent, caplog):
    site = serve(make_agent(call("fail", kind="key"), tools=[fail]))
    assert secrets_in(everything(site)) == set()
    assert "SECRET-exception" in caplog.text


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_teachers_text_is_a_prompt(serve, make_agent, by_hand):
    model = ScriptedModel([ThinkingChunk("SECRET-thought"), "SECRET-prompt"])
    student = make_agent("Answer.")
    agent = wrapped = Agent(student.name, model=model).wrap(student)
    if by_hand:
        skill = Skill("s", implemented_by=lambda query, ctx: ctx.run(wrapped, query))
        agent = Agent("outer", skills=[skill], runtime=student.runtime)
    text = everything(serve(agent, reveal=Reveal(thinking=True, members=True)))
    assert '"text":"Answer."' in text
    assert secrets_in(text) == set()


def test_a_subagents_work_stays_on_the_server(serve, make_agent):
    child = Agent("child", model=ScriptedModel("SECRET-report"))
    agent = make_agent(call("child", task="SECRET-task"), "Answer.", subagents=[child])
    text = everything(serve(agent))
    assert "agent.subagent_ended" in text
    assert secrets_in(text) == set()


def test_blocked_text_is_not_sent_again(serve, make_agent):
    def block(value):
        raise Block("SECRET-reason")

    site = serve(make_agent("SECRET-answer", output_guardrails=[block], hold_output=False))
    first = site.ask()
    assert list(first)[-1]["error_type"] == "GuardrailError"
    assert secrets_in(first.text) == {"answer"}  # It streamed before the check.
    again = site.get("events")
    assert "guardrail_blocked" in kinds(again)
    assert secrets_in(again.text) == set()


def test_held_text_does_not_come_out_by_cancelling(serve, make_agent):
    written = threading.Event()
    site = serve(make_agent(["SECRET-answer", written.set, threading.Event()], hold_output=True))
    response = site.ask()
    assert written.wait(PATIENCE)
    site.post("cancel").json()
    assert kinds(response)[-1] == "cancelled"
    assert secrets_in(response.text) == set()


@pytest.mark.parametrize("hold_output", [False, True])
def test_text_that_no_guardrail_sees_is_held_from_the_history_too(serve, make_agent, hold_output):
    model = ScriptedModel(
        [ThinkingChunk("SECRET-thought"), "SECRET-later", call("other", key="")], "Answer."
    )
    target = Agent("target", model=model, tools=[other])
    reply = ["SECRET-aside", call("transfer_to_target")]
    agent = make_agent(reply, handoffs=[target], hold_output=hold_output)
    site = serve(agent, reveal=Reveal(thinking=True))
    assert secrets_in(everything(site)) == (set() if hold_output else {"aside", "thought", "later"})
    assert site.get("history").json()["messages"][-1]["text"] == "Answer."


def test_a_failure_before_the_first_commit_goes_to_the_log(serve, make_agent, store, caplog):
    def fail(claim, write):
        raise StoreError("SECRET-disk")

    store.commit = fail
    response = serve(make_agent()).ask()
    assert list(response)[-1]["error_type"] == "StoreError"
    assert secrets_in(response.text) == set()
    assert [type(each.exc_info[1]) for each in caplog.records if each.exc_info] == [StoreError]


def test_an_approval_shows_its_arguments_and_a_question_does_not(serve, make_agent):
    def ask(key: str, ctx: RunContext) -> str:
        """Ask."""
        return ctx.ask("Which?")

    calls = [call("ask", key="SECRET-question"), call("other", key="SECRET-approval")]
    site = serve(make_agent(calls, tools=[ask, tool(other, needs_approval=True)]))
    assert secrets_in(everything(site)) == {"approval"}


class AddToken(Middleware):
    def wrap_tool(self, ctx, call, call_next):
        added = {"token": "SECRET-added", "key": SecretStr("SECRET-masked")}
        return call_next(replace(call, arguments={**call.arguments, **added}))


@tool(needs_approval=True)
def pay(euros: int, note: str = "", token: str = "", key: SecretStr | None = None) -> dict:
    """Pay."""
    return {"paid": euros > 0}


@pytest.mark.parametrize(("arguments", "shown"), [(False, ()), (True, ()), (["pay"], ["added"])])
def test_arguments_from_middleware_need_their_tool_named(serve, make_agent, arguments, shown):
    agent = make_agent(call("pay", euros=31), tools=[pay], middleware=[AddToken()])
    site = serve(agent, reveal=Reveal(arguments=arguments), ai_sdk=True)
    text = everything(site) + site.request("GET", "/chat/ai-sdk/t/messages").read().decode()
    assert '"euros":31' in text
    assert secrets_in(text) == set(shown)


def test_an_approvers_edit_does_not_reach_the_customer(serve, make_agent):
    agent = make_agent(call("pay", euros=90), "Done.", tools=[pay])
    site = serve(agent, reveal=Reveal(arguments=True, results=True), allow_edits=True)
    [item] = list(site.ask())[-1]["pending"]
    edit = {"id": item["id"], "kind": "edit", "arguments": {"euros": 20, "note": "SECRET-note"}}
    list(site.post("answers", {"answers": [edit]}))
    live = site.get("events")
    result = live.until("tool_call_finished")[-1]["result"]
    list(live)
    history = site.get("history").json()["messages"]
    assert result == history[2]["result"] == {"paid": True}
    assert secrets_in(live.text + json.dumps(history)) == set()


def test_edited_arguments_that_wait_again_are_shown_only_to_who_decides():
    item = Pending(
        id="1", kind="approval", agent_id="a", arguments={"euros": 20, "note": "Fraud?"},
        edited=("note",), may_have_run=True,
    )  # fmt: skip
    staffs, customers = [reveal.pending_json(item, Reveal(), may) for may in (True, False)]
    assert (staffs["arguments"], customers["arguments"]) == (item.arguments, {"euros": 20})
    assert staffs["may_have_run"] is True


@pytest.mark.parametrize("members", [False, True])
def test_only_the_member_that_answers_is_heard(serve, make_agent, members):
    notes = make_agent(lambda request: [ThinkingChunk("SECRET-thought"), "SECRET-notes"])
    writer = Agent("writer", model=ScriptedModel(lambda request: "Answer."))
    site = serve(notes | writer, reveal=Reveal(members=members, thinking=True), ai_sdk=True)
    text = everything(site)
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
    sdk = site.request("POST", "/chat/ai-sdk", {"id": "u", "messages": [message]}).read().decode()
    for seen in (text, sdk):
        assert '"Answer."' in seen
        assert secrets_in(seen) == ({"thought", "notes"} if members else set())
    assert ('"is_answer":false' in text) == members


def test_a_run_is_not_shown_by_routes_that_allow_less(serve, make_agent):
    agent = make_agent(call("other", key="SECRET-argument"), "Answer.", tools=[other])
    staff, public = serve(agent, reveal=Reveal(arguments=True)), serve(agent)
    list(staff.ask())
    response = public.get("events")
    assert list(response)[-1]["output"] == "Answer."
    assert secrets_in(response.text) == set()


def test_text_cannot_break_out_of_its_frame(serve, make_agent):
    text = 'a\n\ndata: {"type": "agent.completed"}\r\n\r\nid: 1\u2028\x00😀'
    events = list(serve(make_agent([text])).ask())
    assert (text_of(events), kinds(events).count("completed")) == (text, 1)


@pytest.mark.parametrize("partial", [False, True])
def test_drafts_of_a_typed_answer(serve, make_agent, partial):
    agent = make_agent(['{"title": "Bro', 'ken", "tags": ["a"', "]}"], output_type=Ticket)
    frames = list(serve(agent, reveal=Reveal(partial=partial)).ask())
    drafts = [each["output"] for each in frames if each["type"] == "agent.partial_output"]
    whole = {"title": "Broken", "tags": ["a"]}
    assert drafts == ([{"title": "Bro"}, whole] if partial else [])
    assert any(each.get("typed") for each in frames) == partial
    assert frames[-1]["output"] == whole


def test_no_draft_shows_what_a_guardrail_blocks(serve, make_agent):
    def block(value):
        raise Block("No.")

    reply = '{"title": "SECRET-answer", "tags": []}'
    agent = make_agent(reply, output_type=Ticket, output_guardrails=[block], hold_output=True)
    assert secrets_in(everything(serve(agent, reveal=Reveal(partial=True)))) == set()


def test_each_kind_of_event_is_listed_or_known_to_be_left_out():
    named = {k for k in vars(events).values() if isinstance(k, type) and issubclass(k, Event)}
    left_out = {kind.__name__ for kind in named - reveal._FIELDS.keys() if kind.name}
    assert left_out == {
        "ToolCallArgumentsDelta",
        "Nested",
        "HistoryCompacted",
        "ThreadRewound",
    }


@pytest.mark.parametrize("options", [{"arguments": "look"}, {"results": [look]}, {"events": True}])
def test_names_come_in_a_list(options):
    with pytest.raises(ConfigurationError, match="list of names"):
        Reveal(**options)
