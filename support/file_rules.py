"""Where each protocol takes a file, and which files the real services refuse. No I/O."""

import re
from base64 import b64decode

from support.refusals import require

_STARTS = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"RIFF": "image/webp",
    b"%PDF": "application/pdf",
}


def files_in(protocol, body):
    """The declared type and the bytes of each file. Raises if one is in the wrong place or form."""
    messages = body.get("messages") or body.get("input")
    for message in messages if isinstance(messages, list) else ():
        for data in message.get("images", ()):
            yield None, b64decode(data, validate=True)
        for part in _parts(message.get("content") or message.get("output")):
            kind = part["type"]
            if kind in ("image", "document") and protocol == "anthropic":
                require(message["role"] == "user", f"'{kind}' blocks are not permitted here.")
                source = part["source"]
                is_pdf = source["media_type"] == "application/pdf"
                require(is_pdf == (kind == "document"), f"{kind}.source.base64.media_type: wrong")
                yield source["media_type"], b64decode(source["data"], validate=True)
            elif url := _file_url(protocol, part):
                allowed = message.get("role", "user") == "user"
                require(allowed, "Image URLs are only allowed for messages with role 'user'.")
                found = re.fullmatch(r"data:([\w/]+);base64,(.+)", url)
                require(found, "Invalid image: expected a base64-encoded data URL.")
                yield found[1], b64decode(found[2], validate=True)


def _parts(content):
    for part in content if isinstance(content, list) else ():
        yield part
        if part["type"] == "tool_result":
            inner = list(_parts(part.get("content")))
            allowed = not part.get("is_error") or all(each["type"] == "text" for each in inner)
            require(allowed, "tool_result: all content must be type `text` if `is_error` is true")
            yield from inner


def _file_url(protocol, part):
    match protocol, part["type"]:
        case "openai", "image_url":
            return part["image_url"]["url"]
        case "openai-responses", "input_image":
            return part["image_url"]
        case ("openai", "file") | ("openai-responses", "input_file"):
            file = part.get("file", part)
            require(file.get("filename", "").endswith(".pdf"), "Missing required: 'filename'.")
            return file["file_data"]
    return None


def check_file(protocol, declared, data):
    actual = next((name for start, name in _STARTS.items() if data.startswith(start)), None)
    if protocol == "ollama":
        readable = actual and actual != "application/pdf"
        require(readable, "failed to process inputs: image: unknown format", status=500)
    elif protocol == "anthropic":
        require(actual, "Could not process image")
        wrong = f"image.source.base64: The image was specified using the {declared} media type, "
        require(actual == declared, f"{wrong}but the image appears to be a {actual} image")
        size, limit = len(data) * 4 // 3, 10 * 2**20
        too_large = size > limit and actual != "application/pdf"
        require(not too_large, f"image exceeds 10 MB maximum: {size} bytes > {limit} bytes")
    else:
        require(actual, "You uploaded an unsupported image.", "image_parse_error")
