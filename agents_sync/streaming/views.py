"""What a stream yields in place of events: the answer's text, or drafts of a typed answer."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pydantic_core import from_json

from agents_sync.codec import jsonable
from agents_sync.events import Event, Failed, ModelCallStarted, Outcome, Token
from agents_sync.streaming.stream import View

# An escape that is cut short at the end, for which older parsers drop its whole string.
_CUT_ESCAPE = re.compile(r"(\\\\)|\\(?:u[dD][89abAB]\w\w\\?)?(?:u\w{0,3})?\Z")
_JSON_START = re.compile(r"[{\[]")

# A draft is read again once it has grown by this share, so all its readings take linear time.
_GROWTH = 1 / 32
# A slow stream is also read again after this long, if reading takes under a 20th of that.
_PAUSE_SECONDS = 0.1


def text_view(result: Callable[[], object], separator: str) -> View:
    """The tokens' text or, if there were none, a text answer. It raises what `result` does."""
    calls: set[tuple[str, int]] = set()

    def view(event: Event) -> Iterable[str]:
        if type(event) is Token and not event.is_prompt:
            if (call := (event.task_id, event.attempt)) in calls:
                return (event.text,)
            calls.add(call)
            return (separator, event.text) if separator and len(calls) > 1 else (event.text,)
        if isinstance(event, Outcome) and isinstance(output := _output(event, result), str):
            return () if calls else (output,)
        return ()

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
        if type(event) is ModelCallStarted and (self._is_text or event.answer_format):
            self._begin(event)
        elif type(event) is Token and self._call and event.task_id == self._call.task_id:
            self._pieces.append(event.text)
            self._size += len(event.text)
            began = time.monotonic()
            if not event.is_prompt and (self._size >= self._due_size or began >= self._due_time):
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
