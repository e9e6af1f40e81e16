import threading

import pytest

from agents_sync import Message, Price, Usage
from agents_sync.model import CancelToken, LlmResponse, Text, Thinking, ToolCall, ToolResult
from agents_sync.model.cancel import Interrupted
from agents_sync.model.chunks import from_chunks, to_chunks
from agents_sync.model.turns import well_formed


def test_a_reply_survives_being_cut_into_chunks():
    parts = (Thinking("Hm.", {"p": "signed"}), Text("A"), ToolCall("c", "t"), Text("B"))
    reply = LlmResponse(Message("assistant", parts), Usage(1, 2), "tool_calls")
    chunks = list(to_chunks(reply))
    assert [type(chunk).__name__.removesuffix("Chunk") for chunk in chunks] == [
        "Thinking",
        "Text",
        "CallStarted",
        "Arguments",
        "CallFinished",
        "End",
    ]
    assert from_chunks(chunks) == reply


def test_each_call_gets_exactly_one_result_in_call_order():
    def result(id):
        return Message("tool", (ToolResult(id, "t", "ok"),))

    asked = Message("assistant", tuple(ToolCall(id, "t") for id in "abc"))
    formed = well_formed([result("z"), asked, result("c"), result("z"), result("a")])
    assert formed[0] == asked
    assert [(r.call_id, r.is_error) for m in formed for r in m.tool_results] == [
        ("a", False),
        ("b", True),
        ("c", False),
    ]
    assert well_formed(formed) == formed


def test_cached_tokens_have_their_own_price():
    usage = Usage(3_000_000, 1_000_000) + Usage(cached_tokens=2_000_000) + None
    assert (Price(2, 10).of(usage), Price(2, 10, cached_input=0).of(usage)) == (16, 12)


def test_a_callback_is_called_once_and_only_within_its_block():
    token, calls = CancelToken(), []
    with token.on_cancel(lambda: calls.append("left")):
        token.check()
    with token.on_cancel(lambda: calls.append("within")):
        token.cancel()
        token.cancel()
    with token.on_cancel(lambda: calls.append("late")):
        assert calls == ["within", "late"]


def test_cancelling_ends_a_sleep():
    token = CancelToken()
    threading.Timer(0.01, token.cancel).start()
    with pytest.raises(Interrupted):
        token.sleep(3600)
