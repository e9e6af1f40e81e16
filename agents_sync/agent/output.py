"""From a model's final text to a typed value."""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

from agents_sync.agent.reading import Reader, values_in
from agents_sync.codec import Codec, codec_for, explain
from agents_sync.events.live import AnswerFormat
from agents_sync.hooks.callbacks import Hook
from agents_sync.kernel.context import RunContext

_FENCED = re.compile(r"```(?:[A-Za-z]*\s)?(.*)```", re.DOTALL)
_SCALAR = re.compile(r"null|true|false|-?\d[\d.eE+-]*")
_BOXED = re.compile(r'\{\s*"value"\s*:(.*)\}', re.DOTALL)


class InvalidAnswer(Exception):
    """The answer could not be read. Its cause is a `ValueError`, unless the answer was blank."""


class Output:
    """Reads a model's final text as an agent's output type.

    `schema` is what the model is asked for. It is `None` for text, and for text to be transformed.
    """

    def __init__(self, codec: Codec[Any], transform: Hook | None = None) -> None:
        self.codec = codec
        self.is_text = codec.form is str and transform is None
        self.schema = None if transform or codec.form is str else codec.schema()
        self._transform = transform
        self.format: AnswerFormat | None = None
        self._boxed = self.schema is not None and "properties" not in _root(self.schema)
        if self.schema is not None:
            self.schema = _box(self.schema) if self._boxed else _root(self.schema)
            self.format = "boxed" if self._boxed else "json"

    def read(self, ctx: RunContext, text: str) -> Any:
        if not text.strip():
            raise InvalidAnswer("it was blank")
        try:
            if self._transform:
                return self.codec.validate(self._transform(ctx, text))
            return text if self.is_text else self._parse(text.strip())
        except ValueError as error:
            raise InvalidAnswer(explain(error)) from error

    def ask_again(self, fault: Exception) -> str:
        """What the model is told about an `InvalidAnswer` or an `AskAgain`."""
        if not isinstance(fault, InvalidAnswer):
            return f"Your answer was not accepted: {fault}\nAnswer again."
        what = (
            f"Your answer is not valid: {fault}." if fault.__cause__ else "Your answer was blank."
        )
        if self.schema is None:
            return f"{what} Answer again."
        # The schema is spelled out, since some servers ignore the one in the request.
        schema = json.dumps(self.schema, ensure_ascii=False)
        return f"{what} Answer again, with only a JSON object that fits this JSON Schema:\n{schema}"

    @cached_property
    def _reader(self) -> Reader[Any]:
        return Reader(self.codec.reading_schema(), self.codec.parse)

    def _parse(self, text: str) -> Any:
        reader = self._reader
        if fenced := _FENCED.fullmatch(text):
            text = fenced[1].strip()
        first, *others = _spellings(text) if self._boxed else [text]
        try:
            return reader.as_written(first)
        except ValueError as error:
            for other in others:
                with suppress(ValueError):
                    return reader.as_written(other)
            return reader.only_reading(map(self._unboxed, values_in(text)), first, error)

    def _unboxed(self, data: Any) -> Any:
        if self._boxed and isinstance(data, str) and _BOXED.fullmatch(data):  # encoded twice
            data = next(values_in(data), data)
        is_box = self._boxed and isinstance(data, dict) and list(data) == ["value"]
        return data["value"] if is_box else data


def _spellings(text: str) -> list[str]:
    """The JSON that a whole reply may stand for, likeliest first.

    Without an enforced schema, models often omit `{"value": ...}` or a word's quotes. Broken
    JSON is never taken for a word.
    """
    if boxed := _BOXED.fullmatch(text):
        return [boxed[1], text]
    if text.startswith(("{", "[", '"')):
        return [text]
    return [text, json.dumps(text)] if _SCALAR.fullmatch(text) else [json.dumps(text)]


def _root(schema: dict[str, Any]) -> dict[str, Any]:
    """A recursive type's schema is only a reference; this is the schema that it refers to."""
    if "$ref" not in schema:
        return schema
    definition: dict[str, Any] = schema["$defs"][schema["$ref"].rpartition("/")[2]]
    return {**definition, "$defs": schema["$defs"]}


def _box(schema: dict[str, Any]) -> dict[str, Any]:
    """Providers want an object at the root, so any other type goes in `{"value": ...}`."""
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    box = {"type": "object", "properties": {"value": inner}, "required": ["value"]}
    return {**box, "$defs": schema["$defs"]} if "$defs" in schema else box


def choice_of(names: list[str]) -> Output:
    return Output(codec_for(Literal[tuple(names)]))
