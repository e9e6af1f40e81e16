"""Approvals and questions that do not wait for ever."""

import time
from contextlib import suppress
from datetime import timedelta

import pytest

from agents_sync import (
    Agent,
    Answer,
    AnswerError,
    ConfigurationError,
    RunContext,
    RunSuspendedError,
    Runtime,
    ThreadQueue,
    tool,
)
from agents_sync.testing import ScriptedModel, call
from support.stored import texts
from support.waiting import wait_until

pytest_plugins = ["support.stored"]

SOON, DAY = timedelta(microseconds=1), timedelta(days=1)


def waiting_agent(runtime, *tools):
    calls = [call(each.__name__) for each in tools]
    agent = Agent("a", model=ScriptedModel(calls, "Done."), tools=tools, runtime=runtime)
    runtime.register(agent)
    with pytest.raises(RunSuspendedError) as suspension:
        agent.invoke("Go", thread_id="t")
    return agent, suspension.value.pending


def named(function, name):
    function.__name__ = name
    return function


def approval(name, expires, ran):
    return tool(named(lambda: ran.append(name), name), needs_approval=True, expires=expires)


def test_an_approval_is_rejected_when_its_time_is_up_and_a_late_answer_is_refused(runtime):
    ran = []
    agent, [item] = waiting_agent(runtime, approval("pay", SOON, ran))
    for answer in (agent.resume, agent.submit_answers):
        with pytest.raises(AnswerError, match="expired"):
            answer("t", [Answer.approve(item.id)])
    assert [runtime.sweep(), runtime.sweep()] == [1, 0]
    [result] = runtime.history("t")[2].tool_results
    assert (runtime.status("t").output, ran, result.outcome) == ("Done.", [], "rejected")
    assert "in time" in result.content
    assert runtime._store.thread("t").due_at is None


def test_each_item_expires_by_itself_and_one_in_time_is_accepted(runtime):
    ran = []
    tools = approval("soon", SOON, ran), approval("later", DAY, ran)
    agent, (_, later) = waiting_agent(runtime, *tools)
    assert later.expires_at == pytest.approx(time.time() + 86400, abs=60)
    assert [runtime.sweep(), runtime.sweep()] == [1, 0]
    assert runtime.status("t").pending == (later,)
    assert (agent.resume("t", [Answer.approve(later.id)]), ran) == ("Done.", ["later"])


@pytest.mark.parametrize("caught", [True, False])
def test_a_question_raises_timeout_error_and_the_turn_goes_on(runtime, caught):
    @tool
    def which(ctx: RunContext) -> str:
        with suppress(TimeoutError if caught else KeyError):
            return ctx.ask("Which?", expires=SOON)
        return "The default."

    waiting_agent(runtime, which)
    assert (runtime.sweep(), runtime.status("t").output) == (1, "Done.")
    assert texts(runtime.history("t"))[2] == (
        "The default." if caught else "Nobody answered the question in time."
    )


def test_an_expiry_waits_for_staff_and_is_forgotten_with_its_turn(runtime):
    waiting_agent(runtime, approval("pay", SOON, []))
    runtime.take_over("t", by="eva")
    assert (runtime.sweep(), runtime.status("t").state) == (0, "suspended")
    runtime.cancel("t")
    runtime.hand_back("t")
    assert (runtime.sweep(), runtime._store.thread("t").inbox) == (0, None)


def test_a_thread_queue_wakes_for_an_expiry(any_url):
    with Runtime(any_url, queue=ThreadQueue(), lease=3600) as runtime:
        waiting_agent(runtime, approval("pay", timedelta(seconds=0.1), []))
        wait_until(lambda: runtime.status("t").output == "Done.")


@pytest.mark.parametrize(
    "options", [{"expires": DAY}, *[{"needs_approval": True, "expires": e} for e in (5, -DAY)]]
)
def test_a_bad_expiry_is_refused(options):
    with pytest.raises(ConfigurationError, match="expires"):
        Agent("a", model=ScriptedModel(), tools=[tool(lambda: "", name="pay", **options)])
