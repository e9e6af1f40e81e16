"""Files from a browser, and back to it."""

import base64
import re
from collections.abc import Callable, Iterable
from urllib.parse import quote

from agents_sync.conversations.files import StoredFile
from agents_sync.errors import InputError
from agents_sync.model import File
from agents_sync.model.files import MEDIA_TYPES, media_type_of
from agents_sync.web.replies import Refusal, Reply
from agents_sync.web.requests import bad, too_large, with_keys

MAX_FILES = 10
_MAX_NAME_LENGTH = 255

_DATA_URL = re.compile(r"data:([^;,]{0,200})[^,]{0,200};base64,", re.IGNORECASE)
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "application/pdf": re.compile(rb"\s*%PDF-"),
}

ShownFiles = Callable[[], Iterable[StoredFile]]


def encoded_size(max_upload: int) -> int:
    """The room that files of that many bytes need in a body, as base64 and with their names."""
    return max_upload * 4 // 3 + MAX_FILES * 2048


def attachments(given: object, shown: ShownFiles, max_upload: int) -> list[File]:
    """The files of one turn. Each is new, or is one that the thread's history has `shown`."""
    if not isinstance(given, list):
        bad('"attachments" must be a list, such as [{"name": "a.png", "data": "<base64>"}].')
    if len(given) > MAX_FILES:
        raise Refusal(413, "too_large", f"A message may have {MAX_FILES} files. Send fewer.")
    files: list[File] = []
    for each in given:
        if isinstance(each, dict) and "digest" in each:
            file = _find(with_keys(each, "An earlier file", ["digest"], [])["digest"], shown)
            if file is None:
                bad("This thread has no file with that digest. Send the file itself.")
            files.append(File(file.data, file.media_type, file.name))
        else:
            files.append(_uploaded(each))
        if sum([file.size for file in files]) > max_upload:
            too_large("The files are", max_upload)
    return files


def _find(digest: object, shown: ShownFiles) -> StoredFile | None:
    wanted = digest.strip().lower() if isinstance(digest, str) else None
    return next((file for file in shown() if file.digest == wanted), None)


def _uploaded(given: object) -> File:
    fields = with_keys(given, "An attachment", ["data"], ["name", "media_type"])
    text, name, declared = fields["data"], fields.get("name"), fields.get("media_type")
    if not isinstance(text, str) or not all(isinstance(x, str | None) for x in (name, declared)):
        bad("An attachment's data, name and media_type must be strings.")
    name = _plain_name(name or "")
    label = f"The file {name!r}" if name else "The file"
    if url := _DATA_URL.match(text):
        text, declared = text[url.end() :], declared or url[1]
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        bad(f"{label} did not come as base64, or as a data: URL of that.")
    if not data:
        bad(f"{label} is empty.")
    return _typed(data, (declared or "").partition(";")[0].strip().lower(), name, label)


def _plain_name(name: str) -> str:
    """Without its folders, or characters that cannot be shown."""
    last = name.replace("\\", "/").rpartition("/")[2]
    return "".join(filter(str.isprintable, last[-_MAX_NAME_LENGTH:])).strip()


def _typed(data: bytes, declared: str, name: str, label: str) -> File:
    """Browsers guess a type from the name, and often badly. So the content decides."""
    by_name = media_type_of(name)
    claimed = declared if declared.startswith(("text/", "image/")) else by_name or declared
    if claimed.startswith("text/") or claimed in MEDIA_TYPES.difference(_SIGNATURES):
        return File(data, claimed, name or None)
    for media_type, signature in _SIGNATURES.items():
        if signature.match(data):
            return File(data, media_type, name or None)
    if claimed in ("", "application/octet-stream") and b"\0" not in data:
        try:
            return File(data, "text/plain", name or None)
        except InputError:
            pass
    bad(f"{label} is not a PNG, JPEG, GIF or WebP image, a PDF, or text. Send one of those.")


def file_reply(digest: object, shown: ShownFiles) -> Reply:
    """Only an image is shown in place. Nothing is served as a type that a browser would run."""
    file = _find(digest, shown)
    if file is None:
        raise Refusal(404, "not_found", "This thread has no file with that digest.")
    disposition = "inline" if file.is_image else "attachment"
    if name := _plain_name(file.name or ""):
        disposition += f"; filename*=UTF-8''{quote(name, safe='')}"
    headers = {
        "Content-Type": "text/plain; charset=utf-8" if file.is_text else file.media_type,
        "Content-Disposition": disposition,
        "Content-Security-Policy": "sandbox; default-src 'none'",
        "Cross-Origin-Resource-Policy": "same-site",
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
    }
    return Reply(200, file.data, headers)
