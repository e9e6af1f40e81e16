"""Fitting each tool to what its server takes. The agent still validates against the original.

A tool is sent in the most exact form that the server is known to accept. If the server refuses
it all the same, it is demoted to the next form, and in the end left out, so that one tool never
fails a request for the others.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from enum import IntEnum
from functools import lru_cache
from typing import Any, Literal

from agents_sync.frozen import frozen
from agents_sync.model import (
    ArgumentsChunk,
    CallFinishedChunk,
    CallStartedChunk,
    EndChunk,
    LlmChunk,
    LlmRequest,
    Part,
    ToolCall,
    ToolSpec,
)
from agents_sync.providers import schema
from agents_sync.providers.decoder import arguments_text
from agents_sync.providers.faults import Fault
from agents_sync.providers.http.bodies import serialised
from agents_sync.providers.http.framing import WrittenNumber

_PLAIN_KEYWORDS = frozenset(["type", "description", "properties", "required", "items"])
_ABOUT_TOOLS = re.compile(r"(?i)schema|\btools\W{1,2}\d|function.?declarations|\.parameters\b")
_ABOUT_THE_ANSWER = re.compile(r"response.format|output.(config|format)|text\.format|json_schema")
_INDEX = re.compile(r"(?i)\b(?:tools|function.?declarations)\W{1,2}(\d{1,4})")


class Form(IntEnum):
    """The forms of a tool, from the most exact to the least."""

    STRICT = 0  # The server enforces the schema while it generates.
    FULL = 1
    PLAIN = 2  # Only types and names. All else is in the descriptions.
    LEFT_OUT = 3


@frozen(slots=True, eq=False)
class ToolRules:
    """What a server is known to take in a tool's schema."""

    strict: bool = False
    #: The only keywords that it shows to the model, if it drops the others.
    keywords: frozenset[str] | None = None
    #: Whether a parameter's name may only have ASCII letters, digits, `_`, `.` and `-`.
    plain_names: bool = False


@frozen(slots=True)
class Demotion:
    """A workaround for one tool. It ends when the tool's schema changes.

    If the refusal named no tool, this one may be sound. Its scope is then "tools": only requests
    with the same set of tools use it, so that one tenant's tool does not degrade another's.
    """

    tool: str
    schema: bytes
    form: Form
    scope: Literal["client", "tools"]

    @property
    def warning(self) -> str:
        if self.form is Form.LEFT_OUT:
            return f"The tool {self.tool!r} is left out of its requests."
        return f"The tool {self.tool!r} is sent with a plainer schema."


@frozen(slots=True)
class FittedTool(ToolSpec):
    """A tool as it is sent. Requests share it, so nothing may change its `parameters`."""

    form: Form
    original: bytes
    #: The name that each parameter is sent under, if it is not its own.
    aliases: dict[str, str] = field(default_factory=dict)


def fitted(
    tools: Iterable[ToolSpec], rules: ToolRules, in_use: Iterable[object]
) -> tuple[FittedTool, ...]:
    """The tools as they are to be sent, given the demotions among the workarounds in use."""
    forms: dict[tuple[str, bytes], Form] = {}
    for each in in_use:
        if type(each) is Demotion:
            key = (each.tool, each.schema)
            forms[key] = max(each.form, forms.get(key, each.form))
    found = []
    for tool in tools:
        original = serialised(tool.parameters)
        form = forms.get((tool.name, original), Form.STRICT)
        if form is not Form.LEFT_OUT:
            found.append(_fit(tool.name, tool.description, original, rules, form))
    return tuple(found)


def demotions(
    fault: Fault, sent: Sequence[FittedTool], rules: ToolRules, are_untried: bool
) -> Iterator[Demotion]:
    """The next form of the tool that this refusal blames. If it names none, that of each tool.

    Some servers say only "invalid argument". So tools that the server has never accepted, which
    `are_untried` says, go straight to their plain form after a refusal in any words.
    """
    said = fault.quote[:4000]
    if _ABOUT_THE_ANSWER.search(said):
        return
    if not _ABOUT_TOOLS.search(said):
        if are_untried and fault.status != 404:
            for tool in sent:
                if form := _next_form(tool, rules, [Form.PLAIN]):
                    yield Demotion(tool.name, tool.original, form, "tools")
        return
    blamed = _blamed(said, sent)
    for tool in blamed or sent:
        form = _next_form(tool, rules, [Form.FULL, Form.PLAIN])
        if blamed:
            yield Demotion(tool.name, tool.original, form or Form.LEFT_OUT, "client")
        elif form:
            yield Demotion(tool.name, tool.original, form, "tools")


def _next_form(tool: FittedTool, rules: ToolRules, forms: Iterable[Form]) -> Form | None:
    """The first of `forms` that is plainer than the tool as it was sent."""
    for form in forms:
        other = _fit(tool.name, "", tool.original, rules, form)
        if form > tool.form and (tool.form is Form.STRICT or other.parameters != tool.parameters):
            return form
    return None


def _blamed(said: str, sent: Sequence[FittedTool]) -> Sequence[FittedTool]:
    """The tool that a refusal gives the name or the place of."""
    named = re.findall(r"(?i)(?:function|tool)\W{1,3}([\w-]+)", said)
    if by_name := [tool for tool in sent if tool.name in named]:
        return by_name[:1]
    # Gemini writes tools[0].function_declarations[3], of which the last index is the tool's.
    indexes = _INDEX.findall(said)
    return sent[int(indexes[-1]) :][:1] if indexes else ()


@lru_cache(maxsize=4096)
def _fit(name: str, description: str, original: bytes, rules: ToolRules, form: Form) -> FittedTool:
    whole = json.loads(original)
    if rules.strict and form is Form.STRICT:
        referring = schema.inlined(whole, budget=0)
        if closed := schema.strict(referring, schema.OPENAI, may_require=False):
            return FittedTool(name, description, closed, form, original)
    is_plain = form is Form.PLAIN
    parameters, note = schema.portable(whole, _PLAIN_KEYWORDS if is_plain else rules.keywords)
    aliases = _aliases(parameters["properties"]) if rules.plain_names or is_plain else {}
    if aliases:
        parameters["properties"] = _renamed(parameters["properties"], aliases)
        if "required" in parameters:
            parameters["required"] = [aliases.get(each, each) for each in parameters["required"]]
    if note:
        description = f"{description}\n\nThe arguments must also fit: {note}".lstrip()
    return FittedTool(name, description, parameters, max(form, Form.FULL), original, aliases)


def _aliases(names: Mapping[str, Any]) -> dict[str, str]:
    aliases, taken = {}, set(names)
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
            stem = alias = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_")[:58] or "parameter"
            number = 1
            while alias in taken:
                alias = f"{stem}_{(number := number + 1)}"
            taken.add(alias)
            aliases[name] = alias
    for name in aliases:  # An alias may have lost all of the name's meaning.
        names[name].setdefault("description", name)
    return aliases


def _renamed(fields: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in fields.items()}


class Aliases:
    """Translates calls between the parameters' own names and those that the server was given."""

    def __init__(self, tools: Iterable[FittedTool]) -> None:
        self._sent = {tool.name: tool.aliases for tool in tools if tool.aliases}
        self._own = {
            tool: {alias: name for name, alias in names.items()}
            for tool, names in self._sent.items()
        }

    def outgoing(self, request: LlmRequest) -> LlmRequest:
        """The request, with the aliases in its earlier calls."""
        messages = [
            replace(each, content=_translated(each.content, self._sent))
            if any(call.name in self._sent for call in each.tool_calls)
            else each
            for each in request.messages
        ]
        return replace(request, messages=tuple(messages))

    def incoming(self, chunks: Iterable[LlmChunk]) -> Iterator[LlmChunk]:
        """The reply, with the real names. The arguments of a call that has aliases come whole."""
        held = set()
        for chunk in chunks:
            if type(chunk) is CallStartedChunk and chunk.name in self._own:
                held.add(chunk.call_id)
            elif type(chunk) is ArgumentsChunk and chunk.call_id in held:
                continue
            elif type(chunk) is CallFinishedChunk and chunk.call.id in held:
                chunk = CallFinishedChunk(_with_names(chunk.call, self._own))
                yield ArgumentsChunk(chunk.call.id, chunk.call.arguments)
            elif type(chunk) is EndChunk and chunk.content:
                chunk = replace(chunk, content=_translated(chunk.content, self._own))
            yield chunk


def _translated(parts: Iterable[Part], names: Mapping[str, dict[str, str]]) -> tuple[Part, ...]:
    return tuple([_with_names(part, names) if type(part) is ToolCall else part for part in parts])


def _with_names(call: ToolCall, names: Mapping[str, dict[str, str]]) -> ToolCall:
    if call.name not in names:
        return call
    try:
        arguments = json.loads(call.arguments, parse_float=WrittenNumber, strict=False)
        return replace(call, arguments=arguments_text(_renamed(arguments, names[call.name])))
    except (ValueError, AttributeError, RecursionError):
        return call  # The agent will tell the model that these are not a JSON object.
