"""An image, a PDF or a text file, as part of a message."""

import codecs
import os
import re
from dataclasses import field
from typing import Literal

from agents_sync.errors import InputError
from agents_sync.frozen import frozen

MAX_FILE_BYTES = 20 * 2**20

# The formats that every provider takes. A fixed table gives the same answer on every machine,
# which `mimetypes` does not.
_BY_SUFFIX = {
    ".png": "image/png",
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), "image/jpeg"),
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".pdf": "application/pdf",
    **dict.fromkeys(
        (".txt", ".text", ".log", ".rst", ".ini", ".toml", ".sql", ".py"), "text/plain"
    ),
    **dict.fromkeys((".md", ".markdown"), "text/markdown"),
    ".csv": "text/csv",
    ".tsv": "text/tab-separated-values",
    **dict.fromkeys((".html", ".htm"), "text/html"),
    ".json": "application/json",
    ".xml": "application/xml",
    **dict.fromkeys((".yaml", ".yml"), "application/yaml"),
}
#: Any other "text/" type is taken too.
MEDIA_TYPES = frozenset(_BY_SUFFIX.values())
_ALIASES = {
    "image/jpg": "image/jpeg",
    "image/pjpeg": "image/jpeg",
    "application/x-pdf": "application/pdf",
    "application/x-yaml": "application/yaml",
}
_SUPPORTED = "Use a PNG, JPEG, GIF or WebP image, a PDF, or text."


@frozen(slots=True)
class File:
    """A PNG, JPEG, GIF or WebP image, a PDF, or text, of at most 20 MiB.

    Anything else raises `InputError`. Text is UTF-8, or UTF-16 with a byte order mark.
    """

    data: bytes
    media_type: str
    name: str | None = None
    kind: Literal["file"] = field(default="file", kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | None):
            raise InputError(f"A file's name must be a string, not {type(self.name).__name__}.")
        label = f"The file {self.name!r}" if self.name else "The file"
        if not isinstance(self.data, bytes | bytearray | memoryview):
            raise InputError(
                f"{label} must be given as bytes, not {type(self.data).__name__}. "
                "To read it from disk, use File.from_path."
            )
        object.__setattr__(self, "data", bytes(self.data))
        object.__setattr__(self, "media_type", _normalised(self.media_type, label))
        if not self.data:
            raise InputError(f"{label} is empty.")
        if len(self.data) > MAX_FILE_BYTES:
            raise InputError(f"{label} is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
        if self.is_text:
            try:
                _decoded(self.data)
            except UnicodeDecodeError:
                raise InputError(f"{label} is not UTF-8 text. Save it as UTF-8.") from None

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str | None = None) -> "File":
        """Read a file. Its type comes from its suffix, in any case, unless you give one."""
        name = os.path.basename(path)
        media_type = media_type or media_type_of(name)
        if media_type is None:
            raise InputError(
                f"The type of {name!r} cannot be told from its name. {_SUPPORTED} "
                "If it is one of those, pass media_type=."
            )
        try:
            with open(os.path.expanduser(path), "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read {os.fspath(path)!r}: {error.strerror}.") from error
        return cls(data, media_type, name)

    @property
    def size(self) -> int:
        """The length of `data`, in bytes."""
        return len(self.data)

    @property
    def is_image(self) -> bool:
        """Whether the media type is that of an image."""
        return self.media_type.startswith("image/")

    @property
    def is_text(self) -> bool:
        """Whether it is sent as text, as every file is but images and PDFs."""
        return not self.is_image and self.media_type != "application/pdf"

    def text(self) -> str:
        """The content of a text file."""
        return _decoded(self.data)

    def with_text(self, text: str) -> "File":
        """This file with other text. Nothing of the old content is kept, unless it is the same."""
        return (
            self if text == self.text() else File(text.encode() or b" ", self.media_type, self.name)
        )

    def __repr__(self) -> str:
        return f"File(name={self.name!r}, media_type={self.media_type!r}, size={self.size})"


def media_type_of(name: str) -> str | None:
    """The type that a file's suffix stands for, if it is a supported one."""
    return _BY_SUFFIX.get(os.path.splitext(name)[1].strip().lower())


def _decoded(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig")


def _normalised(media_type: object, label: str) -> str:
    """The media type in lower case, without parameters such as `; charset=utf-8`."""
    bare = media_type.partition(";")[0].strip().lower() if isinstance(media_type, str) else ""
    bare = _ALIASES.get(bare, bare)
    if not re.fullmatch(r"text/[a-z0-9.+-]+", bare) and bare not in MEDIA_TYPES:
        raise InputError(
            f"{label} has the type {media_type!r}, which is not supported. {_SUPPORTED}"
        )
    return bare
