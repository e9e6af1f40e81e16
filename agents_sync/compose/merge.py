"""The state that results when several nodes each changed their own copy of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from agents_sync.errors import OutputError

_ABSENT = object()


def merge(before: Any, results: Sequence[Any], where: str = "state") -> Any:
    """Take each field from the one node that changed it, and what each appended to a list."""
    changed = [result for result in results if result != before]
    if len(changed) < 2:
        return changed[0] if changed else before
    kind = type(changed[0])
    if before is _ABSENT and kind in (list, tuple, dict):
        before = kind()
    if all(type(each) is kind for each in [before, *changed]):
        if kind in (list, tuple) and all(each[: len(before)] == before for each in changed):
            return kind([*before, *[item for each in changed for item in each[len(before) :]]])
        if kind is dict:
            return _merge_fields(before, changed, where)
        if dataclasses.is_dataclass(before) and not isinstance(before, type):
            names = [field.name for field in dataclasses.fields(before) if field.init]
            fields = [{name: getattr(each, name) for name in names} for each in [before, *changed]]
            return dataclasses.replace(before, **_merge_fields(fields[0], fields[1:], where))
        if hasattr(before, "model_copy"):
            merged = _merge_fields(dict(before), [dict(each) for each in changed], where)
            return before.model_copy(update=merged)
    raise OutputError(
        f"Two nodes of one step both changed {where}. "
        "Give each a field of its own, append to a list, or pass join= to the Graph."
    )


def _merge_fields(before: dict[Any, Any], results: list[dict[Any, Any]], where: str) -> Any:
    merged = {
        key: merge(
            before.get(key, _ABSENT), [r.get(key, _ABSENT) for r in results], f"{where}.{key}"
        )
        for key in dict.fromkeys(key for fields in [before, *results] for key in fields)
    }
    return {key: value for key, value in merged.items() if value is not _ABSENT}
