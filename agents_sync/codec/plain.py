"""Values that need no declared type: plain data, and our own dataclasses.

dataclasses-json coerces silently, so it only ever reads what `encode` wrote.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, Generic, Protocol, TypeVar, cast

T = TypeVar("T")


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
    if value is None or type(value) in (str, bool):
        return value
    return json.loads(_json(value), parse_constant=str)


def to_text(value: object) -> str:
    """A value as a model reads it: text as it is, anything else as JSON."""
    if type(value) is str:
        return value
    text = _json(value, fallback=str, bytes_mode="base64")
    return cast(str, json.loads(text)) if text.startswith('"') else text


def fields_of(value: Any) -> dict[str, Any]:
    """A field marked `omit_default` is written only when it is set, as older readers expect."""
    fields = {name: getattr(value, name) for name in value.__dataclass_fields__}
    for name in _omitted_unless_set(value.__class__):
        if not fields[name]:
            del fields[name]
    return fields


@cache
def _omitted_unless_set(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if "omit_default" in field.metadata]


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


@dataclasses.dataclass(frozen=True)
class Record(Generic[T]):
    """Stores one of our own dataclasses."""

    cls: type[T]

    def store(self, value: T) -> Any:
        return value

    def restore(self, data: Any) -> T:
        return decode(self.cls, data)
