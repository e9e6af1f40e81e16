"""Answering a case's tool calls from its record, so that replaying it has no effect."""

import threading
from contextlib import suppress
from typing import Any

from agents_sync.agent.agent import Agent
from agents_sync.agent.tools.approval import as_shown
from agents_sync.agent.tools.define import Tool
from agents_sync.agent.tools.delegation import Handoff, Sibling
from agents_sync.compose.graph import _FunctionNode
from agents_sync.compose.runnable import Runnable
from agents_sync.compose.structure import walk
from agents_sync.errors import ConfigurationError
from agents_sync.evals.cases import Case
from agents_sync.hooks.middleware import ToolInvocation
from agents_sync.model import ToolResult
from agents_sync.model.turns import well_formed

#: What the model is told of a call that the record has no result for.
UNRECORDED = "This call was not made, and no result is available for it."


class Replay:
    """Stands in for the tools in one run of a case. Its workers may call it at once."""

    def __init__(self, case: Case) -> None:
        messages = well_formed(case.record or ())
        calls = [call for each in messages for call in each.tool_calls]
        results = [result for each in messages for result in each.tool_results]
        self._record = list(zip(calls, results, strict=True))
        self._agents = [each.agent for each in messages for _ in each.tool_calls]
        self._lock = threading.Lock()  # Guards _used.
        self._used: set[int] = set()

    def __call__(self, tool: Tool, call: ToolInvocation, agent: str) -> ToolResult | None:
        """The recorded result of a call with the same arguments, or `None` to run the tool.

        Repeated calls get their recorded results in order, and after that the last one again.
        """
        if isinstance(tool, Handoff):
            return None
        if matches := self._matches(tool, call):
            # Two members may have different tools of one name.
            matches = [each for each in matches if self._agents[each] == agent] or matches
            with self._lock:
                index = next((each for each in matches if each not in self._used), matches[-1])
                self._used.add(index)
            return self._record[index][1]
        if isinstance(tool, Sibling):  # It is an agent, and its own tools come here too.
            return None
        return ToolResult(call.call_id, call.name, UNRECORDED, is_error=True)

    def _matches(self, tool: Tool, call: ToolInvocation) -> list[int]:
        found, arguments = [], as_shown(call.arguments)
        for index, (recorded, _) in enumerate(self._record):
            if recorded.name == call.name:
                with suppress(ValueError):  # The tool no longer takes those arguments.
                    if as_shown(tool.arguments.parse(recorded.arguments)) == arguments:
                        found.append(index)
        return found


def check_replayable(variant: Runnable[Any, Any]) -> None:
    """Refuse a variant whose steps include the application's code, which no record covers."""
    for each in walk(variant):
        is_own = not type(each).run.__module__.startswith("agents_sync.")
        skills = each._skills.values() if isinstance(each, Agent) else ()
        if is_own or isinstance(each, _FunctionNode) or any(s.implemented_by for s in skills):
            raise ConfigurationError(
                f"{each.name!r} runs your own code, which a stored turn has no record of. If "
                "that code has no effect on the world, pass run_code=True to evaluate."
            )
