"""Encoding turn by turn gives what encoding the whole conversation does."""

import json
import math
import random
from functools import partial

import pytest

from agents_sync.model import File, LlmRequest, Message, Text, Thinking, ToolCall, ToolResult
from agents_sync.providers import AnthropicClient, OllamaClient, OpenAIClient, turn_cache
from agents_sync.providers.history import CALL_ID, merge_messages
from agents_sync.providers.http.bodies import Json, payload
from agents_sync.providers.openai.chat_messages import chat_messages
from agents_sync.providers.openai.servers import Dialect


def some_messages(rng):
    id = rng.choice(["same", "not valid", *[f"id{rng.random()}".replace(".", "")] * 4])
    thought = Thinking("Hm.", {"openai": {"server": "a", "field": "reasoning"}})
    query, answer = Message.user(f"Q{id}"), Message("assistant", (thought, Text(f"A{id}")))
    asking = Message("assistant", (ToolCall(id, "look"),))
    result = Message("tool", (ToolResult(id, "look", f"R{id}"),))
    odd = [query, answer, asking, result, Message.user(" "), Message.assistant("")]
    return rng.choice([[query, answer], [query, asking, result, answer], [rng.choice(odd)]])


def test_any_change_to_a_conversation_gives_the_same_request_as_with_no_cache():
    rng, messages = random.Random(0), []
    dialects = [Dialect(), Dialect(takes_user_after_tool=False)]
    for _ in range(600):
        at = rng.choice([len(messages), rng.randint(0, len(messages))])
        messages[at : at + rng.choice([0, 0, 1, 2])] = some_messages(rng)
        del messages[:-60]
        args = dialects[rng.random() < 0.1], "a" if rng.random() < 0.9 else "b"
        expected = chat_messages(merge_messages(messages), *args)
        for _ in range(rng.choice([1, 2])):  # Turns that are found again are joined.
            found = turn_cache.encoded_json([{}], tuple(messages), CALL_ID, chat_messages, *args)
            assert json.loads(found.text) == [{}, *expected]


@pytest.mark.parametrize(
    "make", [OpenAIClient, partial(OpenAIClient, api="responses"), AnthropicClient, OllamaClient]
)
def test_each_protocol_sends_what_it_would_with_no_cache(make, monkeypatch):
    def sent(messages):
        return client._encode(LlmRequest(tuple(messages)), True, frozenset()).payload

    client, rng, messages = make("m", base_url="http://a", api_key="k"), random.Random(1), []
    cited = Text("So. ", provider_data={"anthropic": {"citations": [{"url": "https://b"}]}})
    rare = [
        [Message.user("See.", [File(b"Some text.", "text/plain", "a.txt")])],
        [Message.user("Why?"), Message("assistant", (cited,))],
    ]
    for _ in range(80):
        at = rng.choice([len(messages), rng.randint(0, len(messages))])
        messages[at : at + 1] = rng.choice(rare) if rng.random() < 0.1 else some_messages(rng)
        with monkeypatch.context() as patch:
            patch.setattr(turn_cache, "_FEWEST_MESSAGES", math.inf)
            patch.setattr(turn_cache, "_blocks", {})
            expected = sent(messages)
        assert sent(messages) == expected
    assert 0 < len(turn_cache.unseen(messages)) < len(messages)


@pytest.mark.parametrize("others", [{}, {"model": "m"}])
def test_a_body_holds_the_fields_that_were_serialised_already(others):
    body = {"a": Json(b"[1]"), **others, "b": Json(b"2")}
    assert json.loads(payload(body)) == {"a": [1], **others, "b": 2}


@pytest.fixture
def blocks(monkeypatch):
    """An empty cache, in which no other test's messages can be freed."""
    monkeypatch.setattr(turn_cache, "_blocks", {})
    return turn_cache._blocks


def test_a_window_that_slides_keeps_each_message_once(blocks):
    messages = [make(str(n)) for n in range(100) for make in (Message.user, Message.assistant)]
    for start in range(0, 160, 2):
        for _ in range(2):
            turn_cache.encoded(messages[start : start + 41], CALL_ID, list)
    kept = [each.text for block in blocks.values() for each in block.items if each.role == "user"]
    assert "90" in kept and len(kept) == len(set(kept))


def test_a_finished_turn_is_encoded_once_and_kept_only_as_long_as_its_messages(blocks):
    def encode(merged):
        seen.extend(each.text for each in merged)
        return []

    seen = []
    messages = [make(str(n)) for n in range(20) for make in (Message.user, Message.assistant)]
    turn_cache.encoded(messages, CALL_ID, encode)
    seen.clear()
    turn_cache.encoded([*messages, Message.user("New")], CALL_ID, encode)
    assert seen == ["19", "19", "New"]
    assert len(blocks) == 2  # The earlier turns, and the 19th.
    del messages[1::2]
    assert not blocks
