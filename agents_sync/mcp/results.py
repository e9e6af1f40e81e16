"""From the result of `tools/call` to what a tool returns: text, and files."""

import base64
import json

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
    parts = [_part(block) for block in blocks]
    # Servers are meant to repeat structured content as text, so it is used only if they do not.
    has_text = any(isinstance(block, dict) and block.get("type") == "text" for block in blocks)
    if not has_text and (data := result.get("structuredContent")) is not None:
        parts.insert(0, json.dumps(data, ensure_ascii=False))
    return parts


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
        return File(base64.b64decode(data), str(media_type), name)
    except InputError as error:
        return f"[A file was left out. {error}]"
    except ValueError:
        return "[A file was left out, because its data is not valid base64.]"
