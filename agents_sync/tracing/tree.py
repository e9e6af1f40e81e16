"""One run's log as a tree of spans. Nothing here knows OpenTelemetry's API, only its names."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from agents_sync import events
from agents_sync.events import DurableEvent, Usage
from agents_sync.kernel.journal import Path


@dataclass
class Node:
    operation: str
    subject: str
    start: float
    end: float
    attributes: dict[str, Any] = field(default_factory=dict)
    error_type: str | None = None
    usage: Usage | None = None
    moments: list[tuple[str, float, dict[str, str]]] = field(default_factory=list)
    children: list["Node"] = field(default_factory=list)

    def cover(self, start: float, end: float) -> None:
        self.start, self.end = min(self.start, start), max(self.end, end)


def tree_of(log: Sequence[DurableEvent], name: str) -> Node:
    """Build a run's spans. `name` names the outermost runnable. Part of the log may be missing."""
    return _Builder(log, name).root


def _node(operation: str, subject: str, event: DurableEvent, **attributes: Any) -> Node:
    start = event.time - getattr(event, "duration", 0.0)
    return Node(operation, subject, start, event.time, attributes)


def _tool(name: str, event: DurableEvent) -> Node:
    attributes = {"gen_ai.tool.name": name, "gen_ai.tool.type": "function"}
    return _node("execute_tool", name, event, **attributes)


def _chat(event: events.ModelCallCompleted | events.TaskFailed) -> Node:
    attributes = {
        "gen_ai.provider.name": event.provider or "unknown",
        "gen_ai.request.model": event.model or None,
        "gen_ai.request.stream": event.streamed or None,
        "server.address": event.server or None,
        "server.port": event.port,
    }
    return _node("chat", event.model, event, **attributes)


class _Builder:
    """Builds the tree from the events' paths.

    A member's path begins with the path of the agent, or the key of the task, that runs it.
    """

    def __init__(self, log: Sequence[DurableEvent], name: str) -> None:
        self.root = _node("invoke_agent", name, log[0])
        self._places: dict[Path, Node] = {(): self.root}
        self._tools: dict[str, Path] = {}  # Each tool call's path, by its task_id.
        self._chats: dict[str, Node] = {}  # The last model call of each task.
        for event in log:
            agent = self._agent(event.path, event.agent_id, event)
            self._add_tool(agent, event)
        for event in log:  # A second pass, since a tool's event follows those of what it ran.
            self._add_rest(self._places[event.path], event)
        self._add_subagents([each for each in log if isinstance(each, events.SubagentEnded)])
        for path, node in self._places.items():
            if path and node.operation == "invoke_agent":
                above = (path[:length] for length in reversed(range(len(path))))
                next(filter(None, map(self._places.get, above))).children.append(node)
        _sum_up(self.root)

    def _agent(self, path: Path, name: str, event: DurableEvent) -> Node:
        seen = _node("invoke_agent", name, event)
        agent = self._places.setdefault(path, seen)
        agent.cover(seen.start, seen.end)
        return agent

    def _add_tool(self, agent: Node, event: DurableEvent) -> None:
        match event:
            case events.ToolExecuted(outcome=outcome):
                node = _tool(event.tool_name, event)
                node.attributes["gen_ai.tool.call.id"] = event.call_id
                node.attributes["agents_sync.outcome"] = outcome
                node.error_type = "tool_error" if outcome == "errored" else None
            case events.TaskFailed(tool_name=str(name)):
                node = _tool(name, event)
                node.error_type = event.error_type
            case _:
                return
        agent.children.append(node)
        if event.task:
            self._tools[event.task_id] = key = tuple(event.task.split("/"))
            self._places[key] = node

    def _add_rest(self, agent: Node, event: DurableEvent) -> None:
        match event:
            case events.ModelCallCompleted(task_id=task_id):
                node = self._chats[task_id] = _chat(event)
                node.usage = event.usage
                reasons = [event.finish_reason] if event.finish_reason else None
                node.attributes |= {
                    "gen_ai.response.model": event.response_model or None,
                    "gen_ai.response.id": event.response_id or None,
                    "gen_ai.response.finish_reasons": reasons,
                    "agents_sync.attempt": event.attempts,
                    "agents_sync.estimated_cost": event.estimated_cost,
                }
                self._places[self._tools.get(task_id, event.path)].children.append(node)
            case events.TaskFailed(tool_name=None, task=task, task_id=task_id):
                if not task.rpartition("/")[2].startswith(("model-", "choice-")):
                    facts = {"agents_sync.task": task, "error.type": event.error_type}
                    agent.moments.append((event.name, event.time, facts))
                    return
                if task_id not in self._chats:
                    self._chats[task_id] = node = _chat(event)
                    agent.children.append(node)
                self._chats[task_id].error_type = event.error_type
            case events.HandedOff(target=target):
                agent.moments.append((event.name, event.time, {"agents_sync.target": target}))
            case events.GuardrailBlocked():
                facts = {"agents_sync.guardrail": event.guardrail, "agents_sync.phase": event.phase}
                agent.moments.append((event.name, event.time, facts))

    def _add_subagents(self, endings: list[events.SubagentEnded]) -> None:
        """Set each subagent's duration and outcome. One with no model has only this event."""
        begun: Counter[Path] = Counter()
        for event in sorted(endings, key=lambda each: each.task_id not in self._tools):
            if key := self._tools.get(event.task_id):
                path = (*key, str(begun[key]))
                begun[key] += 1
            else:  # It was cancelled, so the tool call that ran it left no event.
                open_ones = (
                    path
                    for path, node in self._places.items()
                    if path[:-2] == event.path
                    and path != event.path
                    and node.subject == event.child
                    and not node.attributes
                )
                path = next(open_ones, (*event.path, event.task_id))
            child = self._agent(path, event.child, event)
            child.attributes["agents_sync.outcome"] = event.status
            child.error_type = "_OTHER" if event.status == "failed" else None


def _sum_up(node: Node) -> None:
    """Stretch each span over its children, total their usage, and name what it is."""
    node.children.sort(key=lambda child: child.start)
    for child in node.children:
        _sum_up(child)
        node.cover(child.start, child.end)
        if child.usage:
            node.usage = child.usage + node.usage
    if node.operation == "invoke_agent":
        kinds = {child.operation for child in node.children}
        if kinds and kinds <= {"invoke_agent", "invoke_workflow"}:
            node.operation = "invoke_workflow"
        kind = node.operation.removeprefix("invoke_")
        node.attributes[f"gen_ai.{kind}.name"] = node.subject
    node.attributes["gen_ai.operation.name"] = node.operation
    if node.usage and node.operation in ("chat", "invoke_agent"):
        node.attributes |= {
            "gen_ai.usage.input_tokens": node.usage.input_tokens,
            "gen_ai.usage.output_tokens": node.usage.output_tokens,
            "gen_ai.usage.reasoning.output_tokens": node.usage.reasoning_tokens or None,
        }
    if node.usage and node.operation == "chat":  # The conventions give these to no agent's span.
        node.attributes |= {
            "gen_ai.usage.cache_read.input_tokens": node.usage.cached_tokens or None,
            "gen_ai.usage.cache_write.input_tokens": node.usage.cache_write_tokens or None,
        }
