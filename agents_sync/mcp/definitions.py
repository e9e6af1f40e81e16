"""Reading a server's list of tools."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from agents_sync._log import logger
from agents_sync.mcp.headers import Mirrors, mirrors_in
from agents_sync.mcp.protocol import Json, object_at

_MAX_NAME = 64
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


@dataclass(frozen=True)
class Definition:
    name: str
    description: str
    schema: Json
    mirrors: Mirrors


def read_definitions(listed: Iterable[object], server: str) -> dict[str, Definition]:
    """The tools by name. A faulty one is logged and left out, so that the others still work."""
    definitions = {}
    for each in listed:
        try:
            definition = _definition(each)
        except ValueError as error:
            name = each.get("name") if isinstance(each, dict) else None
            logger.warning("Tool %.80r of the MCP server %s is left out: %s.", name, server, error)
        else:
            definitions[definition.name] = definition
    return definitions


def _definition(listed: object) -> Definition:
    if not isinstance(listed, dict) or not isinstance(name := listed.get("name"), str) or not name:
        raise ValueError("it has no name")
    schema = {"type": "object", **object_at(listed, "inputSchema")}
    if schema.get("properties") is None:  # Some providers refuse an object without them.
        schema["properties"] = {}
    if schema["type"] != "object" or not isinstance(schema["properties"], dict):
        raise ValueError("its input schema is not that of an object")
    description = str(listed.get("description") or listed.get("title") or "")
    return Definition(name, description, schema, mirrors_in(schema))


def names_for_model(names: Iterable[str], prefix: str) -> dict[str, str]:
    """Map each tool's name to one that providers accept.

    They refuse `files.read`, or a long one.
    """
    cleaned = {name: prefix + _NOT_IN_A_NAME.sub("_", name) for name in names}
    counts = Counter(cleaned.values())
    for name, clean in cleaned.items():
        if len(clean) > _MAX_NAME or (counts[clean] > 1 and clean != prefix + name):
            digest = hashlib.sha256(name.encode()).hexdigest()[:8]
            cleaned[name] = f"{clean[: _MAX_NAME - 9]}_{digest}"
    return cleaned
