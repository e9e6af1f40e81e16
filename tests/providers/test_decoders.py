"""The quirks that the samples in wire/ do not show, the limits, and fuzzing."""

import itertools
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents_sync.errors import ProviderError
from agents_sync.events import Usage
from agents_sync.model import TextChunk
from agents_sync.providers.http import framing
from agents_sync.providers.openai import chat_decoder as openai_decoder
from tests.providers.frames import DECODERS, DONE, WIRE, decode, delta, lines, sse


def openai(*frames):
    return decode("openai", sse(*frames) + DONE)


def fragment(name=None, arguments=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def block(index, start, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *[{"type": "content_block_delta", "index": index, "delta": each} for each in deltas],
        {"type": "content_block_stop", "index": index},
    ]


def stop(reason, **usage):
    return [
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
        {"type": "message_stop"},
    ]


A, B = '{"a":1}', '{"b":2}'
CALLS = {
    "index from 1": ([fragment("f", "", index=1, id="x"), fragment(None, A, index=1)], [("f", A)]),
    "blank id and name": (
        [fragment("f", '{"a"', index=0, id="x"), fragment("", ":1}", index=0, id="")],
        [("f", A)],
    ),
    "interleaved": (
        [
            fragment("f", '{"a"', index=0, id="x"),
            fragment("g", '{"b"', index=1, id="y"),
            fragment(None, ":1}", index=0),
            fragment(None, ":2}", index=1),
        ],
        [("f", A), ("g", B)],
    ),
    "interleaved by id alone": (
        [fragment("f", "", id="x"), fragment("g", B, id="y"), fragment(None, A, id="x")],
        [("f", A), ("g", B)],
    ),
    "no id or index": ([fragment("f", A), fragment("f", B)], [("f", A), ("f", B)]),
    "no id or index, in pieces": (
        [fragment("f"), fragment(None, A), fragment("f"), fragment(None, B)],
        [("f", A), ("f", B)],
    ),
    "no id, one index": (
        [fragment("f", index=0), fragment("g", index=0)],
        [("f", "{}"), ("g", "{}")],
    ),
    "one id": (
        [fragment("f", A, index=0, id="x"), fragment("f", A, index=1, id="x")],
        [("f", A), ("f", A)],
    ),
    "a new id for each piece": (
        [fragment("f", '{"a"', index=0, id="x"), fragment(None, ":1}", index=0, id="y")],
        [("f", A)],
    ),
    "sent twice": ([fragment("f", A, index=0, id="x")] * 2, [("f", A)]),
    "name repeated at the end": ([fragment("f", A, index=0), fragment("f", index=0)], [("f", A)]),
    "braces in a string": (
        [fragment("f", '{"a":"}', index=0), fragment("f", '{"}', index=0)],
        [("f", '{"a":"}{"}')],
    ),
    "name last": ([fragment(None, A, index=0, id="x"), fragment("f", index=0)], [("f", A)]),
    "no name": ([fragment(None, A, index=0)], [("", A)]),
    "an object": ([fragment("f", {"a": 1})], [("f", '{"a": 1}')]),
    "invalid JSON is not repaired": ([fragment("f", '{"a": "12')], [("f", '{"a": "12')]),
    "legacy": ([delta("function_call", function_call={"name": "f", "arguments": A})], [("f", A)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_call_fragments(name):
    frames, expected = CALLS[name]
    reply = openai(*frames)
    assert [(call.name, call.arguments) for call in reply.message.tool_calls] == expected
    assert reply.finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("wire", "reason"),
    [("length", "length"), ("content_filter", "content_filter"), ("eos", "stop"), (None, "stop")],
)
def test_finish_reasons(wire, reason):
    assert openai(delta(content="a"), delta(wire), {"choices": [{}]}).finish_reason == reason


def test_a_finish_reason_stands_for_the_end_marker():
    assert decode("openai", sse(delta("stop", content="a"))).message.text == "a"


def test_a_refusal_is_text():
    reply = openai(delta(refusal="No."), delta("stop"))
    assert (reply.message.text, reply.finish_reason) == ("No.", "refusal")


def test_usage_is_the_last_that_is_not_null():
    def counted(n):
        return delta(content="a") | {"usage": n and {"prompt_tokens": 4, "completion_tokens": n}}

    assert openai(counted(1), counted(2), counted(None)).usage == Usage(4, 2)
    assert openai(counted(None)).usage is None


def test_usage_of_groq_and_deepseek():
    usage = {
        "prompt_cache_hit_tokens": 3,
        "prompt_cache_miss_tokens": 4,
        "completion_tokens": 9,
        "completion_tokens_details": {"reasoning_tokens": 2},
    }
    assert openai(delta("stop") | {"x_groq": {"usage": usage}}).usage == Usage(7, 9, 3, 2)


@pytest.mark.parametrize(
    ("protocol", "body", "quote", "retryable"),
    [
        ("openai", sse(delta("stop"), {"error": {"message": "late", "code": 502}}), "late", True),
        ("openai", sse(delta("error")) + DONE, "error", True),
        ("openai", sse({"choices": [{"error": {"message": "inner"}}]}), "inner", False),
        ("openai", b'event: error\ndata: {"code":"tool_use_failed"}\n\n', "tool_use_failed", True),
        ("openai", b"event: error\ndata: plain\n\n", "plain", False),
        ("openai", b'error: {"message":"no slot"}\n\n' + DONE, "no slot", False),
        ("openai", b'[{"error": {"message": "wrapped"}}]', "wrapped", False),
        ("openai", b'{"object":"error","message":{"detail":[1,2]}}', "[1, 2]", False),
        ("openai", DONE, "no reply", False),
        ("openai", b"", "", True),
        ("openai", sse(delta(content="a"))[:-9], "", True),
        ("openai", b"Welcome to my server", "Welcome", False),
        ("openai", sse(delta(content=5)), "int in place of a string", False),
        ("anthropic", sse({"type": "error", "error": {"type": "overloaded_error"}}), "", True),
        ("anthropic", sse(*stop("schema_enforcement_failed")), "schema", True),
        ("ollama", lines({"message": {"content": "a"}}), "", True),
    ],
)
def test_failures(protocol, body, quote, retryable):
    with pytest.raises(ProviderError) as caught:
        decode(protocol, body)
    assert quote in caught.value.quote
    assert caught.value.retryable is retryable


def test_odd_but_valid_events():
    body = b'data:\n\nevent: ping\ndata: alive\n\nid: 1\ndata:{"choices":\ndata: [{"delta":'
    body += '{"content":"a\u2028\x85 error: b"}}]}\n\n'.encode()
    assert decode("openai", body + DONE).message.text == "a\u2028\x85 error: b"


@pytest.mark.parametrize(
    ("sent", "text"),
    [
        (["a\ud83e", "\udd89b"], "a🦉b"),
        (["a\ud83eb", "\udd89"], "a\ufffdb\ufffd"),
        (["\\ud83e🦉\udd89"], "\\ud83e🦉\ufffd"),
    ],
)
def test_surrogates(sent, text):
    assert openai(*[delta(content=each) for each in sent]).message.text == text


def test_bytes_that_are_not_utf8():
    assert decode("ollama", b'{"message":{"content":"\xff"},"done":true}').message.text == "\ufffd"


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_a_token_does_not_wait_for_the_next_read(ending):
    def reads():
        yield from [bytes([byte]) for byte in sse(delta(content="a")).replace(b"\n", ending)]
        raise AssertionError("read too far")

    assert next(DECODERS["openai"]().decode(reads())) == TextChunk("a")


@pytest.mark.parametrize(
    ("wire", "reason"),
    [
        ("stop_sequence", "stop"),
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("refusal", "refusal"),
        ("pause_turn", "pause"),
    ],
)
def test_anthropic_stop_reasons(wire, reason):
    assert decode("anthropic", sse(*stop(wire)) + DONE).finish_reason == reason


def test_anthropic_keeps_what_only_the_start_says():
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 5}}}
    call = block(0, {"type": "tool_use", "id": "x", "name": "f", "input": {"a": 1}})
    text = block(1, {"type": "text", "text": "a"}, {"type": "citations_delta", "citation": {}})
    end = stop("tool_use", input_tokens=None, cache_read_input_tokens=2, output_tokens=3)
    reply = decode("anthropic", sse(start, *call, *text, *end))
    assert reply.message.tool_calls[0].arguments == '{"a": 1}'
    assert (reply.message.text, reply.usage) == ("a", Usage(7, 3, 2))


def test_anthropic_whole_reply_with_null_content():
    reply = decode("anthropic", b'{"type":"message","content":null,"stop_reason":"max_tokens"}')
    assert (reply.message.content, reply.finish_reason) == ((), "length")


def test_ollama_last_line_holds_content_and_may_lack_done():
    message = {"content": "a", "thinking": "t", "tool_calls": [{"function": {"name": "f"}}]}
    last = {"message": message, "done_reason": "length", "eval_count": 2}
    for body in (lines(last), json.dumps(last, indent=1).encode()):
        reply = decode("ollama", body)
        assert (reply.message.text, reply.message.thinking) == ("a", "t")
        assert reply.message.tool_calls[0].arguments == "{}"
        assert (reply.usage, reply.finish_reason) == (Usage(0, 2), "length")


@pytest.mark.parametrize("start", [b"", b"data: ", b"{", b"{}\n", b": hello\n"])
@pytest.mark.parametrize("filler", [b"x", b" ", b"data: x\n"])
def test_an_endless_event_is_refused(protocol, start, filler):
    reads = itertools.chain([start], itertools.repeat(filler * 8192))
    json_line = protocol == "ollama" and start.startswith(b"{") and b"\n" in filler
    with pytest.raises(ProviderError, match="malformed" if json_line else "limit of 16 MiB"):
        list(DECODERS[protocol]().decode(reads))


def test_an_endless_reply_is_refused(monkeypatch):
    monkeypatch.setattr(framing, "MAX_REPLY_BYTES", 2**20)
    reads = itertools.repeat(b": " + b"x" * 60000 + b"\n\n")
    with pytest.raises(ProviderError, match="reply over the limit of 1 MiB"):
        list(DECODERS["openai"]().decode(reads))


def test_nesting_is_limited():
    def nested(levels):
        return b'{"done":true,"x":' + b"[" * levels + b"]" * levels + b"}"

    assert decode("ollama", nested(framing.MAX_NESTING - 1)).finish_reason == "stop"
    with pytest.raises(ProviderError, match="limit of 200 levels"):
        decode("ollama", nested(framing.MAX_NESTING + 1))


def test_growing_arguments_are_not_parsed_again_and_again(monkeypatch):
    parsed = []
    monkeypatch.setattr(openai_decoder, "arguments_object", parsed.append)
    reply = openai(fragment("f", '{"a":"}'), *[fragment("f", "{}")] * 1000)
    assert len(reply.message.tool_calls) == 1
    assert len(parsed) < 10


def samples(protocol):
    """The frames of every sample for a protocol."""
    return [
        [json.loads(line[line.index("{") :]) for line in case["body"].split("\n") if "{" in line]
        for case in WIRE.values()
        if case["provider"] == protocol
    ]


KEYS = st.sampled_from(
    """type index id name text content thinking message delta choices tool_calls function arguments
    input error usage done data signature reasoning reasoning_details extra_content x_groq refusal
    tool_use message_stop input_json_delta item item_id output output_index response status phase
    summary call_id function_call commentary response.output_text.delta""".split()  # noqa: SIM905
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | KEYS | st.text("{}\ud83e\udd89 a"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from containers(child)


@pytest.mark.parametrize("name", DECODERS)
@settings(max_examples=200)
@given(data=st.data())
def test_mutated_frames_give_chunks_or_a_provider_error(name, data):
    frames = data.draw(st.sampled_from(samples(name)))
    frames = json.loads(json.dumps(frames))
    for _ in range(data.draw(st.integers(1, 3))):
        target = data.draw(st.sampled_from(list(containers(frames))))
        if isinstance(target, list):
            target.insert(data.draw(st.integers(0, len(target))), data.draw(JSON))
        else:
            target[data.draw(st.sampled_from([*target, "type"]) | KEYS)] = data.draw(JSON)
    with suppress(ProviderError):
        decode(name, lines(*frames) if name == "ollama" else sse(*frames) + DONE)


@settings(max_examples=300)
@given(st.sampled_from(list(WIRE)), st.integers(0, 1500), st.integers(0, 40), st.binary())
def test_mutated_bytes_give_chunks_or_a_provider_error(name, at, removed, added):
    body = WIRE[name]["body"].encode()
    for protocol, sent in itertools.product(
        DECODERS, (added, body[:at] + added + body[at + removed :])
    ):
        with suppress(ProviderError):
            decode(protocol, sent, 37)


@settings(max_examples=200)
@given(
    st.lists(
        st.builds(
            fragment,
            st.sampled_from([None, "", "f", "g"]),
            st.sampled_from([None, "", " ", A, "{", "}"]),
            index=st.sampled_from([None, 0, 1]),
            id=st.sampled_from([None, "", "x", "y"]),
        ),
        min_size=1,
    )
)
def test_any_fragments_give_well_formed_calls(frames):
    reply = openai(*frames)
    assert (reply.finish_reason == "tool_calls") == bool(reply.message.tool_calls)
