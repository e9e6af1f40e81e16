"""A conversation's files. Its records name each by a digest, and the store keeps the bytes once.

A document's Markdown is kept in the same way, beside the original, so no later turn converts it.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from agents_sync.conversion import Content
from agents_sync.errors import StoreError
from agents_sync.model import File, Message
from agents_sync.model.files import restored
from agents_sync.model.messages import encode_with, files_in, has_files, map_files
from agents_sync.store import rules
from agents_sync.store.base import Claim, Store

_DIGEST = re.compile(r'"digest":"([0-9a-f]{64})"')


class StoredFile(File):
    """A file whose bytes are read only when `data` is used. Users get plain files: see `loaded`."""

    digest: str
    _record: Mapping[str, Any]
    _read: Callable[[str], bytes]

    def __init__(self, record: Mapping[str, Any], read: Callable[[str], bytes]) -> None:
        known = {name: record.get(name) for name in ("digest", "media_type", "name", "encoding")}
        for name, value in {**known, "kind": "file", "_record": record, "_read": read}.items():
            object.__setattr__(self, name, value)

    @property
    def data(self) -> bytes:
        return self._read(self.digest)

    @property
    def markdown(self) -> str | None:
        kept = self._record.get("markdown")
        return self._read(kept["digest"]).decode() if kept else None

    @property
    def size(self) -> int:
        return int(self._record["size"])

    @property
    def _text_size(self) -> int:
        return int(self._record.get("markdown", self._record)["size"])


def loaded(message: Message) -> Message:
    return map_files(message, plain)


def all_loaded(messages: list[Message]) -> list[Message]:
    return list(map(loaded, messages)) if has_files(messages) else messages


def plain(file: File) -> File:
    """The file with its content in memory, so that it outlives its conversation."""
    if type(file) is not StoredFile:
        return file
    return restored(Content(file.data, file.media_type, file.name, file.encoding, file.markdown))


def digest_of(file: File) -> str:
    return file.digest if isinstance(file, StoredFile) else hashlib.sha256(file.data).hexdigest()


def _markdown_of(file: File) -> File | None:
    """A document's Markdown, as the second file that the store keeps for it."""
    if isinstance(file, StoredFile):
        kept = file._record.get("markdown")
        return StoredFile(kept, file._read) if kept else None
    if file.markdown is None:
        return None
    return restored(Content(file.markdown.encode(), "text/markdown", None))


def digests_of(messages: Iterable[Message]) -> set[str]:
    """The digests of all that the store must keep for these messages."""
    files = [file for message in messages for file in files_in(message)]
    return set(map(digest_of, [*files, *filter(None, map(_markdown_of, files))]))


def digests_in(records: Iterable[str]) -> set[str]:
    return {digest for text in records for digest in _DIGEST.findall(text)}


class ThreadFiles:
    """Reads one thread's files, each once, and writes the records that have files in them."""

    def __init__(self, store: Store, incarnation: str) -> None:
        self._store = store
        self._incarnation = incarnation
        self._known: dict[str, bytes] = {}
        #: The claim of the run that is reading them, if any.
        self.claim: Claim | None = None

    def provide(self, digest: str, data: bytes) -> None:
        """Use these bytes for a digest, and do not ask the store."""
        self._known[digest] = data

    def forget(self) -> None:
        """Free the bytes that have been read."""
        self._known.clear()

    def file(self, record: Mapping[str, Any]) -> File:
        return StoredFile(record, self._read)

    def record(self, value: object, found: dict[str, File]) -> str:
        """`value` as JSON text. The files in it are added to `found`."""

        def keep(file: File) -> dict[str, Any]:
            found[digest := digest_of(file)] = file
            return {"digest": digest, "size": file.size}

        def write(file: File) -> dict[str, Any]:
            record = {
                "kind": "file",
                **keep(file),
                "media_type": file.media_type,
                "name": file.name,
            }
            if file.encoding:
                record["encoding"] = file.encoding
            if markdown := _markdown_of(file):
                record["markdown"] = keep(markdown)
            return record

        try:
            return encode_with(value, write)
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise StoreError(
                "A message or a result cannot be stored, since part of it has no JSON form. "
                "A model client's provider_data must be plain data."
            ) from error

    def _read(self, digest: str) -> bytes:
        if (data := self._known.get(digest)) is None:
            if (data := self._store.file(self._incarnation, digest)) is None:
                # Another process may have deleted the thread, and the run not have heard of it yet.
                if self.claim and self._store.standing([self.claim], renew=False) == ["lost"]:
                    raise rules.claim_lost(self.claim)
                raise StoreError(
                    "A file of this thread is gone. The thread was deleted or rewound."
                )
            self._known[digest] = data
        return data
