"""Frozen dataclasses that are quick to define and to copy.

`dataclass(frozen=True)` compiles six methods for each class, which would be half of the time that
importing this package takes. Five are the same for every class, so they are written here once. The
sixth is `__init__`, which is compiled when it is first needed.
"""

import dataclasses
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import MISSING, FrozenInstanceError
from functools import cache
from reprlib import recursive_repr
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar, dataclass_transform

T = TypeVar("T")

_collecting = ContextVar("collecting", default=False)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(
    *, kw_only: bool = False, slots: bool = False, eq: bool = True
) -> Callable[[type[T]], type[T]]:
    """Like `dataclass(frozen=True)`."""

    def decorate(cls: Any) -> Any:
        cls.__doc__ = cls.__doc__ or f"{cls.__name__}."  # Or dataclass works out a signature.
        options = {"kw_only": kw_only, "slots": slots, "init": False, "repr": False, "eq": False}
        reset = _collecting.set(True)
        try:
            cls = dataclasses.dataclass(**options)(cls)  # This only collects the fields.
        finally:
            _collecting.reset(reset)
        given = cls.__dataclass_params__
        cls.__dataclass_params__ = _Params(**{key: getattr(given, key) for key in given.__slots__})
        cls.__init__ = vars(cls).get("__init__") or _LazyInit(cls)
        cls.__repr__ = vars(cls).get("__repr__", _repr)
        cls.__setattr__, cls.__delattr__ = _set, _delete
        if eq:
            cls.__eq__, cls.__hash__ = _eq, _hash
        if slots:
            cls.__getstate__, cls.__setstate__ = _get_state, _set_state
        return cls

    return decorate


class _Params(SimpleNamespace):
    """The options of a class, which `dataclass` reads when it is given a subclass.

    It refuses a subclass that differs from its base in being frozen. So the base is frozen to
    everyone but `frozen`, which does not ask `dataclass` to freeze.
    """

    @property
    def frozen(self) -> bool:
        return not _collecting.get()


class _LazyInit:
    """Stands in for a class's `__init__` until that is first looked up. Any thread may do so."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        init = self._cls.__init__ = _compile_init(self._cls)
        return init.__get__(instance, owner)


class _FromFactory:
    """The default of a parameter whose field has a `default_factory`."""

    def __repr__(self) -> str:
        return "<factory>"


def _compile_init(cls: Any) -> Any:
    """The same `__init__` as `dataclass` makes."""
    fields = dataclasses.fields(cls)
    names: dict[str, Any] = {"_set": object.__setattr__, "_unset": _FromFactory()}
    positional, keywords, lines = ["self"], ["*"], ["pass"]
    for field in fields:
        name = parameter = value = field.name
        if field.default_factory is not MISSING:
            names[f"_{name}"], parameter = field.default_factory, f"{name}=_unset"
            value = f"_{name}() if {name} is _unset else {name}" if field.init else f"_{name}()"
        elif field.default is not MISSING:
            names[f"_{name}"], parameter = field.default, f"{name}=_{name}"
            value = name if field.init else f"_{name}"
        if field.init:
            (keywords if field.kw_only else positional).append(parameter)
        lines.append(f"_set(self, {name!r}, {value})")
    if hasattr(cls, "__post_init__"):
        lines.append("self.__post_init__()")
    parameters = positional + keywords if keywords[1:] else positional
    definition = f"def __init__({', '.join(parameters)}): {'; '.join(lines)}"
    source = f"def make({', '.join(names)}):\n {definition}\n return __init__"
    made: dict[str, Any] = {}
    # In Python 3.11 and 3.12, running a string resets the exit status that Ctrl-C has set. A code
    # object does not. The module's globals are for annotations that are strings.
    exec(compile(source, "<string>", "exec"), vars(sys.modules[cls.__module__]), made)
    init = made["make"](**names)
    init.__qualname__ = f"{cls.__qualname__}.__init__"
    init.__annotations__ = {each.name: each.type for each in fields if each.init} | {"return": None}
    return init


def _check_mutable(self: Any, name: str, action: str) -> None:
    """Only a subclass that is not a dataclass may have attributes of its own."""
    if name in self.__dataclass_fields__ or "__dataclass_fields__" in vars(type(self)):
        raise FrozenInstanceError(f"cannot {action} field {name!r}")


def _set(self: object, name: str, value: object) -> None:
    _check_mutable(self, name, "assign to")
    object.__setattr__(self, name, value)


def _delete(self: object, name: str) -> None:
    _check_mutable(self, name, "delete")
    object.__delattr__(self, name)


def _get_state(self: Any) -> list[object]:
    return [getattr(self, each.name) for each in dataclasses.fields(self)]


def _set_state(self: Any, state: list[object]) -> None:
    for field, value in zip(dataclasses.fields(self), state, strict=False):
        object.__setattr__(self, field.name, value)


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
        """Like `dataclasses.replace`, but faster since it does not call `__init__`.

        The class must have no slots and no `__post_init__`.
        """
        copy = object.__new__(type(value))
        object.__setattr__(copy, "__dict__", value.__dict__ | changes)
        return copy


__all__ = ["copy_with", "frozen"]
