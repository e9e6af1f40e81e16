"""Files from a browser, and back to it."""

import binascii
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from agents_sync.conversations import StoredFile, plain
from agents_sync.conversion.formats import EXCEL, WORD
from agents_sync.model import File
from agents_sync.web.replies import Refusal, Reply
from agents_sync.web.requests import bad, too_large, with_keys

MAX_FILES = 10
_MAX_NAME_LENGTH = 255

_DATA_URL = re.compile(r"data:([^,]{0,200});base64,", re.IGNORECASE)
# These reorder the text around them, so that "gnp.exe" can be made to read as "exe.png".
_DIRECTION_CONTROLS = re.compile("[\u202a-\u202e\u2066-\u2069]")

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
    # A conversion can take seconds, so none begins until all the files are known to fit.
    found = [_earlier(each, shown) or _upload(each) for each in given]
    if sum([each.size for each in found]) > max_upload:
        too_large("The files are", max_upload)
    return [plain(each) if isinstance(each, File) else File(*each) for each in found]


class _Upload(NamedTuple):
    data: bytes
    media_type: str
    name: str | None

    @property
    def size(self) -> int:
        return len(self.data)


def _earlier(given: object, shown: ShownFiles) -> StoredFile | None:
    if not (isinstance(given, dict) and "digest" in given):
        return None
    file = _find(with_keys(given, "An earlier file", ["digest"], ["name"]), shown)
    if file is None:
        bad("This thread has no file with that digest. Send the file itself.")
    return file


def _find(given: Mapping[str, Any], shown: ShownFiles) -> StoredFile | None:
    """The file with that "digest". Among files with the same bytes, "name" chooses."""
    digest = str(given.get("digest")).strip().lower()
    alike = [file for file in shown() if file.digest == digest]
    return next(iter([file for file in alike if file.name == given.get("name")] or alike), None)


def _upload(given: object) -> _Upload:
    fields = with_keys(given, "An attachment", ["data"], ["name", "media_type"])
    text, name, declared = fields["data"], fields.get("name"), fields.get("media_type")
    if not isinstance(text, str) or not all(isinstance(x, str | None) for x in (name, declared)):
        bad("An attachment's data, name and media_type must be strings.")
    name = _plain_name(name or "")
    label = f"The file {name!r}" if name else "The file"
    if url := _DATA_URL.match(text):
        text, declared = text[url.end() :], declared or url[1]
    try:
        data = binascii.a2b_base64("".join(text.split()), strict_mode=True)
    except ValueError:
        bad(f"{label} did not come as base64, or as a data: URL of that.")
    return _Upload(data, declared or "", name or None)


def _plain_name(name: str) -> str:
    """The name without its folders or control characters. Wide spaces and joiners stay."""
    last = name.replace("\\", "/").rpartition("/")[2][-_MAX_NAME_LENGTH:]
    shown = [each for each in last if unicodedata.category(each) not in ("Cc", "Cs", "Zl", "Zp")]
    return _DIRECTION_CONTROLS.sub("", "".join(shown)).strip()


def _served_type(file: File) -> str:
    if not file.is_text or file.media_type in (WORD.media_type, EXCEL.media_type):
        return file.media_type
    return "text/plain; charset=utf-8" if file.encoding in ("ascii", "utf-8") else "text/plain"


def file_reply(query: Mapping[str, Any], shown: ShownFiles) -> Reply:
    """Serve a stored file. Only an image is inline, and no type is one that a browser would run."""
    file = _find(query, shown)
    if file is None:
        raise Refusal(404, "not_found", "This thread has no file with that digest.")
    disposition = "inline" if file.is_image else "attachment"
    if name := _plain_name(file.name or ""):
        disposition += f"; filename*=UTF-8''{quote(name, safe='')}"
    headers = {
        "Content-Type": _served_type(file),
        "Content-Disposition": disposition,
        "Content-Security-Policy": "sandbox; default-src 'none'",
        "Cross-Origin-Resource-Policy": "same-site",
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
    }
    return Reply(200, file.data, headers)
