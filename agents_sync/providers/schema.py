"""JSON Schemas as each provider takes them. The agent validates against the original."""

import json
from collections.abc import Callable
from typing import Any

from agents_sync.frozen import frozen
from agents_sync.model import LlmRequest
from agents_sync.providers.settings import checked_choice

Schema = dict[str, Any]

_MAPS = ("properties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalProperties")
_STRUCTURE = {"type", "enum", "const", "required", "$ref", "anyOf", "title", "description"}
_STRUCTURE |= {*_MAPS, *_SINGLES}
_INEXPRESSIBLE = {"allOf", "prefixItems", "patternProperties", "not", "if"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")


class _Inexpressible(Exception):
    """No closed schema accepts the same values."""


@frozen(slots=True)
class Grammar:
    """The subset of JSON Schema that a provider can enforce while it generates."""

    constraints: tuple[str, ...]
    recursion: bool
    optional_fields: bool
    #: Limits on the whole schema, with its references written out.
    max_optional: int | None = None
    max_unions: int | None = None


OPENAI = Grammar(
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"),
    recursion=True,
    optional_fields=False,
)
ANTHROPIC = Grammar((), recursion=False, optional_fields=True, max_optional=24, max_unions=16)


def strict(schema: Schema, grammar: Grammar, *, may_require: bool = True) -> Schema | None:
    """The schema within `grammar`, or `None` if it has no such form.

    Constraints that the provider cannot enforce move into descriptions. Where the grammar has
    no optional fields they become required, unless `may_require` is false.
    """

    def close(node: Any) -> Schema:
        if not isinstance(node, dict) or not _INEXPRESSIBLE.isdisjoint(node):
            raise _Inexpressible
        node = {"anyOf" if k == "oneOf" else k: v for k, v in node.items() if k != "discriminator"}
        if node.keys().isdisjoint(("type", "$ref", "anyOf")):
            raise _Inexpressible
        if node.get("type") == "array" and "items" not in node:
            raise _Inexpressible
        if any(isinstance(value, dict | list) for value in node.get("enum", ())):
            raise _Inexpressible
        is_object = node.get("type") == "object" or "properties" in node
        if node.pop("additionalProperties", is_object and "properties" not in node) is not False:
            raise _Inexpressible  # A mapping, whose keys cannot be listed.
        closed = _with_children(_described(node, grammar), close)
        if is_object:
            names = list(closed.setdefault("properties", {}))
            closed["additionalProperties"] = False
            if not grammar.optional_fields:
                if not may_require and set(names) != set(closed.get("required", ())):
                    raise _Inexpressible
                closed["required"] = names
        if "$ref" in closed and len(closed) > 1:  # A reference may have no siblings.
            closed["anyOf"] = [{"$ref": closed.pop("$ref")}]
        return closed

    if not grammar.recursion and "$defs" in inlined(schema):
        return None
    try:
        root = rooted(schema)
        closed = None if "anyOf" in root or "oneOf" in root else close(root)
    except _Inexpressible:
        return None
    return closed if closed and _is_within_limits(closed, grammar) else None


def _is_within_limits(schema: Schema, grammar: Grammar) -> bool:
    if grammar.max_optional is None or grammar.max_unions is None:
        return True
    optional = unions = 0

    def visit(node: Any) -> Any:
        nonlocal optional, unions
        if isinstance(node, dict):
            optional += len(node.get("properties", {}).keys() - set(node.get("required", ())))
            unions += "anyOf" in node or isinstance(node.get("type"), list)
            _with_children(node, visit)

    visit(inlined(schema))
    return optional <= grammar.max_optional and unions <= grammar.max_unions


def rooted(schema: Schema) -> Schema:
    """The schema with an object at its root, where pydantic puts a recursive type's `$ref`."""
    root = {**_target(schema, schema.get("$ref")), **schema}
    root.pop("$ref", None)
    return root if "type" in root else {"type": "object", "properties": {}, **root}


def inlined(schema: Schema) -> Schema:
    """The schema with references written out. `$defs` stays only if a type is recursive."""
    if "$defs" not in schema:
        return schema
    recursive = False

    def expand(node: Any, within: tuple[str, ...]) -> Any:
        nonlocal recursive
        if not isinstance(node, dict):
            return node
        reference = node.get("$ref", "")
        if reference in within:
            recursive = True
        elif target := _target(schema, reference):
            siblings = {key: value for key, value in node.items() if key != "$ref"}
            return expand(target | siblings, (*within, reference))
        return _with_children(node, lambda child: expand(child, within))

    root: Schema = expand({key: value for key, value in schema.items() if key != "$defs"}, ())
    return {**root, "$defs": schema["$defs"]} if recursive else root


def allowed_with_tools(setting: object, *, known: bool) -> bool:
    """Whether to enforce a schema beside tools. `known` says that the server can do both."""
    if isinstance(setting, bool):
        return setting and known
    checked_choice("schema_with_tools, if not True or False,", setting, ("always",))
    return True


def plan(request: LlmRequest, *, shown: bool, with_tools: bool) -> tuple[str, bool]:
    """The system prompt for a typed request, and whether to ask the server to enforce the schema.

    `shown` says that the server puts a schema that it enforces in the model's prompt. Most use it
    only to restrict the tokens, and then cannot call a tool, unless `with_tools` says otherwise.
    The prompt does not depend on `allow_tools`, so it stays the same when an answer is retried.
    """
    conflicts = bool(request.tools) and not with_tools
    enforce = not (conflicts and request.allow_tools)
    if shown and not conflicts:
        return request.system, enforce
    wish = "Give your final answer as JSON alone, with no code fence, fitting this JSON Schema:"
    if request.tools:
        wish = f"First call any tools that you need. {wish}"
    schema = json.dumps(request.output_schema, ensure_ascii=False)
    return f"{request.system}\n\n{wish}\n{schema}".lstrip(), enforce


def _target(schema: Schema, reference: str | None) -> Schema:
    target: Schema = schema.get("$defs", {}).get((reference or "").removeprefix("#/$defs/"), {})
    return target


def _with_children(node: Schema, change: Callable[[Any], Any]) -> Schema:
    changed = dict(node)
    for key, value in node.items():
        if key in _MAPS:
            changed[key] = {name: change(child) for name, child in value.items()}
        elif key in _LISTS:
            changed[key] = [change(child) for child in value]
        elif key in _SINGLES:
            changed[key] = change(value)
    return changed


def _described(node: Schema, grammar: Grammar) -> Schema:
    kept, notes = {}, []
    for key, value in node.items():
        enforced = value in _FORMATS if key == "format" else key in grammar.constraints
        if enforced or key in _STRUCTURE:
            kept[key] = value
        else:
            notes.append(f"{key}: {json.dumps(value, ensure_ascii=False)}")
    if notes:
        kept["description"] = f"{kept.get('description', '')} ({', '.join(notes)})".lstrip()
    return kept
