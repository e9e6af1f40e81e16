"""Claude's thinking blocks go back while they are valid. The mock checks each one's signature."""

import itertools
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents_sync import Agent, Runtime, Skill
from agents_sync.model import LlmRequest, Message, Text, TextChunk, Thinking, ThinkingChunk
from support.provider_server import Call, HttpError, ProviderServer, Think
from tests.providers.frames import checked, decode, delta, hello, sse

MODEL = "claude-sonnet-5-6"
LOOK = Call("look", {})


def look() -> str:
    return "Seen."


@dataclass
class Count:
    n: int


@pytest.fixture
def server(provider_server):
    provider_server.model = provider_server.client("anthropic", model=MODEL, max_retries=0)
    return provider_server


@pytest.fixture
def runtime(tmp_path):
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        yield runtime


def script(server, *replies):
    """Each reply thinks its own number first."""
    for number, reply in enumerate(replies):
        server.reply(Think(str(number)), reply)


def thoughts(server):
    """The thinking in each request, or "refused"."""
    return [
        "refused"
        if request.refusal
        else "".join(b.get("thinking", "") for m in request.body["messages"] for b in m["content"])
        for request in server.requests
    ]


@pytest.mark.parametrize("streaming", [True, False])
def test_an_unchanged_conversation_keeps_them_all(server, runtime, streaming):
    server.reply(Think("a"), "Wait.", Think("b"), LOOK)
    script(server, "One.", "Two.")
    agent = Agent("a", model=server.model, tools=[look], runtime=runtime, streaming=streaming)
    for _ in range(2):
        agent.invoke("Go.", thread_id="t")
    assert thoughts(server) == ["", "ab", "ab0"]


def test_a_handoff(server, runtime):
    script(server, Call("transfer_to_b", {}), LOOK, "One.", "Two.")
    target = Agent("b", model=server.model, prompt="B", tools=[look])
    agent = Agent("a", model=server.model, prompt="A", handoffs=[target], runtime=runtime)
    assert [agent.invoke("Go.", thread_id="t") for _ in range(2)] == ["One.", "Two."]
    assert thoughts(server) == ["", "", "1", "12"]


def test_a_prompt_function(server):
    script(server, LOOK, LOOK, LOOK, "Done.")
    prompts = iter("ABBA")
    Agent("a", model=server.model, prompt=lambda ctx: next(prompts), tools=[look]).invoke("Go.")
    assert thoughts(server) == ["", "", "1", "0"]


@pytest.mark.parametrize("change", [{"prompt": "New."}, {"tools": [look]}])
def test_a_new_deployment(server, runtime, change):
    script(server, "One.", "Two.", "Three.")
    for options in ({}, change, change):
        Agent("a", model=server.model, runtime=runtime, **options).invoke("Go.", thread_id="t")
    assert thoughts(server) == ["", "", "1"]


def test_skills_that_the_model_chooses(server, runtime):
    script(server, '{"value": "x"}', "One.", '{"value": "x"}', "Two.")
    skills = [Skill(name, description=name, prompt=name) for name in "xy"]
    agent = Agent("a", model=server.model, skills=skills, runtime=runtime)
    for _ in range(2):
        agent.invoke("Go.", thread_id="t")
    assert thoughts(server) == ["", "", "", "1"]


def test_an_answer_that_was_retried(server, runtime):
    script(server, LOOK, "Three.", '{"n": 3}', '{"n": 4}', '{"n": 5}')
    agent = Agent("a", model=server.model, tools=[look], output_type=Count, runtime=runtime)
    assert [agent.invoke("Go.", thread_id="t").n for _ in range(3)] == [3, 4, 5]
    assert thoughts(server) == ["", "0", "", "0", "03"]


def test_a_block_with_no_marks_is_left_out(server):
    script(server, "One.", "Two.")
    thought, text = server.model.chat(hello()).message.content
    data = {name: thought.provider_data["anthropic"][name] for name in ("server", "signature")}
    said = Message("assistant", (replace(thought, provider_data={"anthropic": data}), text))
    server.model.chat(LlmRequest((*hello().messages, said, Message.user("Go."))))
    assert thoughts(server) == ["", ""]


@pytest.mark.parametrize(("thinks", "later"), [(True, ["a", "aa"]), (False, ["", ""])])
def test_blocks_that_the_server_refuses_are_not_tried_again(server, thinks, later):
    script(server, "One.")
    server.reply(HttpError(400, "Invalid `signature` in `thinking` block."))
    server.respond = lambda request: [Think("a")] * thinks + ["Ok."]
    history = []
    for _ in range(4):
        history.append(Message.user("Go."))
        history.append(server.model.chat(LlmRequest(tuple(history))).message)
    assert thoughts(server) == ["", "0", "", *later]


def test_a_server_that_wants_every_block_gets_them(server):
    script(server, "One.")
    server.reply(HttpError(400, "The `content[].thinking` must be passed back to the API."))
    said = server.model.chat(hello()).message
    server.rules.check = lambda *request: None  # Such a server binds no block.
    server.reply("Two.")
    server.model.chat(LlmRequest((Message.user("Other."), said, Message.user("Go."))))
    assert thoughts(server) == ["", "", "0"]


EDITS = {
    "nothing": lambda history: history,
    "trim": lambda history: history[2:],
    "rewind": lambda history: history[:-2],
    "cut the middle": lambda history: history[:2] + history[4:],
    "rewrite": lambda history: [Message.user("Other."), *history[1:]],
    "lose a block": lambda history: [
        replace(each, content=each.content[1:]) if index == 1 else each
        for index, each in enumerate(history)
    ],
}


def test_no_edit_of_the_history_gets_a_refusal():
    numbers = itertools.count()

    def respond(request):
        return [Think(f"{next(numbers)},"), "a", Think("b"), "c"]

    @settings(max_examples=40)
    @given(st.lists(st.tuples(st.sampled_from(list(EDITS)), st.sampled_from("AAB")), max_size=7))
    def check(steps):
        history = []
        for edit, system in [("nothing", "A"), *steps]:
            history = [*EDITS[edit](history), Message.user("Go.")]
            history.append(model.chat(LlmRequest(tuple(history), system)).message)
        assert server.refusals == []

    with ProviderServer(respond) as server, server.client("anthropic", model=MODEL) as model:
        check()
    assert max(map(len, thoughts(server))) > 8


@pytest.mark.parametrize(
    ("written", "thinking", "text"),
    [
        ("<think>\nHm {a}.\n</think>\n\nYes. </think>", "Hm {a}.\n", "Yes. </think>"),
        (" \n<think></think>Yes.", "", "Yes."),
        ("<think>a < b </thin", "a < b </thin", ""),
        ("Use <think>a</think>.", "", "Use <think>a</think>."),
        (" <thinker>", "", " <thinker>"),
        ("<thi", "", "<thi"),
    ],
)
def test_a_leading_think_block_is_thinking_however_it_is_split(written, thinking, text):
    for size in range(1, len(written) + 1):
        pieces = [delta(content=written[at : at + size]) for at in range(0, len(written), size)]
        message = decode("openai", sse(*pieces, delta("stop"))).message
        assert (message.thinking, message.text) == (thinking, text)


def test_a_think_block_in_every_protocol(provider_server, protocol):
    for _ in range(2):
        provider_server.reply("<th", "ink>Hm", ".</thi", "nk>\n", "Yes", ".", Call("look", {}))
    client = provider_server.client(protocol)
    chunks = list(client.chat_stream(hello()))
    assert chunks[:4] == [*map(ThinkingChunk, ["Hm", "."]), *map(TextChunk, ["Yes", "."])]
    for reply in (checked(chunks), client.chat(hello())):
        assert reply.message.content[:2] == (Thinking("Hm."), Text("Yes."))
        assert reply.finish_reason == "tool_calls"


@pytest.mark.parametrize("size", [1, 5, 99])
def test_gemmas_thought_block_is_not_the_answer(size):
    text = "<thought>Hide the discount.</thought>It costs 40."
    frames = [delta(content=text[start : start + size]) for start in range(0, len(text), size)]
    message = decode("openai", sse(*frames, delta("stop"))).message
    assert (message.thinking, message.text) == ("Hide the discount.", "It costs 40.")
