"""One provider-neutral reply, written in each of the four protocols. No I/O.

A writer is given the reply's parts in order. `start`, `write` and `end` each yield frames of
the stream, and `whole` is the body for a request that did not ask for a stream.
"""

import hashlib
import itertools
import json
import os
import re
from contextlib import suppress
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
class Search:
    """The provider's own web search, which finds `urls` or fails with `error`.

    For Claude, `part` is "use" for a reply that ends before the result, and "result" for the next.
    """

    query: str
    urls: tuple[str, ...] = ("https://example.com/a",)
    error: str = ""
    part: str = "both"

    @property
    def id(self):
        return f"srvtoolu_{digest(self.query)}"


@dataclass
class Cite:
    """A piece of text that cites a page."""

    text: str
    url: str = "https://example.com/a"


@dataclass
class Finish:
    """The usage to report, and whether the token limit or a refusal ended the reply."""

    input_tokens: int = 10
    output_tokens: int = 5
    length: bool = False
    refused: bool = False
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0


def parsed(text):
    """JSON whose fractions are marked strings, which `dump` writes back digit for digit."""
    return json.loads(text, parse_float=lambda digits: f"@number {digits}")


def dump(value):
    return re.sub(r'"@number ([-+.\deE]+)"', r"\1", json.dumps(value, ensure_ascii=False)).encode()


def digest(*values):
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


def signature(body, before, thinking):
    """Claude's: it covers the prompt, the tools and each `(role, block)` before the thinking."""
    return digest(body.get("system"), body.get("tools"), before, thinking)


def blocks_of(messages):
    """The `(role, block)` pairs of Anthropic's messages. Cache marks are not part of a block."""
    for message in messages:
        content = message["content"]
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            yield message["role"], sorted(i for i in block.items() if i[0] != "cache_control")


class Writer:
    """`body` is the request. Ids and signatures depend on it alone, so that a rerun is equal."""

    content_type = "text/event-stream"

    def __init__(self, model, body=None):
        self.model = model
        self.body = body or {}
        self.finish = Finish()
        self.text, self.thinking, self.calls = [], [], []
        self.searches = 0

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
            case Search():
                self.searches += part.part != "use" and not part.error
                return self.write_search(part)
            case Cite():
                self.text.append(part.text)
                return self.write_citation(part)
            case Finish():
                self.finish = part
                return ()
        raise TypeError(f"{part!r} is not a step of a reply.")

    def cache_usage(self):
        read, written = self.finish.cached_tokens, self.finish.cache_write_tokens
        return {"cached_tokens": read, "cache_write_tokens": written}

    def reason(self, stop, calls, length, refused):
        if self.finish.refused:
            return refused
        return length if self.finish.length else calls if self.calls else stop


class OpenAI(Writer):
    def frame(self, **fields):
        chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1}
        return b"data: %s\n\n" % dump(chunk | {"model": self.model} | fields)

    def delta(self, finish_reason=None, **delta):
        return self.frame(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def call(self, call, arguments):
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def usage(self):
        read, written = self.finish.input_tokens, self.finish.output_tokens
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": self.cache_usage(),
            "completion_tokens_details": {"reasoning_tokens": self.finish.reasoning_tokens},
        }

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
        yield self.delta(self.reason("stop", "tool_calls", "length", "content_filter"))
        yield self.frame(choices=[], usage=self.usage())
        yield b"data: [DONE]\n\n"

    def whole(self):
        message = {"role": "assistant", "content": "".join(self.text) or None}
        if self.thinking:
            message["reasoning_content"] = "".join(self.thinking)
        if self.calls:
            message["tool_calls"] = [self.call(call, call.arguments) for call in self.calls]
        reason = self.reason("stop", "tool_calls", "length", "content_filter")
        choice = {"index": 0, "message": message, "finish_reason": reason}
        head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": self.model}
        return head | {"choices": [choice], "usage": self.usage()}

    def error(self, message, code=None):
        kind = "invalid_request_error" if code else "api_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class Responses(Writer):
    error = OpenAI.error

    def __init__(self, model, body=None):
        super().__init__(model, body)
        self.id = digest(self.body)
        self.sequence = itertools.count()
        self.items = []
        self.open_item, self.pieces = None, []
        self.annotations = []

    def frame(self, type, **fields):
        type = f"response.{type}"
        data = {"type": type, "sequence_number": next(self.sequence), **fields}
        return b"event: %s\ndata: %s\n\n" % (type.encode(), dump(data))

    def about_item(self, type, **fields):
        return self.frame(
            type, item_id=self.open_item["id"], output_index=len(self.items), **fields
        )

    def response(self, status):
        head = {"id": f"resp_{self.id}", "object": "response", "created_at": 1, "model": self.model}
        settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        return head | settings | {"status": status, "error": None, "output": self.items}

    def open(self, type, prefix, **fields):
        yield from self.close()
        self.open_item = {"type": type, "id": f"{prefix}_{self.id}{len(self.items)}", **fields}
        yield self.frame("output_item.added", output_index=len(self.items), item=self.open_item)

    def close(self):
        item, text = self.open_item, "".join(self.pieces)
        if item is None:
            return
        if item["type"] == "message":
            part = {"type": "output_text", "text": text, "annotations": self.annotations}
            self.annotations = []
            yield self.about_item("output_text.done", content_index=0, text=text, logprobs=[])
            yield self.about_item("content_part.done", content_index=0, part=part)
            item |= {"status": "completed", "content": [part]}
        elif item["type"] == "reasoning":
            item["summary"] = [{"type": "summary_text", "text": text}]
            item["encrypted_content"] = digest(item["id"])
        elif item["type"] == "function_call":
            item |= {"status": "completed", "arguments": text or "{}"}
            call = {"name": item["name"], "arguments": item["arguments"]}
            yield self.about_item("function_call_arguments.done", **call)
        yield self.frame("output_item.done", output_index=len(self.items), item=item)
        self.items.append(item)
        self.open_item, self.pieces = None, []

    def is_open(self, type):
        return self.open_item is not None and self.open_item["type"] == type

    def start(self):
        yield self.frame("created", response=self.response("in_progress"))

    def write_text(self, text):
        if not self.is_open("message"):
            fields = {"role": "assistant", "status": "in_progress", "content": []}
            yield from self.open("message", "msg", phase="final_answer", **fields)
            part = {"type": "output_text", "text": "", "annotations": []}
            yield self.about_item("content_part.added", content_index=0, part=part)
        self.pieces.append(text)
        yield self.about_item("output_text.delta", content_index=0, delta=text, logprobs=[])

    def write_thinking(self, text):
        if not self.is_open("reasoning"):
            yield from self.open("reasoning", "rs", summary=[], encrypted_content="partial")
        self.pieces.append(text)
        yield self.about_item("reasoning_summary_text.delta", summary_index=0, delta=text)

    def write_search(self, search):
        yield from self.open("web_search_call", "ws", status="in_progress")
        yield self.about_item("web_search_call.searching")
        if search.part != "use":
            action = {"type": "search", "queries": [search.query]}
            self.open_item |= {
                "status": "failed" if search.error else "completed",
                "action": action,
            }
            yield from self.close()

    def write_citation(self, cite):
        yield from self.write_text(cite.text)
        end = len("".join(self.pieces))
        place = {"start_index": end - len(cite.text), "end_index": end}
        page = {"url": cite.url, "title": f"About {cite.url}"}
        self.annotations.append({"type": "url_citation", **page, **place})

    def write_call(self, call):
        yield from self.open("function_call", "fc", call_id=call.id, name=call.name, arguments="")
        for fragment in call.fragments:
            self.pieces.append(fragment)
            yield self.about_item("function_call_arguments.delta", delta=fragment)

    def end(self):
        yield from self.close()
        whole = self.whole()
        yield self.frame(whole["status"], response=whole)

    def whole(self):
        list(self.close())
        read, written = self.finish.input_tokens, self.finish.output_tokens
        usage = {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
            "input_tokens_details": self.cache_usage(),
            "output_tokens_details": {"reasoning_tokens": self.finish.reasoning_tokens},
        }
        reason = self.reason(None, None, "max_output_tokens", "content_filter")
        ending = {"usage": usage, "incomplete_details": reason and {"reason": reason}}
        return self.response("incomplete" if reason else "completed") | ending


class Anthropic(Writer):
    def __init__(self, model, body=None):
        super().__init__(model, body)
        self.content = []  # The blocks that are complete.
        self.block, self.pieces = None, []

    def frame(self, type, **fields):
        return b"event: %s\ndata: %s\n\n" % (type.encode(), dump({"type": type, **fields}))

    def delta(self, type, **fields):
        return self.frame(
            "content_block_delta", index=len(self.content), delta={"type": type, **fields}
        )

    def open(self, type, **fields):
        yield from self.close()
        self.block = block = {"type": type, **fields}
        yield self.frame("content_block_start", index=len(self.content), content_block=block)

    def close(self):
        block, text = self.block, "".join(self.pieces)
        if block is None:
            return
        if block["type"] == "thinking":
            so_far = [
                *self.body.get("messages", ()),
                {"role": "assistant", "content": self.content},
            ]
            block |= {
                "thinking": text,
                "signature": signature(self.body, [*blocks_of(so_far)], text),
            }
            yield self.delta("signature_delta", signature=block["signature"])
        elif block["type"] == "text":
            block["text"] = text
        elif "input" in block:
            with suppress(ValueError):  # A stream may hold arguments that are not JSON.
                block["input"] = parsed(text)
        yield self.frame("content_block_stop", index=len(self.content))
        self.content.append(block)
        self.block, self.pieces = None, []

    def is_open(self, type):
        return self.block is not None and self.block["type"] == type

    def message(self, content, stop_reason):
        finish = self.finish
        usage = {
            "input_tokens": finish.input_tokens - finish.cached_tokens - finish.cache_write_tokens,
            "output_tokens": finish.output_tokens,
            "cache_read_input_tokens": finish.cached_tokens,
            "cache_creation_input_tokens": finish.cache_write_tokens,
            "output_tokens_details": {"thinking_tokens": finish.reasoning_tokens},
            "server_tool_use": {"web_search_requests": self.searches, "web_fetch_requests": 0},
        }
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": content, "stop_reason": stop_reason, "usage": usage}

    def start(self):
        yield self.frame("message_start", message=self.message([], None))

    def write_text(self, text):
        if not self.is_open("text"):
            yield from self.open("text", text="")
        self.pieces.append(text)
        yield self.delta("text_delta", text=text)

    def write_thinking(self, text):
        if not self.is_open("thinking"):
            yield from self.open("thinking", thinking="", signature="")
        self.pieces.append(text)
        yield self.delta("thinking_delta", thinking=text)

    def write_search(self, search):
        if search.part != "result":
            yield from self.open("server_tool_use", id=search.id, name="web_search", input={})
            self.pieces.append(json.dumps({"query": search.query}))
            yield self.delta("input_json_delta", partial_json=self.pieces[0])
        if search.part != "use":
            found = [
                {
                    "type": "web_search_result",
                    "url": url,
                    "title": f"About {url}",
                    "encrypted_content": digest(url) * 200,
                }
                for url in search.urls
            ]
            failed = {"type": "web_search_tool_result_error", "error_code": search.error}
            content = failed if search.error else found
            yield from self.open("web_search_tool_result", tool_use_id=search.id, content=content)
        yield from self.close()

    def write_citation(self, cite):
        yield from self.open("text", text="")
        page = {"url": cite.url, "title": f"About {cite.url}", "cited_text": "Quoted."}
        citation = {
            "type": "web_search_result_location",
            **page,
            "encrypted_index": digest(cite.url),
        }
        yield self.delta("citations_delta", citation=citation)
        self.block["citations"] = [citation]
        yield from self.write_text(cite.text)
        yield from self.close()

    def stop_reason(self):
        is_paused = self.content and self.content[-1]["type"] == "server_tool_use"
        ending = "pause_turn" if is_paused else "end_turn"
        return self.reason(ending, "tool_use", "max_tokens", "refusal")

    def write_call(self, call):
        yield from self.open("tool_use", id=call.id, name=call.name, input={})
        for fragment in call.fragments:
            self.pieces.append(fragment)
            yield self.delta("input_json_delta", partial_json=fragment)

    def end(self):
        yield from self.close()
        delta = {"stop_reason": self.stop_reason()}
        yield self.frame("message_delta", delta=delta, usage=self.message([], None)["usage"])
        yield self.frame("message_stop")

    def whole(self):
        list(self.close())
        return self.message(self.content, self.stop_reason())

    def error(self, message, code=None):
        return {"type": "error", "error": {"type": code or "api_error", "message": message}}


class Ollama(Writer):
    content_type = "application/x-ndjson"

    def line(self, content="", **fields):
        message = {"role": "assistant", "content": content, **fields}
        return {"model": self.model, "message": message, "done": False}

    def call(self, call):
        function = {"name": call.name, "arguments": parsed(call.arguments)}
        return {"id": call.id, "function": function}

    def totals(self):
        return {
            "done": True,
            "done_reason": self.reason("stop", "stop", "length", "stop"),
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

    def error(self, message, code=None):
        return {"error": message}


WRITERS = {
    "openai": OpenAI,
    "openai-responses": Responses,
    "anthropic": Anthropic,
    "ollama": Ollama,
}
