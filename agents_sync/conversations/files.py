"""A thread's files. Its records name each by a digest, and the store keeps the bytes once."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

from agents_sync.errors import StoreError
from agents_sync.model import File, Message
from agents_sync.model.messages import encode_with, files_in, map_files
from agents_sync.store.base import Store

_DIGEST = re.compile(r'"digest":"([0-9a-f]{64})"')


class StoredFile(File):
    """A file whose bytes are read only when `data` is used. Users get plain files: see `loaded`."""

    digest: str
    _size: int
    _read: Callable[[str], bytes]

    def __init__(self, record: Mapping[str, Any], read: Callable[[str], bytes]) -> None:
        known = {name: record[name] for name in ("digest", "media_type", "name", "kind")}
        for name, value in {**known, "_size": record["size"], "_read": read}.items():
            object.__setattr__(self, name, value)

    @property
    def data(self) -> bytes:
        return self._read(self.digest)

    @property
    def size(self) -> int:
        return self._size


def loaded(message: Message) -> Message:
    return map_files(message, _plain)


def _plain(file: File) -> File:
    return File(file.data, file.media_type, file.name) if type(file) is StoredFile else file


def digest_of(file: File) -> str:
    return file.digest if isinstance(file, StoredFile) else hashlib.sha256(file.data).hexdigest()


def digests_of(messages: Iterable[Message]) -> set[str]:
    return {digest_of(file) for message in messages for file in files_in(message)}


def digests_in(records: Iterable[str]) -> set[str]:
    return {digest for text in records for digest in _DIGEST.findall(text)}


class ThreadFiles:
    """Reads one thread's files, each once, and writes the records that have files in them."""

    def __init__(self, store: Store, incarnation: str) -> None:
        self._store = store
        self._read = cache(partial(_read, store, incarnation))

    def file(self, record: Mapping[str, Any]) -> File:
        return StoredFile(record, self._read)

    def record(self, value: object, found: dict[str, File]) -> str:
        """`value` as JSON text. The files in it are added to `found`."""

        def write(file: File) -> dict[str, Any]:
            digest = digest_of(file)
            found[digest] = file
            described = {"media_type": file.media_type, "name": file.name, "size": file.size}
            return {"kind": "file", "digest": digest, **described}

        try:
            return encode_with(value, write)
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise StoreError(
                "A message or a result cannot be stored, since part of it has no JSON form. "
                "A model client's provider_data must be plain data."
            ) from error


def _read(store: Store, incarnation: str, digest: str) -> bytes:
    data = store.file(incarnation, digest)
    if data is None:
        raise StoreError("A file of this thread is gone. The thread was deleted or rewound.")
    return data
