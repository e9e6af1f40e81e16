"""Values to and from JSON: users' types through pydantic, our own through dataclasses-json.

Both libraries are imported on first use. dataclasses-json coerces silently, so it only ever
reads what `encode` wrote.
"""

import dataclasses
import json
from functools import lru_cache
from types import UnionType
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, Union, cast, get_args, get_origin

from agents_sync.errors import ConfigurationError, StoreError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

T = TypeVar("T")


def jsonable(value: object) -> Any:
    """A deep copy of `value` as plain JSON data. Raises `ValueError` if it has no such form."""
    if value is None or type(value) in (str, int, bool):
        return value
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, inf_nan_mode="strings")


def to_text(value: object) -> str:
    """A value as a model reads it: text as it is, anything else as JSON."""
    if type(value) is str:
        return value
    from pydantic_core import to_jsonable_python

    data = to_jsonable_python(value, fallback=str, bytes_mode="base64")
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _fields(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


#: Our own dataclasses and plain data as one line of ASCII JSON.
encode = json.JSONEncoder(separators=(",", ":"), default=_fields).encode


def decode(cls: type[T], data: dict[str, Any]) -> T:
    """One of our own dataclasses, from the parsed form of what `encode` wrote."""
    from dataclasses_json import DataClassJsonMixin

    from_dict = cast(Any, DataClassJsonMixin.from_dict).__func__
    return cast(T, from_dict(cls, data))


def type_name(form: Any) -> str:
    return form.__name__ if isinstance(form, type) else repr(form).replace("typing.", "")


def alternatives(form: Any) -> tuple[Any, ...]:
    """The members of a union, or else the type alone."""
    return get_args(form) if get_origin(form) in (Union, UnionType) else (form,)


def explain(error: ValueError) -> str:
    """What is wrong with a value, in a few lines that do not repeat the value."""
    from pydantic_core import ValidationError

    if not isinstance(error, ValidationError):
        return str(error)
    faults = [
        f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".removeprefix(": ")
        for fault in error.errors(include_input=False, include_url=False)[:10]
    ]
    return "; ".join(faults)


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


class Codec(Generic[T]):
    """One of the user's types. Its methods raise `ValueError` for a value that does not fit."""

    def __init__(self, form: Any) -> None:
        self.form = form
        self.name = type_name(form)
        self._built = None if form is str else self._build()

    def _build(self) -> "TypeAdapter[T]":
        from pydantic import PydanticUserError, TypeAdapter

        try:
            return TypeAdapter(self.form)
        except (PydanticUserError, TypeError) as error:
            reason = str(error).splitlines()[0]
            raise ConfigurationError(
                f"{self.name} is not a type that pydantic can check. Use a dataclass, a model, "
                f"a TypedDict, an enum or a union of such. ({reason})"
            ) from error

    @property
    def _adapter(self) -> "TypeAdapter[T]":
        if self._built is None:
            self._built = self._build()
        return self._built

    def validate(self, value: object) -> T:
        if self.form is str and type(value) is str:
            return cast(T, value)
        return self._adapter.validate_python(value)

    def parse(self, text: str, *, strict: bool | None = None) -> T:
        return self._adapter.validate_json(text, strict=strict)

    def dump(self, value: T) -> Any:
        return self._adapter.dump_python(
            value, mode="json", by_alias=True, round_trip=True, warnings="error"
        )

    def schema(self) -> dict[str, Any]:
        from pydantic import PydanticUserError

        try:
            return self._adapter.json_schema()
        except PydanticUserError as error:
            reason = str(error).splitlines()[0]
            raise ConfigurationError(
                f"{self.name} has no JSON Schema, so no model can write one. ({reason})"
            ) from error

    def store(self, value: T) -> Any:
        """The stored form of a value. One that would come back different is refused."""
        if self.form is str and type(value) is str:
            return {"value": value}
        try:
            data = {"value": self.dump(value)}
            if len(alternatives(self.form)) > 1:
                data["type"] = type(value).__name__  # two members may have the same fields
            restored = self.restore(data)
            if restored != value and type(value).__eq__ is not object.__eq__:
                raise ValueError("it would not come back the same")
        except (ValueError, TypeError, RecursionError) as error:
            reason = explain(error) if isinstance(error, ValueError) else type(error).__name__
            raise StoreError(
                f"A {type(value).__name__} cannot be stored as {self.name}: {reason}. "
                "Declare a type that describes the value exactly, and that has a JSON form."
            ) from error
        return data

    def restore(self, data: Any) -> T:
        value = data["value"]
        if self.form is str:
            return self.validate(value)
        codec = self
        for member in alternatives(self.form):
            if isinstance(member, type) and member.__name__ == data.get("type"):
                codec = codec_for(member)
        return codec.parse(json.dumps(value))


@lru_cache(maxsize=512)
def _cached(form: Any, spelling: str) -> Codec[Any]:
    return Codec(form)


def codec_for(form: Any) -> Codec[Any]:
    try:
        return _cached(form, repr(form))  # unions are equal in any order, but do not parse alike
    except TypeError:  # an annotation that cannot be hashed
        return Codec(form)
