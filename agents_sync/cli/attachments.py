"""Reading the files that a user names, in a flag or at the chat's prompt."""

import os
import shlex
from collections.abc import Iterable

from agents_sync.model import File


def read_files(paths: Iterable[str]) -> list[File]:
    return [File.from_path(path) for path in paths]


def typed_paths(text: str) -> list[str]:
    """One path as it is, or several quoted as for a shell, as dragging files in writes them."""
    if os.path.exists(os.path.expanduser(text)):
        return [text]
    try:
        return shlex.split(text)
    except ValueError:  # A quotation mark is not closed, so it is part of the name.
        return [text]
