"""The JSON object that a model writes to call a tool: its schema, and its validation.

`Arguments` goes by the function's types, and `SchemaArguments` by a JSON Schema.
"""

import inspect
import json
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Annotated, Any, Optional

from agents_sync.agent.json_schema import Schema
from agents_sync.agent.reading import Reader
from agents_sync.codec import clip, description_in, first_line, jsonable, typed_dicts_admitted
from agents_sync.errors import ConfigurationError

#: The default of a keyword that is not passed at all unless the model gives it.
ABSENT = object()

#: A parameter's type and its default, which is `...` if it has none.
Parameter = tuple[Any, Any]

_JSON_TYPES: dict[type, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}


class Arguments:
    """The object that a model must write to call a tool."""

    def __init__(
        self, tool: str, parameters: Mapping[str, Parameter], descriptions: Mapping[str, str]
    ) -> None:
        plain = PlainArguments.can_take(parameters)
        try:
            self._form = PlainArguments(parameters) if plain else ModelArguments(parameters)
            self.schema = self._form.schema()
        except Exception as error:
            raise ConfigurationError(
                f"Tool {tool!r} has a parameter that a model cannot write as JSON. To pass your "
                f"own objects, use context= and a RunContext. ({first_line(error)})"
            ) from error
        for name, schema in self.schema["properties"].items():
            if description := description_in(parameters[name][0]) or descriptions.get(name):
                schema.setdefault("description", description)

    def parse(self, text: str) -> dict[str, Any]:
        """Keyword arguments for the function. Raises `ValueError` if they do not fit."""
        values = self._form.read("{}" if text.strip() in ("", "null") else text)
        return {name: value for name, value in values.items() if value is not ABSENT}


class ModelArguments:
    """Parameters of any types, as the fields of a pydantic model."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        from pydantic import ConfigDict, Field, create_model

        # Aliases let a parameter have any name, even one that pydantic keeps for itself.
        self._names = {f"field{index}": name for index, name in enumerate(parameters)}
        fields: dict[str, Any] = {}
        for field, name in self._names.items():
            form, default = parameters[name]
            if default is None and not hasattr(form, "__metadata__"):
                form = Optional[form]  # noqa: UP045 - `n: int = None` shows null as its default
            fields[field] = Annotated[form, Field(alias=name)]
            if default is not ...:
                fields[field] = (fields[field], default)
        with typed_dicts_admitted(*[form for form, _ in parameters.values()]):
            self._model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)

    def schema(self) -> dict[str, Any]:
        from agents_sync.codec.describing import ForModels

        schema: dict[str, Any] = self._model.model_json_schema(schema_generator=ForModels)
        for each in (schema, *schema["properties"].values()):
            each.pop("title", None)
        return schema

    @cached_property
    def _reader(self) -> Reader[Any]:
        from agents_sync.codec.describing import ForReading

        schema = self._model.model_json_schema(schema_generator=ForReading)
        return Reader(schema, self._model.model_validate_json)

    def read(self, text: str) -> dict[str, Any]:
        parsed = self._reader.read(text)
        return {name: getattr(parsed, field) for field, name in self._names.items()}


class PlainArguments:
    """Parameters that are all `str`, `int`, `float` or `bool`, as those of most tools are.

    It needs only pydantic's core. Importing the rest would be a quarter of a program's start.
    """

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._parameters = parameters

    @staticmethod
    def can_take(parameters: Mapping[str, Parameter]) -> bool:
        return all(
            type(form) is type
            and form in _JSON_TYPES
            and (default is ... or type(default) is form)
            and (type(default) is not float or math.isfinite(default))
            for form, default in parameters.values()
        )

    def schema(self) -> dict[str, Any]:
        properties = {
            name: {**({} if default is ... else {"default": default}), "type": _JSON_TYPES[form]}
            for name, (form, default) in self._parameters.items()
        }
        schema: dict[str, Any] = {"additionalProperties": False, "properties": properties}
        if required := [name for name, each in properties.items() if "default" not in each]:
            schema["required"] = required
        return schema | {"type": "object"}

    @cached_property
    def _validate(self) -> Callable[[str], dict[str, Any]]:
        from pydantic_core import SchemaValidator, core_schema

        fields = {}
        for name, (form, default) in self._parameters.items():
            schema: Any = {"type": form.__name__}
            if default is not ...:
                schema = core_schema.with_default_schema(schema, default=default)
            fields[name] = core_schema.typed_dict_field(schema, required=default is ...)
        validator = SchemaValidator(core_schema.typed_dict_schema(fields, extra_behavior="forbid"))
        return validator.validate_json

    def read(self, text: str) -> dict[str, Any]:
        try:
            return self._validate(text)
        except ValueError:
            return Reader(self.schema(), self._validate).read(text)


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


def loosely_parsed(text: str) -> dict[str, Any]:
    """A call's arguments as data for events, whether or not they fit. Empty if they are broken."""
    with suppress(ValueError, TypeError, RecursionError):
        data = json.loads(text, strict=False)
        if isinstance(data, str):  # encoded twice
            return loosely_parsed(data)
        if isinstance(data, dict):
            return dict(jsonable(data))  # NaN and 1e999 become text
    return {}
