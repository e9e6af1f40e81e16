"""Reading the JSON that models write.

There is one rule: where the text as written is invalid, and exactly one other reading of it is
valid, that reading is taken. The other readings are a whole value inside prose or a fence, JSON
inside a string where no string will do, a null that stands for "left out", and a real line break or
tab inside a string. Broken or cut-off JSON is never repaired.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from agents_sync.agent.json_schema import Schema, is_of_type, keyword, schemas_of_part, types_of
from agents_sync.codec.forms import DECIMAL

T = TypeVar("T")

_BRACKET = re.compile(r"[\[\]{}]")
_BRACKET_OR_STRING = re.compile(r'[\[\]{}]|"(?:[^"\\]|\\.)*+"?', re.DOTALL)
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_MEANT_AS_JSON = re.compile(r"""[\[{\s]+(?:["']|\w+\s*:|-?\d+\s*,)""")
_FENCE = re.compile(r"```(?:[A-Za-z]*+\s)?(.*?)```", re.DOTALL)


class _Number(float):
    """A JSON number that remembers how it was written."""

    digits: str

    def __new__(cls, digits: str) -> Self:
        number = super().__new__(cls, digits)
        number.digits = digits
        return number


def _load(text: str, *, strict: bool = False) -> Any:
    """Parse JSON. Unless `strict`, a string may hold control characters, such as line breaks."""
    return json.loads(text, parse_float=_Number, strict=strict)


def _canonical(data: Any) -> str:
    return json.dumps(data, sort_keys=True)


class Reader(Generic[T]):
    """Reads text that should fit `schema`. `validate` takes JSON, and raises `ValueError`."""

    def __init__(self, schema: dict[str, Any], validate: Callable[[str], T]) -> None:
        self._schema = Schema(schema)
        self._validate = validate
        self._has_decimals = f'"{DECIMAL}"' in json.dumps(schema, default=str)

    def read(self, text: str) -> T:
        """The value that the text means. Raises `ValueError` if there is none, or several."""
        try:
            return self.as_written(text)
        except ValueError as error:
            return self.only_reading(values_in(text), text, error)

    def as_written(self, text: str) -> T:
        if self._has_decimals:
            with suppress(ValueError, RecursionError):  # `validate` says what is wrong
                text = json.dumps(_Revision(self._schema, lenient=False).of(_load(text)))
        return self._validate(text)

    def only_reading(self, candidates: Iterable[Any], invalid: str, error: ValueError) -> T:
        """The one candidate that is valid, read leniently. `invalid` has failed with `error`."""
        revision = _Revision(self._schema, lenient=True)
        try:
            readings = {_canonical(data): data for data in map(revision.of, candidates)}
            with suppress(ValueError):
                readings.pop(_canonical(_load(invalid, strict=True)), None)
        except RecursionError:
            raise error from None
        valid = []
        for data in readings.values():
            try:
                valid.append(self._validate(json.dumps(data)))
            except ValueError as fault:
                # What is wrong inside the only value says more than "this is not JSON".
                error = fault if len(readings) == 1 else error
        if len(valid) > 1:
            raise ValueError("it holds more than one JSON value, and must hold just one")
        if not valid:
            raise error
        return valid[0]


def values_in(text: str) -> Iterator[Any]:
    """The whole JSON values in a text. There are none if any JSON in it is broken or cut off."""
    with suppress(ValueError):
        yield _load(text)
        return
    found, prose, position = [], [], 0
    while opening := _BRACKET.search(text, position):
        end = _end_of_brackets(text, opening.start())
        if end is None:
            return
        try:
            found.append(_load(text[opening.start() : end]))
        except ValueError:
            if _MEANT_AS_JSON.match(text, opening.start()):
                return
        prose += [text[position : opening.start()], "[...]"]
        position = end
    for fenced in _FENCE.findall("".join([*prose, text[position:]])):  # a number, or a string
        with suppress(ValueError):
            found.append(_load(fenced))
    yield from found


def with_breaks_escaped(text: str) -> str:
    """Valid JSON, if real line breaks or tabs in its strings are all that is wrong with `text`."""

    def escaped(string: re.Match[str]) -> str:
        return string[0].replace("\n", r"\n").replace("\r", r"\r").replace("\t", r"\t")

    with suppress(ValueError, RecursionError):
        _load(text)
        return _STRING.sub(escaped, text)
    return text


def _end_of_brackets(text: str, start: int) -> int | None:
    """Where the bracket at `start` is closed. `None` if it never is, or if it opens nothing."""
    depth = 0
    for token in _BRACKET_OR_STRING.finditer(text, start):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth <= 0:
            return token.end() if depth == 0 else None
    return None


class _Revision:
    """Rewrites data for a schema, so that it is validated as it was meant.

    A Decimal's number becomes a string, since it would otherwise pass through a float. With
    `lenient`, JSON is taken out of strings, and nulls are dropped, where they do not fit.
    """

    def __init__(self, schema: Schema, *, lenient: bool) -> None:
        self._schema = schema
        self._lenient = lenient

    def of(self, data: Any) -> Any:
        return self._revise(data, self._schema.root)

    def _revise(self, data: Any, node: Any) -> Any:
        if self._lenient and isinstance(data, str) and not self._schema.fits(data, node):
            return self._unquoted(data, node)
        options = [each for each in self._options(node) if _may_fit(data, each)]
        if isinstance(data, _Number):
            return data.digits if options and all(DECIMAL in each for each in options) else data
        if not isinstance(data, dict | list):
            return data
        if len(options) > 1:  # a member of the union that fits as written comes first
            options = [each for each in options if self._schema.fits(data, each)][:1] or options
        readings = [self._revise_parts(data, each) for each in options]
        if len(readings) > 1:
            readings = [each for each in readings if self._schema.fits(each, node)]
        return readings[0] if readings and all(each == readings[0] for each in readings) else data

    def _unquoted(self, text: str, node: Any) -> Any:
        try:
            inner = _load(text)
        except ValueError:
            return text
        inner = self._revise(inner, node)
        fits = any(_may_fit(inner, each) for each in self._options(node))
        return inner if fits and not isinstance(inner, str) else text

    def _revise_parts(self, data: Any, node: dict[str, Any]) -> Any:
        if isinstance(data, list):
            return [self._revise(each, _part(node, index)) for index, each in enumerate(data)]
        parts = {key: self._revise(value, _part(node, key)) for key, value in data.items()}
        return {key: value for key, value in parts.items() if not self._left_out(key, value, node)}

    def _left_out(self, key: str, value: object, node: dict[str, Any]) -> bool:
        return (
            self._lenient
            and value is None
            and key in keyword(node, "properties", dict)
            and key not in keyword(node, "required", list)
            and not self._schema.fits(None, node["properties"][key])
        )

    def _options(self, node: Any) -> Iterator[dict[str, Any]]:
        """The members of a union, with references followed, or else the node alone."""
        if not isinstance(node, dict):
            yield {}
            return
        members = [
            each for name in ("anyOf", "oneOf", "allOf") for each in keyword(node, name, list)
        ]
        members += [self._schema.referent(node)] if "$ref" in node else []
        if not members or DECIMAL in node or "properties" in node:
            yield node
            return
        for member in members:
            yield from self._options(member)


def _part(node: dict[str, Any], key: str | int) -> Any:
    return schemas_of_part(node, key)[-1]


def _may_fit(data: Any, node: dict[str, Any]) -> bool:
    """A quick look, by type and by tag, that rules out most members of a union."""
    if (types := types_of(node)) and not any(is_of_type(data, each) for each in types):
        return False
    fields = keyword(node, "properties", dict) if isinstance(data, dict) else {}
    tags = {key: tag for key, each in fields.items() if (tag := keyword(each, "const", str))}
    return all(data.get(key) in (tag, None) for key, tag in tags.items())
