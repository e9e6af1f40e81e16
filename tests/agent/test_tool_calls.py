import asyncio
import contextvars
import json
import math
import threading
import traceback
from typing import Annotated

import pytest
from pydantic import Field

from agents_sync import (
    Agent,
    Answer,
    Budget,
    Cancelled,
    DeadlineExceededError,
    Event,
    OutputError,
    RunContext,
    RunSuspendedError,
    Runtime,
    ToolCallFinished,
    ToolCallReady,
    ToolError,
    ToolExecuted,
    tool,
)
from agents_sync.model import ToolCall
from agents_sync.testing import ScriptedModel, call
from support.waiting import PATIENCE


def double(n: int) -> int:
    return n * 2


def broken() -> str:
    raise KeyError("secret")


def run(reply, *tools, **options):
    """A turn's events, and the results that the model was given."""
    model = ScriptedModel(reply, "Done.")
    session = Agent("a", model=model, tools=tools, **options).session("Go.")
    events = list(session.iter_events())
    assert session.result() == "Done."
    for event in events:
        Event.from_json(json.dumps(event.to_dict(), allow_nan=False))
    return events, [r for message in model.requests[1].messages for r in message.tool_results]


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


@pytest.mark.parametrize(
    "arguments",
    [
        '{"n": "x"}',
        '{"n": 1, "m": 2}',
        '{"n": 12',
        '{"n": 1.5}',
        '{"n": NaN}',
        '{"n": 1e999}',
        '{"n": "\\ud800"}',
        '{"n": "\ud800"}',
        "[1]",
        "",
        '{"n": ' + "9" * 100_000 + "}",
        '{"n": ' + "[" * 190 + "]" * 190 + "}",
        '{"n": ' + "[" * 100_000,
        json.dumps({"k" * 100_000: 1}),
    ],
    ids=lambda text: ascii(text[:16]),
)
def test_bad_arguments_are_explained_briefly_and_nothing_runs(arguments):
    events, [result] = run(ToolCall("c", "double", arguments), double)
    assert result.is_error
    assert result.content.startswith("The arguments for double are not valid")
    assert len(result.content) < 1000
    assert only(ToolCallReady, events) == []
    assert [event.is_error for event in only(ToolCallFinished, events)] == [True]


@pytest.mark.parametrize("arguments", ["", " ", "null", "{}"])
def test_no_arguments_may_be_written_in_any_way(arguments):
    _, [result] = run(ToolCall("c", "now", arguments), tool(lambda: "noon", name="now"))
    assert result.content == "noon"


def test_an_invented_name_is_answered_and_kept_out_of_the_log():
    events, [result] = run(call("x" * 100_000), double)
    assert result.content.endswith("The tools are: double.")
    assert len(result.content) < 1000
    assert [(e.tool_name, e.outcome) for e in only(ToolExecuted, events)] == [
        ("<unknown>", "errored")
    ]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "null"),
        ("", ""),
        ({"é": (1, 2)}, '{"é": [1, 2]}'),
        ([float("nan")], '["NaN"]'),
        ("file\udc80", "file\udc80"),
        ({"file\udc80": 1}, '{"file\udc80": 1}'),
    ],
    ids=ascii,
)
def test_results_reach_the_model_as_text(value, text):
    assert run(call("get"), tool(lambda: value, name="get"))[1][0].content == text


def test_a_lone_surrogate_reaches_a_store_and_a_provider(provider_server, protocol, tmp_path):
    provider_server.reply("Done.")
    runtime = Runtime(f"sqlite:///{tmp_path}/runs.db")
    tools = [tool(lambda: {"file\udc80": "\ud800"}, name="files")]
    first = Agent("a", model=ScriptedModel(call("files"), "Two."), tools=tools, runtime=runtime)
    first.invoke("List \udcff.", thread_id="t")
    second = Agent("a", model=provider_server.client(protocol), tools=tools, runtime=runtime)
    assert second.invoke("And?", thread_id="t") == "Done."
    assert b"file?" in json.dumps(provider_server.requests[0].body, ensure_ascii=False).encode()
    runtime.close()


def test_a_result_with_no_json_form_names_the_tool():
    with pytest.raises(OutputError, match="Tool 'get' ran, .* of type object, has no JSON form"):
        run(call("get"), tool(lambda: object(), name="get"))


def test_events_do_not_share_data_with_the_tool():
    kept = []

    def push(items: list[int]) -> list[int]:
        kept.append(items)
        items.append(2)
        return items

    events, _ = run(call("push", items=[1]), push)
    kept[0].append(3)
    [finished] = only(ToolCallFinished, events)
    assert (finished.arguments, finished.result) == ({"items": [1]}, [1, 2])


def test_tool_error_is_told_to_the_model_and_skips_the_handler():
    def refuse() -> str:
        raise ToolError("No such city.")

    _, [result] = run(call("refuse"), refuse, on_error=lambda error, call: "handled")
    assert (result.content, result.is_error) == ("No such city.", True)


def test_another_exception_fails_the_run_as_itself():
    with pytest.raises(KeyError, match="secret"):
        run(call("broken"), broken)


def test_a_tools_own_handler_goes_before_the_agents():
    own = tool(broken, name="own", on_error=lambda error, call: f"{call.name}: {error!r}")
    _, results = run([call("own"), call("broken")], own, broken, on_error=lambda e, c: "agent's")
    assert [(r.content, r.is_error) for r in results] == [
        ("own: KeyError('secret')", True),
        ("agent's", True),
    ]


def test_a_handler_may_raise():
    with pytest.raises(ZeroDivisionError):
        run(call("broken"), broken, on_error=lambda error, call: 1 / 0)


@pytest.mark.parametrize("value", [None, {"error": 1}, KeyError()])
def test_a_handler_that_returns_no_text_fails_the_run_and_keeps_the_cause(value):
    with pytest.raises(OutputError, match="on_error must return text") as caught:
        run(call("broken"), broken, on_error=lambda error, call: value)
    assert isinstance(caught.value.__cause__, KeyError)


def test_calls_run_in_order_in_the_callers_thread():
    seen = []

    def note(n: int) -> None:
        seen.append((n, threading.current_thread()))

    model = ScriptedModel([call("note", n=1), call("note", n=2)], "Done.")
    Agent("a", model=model, tools=[note]).invoke("Go.")
    assert seen == [(1, threading.current_thread()), (2, threading.current_thread())]


def test_parallel_results_reach_the_model_in_call_order():
    second_done = threading.Event()

    def first() -> str:
        assert second_done.wait(PATIENCE)
        return "1"

    model = ScriptedModel([call("first"), call("double", n=1)], "Done.")
    agent = Agent("a", model=model, tools=[first, double], parallel_tools=True)
    session = agent.session("Go.")
    for event in session.iter_events():
        if isinstance(event, ToolExecuted):
            second_done.set()
    for messages in (model.requests[1].messages, session.messages):
        assert [r.content for m in messages for r in m.tool_results] == ["1", "2"]


USER = contextvars.ContextVar("user")


def whoami(ctx: RunContext) -> str:
    return f"{USER.get()} {ctx.context}"


async def awhoami(ctx: RunContext) -> str:
    await asyncio.sleep(0)
    return whoami(ctx)


@pytest.mark.parametrize("timeout", [None, PATIENCE])
@pytest.mark.parametrize("function", [whoami, awhoami])
def test_every_kind_of_tool_sees_the_callers_context_even_under_a_loop(function, timeout):
    model = ScriptedModel(call("who"), lambda r: r.messages[-1].tool_results[0].content)
    agent = Agent("a", model=model, tools=[tool(function, name="who", timeout=timeout)])

    async def main():
        USER.set("ada")
        return agent.invoke("Go.", context="db")

    assert asyncio.run(main()) == "ada db"


def stuck(ctx: RunContext) -> None:
    ctx.sleep(3600)


async def astuck() -> None:
    await asyncio.sleep(3600)


@pytest.mark.parametrize("function", [stuck, astuck])
def test_a_timed_tool_is_given_up_on_and_told_to_stop(function):
    _, [result] = run(call("slow"), tool(function, name="slow", timeout=0.01))
    assert (result.content, result.is_error) == (
        "slow timed out after 0.01 s. It may still take effect.",
        True,
    )


def test_a_tools_own_timeout_error_is_not_taken_for_its_limit():
    def fetch() -> str:
        raise TimeoutError("upstream")

    with pytest.raises(TimeoutError, match="upstream"):
        run(call("fetch"), tool(fetch, timeout=PATIENCE))


def test_cancelling_the_run_cancels_an_async_tools_task():
    began, unwound = threading.Event(), threading.Event()

    async def wait() -> None:
        try:
            began.set()
            await asyncio.sleep(3600)
        finally:
            unwound.set()

    session = Agent("a", model=ScriptedModel(call("wait")), tools=[wait]).session("Go.")
    events = session.iter_events()
    assert began.wait(PATIENCE)
    session.cancel()
    assert isinstance(list(events)[-1], Cancelled)
    assert unwound.wait(PATIENCE)


def test_after_an_edit_the_model_is_told_what_really_ran():
    model = ScriptedModel(call("double", n=100), "Done.")
    tools = [tool(double, needs_approval=True)]
    agent = Agent("a", model=model, tools=tools, runtime=Runtime("memory://"))
    with pytest.raises(RunSuspendedError) as caught:
        agent.invoke("Go.", thread_id="t")
    answer = Answer.edit(caught.value.pending[0].id, {"n": 2})
    [finished] = only(ToolCallFinished, agent.resume_session("t", [answer]).iter_events())
    assert (finished.arguments, finished.result) == ({"n": 2}, 4)
    told = 'The user changed this call\'s arguments to {"n": 2}.\n4'
    assert model.requests[1].messages[-1].tool_results[0].content == told
    [stored] = agent.runtime.history("t")[2].tool_results
    assert (stored.outcome, stored.data, stored.note) == ("succeeded", 4, told.partition("\n")[0])


def test_a_time_out_or_a_sleep_may_be_infinite():
    @tool(timeout=math.inf)
    def wait(ctx: RunContext) -> None:
        ctx.sleep(math.inf)

    with pytest.raises(DeadlineExceededError):
        Agent("a", model=ScriptedModel(call("wait")), tools=[wait]).invoke("Go.", timeout=0.1)


def test_a_default_may_be_given_in_an_annotation():
    def seats(count: Annotated[int, Field(default=2)]) -> int:
        return count

    model = ScriptedModel(call("seats"), "Done.")
    Agent("a", model=model, tools=[seats]).invoke("Go.")
    assert model.requests[1].messages[-1].tool_results[0].content == "2"


def test_a_lone_tool_runs_at_most_20_frames_below_invoke():
    @tool
    def depth() -> int:
        return len(traceback.extract_stack())

    model = ScriptedModel(call("depth"), "Done.")
    Agent("a", model=model, tools=[depth]).invoke("Go.")
    below = model.requests[1].messages[-1].tool_results[0].data - len(traceback.extract_stack())
    assert 0 < below <= 20


def test_max_parallel_limits_what_a_lone_tool_fans_out_to():
    def ask_all(ctx: RunContext) -> list:
        return ctx.run_all([(Agent("worker", model=model), "Go.")] * 6)

    seen = set()
    model = ScriptedModel(lambda request: seen.add(threading.get_ident()) or [0.02, "Done."])
    boss = ScriptedModel(call("ask_all"), "Done.")
    Agent("a", model=boss, tools=[ask_all], budget=Budget(max_parallel=2)).invoke("Go.")
    assert len(model.requests) == 6 and len(seen) <= 2
