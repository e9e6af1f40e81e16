"""Which tools a model is offered."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from agents_sync.agent.tools.define import ErrorHandler, FunctionTool, Tool, handled
from agents_sync.agent.tools.toolset import Toolset
from agents_sync.errors import ConfigurationError
from agents_sync.hooks.middleware import ToolInvocation
from agents_sync.kernel.scope import Scope


class Available(NamedTuple):
    tools: Mapping[str, Tool]
    #: What `on_error` tells the model about each toolset that could not list its tools.
    notes: Sequence[str] = ()


class Toolbox:
    """The tools of one skill: those that it was built with, and those that its toolsets list."""

    def __init__(
        self, agent: str, items: Sequence[Tool | Toolset], on_error: ErrorHandler | None
    ) -> None:
        self._agent = agent
        self.on_error = on_error
        self._listings = [_Listing(each) for each in items if isinstance(each, Toolset)]
        self.fixed = self._by_name(each for each in items if isinstance(each, Tool))
        self._varies = bool(self._listings) or any(each.enabled for each in self.fixed.values())

    def __bool__(self) -> bool:
        return bool(self.fixed or self._listings)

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
            if tool.name in found:
                raise ConfigurationError(
                    f"{self._agent!r} has two tools named {tool.name!r}. Rename one with "
                    "tool(function, name=...), or give its MCP server a prefix=."
                )
            found[tool.name] = tool
        return found


class _Listing:
    """A toolset's functions as tools. Those that it listed last time are not inspected again."""

    def __init__(self, toolset: Toolset) -> None:
        self.name = type(toolset).__name__
        self._toolset = toolset
        # Replaced whole and never changed, so runs share it without a lock.
        self._known: dict[object, FunctionTool] = {}

    def tools(self, scope: Scope) -> list[FunctionTool]:
        functions = self._toolset.tools(scope)
        if not isinstance(functions, Iterable):
            raise ConfigurationError(
                f"{self.name}.tools(ctx) must be a plain method that returns "
                f"a list of functions, not a {type(functions).__name__}."
            )
        known = self._known
        pairs = [(key := _identity(f), known.get(key) or FunctionTool(f)) for f in functions]
        self._known = dict(pairs)
        return [tool for _, tool in pairs]


def _identity(function: Any) -> object:
    """A function's key. A bound method is a new object on each look-up, so it goes by its parts.

    The ids cannot be reused, since the cached tool keeps the function alive.
    """
    if hasattr(function, "__func__"):
        return id(function.__self__), id(function.__func__)
    return id(function)
