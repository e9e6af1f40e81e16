"""Other agents, offered to a model as tools."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from agents_sync.agent.budget import Budget
from agents_sync.agent.tools.arguments import Arguments
from agents_sync.agent.tools.define import Tool
from agents_sync.compose.runnable import Runnable
from agents_sync.errors import InputError, ToolError
from agents_sync.events import SubagentEnded, SubagentStarted
from agents_sync.kernel.answers import Suspension
from agents_sync.kernel.scope import Scope
from agents_sync.model.cancel import Interrupted


def tool_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", text)[:64]


class Handoff(Tool):
    """A handoff, as a tool. A call only records the choice, and the loop then acts on it."""

    def __init__(self, target: Runnable[Any, Any]) -> None:
        name = tool_name(f"transfer_to_{target.name}")
        description = f"Pass this conversation to {target.name}. {target.description}".strip()
        super().__init__(name, description, Arguments(name, {}, {}))
        self.target = target

    def call(self, scope: Scope, arguments: dict[str, Any]) -> str:
        return f"{self.target.name} has the conversation now."


class Sibling(Tool):
    """A runnable given to `Agent.absorb`. Its events are part of the stream."""

    concurrent = True

    def __init__(self, member: Runnable[Any, Any], budget: Budget) -> None:
        name = tool_name(member.name)
        description = member.description or f"Give a task to {member.name}, and get its report."
        descriptions = {"task": "All that it needs to know: it cannot see this conversation."}
        super().__init__(
            name, description, Arguments(name, {"task": (member.input_type, ...)}, descriptions)
        )
        self.member = member
        self._budget = budget

    def call(self, scope: Scope, arguments: dict[str, Any]) -> Any:
        # Each agent that has delegated on the way here limits the levels below itself.
        own: Callable[[int], None] = partial(self._check_depth, scope)
        checks = (*scope.depth_checks, own)
        for index, check in enumerate(checks):
            check(len(checks) - index)
        try:
            task = self.member._accept(arguments["task"])
        except InputError as error:
            raise ToolError(str(error)) from error
        child = scope.child(self.member.name)
        child.depth_checks = checks
        return self._run(scope, child, task)

    def _check_depth(self, scope: Scope, levels: int) -> None:
        """Fail the whole run. If a handler could swallow the error, a cycle would keep going."""
        if levels > self._budget.max_depth:
            scope.fail_run(self._budget._exceeded(scope.agent_id, "max_depth"))
            raise Interrupted

    def _run(self, scope: Scope, child: Scope, task: object) -> Any:
        return child.enter(self.member, task)


class Subagent(Sibling):
    """A subagent. Its live events reach only consumers that pass `nested=True`."""

    def _run(self, scope: Scope, child: Scope, task: object) -> Any:
        call = {"child": self.member.name, "task_id": scope.in_task().id}
        child.parents = ((scope, self.member.name), *scope.parents)
        scope.send(SubagentStarted, **call)
        began, status = time.monotonic(), "cancelled"
        try:
            report = child.enter(self.member, task)
            status = "completed"
        except Suspension:
            status = "suspended"
            raise
        except Exception:
            status = "failed"
            raise
        finally:
            duration = time.monotonic() - began
            scope.record(SubagentEnded, **call, status=status, duration=duration, usage=child.usage)
        return report
