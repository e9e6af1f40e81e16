"""Turns the files that people attach into forms that every model takes.

`formats` says what a file is. `text`, `images`, `word`, `excel` and `pdf` each read one kind. Their
libraries are imported on first use, and all but chardet come with the `files` extra.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from agents_sync.conversion import formats, images, pdf, text
from agents_sync.conversion.formats import Unreadable


class Content(NamedTuple):
    """What a file holds once it has been read. The fields are those of `File`."""

    data: bytes
    media_type: str
    name: str | None
    encoding: str | None = None
    markdown: str | None = None


def convert(data: bytes, declared: str, name: str | None, encoding: str | None) -> Content:
    """Find a file's type, and convert it if models do not take that. Raises `Unreadable`."""
    claimed = formats.claimed(declared, name)
    found = formats.by_content(data, claimed)
    if found is None:
        encoding = text.encoding_of(data, encoding or formats.charset(declared))
        if encoding is None:
            raise formats.unknown(claimed)
        return Content(data, formats.text_type(declared, name), name, encoding)
    with _reading(found):
        if found is formats.PDF:
            pdf.check(data)
            return Content(data, found.media_type, name)
        if found is formats.WORD:
            from agents_sync.conversion import word

            return Content(data, found.media_type, name, markdown=word.markdown(data))
        if found is formats.EXCEL:
            from agents_sync.conversion import excel

            return Content(data, found.media_type, name, markdown=excel.markdown(data))
        data, made = images.prepared(data, found)
        return Content(data, made.media_type, name if made is found else made.renamed(name))


@contextmanager
def _reading(found: formats.Format) -> Iterator[None]:
    """Turn a library's error into `Unreadable`. On damaged input, it can be of any class."""
    try:
        yield
    except (Unreadable, MemoryError):
        raise
    except ImportError as error:
        raise Unreadable(
            f"must be converted before a model can read this {found.label}. That needs the "
            "`files` extra. Install agents_sync again from the same place, with [files] added."
        ) from error
    except Exception as error:
        raise found.damaged() from error
