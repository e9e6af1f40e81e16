"""Events as JSON.

Writing goes straight to `json`, since dataclasses-json would take longer than a whole token.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from agents_sync import errors
from agents_sync.codec import decode, encode, jsonable
from agents_sync.codec.plain import fields_of

RESERVED_PREFIX = "agent."


def _write_error(error: BaseException) -> dict[str, Any]:
    data = {"type": type(error).__name__, "message": str(error)}
    return {**data, "for_visitor": told} if (told := errors.for_visitor(error)) else data


def error_named(name: str, message: str) -> BaseException:
    """Make one of our own errors by name, or a new class of that name. It imports nothing."""
    known = vars(errors).get(name) if name.endswith("Error") else None
    error: BaseException = (known or type(name, (errors.AgentsError,), {}))(message)
    return error


def _read_error(data: dict[str, Any]) -> BaseException:
    error = error_named(data["type"], data["message"])
    return errors.restore_for_visitor(error, data.get("for_visitor", {}))


def _write_output(output: object) -> Any:
    try:
        return jsonable(output)
    except ValueError as error:
        raise errors.OutputError(
            f"The output, a {type(output).__name__}, has no JSON form. Give the agent an "
            f"output_type that has one. ({error})"
        ) from error


def _flatten(event: Any) -> dict[str, Any]:
    data = {"type": event.name, "version": event.version, **fields_of(event)}
    data.pop("name", None)
    for key in data.keys() & _WRITERS.keys():
        if data[key] is not None:
            data[key] = _WRITERS[key](data[key])
    return data


# How to write the fields that are not plain data.
_WRITERS: dict[str, Callable[[Any], Any]] = {
    "cause": _write_error,
    "error": _write_error,
    "event": _flatten,
    "output": _write_output,
}


def _descendants(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield from (subclass, *_descendants(subclass))


@cache
def _built_in(base: type) -> dict[object, Any]:
    """The package's own event classes, by name and version, and by the class's name."""
    own = [kind for kind in _descendants(base) if kind.__module__.startswith(f"{__package__}.")]
    return {key: kind for kind in own for key in ((kind.name, kind.version), kind.__name__)}


def _build(data: dict[str, Any], base: type) -> Any:
    name, version, kinds = data["type"], data["version"], _built_in(base)
    kind = kinds.get((name, version))
    if not name.startswith(RESERVED_PREFIX):
        kind = kinds["UserEvent" if "seq" in data else "UserProgress"]
    elif kind is None:
        raise ValueError(f"{name!r} version {version!r} is unknown, so perhaps of a newer release")
    # For each field that is not plain data: how to read it, and a stand-in of its type, since
    # dataclasses-json leaves a field alone if it already holds an instance of the right class.
    readers: dict[str, tuple[Callable[[Any], Any], object]] = {
        "cause": (_read_error, Exception()),
        "error": (_read_error, None),
        "event": (lambda inner: _build(inner, base), base()),
        "output": (lambda output: output, ""),
    }
    special = {
        key: None if data[key] is None else readers[key][0](data[key])
        for key in data.keys() & readers.keys()
    }
    blanks = {key: readers[key][1] for key in special}
    event = replace(decode(kind, {**data, **blanks, "name": name}), **special)
    for key, value in vars(event).items():  # dataclasses-json coerces: "false" would be True.
        given = data.get(key, value)
        if type(value) in (str, int, bool) and type(given) is not type(value):
            raise TypeError(f"{key} cannot be a {type(given).__name__}")
    return event


def to_json(event: Any) -> str:
    return encode(_flatten(event))


def from_json(text: str | bytes, base: type) -> Any:
    """Read an event whose class descends from `base`."""
    try:
        return _build(json.loads(text), base)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise errors.InputError(f"This is not the JSON form of an event: {error!r}.") from error
