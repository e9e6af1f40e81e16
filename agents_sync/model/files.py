"""An image, a PDF, a document or a text file, as part of a message."""

import os
from dataclasses import field
from typing import Literal

from agents_sync.conversion import Content, convert
from agents_sync.conversion.formats import MAX_FILE_BYTES, Unreadable
from agents_sync.conversion.text import detected
from agents_sync.errors import InputError
from agents_sync.frozen import frozen


@frozen(slots=True)
class File:
    """An image, a PDF, a Word or Excel file, or text, of at most 20 MiB.

    The bytes decide the type, so `media_type` is only a hint. Any conversion happens here, once,
    and can take seconds. A converted image replaces `data`, while text and documents keep theirs.
    A file that no model could read raises `InputError`.
    """

    data: bytes
    media_type: str = ""
    name: str | None = None
    #: A text file's encoding. It is detected, unless you or a `charset` in `media_type` give it.
    encoding: str | None = field(default=None, kw_only=True, compare=False)
    #: What a Word or Excel file was converted to.
    markdown: str | None = field(default=None, init=False, compare=False)
    kind: Literal["file"] = field(default="file", kw_only=True)

    def __post_init__(self) -> None:
        for what in ("name", "media_type", "encoding"):
            if not isinstance(value := getattr(self, what), str | None):
                raise InputError(f"A file's {what} must be a string, not {type(value).__name__}.")
        label = f"The file {self.name!r}" if self.name else "The file"
        if not isinstance(self.data, bytes | bytearray | memoryview):
            raise InputError(
                f"{label} must be given as bytes, not {type(self.data).__name__}. "
                "To read it from disk, use File.from_path."
            )
        data = bytes(self.data)
        if not data:
            raise InputError(f"{label} is empty.")
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{label} is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
        try:
            _fill(self, convert(data, self.media_type or "", self.name, self.encoding))
        except Unreadable as error:
            raise InputError(f"{label} {error}") from error.__cause__

    @classmethod
    def from_path(
        cls,
        path: str | os.PathLike[str],
        media_type: str | None = None,
        *,
        encoding: str | None = None,
    ) -> "File":
        """Read a file from disk, whatever its suffix."""
        try:
            with open(os.path.expanduser(path), "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read {os.fspath(path)!r}: {error.strerror}.") from error
        return cls(data, media_type or "", os.path.basename(path), encoding=encoding)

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

    @property
    def _text_size(self) -> int:
        """About how many bytes `text()` has."""
        return self.size if self.markdown is None else len(self.markdown.encode())

    def text(self) -> str:
        """What the model reads of a text file, or of a Word or Excel file."""
        if self.markdown is not None:
            return self.markdown
        encoding = self.encoding or detected(self.data) or "utf-8"
        return self.data.decode(encoding).removeprefix("\ufeff")

    def with_text(self, text: str) -> "File":
        """A text file that takes this one's place. If the text differs, the old bytes are gone."""
        if text == self.text():
            return self
        data = text.encode(errors="replace") or b"\n"
        if self.markdown is None:
            return restored(Content(data, self.media_type, self.name, "utf-8"))
        return restored(Content(data, "text/markdown", self.name and f"{self.name}.md", "utf-8"))

    def __repr__(self) -> str:
        return f"File(name={self.name!r}, media_type={self.media_type!r}, size={self.size})"


def restored(content: Content) -> File:
    """A file that has been read before. It is not checked or converted again."""
    return _fill(object.__new__(File), content)


def _fill(file: File, content: Content) -> File:
    for name, value in {**content._asdict(), "kind": "file"}.items():
        object.__setattr__(file, name, value)
    return file
