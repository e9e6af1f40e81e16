"""From what a tool returns to the plain data and the files that the model gets.

Tools return what their libraries give them: arrays, tables, querysets, rows and lazy text. Each is
known by its methods, so none of those libraries is imported. `Materializer` reads the lazy parts
and takes the files and sources out, and `result_data` then converts what is left.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from itertools import islice
from typing import Any, NamedTuple

from agents_sync.codec import clip, jsonable, to_text
from agents_sync.errors import ToolError
from agents_sync.model import CancelToken, File, Source

#: How much is read from the iterators and querysets of one result, together.
MAX_LAZY_ITEMS = 10_000
MAX_LAZY_CHARACTERS = 10_000_000

_MAX_LAZY_DEPTH = 20
_SCALARS = frozenset({type(None), bool, int, float})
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


class ResultTooLarge(ToolError):
    """A lazy result went past a limit. The message is for the model."""

    def __init__(self, limit: str) -> None:
        super().__init__(
            f"The tool ran, but its result has more than {limit}, so none of it is shown. "
            "Ask for less."
        )


class _Seen(NamedTuple):
    part: Any
    result: Any
    characters: int


class Materializer:
    """One pass over a result, which reads each iterator and queryset into a list.

    Each file and source is passed to `take`, and replaced by what that returns. A part that holds
    nothing to change is left as it is.
    """

    def __init__(
        self, token: CancelToken, take: Callable[[File | Source], object] = lambda part: part
    ) -> None:
        self._token = token
        self._take = take
        self._items_read = 0
        self._characters = 0
        # By id, since a part may come twice or contain itself. Holding it keeps its id unique.
        self._seen: dict[int, _Seen] = {}

    def of(self, part: Any, depth: int = 0) -> Any:
        """Return `part` with its lazy values read. Raises `ResultTooLarge` or `NoJsonForm`."""
        if type(part) in _SCALARS or depth > _MAX_LAZY_DEPTH:
            return part
        if type(part) in (str, bytes):
            self._characters += len(part)
            return part
        if isinstance(part, File | Source):
            self._characters += len(part.title) + len(part.text) if isinstance(part, Source) else 0
            return self._take(part)
        if seen := self._seen.get(id(part)):
            self._characters += seen.characters
            return seen.result
        before = self._characters
        self._seen[id(part)] = _Seen(part, part, 0)
        result = self._read(part, depth) if _is_lazy(part) else self._changed(part, depth)
        self._seen[id(part)] = _Seen(part, result, self._characters - before)
        return result

    def _within(self, step: Any, item: Any, depth: int) -> Any:
        try:
            return self.of(item, depth + 1)
        except NoJsonForm as error:
            error.steps.append(step)
            raise

    def _changed(self, part: Any, depth: int) -> Any:
        changed = {
            key: result
            for key, item in _items(part).items()
            if (result := self._within(key, item, depth)) is not item
        }
        return _with_items(part, changed) if changed else part

    def _read(self, lazy: Any, depth: int) -> list[Any]:
        items: list[Any] = []
        began_at = self._characters
        with _reading(lazy):
            # Django fetches every row before it yields the first, unless the query has a LIMIT.
            for item in lazy[: MAX_LAZY_ITEMS + 1] if hasattr(lazy, "values_list") else lazy:
                self._token.check()
                items.append(self._within(len(items), item, depth))
                self._items_read += 1
                if self._items_read > MAX_LAZY_ITEMS:
                    raise ResultTooLarge(f"{MAX_LAZY_ITEMS:,} items")
                if self._characters - began_at > MAX_LAZY_CHARACTERS:
                    raise ResultTooLarge(f"{MAX_LAZY_CHARACTERS:,} characters")
        return items


@contextmanager
def _reading(value: object) -> Iterator[None]:
    """Report an exception from reading a lazy value, such as a queryset whose query fails."""
    try:
        yield
    except (NoJsonForm, ResultTooLarge):
        raise
    except Exception as error:
        raise NoJsonForm(value, f" (reading it raised {type(error).__name__})") from error


def _is_lazy(value: Any) -> bool:
    """Whether it is an iterator or a query. A data frame has a query's methods too."""
    cls = value.__class__
    if cls is dict or cls is list:
        return False
    is_query = hasattr(cls, "all") and hasattr(cls, "__iter__") and hasattr(cls, "filter")
    return isinstance(value, Iterator) or (is_query and not hasattr(cls, "to_dict"))


def _listed(value: Iterable[Any]) -> list[Any]:
    """The items of an iterable that `Materializer` did not reach, within the same limit."""
    items = list(islice(value, MAX_LAZY_ITEMS + 1))
    if len(items) > MAX_LAZY_ITEMS:
        raise ResultTooLarge(f"{MAX_LAZY_ITEMS:,} items")
    return items


def _items(value: Any) -> dict[Any, Any]:
    """What a collection, a dataclass or a pydantic model holds."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict(value)
    if issubclass(kind, list | tuple | set | frozenset):
        return dict(enumerate(value))
    if hasattr(kind, "__pydantic_fields_set__"):
        shown = [name for name, field in kind.model_fields.items() if not field.exclude]
    else:
        shown = (
            [field.name for field in dataclasses.fields(kind)]
            if dataclasses.is_dataclass(kind)
            else []
        )
    try:
        return {name: getattr(value, name) for name in shown}
    except Exception:  # A lazy field may fail. That is reported when the result is written.
        return {}


def _with_items(value: Any, changed: dict[Any, Any]) -> Any:
    if getattr(type(value), "__pydantic_root_model__", False):
        return changed["root"]
    if hasattr(type(value), "__pydantic_fields_set__"):
        # The model's other fields keep their aliases and serialisers.
        return value.model_dump(by_alias=True, exclude=set(changed)) | changed
    items = _items(value) | changed
    return list(items.values()) if isinstance(value, list | tuple | set | frozenset) else items


class _Pairs(list[tuple[Any, Any]]):
    """The keys and values of a row, a mapping or a table's column. A key may come twice."""


def result_data(value: Any, depth: int = 0) -> Any:
    """A copy of `value` as plain data. Raises `NoJsonForm` or `ResultTooLarge`."""
    if type(value) in _AS_THEY_ARE or (type(value) is float and math.isfinite(value)):
        return value
    if depth > _MAX_DEPTH:
        raise NoJsonForm(value, " (it is nested too deeply, or contains itself)")
    if type(value) is list:
        return [_part(index, item, depth) for index, item in enumerate(value)]
    if type(value) in (dict, _Pairs):
        return _object(value.items() if type(value) is dict else value, depth)
    with _reading(value):
        simpler = _simpler(value)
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
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, Iterator):
        return _listed(value)
    with suppress(ValueError, TypeError):  # dates, decimals, paths, secrets and the like
        return jsonable(value)
    return _foreign(value, lambda *names: all(hasattr(cls, name) for name in names))


def _foreign(value: Any, has: Callable[..., bool]) -> Any:
    """Convert an object that pydantic does not know. `has` tests its class for attributes."""
    if has("to_dict", "reset_index", "columns"):
        return _table(value)
    if has("to_dict", "tolist") and not _only_counts(value.index):  # a column with labels
        return _Pairs(value.items())
    if has("tolist"):
        # numpy gives a time that is finer than a microsecond as a bare number.
        is_time = getattr(getattr(value, "dtype", None), "kind", "") in ("M", "m")
        listed = (value.astype(str) if is_time and not has("isna") else value).tolist()
        # A long double has no plain form.
        return str(value) if type(listed) is type(value) else listed
    if has("to_dict"):
        return value.to_dict()
    if has("keys", "__getitem__"):  # a driver's row, which iterates over its values
        keys = list(value.keys())
        repeats = len(set(keys)) < len(keys)
        return _Pairs(zip(keys, value if repeats else [value[key] for key in keys], strict=True))
    # Lazy text iterates over its letters, and a stored file over its content.
    is_text = hasattr(value, "casefold") or has("read")
    if has("__iter__") and (has("__len__") or has("all")) and not is_text:
        return _listed(value)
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
