"""JSON Schemas as each provider takes them. The agent validates against the original."""

import json
import re
from collections.abc import Callable, Iterator, Set
from typing import Any
from urllib.parse import unquote

from agents_sync.frozen import frozen
from agents_sync.model import LlmRequest
from agents_sync.providers.settings import checked_choice

Schema = dict[str, Any]

# The keywords that hold schemas: by name, in a list, or one alone.
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = (
    "items",
    "additionalProperties",
    "propertyNames",
    "contains",
    "not",
    "if",
    "then",
    "else",
    "additionalItems",
    "unevaluatedItems",
    "unevaluatedProperties",
)
#: The Python type of a keyword's value. Servers refuse any other, such as the null that Go writes.
_SHAPES: dict[str, Any] = {
    **dict.fromkeys(_MAPS, dict),
    **dict.fromkeys((*_LISTS, "required", "enum"), list),
    **dict.fromkeys(_SINGLES, dict | bool),
    **dict.fromkeys(("$ref", "title", "description"), str),
    "type": str | list,
}
_STRUCTURE = {"type", "enum", "const", "required", "$ref", "anyOf", "title", "description"}
_STRUCTURE |= {"properties", "items", "$defs", "definitions"}
#: OpenAI and Anthropic refuse a tool that has one of these at its root.
_NOT_AT_ROOT = ("anyOf", "oneOf", "allOf", "enum", "const", "not")
#: The most characters that writing out references may add. They can grow exponentially.
_INLINING_BUDGET = 100_000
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

    def close(node: Any, is_root: bool = False) -> Schema:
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
        # At the root, empty `properties` mean no parameters. Below it, they mean any.
        lists_keys = "properties" in node if is_root else bool(node.get("properties"))
        if node.pop("additionalProperties", is_object and not lists_keys) is not False:
            raise _Inexpressible  # A mapping, whose keys cannot be listed.
        enforced = _STRUCTURE.union(grammar.constraints)
        if node.get("format") in _FORMATS:
            enforced.add("format")
        closed = _with_children(_described(node, enforced), close)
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
        closed = None if "anyOf" in root or "oneOf" in root else close(root, is_root=True)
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
    root = {**(_target(schema, schema.get("$ref", "#")) or {}), **schema}
    root.pop("$ref", None)
    return root if "type" in root else {"type": "object", "properties": {}, **root}


def inlined(schema: Schema, budget: int = _INLINING_BUDGET) -> Schema:
    """The schema with its references written out, and with no keyword of the wrong shape.

    A reference stays if it is recursive, or once `budget` characters have been added. It then
    points into `$defs`, wherever it pointed before. One that leads nowhere is only described.
    """
    names: dict[str, str] = {}
    pending: list[str] = []

    def kept(reference: str) -> str:
        if reference not in names:
            name = re.sub(r"[^\w.-]", "_", reference.rpartition("/")[2], flags=re.ASCII)
            names[reference] = f"{name}_{len(names)}" if name in names.values() else name
            pending.append(reference)
        return f"#/$defs/{names[reference]}"

    def expand(node: Any, within: tuple[str, ...]) -> Any:
        nonlocal budget
        if not isinstance(node, dict):
            return node
        node = _well_formed(node)
        if reference := node.get("$ref"):
            target = _target(schema, reference)
            if target is None:
                node = _described(node, node.keys() - {"$ref"})
            elif reference in within or budget <= 0:
                node["$ref"] = kept(reference)
            else:
                budget -= len(json.dumps(target))
                del node["$ref"]
                return expand(target | node, (*within, reference))
        return _with_children(node, lambda child: expand(child, within))

    root: Schema = expand(schema, ("#",))
    definitions = {}
    for reference in pending:  # The list grows as the definitions are expanded.
        definitions[names[reference]] = expand(_target(schema, reference), (reference,))
    return root | {"$defs": definitions} if definitions else root


def portable(schema: Schema, keywords: Set[str] | None) -> tuple[Schema, str]:
    """A tool's schema in a form that servers take, and a note of what was cut from its root.

    It accepts all that the original accepts. With `keywords`, any other is only described.
    """

    def simplified(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        node = _in_common_keywords(node)
        if keywords is not None:
            node = _described(_without_noise(node), keywords)
        return _with_children(node, simplified)

    root = rooted(inlined(schema)) | {"type": "object"}
    lost = {key: root[key] for key in _NOT_AT_ROOT if key in root}
    root = _with_all_properties(root)
    if keywords is not None:
        root = _without_noise(root)
        lost |= {key: value for key, value in root.items() if key not in keywords}
    kept = {key: value for key, value in root.items() if key not in lost}
    return simplified(kept), _in_words(lost)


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
    has_tools = bool(request.tools or request.web_search)
    conflicts = has_tools and not with_tools
    enforce = not (conflicts and request.allow_tools)
    if shown and not conflicts:
        return request.system, enforce
    wish = "Give your final answer as JSON alone, with no code fence, fitting this JSON Schema:"
    if has_tools:
        wish = f"First call any tools that you need. {wish}"
    schema = json.dumps(request.output_schema, ensure_ascii=False)
    return f"{request.system}\n\n{wish}\n{schema}".lstrip(), enforce


def _target(schema: Schema, reference: str) -> Schema | None:
    """The part of the schema that a JSON pointer leads to."""
    start, *steps = unquote(reference).split("/")
    node: Any = schema if start == "#" else None
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return node if isinstance(node, dict) else None


def _well_formed(node: Schema) -> Schema:
    """The node with no definitions, and no keyword or child of the wrong shape."""
    if isinstance(node.get("items"), list):  # A tuple, as JSON Schema's draft 7 writes it.
        node = node | {"prefixItems": node["items"], "items": None}
    formed = {}
    for key, value in node.items():
        if key in ("$defs", "definitions") or not isinstance(value, _SHAPES.get(key, object)):
            continue
        if key in _MAPS:
            value = {name: each if type(each) is dict else {} for name, each in value.items()}
        elif key in _LISTS:
            value = [each if type(each) is dict else {} for each in value]
        elif key == "required":
            value = [each for each in value if isinstance(each, str)]
        formed[key] = value
    return formed


def _in_common_keywords(node: Schema) -> Schema:
    """The node, with each keyword that some servers refuse or drop replaced by a common one."""
    node = {key: value for key, value in node.items() if key not in ("discriminator", "$schema")}
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if len(node.get("allOf", ())) == 1 and node.keys() <= {"allOf", "title", "description"}:
        return _in_common_keywords(node.pop("allOf")[0] | node)
    if "array" in node.get("type", ()) and not isinstance(node.get("items"), dict):
        is_tuple = node.get("maxItems") == len(node.get("prefixItems", ())) > 0
        node["items"] = _any_of(node["prefixItems"]) if is_tuple else {}
    return node


def _with_all_properties(root: Schema) -> Schema:
    """The root, with the properties of its alternatives among its own."""
    choices: dict[str, list[Schema]] = {}
    for part in _parts(root, ("allOf", "anyOf", "oneOf")):
        for name, child in part.get("properties", {}).items():
            choices.setdefault(name, []).append(child)
    own = root.get("properties", {})
    properties = {name: own.get(name) or _any_of(each) for name, each in choices.items()}
    required = {
        name: None for part in _parts(root, ("allOf",)) for name in part.get("required", ())
    }
    return root | {"properties": properties} | ({"required": list(required)} if required else {})


def _parts(node: Schema, keywords: tuple[str, ...]) -> Iterator[Schema]:
    yield node
    for key in keywords:
        for child in node.get(key, ()):
            yield from _parts(child, keywords)


def _any_of(choices: list[Schema]) -> Schema:
    distinct = list({json.dumps(each): each for each in choices}.values())
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _without_noise(node: Schema) -> Schema:
    """The node without the keywords that would only lengthen a description."""
    return {
        key: value
        for key, value in node.items()
        if key not in ("title", "$schema") and (key, value) != ("additionalProperties", False)
    }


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


def _described(node: Schema, keywords: Set[str]) -> Schema:
    """The node with only these keywords. The others move into its description."""
    kept = {key: value for key, value in node.items() if key in keywords}
    if notes := _in_words({key: value for key, value in node.items() if key not in keywords}):
        kept["description"] = f"{kept.get('description', '')} ({notes})".lstrip()
    return kept


def _in_words(keywords: Schema) -> str:
    said = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in keywords.items()]
    return ", ".join(said)
