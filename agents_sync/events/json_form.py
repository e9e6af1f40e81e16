"""Events as JSON.

Writing goes straight to `json`, since dataclasses-json would take longer than a whole token.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from agents_sync import errors
from agents_sync.codec import decode, encode, jsonable
from agents_sync.events import durable, live, outcomes
from agents_sync.events.base import Event

RESERVED_PREFIX = "agent."


def _write_error(error: BaseException) -> dict[str, str]:
    return {"type": type(error).__name__, "message": str(error)}


def _read_error(data: dict[str, str]) -> BaseException:
    """One of our own errors, or a stand-in of the same name: nothing is ever imported."""
    known = {name: cls for name, cls in vars(errors).items() if name.endswith("Error")}
    cls = known.get(data["type"]) or type(data["type"], (errors.AgentsError,), {})
    error: BaseException = cls(data["message"])
    return error


def _write_output(output: object) -> Any:
    try:
        return jsonable(output)
    except ValueError as error:
        raise errors.OutputError(
            f"The output, a {type(output).__name__}, has no JSON form. Give the agent an "
            f"output_type that has one. ({error})"
        ) from error


def _flatten(event: Event) -> dict[str, Any]:
    data = {"type": event.name, "version": event.version, **vars(event)}
    data.pop("name", None)
    for key in data.keys() & _SPECIAL.keys():
        if data[key] is not None:
            data[key] = _SPECIAL[key][0](data[key])
    return data


_BUILT_IN = {
    (kind.name, kind.version): kind
    for module in (live, durable, outcomes)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Event) and kind.name
}


def _build(data: dict[str, Any]) -> Event:
    name, version = data["type"], data["version"]
    kind: Any = _BUILT_IN.get((name, version))
    if not name.startswith(RESERVED_PREFIX):
        kind = durable.UserEvent if "seq" in data else live.UserProgress
    elif kind is None:
        raise ValueError(f"{name!r} version {version!r} is unknown, so perhaps of a newer release")
    special = {
        key: None if data[key] is None else _SPECIAL[key][1](data[key])
        for key in data.keys() & _SPECIAL.keys()
    }
    # dataclasses-json leaves a field alone if it already holds an instance of the right class.
    blanks = {key: _SPECIAL[key][2] for key in special}
    event: Event = replace(decode(kind, {**data, **blanks, "name": name}), **special)
    for key, value in vars(event).items():  # it also coerces: "false" would be True
        given = data.get(key, value)
        if type(value) in (str, int, bool) and type(given) is not type(value):
            raise TypeError(f"{key} cannot be a {type(given).__name__}")
    return event


# Fields that are not plain data: how to write each, how to read it, and a blank of its type.
_SPECIAL: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any], object]] = {
    "cause": (_write_error, _read_error, Exception()),
    "error": (_write_error, _read_error, None),
    "event": (_flatten, _build, Event()),
    "output": (_write_output, lambda data: data, ""),
}


def to_json(event: Event) -> str:
    return encode(_flatten(event))


def to_dict(event: Event) -> dict[str, Any]:
    data: dict[str, Any] = json.loads(to_json(event))
    return data


def from_json(text: str | bytes) -> Event:
    try:
        return _build(json.loads(text))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise errors.InputError(f"This is not the JSON form of an event: {error!r}.") from error
