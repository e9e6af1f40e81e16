"""An approval is for the arguments that were shown."""

import json
import uuid
from dataclasses import dataclass, field, replace
from decimal import Decimal

import pytest
from pydantic import Field

from agents_sync import (
    Agent,
    Answer,
    Middleware,
    RunContext,
    RunSuspendedError,
    ToolExecuted,
    tool,
)
from agents_sync.model import ToolCall
from agents_sync.testing import ScriptedModel, call
from support.processes import run_python


class FromContext(Middleware):
    def wrap_tool(self, ctx, call, call_next):
        return call_next(replace(call, arguments=call.arguments | (ctx.context or {})))


def pay(euros: int, account: str = "", note: str = "") -> list:
    return [euros, account, note]


def clerk(runtime, function=pay, reply=None, needs_approval=True):
    """An agent that makes one call, and answers with that call's result."""

    def answer(request):
        results = request.messages[-1].tool_results
        first = reply or call("pay", euros=120, note="n")
        return results[0].content.splitlines()[-1] if results else first

    tools = [tool(function, name="pay", needs_approval=needs_approval)]
    model = ScriptedModel(answer)
    return Agent("clerk", model=model, tools=tools, middleware=[FromContext()], runtime=runtime)


def waiting(run, *args, **options):
    with pytest.raises(RunSuspendedError) as caught:
        run(*args, **options)
    [item] = caught.value.pending
    return item


ANN, BOB = {"account": "ann"}, {"account": "bob"}


@pytest.mark.parametrize("later", [BOB, None])
def test_other_arguments_wait_for_a_new_approval(runtime, later):
    agent = clerk(runtime)
    first = waiting(agent.invoke, "Pay.", thread_id="t", context=ANN)
    second = waiting(agent.resume, "t", [Answer.approve(first.id)], context=later)
    assert second.id != first.id
    assert second.arguments == {"euros": 120, "account": "", "note": "n", **(later or {})}
    third = waiting(agent.resume, "t", [Answer.approve(second.id)], context=ANN)
    assert agent.resume("t", [Answer.approve(third.id)], context=ANN) == '[120, "ann", "n"]'


def test_the_new_approval_is_needed_even_if_the_new_arguments_would_need_none(runtime):
    agent = clerk(runtime, needs_approval=lambda call: call.arguments["account"] == "ann")
    first = waiting(agent.invoke, "Pay.", thread_id="t", context=ANN)
    second = waiting(agent.resume, "t", [Answer.approve(first.id)], context=BOB)
    assert "rejected" in agent.resume("t", [Answer.reject(second.id)], context=BOB)


def test_an_edit_runs_at_once_if_middleware_adds_what_was_shown(runtime):
    agent = clerk(runtime)
    item = waiting(agent.invoke, "Pay.", thread_id="t", context=ANN)
    assert agent.resume("t", [Answer.edit(item.id, {"euros": 5})], context=ANN) == '[5, "ann", ""]'


@pytest.mark.parametrize(
    ("later", "ran"),
    [(BOB, [5, "bob", ""]), (None, [5, "", ""]), (ANN | {"euros": 9}, [9, "ann", ""])],
)
def test_an_edit_covers_nothing_else_and_outlasts_the_new_approval(runtime, later, ran):
    agent = clerk(runtime)
    first = waiting(agent.invoke, "Pay.", thread_id="t", context=ANN)
    second = waiting(agent.resume, "t", [Answer.edit(first.id, {"euros": 5})], context=later)
    assert json.loads(agent.resume("t", [Answer.approve(second.id)], context=later)) == ran


def test_recovery_holds_to_the_approval_too(runtime):
    failures = [OSError()]

    def flaky(euros: int, account: str = "", note: str = "") -> str:
        if failures:
            raise failures.pop()
        return account

    agent = clerk(runtime, flaky)
    item = waiting(agent.invoke, "Pay.", thread_id="t", context=ANN)
    with pytest.raises(OSError):
        agent.resume("t", [Answer.approve(item.id)], context=ANN)
    assert waiting(agent.recover, "t", context=BOB).arguments["account"] == "bob"


def test_a_question_after_the_approval_neither_loses_it_nor_widens_it(runtime):
    def asking(ctx: RunContext, euros: int, account: str = "", note: str = "") -> list:
        return [account, ctx.ask("When?")]

    agent = clerk(runtime, asking)
    for thread in "ab":
        item = waiting(agent.invoke, "Pay.", thread_id=thread, context=ANN)
        question = waiting(agent.resume, thread, [Answer.approve(item.id)], context=ANN)
        reply = [Answer.reply(question.id, "now")]
        if thread == "a":
            assert agent.resume(thread, reply, context=ANN) == '["ann", "now"]'
        else:
            assert waiting(agent.resume, thread, reply, context=BOB).kind == "approval"


@dataclass
class Order:
    id: uuid.UUID = field(default_factory=uuid.uuid4)


def test_a_default_that_differs_each_time_stays_as_it_was_shown(runtime):
    def place(amount: Decimal, order: Order, key: uuid.UUID = Field(default_factory=uuid.uuid4)):  # noqa: B008
        return {"amount": amount, "order": order, "key": key}

    agent = clerk(runtime, place, ToolCall("c", "pay", '{"amount": 1.10, "order": {}}'))
    item = waiting(agent.invoke, "Pay.", thread_id="t")
    assert item.arguments["amount"] == "1.10"
    assert json.loads(agent.resume("t", [Answer.approve(item.id)])) == item.arguments


def test_another_process_sees_the_same_arguments_as_the_same(tmp_path):
    code = """
        import sys
        from dataclasses import dataclass, replace
        from typing import Any
        from agents_sync import *
        from agents_sync.testing import ScriptedModel, call

        @dataclass
        class Mail:
            to: set[str]

        @tool(needs_approval=True)
        def send(mail: Mail, account: str = "", connection: Any = None):
            print("sent by", account)

        class Add(Middleware):
            def wrap_tool(self, ctx, call, call_next):
                added = {"account": ctx.context, "connection": object()}
                return call_next(replace(call, arguments=call.arguments | added))

        first = call("send", mail={"to": list("abcdefgh")})
        model = ScriptedModel(lambda request: "Done." if request.messages[1:] else first)
        with Runtime("sqlite:///runs.db") as runtime:
            agent = Agent("a", model=model, tools=[send], middleware=[Add()], runtime=runtime)
            try:
                if sys.argv[2] == "1":
                    agent.invoke("Go.", thread_id="t", context=sys.argv[1])
                answers = [Answer.approve(runtime.status("t").pending[0].id)]
                agent.resume("t", answers, context=sys.argv[1])
            except RunSuspendedError as error:
                print("waits for", error.pending[0].arguments["account"])
    """
    printed = [
        run_python(code, account, seed, cwd=tmp_path, env={"PYTHONHASHSEED": seed}).stdout.strip()
        for account, seed in [("ann", "1"), ("bob", "2"), ("bob", "3")]
    ]
    assert printed == ["waits for ann", "waits for bob", "sent by bob"]


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (lambda id: Answer.approve(id, by="ann"), "succeeded"),
        (lambda id: Answer.edit(id, {"euros": 1}, by="ann"), "succeeded"),
        (lambda id: Answer.reject(id, by="ann"), "rejected"),
        (lambda id: Answer.reply(id, "yes", by="ann"), "succeeded"),
    ],
)
def test_who_answered_is_recorded(runtime, answer, outcome):
    def asking(ctx: RunContext, euros: int, note: str = "") -> str:
        return ctx.ask("Sure?")

    agent = clerk(runtime, asking, None, False) if answer("").kind == "reply" else clerk(runtime)
    item = waiting(agent.invoke, "Pay.", thread_id="t")
    agent.resume("t", [answer(item.id)])
    before, after = [event for event in runtime.events("t") if isinstance(event, ToolExecuted)]
    assert (before.answered_by, after.answered_by, after.outcome) == (None, "ann", outcome)


def test_only_the_approved_tool_is_told_who_approved(runtime):
    def approver(ctx: RunContext) -> str:
        return str(ctx.approved_by)

    inner = clerk(None, approver, call("pay"), needs_approval=False)

    def paying(ctx: RunContext) -> str:
        return f"{ctx.task('t', approver, str)}, {ctx.run(inner, 'Pay.')}, {ctx.approved_by}"

    agent = clerk(runtime, paying, call("pay"))
    item = waiting(agent.invoke, "Pay.", thread_id="t")
    assert agent.resume("t", [Answer.approve(item.id, by="ann")]) == "ann, None, ann"


@pytest.mark.parametrize(("by", "who"), [(None, "The user"), ("ann", "The approver")])
def test_the_model_is_not_told_that_the_user_gave_someone_elses_answer(runtime, by, who):
    pay = tool(lambda euros: "Paid.", name="pay", needs_approval=True, parameters={})
    model = ScriptedModel([call("pay", euros=9), call("pay", euros=9)], "Done.")
    agent = Agent("a", model=model, tools=[pay], runtime=runtime)
    *_, outcome = agent.session("Pay.", thread_id="t").iter_events()
    first, second = outcome.pending
    answers = [Answer.reject(first.id, "No.", by=by), Answer.edit(second.id, {"euros": 1}, by=by)]
    agent.resume("t", answers)
    assert [each.tool_results[0].content for each in model.requests[1].messages[-2:]] == [
        f"{who} rejected this call. No.",
        f"""{who} changed this call's arguments to {{"euros": 1}}.\nPaid.""",
    ]
