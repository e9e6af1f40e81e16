"""Answering a reply's tool calls, each as a task."""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, Literal

from agents_sync import events
from agents_sync.agent.tools.approval import Approval
from agents_sync.agent.tools.define import Tool, handled
from agents_sync.agent.tools.delegation import Handoff
from agents_sync.agent.tools.parameters import loosely_parsed
from agents_sync.agent.tools.results import ResultCodec, take_files
from agents_sync.agent.tools.toolbox import Available, Toolbox
from agents_sync.codec import NoJsonForm, clip, explain, result_data, to_text
from agents_sync.errors import AskAgain, Deny, OutputError, ToolError
from agents_sync.events.durable import ToolOutcome
from agents_sync.frozen import frozen
from agents_sync.hooks.middleware import Middleware, ToolInvocation, chain
from agents_sync.kernel.answers import Suspension
from agents_sync.kernel.scope import Scope
from agents_sync.model import File, Message, ToolCall, ToolResult


@frozen()
class Offer:
    """The tools that the model was offered in the request that a reply answers."""

    #: The names in the request, as middleware left it.
    names: Sequence[str] = ()
    #: The tools that the agent had then. A replayed reply has none, so they are looked up again.
    available: Available | None = None


@frozen()
class ToolRunner:
    toolbox: Toolbox
    middleware: Sequence[Middleware]
    parallel: bool
    max_parallel: int

    def handoff(self, offer: Offer, name: str) -> Handoff | None:
        tool = self.toolbox.fixed.get(name)
        return tool if isinstance(tool, Handoff) and name in offer.names else None

    def answer(
        self, scope: Scope, step: int, calls: Sequence[ToolCall], offer: Offer
    ) -> list[ToolResult]:
        """The calls' results, in their order.

        Once one call has suspended, the later ones that nobody has answered wait for it. Those
        that need approval still ask, so that all can be answered together.
        """
        refusal = None
        if len(calls) > 1 and any(self.handoff(offer, call.name) for call in calls):
            refusal = "Nothing was run: a transfer must be the only call in its reply."
        results: list[ToolResult] = []
        suspensions: list[Suspension] = []
        failures: list[Exception] = []

        def perform(index: int, scope: Scope) -> ToolResult:
            held = bool(suspensions)
            execution = _Execution(self, offer, calls[index], refusal, held, failures.append)
            return scope.perform(
                f"tool-{step}-{index}", execution.run, ResultCodec(scope.read_file)
            )

        def batch_of(index: int) -> int | None:
            """Neighbours that may run at once share the key `None`. Any other call runs alone."""
            tool = self.toolbox.fixed.get(calls[index].name)
            return None if self.parallel or (tool and tool.concurrent) else index

        for _, batch in groupby(range(len(calls)), batch_of):
            jobs = [partial(perform, index) for index in batch]
            try:
                results += scope.in_parallel(jobs, self.max_parallel)
            except Suspension as suspension:
                suspensions.append(suspension)
            if failures:
                raise failures[0]
        if suspensions:
            raise Suspension(item for each in suspensions for item in each.pending)
        return results


@dataclass
class _Execution:
    """One run of a tool call's task. A call that suspends has another when it is resumed."""

    runner: ToolRunner
    offer: Offer
    call: ToolCall
    refusal: str | None
    #: Whether an earlier call of the reply has suspended, so that this one must wait.
    held: bool
    #: Fails the run, but only once this task has been committed.
    fail_later: Callable[[Exception], None]
    #: The files that the tool has returned.
    files: Sequence[File] = ()
    _listed: Available | None = None

    def run(self, scope: Scope) -> ToolResult:
        task, call, began = scope.in_task(), self.call, time.monotonic()
        tool = (
            self._available(scope).tools.get(call.name) if call.name in self.offer.names else None
        )
        if self.held and not (tool and tool.gated) and not task.waited_for:
            scope.note_not_run(call.id)
            raise Suspension
        approval = Approval(scope, call.arguments)
        arguments = loosely_parsed(approval.text)
        task.call = described = {"call_id": call.id, "tool_name": call.name, "arguments": arguments}

        def record(outcome: ToolOutcome) -> None:
            answer = approval.answer or (scope.answer("1") if task.waited_for else None)
            scope.record(
                events.ToolExecuted,
                task_id=task.id,
                task=task.key,
                call_id=call.id,
                tool_name=call.name if tool else "<unknown>",  # the log holds no model's text
                duration=time.monotonic() - began,
                outcome=outcome,
                answered_by=answer.by if answer and outcome != "needs_approval" else None,
            )

        try:
            outcome, data = self._outcome(scope, tool, approval)
        except Suspension:
            if task.waits_for:
                record("needs_approval" if task.waits_for.kind == "approval" else "asked")
            raise
        is_error = outcome != "succeeded"
        scope.send(
            events.ToolCallFinished,
            task_id=task.id,
            result=data,
            is_error=is_error,
            outcome=outcome,
            **described,
        )
        record(outcome)
        next_agent, text = scope.agent_id, to_text(data)
        if isinstance(tool, Handoff) and not is_error:
            next_agent = tool.target.name
            scope.record(events.HandedOff, source=scope.agent_id, target=next_agent)
        result = ToolResult(
            call.id,
            call.name,
            text,
            files=tuple(self.files),
            outcome=outcome,
            note=approval.note(),
            is_json=type(data) is not str,
        )
        scope.add_message(Message("tool", (result,), next_agent))
        return result

    def _available(self, scope: Scope) -> Available:
        self._listed = self._listed or self.offer.available or self.runner.toolbox.available(scope)
        return self._listed

    def _outcome(
        self, scope: Scope, tool: Tool | None, approval: Approval
    ) -> tuple[Literal["succeeded", "errored", "denied", "rejected"], Any]:
        """How the call ended, and the data that the model gets."""
        call, task, answer = self.call, scope.in_task(), approval.answer
        if self.refusal:
            return "errored", self.refusal
        if rejection := approval.rejection():
            return "rejected", rejection
        if tool is None:
            return "errored", self._no_such_tool(self._available(scope))
        try:
            invocation = ToolInvocation(call.id, call.name, approval.arguments(tool))
        except ValueError as error:
            return "errored", f"The arguments for {call.name} are not valid: {explain(error)}"
        scope.send(events.ToolCallReady, task_id=task.id, **deepcopy(task.call))

        def innermost(invocation: ToolInvocation) -> Any:
            if answer or tool.needs_approval(scope, invocation):
                approval.require(invocation.arguments)
            if self.held and not task.waited_for:
                scope.note_not_run(call.id)
                raise Suspension
            scope.token.check()
            return tool.call(scope, invocation.arguments)

        layers = [each.wrap_tool for each in (*scope.middleware, *self.runner.middleware)]
        try:
            value = chain(layers, scope, innermost)(invocation)
        except Deny as denial:
            return "denied", f"This call was denied. {denial}".strip()
        except (ToolError, AskAgain) as error:
            return "errored", str(error)
        except Exception as error:
            return "errored", self._handled(scope, tool, invocation, error)
        try:
            with scope.user_code():  # a lazy result does its work now
                files: list[File] = []
                data = result_data(take_files(value, files))
            self.files = files
            return "succeeded", data
        except NoJsonForm as fault:
            return "errored", self._unreadable(scope, tool, invocation, fault)

    def _no_such_tool(self, available: Available) -> str:
        name, offered = self.call.name, self.offer.names
        if name in offered:
            gone = f"There is no tool named {name!r} any more. It did not run."
            return " ".join([gone, *available.notes])
        known = ", ".join([each for each in offered if each in available.tools]) or "none"
        return f"There is no tool named {clip(name)!r}. The tools are: {known}."

    def _unreadable(self, scope: Scope, tool: Tool, call: ToolInvocation, fault: NoJsonForm) -> str:
        """The tool has had its effect, so its task gets a result even if the run is to fail."""
        error = OutputError(
            f"Tool {tool.name!r} ran, but the model cannot read what it returned: {fault}. "
            "Return text or plain data."
        )
        error.__cause__ = fault.__cause__
        try:
            return self._handled(scope, tool, call, error)
        except Exception as failure:
            self.fail_later(failure)
            return f"The tool ran, but what it returned cannot be shown: {fault}."

    def _handled(self, scope: Scope, tool: Tool, call: ToolInvocation, error: Exception) -> str:
        return handled(tool.on_error or self.runner.toolbox.on_error, scope, error, call)
