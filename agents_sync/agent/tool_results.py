"""The files in what a tool returns, and the stored form of its result."""

from typing import Any

from agents_sync.frozen import frozen
from agents_sync.model import File, ToolResult
from agents_sync.model.messages import FileReader, read_part

_MAX_DEPTH = 3


def take_files(value: Any, files: list[File], depth: int = 0) -> Any:
    """Move the files in `value`, or in its lists and dicts, to `files`, and describe each."""
    if isinstance(value, File):
        files.append(value)
        return {"file": value.name, "media_type": value.media_type, "size": value.size}
    if depth < _MAX_DEPTH and type(value) in (list, tuple):
        return [take_files(item, files, depth + 1) for item in value]
    if depth < _MAX_DEPTH and type(value) is dict:
        return {key: take_files(item, files, depth + 1) for key, item in value.items()}
    return value


@frozen()
class ResultCodec:
    read_file: FileReader

    def store(self, result: ToolResult) -> Any:
        return result

    def restore(self, data: Any) -> ToolResult:
        result: ToolResult = read_part(data, self.read_file)
        return result
