"""HTTP headers that repeat parts of a request, so that a gateway can route it without parsing."""

import base64
import re
from collections.abc import Iterator

from agents_sync.mcp.protocol import VERSION_KEY, Json, object_at

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)

#: For each header, the path of the argument that it mirrors.
Mirrors = dict[str, tuple[str, ...]]

_ANNOTATION = "x-mcp-header"
_DATA_KEYWORDS = ("default", "examples", "const", "enum")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def standard_headers(message: Json) -> dict[str, str]:
    """What a request of the stateless revision must carry. Other messages get none."""
    params = object_at(message, "params")
    if not (version := object_at(params, "_meta").get(VERSION_KEY)):
        return {}
    headers = {"MCP-Protocol-Version": version, "Mcp-Method": message["method"]}
    if "name" in params:
        headers["Mcp-Name"] = _header_value(params["name"])
    return headers


def mirrors_in(schema: Json) -> Mirrors:
    """Read a tool's `x-mcp-header` annotations. Raises `ValueError` if one is invalid."""
    mirrors: Mirrors = {}
    for path, node in _subschemas(schema):
        if _ANNOTATION not in node:
            continue
        name = node[_ANNOTATION]
        if not isinstance(name, str) or not HEADER_NAME.fullmatch(name):
            raise ValueError(f"its {_ANNOTATION} is not a header's name")
        if not path or node.get("type") not in ("string", "integer", "boolean"):
            raise ValueError(f"its {_ANNOTATION} is not on a string, integer or boolean property")
        if name.lower() in map(str.lower, mirrors):
            raise ValueError(f"two of its properties have the same {_ANNOTATION}")
        mirrors[name] = path
    return mirrors


def argument_headers(mirrors: Mirrors, arguments: Json) -> dict[str, str]:
    headers = {}
    for name, path in mirrors.items():
        holder = arguments
        for key in path[:-1]:
            holder = object_at(holder, key)
        if isinstance(value := holder.get(path[-1]), str | int | float):
            text = str(value).lower() if isinstance(value, bool) else str(value)
            headers[f"Mcp-Param-{name}"] = _header_value(text)
    return headers


def _header_value(text: str) -> str:
    """The text itself, or base64 if a header would not carry it unchanged."""
    plain = text.isascii() and text.isprintable() and text == text.strip()
    if plain and not (text.startswith("=?base64?") and text.endswith("?=")):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="


def _subschemas(schema: Json) -> Iterator[tuple[tuple[str, ...] | None, Json]]:
    """Every schema within, with its argument's path if only `properties` lead to it."""
    stack: list[tuple[tuple[str, ...] | None, object]] = [((), schema)]
    while stack:
        path, node = stack.pop()
        if isinstance(node, list):
            stack += [(None, each) for each in node]
        elif isinstance(node, dict):
            yield path, node
            for keyword, value in node.items():
                if keyword == "properties" and path is not None:
                    stack += [((*path, k), v) for k, v in object_at(node, keyword).items()]
                elif keyword in _SCHEMA_MAPS:
                    stack += [(None, each) for each in object_at(node, keyword).values()]
                elif keyword not in _DATA_KEYWORDS:
                    stack.append((None, value))
