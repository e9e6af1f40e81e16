"""A cancel callback is the user's code, so it gets a thread of its own."""

import threading
from contextvars import ContextVar

import pytest

from agents_sync import Agent, DeadlineExceededError, RunContext
from agents_sync.model import CancelToken
from agents_sync.testing import ScriptedModel, call
from support.consumers import Gate, in_thread, playing
from support.waiting import PATIENCE


def in_a_tool(callback):
    def work(ctx: RunContext) -> None:
        with ctx.on_cancel(callback):
            ctx.sleep(PATIENCE)

    return Agent("a", model=ScriptedModel(call("work")), tools=[work])


def in_a_model_client(callback):
    def reply(request):
        with request.cancel.on_cancel(callback):
            request.cancel.sleep(PATIENCE)

    return Agent("a", model=ScriptedModel(reply))


@pytest.mark.parametrize("make", [in_a_tool, in_a_model_client])
def test_a_callback_that_hangs_delays_no_other_runs_deadline(make):
    with Gate() as hanging:
        make(hanging).stream("go", timeout=0.3)
        hanging.wait()
        with pytest.raises(DeadlineExceededError):
            playing(threading.Event()).session("go", timeout=0.01).result(PATIENCE / 2)


def test_a_callback_that_hangs_delays_no_other_callback_and_its_block_waits_for_it():
    token, entered, told, order = CancelToken(), threading.Event(), threading.Event(), []

    def block():
        with token.on_cancel(lambda: (hanging(), order.append("callback"))):
            with token.on_cancel(told.set):
                entered.set()
                assert told.wait(PATIENCE)
            leaving.set()
        order.append("block")

    with Gate() as hanging:
        leaving, finished = threading.Event(), in_thread(block)
        assert entered.wait(PATIENCE)
        token.cancel()
        assert leaving.wait(PATIENCE)
    finished()
    assert order == ["callback", "block"]


def test_a_callback_has_the_context_of_its_block_and_not_the_cancellers():
    tenant, token, seen = ContextVar("tenant"), CancelToken(), []
    tenant.set("ours")
    with token.on_cancel(lambda: seen.append(tenant.get())):
        in_thread(lambda: (tenant.set("theirs"), token.cancel()))()
    assert seen == ["ours"]


def test_a_callback_is_still_called_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    token, called = CancelToken(), []
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with token.on_cancel(lambda: called.append(True)):
        token.cancel()
    assert called == [True]
