"""The routes, frames and refusals, which pages are written against. Fields may only be added."""

import json
import re
from unittest.mock import ANY

import pytest

from agents_sync import Agent, ProviderError, Runtime, tool
from agents_sync.testing import ScriptedModel, call
from agents_sync.web import Reveal
from support.web import Site

RUN = {"version": 1, "agent_id": "shop", "run_id": ANY, "path": []}
CALL = {"call_id": ANY, "tool_name": "refund"}
PENDING = {"id": ANY, "kind": "approval", "agent_id": "shop", **CALL, "arguments": {"euros": 5}}


def live(kind, **fields):
    return {"type": f"agent.{kind}", **RUN, **fields}


def durable(kind, seq, **fields):
    return live(kind, seq=seq, time=ANY, **fields)


@tool(needs_approval=True)
def refund(euros: int) -> str:
    """Refund an order."""
    return "Refunded."


@pytest.fixture(params=["flask", "django"])
def site(request):
    model = ScriptedModel(call("refund", euros=5), "Done.", ProviderError("Down."))
    with Runtime("memory://") as runtime:
        agent = Agent("shop", model=model, tools=[refund], runtime=runtime)
        with Site(request.param, agent, reveal=Reveal(arguments=True, results=True)) as site:
            yield site


def test_a_conversation(site):
    first = list(site.post("turns", {"input": "Refund me.", "request_id": "r1"}))
    assert first == [
        durable("run_started", 1),
        live("skill_started", skill_name="shop"),
        live("model_call_started", task_id=ANY, attempt=1),
        live("tool_call_started", task_id=ANY, **CALL),
        durable("model_call_completed", 2, task_id=ANY, tool_calls=1),
        live("tool_call_ready", task_id=ANY, **CALL, arguments={"euros": 5}),
        durable("tool_executed", 3, task_id=ANY, **CALL, outcome="needs_approval"),
        durable("run_suspended", 4),
        live("suspended", pending=[PENDING]),
    ]
    status = {"thread_id": "t", "run_id": first[0]["run_id"], "output": None, "version": ANY}
    status |= {"turn": 1, "inbox": [], "taken_over_by": None}
    assert site.get("status").json() == {**status, "state": "suspended", "pending": [PENDING]}

    answer = {"id": first[-1]["pending"][0]["id"], "kind": "approve"}
    second = list(site.post("answers", {"answers": [answer]}))
    assert second[0] == durable("run_resumed", 5)
    assert second[-8:] == [
        live("tool_call_finished", task_id=ANY, **CALL, is_error=False, result="Refunded."),
        durable("tool_executed", 6, task_id=ANY, **CALL, outcome="succeeded"),
        live("model_call_started", task_id=ANY, attempt=1),
        live("token", task_id=ANY, attempt=1, text="Done."),
        durable("model_call_completed", 7, task_id=ANY, tool_calls=0),
        live("skill_completed", skill_name="shop"),
        durable("run_completed", 8),
        live("completed", output="Done.", finish_reason="stop"),
    ]
    assert list(site.get("events")) == second
    messages = [
        {"role": "user", "text": "Refund me."},
        {"role": "assistant", "text": "", "tool_calls": [{**CALL, "arguments": {"euros": 5}}]},
        {"role": "tool", **CALL, "is_error": False, "result": "Refunded."},
        {"role": "assistant", "text": "Done."},
    ]
    assert site.get("history").json() == {
        "messages": [{**each, "id": ANY, "time": ANY, "turn": 1} for each in messages],
        "next": None,
        "locked_turns": [],
        "confirmed_turns": [1],
    }

    assert list(site.post("turns", {"input": "Again."}))[-2:] == [
        durable("run_failed", 11, error_type="ProviderError"),
        live("failed", error_type="ProviderError"),
    ]
    assert site.post("cancel").json() == {**site.get("status").json(), "withdrawn": []}
    assert next(iter(site.post("recover"))) == durable("run_recovered", 12)


def test_headers_and_framing(site):
    response = site.request("POST", "/chat/t/turns", {"input": "Refund me."})
    assert response.headers["Content-Type"] == "text/event-stream; charset=utf-8"
    assert response.headers["Cache-Control"] == "no-store, no-transform"
    assert response.headers["X-Accel-Buffering"] == "no"
    ids = []
    for block in iter(response.block, []):
        if block != [":"]:
            id, data = re.fullmatch(r"id: ([\w-]+)\ndata: (\{.*\})", "\n".join(block)).groups()
            ids.append(id)
    assert json.loads(data)["type"] == "agent.suspended"
    assert len(set(ids)) == len(ids) == 9
    assert len(list(site.get("events", last_id=ids[5]))) == 3
    assert site.get("events", last_id=ids[-1]).status == 204


def test_refusals(site):
    list(site.ask())
    for response, status, error in [
        (site.post("turns", {}), 400, "bad_request"),
        (site.post("answers", {"answers": [{"id": "x", "kind": "approve"}]}), 400, "bad_answer"),
        (site.get("status", tenant=None), 403, "forbidden"),
        (site.get("status", tenant="bob"), 403, "forbidden"),
        (site.post("cancel", headers={"Origin": "https://other.example"}), 403, "cross_site"),
        (site.get("status", thread="other"), 404, "not_found"),
        (site.get("cancel"), 405, "wrong_method"),
        (site.post("recover"), 409, "wrong_state"),
        (site.ask("x" * 256 * 1024), 413, "too_large"),
    ]:
        assert (response.status, response.json()) == (status, {"error": error, "message": ANY})
