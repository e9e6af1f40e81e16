"""Looking into users' types."""

import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import UnionType, new_class
from typing import (
    Annotated,
    Any,
    Generic,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import typing_extensions

#: The key that marks a Decimal in the schema by which a model's text is read.
DECIMAL = "x-decimal"

_NEEDS_COPIES = sys.version_info < (3, 12)
_HOOK = "__get_pydantic_core_schema__"
# Held while classes have our hook, so that no thread removes one that another is using.
_hook_lock = threading.RLock()


def type_name(form: Any) -> str:
    return form.__name__ if isinstance(form, type) else repr(form).replace("typing.", "")


def alternatives(form: Any) -> tuple[Any, ...]:
    """The members of a union, or else the type alone."""
    return get_args(form) if get_origin(form) in (Union, UnionType) else (form,)


def description_in(form: Any) -> str:
    """The text in `Annotated[int, "text"]` or `Doc("text")`, also where the type is optional."""
    origin, within = get_origin(form), get_args(form)
    if origin is Annotated:
        notes = [getattr(note, "documentation", note) for note in reversed(within[1:])]
        return next((note for note in notes if isinstance(note, str)), description_in(within[0]))
    if origin in (Union, UnionType, Required, NotRequired):
        members = [each for each in within if each is not type(None)]
        return description_in(members[0]) if len(members) == 1 else ""
    return description_in(form.__value__) if type(form).__name__ == "TypeAliasType" else ""


def forms_in(form: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """A type, and all that it is made of: members, items, fields and what aliases stand for."""
    seen = set() if seen is None else seen
    yield form
    origin, within = get_origin(form) or form, list(get_args(form))
    if type(origin).__name__ == "TypeAliasType" and id(origin) not in seen:
        seen.add(id(origin))
        within.append(origin.__value__)
    elif isinstance(origin, type) and id(origin) not in seen:
        seen.add(id(origin))
        within += _fields_of(origin).values()
    for each in within:
        yield from forms_in(each, seen)


def _fields_of(cls: type) -> dict[str, Any]:
    if typing_extensions.is_typeddict(cls) or dataclasses.is_dataclass(cls):
        with suppress(NameError):  # pydantic reports it, if it cannot find the name either
            return get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    return {name: field.annotation for name, field in getattr(cls, "model_fields", {}).items()}


@contextmanager
def typed_dicts_admitted(*forms: Any) -> Iterator[None]:
    """Within the block, pydantic accepts each `typing.TypedDict` that these types hold.

    On Python 3.11 it takes only those of `typing_extensions`. So each class temporarily gets a
    pydantic hook that points at a `typing_extensions` copy of it.
    """
    parts = [each for form in forms for each in forms_in(form)] if _NEEDS_COPIES else []
    classes = [cls for each in parts if is_typeddict(cls := get_origin(each) or each)]
    with _hook_lock if classes else nullcontext(), ExitStack() as stack:
        for cls in classes:
            if not hasattr(cls, _HOOK):
                setattr(cls, _HOOK, _hook_to_copy(cls))
                stack.callback(delattr, cls, _HOOK)
        yield


def _hook_to_copy(cls: Any) -> Callable[[Any, Any], Any]:
    hints = get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    for key, hint in hints.items():
        if get_origin(hint) not in (Required, NotRequired):
            hints[key] = (Required if key in cls.__required_keys__ else NotRequired)[hint]
    body = {"__annotations__": hints, "__module__": cls.__module__, "__doc__": cls.__doc__}
    generic = [each for each in getattr(cls, "__orig_bases__", ()) if get_origin(each) is Generic]
    copy: Any = new_class(
        cls.__name__, (typing_extensions.TypedDict, *generic), {}, lambda names: names.update(body)
    )
    if config := getattr(cls, "__pydantic_config__", None):
        copy.__pydantic_config__ = config
    return lambda source, handler: handler.generate_schema(
        copy[get_args(source)] if get_args(source) else copy
    )
