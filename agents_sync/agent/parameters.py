"""What a function takes, and the JSON object that a model writes to call it."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, Optional, get_type_hints

from agents_sync.codec import first_line, typed_dicts_admitted
from agents_sync.compose.signatures import is_context
from agents_sync.errors import ConfigurationError

#: A parameter's type and its default, which is `...` if it has none.
Parameter = tuple[Any, Any]


def layers(function: Any) -> Iterator[Any]:
    """A callable, then each that it stands for: through decorators, partials and `__call__`."""
    yield function
    if isinstance(function, partial):
        yield from layers(function.func)
    elif hasattr(function, "__wrapped__"):
        yield from layers(function.__wrapped__)
    elif not inspect.isroutine(function) and not inspect.isclass(function):
        yield from layers(type(function).__call__)


def docstring_of(function: Callable[..., Any]) -> str:
    """The outermost function's docstring or, if none has one, a callable object's."""
    within = [each for each in layers(function) if not isinstance(each, partial)]
    within.sort(key=lambda each: not inspect.isroutine(each))
    written = (inspect.getdoc(each) for each in within)
    return next((text for text in written if text and text != type.__call__.__doc__), "")


def read_parameters(
    tool: str, function: Callable[..., Any]
) -> tuple[dict[str, Parameter], list[str]]:
    """The parameters that the model fills in, and the names of those that take a `RunContext`."""
    try:
        signature = inspect.signature(function)
    except ValueError as error:
        raise ConfigurationError(
            f"Tool {tool!r} has no signature to read. Wrap it in a function with typed parameters."
        ) from error
    within = list(layers(function))
    # What a partial has bound is the developer's: the model neither sees nor overrides it.
    bound = {name for each in within if isinstance(each, partial) for name in each.keywords}
    module = sys.modules.get(getattr(within[-1], "__module__", ""))
    names = getattr(within[-1], "__globals__", vars(module) if module else {})
    parameters, contexts = {}, []
    for p in signature.parameters.values():
        if p.name in bound:
            continue
        where = f"Parameter {p.name!r} of tool {tool!r}"
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD, p.POSITIONAL_ONLY):
            raise ConfigurationError(
                f"{where} cannot be passed by name. Give it a plain parameter."
            )
        # RunContext may have been imported only for the type checker, or under another name.
        if is_context(p) or is_context(p := p.replace(annotation=_type_of(where, p, names))):
            contexts.append(p.name)
        else:
            parameters[p.name] = (p.annotation, ... if p.default is p.empty else p.default)
    return parameters, contexts


def _type_of(where: str, p: inspect.Parameter, names: dict[str, Any]) -> Any:
    if p.annotation is p.empty:
        example = "RunContext" if p.name == "ctx" else "str"
        raise ConfigurationError(f"{where} has no type. Annotate it, as in `{p.name}: {example}`.")
    try:
        holder = SimpleNamespace(__annotations__={p.name: p.annotation})
        return get_type_hints(holder, names, include_extras=True)[p.name]
    except (NameError, AttributeError, TypeError, SyntaxError) as error:
        raise ConfigurationError(
            f"{where} has a type that cannot be found ({error}). Define it at module level."
        ) from error


class Arguments:
    """The object that a model must write to call a tool."""

    def __init__(
        self, tool: str, parameters: Mapping[str, Parameter], descriptions: Mapping[str, str]
    ) -> None:
        from pydantic import ConfigDict, Field, create_model
        from pydantic.json_schema import GenerateJsonSchema

        class Quiet(GenerateJsonSchema):  # a default with no JSON form is simply not shown
            ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

        # Aliases let a parameter have any name, even one that pydantic keeps for itself.
        self._names = {f"field{index}": name for index, name in enumerate(parameters)}
        fields: dict[str, Any] = {}
        try:
            for field, name in self._names.items():
                form, default = parameters[name]
                if default is None and not hasattr(form, "__metadata__"):
                    form = Optional[form]  # noqa: UP045 - `n: int = None` shows null as its default
                fields[field] = Annotated[form, Field(alias=name)]
                if default is not ...:
                    fields[field] = (fields[field], default)
            with typed_dicts_admitted(*[form for form, _ in parameters.values()]):
                config = ConfigDict(extra="forbid")
                self._model = create_model("Arguments", __config__=config, **fields)
            self.schema: dict[str, Any] = self._model.model_json_schema(schema_generator=Quiet)
        except Exception as error:
            raise ConfigurationError(
                f"Tool {tool!r} has a parameter that a model cannot write as JSON. To pass your "
                f"own objects, use context= and a RunContext. ({first_line(error)})"
            ) from error
        self.schema.pop("title", None)
        for name, schema in self.schema["properties"].items():
            schema.pop("title", None)
            if name in descriptions:
                schema.setdefault("description", descriptions[name])

    def parse(self, text: str) -> dict[str, Any]:
        """Keyword arguments for the function. Raises `ValueError` if they do not fit."""
        parsed = self._model.model_validate_json("{}" if text.strip() in ("", "null") else text)
        return {name: getattr(parsed, field) for field, name in self._names.items()}
