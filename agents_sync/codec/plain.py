"""Values that need no declared type: plain data, and our own dataclasses.

dataclasses-json coerces silently, so it only ever reads what `encode` wrote.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, Generic, Protocol, TypeVar, cast

from agents_sync.frozen import frozen

T = TypeVar("T")

_AS_THEY_ARE = (str, bool, type(None))


def _json(value: object, **options: Any) -> str:
    from pydantic_core import to_jsonable_python

    plain: Callable[[object], Any] = partial(to_jsonable_python, **options)
    with suppress(UnicodeEncodeError):  # pydantic refuses a key such as an undecodable file name
        value = plain(value)
    try:
        return json.dumps(value, ensure_ascii=False, default=plain)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from error


def jsonable(value: object) -> Any:
    """A deep copy of `value` as plain JSON data. Raises `ValueError` if it has no such form.

    JSON has no NaN or infinity, so those become the strings "NaN" and "Infinity".
    """
    if type(value) in _AS_THEY_ARE:
        return value
    if type(value) is dict and all(
        type(k) is str and type(v) in _AS_THEY_ARE for k, v in value.items()
    ):
        return dict(value)
    return json.loads(_json(value), parse_constant=str)


def to_text(value: object) -> str:
    """A value as a model reads it: text as it is, anything else as JSON."""
    if type(value) is str:
        return value
    text = _json(value, fallback=str, bytes_mode="base64")
    return cast(str, json.loads(text)) if text.startswith('"') else text


def omitted_if(default: T, **options: Any) -> T:
    """A dataclass field that JSON leaves out while it has its default, to keep records small."""
    return dataclasses.field(default=default, metadata={"omitted": True}, **options)


def fields_of(value: Any) -> dict[str, Any]:
    """The fields that JSON has for one of our own dataclasses."""
    fields = {}
    for name, default in _layout(value.__class__):
        found = getattr(value, name)
        if default is dataclasses.MISSING or found != default:
            fields[name] = found
    return fields


@cache
def _layout(cls: Any) -> list[tuple[str, object]]:
    """A class's field names, each with the value for which it is left out, or else `MISSING`."""
    return [
        (each.name, each.default if "omitted" in each.metadata else dataclasses.MISSING)
        for each in dataclasses.fields(cls)
    ]


#: Our own dataclasses and plain data as one line of ASCII JSON.
encode = json.JSONEncoder(separators=(",", ":"), default=fields_of).encode


def from_fields(cls: type[T], data: Mapping[str, Any]) -> T:
    """One of our own dataclasses, from values that need no decoding. Unknown fields are ignored."""
    try:
        return cls(**data)
    except TypeError:
        known = cast(Any, cls).__dataclass_fields__
        return cls(**{name: value for name, value in data.items() if name in known})


def decode(cls: type[T], data: dict[str, Any]) -> T:
    """One of our own dataclasses, from the parsed form of what `encode` wrote."""
    from dataclasses_json import DataClassJsonMixin

    from_dict = cast(Any, DataClassJsonMixin.from_dict).__func__
    return cast(T, from_dict(cls, data))


class Storable(Protocol[T]):
    """How a task's result is written to a store, and read back."""

    def store(self, value: T, /) -> Any: ...

    def restore(self, data: Any, /) -> T: ...


@frozen()
class Record(Generic[T]):
    """Stores one of our own dataclasses."""

    cls: type[T]

    def store(self, value: T) -> Any:
        return value

    def restore(self, data: Any) -> T:
        return decode(self.cls, data)
