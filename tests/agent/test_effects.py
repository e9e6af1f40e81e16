"""A tool has its effect as often as it was approved or asked for, and the model is told truly."""

from dataclasses import replace

import pytest
from pydantic import SecretStr

from agents_sync import (
    Agent,
    Answer,
    Middleware,
    RunContext,
    RunSuspendedError,
    Runtime,
    ToolCallFinished,
    tool,
)
from agents_sync.testing import ScriptedModel, call
from support.processes import run_python
from support.waiting import wait_until


def pending(action, *arguments, **options):
    with pytest.raises(RunSuspendedError) as caught:
        action(*arguments, **options)
    return caught.value.pending


def told(agent):
    return [result for each in agent.model.requests[-1].messages for result in each.tool_results]


def clerk(runtime, paid, failures=1, middleware=(), **options):
    """An agent whose tool loses its connection after it has paid, the first `failures` times."""

    @tool(needs_approval=True, **options)
    def pay(euros: int, note: str = "") -> str:
        paid.append(euros)
        if len(paid) <= failures:
            raise ConnectionError
        return "Paid."

    model = ScriptedModel(call("pay", euros=5), "Done.")
    return Agent("a", model=model, tools=[pay], runtime=runtime, middleware=middleware)


def interrupt(agent, answer=Answer.approve):
    [item] = pending(agent.invoke, "Pay.", thread_id="t")
    assert not item.may_have_run
    with pytest.raises(ConnectionError):
        agent.resume("t", [answer(item.id)])


class Again(Middleware):
    def wrap_tool(self, ctx, call, call_next):
        try:
            if (result := call_next(call)) != "Busy.":
                return result
        except ConnectionError:
            pass
        return call_next(call)


CRASH = """
import os
from agents_sync import Agent, Answer, RunSuspendedError, Runtime, tool
from agents_sync.testing import ScriptedModel, call

def pay(euros: int, note: str = "") -> str:
    print("paying", flush=True)
    os._exit(0)

model, runtime = ScriptedModel(call("pay", euros=5)), Runtime({url!r}, lease=0.5)
agent = Agent("a", model=model, tools=[tool(pay, needs_approval=True)], runtime=runtime)
try:
    agent.invoke("Pay.", thread_id="t")
except RunSuspendedError as waiting:
    agent.resume("t", [Answer.approve(waiting.pending[0].id)])
"""


def test_an_approved_call_that_a_crash_interrupted_waits_for_a_new_approval(tmp_path):
    url, paid = f"sqlite:///{tmp_path}/runs.db", []
    assert run_python(CRASH.format(url=url)).stdout == "paying\n"
    with Runtime(url) as runtime:
        wait_until(lambda: runtime.status("t").state == "interrupted")
        [item] = pending(clerk(runtime, paid).recover, "t")
        assert (item.may_have_run, paid) == (True, [])
        assert runtime.status("t").pending == (item,)


def test_each_approval_pays_once(runtime):
    agent = clerk(runtime, paid := [], failures=2)
    interrupt(agent)
    [second] = pending(agent.recover, "t")
    with pytest.raises(ConnectionError):
        agent.resume("t", [Answer.approve(second.id)])
    [third] = pending(agent.recover, "t")
    assert (third.may_have_run, len(paid)) == (True, 2)
    assert agent.resume("t", [Answer.approve(third.id)]) == "Done."
    assert (len(paid), told(agent)[0].content) == (3, "Paid.")


@pytest.mark.parametrize("refusal", ["reject", "cancel"])
def test_without_the_new_approval_the_model_is_told_that_it_may_have_run(runtime, refusal):
    agent = clerk(runtime, paid := [])
    interrupt(agent)
    [item] = pending(agent.recover, "t")
    if refusal == "reject":
        agent.resume("t", [Answer.reject(item.id, "It went through.")])
    else:
        runtime.cancel("t")
        agent.invoke("Well?", thread_id="t")
    [result] = told(agent)
    assert (result.outcome, paid) == ("unfinished", [5]) and "have run" in result.content


def test_an_idempotent_tool_runs_again_unasked(runtime):
    agent = clerk(runtime, paid := [], idempotent=True)
    interrupt(agent)
    assert (agent.recover("t"), paid) == ("Done.", [5, 5])


def test_middleware_cannot_spend_one_approval_twice(runtime):
    agent = clerk(runtime, paid := [], middleware=[Again()])
    [item] = pending(agent.invoke, "Pay.", thread_id="t")
    [item] = pending(agent.resume, "t", [Answer.approve(item.id)])
    assert (item.may_have_run, paid) == (True, [5])


def test_starting_again_after_a_question_needs_no_approval_but_after_a_failure_does(runtime):
    failures = [ConnectionError()]

    @tool(needs_approval=True)
    def book(ctx: RunContext) -> str:
        seats = ctx.ask("Seats?")
        day = ctx.task("day", lambda task: task.ask("Day?"), str)
        if failures:
            raise failures.pop()
        return f"{seats} on {day}"

    agent = Agent("a", model=ScriptedModel(call("book"), "Done."), tools=[book], runtime=runtime)
    [item] = pending(agent.invoke, "Book.", thread_id="t")
    [item] = pending(agent.resume, "t", [Answer.approve(item.id)])
    [item] = pending(agent.resume, "t", [Answer.reply(item.id, 2)])
    with pytest.raises(ConnectionError):
        agent.resume("t", [Answer.reply(item.id, "Friday")])
    [item] = pending(agent.recover, "t")
    assert (item.kind, item.may_have_run) == ("approval", True)
    agent.resume("t", [Answer.approve(item.id)])
    assert told(agent)[0].content == "2 on Friday"


def test_calls_that_were_withdrawn_before_they_began_did_not_run(runtime):
    def ask(ctx: RunContext) -> str:
        return ctx.ask("Sure?")

    tools = [ask, tool(lambda: 1, name="pay", needs_approval=True), tool(lambda: 1, name="look")]
    model = ScriptedModel([call("ask"), call("pay"), call("look")], "No.")
    agent = Agent("a", model=model, tools=tools, runtime=runtime)
    pending(agent.invoke, "Go.", thread_id="t")
    assert len(runtime.history("t")) == 2
    runtime.cancel("t")
    before = runtime.history("t")
    agent.invoke("Did you pay?", thread_id="t")
    assert [each.outcome for each in told(agent)] == ["unfinished", "not_run", "not_run"]
    assert "did not run" in told(agent)[1].content and runtime.history("t")[:5] == before


def test_an_approval_names_the_arguments_that_are_not_the_models(runtime):
    class AddKeys(Middleware):
        def wrap_tool(self, ctx, call, call_next):
            call.arguments["account"] = "NO-17"
            return call_next(replace(call, arguments=call.arguments | {"key": SecretStr("k-1")}))

    @tool(needs_approval=True)
    def pay(euros: int, note: str = "", account: str = "", key: SecretStr | None = None) -> str:
        raise ConnectionError

    model = ScriptedModel(call("pay", euros=5, account=""))
    agent = Agent("a", model=model, tools=[pay], runtime=runtime, middleware=[AddKeys()])
    [item] = pending(agent.invoke, "Pay.", thread_id="t")
    assert (item.added, item.edited) == (("account", "key"), ()) and "k-1" not in repr(item)
    with pytest.raises(ConnectionError):
        agent.resume(
            "t", [Answer.edit(item.id, {"euros": 5, "note": "Fraud?", "account": ""}, by="sam")]
        )
    [item] = pending(agent.recover, "t")
    assert (item.added, item.edited) == (("account", "key"), ("note",))


@pytest.mark.parametrize("value", ["42", 42, None, {"a": [1.5]}, "The user rejected this call."])
def test_a_results_data_is_the_same_live_and_stored(runtime, value):
    model = ScriptedModel(call("get"), "Done.")
    agent = Agent("a", model=model, tools=[tool(lambda: value, name="get")], runtime=runtime)
    events = agent.session("Go.", thread_id="t").iter_events()
    [live] = [each for each in events if isinstance(each, ToolCallFinished)]
    [stored] = runtime.history("t")[2].tool_results
    assert (stored.data, stored.outcome) == (live.result, live.outcome) == (value, "succeeded")


@pytest.mark.parametrize("timeout", [None, 30])
@pytest.mark.parametrize("first", [ConnectionError(), "Busy."])
def test_a_retried_tool_keeps_its_finished_tasks_its_replies_and_its_key(runtime, first, timeout):
    charges, keys, endings = [], [], ["Done.", first]

    @tool(timeout=timeout)
    def order(ctx: RunContext) -> str:
        ctx.ask("Sure?")
        keys.append(ctx.idempotency_key)
        for _ in range(2):
            ctx.task("charge", lambda task: charges.append(task.idempotency_key) or "paid", str)
        if isinstance(ending := endings.pop(), Exception):
            raise ending
        return ending

    model = ScriptedModel(call("order"), "Bought.")
    agent = Agent("a", model=model, tools=[order], middleware=[Again()], runtime=runtime)
    [item] = pending(agent.invoke, "Buy.", thread_id="t")
    assert agent.resume("t", [Answer.reply(item.id, True)]) == "Bought."
    assert len(charges) == len(set(charges)) == 2 and keys == [keys[0]] * 2


def test_middleware_that_calls_with_other_arguments_gets_other_results():
    class Both(Middleware):
        def wrap_tool(self, ctx, call, call_next):
            return [call_next(replace(call, arguments={"n": n})) for n in (1, 2)]

    def double(ctx: RunContext, n: int) -> int:
        return ctx.task("double", lambda task: n * 2, int)

    model = ScriptedModel(call("double", n=0), "Done.")
    (agent := Agent("a", model=model, tools=[double], middleware=[Both()])).invoke("Go.")
    assert told(agent)[0].data == [2, 4]
