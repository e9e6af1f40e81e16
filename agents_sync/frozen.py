"""Frozen dataclasses that are quick to define and to copy.

`dataclass` compiles six methods for each class, which would be a third of the time that importing
this package takes. Three of them are the same for every class, so they are written here once.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from reprlib import recursive_repr
from typing import TYPE_CHECKING, Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(*, kw_only: bool = False, slots: bool = False) -> Callable[[type[T]], type[T]]:
    """Like `dataclass(frozen=True)`."""

    def decorate(cls: Any) -> Any:
        cls.__doc__ = cls.__doc__ or f"{cls.__name__}."  # Or dataclass works out a signature.
        cls.__repr__, cls.__eq__, cls.__hash__ = vars(cls).get("__repr__", _repr), _eq, _hash
        options = {"kw_only": kw_only, "slots": slots, "repr": False, "eq": False}
        return dataclasses.dataclass(frozen=True, **options)(cls)

    return decorate


@cache
def _names(cls: Any, purpose: str) -> list[str]:
    fields = dataclasses.fields(cls)
    if purpose == "hash":
        return [each.name for each in fields if each.hash or (each.hash is None and each.compare)]
    return [each.name for each in fields if getattr(each, purpose)]


def _values(value: Any, purpose: str) -> tuple[object, ...]:
    return tuple([getattr(value, name) for name in _names(value.__class__, purpose)])


@recursive_repr()
def _repr(self: Any) -> str:
    fields = [f"{name}={getattr(self, name)!r}" for name in _names(self.__class__, "repr")]
    return f"{type(self).__qualname__}({', '.join(fields)})"


def _eq(self: object, other: object) -> Any:
    if type(other) is not type(self):
        return NotImplemented
    return _values(self, "compare") == _values(other, "compare")


def _hash(self: object) -> int:
    return hash(_values(self, "hash"))


if TYPE_CHECKING:
    from dataclasses import replace as copy_with
else:

    def copy_with(value, /, **changes):
        """Like `dataclasses.replace`, but five times as fast since it does not call `__init__`.

        The class must have no slots and no `__post_init__`.
        """
        copy = object.__new__(type(value))
        vars(copy).update(vars(value), **changes)
        return copy


__all__ = ["copy_with", "frozen"]
