"""`run`: one turn for a script. Output to a pipe cannot be erased, so it gets only the answer."""

import sys
from collections.abc import Sequence
from typing import Any, TextIO

from agents_sync._text import (
    cancelled_text,
    cut_short_text,
    error_text,
    pending_text,
    source_text,
    terminal_safe,
)
from agents_sync.agent.agent import streams_only_its_answer
from agents_sync.cli.conversation import Conversation, read_input
from agents_sync.cli.keyboard import in_foreground
from agents_sync.cli.pipes import on_hangup, read_all, write
from agents_sync.codec import to_text
from agents_sync.compose.pipeline import Pipeline
from agents_sync.compose.runnable import Runnable
from agents_sync.errors import AgentsError, InputError
from agents_sync.events import (
    Cancelled,
    Completed,
    Event,
    Failed,
    ModelCallStarted,
    Pending,
    Suspended,
    Token,
)
from agents_sync.model import File


def whole_prompt(words: Sequence[str]) -> str:
    """The arguments, a blank line, and whatever is piped in."""
    typed = " ".join(words)
    try:
        typed.encode()
    except UnicodeEncodeError as error:
        raise InputError("The prompt is not text in this terminal's encoding.") from error
    piped = "" if sys.stdin is None or sys.stdin.isatty() else read_all()
    parts = [part for part in (typed, piped.rstrip("\n")) if part.strip()]
    if not parts:
        raise InputError("There is no prompt. Give one as an argument, or pipe one in.")
    return "\n\n".join(parts)


def answering_path(runnable: Runnable[Any, Any]) -> tuple[str, ...] | None:
    """The path of the agent whose tokens are sure to be the answer, if there is one."""
    if type(runnable).run is Pipeline.run:
        within = answering_path(runnable.members[-1])
        return None if within is None else (str(len(runnable.members) - 1), *within)
    return () if streams_only_its_answer(runnable) else None


class _AnswerWriter:
    """Streams the tokens at `path`, and at the end writes whatever the answer still lacks."""

    def __init__(self, out: TextIO, path: tuple[str, ...] | None) -> None:
        self._out = out
        self._path = path
        self._written: list[str] = []
        self._blank = ""  # Leading space is held back, since a blank answer is asked for again.

    def __call__(self, event: Event) -> None:
        match event:
            case Token(path=self._path, text=text, is_prompt=False):
                if self._written or text.strip():
                    self._write(self._blank + text)
                    self._blank = ""
                else:
                    self._blank += text
            case ModelCallStarted(path=self._path):
                self._blank = ""
                if self._written:
                    self._path = None
            case Completed(output=output):
                self._finish(to_text(output))
            case Failed() | Cancelled() | Suspended():
                self._end_line()

    def _write(self, text: str) -> None:
        if text:
            self._written.append(text)
            write(self._out, terminal_safe(text))

    def _end_line(self) -> None:
        if self._written and not self._written[-1].endswith("\n"):
            self._write("\n")

    def _finish(self, answer: str) -> None:
        written = "".join(self._written)
        is_answer = answer.startswith(written)
        if not is_answer:
            self._end_line()
        self._write(answer.removeprefix(written))
        self._end_line()
        if not is_answer:
            raise AgentsError(
                "The model began its answer again, so the output starts with text that is not "
                "part of it. With --no-stream, that cannot happen."
            )


def run_once(
    conversation: Conversation,
    prompt: str,
    files: Sequence[File],
    out: TextIO,
    *,
    as_json: bool,
    stream: bool,
) -> None:
    """Run a turn and write its answer. Raises unless the output is exactly that answer."""
    if pending := conversation.status().pending:
        raise _waiting(conversation, pending)
    path = answering_path(conversation.runnable) if stream else None
    answer = _AnswerWriter(out, path)
    session = conversation.turn(read_input(conversation.runnable, prompt), files)
    event: Event
    with on_hangup(out, lambda: session.cancel(wait=False)) as gone:
        try:
            if as_json:
                for event in session.iter_events(nested=True):
                    write(out, f"{event.to_json()}\n")
            elif stream and path is None and in_foreground(out):
                from agents_sync.cli.drafts import show_drafts

                answer(event := show_drafts(session.iter_events(), out))
            else:
                for event in session.iter_events():
                    answer(event)
        finally:
            session.cancel(wait=False)
    if isinstance(event, Completed) and not as_json:
        write(sys.stderr, "".join([f"{source_text(each)}\n" for each in event.sources]))
    match event:
        case Completed(finish_reason=reason) if reason != "stop":
            write(sys.stderr, f"Warning: {cut_short_text(reason)}\n")
        case Failed(cause=cause):
            raise AgentsError(error_text(cause)) from cause
        case Suspended(pending=pending):
            raise _waiting(conversation, pending)
        case Cancelled(cancel_reason=why):
            raise BrokenPipeError if gone.is_set() else AgentsError(cancelled_text(why))


def _waiting(conversation: Conversation, pending: Sequence[Pending]) -> AgentsError:
    items = "".join(f"\n  {pending_text(item)}" for item in pending)
    if conversation.stored:
        return AgentsError(
            f"Thread {conversation.thread_id!r} waits for an answer:{items}\n"
            "To give it, run `agents-sync chat` with the same agent, store and thread."
        )
    return AgentsError(
        f"The run needs an answer, which `run` cannot ask for:{items}\n"
        "Use `agents-sync chat`, or pass --store and --thread and answer it later."
    )
