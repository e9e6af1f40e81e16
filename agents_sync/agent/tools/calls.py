"""Answering a reply's tool calls, each as a task."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Literal

from agents_sync import events
from agents_sync._concurrency.workers import Quota
from agents_sync.agent.tools.approval import Approval
from agents_sync.agent.tools.arguments import loosely_parsed
from agents_sync.agent.tools.define import Tool, handled
from agents_sync.agent.tools.delegation import Handoff
from agents_sync.agent.tools.results import Materializer, NoJsonForm, result_data
from agents_sync.agent.tools.toolset import Available, Toolbox
from agents_sync.codec import clip, explain, to_text
from agents_sync.errors import AskAgain, Deny, OutputError, ToolError
from agents_sync.events.durable import ToolOutcome
from agents_sync.frozen import frozen
from agents_sync.hooks.citations import Citations, still_cited
from agents_sync.hooks.middleware import Middleware, ToolInvocation, chain
from agents_sync.kernel.answers import NoReplyError, Suspension
from agents_sync.kernel.scope import Scope
from agents_sync.model import File, Message, Source, ToolCall, ToolResult
from agents_sync.model.citations import for_model, request_to_cite
from agents_sync.model.messages import FileReader, read_part

_TRANSFER_NOT_ALONE = "Nothing was run: a transfer must be the only call in its reply."
_MAY_HAVE_RUN = "An earlier try at this call was interrupted, so it may have run."

_Ending = Literal["succeeded", "errored", "denied", "rejected"]

#: Answers a call in its tool's place, or returns `None` to let it run. A replayed case sets it.
#: It comes before middleware and approval, and covers every run that starts within the case.
stand_in: ContextVar[Callable[[Tool, ToolInvocation, str], ToolResult | None] | None] = ContextVar(
    "stand_in", default=None
)


@frozen()
class Offer:
    """The tools that the model was offered in the request that a reply answers."""

    #: The names in the request, as middleware left it.
    names: Sequence[str] = ()
    #: The tools that the agent had then. A replayed reply has none, so they are looked up again.
    available: Available | None = None


@frozen()
class ToolRunner:
    """Runs the tool calls of one skill's model."""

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
        codec = _ResultCodec(scope.journal.read_file)
        if len(calls) == 1:
            execution = _Execution(self, offer, calls[0], is_alone=True)
            result = scope.perform(f"tool-{step}-0", execution.run, codec)
            if execution.failure:
                raise execution.failure
            return [result]

        beside_handoff = any(self.handoff(offer, call.name) for call in calls)
        results: list[ToolResult] = []
        suspensions: list[Suspension] = []

        def perform(index: int, execution: _Execution, scope: Scope) -> ToolResult:
            return scope.perform(f"tool-{step}-{index}", execution.run, codec)

        def batch_of(index: int) -> int | None:
            """Neighbours that may run at once share the key `None`. Any other call runs alone."""
            tool = self.toolbox.fixed.get(calls[index].name)
            return None if self.parallel or (tool and tool.concurrent) else index

        for _, indexes in groupby(range(len(calls)), batch_of):
            held = bool(suspensions)
            batch = {
                i: _Execution(self, offer, calls[i], beside_handoff=beside_handoff, held=held)
                for i in indexes
            }
            try:
                jobs = [partial(perform, *each) for each in batch.items()]
                results += scope.in_parallel(jobs, self.max_parallel)
            except Suspension as suspension:
                suspensions.append(suspension)
            for execution in batch.values():
                if execution.failure:
                    raise execution.failure
        if suspensions:
            raise Suspension(item for each in suspensions for item in each.pending)
        return results


@dataclass(eq=False, repr=False)
class _Execution:
    """One run of a tool call's task. A call that suspends has another when it is resumed."""

    runner: ToolRunner
    offer: Offer
    call: ToolCall
    #: Whether it is its reply's only call. It then applies `max_parallel` to its own members.
    is_alone: bool = False
    #: Whether its reply has a handoff among other calls, so that none of them may run.
    beside_handoff: bool = False
    #: Whether an earlier call of the same reply has suspended. This one must then wait too.
    held: bool = False
    #: An error that fails the run, but only once this task has been committed.
    failure: Exception | None = None
    _approval: Approval | None = None
    _begun: bool = False
    _returned: "_Returned | None" = None
    _listed: Available | None = None
    _recorded: ToolResult | None = None

    def run(self, scope: Scope) -> ToolResult:
        task, call, began = scope.in_task(), self.call, time.monotonic()
        offered = call.name in self.offer.names
        tool = self._available(scope).tools.get(call.name) if offered else None
        scope.approved_by = None  # An approval of an enclosing call is not one of this call.
        if task.waited_for or (tool and tool.gated):
            self._approval = Approval(scope, call.arguments)
        elif self.held:
            self._note_not_run(scope)
            raise Suspension
        approval = self._approval
        arguments = loosely_parsed(approval.text if approval else call.arguments)
        task.call = described = {"call_id": call.id, "tool_name": call.name, "arguments": arguments}

        try:
            ending, data = self._ending(scope, tool)
        except Suspension:
            if not (self._begun or task.waited_for):
                self._note_not_run(scope)
            if item := task.waits_for:
                waiting: ToolOutcome = "needs_approval" if item.kind == "approval" else "asked"
                self._record(scope, tool, waiting, began)
            raise

        result = self._result(ending, data)
        ended = {"result": data, "is_error": result.is_error, "outcome": result.outcome}
        scope.send(events.ToolCallFinished, task_id=task.id, **ended, **described)
        self._record(scope, tool, ending, began)
        next_agent = scope.agent_id
        if isinstance(tool, Handoff) and not result.is_error:
            next_agent = tool.target.name
            scope.record(events.HandedOff, source=scope.agent_id, target=next_agent)
        scope.add_message(Message("tool", (result,), next_agent))
        return result

    def _note_not_run(self, scope: Scope) -> None:
        """If the suspended turn is dropped, the history will say that this call never began."""
        if scope.writes_history:
            scope.journal.not_run.append(self.call.id)

    def _ending(self, scope: Scope, tool: Tool | None) -> tuple[_Ending, Any]:
        """How the call ended, and the data that the model gets."""
        call, task, approval = self.call, scope.in_task(), self._approval
        if self.beside_handoff:
            return "errored", _TRANSFER_NOT_ALONE
        if approval and (rejection := approval.rejection()):
            return "rejected", rejection
        if tool is None:
            return "errored", self._no_such_tool(self._available(scope))
        try:
            values = approval.arguments(tool) if approval else tool.arguments.parse(call.arguments)
        except ValueError as error:
            return "errored", f"The arguments for {call.name} are not valid: {explain(error)}"
        invocation = ToolInvocation(call.id, call.name, values)
        edited = bool(approval and approval.edit_note())
        scope.send(events.ToolCallReady, task_id=task.id, edited=edited, **deepcopy(task.call))
        if (answer := stand_in.get()) and (recorded := answer(tool, invocation, scope.agent_id)):
            self._recorded = recorded
            return "errored" if recorded.is_error else "succeeded", recorded.data

        layers = [each.wrap_tool for each in (*scope.middleware, *self.runner.middleware)]
        if self.is_alone and (layers or tool.gets_context):
            scope.quota = Quota(self.runner.max_parallel - 1, scope.quota)
        try:
            if layers or approval:
                attempt = partial(self._attempt, scope, tool, _Retries(scope))
                value = chain(layers, scope, attempt)(invocation)
            else:
                self._begun = True
                value = tool.call(scope, values)
            returned = _Returned(Citations(scope))
            data = value
            if type(value) is not str:
                with scope.user_code():  # A lazy result does its work now.
                    data = result_data(Materializer(scope.token, returned.take).of(value))
        except Deny as denial:
            return "denied", f"This call was denied. {denial}".strip()
        except (ToolError, AskAgain, NoReplyError) as error:
            return "errored", str(error)
        except NoJsonForm as fault:
            return "errored", self._unreadable(scope, tool, invocation, fault)
        except Exception as error:
            return "errored", self._handled(scope, tool, invocation, error)
        returned.finish(data)
        self._returned = returned
        return "succeeded", data

    def _attempt(self, scope: Scope, tool: Tool, retries: "_Retries", call: ToolInvocation) -> Any:
        """Run the tool, if it is approved. This is the innermost `call_next` of middleware."""
        approval = self._approval
        if approval and not (approval.answer or tool.needs_approval(scope, call)):
            approval = None
        with approval.one_run(tool, call.arguments) if approval else nullcontext():
            if self.held and not scope.in_task().waited_for:
                raise Suspension
            scope.token.check()
            self._begun = True
            with retries.attempt(call.arguments):
                return tool.call(scope, call.arguments)

    def _result(self, ending: _Ending, data: Any) -> ToolResult:
        if self._recorded:
            return replace(self._recorded, call_id=self.call.id)
        approval = self._approval
        in_doubt = ending != "succeeded" and approval and approval.was_interrupted
        notes = [approval.edit_note() if approval else "", _MAY_HAVE_RUN if in_doubt else ""]
        returned = self._returned
        notes.append(returned.note if returned else "")
        return ToolResult(
            self.call.id,
            self.call.name,
            to_text(data),
            files=tuple(returned.files) if returned else (),
            sources=returned.sources if returned else (),
            outcome="unfinished" if in_doubt else ending,
            note=" ".join(filter(None, notes)),
            is_json=type(data) is not str,
        )

    def _record(self, scope: Scope, tool: Tool | None, outcome: ToolOutcome, began: float) -> None:
        task, approval = scope.in_task(), self._approval
        answer = approval and (approval.answer or scope.answer("1"))
        scope.record(
            events.ToolExecuted,
            task_id=task.id,
            task=task.key,
            call_id=self.call.id,
            tool_name=self.call.name if tool else "<unknown>",  # The log holds no model's text.
            duration=time.monotonic() - began,
            outcome=outcome,
            answered_by=answer.by if answer and outcome != "needs_approval" else None,
        )

    def _available(self, scope: Scope) -> Available:
        self._listed = self._listed or self.offer.available or self.runner.toolbox.available(scope)
        return self._listed

    def _no_such_tool(self, available: Available) -> str:
        name, offered = self.call.name, self.offer.names
        if name in offered:
            gone = f"There is no tool named {name!r} any more. It did not run."
            return " ".join([gone, *available.notes])
        known = ", ".join([each for each in offered if each in available.tools]) or "none"
        return f"There is no tool named {clip(name)!r}. The tools are: {known}."

    def _unreadable(self, scope: Scope, tool: Tool, call: ToolInvocation, fault: NoJsonForm) -> str:
        """What the model is told. The tool has run, so it gets a result even if the run fails."""
        error = OutputError(
            f"Tool {tool.name!r} ran, but the model cannot read what it returned: {fault}. "
            "Return text or plain data."
        )
        error.__cause__ = fault.__cause__
        try:
            return self._handled(scope, tool, call, error)
        except Exception as failure:
            self.failure = failure
            return f"The tool ran, but what it returned cannot be shown: {fault}."

    def _handled(self, scope: Scope, tool: Tool, call: ToolInvocation, error: Exception) -> str:
        return handled(tool.on_error or self.runner.toolbox.on_error, scope, error, call)


class _Returned:
    """The files and the sources in what a tool returned."""

    def __init__(self, citations: Citations) -> None:
        self._citations = citations
        self._found: list[Source] = []
        self.files: list[File] = []
        self.sources: tuple[Source, ...] = ()
        #: Asks the model to cite the sources.
        self.note = ""

    def take(self, part: File | Source) -> object:
        """Keep the part, and return what the model reads in its place."""
        if isinstance(part, File):
            self.files.append(part)
            return {"file": part.name, "media_type": part.media_type, "size": part.size}
        self._found.append(self._citations.numbered(part))
        return for_model(self._found[-1])

    def finish(self, data: object) -> None:
        """Add the sources that `data` cites, if an agent that the tool ran wrote it."""
        citations = self._citations
        reported = list(map(citations.numbered, still_cited(data, citations.answers())))
        if self._found or reported:
            self.sources = tuple(dict.fromkeys([*self._found, *reported]))
            self.note = request_to_cite(self._found, reported)
            citations.note(self.sources)


class _Retries:
    """Makes a tool that middleware calls again find the tasks and replies that it already has.

    A task is known by how many of its name came before it, so a retry has to count from where the
    last attempt did. A retry is an attempt after a failure, or one with the same arguments.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._arguments: dict[str, Any] | None = None
        self._failed = False
        #: The counts, as they were before the last attempt, of the names that it used.
        self._counts: dict[str, int] = {}
        self._questions = 0

    @contextmanager
    def attempt(self, arguments: dict[str, Any]) -> Iterator[None]:
        begun, task = self._scope.begun, self._scope.in_task()
        same = self._are_last(arguments)
        if not (self._failed and same):
            self._counts.pop("", None)  # A member that has answered, or has a new task, runs anew.
        if self._failed or same:
            begun.update(self._counts)
            task.questions = self._questions
        before, self._questions = dict(begun), task.questions
        self._arguments, self._failed = dict(arguments), True
        try:
            yield
            self._failed = False
        finally:
            used = [name for name, count in dict(begun).items() if count != before.get(name)]
            self._counts = {name: before.get(name, 0) for name in used}

    def _are_last(self, arguments: dict[str, Any]) -> bool:
        try:
            return arguments == self._arguments
        except ValueError:  # Arrays do not compare as a whole.
            return False


@frozen()
class _ResultCodec:
    """The stored form of a tool call's task."""

    read_file: FileReader

    def store(self, result: ToolResult) -> Any:
        return result

    def restore(self, data: Any) -> ToolResult:
        result: ToolResult = read_part(data, self.read_file)
        return result
