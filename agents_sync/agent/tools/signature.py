"""What a function's signature and docstring say about it as a tool."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NotRequired, Required, get_args, get_origin, get_type_hints

from agents_sync.agent.tools.arguments import ABSENT, Parameter
from agents_sync.errors import ConfigurationError
from agents_sync.hooks.callbacks import is_context

_REST = r"(.*(?:\n+[ \t]+.*)*)"  # the rest of a line, and the indented lines after it
_HEADING = r"(?:Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments|Other Parameters)"

_GOOGLE = re.compile(rf"^{_HEADING}:[ \t]*$((?:\n+[ \t]+.*)+)\n*", re.M | re.I)
_GOOGLE_ENTRY = re.compile(rf"^(\w+) ?(?:\(.*?\))? ?:{_REST}", re.M)
_NUMPY = re.compile(rf"^{_HEADING}\n-{{3,}}\n((?:(?!.+\n-{{3,}}$).*(?:\n|\Z))*)", re.M | re.I)
_NUMPY_ENTRY = re.compile(r"^(\w+(?:, \w+)*)(?: ?:.*)?$((?:\n+[ \t]+.*)*)", re.M)
_SPHINX = re.compile(rf"^:(?:param|arg|keyword) (?:[^:\n]+ )?(\w+):{_REST}\n?", re.M)
_SPHINX_TYPE = re.compile(rf"^:r?type\b{_REST}\n?", re.M)


def layers(function: Any) -> Iterator[Any]:
    """A callable, then each one that it wraps: through decorators, partials and `__call__`."""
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


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The function's description and each parameter's, in Google, NumPy or Sphinx style."""
    if re.match(_HEADING + ":", text):  # on the first line, its entries have lost their indent
        text = text.replace("\n", "\n ") if re.match(r".*\n\S", text) else text
    entries = _SPHINX.findall(text)
    for section in _GOOGLE.findall(text):
        entries += _GOOGLE_ENTRY.findall(inspect.cleandoc(section))
    for section in _NUMPY.findall(text):
        for names, words in _NUMPY_ENTRY.findall(section):
            entries += [(name, words) for name in names.split(", ")]
    for pattern in (_SPHINX, _SPHINX_TYPE, _GOOGLE, _NUMPY):
        text = pattern.sub("", text)
    return text.strip(), {name: " ".join(words.split()) for name, words in entries if words.strip()}


class Signature:
    """A tool's parameters, sorted by who fills them in: the model, the runtime or a partial."""

    def __init__(self, tool: str, function: Callable[..., Any]) -> None:
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError as error:
            raise ConfigurationError(
                f"Tool {tool!r} has no signature to read. "
                "Wrap it in a function with typed parameters."
            ) from error
        within = list(layers(function))
        module = sys.modules.get(getattr(within[-1], "__module__", ""))
        self._tool = tool
        self._globals = getattr(within[-1], "__globals__", vars(module) if module else {})
        # What a partial has bound is the developer's: the model neither sees nor overrides it.
        bound = {name for each in within if isinstance(each, partial) for name in each.keywords}
        free = [p for p in parameters if p.name not in bound]
        contexts = [p for p in free if self._takes_context(p)]
        #: How many leading parameters take the `RunContext` by position, and which do by name.
        self.leading_contexts = sum(p.kind is p.POSITIONAL_ONLY for p in contexts)
        self.named_contexts = [p.name for p in contexts if p.kind is not p.POSITIONAL_ONLY]
        self.reserved = {*bound, *self.named_contexts}
        self.for_model = inspect.Signature([p for p in free if p not in contexts])
        for p in self.for_model.parameters.values():
            if p.kind is p.POSITIONAL_ONLY:
                raise ConfigurationError(
                    f"{self._where(p)} cannot be passed by name. Give it a plain parameter."
                )

    def typed(self) -> dict[str, Parameter]:
        """The parameters that the model fills in. `*args` and `**kwargs` are left empty."""
        parameters: dict[str, Parameter] = {}
        for p in self.for_model.parameters.values():
            if p.kind is p.VAR_KEYWORD:
                parameters |= self._unpacked(p)
            elif p.kind is not p.VAR_POSITIONAL:
                form = _type_of(self._where(p), p, self._globals)
                parameters[p.name] = (form, ... if p.default is p.empty else p.default)
        starred = [str(p).partition(":")[0] for p in self.for_model.parameters.values()]
        if starred and not parameters and starred[0].startswith("*") and not self.reserved:
            raise ConfigurationError(
                f"Tool {self._tool!r} takes only {' and '.join(starred)}, which cannot be passed "
                "by name. Give it plain parameters, or a schema with tool(parameters=...). If it "
                "is decorated, the decorator needs functools.wraps."
            )
        return parameters

    def _unpacked(self, p: inspect.Parameter) -> dict[str, Parameter]:
        """The keys of the TypedDict in `**options: Unpack[Options]`."""
        if "Unpack[" not in str(p.annotation):
            return {}
        (keys,) = get_args(_type_of(self._where(p), p, self._globals))
        parameters = {}
        for name, form in get_type_hints(keys, include_extras=True).items():
            required = name in keys.__required_keys__
            if get_origin(form) in (Required, NotRequired):
                required, form = get_origin(form) is Required, get_args(form)[0]
            parameters[name] = (form, ... if required else ABSENT)
        return {name: each for name, each in parameters.items() if name not in self.reserved}

    def _takes_context(self, p: inspect.Parameter) -> bool:
        # RunContext may have been imported only for the type checker, or under another name.
        with suppress(ConfigurationError):
            return is_context(p) or is_context(p.replace(annotation=_type_of("", p, self._globals)))
        return False

    def _where(self, p: inspect.Parameter) -> str:
        return f"Parameter {p.name!r} of tool {self._tool!r}"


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
