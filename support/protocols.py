"""One provider-neutral reply, written as OpenAI, Anthropic or Ollama would. No I/O.

A writer is given the reply's parts in order. `start`, `write` and `end` each yield frames of
the stream, and `whole` is the body for a request that did not ask for a stream.
"""

import json
import os
from dataclasses import dataclass


@dataclass
class Think:
    """A piece of the model's reasoning."""

    text: str


class Call:
    """A tool call. Its arguments are a dict, or fragments of JSON text."""

    def __init__(self, name, *fragments, id=None):
        self.name = name
        self.fragments = [f if isinstance(f, str) else json.dumps(f) for f in fragments]
        self.arguments = "".join(self.fragments) or "{}"
        self.id = id


@dataclass
class Finish:
    """The usage to report, and whether the token limit cut the reply."""

    input_tokens: int = 10
    output_tokens: int = 5
    length: bool = False


def dump(value):
    return json.dumps(value, ensure_ascii=False).encode()


class Writer:
    content_type = "text/event-stream"

    def __init__(self, model):
        self.model = model
        self.finish = Finish()
        self.text, self.thinking, self.calls = [], [], []

    def start(self):
        return ()

    def write(self, part):
        match part:
            case str():
                self.text.append(part)
                return self.write_text(part)
            case Think(text):
                self.thinking.append(text)
                return self.write_thinking(text)
            case Call():
                call = Call(part.name, *part.fragments, id=part.id or f"call_{os.urandom(4).hex()}")
                self.calls.append(call)
                return self.write_call(call)
            case Finish():
                self.finish = part
                return ()
        raise TypeError(f"{part!r} is not a step of a reply.")

    def reason(self, stop, calls, length):
        return length if self.finish.length else calls if self.calls else stop


class OpenAI(Writer):
    def frame(self, **fields):
        chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "model": self.model}
        return b"data: %s\n\n" % dump(chunk | fields)

    def delta(self, finish_reason=None, **delta):
        return self.frame(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def call(self, call, arguments):
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def usage(self):
        read, written = self.finish.input_tokens, self.finish.output_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def start(self):
        yield self.delta(role="assistant", content="")

    def write_text(self, text):
        yield self.delta(content=text)

    def write_thinking(self, text):
        yield self.delta(reasoning_content=text)

    def write_call(self, call):
        index = len(self.calls) - 1
        yield self.delta(tool_calls=[{"index": index, **self.call(call, "")}])
        for fragment in call.fragments:
            yield self.delta(tool_calls=[{"index": index, "function": {"arguments": fragment}}])

    def end(self):
        yield self.delta(self.reason("stop", "tool_calls", "length"))
        yield self.frame(choices=[], usage=self.usage())
        yield b"data: [DONE]\n\n"

    def whole(self):
        message = {"role": "assistant", "content": "".join(self.text) or None}
        if self.thinking:
            message["reasoning_content"] = "".join(self.thinking)
        if self.calls:
            message["tool_calls"] = [self.call(call, call.arguments) for call in self.calls]
        reason = self.reason("stop", "tool_calls", "length")
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return {"model": self.model, "choices": [choice], "usage": self.usage()}

    def error(self, message):
        return {"error": {"message": message, "type": "api_error"}}


class Anthropic(Writer):
    index = -1
    block = None  # The type of the open content block.

    def frame(self, type, **fields):
        return b"event: %s\ndata: %s\n\n" % (type.encode(), dump({"type": type, **fields}))

    def delta(self, type, **fields):
        return self.frame("content_block_delta", index=self.index, delta={"type": type, **fields})

    def open(self, type, **fields):
        yield from self.close()
        self.index += 1
        self.block = type
        block = {"type": type, **fields}
        yield self.frame("content_block_start", index=self.index, content_block=block)

    def close(self):
        if self.block == "thinking":
            yield self.delta("signature_delta", signature="signed")
        if self.block:
            yield self.frame("content_block_stop", index=self.index)

    def message(self, content, stop_reason):
        usage = {
            "input_tokens": self.finish.input_tokens,
            "output_tokens": self.finish.output_tokens,
        }
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": content, "stop_reason": stop_reason, "usage": usage}

    def start(self):
        yield self.frame("message_start", message=self.message([], None))

    def write_text(self, text):
        if self.block != "text":
            yield from self.open("text", text="")
        yield self.delta("text_delta", text=text)

    def write_thinking(self, text):
        if self.block != "thinking":
            yield from self.open("thinking", thinking="", signature="")
        yield self.delta("thinking_delta", thinking=text)

    def write_call(self, call):
        yield from self.open("tool_use", id=call.id, name=call.name, input={})
        for fragment in call.fragments:
            yield self.delta("input_json_delta", partial_json=fragment)

    def end(self):
        yield from self.close()
        delta = {"stop_reason": self.reason("end_turn", "tool_use", "max_tokens")}
        yield self.frame("message_delta", delta=delta, usage=self.message([], None)["usage"])
        yield self.frame("message_stop")

    def whole(self):
        content = []
        if thinking := "".join(self.thinking):
            content.append({"type": "thinking", "thinking": thinking, "signature": "signed"})
        if text := "".join(self.text):
            content.append({"type": "text", "text": text})
        content += [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": json.loads(c.arguments)}
            for c in self.calls
        ]
        return self.message(content, self.reason("end_turn", "tool_use", "max_tokens"))

    def error(self, message):
        return {"type": "error", "error": {"type": "api_error", "message": message}}


class Ollama(Writer):
    content_type = "application/x-ndjson"

    def line(self, content="", **fields):
        message = {"role": "assistant", "content": content, **fields}
        return {"model": self.model, "message": message, "done": False}

    def call(self, call):
        function = {"name": call.name, "arguments": json.loads(call.arguments)}
        return {"id": call.id, "function": function}

    def totals(self):
        return {
            "done": True,
            "done_reason": self.reason("stop", "stop", "length"),
            "prompt_eval_count": self.finish.input_tokens,
            "eval_count": self.finish.output_tokens,
        }

    def write_text(self, text):
        yield dump(self.line(text)) + b"\n"

    def write_thinking(self, text):
        yield dump(self.line(thinking=text)) + b"\n"

    def write_call(self, call):
        yield dump(self.line(tool_calls=[self.call(call)])) + b"\n"

    def end(self):
        yield dump(self.line() | self.totals()) + b"\n"

    def whole(self):
        fields = {"thinking": "".join(self.thinking), "tool_calls": [*map(self.call, self.calls)]}
        present = {name: value for name, value in fields.items() if value}
        return self.line("".join(self.text), **present) | self.totals()

    def error(self, message):
        return {"error": message}


WRITERS = {"openai": OpenAI, "anthropic": Anthropic, "ollama": Ollama}
