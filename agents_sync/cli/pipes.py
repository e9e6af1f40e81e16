"""Standard input and output, when they are not a terminal."""

import io
import os
import select
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import TextIO

from agents_sync.conversion.text import detected
from agents_sync.errors import InputError

MAX_INPUT_CHARACTERS = 4_000_000


def prepare_streams() -> None:
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def read_line() -> str:
    """The next line of standard input, within the limit."""
    try:
        return _within_limit(sys.stdin.readline(MAX_INPUT_CHARACTERS + 1))
    except UnicodeDecodeError as error:
        raise InputError("Standard input is not UTF-8 text. Convert it, as with iconv.") from error


def read_all() -> str:
    """All of standard input, within the limit, in any encoding that a text file may have."""
    data = sys.stdin.buffer.read(4 * (MAX_INPUT_CHARACTERS + 1))  # the most that a character takes
    if not (encoding := detected(data) if data else "utf-8"):
        raise InputError("Standard input is not text. Attach a file with -a.")
    text = _within_limit(data.decode(encoding, errors="replace"))
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _within_limit(text: str) -> str:
    if len(text) > MAX_INPUT_CHARACTERS:
        raise InputError(
            f"Standard input has more than {MAX_INPUT_CHARACTERS:,} characters. Send a part of it."
        )
    return text


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Standard output, for the caller alone. What others print goes to standard error."""
    out: TextIO = sys.stdout
    with ExitStack() as stack:
        if sys.stdout is sys.__stdout__:  # Child processes write to the descriptor itself.
            shared = out.fileno()
            out = stack.enter_context(
                open(os.dup(shared), "w", encoding=out.encoding, errors=out.errors)
            )
            stack.callback(os.dup2, out.fileno(), shared)
            os.dup2(sys.stderr.fileno(), shared)
        with redirect_stdout(sys.stderr):
            yield out


def write(out: TextIO, text: str) -> None:
    out.write(text)
    out.flush()


@contextmanager
def on_hangup(out: TextIO, stop: Callable[[], object]) -> Iterator[threading.Event]:
    """If `out` is a pipe and its reader leaves, set the event and call `stop`.

    A write would notice too, but the next one may be minutes away. The watching thread ends with
    the block.
    """
    gone = threading.Event()
    if not hasattr(select, "poll") or not _is_pipe(out):
        yield gone
        return
    wake, waker = os.pipe()
    poll = select.poll()
    poll.register(out, 0)  # Errors and hang-ups are always reported.
    poll.register(wake, select.POLLIN)

    def watch() -> None:
        if wake not in dict(poll.poll()):
            gone.set()
            stop()

    watcher = threading.Thread(target=watch, name="agents_sync-pipe", daemon=True)
    watcher.start()
    try:
        yield gone
    finally:
        os.write(waker, b".")
        watcher.join()
        os.close(wake)
        os.close(waker)


def _is_pipe(out: TextIO) -> bool:
    try:
        return stat.S_ISFIFO(os.fstat(out.fileno()).st_mode)
    except io.UnsupportedOperation:
        return False
