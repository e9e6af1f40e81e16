"""From a model's final text to a typed value."""

import re
from contextlib import suppress
from typing import Any

from agents_sync.codec import Codec, codec_for, explain
from agents_sync.compose.signatures import Hook
from agents_sync.runtime.context import RunContext

_FENCED = re.compile(r"```[A-Za-z]*\s(.*)```", re.DOTALL)


class Unusable(Exception):
    """What to tell the model about its answer."""


class Output:
    """`schema` is what the model is asked for: none for text, or for text to be transformed."""

    def __init__(self, codec: Codec[Any], transform: Hook | None = None) -> None:
        self.codec = codec
        self.is_text = codec.form is str and transform is None
        self.schema = None if transform or codec.form is str else codec.schema()
        self._transform = transform
        self._boxed = self.schema is not None and "properties" not in _root(self.schema)
        if self.schema is not None:
            self.schema = _box(self.schema) if self._boxed else _root(self.schema)

    def read(self, ctx: RunContext, text: str) -> Any:
        if not text.strip():
            raise Unusable("Your answer was blank. Answer the question.")
        try:
            if self._transform:
                return self.codec.validate(self._transform(ctx, text))
            return text if self.is_text else self._parse(text.strip())
        except ValueError as error:
            how = "Answer again" + (
                ", with only JSON that fits the schema." if self.schema else "."
            )
            raise Unusable(f"Your answer is not valid: {explain(error)}. {how}") from error

    def _parse(self, text: str) -> Any:
        if fenced := _FENCED.fullmatch(text):
            text = fenced[1]
        if not self._boxed:
            return self.codec.parse(text)
        # Models that are not held to the schema often leave out the box, or a word's quotes.
        from pydantic_core import from_json, to_json

        data: Any = text
        with suppress(ValueError):
            data = from_json(text)
        if isinstance(data, dict) and data.keys() == {"value"}:
            data = data["value"]
        return self.codec.parse(to_json(data).decode())


def _root(schema: dict[str, Any]) -> dict[str, Any]:
    """A recursive type's schema is only a reference; this is the schema that it refers to."""
    if "$ref" not in schema:
        return schema
    definition: dict[str, Any] = schema["$defs"][schema["$ref"].rpartition("/")[2]]
    return {**definition, "$defs": schema["$defs"]}


def _box(schema: dict[str, Any]) -> dict[str, Any]:
    """Providers want an object at the root, so any other type goes in its one field."""
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    box = {"type": "object", "properties": {"value": inner}, "required": ["value"]}
    return {**box, "$defs": schema["$defs"]} if "$defs" in schema else box


def choice_of(names: list[str]) -> Output:
    from typing import Literal

    return Output(codec_for(Literal[tuple(names)]))
