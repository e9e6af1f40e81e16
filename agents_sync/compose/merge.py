"""The state that results when several nodes each changed their own copy of it."""

import dataclasses
from collections.abc import Sequence
from copy import copy
from typing import Any

from agents_sync.errors import OutputError

_ABSENT = object()


def merge(before: Any, results: Sequence[Any], where: str = "state") -> Any:
    """Take each field from the one node that changed it, and what each added to a list or set.

    Anything else is refused. That includes two equal changes, since each may be `count + 1`.
    """
    changed = [result for result in results if not _same(result, before)]
    if len(changed) < 2:
        return changed[0] if changed else before
    kind = type(changed[0])
    if before is _ABSENT and kind in (list, tuple, dict, set, frozenset):
        before = kind()
    if all(type(each) is kind for each in [before, *changed]):
        if kind in (list, tuple) and all(_same(each[: len(before)], before) for each in changed):
            return kind([*before, *[item for each in changed for item in each[len(before) :]]])
        if kind in (set, frozenset) and all(each >= before for each in changed):
            return before.union(*changed)
        if _has_fields(before):
            return _merge_fields(before, changed, where)
    raise OutputError(
        f"Two nodes of one step both changed {where}. "
        "Give each a field of its own, append to a list, or pass join= to the Graph."
    )


def _merge_fields(before: Any, changed: list[Any], where: str) -> Any:
    old, *results = versions = [_fields(each) for each in [before, *changed]]
    merged = copy(before)
    for key in dict.fromkeys(key for fields in versions for key in fields):
        new = [fields.get(key, _ABSENT) for fields in results]
        value = merge(old.get(key, _ABSENT), new, f"{where}.{key}")
        if value is old.get(key, _ABSENT):
            continue
        if type(merged) is dict:
            merged[key] = value
            if value is _ABSENT:
                del merged[key]
        elif dataclasses.is_dataclass(merged):
            object.__setattr__(merged, key, value)  # it may be frozen
        elif key in (merged.__pydantic_private__ or ()):
            setattr(merged, key, value)
        else:
            merged = merged.model_copy(update={key: value})
    return merged


def _has_fields(value: object) -> bool:
    is_record = dataclasses.is_dataclass(value) or hasattr(value, "model_copy")
    return type(value) is dict or (is_record and not isinstance(value, type))


def _fields(value: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return value if type(value) is dict else {**dict(value), **(value.__pydantic_private__ or {})}


def _same(one: Any, other: Any) -> bool:
    """Unlike `==`, it sees fields that a class leaves out of its comparison, and NaN as itself."""
    if type(one) is type(other):
        if _has_fields(one):
            one, other = _fields(one), _fields(other)
            return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
        if isinstance(one, list | tuple):
            return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other or (one != one and other != other))
