"""Handling keys that are pressed while no prompt is open. This works on POSIX terminals only."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

if sys.platform != "win32":
    import termios

_LOCAL_MODES = 3  # The index of `lflag` in the result of `tcgetattr`.


def in_foreground(file: IO[str]) -> bool:
    """Whether `file` is our terminal. A job in the background is stopped if it changes that."""
    try:
        return sys.platform != "win32" and os.tcgetpgrp(file.fileno()) == os.getpgrp()
    except OSError:
        return False


@contextmanager
def without_echo(terminal: IO[str]) -> Iterator[None]:
    """Turn echo off, so that typing does not move the cursor. The next prompt gets the keys."""
    if not in_foreground(terminal):
        yield
        return

    def apply(modes: list[Any]) -> None:
        if in_foreground(terminal):
            termios.tcsetattr(terminal, termios.TCSANOW, modes)

    before, quiet = termios.tcgetattr(terminal), termios.tcgetattr(terminal)
    quiet[_LOCAL_MODES] &= ~termios.ECHO
    try:
        apply(quiet)
        yield
    finally:
        apply(before)


def discard_typeahead() -> None:
    """Drop what has been typed ahead, from the terminal's buffer and from the line editor's."""
    if sys.stdin is not None and in_foreground(sys.stdin):
        from prompt_toolkit.application import get_app_session
        from prompt_toolkit.input.typeahead import clear_typeahead

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        clear_typeahead(get_app_session().input)
