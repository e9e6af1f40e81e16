"""The files in what a tool returns, and the stored form of its result."""

from dataclasses import fields, is_dataclass
from types import GeneratorType
from typing import Any

from agents_sync.frozen import frozen
from agents_sync.model import File, ToolResult
from agents_sync.model.messages import FileReader, read_part

_MAX_DEPTH = 20
_SCALARS = frozenset({type(None), bool, int, float, str})


def take_files(value: Any, files: list[File]) -> Any:
    """`value` with a description in place of each file in it. The files are added to `files`.

    A part that has no file is left as it is. A generator's files are added as it is read.
    """
    # By id, since a part may come twice or contain itself. It is held, so that no id is reused.
    seen: dict[int, tuple[Any, Any]] = {}

    def take(part: Any, depth: int) -> Any:
        if type(part) in _SCALARS or depth > _MAX_DEPTH:
            return part
        if isinstance(part, File):
            files.append(part)
            return {"file": part.name, "media_type": part.media_type, "size": part.size}
        if isinstance(part, GeneratorType | map):
            return (take(item, depth + 1) for item in part)
        if id(part) not in seen:
            seen[id(part)] = part, part
            changed = {
                key: taken
                for key, item in _items(part).items()
                if (taken := take(item, depth + 1)) is not item
            }
            seen[id(part)] = part, _with_items(part, changed) if changed else part
        return seen[id(part)][1]

    return take(value, 0)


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
        shown = [field.name for field in fields(kind)] if is_dataclass(kind) else []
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


@frozen()
class ResultCodec:
    read_file: FileReader

    def store(self, result: ToolResult) -> Any:
        return result

    def restore(self, data: Any) -> ToolResult:
        result: ToolResult = read_part(data, self.read_file)
        return result
