"""An agent on a `ModelClient` of the user's own."""

import pytest

from agents_sync import (
    Agent,
    Message,
    ModelClient,
    OutputError,
    ProviderError,
    ThinkingDelta,
    Token,
    ToolCallArgumentsDelta,
    ToolCallFinished,
    ToolCallStarted,
)
from agents_sync.model import (
    ArgumentsChunk,
    CallFinishedChunk,
    CallStartedChunk,
    EndChunk,
    LlmResponse,
    Text,
    TextChunk,
    Thinking,
    ToolCall,
)

DONE = LlmResponse(Message.assistant("Done."))


class Chat(ModelClient):
    def __init__(self, first):
        self.first = first

    def chat(self, request):
        self.last = request
        return DONE if request.messages[1:] else self.first


class Streamer(Chat):
    def chat_stream(self, request):
        return super().chat_stream(request) if request.messages[1:] else iter(self.first)


def double(n: int) -> int:
    return n * 2


def reply(*parts):
    return LlmResponse(Message("assistant", parts))


def whole(calls):
    return Chat(reply(*calls))


def streamed(calls, content=None):
    chunks = []
    for c in calls:
        chunks += [CallStartedChunk(c.id, c.name), ArgumentsChunk(c.id, c.arguments)]
    return Streamer([*chunks, *map(CallFinishedChunk, calls), EndChunk(content=content)])


def only_finished(calls):
    return Streamer([*map(CallFinishedChunk, calls), EndChunk()])


@pytest.mark.parametrize(
    "ids", [("", ""), (None, None), ("x", "x"), ("x", ""), ("x", "y")], ids=str
)
@pytest.mark.parametrize("client", [whole, streamed, lambda c: streamed(c, c), only_finished])
def test_each_call_gets_one_id_of_its_own(client, ids):
    model = client(tuple(ToolCall(id, "double", f'{{"n": {n}}}') for n, id in enumerate(ids, 1)))
    events = list(Agent("a", model=model, tools=[double]).session("Go.").iter_events())
    started = [e.call_id for e in events if isinstance(e, ToolCallStarted)]
    one, two = started
    assert one and two and one != two
    assert one == (ids[0] or one)
    deltas = [(e.call_id, e.delta_json) for e in events if isinstance(e, ToolCallArgumentsDelta)]
    assert deltas == [(one, '{"n": 1}'), (two, '{"n": 2}')]
    finished = [(e.call_id, e.result) for e in events if isinstance(e, ToolCallFinished)]
    assert finished == [(one, 2), (two, 4)]
    _, asked, *results = model.last.messages
    assert [c.id for c in asked.tool_calls] == started
    assert [m.tool_results[0].call_id for m in results] == started


@pytest.mark.parametrize(("streaming", "texts"), [(True, ["Hm.", "Hi there."]), (False, [])])
def test_chat_alone_gives_one_token_or_none(streaming, texts):
    model = Chat(reply(Thinking("Hm."), Text("Hi "), Text("there.")))
    events = list(Agent("a", model=model, streaming=streaming).session("Go.").iter_events())
    assert [e.text for e in events if isinstance(e, Token | ThinkingDelta)] == texts
    assert events[-1].output == "Hi there."


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Chat("Hi."), "must return an LlmResponse"),
        (Chat(LlmResponse("Hi.")), "holds a Message"),
        (Chat(LlmResponse(Message("assistant", "Hi."))), "unusable str"),
        (Chat(reply(Text(None))), "unusable Text"),
        (Chat(reply(ToolCall("c", "double", {"n": 1}))), "JSON text, not a dict"),
        (Chat(LlmResponse(DONE.message, {"input_tokens": 1})), "as a Usage"),
        (Streamer(["Hi."]), "must yield chunks"),
        (only_finished([ToolCall("c", "double", {"n": 1})]), "JSON text, not a dict"),
    ],
)
def test_a_clients_mistake_is_named(model, message):
    with pytest.raises(OutputError, match=message):
        Agent("a", model=model, tools=[double]).invoke("Go.")


def test_a_stream_with_no_end_is_no_answer():
    with pytest.raises(ProviderError, match="ended before"):
        Agent("a", model=Streamer([TextChunk("Hi")])).invoke("Go.")


def test_a_client_that_ignores_the_token_is_closed_on_cancel():
    closed = []

    def endless():
        try:
            while True:
                yield TextChunk("more")
        finally:
            closed.append(True)

    session = Agent("a", model=Streamer(endless())).session("Go.")
    texts = session.iter_text()
    next(texts)
    session.cancel()
    assert closed == [True]
