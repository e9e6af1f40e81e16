"""What the real services refuse, by their documents and their recorded errors. No I/O.

Every request is held to its protocol's rules. Some rules depend on the model, as they do at the
service: "gpt-6-luna" takes tools only on the Responses API, and "claude-sonnet-5-6" takes no
temperature. Thinking blocks are checked against their conversation for every model.
"""

import json
import re
from dataclasses import dataclass

from support.file_rules import check_file, files_in
from support.protocols import blocks_of, digest, signature
from support.refusals import Refusal, require

TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
NOT_AT_ROOT = {"oneOf", "anyOf", "allOf", "enum", "not"}
REASONING_MODEL = re.compile(r"o\d|gpt-[5-9]")
RESPONSES_MODEL = re.compile(r"gpt-(5\.[6-9]|[6-9])")
CURRENT_CLAUDE = re.compile(r"claude-[a-z]+-(4-[7-9]|[5-9])")
UNFORCED_CLAUDE = re.compile(r"claude-(opus|sonnet)-5-[5-9]")
_FILE_DATA = r'"(?:data:[\w/]+;base64,)?(?:iVBOR|/9j/|R0lGOD|UklGR|JVBER)[\w+/=]*"'
FIELDS = {
    "openai": """model messages stream stream_options tools tool_choice response_format stop seed
        reasoning_effort temperature top_p max_tokens max_completion_tokens n user metadata store
        parallel_tool_calls prompt_cache_key service_tier frequency_penalty presence_penalty""",
    "openai-responses": """model input instructions stream store include tools tool_choice text
        reasoning temperature top_p max_output_tokens user metadata parallel_tool_calls truncation
        prompt_cache_key service_tier max_tool_calls""",
    "anthropic": """model messages system stream tools tool_choice output_config thinking metadata
        max_tokens cache_control stop_sequences temperature top_p top_k service_tier""",
}


def tokens_in(body):
    """The size of a request's prompt: four characters of JSON to a token, and 250 for a file."""
    parts = [
        body.get(name, "") for name in ("system", "instructions", "tools", "messages", "input")
    ]
    text, files = re.subn(_FILE_DATA, '""', json.dumps(parts, ensure_ascii=False))
    return len(text) // 4 + files * 250


@dataclass
class Rules:
    #: If set, the only key that is accepted.
    key: str | None = None
    #: If set, the only models that exist.
    models: tuple[str, ...] | None = None
    #: If set, the size of the context window, by `tokens_in`.
    window: int | None = None
    #: If set, the account's tokens per minute, which no one request may exceed.
    tokens_per_minute: int | None = None
    #: "azure", "groq" or "mistral" adds that service's own rules for Chat Completions.
    service: str | None = None
    #: If set, the largest request, in bytes.
    max_bytes: int | None = None
    #: Whether the model takes images and PDFs.
    vision: bool = True

    def check(self, protocol, headers, body):
        """Raise a `Refusal` if the service would refuse this request."""
        self._check_key(protocol, headers)
        too_large = self.max_bytes and int(headers["content-length"]) > self.max_bytes
        require(not too_large, "Request exceeds the maximum size", "request_too_large", 413)
        require(body.get("model"), "You must provide a model parameter.")
        if self.models is not None and body["model"] not in self.models:
            raise _unknown_model(protocol, body["model"])
        for name in body.keys() - FIELDS[protocol].split() if protocol in FIELDS else ():
            raise Refusal(f"Unknown parameter: '{name}'.")
        if protocol == "anthropic":
            require(headers["anthropic-version"], "anthropic-version: header is required")
        if protocol == "openai" and self.service:
            {"azure": _azure, "groq": _groq, "mistral": _mistral}[self.service](body)
        _CHECKS[protocol](body)
        for declared, data in files_in(protocol, body):
            # Ollama 0.24 answers as if there were no image.
            require(self.vision or protocol == "ollama", "This model does not support image input.")
            check_file(protocol, declared, data)
        if self.tokens_per_minute and (size := tokens_in(body)) > self.tokens_per_minute:
            said = f"Request too large for {body['model']} on tokens per min (TPM): Limit "
            said += f"{self.tokens_per_minute}, Requested {size}."
            raise Refusal(said, "rate_limit_exceeded", 413 if self.service == "groq" else 429)
        if self.window is not None and (size := tokens_in(body)) > self.window:
            _overflow(protocol, body, size, self.window)

    def _check_key(self, protocol, headers):
        given = headers["x-api-key"] or (headers["authorization"] or "").removeprefix("Bearer ")
        if self.key is None or given == self.key:
            return
        if protocol == "anthropic":
            raise Refusal("invalid x-api-key", "authentication_error", 401)
        if protocol == "ollama":
            raise Refusal("unauthorized", status=401)
        raise Refusal(f"Incorrect API key provided: {given}.", "invalid_api_key", 401)


def _unknown_model(protocol, model):
    return {
        "openai": Refusal(f"The model `{model}` does not exist.", "model_not_found", 404),
        "openai-responses": Refusal(
            f"The requested model '{model}' does not exist.", "model_not_found"
        ),
        "anthropic": Refusal(f"model: {model}", "not_found_error", 404),
        "ollama": Refusal(f"model '{model}' not found", status=404),
    }[protocol]


def _overflow(protocol, body, size, window):
    if protocol == "openai":
        message = f"This model's maximum context length is {window} tokens. However, your messages "
        raise Refusal(f"{message}resulted in {size} tokens.", "context_length_exceeded")
    if protocol == "openai-responses":
        message = "Your input exceeds the context window of this model."
        raise Refusal(message, "context_length_exceeded")
    if protocol == "anthropic":
        raise Refusal(f"prompt is too long: {size} tokens > {window} maximum")
    require(body.get("truncate", True), "the input length exceeds the context length")
    # Unless it is told not to, Ollama drops the oldest messages and says nothing.
    messages = body["messages"]
    while tokens_in(body) > window and (old := [m for m in messages[:-1] if m["role"] != "system"]):
        messages.remove(old[0])


def _nodes(schema):
    yield schema
    for name in ("properties", "$defs"):
        for child in schema.get(name, {}).values():
            yield from _nodes(child)
    for child in [*schema.get("anyOf", ()), schema.get("items")]:
        if isinstance(child, dict):
            yield from _nodes(child)


def _openai_schema(schema, strict, label):
    def check(condition, message):
        require(condition, f"Invalid schema for {label}: {message}")

    check(schema.get("type") == "object", "it must be of 'type: \"object\"'.")
    check(not schema.keys() & NOT_AT_ROOT, "no 'oneOf'/'anyOf'/'allOf'/'enum' at the top level.")
    for node in _nodes(schema):
        check(node.get("type") != "array" or "items" in node, "array schema missing items.")
    for node in _nodes(schema) if strict else ():
        for word in node.keys() & {"allOf", "oneOf", "not", "if", "prefixItems"}:
            check(False, f"'{word}' is not permitted.")
        check(node.keys() & {"type", "anyOf", "$ref"}, "it needs a 'type' key.")
        check("$ref" not in node or len(node) == 1, "$ref cannot have keywords.")
        is_defined = re.fullmatch(r"#(/(\$defs|definitions)/[^/]+)?", node.get("$ref", "#"))
        check(is_defined, "a reference can only point to definitions at the top level.")
        for value in node.get("enum", ()):
            check(not re.search('["\n]', str(value)), '" is not allowed in string literals.')
        if node.get("type") == "object":
            closed = node.get("additionalProperties") is False
            check(closed, "'additionalProperties' must be supplied and be false.")
            complete = set(node.get("required", ())) == set(node.get("properties", ()))
            check(complete, "'required' must include every key in properties.")


def _openai_common(body, functions, output, effort):
    require(body.get("tools") != [], "Invalid 'tools': empty array.")
    require(functions or "tool_choice" not in body, "'tool_choice' is only allowed with 'tools'.")
    if isinstance(choice := body.get("tool_choice"), dict):
        name = choice.get("name") if "input" in body else choice.get("function", {}).get("name")
        require(name in [each.get("name") for each in functions], "Invalid 'tool_choice': no such.")
    for function in [each for each in functions if each.get("type") != "web_search"]:
        require(TOOL_NAME.fullmatch(function.get("name", "")), "Invalid 'tools': a bad name.")
        _openai_schema(
            function["parameters"], function.get("strict"), f"function '{function['name']}'"
        )
    if output.get("type") == "json_schema":
        require(output.get("name"), "Missing required parameter: the format's 'name'.")
        if output.get("strict"):
            _openai_schema(output["schema"], True, f"response_format '{output['name']}'")
        require(output["schema"].get("type") == "object", "Invalid schema: it must be an object.")
    if output.get("type") == "json_object":
        prompt = json.dumps([body.get(name) for name in ("messages", "instructions", "input")])
        require("json" in prompt.lower(), "The input must contain the word 'json' in some form.")
    require(
        not (effort and body["model"].startswith("gpt-4")),
        "Unsupported parameter: 'reasoning.effort' is not supported with this model.",
    )
    if REASONING_MODEL.match(body["model"]) and effort != "none":
        for name in body.keys() & {"temperature", "top_p", "stop"}:
            message = f"Unsupported parameter: '{name}' is not supported with this model."
            raise Refusal(message, "unsupported_parameter")


def _chat(body):
    model, effort = body["model"], body.get("reasoning_effort")
    require(
        not (body.get("tools") and RESPONSES_MODEL.match(model) and effort != "none"),
        f"Function tools with reasoning_effort are not supported for {model} in "
        "/v1/chat/completions. To use function tools, use /v1/responses or set reasoning_effort "
        "to 'none'.",
    )
    require(
        not ("max_tokens" in body and REASONING_MODEL.match(model)),
        "Unsupported parameter: 'max_tokens' is not supported with this model. "
        "Use 'max_completion_tokens' instead.",
        "unsupported_parameter",
    )
    require(body.get("stream") or "stream_options" not in body, "'stream_options' needs 'stream'.")
    output = body.get("response_format", {})
    functions = [tool["function"] for tool in body.get("tools", ())]
    _openai_common(body, functions, output | output.get("json_schema", {}), effort)
    require(body.get("messages"), "Invalid 'messages': empty array.")
    waiting = []
    for message in body["messages"]:
        if message["role"] == "tool":
            answers = message.get("tool_call_id") in waiting
            require(answers, "A 'tool' message must answer a preceding message with 'tool_calls'.")
            waiting.remove(message["tool_call_id"])
            continue
        require(not waiting, f"These tool_call_ids did not have response messages: {waiting}")
        require(message["role"] in ("system", "developer", "user", "assistant"), "Invalid 'role'.")
        calls = message.get("tool_calls", ())
        require(calls or message.get("content") is not None, "Invalid 'content': got null.")
        require(calls != [], "Invalid 'tool_calls': empty array.")
        for call in calls:
            require(0 < len(call["id"]) <= 40, "Invalid 'tool_calls.id': at most 40 characters.")
            require(TOOL_NAME.fullmatch(call["function"]["name"]), "Invalid 'function.name'.")
            require(isinstance(call["function"]["arguments"], str), "Invalid 'arguments'.")
            waiting.append(call["id"])
    require(not waiting, f"These tool_call_ids did not have response messages: {waiting}")


def _azure(body):
    has_pdf = '"file_data"' in json.dumps(body["messages"])
    require(not has_pdf, "Invalid Value: 'file'. This model does not support file content types.")


def _groq(body):
    both = "tools" in body and "response_format" in body
    require(not both, "json mode cannot be combined with tool/function calling")
    has_schema = body.get("response_format", {}).get("type") == "json_schema"
    refused = has_schema and body["model"].startswith("llama-3")
    require(not refused, "This model does not support response format `json_schema`.")
    for message in body["messages"]:
        require("reasoning_content" not in message, "property 'reasoning_content' is unsupported")


def _mistral(body):
    for name in body.keys() & {"max_completion_tokens", "stream_options"}:
        raise Refusal(f"Extra inputs are not permitted: {name}", status=422)
    has_thinking = '{"type": "thinking"' in json.dumps(body["messages"])
    reasons = body["model"].startswith("magistral")
    require(reasons or not has_thinking, "Reasoning input is not enabled for this model")
    roles = " ".join(message["role"] for message in body["messages"])
    require("tool user" not in roles, "Unexpected role 'user' after role 'tool'")
    for call in [call for each in body["messages"] for call in each.get("tool_calls", ())]:
        require(re.fullmatch("[a-zA-Z0-9]{9}", call["id"]), "Tool call id must have a length of 9.")


def _responses(body):
    functions, effort = body.get("tools", ()), body.get("reasoning", {}).get("effort")
    _openai_common(body, functions, body.get("text", {}).get("format", {}), effort)
    require(body.get("max_output_tokens", 16) >= 16, "Invalid 'max_output_tokens': below 16.")
    require(body.get("input"), "One of 'input' or 'previous_response_id' must be provided.")
    items = [] if isinstance(body["input"], str) else body["input"]
    ids = [item["id"] for item in items if "id" in item]
    require(len(ids) == len(set(ids)), "Duplicate item found.")
    waiting = []
    for item, following in zip(items, [*items[1:], {}], strict=False):
        kind, item_id = item.get("type", "message"), item.get("id")
        require(kind != "web_search_call", f"Item with id '{item_id}' not found.", status=404)
        if kind == "reasoning":
            require("summary" in item, "Missing required parameter: 'summary'.")
            gone = f"Item with id '{item_id}' not found. Items are not kept when `store` is false."
            require("encrypted_content" in item, gone, status=404)
            unverified = f"The encrypted content for item {item_id} could not be verified."
            require(item["encrypted_content"] == digest(item_id), unverified)
            # An id is a prefix, the response's id, and the item's place in that response.
            response, place = item_id[3:27], int(item_id[27:])
            require(
                following.get("id", "").endswith(f"_{response}{place + 1}"),
                f"Item '{item_id}' of type 'reasoning' was provided without its required "
                "following item.",
            )
        elif item_id:
            led = any(each.startswith("rs_") and each[3:27] in item_id for each in ids)
            require(led, f"Item '{item_id}' was provided without its required 'reasoning' item.")
        if kind == "function_call":
            require(0 < len(item["call_id"]) <= 64, "Invalid 'call_id': at most 64 characters.")
            require(TOOL_NAME.fullmatch(item["name"]), "Invalid 'name' of a function call.")
            waiting.append(item["call_id"])
        elif kind == "function_call_output":
            require(item["call_id"] in waiting, "No tool call found for function call output.")
            waiting.remove(item["call_id"])
        elif kind == "message" and not isinstance(item["content"], str):
            wanted = "output_" if item["role"] == "assistant" else "input_"
            require(all(p["type"].startswith(wanted) for p in item["content"]), "Invalid 'type'.")
    require(not waiting, f"No tool output found for function call {waiting}.")


def _anthropic_schema(schema):
    nodes = list(_nodes(schema))
    for node in nodes:
        for word in node.keys() & {"minimum", "maximum", "minLength", "maxLength", "oneOf"}:
            raise Refusal(f"output_config.format.schema: property '{word}' is not supported")
        closed = node.get("type") != "object" or node.get("additionalProperties") is False
        require(closed, "output_config.format.schema: 'additionalProperties' must be false")
    optional = sum(len(n.get("properties", {}).keys() - n.get("required", ())) for n in nodes)
    require(optional <= 24, f"Schemas contains too many optional parameters ({optional}).")
    unions = sum("anyOf" in node for node in nodes)
    require(unions <= 16, f"Schemas contains too many parameters with union types ({unions}).")


def _claudes_searches(body):
    """A search goes back with its result and its pages, unless the next reply is to finish it."""
    waiting, pages = set(), set()
    for role, fields in blocks_of(body["messages"]):
        block = dict(fields)
        if block["type"] == "server_tool_use":
            waiting.add(block["id"])
        elif block["type"] == "web_search_tool_result":
            require(block["tool_use_id"] in waiting, "unexpected `tool_use_id` found in a result")
            waiting.remove(block["tool_use_id"])
            for page in block["content"] if isinstance(block["content"], list) else ():
                is_whole = page.get("encrypted_content") == digest(page["url"]) * 200
                require(is_whole, "Invalid `encrypted_content` in `search_result` block")
                pages.add(digest(page["url"]))
        elif role == "user" and block["type"] != "tool_result":
            require(not waiting, "`web_search` tool use was found without a corresponding result")
        for citation in block.get("citations", ()):
            require(citation["encrypted_index"] in pages, "Could not find search result.")


def _anthropic(body):
    require("max_tokens" in body, "max_tokens: Field required")
    require(body.get("messages"), "messages: at least one message is required")
    require(body.get("tools") or "tool_choice" not in body, "tool_choice needs tools")
    for index, tool in enumerate(body.get("tools", ())):
        require(TOOL_NAME.fullmatch(tool["name"]), "tools.name: String should match pattern")
        if tool.get("type") == "web_search_20250305":
            require(tool["name"] == "web_search", "tools.name: Input should be 'web_search'")
            continue
        schema, place = tool["input_schema"], f"tools.{index}.custom.input_schema"
        require(schema.get("type") == "object", f"{place}.type: Input should be 'object'")
        alternatives = schema.keys() & {"oneOf", "anyOf", "allOf"}
        require(not alternatives, f"{place}: does not support {alternatives} at the top level")
        for key in schema.get("properties", ()):
            is_plain = re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key)
            require(is_plain, f"{place}.properties: Property keys should match pattern")
    if output := body.get("output_config", {}).get("format"):
        _anthropic_schema(output["schema"])
    thinking, messages = body.get("thinking", {}), body["messages"]
    require(thinking.get("budget_tokens", 0) < body["max_tokens"], "`max_tokens` is too small.")
    if (choice := body.get("tool_choice", {})).get("type") == "tool":
        require(choice["name"] in [each["name"] for each in body["tools"]], "Tool not found.")
        refusal = 'tool_choice: type "tool" and "any" are not supported for this model.'
        require(not UNFORCED_CLAUDE.match(body["model"]), refusal)
        refusal = "Thinking may not be enabled when tool_choice forces tool use."
        require(thinking.get("type") != "enabled", refusal)
    _claudes_searches(body)
    if CURRENT_CLAUDE.match(body["model"]):
        for name in body.keys() & {"temperature", "top_p", "top_k"}:
            raise Refusal(f"`{name}` is deprecated for this model.")
        require(thinking.get("type") != "enabled", '"thinking.type.enabled" is not supported.')
        last = messages[-1]
        is_paused = "server_tool_use" in json.dumps(last)
        require(last["role"] == "user" or is_paused, "This model does not support prefill.")
    require(messages[0]["role"] == "user", 'messages: first message must use the "user" role')
    before, waiting, seen = [], [], set()
    for message in messages:
        require(message["role"] in ("user", "assistant"), "messages: Unexpected role")
        require(message["content"], "messages: all messages must have non-empty content")
        due, waiting = waiting, []
        for role, fields in blocks_of([message]):
            block = dict(fields)
            if block["type"] == "tool_result":
                require(block["tool_use_id"] in due, "unexpected `tool_use_id` in `tool_result`")
                due.remove(block["tool_use_id"])
            else:
                require(not due, "`tool_use` ids were found without `tool_result` blocks")
            if block["type"] == "text":
                require(block["text"].strip(), "text content blocks must contain non-whitespace")
            elif block["type"] == "tool_use":
                require(re.fullmatch(r"[\w-]+", block["id"], re.ASCII), "tool_use.id: bad pattern")
                require(block["id"] not in seen, "`tool_use` ids must be unique")
                require(isinstance(block["input"], dict), "tool_use.input: should be a dictionary")
                seen.add(block["id"])
                waiting.append(block["id"])
            elif block["type"] == "thinking":
                require(
                    block.get("signature") == signature(body, before, block["thinking"]),
                    "Invalid `signature` in `thinking` block. "
                    "The block is bound to a different conversation.",
                )
            before.append((role, fields))
        require(not due, "`tool_use` ids were found without `tool_result` blocks")
    require(not waiting, "`tool_use` ids were found without `tool_result` blocks")


def _ollama(body):
    output = body.get("format", "json")
    require(output == "json" or isinstance(output, dict), "invalid format: expected a JSON Schema")
    cannot_think = body.get("think") and body["model"].startswith("llama")
    require(not cannot_think, f'"{body["model"]}" does not support thinking')
    for tool in body.get("tools", ()):
        for each in tool["function"]["parameters"]["properties"].values():
            require(isinstance(each, dict), "cannot unmarshal bool into type api.ToolProperty")
            require(isinstance(each.get("required", []), list), "cannot unmarshal into []string")
    for message in body.get("messages", ()):
        require(isinstance(message.get("content", ""), str), "cannot unmarshal content into string")
        for call in message.get("tool_calls", ()):
            is_object = isinstance(call["function"]["arguments"], dict)
            require(is_object, "cannot unmarshal string into ToolCallFunctionArguments")


_CHECKS = {
    "openai": _chat,
    "openai-responses": _responses,
    "anthropic": _anthropic,
    "ollama": _ollama,
}
