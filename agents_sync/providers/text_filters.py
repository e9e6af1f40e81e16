"""Changes to a reply's text that hold however the text is split into chunks."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from agents_sync.model import EndChunk, LlmChunk, Part, Text, TextChunk, Thinking, ThinkingChunk

#: The tags around reasoning that a server has left in the text. Gemma writes the second pair.
_TAGS = {"<think>": "</think>", "<thought>": "</thought>"}


def with_think_block(chunks: Iterator[LlmChunk]) -> Iterator[LlmChunk]:
    """The reply, with a leading `<think>` or `<thought>` block as thinking.

    Text is held back only while it could still be the start of the tag.
    """
    held: list[LlmChunk] = []
    start = ""
    for chunk in chunks:
        if type(chunk) is TextChunk:
            held.append(chunk)
            start = (start + chunk.text).lstrip()
            if tag := next(filter(start.startswith, _TAGS), None):
                rest = chain([TextChunk(start.removeprefix(tag))], chunks)
                yield from _thinking(rest, _TAGS[tag])
                return
            if not any(tag.startswith(start) for tag in _TAGS):
                break
        elif held:
            held.append(chunk)
            break
        else:
            yield chunk
    yield from held
    yield from chunks


def _thinking(chunks: Iterable[LlmChunk], closing_tag: str) -> Iterator[LlmChunk]:
    """The chunks that follow the opening tag. A block that never closes is all thinking."""
    finder = _Finder([closing_tag])
    thoughts: list[str] = []
    answer_length = 0
    for chunk in chunks:
        thought = text = ""
        if type(chunk) is TextChunk:
            thought, text = finder.split(chunk.text)
        elif type(chunk) is EndChunk:
            thought = finder.held
        if thought := thought if thoughts else thought.lstrip():
            thoughts.append(thought)
            yield ThinkingChunk(thought)
        if text := text if answer_length else text.lstrip():
            answer_length += len(text)
            yield TextChunk(text)
        if type(chunk) is EndChunk:
            parts = chunk.content or ()
            total = sum([len(part.text) for part in parts if type(part) is Text])
            first = next((i for i, part in enumerate(parts) if type(part) is Text), 0)
            block = [Thinking("".join(thoughts))] if thoughts else []
            answer = _sliced(parts[first:], total - answer_length, total)
            yield replace(chunk, content=(*parts[:first], *block, *answer))
        elif type(chunk) is not TextChunk:
            yield chunk


def until_stop(chunks: Iterable[LlmChunk], stops: Sequence[str]) -> Iterator[LlmChunk]:
    """The reply, with its text ending before the first of `stops`.

    The rest is still read, since the usage comes last.
    """
    finder = _Finder(stops)
    length = 0
    for chunk in chunks:
        if type(chunk) is TextChunk:
            if text := finder.split(chunk.text)[0]:
                length += len(text)
                yield TextChunk(text)
        elif type(chunk) is EndChunk and finder.found:
            content = tuple(_sliced(chunk.content or (), 0, length))
            is_cut = chunk.finish_reason == "length" and all(
                isinstance(part, Text | Thinking) for part in content
            )
            yield replace(
                chunk, content=content, finish_reason="stop" if is_cut else chunk.finish_reason
            )
        else:
            if type(chunk) is EndChunk and finder.held:
                yield TextChunk(finder.held)
            yield chunk


class _Finder:
    """Finds the first of some markers in text that comes in pieces."""

    def __init__(self, markers: Sequence[str]) -> None:
        self.found = False
        self.held = ""  # The end of the text so far, if a marker could begin with it.
        self._pattern = re.compile("|".join(map(re.escape, markers)))
        starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._starts = sorted(starts, key=len, reverse=True)

    def split(self, piece: str) -> tuple[str, str]:
        """The new text that is before the marker, and the new text that is after it."""
        if self.found:
            return "", piece
        text, self.held = self.held + piece, ""
        if match := self._pattern.search(text):
            self.found = True
            return text[: match.start()], text[match.end() :]
        self.held = next(filter(text.endswith, self._starts), "")
        return text.removesuffix(self.held), ""


def _sliced(parts: Iterable[Part], start: int, end: int) -> Iterator[Part]:
    """The parts, with only the characters from `start` to `end` of their joined text."""
    for part in parts:
        if type(part) is not Text:
            yield part
            continue
        if text := part.text[max(start, 0) : max(end, 0)]:
            yield part if text == part.text else Text(text)
        start, end = start - len(part.text), end - len(part.text)
