"""Checking JSON data against a JSON Schema, for schemas that no Python type stands behind.

What cannot be checked here passes: `format`, `unevaluated...`, a pattern that Python's `re` does
not know, and a `$ref` to another document, which is never fetched.
"""

import json
import operator
import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

#: The keys and indexes that lead to a part of some data.
Path = tuple[str | int, ...]
Fault = tuple[Path, str]

_TYPES: dict[str, Any] = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": int | float,
    "string": str,
    "array": list,
    "object": dict,
}

#: For each keyword: the type that it applies to, the test, and the words for a failure.
_BOUNDS = {
    "minimum": ("number", operator.ge, "at least {}"),
    "maximum": ("number", operator.le, "at most {}"),
    "exclusiveMinimum": ("number", operator.gt, "more than {}"),
    "exclusiveMaximum": ("number", operator.lt, "less than {}"),
    "multipleOf": ("number", lambda n, of: _is_multiple(n, of), "a multiple of {}"),
    "minLength": ("string", operator.ge, "at least {} characters long"),
    "maxLength": ("string", operator.le, "at most {} characters long"),
    "minItems": ("array", operator.ge, "at least {} items long"),
    "maxItems": ("array", operator.le, "at most {} items long"),
    "minProperties": ("object", operator.ge, "an object of at least {} fields"),
    "maxProperties": ("object", operator.le, "an object of at most {} fields"),
}


def is_of_type(data: object, name: str) -> bool:
    if isinstance(data, bool):
        return name == "boolean"
    if name == "integer" and isinstance(data, float):
        return data.is_integer()
    return isinstance(data, _TYPES.get(name, object))


def keyword(node: Any, name: str, kind: type[Any]) -> Any:
    """A keyword's value, or an empty one if it is missing or is not of the kind that it must be."""
    value = node.get(name) if isinstance(node, dict) else None
    return value if isinstance(value, kind) else kind()


def types_of(node: Any) -> list[str]:
    """The types that a schema names. If it names none, it takes any."""
    named = keyword(node, "type", list) or [keyword(node, "type", str)]
    return [*filter(None, named)] + (["null"] if any(named) and node.get("nullable") else [])


def schemas_of_part(node: Any, key: str | int) -> list[Any]:
    """The schemas that one field of an object, or one item of an array, must fit."""
    if not isinstance(node, dict):
        return []
    if isinstance(key, int):
        if isinstance(node.get("items"), list):  # how drafts before 2020 describe a tuple
            return node["items"][key : key + 1] or [node.get("additionalItems", True)]
        return keyword(node, "prefixItems", list)[key : key + 1] or [node.get("items", True)]
    patterns, named = keyword(node, "patternProperties", dict), keyword(node, "properties", dict)
    found = [each for pattern, each in patterns.items() if _matches(pattern, key)]
    found += [named[key]] if key in named else []
    return found or [node.get("additionalProperties", True)]


class Schema:
    """A schema document. A `node` is the whole of it, or a schema inside it."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root

    def referent(self, node: Any) -> Any:
        """What a node's `$ref` points at. If that is not in this document, any data fits it."""
        target: Any = self.root
        document, *steps = unquote(keyword(node, "$ref", str)).split("/")
        with suppress(LookupError, TypeError, ValueError):
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
            return target if document == "#" else True
        return True

    def fits(self, data: Any, node: Any) -> bool:
        return next(self.faults(data, node), None) is None

    def faults(self, data: Any, node: Any, path: Path = ()) -> Iterator[Fault]:
        if node is False:
            yield path, "Not permitted"
        if not isinstance(node, dict):
            return
        if (types := types_of(node)) and not any(is_of_type(data, each) for each in types):
            yield path, f"Input should be of type {' or '.join(types)}"
            return
        yield from ((path, f"Input should be {wanted}") for wanted in _unmet(data, node))
        if isinstance(data, dict):
            missing = [name for name in keyword(node, "required", list) if name not in data]
            yield from (((*path, name), "Field required") for name in missing)
        if isinstance(data, dict | list):
            for key in data if isinstance(data, dict) else range(len(data)):
                for each in schemas_of_part(node, key):
                    yield from self.faults(data[key], each, (*path, key))
        yield from self._faults_of_combination(data, node, path)

    def _faults_of_combination(self, data: Any, node: Any, path: Path) -> Iterator[Fault]:
        required = [*keyword(node, "allOf", list), self.referent(node)]
        if "if" in node:
            required.append(node.get("then" if self.fits(data, node["if"]) else "else"))
        for each in required:
            yield from self.faults(data, each, path)
        for name in ("anyOf", "oneOf"):
            options = keyword(node, name, list)
            first_faults = [next(self.faults(data, each, path), None) for each in options]
            if options and all(first_faults):
                yield from filter(None, first_faults)
            elif name == "oneOf" and first_faults.count(None) > 1 and not _refers_out(options):
                yield path, "Input should fit only one of its schemas"
        if "not" in node and not _refers_out(node["not"]) and self.fits(data, node["not"]):
            yield path, "Not permitted"


def _refers_out(node: Any) -> bool:
    """Whether a schema refers to another document, so that data only seems to fit it."""
    return bool(re.search(r'"\$ref": "[^#]', json.dumps(node)))


def _unmet(data: Any, node: dict[str, Any]) -> Iterator[str]:
    """The ways in which the value itself, apart from its items, breaks a node's rules."""
    options = [node["const"]] if "const" in node else keyword(node, "enum", list)
    if options and _comparable(data) not in map(_comparable, options):
        yield " or ".join(json.dumps(each, ensure_ascii=False) for each in options)
    for name, bound in node.items():
        if name in _BOUNDS and is_of_type(bound, "number"):
            kind, holds, words = _BOUNDS[name]
            if is_of_type(data, kind) and not holds(data if kind == "number" else len(data), bound):
                yield words.format(bound)
    if isinstance(data, str) and not _matches(keyword(node, "pattern", str), data):
        yield f"a match for the pattern {node['pattern']}"
    unique = isinstance(data, list) and node.get("uniqueItems")
    if unique and len(set(map(_comparable, data))) < len(data):
        yield "an array with no item twice"


def _comparable(data: Any) -> object:
    """In JSON, 1 equals 1.0 but not true."""
    if isinstance(data, dict):
        return frozenset((key, _comparable(value)) for key, value in data.items())
    if isinstance(data, list):
        return list, *map(_comparable, data)
    return isinstance(data, bool), data


def _is_multiple(number: float, of: float) -> bool:
    return not of or not Fraction(str(number)) % Fraction(str(of))


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(re.search(pattern, text))
    except re.error:
        return True
