"""Reading the files that a user names, in a flag or at the chat's prompt."""

import os
import shlex
from collections.abc import Iterable

from agents_sync.errors import InputError
from agents_sync.model import File


def read_files(paths: Iterable[str]) -> list[File]:
    try:
        return [File.from_path(path) for path in paths]
    except InputError as error:
        remedy = "give it the usual suffix, such as .txt"  # There is no flag for the type.
        raise InputError(str(error).replace("pass media_type=", remedy)) from error


def typed_paths(text: str) -> list[str]:
    """One path as it is, or several quoted as for a shell, as dragging files in writes them."""
    if os.path.exists(os.path.expanduser(text)):
        return [text]
    try:
        return shlex.split(text)
    except ValueError:  # A quotation mark is not closed, so it is part of the name.
        return [text]
