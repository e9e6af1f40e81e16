"""Which tools a model is offered: an agent's own, and those that its toolsets list."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any, NamedTuple

from agents_sync.agent.tools.define import ErrorHandler, FunctionTool, Tool, handled
from agents_sync.errors import ConfigurationError
from agents_sync.hooks.middleware import ToolInvocation
from agents_sync.kernel.context import RunContext
from agents_sync.kernel.scope import Scope
from agents_sync.model import WebSearch
from agents_sync.model.web_search import SEARCH_NAME

#: How many inspected functions one toolset's cache holds at most.
_MAX_KNOWN = 20_000


class Toolset(ABC):
    """Put one in `tools=` to offer tools that are not known until a run. It serves all runs."""

    @abstractmethod
    def tools(self, ctx: RunContext) -> Sequence[Callable[..., Any]]:
        """The functions to offer now, plain or made by `tool()`.

        It is called before each model call, and when a resumed or recovered run has calls left
        to make. It may block. Return the same objects each time, and each is inspected only once.
        If it raises, the agent's `on_error` can let the turn go on without these tools.
        """


#: An item of `tools=`, as given and once it has been checked.
ToolLike = Callable[..., Any] | Toolset | WebSearch
ToolItem = Tool | Toolset | WebSearch


def as_tool(item: ToolLike) -> ToolItem:
    """One item of `tools=`, checked."""
    if isinstance(item, type) and issubclass(item, Toolset | WebSearch):
        raise ConfigurationError(f"tools= takes an instance of {item.__name__}, not the class.")
    return item if isinstance(item, Toolset | WebSearch) else FunctionTool(item)


class Available(NamedTuple):
    tools: Mapping[str, Tool]
    #: What `on_error` tells the model about each toolset that could not list its tools.
    notes: Sequence[str] = ()


class Toolbox:
    """The tools of one skill: those that it was built with, and those that its toolsets list."""

    def __init__(
        self, agent: str, items: Sequence[ToolItem], on_error: ErrorHandler | None
    ) -> None:
        self._agent = agent
        self.on_error = on_error
        searches = [each for each in items if isinstance(each, WebSearch)]
        if len(searches) > 1:
            raise ConfigurationError(f"{agent!r} has WebSearch() twice. Remove one.")
        self.web_search = searches[0] if searches else None
        self._listings = [_Listing(each) for each in items if isinstance(each, Toolset)]
        self.fixed = self._by_name(each for each in items if isinstance(each, Tool))
        self._varies = bool(self._listings) or any(each.enabled for each in self.fixed.values())

    def __bool__(self) -> bool:
        return bool(self.fixed or self._listings or self.web_search)

    def may_have(self, name: str) -> bool:
        """Whether it has this tool, or a toolset that may list it."""
        return name in self.fixed or bool(self._listings)

    def available(self, scope: Scope) -> Available:
        """The tools that this run may use now. It runs users' code, so call it in a task."""
        if not self._varies:
            return Available(self.fixed)
        tools, notes = [*self.fixed.values()], []
        with scope.user_code():
            for listing in self._listings:
                try:
                    tools += listing.tools(scope)
                except ConfigurationError:
                    raise  # A mistake in the set-up is not for a handler to hide.
                except Exception as error:
                    call = ToolInvocation("", listing.name, {})
                    notes.append(handled(self.on_error, scope, error, call))
            enabled = [each for each in tools if not each.enabled or each.enabled(scope)]
        return Available(self._by_name(enabled), notes)

    def _by_name(self, tools: Iterable[Tool]) -> dict[str, Tool]:
        found: dict[str, Tool] = {}
        for tool in tools:
            if tool.name in found or (self.web_search and tool.name == SEARCH_NAME):
                raise ConfigurationError(
                    f"{self._agent!r} has two tools named {tool.name!r}. Rename one with "
                    "tool(function, name=...), or give its MCP server a prefix=."
                )
            found[tool.name] = tool
        return found


class _Listing:
    """A toolset's functions as tools. Each function is inspected once, however lists alternate.

    The cache does not keep a function alive, since it may be a closure over one user's request.
    """

    def __init__(self, toolset: Toolset) -> None:
        self.name = type(toolset).__name__
        self._toolset = toolset
        # By the function's identity: its tool without the function, and the weak references that
        # remove the entry. Each use is one operation on the dict, so runs share it without a lock.
        self._known: dict[tuple[int, ...], tuple[FunctionTool, object]] = {}

    def tools(self, scope: Scope) -> list[FunctionTool]:
        functions = self._toolset.tools(scope)
        if not isinstance(functions, Iterable):
            raise ConfigurationError(
                f"{self.name}.tools(ctx) must be a plain method that returns "
                f"a list of functions, not a {type(functions).__name__}."
            )
        return list(map(self._tool, functions))

    def _tool(self, function: Callable[..., Any]) -> FunctionTool:
        # A bound method is a new object on each look-up, so it is known by its parts.
        is_method = isinstance(function, MethodType)
        parts = (function.__self__, function.__func__) if is_method else (function,)  # type: ignore[attr-defined]
        key, known = tuple(map(id, parts)), self._known
        if entry := known.get(key):
            return entry[0].calling(function)
        tool = FunctionTool(function)
        if len(known) >= _MAX_KNOWN:  # A tool's options can refer back to its function.
            known.clear()
        with suppress(TypeError):  # An object that allows no weak reference is not cached.
            references = [weakref.ref(each, lambda _: known.pop(key, None)) for each in parts]
            known[key] = tool.calling(None), references
        return tool
