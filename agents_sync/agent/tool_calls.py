"""Answering a reply's tool calls, each as a task."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, cast

from agents_sync import events
from agents_sync.agent.delegation import Handoff
from agents_sync.agent.middleware import Middleware, ToolInvocation, chain
from agents_sync.agent.tools import ErrorHandler, Tool
from agents_sync.codec import Record, clip, explain, jsonable, to_text
from agents_sync.errors import Deny, OutputError, ToolError
from agents_sync.events.durable import ToolOutcome
from agents_sync.model import Message, ToolCall, ToolResult
from agents_sync.runtime.answers import Answer, Suspension
from agents_sync.runtime.execution.scope import Scope

_RESULT = Record(ToolResult)
_APPROVAL = "approval"


@dataclass(frozen=True)
class Toolbox:
    tools: Mapping[str, Tool]
    middleware: Sequence[Middleware]
    on_error: ErrorHandler | None
    parallel: bool
    max_parallel: int

    def answer(self, scope: Scope, step: int, calls: Sequence[ToolCall]) -> list[ToolResult]:
        """The calls' results, in their order.

        Once one call has suspended, the later ones that nobody has answered wait for it. Those
        that need approval still ask, so that all can be answered together.
        """
        tools = [self.tools.get(call.name) for call in calls]
        refusal = None
        if len(calls) > 1 and any(isinstance(tool, Handoff) for tool in tools):
            refusal = "Nothing was run: a transfer must be the only call in its reply."
        results: list[ToolResult] = []
        suspensions: list[Suspension] = []

        def perform(index: int, scope: Scope) -> ToolResult:
            execution = _Execution(self, tools[index], calls[index], refusal, bool(suspensions))
            return scope.perform(f"tool-{step}-{index}", execution.run, _RESULT)

        def batch_of(index: int) -> int | None:
            tool = tools[index]
            return None if self.parallel or (tool and tool.concurrent) else index

        for _, batch in groupby(range(len(calls)), batch_of):
            jobs = [partial(perform, index) for index in batch]
            try:
                results += scope.in_parallel(jobs, self.max_parallel)
            except Suspension as suspension:
                suspensions.append(suspension)
        if suspensions:
            raise Suspension(item for each in suspensions for item in each.pending)
        return results


@dataclass
class _Execution:
    box: Toolbox
    tool: Tool | None
    call: ToolCall
    refusal: str | None
    held: bool

    def run(self, scope: Scope) -> ToolResult:
        task, began = scope.in_task(), time.monotonic()
        if self.held and not (self.tool and self.tool.gated) and not task.resumed:
            raise Suspension
        answer = scope.answer(_APPROVAL)
        preface = ""
        if answer and answer.kind == "edit":
            self.call = replace(self.call, arguments=json.dumps(answer.value))
            # The reply keeps the model's own arguments, so the result says what really ran.
            preface = f"The user changed this call's arguments to {to_text(answer.value)}.\n"
        call = self.call
        task.call = {"call_id": call.id, "tool_name": call.name, "arguments": _parsed(call)}

        def record(outcome: ToolOutcome) -> None:
            scope.record(
                events.ToolExecuted,
                task_id=task.id,
                task=task.key,
                call_id=call.id,
                tool_name=call.name if self.tool else "<unknown>",  # a made-up name is content
                duration=time.monotonic() - began,
                outcome=outcome,
            )

        try:
            outcome, value = self._outcome(scope, answer)
        except Suspension:
            if task.waits_for:
                record("needs_approval" if task.waits_for.kind == "approval" else "asked")
            raise
        data, is_error = self._data(value), outcome != "succeeded"
        scope.send(
            events.ToolCallFinished, task_id=task.id, result=data, is_error=is_error, **task.call
        )
        record(outcome)
        speaker = scope.agent_id
        if isinstance(self.tool, Handoff) and not is_error:
            speaker = self.tool.target.name
            scope.record(events.HandedOff, source=scope.agent_id, target=speaker)
        result = ToolResult(call.id, call.name, preface + to_text(data), is_error)
        scope.add_message(Message("tool", (result,), speaker))
        return result

    def _outcome(self, scope: Scope, answer: Answer | None) -> tuple[ToolOutcome, Any]:
        tool, call, task = self.tool, self.call, scope.in_task()
        if self.refusal:
            return "errored", self.refusal
        if answer and answer.kind == "reject":
            return "rejected", f"The user rejected this call. {answer.value or ''}".strip()
        if tool is None:
            known = ", ".join(self.box.tools) or "none"
            return "errored", f"There is no tool named {clip(call.name)!r}. The tools are: {known}."
        try:
            invocation = ToolInvocation(call.id, call.name, tool.arguments.parse(call.arguments))
        except ValueError as error:
            return "errored", f"The arguments for {call.name} are not valid: {explain(error)}"
        scope.send(events.ToolCallReady, task_id=task.id, **deepcopy(task.call))

        def innermost(invocation: ToolInvocation) -> Any:
            if answer is None and tool.needs_approval(scope, invocation):
                shown = _shown(invocation.arguments)
                raise scope.suspension(_APPROVAL, "approval", arguments=shown)
            if self.held and not task.resumed:
                raise Suspension
            scope.token.check()
            return tool.call(scope, invocation.arguments)

        layers = [each.wrap_tool for each in self.box.middleware]
        try:
            return "succeeded", chain(layers, scope, innermost)(invocation)
        except Deny as denial:
            return "denied", f"This call was denied. {denial}".strip()
        except ToolError as error:
            return "errored", str(error)
        except Exception as error:
            handler = tool.on_error or self.box.on_error
            if handler is None or scope.is_block(error):
                raise
            with scope.user_code():
                text: object = handler(error, invocation)
            if not isinstance(text, str):
                raise OutputError(
                    f"on_error must return text for the model, or raise; for {call.name!r} it "
                    f"returned {type(text).__name__}."
                ) from error
            return "errored", text

    def _data(self, value: object) -> Any:
        try:
            return jsonable(value)
        except ValueError as error:
            raise OutputError(
                f"Tool {self.call.name!r} returned a {type(value).__name__}, which has no JSON "
                f"form, so the model cannot read it. Return text or plain data. ({error})"
            ) from error


def _parsed(call: ToolCall) -> dict[str, Any]:
    from pydantic_core import from_json

    with suppress(ValueError, TypeError):
        if isinstance(arguments := from_json(call.arguments, allow_inf_nan=False), dict):
            return cast(dict[str, Any], jsonable(arguments))  # 1e999 parses as infinity
    return {}


def _shown(arguments: dict[str, Any]) -> Any:
    """What the tool would really get, middleware's changes included, for whoever approves it."""
    return json.loads(to_text(arguments), parse_constant=str)
