"""The one table of file types. A file's bytes decide, since names and browsers are often wrong.

The table gives the same answer on every machine, which `mimetypes` does not.
"""

import os
import re
from typing import NamedTuple

#: The limit on a file, and on the text that a document is converted to.
MAX_FILE_BYTES = 20 * 2**20

_OFFICE = "application/vnd.openxmlformats-officedocument"
_ZIP = b"PK\x03\x04"
# The container of .doc and .xls files, and of any Office file that has a password.
_COMPOUND = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"


class Unreadable(Exception):
    """Why no model can be given a file. The text continues a sentence that begins "The file"."""


class Format(NamedTuple):
    label: str
    media_type: str
    suffixes: str
    #: A pattern for the first bytes. It is strict enough that no ordinary text matches.
    signature: bytes = b""

    def damaged(self) -> Unreadable:
        return Unreadable(f"is damaged, or is no {self.label}. Save or export it again.")

    def renamed(self, name: str | None) -> str | None:
        """The name of a file that was converted to this format."""
        return name and os.path.splitext(name)[0] + self.suffixes.split()[0]


PNG = Format("PNG image", "image/png", ".png", rb"\x89PNG")
JPEG = Format("JPEG image", "image/jpeg", ".jpg .jpeg .jpe .jfif", rb"\xff\xd8\xff")
GIF = Format("GIF image", "image/gif", ".gif", rb"GIF8[79]a.{0,8}[\0-\x08\x80-\xff]")
WEBP = Format("WebP image", "image/webp", ".webp", rb"RIFF....WEBP")
AVIF = Format("AVIF image", "image/avif", ".avif", rb"\0...ftyp(avi[fs]|mif1.{4,16}avif)")
HEIC = Format("HEIC image", "image/heic", ".heic .heif .hif", rb"\0...ftyp(he[iv].|m[is]f1)")
TIFF = Format("TIFF image", "image/tiff", ".tif .tiff", rb"II[*+]\0|MM\0[*+]")
BMP = Format("BMP image", "image/bmp", ".bmp", rb"BM.{12}[\x0c(48@l|]\0\0\0")
PDF = Format("PDF", "application/pdf", ".pdf", rb"(\xef\xbb\xbf)?\s*%PDF-")
WORD = Format("Word document", f"{_OFFICE}.wordprocessingml.document", ".docx .docm .dotx")
EXCEL = Format("Excel workbook", f"{_OFFICE}.spreadsheetml.sheet", ".xlsx .xlsm .xltx")

#: The media types that providers take as they are.
SENT_AS_BYTES = {each.media_type for each in (PNG, JPEG, GIF, WEBP, PDF)}

_BINARY = (PNG, JPEG, GIF, WEBP, AVIF, HEIC, TIFF, BMP, PDF, WORD, EXCEL)
_TEXT = (
    Format("text", "text/markdown", ".md .markdown"),
    Format("text", "text/csv", ".csv"),
    Format("text", "text/tab-separated-values", ".tsv"),
    Format("text", "text/html", ".html .htm"),
    Format("text", "application/json", ".json .ipynb"),
    Format("text", "application/xml", ".xml .svg"),
    Format("text", "application/yaml", ".yaml .yml"),
)


def by_signature(data: bytes) -> Format | None:
    signed = (each for each in _BINARY if each.signature)
    return next((each for each in signed if re.match(each.signature, data, re.DOTALL)), None)


def by_content(data: bytes, claimed: Format | None) -> Format | None:
    """The binary format that `data` has, or None if it may be text."""
    if found := by_signature(data):
        return found
    if claimed is PDF and b"%PDF-" in data[:1024]:  # Readers allow other bytes before it.
        return PDF
    if data.startswith(_ZIP):  # A zip file's index has the names of its parts, uncompressed.
        if re.search(rb"word/document\d*\.xml", data):
            return WORD
        if b"xl/workbook.xml" in data and b"ppt/presentation.xml" not in data:
            return EXCEL
        raise unknown(claimed)
    if data.startswith(_COMPOUND) and "EncryptedPackage".encode("utf-16-le") in data:
        raise password_protected()
    if data.startswith((_COMPOUND, rb"{\rtf")):
        raise Unreadable(
            "is in an older Office format. Save it as .docx or .xlsx, or export a PDF."
        )
    return None


def claimed(declared: str, name: str | None) -> Format | None:
    """The binary format that a file's name, or else its declared type, says that it has."""
    typed = (each for each in _BINARY if each.media_type == _bare(declared))
    return _by_name(_BINARY, name) or next(typed, None)


def text_type(declared: str, name: str | None) -> str:
    """The media type of a file that is text."""
    bare = _bare(declared).replace("application/x-yaml", "application/yaml")
    if re.fullmatch(r"text/[a-z0-9.+-]+", bare) or any(each.media_type == bare for each in _TEXT):
        return bare
    named = _by_name(_TEXT, name)
    return named.media_type if named else "text/plain"


def charset(declared: str) -> str | None:
    """The declared charset. Latin-1 means Windows-1252, which has the euro sign, as in browsers."""
    found = re.search(r"""(?i);\s*charset\s*=\s*["']?([^\s"';]+)""", declared)
    return found and re.sub(r"(?i)^(iso-?8859-1|latin-?1)$", "cp1252", found[1])


def unknown(claimed: Format | None) -> Unreadable:
    """The error for a file that is neither in the table nor text."""
    if claimed:
        return claimed.damaged()
    return Unreadable(
        "is not an image, a PDF, a Word or Excel file, or text. "
        "If it is another kind of document, export a PDF."
    )


def password_protected() -> Unreadable:
    return Unreadable("is protected by a password. Save a copy that has none.")


def _bare(declared: str) -> str:
    return declared.partition(";")[0].strip().lower()


def _by_name(formats: tuple[Format, ...], name: str | None) -> Format | None:
    suffix = os.path.splitext(name or "")[1].strip().lower()
    return next((each for each in formats if suffix in each.suffixes.split()), None)
