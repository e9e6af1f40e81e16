"""What a stream yields in place of events: the answer's text, or drafts of a typed answer."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pydantic_core import from_json

from agents_sync.codec import jsonable
from agents_sync.events import (
    Completed,
    Event,
    Failed,
    ModelCallCompleted,
    ModelCallStarted,
    Outcome,
    TaskFailed,
    Token,
)
from agents_sync.streaming.stream import View

# An escape that is cut short at the end, for which older parsers drop its whole string.
_CUT_ESCAPE = re.compile(r"(\\\\)|\\(?:u[dD][89abAB]\w\w\\?)?(?:u\w{0,3})?\Z")
_JSON_START = re.compile(r"[{\[]")

# A draft is read again once it has grown by this share, so all its readings take linear time.
_GROWTH = 1 / 32
# A slow stream is also read again after this long, if reading takes under a 20th of that.
_PAUSE_SECONDS = 0.1


class AnswerText:
    """Picks the answer's text out of one run's events, which it must be given in order.

    That is the tokens of the member that answers, with `separator` between two model calls or
    attempts. A text answer that was not streamed comes whole, with the outcome.
    """

    def __init__(self, separator: str = "\n\n") -> None:
        self._separator = separator
        #: The task id and the attempt of the latest token.
        self._call: tuple[str, int] | None = None
        self._streamed = False

    def read(self, event: Event) -> tuple[str, ...]:
        if type(event) is Token:
            if not event.is_answer:
                return ()
            if (call := (event.task_id, event.attempt)) == self._call:
                return (event.text,)
            pieces, self._call, self._streamed = self._after_break(event.text), call, True
            return pieces
        if type(event) is TaskFailed or (type(event) is ModelCallCompleted and event.tool_calls):
            if self._call and self._call[0] == event.task_id:
                self._streamed = False  # That call's text was not the answer after all.
        elif type(event) is Completed and isinstance(event.output, str) and not self._streamed:
            return self._after_break(event.output)
        return ()

    def _after_break(self, text: str) -> tuple[str, ...]:
        return (self._separator, text) if self._call and self._separator else (text,)


def text_view(result: Callable[[], object], separator: str) -> View:
    """The answer's text, in pieces. At the end it raises what `result` does."""
    answer = AnswerText(separator)

    def view(event: Event) -> Iterable[str]:
        if type(event) is not Token and isinstance(event, Outcome):
            _output(event, result)
        return answer.read(event)

    return view


def partial_view(result: Callable[[], object], *, is_text: bool) -> View:
    """Drafts of the answer as plain data, and then the answer. It raises what `result` does."""
    drafts = Drafts(is_text=is_text)

    def view(event: Event) -> Iterable[Any]:
        if isinstance(event, Outcome):
            return drafts.last(jsonable(_output(event, result)))
        return drafts.read(event)

    return view


def _output(outcome: Outcome, result: Callable[[], object]) -> object:
    if isinstance(outcome, Failed) and isinstance(outcome.cause, StopAsyncIteration):
        # Raised as it is, it would end an `async for` as if the run had succeeded.
        raise RuntimeError("The run failed with StopAsyncIteration.") from outcome.cause
    return result()


class Drafts:
    """Reads the text of the latest model call that may give the answer, as far as it has come."""

    def __init__(self, *, is_text: bool) -> None:
        self._is_text = is_text
        self._shown: tuple[Any, ...] = ()
        self._begin(None)

    def _begin(self, call: ModelCallStarted | None) -> None:
        self._call = call
        self._pieces: list[str] = []
        self._size = 0
        self._due_size = self._due_time = 0.0

    def read(self, event: Event) -> Iterator[Any]:
        """Yield a new draft, if `event` makes one."""
        if type(event) is ModelCallStarted:
            if event.is_answer and (self._is_text or event.answer_format):
                self._begin(event)
        elif type(event) is Token and self._call and event.task_id == self._call.task_id:
            self._pieces.append(event.text)
            self._size += len(event.text)
            began = time.monotonic()
            if self._size >= self._due_size or began >= self._due_time:
                self._pieces = [text := "".join(self._pieces)]
                boxed = self._call.answer_format == "boxed"
                draft = (text,) if self._is_text else _partial_json(text, boxed=boxed)
                self._due_size = self._size * (1 + _GROWTH)
                self._due_time = began + max(_PAUSE_SECONDS, 20 * (time.monotonic() - began))
                if draft:
                    yield from self.last(*draft)

    def last(self, data: Any) -> tuple[Any, ...]:
        """`data` in a tuple, or nothing if it is what was last shown."""
        shown, self._shown = self._shown, (data,)
        return () if shown == self._shown else self._shown


def _partial_json(text: str, *, boxed: bool) -> tuple[Any, ...]:
    """The data so far in a tuple, or nothing. A number at the end may not be whole, so it waits."""
    if not (start := _JSON_START.search(text)):
        return ()
    try:
        whole = _CUT_ESCAPE.sub(r"\1", text[start.start() :].rstrip("0123456789.+-"))
        data = from_json(whole.encode(), allow_partial="trailing-strings", allow_inf_nan=False)
    except ValueError:
        return ()
    if boxed and isinstance(data, dict):
        return (data["value"],) if "value" in data else ()
    return (data,) if data else ()
