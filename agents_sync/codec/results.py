"""What a tool returns, as plain JSON data.

Tools return what their libraries give them: arrays, tables, querysets, rows and lazy text. Each is
known by its methods, so none of those libraries is imported.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from agents_sync.codec.plain import jsonable, to_text
from agents_sync.codec.typed import clip

_MAX_DEPTH = 200
_AS_THEY_ARE = frozenset({type(None), bool, int, str})
#: Rows are full of these modules' values, so they go to pydantic without the other checks.
_COMMON_MODULES = frozenset({"datetime", "decimal", "uuid"})
#: pandas' missing values. One of them is a datetime, which pydantic would write as a real date.
_MISSING = frozenset({"NAType", "NaTType"})
#: How Python's default repr ends.
ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+(?=>)")


class NoJsonForm(ValueError):
    """A part of a result cannot be written. The message gives its path and type, not its value."""

    def __init__(self, value: object, reason: str) -> None:
        self.kind = value.__class__.__name__
        self.reason = reason
        #: The steps that lead to the part, innermost first.
        self.steps: list[str | int] = []

    def __str__(self) -> str:
        path = clip("".join(f"[{step!r}]" for step in reversed(self.steps)))
        return f"result{path}, of type {self.kind}, has no JSON form{self.reason}"


class _Pairs(list[tuple[Any, Any]]):
    """The keys and values of a row, a mapping or a table's column. A key may come twice."""


def result_data(value: Any, depth: int = 0) -> Any:
    """A copy of `value` as plain data. Raises `NoJsonForm`. Lazy values are evaluated."""
    if type(value) in _AS_THEY_ARE or (type(value) is float and math.isfinite(value)):
        return value
    if depth > _MAX_DEPTH:
        raise NoJsonForm(value, " (it is nested too deeply, or contains itself)")
    if type(value) is list:
        return [_part(index, item, depth) for index, item in enumerate(value)]
    if type(value) in (dict, _Pairs):
        return _object(value.items() if type(value) is dict else value, depth)
    try:
        simpler = _simpler(value)
    except NoJsonForm:
        raise
    except Exception as error:  # such as a queryset whose query fails
        raise NoJsonForm(value, f" (reading it raised {type(error).__name__})") from error
    return result_data(simpler, depth + 1)


def _part(step: str | int, value: Any, depth: int) -> Any:
    try:
        return result_data(value, depth + 1)
    except NoJsonForm as error:
        error.steps.append(step)
        raise


def _object(pairs: Iterable[tuple[Any, Any]], depth: int) -> Any:
    """An object or, if it would lose a value because two have one key, a list of pairs."""
    named = [(key if type(key) is str else _key(key, depth), value) for key, value in pairs]
    fields = [(key, _part(key, value, depth)) for key, value in named]
    data = dict(fields)
    return data if len(data) == len(fields) else list(map(list, fields))


def _key(key: Any, depth: int) -> str:
    data = result_data(key, depth + 1)
    if isinstance(data, list):
        return ",".join(map(to_text, data))
    return "None" if data is None else to_text(data)


def _simpler(value: Any) -> Any:
    """Convert the value itself to a plainer one. Its items are converted later."""
    cls = value.__class__  # for a lazy proxy, this is the class of what it stands for
    if cls is type(value) and cls.__module__ in _COMMON_MODULES:
        import pydantic_core

        return pydantic_core.to_jsonable_python(value, fallback=_text)
    if cls.__name__ in _MISSING:
        return None
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes | bytearray | memoryview):
        return _bytes(bytes(value))
    if hasattr(cls, "__pydantic_serializer__"):
        with suppress(ValueError):
            return jsonable(value)
        return cls.__pydantic_serializer__.to_python(value, by_alias=True, warnings=False)
    if dataclasses.is_dataclass(cls):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(cls, "_mapping") and hasattr(cls, "_fields"):  # SQLAlchemy's Row
        return _Pairs(zip(value._fields, value, strict=True))
    if isinstance(value, Mapping):
        return _Pairs(value.items())
    if isinstance(value, list | tuple | set | frozenset | Iterator):
        return list(value)
    with suppress(ValueError, TypeError):  # dates, decimals, paths, secrets and the like
        return jsonable(value)
    return _foreign(value, lambda *names: all(hasattr(cls, name) for name in names))


def _foreign(value: Any, has: Callable[..., bool]) -> Any:
    """An object that pydantic does not know. `has` says whether its class has these attributes."""
    if has("to_dict", "reset_index", "columns"):
        return _table(value)
    if has("to_dict", "tolist") and not _only_counts(value.index):  # a column with labels
        return _Pairs(value.items())
    if has("tolist"):
        # numpy gives a time that is finer than a microsecond as a bare number.
        is_time = getattr(getattr(value, "dtype", None), "kind", "") in ("M", "m")
        listed = (value.astype(str) if is_time and not has("isna") else value).tolist()
        return (
            str(value) if type(listed) is type(value) else listed
        )  # a long double has no plain form
    if has("to_dict"):
        return value.to_dict()
    if has("keys", "__getitem__"):  # a driver's row, which iterates over its values
        keys = list(value.keys())
        repeats = len(set(keys)) < len(keys)
        return _Pairs(zip(keys, value if repeats else [value[key] for key in keys], strict=True))
    # Lazy text iterates over its letters, and a stored file over its content.
    is_text = hasattr(value, "casefold") or has("read")
    if has("__iter__") and (has("__len__") or has("all")) and not is_text:
        return list(value)
    return _text(value)


def _text(value: Any) -> str:
    """What the class's own `__str__` gives. A default one tells the model nothing."""
    method = value.__class__.__str__
    if getattr(method, "__module__", "") == "django.db.models.base":
        raise NoJsonForm(value, " (use .values() for a model that has no __str__ of its own)")
    if method is object.__str__ or ADDRESS.search(text := str(value)):
        raise NoJsonForm(value, "")
    return str.__str__(text)  # a plain str, where `__str__` has returned a subclass


def _bytes(data: bytes) -> str:
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode()
    return f"<{len(data)} bytes of binary data>"


def _table(frame: Any) -> list[_Pairs]:
    """A data frame's rows. Its index comes first in each, unless it only numbers them."""
    index = frame.index
    if index.names != [None] or index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True)
    rows = frame.itertuples(index=False, name=None)
    names = [
        tuple(level for level in name if level != "") if isinstance(name, tuple) else name
        for name in frame.columns
    ]
    return [_Pairs(zip(names, row, strict=True)) for row in rows]


def _only_counts(index: Any) -> bool:
    return bool(index.names == [None] and index.tolist() == list(range(len(index))))
