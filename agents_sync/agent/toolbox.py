"""Which tools a model is offered."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from agents_sync.agent.tools import FunctionTool, Tool
from agents_sync.agent.toolset import Toolset
from agents_sync.errors import ConfigurationError
from agents_sync.runtime.execution.scope import Scope


class Toolbox:
    """The tools of one skill: those that it was built with, and those that its toolsets list."""

    def __init__(self, agent: str, items: Sequence[Tool | Toolset]) -> None:
        self._agent = agent
        self._listings = [_Listing(each) for each in items if isinstance(each, Toolset)]
        self.fixed = self._by_name(each for each in items if isinstance(each, Tool))
        self._varies = bool(self._listings) or any(each.enabled for each in self.fixed.values())

    def __bool__(self) -> bool:
        return bool(self.fixed or self._listings)

    def available(self, scope: Scope) -> Mapping[str, Tool]:
        """The tools that this run may use now. It runs users' code, so call it in a task."""
        if not self._varies:
            return self.fixed
        with scope.user_code():
            listed = [tool for listing in self._listings for tool in listing.tools(scope)]
            tools = [*self.fixed.values(), *listed]
            return self._by_name(each for each in tools if not each.enabled or each.enabled(scope))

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
        self._toolset = toolset
        # Replaced whole and never changed, so runs share it without a lock.
        self._known: dict[object, FunctionTool] = {}

    def tools(self, scope: Scope) -> list[FunctionTool]:
        functions = self._toolset.tools(scope)
        if not isinstance(functions, Iterable):
            raise ConfigurationError(
                f"{type(self._toolset).__name__}.tools(ctx) must be a plain method that returns "
                f"a list of functions, not a {type(functions).__name__}."
            )
        known = self._known
        pairs = [(key := _identity(f), known.get(key) or FunctionTool(f)) for f in functions]
        self._known = dict(pairs)
        return [tool for _, tool in pairs]


def _identity(function: Any) -> object:
    """A method is a new object on each look-up. The ids last, since the tool keeps the function."""
    if hasattr(function, "__func__"):
        return id(function.__self__), id(function.__func__)
    return id(function)
