"""No message can break a thread."""

import json
from dataclasses import asdict, dataclass, field

import pytest
from pydantic import BaseModel, Field

from agents_sync import (
    Agent,
    File,
    HistoryCompacted,
    InputError,
    Message,
    ProviderError,
    Runtime,
    tool,
)
from agents_sync.model import Text, Thinking, ToolCall, ToolResult
from agents_sync.store import MemoryStore, Write
from agents_sync.testing import ScriptedModel, call
from support.files import png
from support.provider_server import Call, Finish
from support.stored import echo, texts

pytest_plugins = ["support.stored"]

LOG = "a line of the log\n" * 20_000


@pytest.fixture
def small(provider_server, protocol):
    """An agent whose model has a window of 3,000 tokens."""
    provider_server.rules.window = 3000
    provider_server.respond = lambda request: ["Fine."]
    with Runtime("memory://") as runtime:
        tools = [tool(lambda: LOG, name="read_log")]
        yield Agent("ops", model=provider_server.client(protocol), tools=tools, runtime=runtime)


def last_sent(server):
    return json.dumps(server.requests[-1].body["messages"])


def test_a_huge_result_is_shortened_before_any_turn_is_left_out(small, provider_server):
    small.invoke("I am Ada.", thread_id="t")
    provider_server.reply(Call("read_log", {}))
    for query in ("Read the log.", "Thanks."):
        assert small.invoke(query, thread_id="t") == "Fine."
        assert "I am Ada." in last_sent(provider_server)
        assert "characters were left out" in last_sent(provider_server)
    assert LOG in texts(small.runtime.history("t"))
    events = [each for each in small.runtime.events("t") if isinstance(each, HistoryCompacted)]
    assert [(each.reason, each.left_out) for each in events] == [("overflow", 0)] * 2


def test_the_oldest_turns_are_left_out_when_the_history_overflows(small, provider_server):
    for number in range(8):
        assert small.invoke(f"Question {number}. " + "word " * 400, thread_id="t") == "Fine."
    sent = last_sent(provider_server)
    assert "Question 7." in sent and "Question 6." in sent and "Question 0." not in sent


def test_a_query_that_is_too_large_fails_only_its_own_turn(small, provider_server):
    small.invoke("I am Ada.", thread_id="t")
    with pytest.raises(ProviderError) as raised:
        small.invoke(LOG, thread_id="t")
    assert raised.value.kind == "context_overflow"
    assert len(provider_server.requests) <= 3
    count = len(provider_server.requests)
    assert small.invoke("Hi", thread_id="t") == "Fine."
    assert len(provider_server.requests) == count + 1
    assert "I am Ada." in last_sent(provider_server)
    assert [each.refused for each in small.runtime.history("t")] == [0, 0, 1, 0, 0]


def test_a_query_whose_reply_is_a_refusal_is_not_sent_again(small, provider_server, protocol):
    if protocol == "ollama":
        pytest.skip("Ollama's protocol has no refusals.")
    provider_server.reply("No.", Finish(refused=True))
    with pytest.raises(ProviderError):
        small.invoke("A forbidden topic.", thread_id="t")
    small.invoke("Hi", thread_id="t")
    assert "forbidden" not in last_sent(provider_server)


def filtering(error, *script):
    """A model that refuses any request with the word "poison" in it."""
    replies = list(script)

    def reply(request):
        if any("poison" in text for text in texts(request.messages)):
            return error
        return replies.pop(0) if replies else "Fine."

    return ScriptedModel(reply)


FILTERED = ProviderError("Filtered.", status=400, kind="content_filter")


def test_a_refused_result_is_replaced_by_a_note(runtime):
    model = filtering(FILTERED, call("fetch"))
    agent = Agent("a", model=model, tools=[tool(lambda: "poison", name="fetch")], runtime=runtime)
    with pytest.raises(ProviderError):
        agent.invoke("Fetch it.", thread_id="t")
    assert agent.invoke("Hi", thread_id="t") == "Fine."
    assert len(model.requests) == 3
    query, _, note, _ = texts(model.requests[-1].messages)
    assert (query, note.startswith("[The tool ran")) == ("Fetch it.", True)


def test_a_history_that_the_caller_keeps_has_the_mark_too():
    agent = Agent("a", model=filtering(FILTERED))
    session = agent.session("poison")
    with pytest.raises(ProviderError):
        session.result()
    agent.invoke("Hi", history=[each.to_dict() for each in session.messages])
    assert len(agent.model.requests) == 2


@pytest.mark.parametrize("error", [FILTERED, ProviderError("Bad image.", status=400)])
def test_a_query_that_no_provider_had_judged_does_not_break_later_turns(runtime, error):
    echo(runtime).invoke("I am Ada.", thread_id="t")
    with pytest.raises(ProviderError):
        down = ScriptedModel(ProviderError("Down.", status=500))
        Agent("a", model=down, runtime=runtime).invoke("poison", thread_id="t")
    agent = Agent("a", model=filtering(error), runtime=runtime)
    for query in ("Hi", "Again"):
        assert agent.invoke(query, thread_id="t") == "Fine."
    assert texts(agent.model.requests[-1].messages)[::2] == ["I am Ada.", "Hi", "Again"]


def test_a_refused_turn_can_be_recovered_with_another_model(runtime):
    with pytest.raises(ProviderError):
        Agent("echo", model=filtering(FILTERED), runtime=runtime).invoke("poison", thread_id="t")
    assert list(runtime.follow("t"))[-1].cause.kind == "content_filter"
    assert echo(runtime).recover("t") == "re: poison"
    assert not any(each.refused for each in runtime.history("t"))


@dataclass
class ReadAlias:
    size: int = field(metadata={"validation_alias": "litres"})


class WriteAlias(BaseModel):
    litres: int = Field(0, serialization_alias="size")


class Swapped(BaseModel):
    size: int = Field(validation_alias="litres", serialization_alias="volume")


@pytest.mark.parametrize("kind", [ReadAlias, WriteAlias, Swapped])
def test_an_alias_that_goes_one_way_is_stored(runtime, kind):
    agent = Agent("a", model=ScriptedModel(lambda r: '{"litres": 30}'), output_type=kind)
    answer, agent = agent.invoke("A crate."), agent.with_runtime(runtime)
    for _ in range(2):  # The second answer is read from the store.
        assert agent.invoke("A crate.", thread_id="t", request_id="r") == answer


IMAGE = File(png(), "image/png", "a.png")
MESSAGES = [
    Message("user", (Text("Look."), IMAGE), refused=True),
    Message("assistant", (Thinking("Hm.", {"p": {"s": 1}}), ToolCall("1", "look", "{}")), "a"),
    Message("tool", (ToolResult("1", "look", "Seen.", True, (IMAGE,)),)),
    Message("assistant", (Text("It is"),), stopped=True),
]


@pytest.mark.parametrize("message", MESSAGES)
def test_a_message_comes_back_from_its_dict(message):
    data = json.loads(json.dumps(message.to_dict()))
    for form in (data, asdict(message), {**data, "newer": 1}):
        assert (copy := Message.from_dict(form), copy.agent) == (message, message.agent)


def test_a_role_and_text_are_enough():
    assert Message.from_dict({"role": "user", "content": "Hi"}) == Message.user("Hi")


@pytest.mark.parametrize(
    "data",
    [
        {"role": "user"},
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"kind": "text", "text": 1}]},
        {"role": "user", "content": [{"kind": "video"}]},
        {"role": "user", "content": [{"kind": "file", "data": "*", "media_type": "image/png"}]},
        "Hi",
    ],
)
def test_what_is_not_a_message_is_refused(data):
    with pytest.raises(InputError):
        Message.from_dict(data)


def test_readers_ignore_fields_that_they_do_not_know():
    def extended(data):
        if isinstance(data, list):
            return list(map(extended, data))
        if isinstance(data, dict):
            return {**{key: extended(value) for key, value in data.items()}, "newer": 1}
        return data

    class Newer(MemoryStore):
        def commit(self, claim, write):
            def more(text):
                return json.dumps(extended(json.loads(text)))

            fields = {name: getattr(write, name) for name in Write.__dataclass_fields__}
            fields |= {
                "head": write.head and more(write.head),
                "events": [(seq, more(text)) for seq, text in write.events],
                "messages": list(map(more, write.messages)),
                "tasks": {key: more(text) for key, text in write.tasks.items()},
            }
            return super().commit(claim, Write(**fields))

    model = ScriptedModel(call("look"), ProviderError("Down."), "Seen.")
    with Runtime(Newer()) as runtime:
        echo(runtime).invoke("hi", thread_id="t")
        agent = Agent("a", model=model, tools=[tool(lambda: "x", name="look")], runtime=runtime)
        with pytest.raises(ProviderError):
            agent.invoke("Look.", thread_id="t")
        assert agent.recover("t") == "Seen."
        assert texts(runtime.history("t")) == ["hi", "re: hi", "Look.", "", "x", "Seen."]
        assert list(runtime.follow("t"))[-1].output == "Seen."


@pytest.mark.parametrize("place", ["query", "answer"])
def test_a_turn_that_ended_well_but_is_filtered_does_not_break_later_turns(runtime, place, caplog):
    """Code or another provider answered it, or the filter has changed since."""
    query, answer = ("poison", "Sorry.") if place == "query" else ("Hi", "poison")
    Agent("a", model=ScriptedModel(answer), runtime=runtime).invoke(query, thread_id="t")
    agent = Agent("a", model=filtering(FILTERED), runtime=runtime)
    for number in range(9):
        assert agent.invoke(f"Question {number}", thread_id="t") == "Fine."
    assert "Question 7" in texts(agent.model.requests[-1].messages)
    assert "leaves out" in caplog.text


def test_a_filtered_result_of_this_turn_does_not_cast_doubt_on_earlier_turns():
    model = filtering(FILTERED, call("fetch"))
    agent = Agent("a", model=model, tools=[tool(lambda: "poison", name="fetch")])
    with pytest.raises(ProviderError):
        agent.invoke("Fetch it.", history=[Message.user("Hi"), Message.assistant("Hello.")])
    assert len(model.requests) == 2


def test_a_tools_own_refusal_does_not_mark_the_results_beside_it(runtime):
    inner = Agent("inner", model=filtering(FILTERED))
    tools = [tool(lambda: "Paid.", name="pay"), tool(lambda: inner.invoke("poison"), name="ask")]
    model = ScriptedModel([call("pay"), call("ask")], "Yes.")
    agent = Agent("a", model=model, tools=tools, runtime=runtime)
    with pytest.raises(ProviderError):
        agent.invoke("Pay.", thread_id="t")
    agent.invoke("Did you pay?", thread_id="t")
    assert "Paid." in texts(model.requests[-1].messages)


def test_a_tools_huge_file_is_left_out_before_any_turn(small, provider_server):
    small.invoke("I am Ada.", thread_id="t")
    read = tool(lambda: File(LOG.encode(), "text/plain", "app.log"), name="read")
    provider_server.reply(Call("read", {}))
    agent = Agent("ops", model=small.model, tools=[read], runtime=small.runtime)
    assert agent.invoke("Read the log.", thread_id="t") == "Fine."
    assert "I am Ada." in last_sent(provider_server)
    assert "'app.log' was left out" in last_sent(provider_server)


def test_one_huge_turn_does_not_take_the_turns_before_it_along(small, provider_server):
    small.invoke("I am Ada.", thread_id="t")
    echo(small.runtime).invoke(LOG, thread_id="t")
    assert small.invoke("Who am I?", thread_id="t") == "Fine."
    assert "I am Ada." in last_sent(provider_server)
