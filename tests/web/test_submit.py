"""`submit=True`: another runtime, as in a worker's process, runs what the routes queue."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agents_sync import Agent, Block, ProviderError, Runtime, events, tool
from agents_sync.testing import ScriptedModel, call
from support.waiting import PATIENCE
from support.web import kinds


@tool(needs_approval=True)
def refund(euros: int) -> str:
    """Refund."""
    return "Refunded."


def no_swearing(query):
    if query == "Darn":
        raise Block("No.")
    return query


class Shop:
    """Two web processes and a worker, which takes a turn only when the test says so."""

    def __init__(self, stack, store, serve, *replies):
        self.queued, self.model = [], ScriptedModel(*replies)

        def agent(model):
            runtime = Runtime(store, poll_interval=0.01, queue=lambda *ids: self.queued.append(ids))
            stack.callback(runtime.close, 0)
            options = {"tools": [refund], "input_guardrails": [no_swearing]}
            return Agent("helper", model=model, runtime=runtime, **options)

        self._pool = stack.enter_context(ThreadPoolExecutor(1))
        worker = agent(self.model)
        self.runtime = worker.runtime
        self.runtime.register(worker)
        options = {"submit": True, "manage_threads": True, "answered_by": lambda request: "sam"}
        self.site, self.other = [serve(agent(ScriptedModel()), **options) for _ in range(2)]

    def work(self):
        return self._pool.submit(self.runtime.work, *self.queued.pop())


@pytest.fixture
def shop(stack, store, serve):
    return lambda *replies: Shop(stack, store, serve, *replies)


def test_a_turn_and_its_answer_run_on_the_worker(shop):
    shop = shop(call("refund", euros=5), "Done.")
    first = shop.site.ask(request_id="r")
    first.until("run_queued")
    assert shop.other.state() == "queued"
    assert shop.other.ask(request_id="another").refusal() == (409, "busy")
    followers = [first, shop.other.ask(request_id="r"), shop.other.get("events")]
    shop.work()
    [item], *others = [list(each)[-1]["pending"] for each in followers]
    assert others == [[item]] * 2

    second = shop.other.post("answers", {"answers": [{"id": item["id"], "kind": "approve"}]})
    assert kinds(second.until("run_queued")) == ["run_queued"]
    shop.work()
    assert list(second)[-1]["output"] == "Done."
    log = shop.runtime.events("t", tenant_id="ann")
    assert [e.answered_by for e in log if isinstance(e, events.ToolExecuted)] == [None, "sam"]
    assert len(shop.model.requests) == 2


def test_stop_works_on_a_queued_turn_and_a_running_one_from_any_process(shop):
    running = threading.Event()
    shop = shop(["One ", running.set, threading.Event()], "Whole.")
    queued = shop.site.ask()
    queued.until("run_queued")
    assert shop.other.post("cancel").json()["state"] == "cancelled"
    assert list(queued)[-1]["cancel_reason"] == "requested"
    shop.work().result(PATIENCE)
    assert not shop.model.requests

    response = shop.site.ask(request_id="r")
    shop.work()
    assert running.wait(PATIENCE)
    assert shop.other.post("cancel").json()["state"] == "cancelled"
    assert kinds(response)[-1] == "cancelled"
    assert kinds(shop.other.ask(request_id="r"))[-1] == "cancelled"

    again = shop.other.post("recover")
    shop.work()
    assert list(again)[-1]["output"] == "Whole."


def test_a_repeat_follows_its_own_turn_and_an_edit_replaces_one(shop):
    shop = shop("One.", ProviderError("Down.", kind="quota"), "Two.")
    for request_id in ("a", "b"):
        response = shop.site.ask(request_id=request_id)
        shop.work().result(PATIENCE)
    assert list(response)[-1]["error_kind"] == "quota"
    assert list(shop.other.ask(request_id="a"))[-1]["output"] == "One."
    edit = shop.site.post("turns", {"input": "Edited", "keep_turns": 1})
    shop.work()
    assert list(edit)[-1]["output"] == "Two."
    assert [m.text for m in shop.model.requests[-1].messages] == ["Hello", "One.", "Edited"]


def test_a_blocked_or_bad_input_is_never_queued(shop):
    shop = shop()
    frames = list(shop.site.ask("Darn"))
    assert "guardrail_blocked" in kinds(frames)
    assert frames[-1]["error_type"] == "GuardrailError"
    assert shop.site.ask(" ").refusal() == (400, "bad_request")
    assert shop.site.ask(tenant="bob").refusal() == (403, "forbidden")
    assert not shop.queued
