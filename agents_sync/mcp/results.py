"""From the result of `tools/call` to what a tool returns: text, and files."""

import base64
import json
from contextlib import suppress

from agents_sync.errors import InputError
from agents_sync.mcp.protocol import Json, object_at
from agents_sync.model import File

Value = str | list[str | File]


def value_of(result: Json) -> Value:
    """The text or, if there are files, a list of the texts and files in their order."""
    parts = _parts(result)
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def error_in(result: Json) -> str:
    texts = [part for part in _parts(result) if isinstance(part, str)]
    return "\n".join(texts) or "The tool failed, and gave no reason."


def _parts(result: Json) -> list[str | File]:
    content = result.get("content") or []
    blocks = content if isinstance(content, list) else [content]
    parts = [part for part in map(_part, blocks) if part != ""]
    data = result.get("structuredContent")
    if data is not None and not _is_repeated(data, blocks):
        parts.append(json.dumps(data, ensure_ascii=False))
    return parts


def _is_repeated(data: object, blocks: list[object]) -> bool:
    """Whether the blocks hold all of the structured content. They may hold only a summary.

    SDKs wrap a result that is no object in one with a single key, and give each item of a list a
    block of its own.
    """
    forms = [data, *data.values()] if isinstance(data, dict) and len(data) == 1 else [data]
    return any(
        any(_holds(block, form) for block in blocks)
        or (
            isinstance(form, list)
            and 0 < len(form) == len(blocks)
            and all(map(_holds, blocks, form))
        )
        for form in forms
    )


def _holds(block: object, value: object) -> bool:
    match block:
        case {"type": "text", "text": str(text)} if block != value:
            with suppress(ValueError, RecursionError):
                return bool(text == value or json.loads(text) == value)
    return block == value


def _part(block: object) -> str | File:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image" | "audio", "data": str(data), **rest}:
            return _file(data, rest.get("mimeType"), None)
        case {"type": "resource", "resource": {"text": str(text)}}:
            return f"{object_at(block, 'resource').get('uri', 'Resource')}:\n{text}"
        case {"type": "resource", "resource": {"blob": str(data), **rest}}:
            name = str(rest.get("uri", "")).rpartition("/")[2]
            return _file(data, rest.get("mimeType"), name or None)
        case {"type": "resource_link", "uri": str(uri), **rest}:
            about = [str(rest[key]) for key in ("name", "description") if rest.get(key)]
            return " - ".join([f"Link: {uri}", *about])
    return json.dumps(block, ensure_ascii=False)


def _file(data: str, media_type: object, name: str | None) -> str | File:
    """A file or, if no model could read it, a note. The tool has run, so this must not fail."""
    try:
        return File(base64.b64decode(data), str(media_type or ""), name)
    except InputError as error:
        return f"[A file was left out. {error}]"
    except ValueError:
        return "[A file was left out, because its data is not valid base64.]"
