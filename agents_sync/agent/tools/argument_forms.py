"""A tool's parameters as a JSON Schema, and the validation of what a model writes for them."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Optional

from agents_sync.codec import Reader, typed_dicts_admitted

#: A parameter's type and its default, which is `...` if it has none.
Parameter = tuple[Any, Any]

_JSON_TYPES: dict[type, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}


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
    """The same for text, numbers and flags, which is all that most tools take.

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
    def _reader(self) -> Reader[dict[str, Any]]:
        from pydantic_core import SchemaValidator, core_schema

        fields = {}
        for name, (form, default) in self._parameters.items():
            schema: Any = {"type": form.__name__}
            if default is not ...:
                schema = core_schema.with_default_schema(schema, default=default)
            fields[name] = core_schema.typed_dict_field(schema, required=default is ...)
        validator = SchemaValidator(core_schema.typed_dict_schema(fields, extra_behavior="forbid"))
        return Reader(self.schema(), validator.validate_json)

    def read(self, text: str) -> dict[str, Any]:
        return self._reader.read(text)
