"""The arguments of a tool that is described by a JSON Schema, and not by Python types."""

import inspect
import json
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any

from agents_sync.codec import Reader, Schema, clip
from agents_sync.errors import ConfigurationError


class SchemaArguments:
    """Checks a model's arguments against `schema`, and against what the function can take.

    `signature` has only the parameters that the model may fill in. `reserved` names the others.
    """

    def __init__(
        self,
        tool: str,
        schema: Mapping[str, Any],
        signature: inspect.Signature,
        reserved: Collection[str],
    ) -> None:
        self.schema = _copy_of(tool, schema)
        self._signature = signature
        self._reserved = reserved
        self._reader = Reader(self.schema, self._validate)
        if "properties" in self.schema:
            try:
                self._check_names(dict.fromkeys(self.schema["properties"]))
            except ValueError as error:
                raise ConfigurationError(
                    f"Tool {tool!r} cannot be called with the properties of its schema ({error}). "
                    "Give its function a parameter for each, or `**arguments`."
                ) from error

    def parse(self, text: str) -> dict[str, Any]:
        """Keyword arguments for the function. Raises `ValueError` if they do not fit."""
        return self._reader.read("{}" if text.strip() in ("", "null") else text)

    def _validate(self, text: str) -> dict[str, Any]:
        from pydantic_core import from_json

        arguments = from_json(text, allow_inf_nan=False)
        if not isinstance(arguments, dict):
            raise ValueError("Input should be an object")
        try:
            faults = list(islice(Schema(self.schema).faults(arguments, self.schema), 10))
        except RecursionError:
            raise ValueError("Input, or the tool's schema, is nested too deeply") from None
        if faults:
            lines = [f"{clip('.'.join(map(str, at)))}: {clip(why, 1000)}" for at, why in faults]
            raise ValueError("; ".join(line.removeprefix(": ") for line in lines))
        self._check_names(arguments)
        return arguments

    def _check_names(self, arguments: dict[str, Any]) -> None:
        if taken := [name for name in arguments if name in self._reserved]:
            raise ValueError(f"{taken[0]!r} is not the model's to give")
        try:
            self._signature.bind(**arguments)
        except TypeError as error:
            raise ValueError(clip(str(error))) from None


def _copy_of(tool: str, schema: object) -> dict[str, Any]:
    """A checked copy of the schema, with `"type": "object"` added, since providers demand it."""
    wanted = f"parameters= of tool {tool!r} must be the JSON Schema of an object, as a dict"
    if not isinstance(schema, Mapping):
        raise ConfigurationError(f"{wanted}, not a {type(schema).__name__}.")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(dict(schema), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"{wanted} of plain data: {error}.") from error
    properties = copy.get("properties", {})
    if copy.setdefault("type", "object") != "object" or not isinstance(properties, dict):
        raise ConfigurationError(f'{wanted}: {{"type": "object", "properties": {{...}}}}.')
    return copy
