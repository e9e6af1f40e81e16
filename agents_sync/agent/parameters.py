"""A tool's description and parameters, read from its function."""

import inspect
import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, get_type_hints

from agents_sync.errors import ConfigurationError

_SECTION = re.compile(r"^(?:Args|Arguments|Parameters):\s*\n((?:(?:[ \t]+.*)?(?:\n|\Z))+)", re.M)
_ENTRY = re.compile(r"^(\w+)(?: \(.*?\))?:(.*(?:\n[ \t]+.*)*)", re.M)
_FIELD = re.compile(r"^:param (?:.+? )??(\w+):(.*(?:\n[ \t]+.*)*)\n?", re.M)

#: A parameter's type and its default, which is `...` if it has none.
Parameter = tuple[Any, Any]


def read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description, and each parameter's, in Google's style or Sphinx's."""
    text = inspect.getdoc(getattr(function, "func", function)) or ""
    entries = _FIELD.findall(text)
    for section in _SECTION.findall(text):
        entries += _ENTRY.findall(inspect.cleandoc(f"\n{section}"))
    description = _SECTION.sub("", _FIELD.sub("", text)).strip()
    return description, {name: " ".join(words.split()) for name, words in entries}


def read_parameter(tool: str, function: Callable[..., Any], p: inspect.Parameter) -> Parameter:
    where = f"Parameter {p.name!r} of tool {tool!r}"
    if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD, p.POSITIONAL_ONLY):
        raise ConfigurationError(f"{where} cannot be passed by name. Give it a plain parameter.")
    if p.annotation is p.empty:
        raise ConfigurationError(f"{where} has no type. Annotate it, as in `{p.name}: str`.")
    source = inspect.unwrap(getattr(function, "func", function))
    names = getattr(source, "__globals__", None) or vars(inspect.getmodule(source) or inspect)
    try:
        holder = SimpleNamespace(__annotations__={p.name: p.annotation})
        form = get_type_hints(holder, names, include_extras=True)[p.name]
    except (NameError, TypeError, SyntaxError) as error:
        raise ConfigurationError(
            f"{where} has a type that cannot be found ({error}). Define it at module level."
        ) from error
    return form, ... if p.default is p.empty else p.default


class Arguments:
    """The object that a model must write to call a tool."""

    def __init__(
        self, tool: str, parameters: Mapping[str, Parameter], descriptions: Mapping[str, str]
    ) -> None:
        from typing import Annotated

        from pydantic import ConfigDict, Field, PydanticUserError, create_model

        # Aliases let a parameter have any name, even one that pydantic keeps for itself.
        self._names = {f"field{index}": name for index, name in enumerate(parameters)}
        fields: dict[str, Any] = {}
        for field, name in self._names.items():
            form, default = parameters[name]
            said: Any = {"description": descriptions[name]} if name in descriptions else {}
            fields[field] = (Annotated[form, Field(alias=name, **said)], default)
        try:
            self._model = create_model(tool, __config__=ConfigDict(extra="forbid"), **fields)
            self.schema: dict[str, Any] = self._model.model_json_schema()
        except PydanticUserError as error:
            raise ConfigurationError(
                f"Tool {tool!r} has a parameter that a model cannot write as JSON. To pass your "
                f"own objects, use context= and a RunContext. ({str(error).splitlines()[0]})"
            ) from error
        for schema in (self.schema, *self.schema["properties"].values()):
            schema.pop("title", None)

    def parse(self, text: str) -> dict[str, Any]:
        """Keyword arguments for the function. Raises `ValueError` if they do not fit."""
        parsed = self._model.model_validate_json(text.strip() or "{}")
        return {name: getattr(parsed, field) for field, name in self._names.items()}
