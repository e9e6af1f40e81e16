"""Citations as a model writes them: the numbers of sources, in square brackets."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from agents_sync.events.source import Source
from agents_sync.model.messages import Message

_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*`", re.DOTALL)
# Asked for [1], models also write [1, 2], [1-3], [^1], [Source 1] and 【1†title】.
_MARK = re.compile(
    r"[\[【［]\^?(?:sources? ?)?(\d[\d ,;，、\-–]{0,80})(?:†[^\]】\n]{0,80})?\\?[\]】］]",
    re.IGNORECASE,
)
_RANGE = re.compile(r"(\d+)(?: ?[-–] ?(\d+))?")
#: A longer range, such as [1-100], is an interval and not a citation.
_MAX_RANGE = 20


def may_cite(text: str) -> bool:
    """A quick test that spares most texts any further work."""
    return _MARK.search(text) is not None


def numbers_in(*written: str) -> list[int]:
    """The numbers that these texts cite, in order, each once. Code cites nothing."""
    numbers: list[int] = []
    for whole in filter(may_cite, written):
        for text in texts_in(whole):
            for mark in _MARK.findall(_CODE.sub(" ", text)):
                for first, last in _RANGE.findall(mark):
                    if int(last or first) - int(first) < _MAX_RANGE:
                        numbers += range(int(first), int(last or first) + 1)
    return list(dict.fromkeys(numbers))


def texts_in(written: str) -> list[str]:
    """The text itself or, if it is JSON, its strings. There, `[1]` outside a string is a list."""
    try:
        return list(_strings(json.loads(written)))
    except (ValueError, RecursionError):
        return [written]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def sources_in(messages: Iterable[Message]) -> Iterator[Source]:
    """The sources that these messages cite, and those that their tools returned."""
    for message in messages:
        yield from message.sources
        for result in message.tool_results:
            yield from result.sources


def by_number(sources: Iterable[Source]) -> dict[int, Source]:
    return {source.number: source for source in sources if source.number}


def named(numbers: Iterable[int], known: Mapping[int, Source]) -> tuple[Source, ...]:
    """The sources with these numbers. A number that names none is left out."""
    return tuple([known[number] for number in numbers if number in known])


def for_model(source: Source) -> dict[str, str]:
    """What stands for a numbered source in a tool's result."""
    fields = {"title": source.title, "url": source.url, "text": source.text}
    return {"cite": f"[{source.number}]", **{name: text for name, text in fields.items() if text}}


def request_to_cite(returned: Sequence[Source], reported: Sequence[Source]) -> str:
    """The note before a result that holds the `returned` sources, and cites the `reported` ones."""
    if not (returned or reported):
        return ""
    example = [*returned, *reported][0].number
    lines = [
        f"After each statement that you take from a source, cite its number, as in [{example}].",
        *[f"[{each.number}] is {each.title!r}." for each in reported],
    ]
    return " ".join(lines)
