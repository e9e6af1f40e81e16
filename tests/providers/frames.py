"""Bodies to decode, and the rules that every stream of chunks must keep."""

import json
from pathlib import Path

from agents_sync.model import (
    ArgumentsChunk,
    CallFinishedChunk,
    CallStartedChunk,
    EndChunk,
    LlmRequest,
    Message,
    TextChunk,
    ThinkingChunk,
)
from agents_sync.model.chunks import from_chunks
from agents_sync.providers.anthropic.decoder import AnthropicDecoder
from agents_sync.providers.ollama import OllamaDecoder
from agents_sync.providers.openai.chat_decoder import OpenAIDecoder
from agents_sync.providers.openai.responses_decoder import ResponsesDecoder

DECODERS = {
    "openai": OpenAIDecoder,
    "openai-responses": ResponsesDecoder,
    "anthropic": AnthropicDecoder,
    "ollama": OllamaDecoder,
}
WIRE = {
    path.stem: json.loads(path.read_bytes())
    for path in sorted(Path(__file__).with_name("wire").glob("*.json"))
}
DONE = b"data: [DONE]\n\n"


def hello(**fields):
    return LlmRequest((Message.user("Hello"),), **fields)


def sse(*frames):
    return b"".join(f"data: {json.dumps(frame)}\n\n".encode() for frame in frames)


def lines(*frames):
    return b"".join(f"{json.dumps(frame)}\n".encode() for frame in frames)


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def pieces(body, size):
    return [body[start : start + size] for start in range(0, len(body), size)]


def decode(protocol, body, size=65536):
    return checked(DECODERS[protocol]("host").decode(pieces(body, size)))


def checked(stream):
    """The reply that a stream adds up to, once it has been held to the rules."""
    chunks = list(stream)
    assert [type(chunk) for chunk in chunks].count(EndChunk) == 1
    reply = from_chunks(chunks)
    said = {TextChunk: [], ThinkingChunk: []}
    names, arguments, finished = {}, {}, {}
    for chunk in chunks:
        match chunk:
            case TextChunk(text) | ThinkingChunk(text):
                assert text.encode()
                said[type(chunk)].append(text)
            case CallStartedChunk(call_id, name):
                assert call_id.encode()
                assert call_id not in names
                names[call_id], arguments[call_id] = name, []
            case ArgumentsChunk(call_id, text):
                assert text.encode()
                assert call_id not in finished
                arguments[call_id].append(text)
            case CallFinishedChunk(call):
                assert call.id not in finished
                assert arguments[call.id]
                assert (call.name, call.arguments) == (names[call.id], "".join(arguments[call.id]))
                finished[call.id] = call
    assert finished.keys() == names.keys()
    assert {call.id: call for call in reply.message.tool_calls} == finished
    assert reply.message.text == "".join(said[TextChunk])
    assert reply.message.thinking == "".join(said[ThinkingChunk])
    return reply
