"""How a Python type becomes a JSON Schema. It imports pydantic, so import it on first use."""

from contextlib import suppress
from typing import Any, get_type_hints

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from agents_sync.codec.forms import DECIMAL, description_in


class ForModels(GenerateJsonSchema):
    """The schema that a model is shown. A string in a field's `Annotated` describes the field."""

    # A default with no JSON form is simply not shown.
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return _described(super().model_schema(schema), schema["cls"])

    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        return _described(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return _described(super().typed_dict_schema(schema), schema.get("cls"))


class ForReading(ForModels):
    """The schema by which a model's text is read, in which a Decimal is marked as one."""

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        return {"type": ["number", "string"], DECIMAL: True}


def _described(schema: JsonSchemaValue, cls: Any) -> JsonSchemaValue:
    hints = {}
    if fields := getattr(cls, "model_fields", None):
        hints = {each.alias or name: each.rebuild_annotation() for name, each in fields.items()}
    elif cls is not None:
        with suppress(NameError):  # pydantic may have found a name that cannot be found from here
            hints = get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    for name, field in schema.get("properties", {}).items():
        if description := description_in(hints.get(name)):
            field.setdefault("description", description)
    return schema
