"""Values of users' declared types: checked, described, and stored so that they come back."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, get_origin

from agents_sync.codec.forms import forms_in, type_name, typed_dicts_admitted
from agents_sync.codec.plain import jsonable
from agents_sync.errors import ConfigurationError, StoreError

if TYPE_CHECKING:
    from pydantic import TypeAdapter
from agents_sync.frozen import frozen

T = TypeVar("T")

#: The indexes, keys and field names that lead to a part of a value.
_Place = list[str | int]


def clip(text: str, length: int = 200) -> str:
    """Shorten a text of any size, so that an error can quote it."""
    return text if len(text) <= length else f"{text[:length]}..."


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def explain(error: ValueError) -> str:
    """What is wrong with a value, in a few lines that do not repeat the value."""
    from pydantic_core import ValidationError

    if not isinstance(error, ValidationError):
        return str(error)
    faults = [
        f"{clip('.'.join(map(str, fault['loc'])))}: {clip(fault['msg'], 1000)}".removeprefix(": ")
        for fault in error.errors(include_input=False, include_url=False)[:10]
    ]
    return "; ".join(faults)


class Codec(Generic[T]):
    """One of the user's types. Its methods raise `ValueError` for a value that does not fit."""

    def __init__(self, form: Any) -> None:
        self.form = form
        self.name = type_name(form)
        self._built = None if form is str else self._build()

    def _build(self) -> "TypeAdapter[T]":
        from pydantic import TypeAdapter

        try:
            with typed_dicts_admitted(self.form):
                adapter: TypeAdapter[T] = TypeAdapter(self.form)
                if not adapter.pydantic_complete:
                    adapter.rebuild()  # The type names something undefined, so this raises.
            return adapter
        except Exception as error:
            raise ConfigurationError(
                f"{self.name} is not a type that pydantic can check. Use a dataclass, a model, "
                f"a TypedDict, an enum or a union of such. ({first_line(error)})"
            ) from error

    @property
    def _adapter(self) -> "TypeAdapter[T]":
        if self._built is None:
            self._built = self._build()
        return self._built

    def validate(self, value: object) -> T:
        if self.form is str and type(value) is str:
            return cast(T, value)
        return self._adapter.validate_python(value, by_name=True)  # a TypedDict's keys are names

    def parse(self, text: str, *, strict: bool | None = None) -> T:
        return self._adapter.validate_json(text, strict=strict)

    def dump(self, value: T, *, by_alias: bool = True) -> Any:
        return self._adapter.dump_python(
            value, mode="json", by_alias=by_alias, round_trip=True, warnings="error"
        )

    def schema(self) -> dict[str, Any]:
        from pydantic import PydanticUserError

        from agents_sync.codec.describing import ForModels

        try:
            return self._adapter.json_schema(schema_generator=ForModels)
        except PydanticUserError as error:
            raise ConfigurationError(
                f"{self.name} has no JSON Schema, so no model can write one. ({first_line(error)})"
            ) from error

    def reading_schema(self) -> dict[str, Any]:
        """The schema by which a model's text is read as this type."""
        from agents_sync.codec.describing import ForReading

        return self._adapter.json_schema(schema_generator=ForReading)

    def store(self, value: T) -> Any:
        """The stored form of a value. One that would come back different is refused."""
        if self.form is str and type(value) is str:
            return {"value": value}
        try:
            return self._store(value)
        except (ValueError, TypeError, RecursionError) as error:
            reason = explain(error) if isinstance(error, ValueError) else type(error).__name__
            raise StoreError(
                f"A {type(value).__name__} cannot be stored as {self.name}: {reason}. "
                "Declare a type that describes the value exactly, and that has a JSON form."
            ) from error

    def _store(self, value: T) -> Any:
        """Store fields by alias, or by name if an alias serves only reading or only writing."""
        with suppress(ValueError):
            return self._checked(value, {"value": self.dump(value)})
        return self._checked(value, {"value": self.dump(value, by_alias=False), "by_name": True})

    def _checked(self, value: T, data: dict[str, Any]) -> Any:
        """Return `data` once it is sure to restore to `value`, or raise `ValueError`.

        Two members of a union may have the same JSON. So each part that would come back as the
        wrong one is stored again, in `exact`, with the name of its own type.
        """
        differences = list(_differences(value, self.restore(data), []))
        exact = [
            {"place": place, **stored}
            for place, part, restored in differences
            if type(part) is not type(restored) and (stored := self._store_exactly(part))
        ]
        if exact:
            data["exact"] = exact
            differences = list(_differences(value, self.restore(data), []))
        if any(part != restored for _, part, restored in differences):
            raise ValueError("it would not come back the same")
        return data

    def _store_exactly(self, part: object) -> Any:
        for name, form in self._forms.items():
            if (get_origin(form) or form) is type(part):
                with suppress(ValueError):
                    return {"type": name, **codec_for(form)._store(part)}
        return None

    @cached_property
    def _forms(self) -> dict[str, Any]:
        return {type_name(form): form for form in forms_in(self.form)}

    def restore(self, data: Any) -> T:
        if self.form is str:
            return self.validate(data["value"])
        naming: Any = {"by_alias": False, "by_name": True} if "by_name" in data else {}
        value = self._adapter.validate_json(json.dumps(data["value"]), **naming)
        for exact in data.get("exact", ()):
            if exact["type"] not in self._forms:
                raise ValueError(f"{self.name} no longer has a {exact['type']} in it")
            part = codec_for(self._forms[exact["type"]]).restore(exact)
            value = _replaced(value, exact["place"], part)
        return value


@frozen()
class OutputCodec(Generic[T]):
    """Stores a turn's output, which is also read as plain data by those who lack its type.

    That data is kept too if it is not the stored form, as when a model has computed fields.
    """

    codec: Codec[T]

    def store(self, value: T) -> Any:
        data = self.codec.store(value)
        with suppress(ValueError):
            if self.codec.form is not str and (plain := jsonable(value)) != data["value"]:
                data["plain"] = plain
        return data

    def restore(self, data: Any) -> T:
        return self.codec.restore(data)

    @staticmethod
    def plain(data: Any) -> Any:
        """The output as JSON data, as a `Completed` event has it in its JSON form."""
        return data.get("plain", data["value"])


def _parts(value: Any) -> dict[Any, Any] | None:
    if type(value) in (list, tuple):
        return dict(enumerate(value))
    if type(value) is dict:
        return value if all(type(key) in (str, int) for key in value) else None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if fields := getattr(type(value), "model_fields", None):
        return {name: getattr(value, name) for name, field in fields.items() if not field.exclude}
    return None


def holds_set(value: Any) -> bool:
    """Whether a set is among a value's items or fields, at any depth."""
    if isinstance(value, set | frozenset):
        return True
    parts = value if isinstance(value, dict) else _parts(value) or {}
    return any(map(holds_set, parts.values()))


def _differences(value: Any, restored: Any, place: _Place) -> Iterator[tuple[_Place, Any, Any]]:
    """The smallest parts in which two values differ. Equal values of one type have none."""
    if type(value) is type(restored):
        if value == restored:
            return
        ours, theirs = _parts(value), _parts(restored)
        if ours is not None and theirs is not None and ours.keys() == theirs.keys():
            found = [d for key in ours for d in _differences(ours[key], theirs[key], [*place, key])]
            # An object may also differ in what is not a field, unless it never equals another.
            kind: Any = type(value)
            if found or kind.__eq__ is object.__eq__ or kind in (list, tuple, dict):
                yield from found
                return
    yield place, value, restored


def _replaced(value: Any, place: _Place, part: Any) -> Any:
    """Put `part` at `place` in `value`. Nobody else has `value` yet, so it may be changed."""
    if not place:
        return part
    key, *rest = place
    if isinstance(value, tuple):
        return tuple(_replaced(list(value), place, part))
    if isinstance(value, list | dict):
        items: Any = value
        items[key] = _replaced(items[key], rest, part)
    else:
        object.__setattr__(value, str(key), _replaced(getattr(value, str(key)), rest, part))
    return value


@lru_cache(maxsize=512)
def _cached(form: Any, spelling: str) -> Codec[Any]:
    """`spelling` is only part of the cache's key."""
    return Codec(form)


def codec_for(form: Any) -> Codec[Any]:
    try:
        return _cached(form, repr(form))  # unions are equal in any order, but do not parse alike
    except TypeError:  # an annotation that cannot be hashed
        return Codec(form)
