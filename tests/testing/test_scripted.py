import threading

import pytest

from agents_sync import Agent, ConfigurationError, DeadlineExceededError, Usage, UsageError
from agents_sync.model import CancelToken, LlmRequest, LlmResponse, Message, TextChunk, ToolCall
from agents_sync.testing import ScriptedModel, call

REQUEST = LlmRequest((Message.user("Go."),))


def texts(model, request=REQUEST):
    return [chunk.text for chunk in model.chat_stream(request) if isinstance(chunk, TextChunk)]


def test_replies_are_played_in_order_and_requests_kept():
    model = ScriptedModel(" It is\n noon. ", ["a b", "c"], lambda r: r.messages[0].text)
    assert [texts(model) for _ in range(3)] == [[" It ", "is\n ", "noon. "], ["a b", "c"], ["Go."]]
    assert model.requests == [REQUEST] * 3
    with pytest.raises(UsageError, match="request 4, but the script has only 3"):
        model.chat(REQUEST)


def test_a_lone_function_answers_for_ever_with_new_call_ids():
    again = call("look", name="oak")
    model = ScriptedModel(lambda request: again, usage=Usage(1, 2))
    first, second = model.chat(REQUEST), model.chat(REQUEST)
    assert (first.usage, first.finish_reason) == (Usage(1, 2), "tool_calls")
    assert first.message.tool_calls[0].arguments == '{"name": "oak"}'
    assert first.message.tool_calls[0].id != second.message.tool_calls[0].id


def test_whole_replies_and_calls_are_played_as_given():
    made = ToolCall("c", "look", "{", {"p": 1})
    reply = LlmResponse(Message("assistant", (made,)), Usage(1, 2), "length")
    model = ScriptedModel(reply, made)
    assert (model.chat(REQUEST), model.chat(REQUEST).message) == (reply, reply.message)


def test_functions_and_exceptions_act_at_their_place():
    seen = []
    with pytest.raises(KeyError):
        for chunk in ScriptedModel(["a", lambda: seen.append("!"), "b", KeyError()]).chat_stream(
            REQUEST
        ):
            seen.append(chunk.text)
    assert seen == ["a", "!", "b"]


def test_the_cadence_is_as_set():
    token, pauses = CancelToken(), []
    token.sleep = pauses.append
    assert texts(ScriptedModel(["a", 2.0, "b"], delay=0.5), LlmRequest((), cancel=token))
    assert pauses == [0.5, 0.5, 2.0, 0.5]


@pytest.mark.parametrize("wait", [3600, threading.Event()], ids=["pause", "event"])
def test_stopping_the_run_interrupts_a_wait(wait):
    with pytest.raises(DeadlineExceededError):
        Agent("a", model=ScriptedModel([wait])).invoke("Go.", timeout=0.01)


@pytest.mark.parametrize("reply", [{"x": 1}, b"text", 3600, None, [KeyError], [{"x": 1}]])
def test_what_cannot_be_played_is_refused(reply):
    with pytest.raises(ConfigurationError, match="cannot play"):
        ScriptedModel(reply).chat(REQUEST)
