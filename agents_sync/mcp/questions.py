"""A server's question to the user (an elicitation), and turning a reply into its answer."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from agents_sync.codec import jsonable
from agents_sync.errors import InputError
from agents_sync.mcp.channel import DECLINED
from agents_sync.mcp.protocol import Json, object_at

_WORDS = dict.fromkeys(("y", "yes", "true"), True) | dict.fromkeys(("n", "no", "false"), False)
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "string": ((str,), "text"),
    "integer": ((int,), "a whole number"),
    "number": ((int, float), "a number"),
    "boolean": ((bool,), "yes or no"),
    "array": ((list,), "a list"),
}


def answer(params: Json, ask: Callable[[Json], object], tries: float) -> Json:
    """Put the question to `ask`, and again with a `problem` while its reply does not fit.

    Raises `InputError` if the last of `tries` does not fit.
    """
    question: Json = {"message": str(params.get("message", ""))}
    if params.get("mode") == "url":
        question["url"] = str(params.get("url", ""))
    else:
        question["schema"] = object_at(params, "requestedSchema")
    while True:
        reply = ask(question)
        try:
            return _result(question, jsonable(reply))
        except ValueError as error:
            if (tries := tries - 1) <= 0:
                raise InputError(f"The reply to an MCP server does not fit: {error}") from None
            question = {**question, "problem": str(error)}


def _result(question: Json, reply: Any) -> Json:
    if reply is None or (isinstance(reply, str) and not reply.strip()):
        return DECLINED
    schema = object_at(question, "schema")
    properties = object_at(schema, "properties")
    fields = {name: object_at(properties, name) for name in properties}
    if isinstance(reply, str) and reply.lstrip().startswith("{"):
        with suppress(ValueError):
            parsed = json.loads(reply)
            # A lone field may take text that only looks like a form.
            reply = parsed if len(fields) != 1 or parsed.keys() == fields.keys() else reply
    if not isinstance(reply, dict):
        if len(fields) == 1:
            reply = dict.fromkeys(fields, reply)
        elif _is_yes(fields, reply):
            reply = {}
        else:
            return DECLINED
    if "url" in question:
        return {"action": "accept"}
    return {"action": "accept", "content": _content(fields, schema.get("required"), reply)}


def _is_yes(fields: Json, reply: object) -> bool:
    """Read a lone value as a yes or a no, which is all it can be unless the form has one field."""
    if isinstance(value := _from_text("boolean", reply), bool):
        return value
    wanted = f"a JSON object with the fields {', '.join(fields)}" if fields else "yes or no"
    raise ValueError(f"Reply with {wanted}.")


def _content(fields: Json, required: object, reply: Json) -> Json:
    if unknown := [name for name in reply if name not in fields]:
        raise ValueError(f"There is no field {unknown[0]!r}. The fields are: {', '.join(fields)}.")
    content = {}
    for name, field in fields.items():
        if reply.get(name) is not None:
            content[name] = _checked(repr(name), field, reply[name])
        elif "default" in field:
            content[name] = field["default"]
        elif isinstance(required, list) and name in required:
            raise ValueError(f"{name!r} is required.")
    return content


def _checked(label: str, field: Json, value: Any) -> Any:
    """Check the type and the choices. Finer rules, such as a minimum, are left to the server."""
    kind = str(field.get("type"))
    value = _from_text(kind, value)
    if kind in _TYPES and type(value) not in _TYPES[kind][0]:
        raise ValueError(f"{label} must be {_TYPES[kind][1]}.")
    titled = field.get("oneOf")
    choices = field.get("enum") or (
        isinstance(titled, list) and [each.get("const") for each in titled if type(each) is dict]
    )
    if not isinstance(choices, list) or not choices or value in choices:
        return value
    alike = [each for each in choices if str(each).lower() == str(value).strip().lower()]
    if len(alike) != 1:
        raise ValueError(f"{label} must be one of: {', '.join(map(str, choices))}.")
    return alike[0]


def _from_text(kind: str, value: object) -> object:
    """Convert text to the field's type if possible, since terminals and pages give only text."""
    if isinstance(value, str):
        if kind == "boolean":
            return _WORDS.get(value.strip().lower(), value)
        if kind == "array":
            return [item.strip() for item in value.split(",")]
        with suppress(ValueError):
            if kind == "integer":
                return int(value)
            if kind == "number" and math.isfinite(float(value)):
                return float(value)
    return value
