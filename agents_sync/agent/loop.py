"""The model loop: call the model and its tools, until there is an answer or a handoff."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from agents_sync.agent.budget import CountedLimit, Spending
from agents_sync.agent.context_window.compaction import Compactor
from agents_sync.agent.context_window.resending import Resender
from agents_sync.agent.model_call import Attempts
from agents_sync.agent.models import ModelChoice
from agents_sync.agent.output import InvalidAnswer, Output
from agents_sync.agent.skills import Prompt
from agents_sync.agent.steering import Screen, read_steers
from agents_sync.agent.step import Step, StepCodec
from agents_sync.agent.tools.calls import Offer, ToolRunner
from agents_sync.agent.tools.delegation import Handoff
from agents_sync.agent.tools.toolset import Available
from agents_sync.codec import explain, to_text
from agents_sync.conversations.steering import Steering
from agents_sync.errors import AskAgain, ConfigurationError, OutputError
from agents_sync.frozen import copy_with, frozen
from agents_sync.hooks.callbacks import Guardrail
from agents_sync.hooks.citations import Citations
from agents_sync.hooks.guardrails import apply_all
from agents_sync.hooks.middleware import Middleware, ModelCall
from agents_sync.kernel.scope import Scope
from agents_sync.model import LlmRequest, LlmResponse, Message, Text
from agents_sync.model.citations import may_cite
from agents_sync.model.turns import with_notes


@dataclass(eq=False, repr=False)
class TurnState:
    """What a handoff passes on. Each agent takes a copy, and adds its own budget and guardrails."""

    #: The turn's messages after its query.
    exchange: list[Message] = field(default_factory=list)
    spending: list[Spending] = field(default_factory=list)
    guardrails: Sequence[Guardrail] = ()
    hold_output: bool = False
    #: Applies the reading agent's input guardrails to a steer, unless they saw it on submission.
    screen: Screen | None = None

    def spend(self, limit: CountedLimit, amount: int = 1) -> None:
        self.spending = [each.plus(limit, amount) for each in self.spending]

    def check_tokens(self) -> None:
        for each in self.spending:
            each.check_tokens()


@frozen(kw_only=True)
class ModelLoop:
    """A skill that a model carries out."""

    name: str
    model: ModelChoice
    compactor: Compactor
    prompt: Prompt
    tools: ToolRunner
    middleware: Sequence[Middleware]
    output: Output
    max_retries: int
    streaming: bool
    allow_cut_off: bool
    #: True for the loop that only chooses a skill. Its text is not shown, guarded or kept.
    internal: bool = False
    #: The tool that the model must call first, unless the turn has called it already.
    first_tool: str | None = None

    def run(self, scope: Scope, query: Message, turn: TurnState) -> Step | Handoff:
        codec, number = StepCodec(self.output.codec, scope.journal.read_file), 0
        # Unlike the turn's exchange, these include each failed answer and what the model was told.
        messages = [query, *turn.exchange]
        resender = Resender(self.compactor.history(scope) if scope.history.length else [])
        failed: list[Step] = []
        paused: Message | None = None  # The reply so far, if the provider has paused it.
        while True:
            if not paused:
                messages += self._steers(scope, turn, number)
            turn.spend("max_model_calls")
            ask = partial(
                self._ask, scope.prompt, turn, resender, tuple(messages), tuple(failed), paused
            )
            step = scope.perform(f"{'choice' if self.internal else 'model'}-{number}", ask, codec)
            turn.check_tokens()
            if step.answer:
                if not (steers := self._steers(scope, turn, number + 1, answer=step.message)):
                    return step
                messages += steers
                number, failed, paused = number + 1, [], None
                continue
            paused = step.message if step.finish_reason == "pause" and not step.fault else None
            if step.fault:
                failed.append(step)
                messages += [step.message] if step.message.text.strip() else []
                messages.append(Message.user(step.fault))
            elif not paused:
                # After a tool call, only the sent-back answers still count against the tries.
                failed = [each for each in failed if each.sent_back]
                exchange, handoff = self._use_tools(scope, turn, number, step)
                turn.exchange += exchange
                messages += exchange
                if handoff:
                    return handoff
            number += 1

    def _steers(
        self, scope: Scope, turn: TurnState, number: int, answer: Message | None = None
    ) -> list[Message]:
        """Add to the turn the steers that come before model call `number`, and return them.

        If they come after what would have been the `answer`, that is added before them.
        """
        steering = scope._run.extensions.get(Steering)
        if steering is None or self.internal or not scope.answering:
            return []
        added = read_steers(scope, steering, number, turn.screen, last=answer is not None)
        added = [answer, *added] if answer and added else added
        turn.exchange += added
        return added

    def _use_tools(
        self, scope: Scope, turn: TurnState, number: int, step: Step
    ) -> tuple[list[Message], Handoff | None]:
        """The reply with its calls' results, and the handoff that it has made, if any."""
        calls = step.message.tool_calls
        turn.spend("max_tool_calls", len(calls))
        handoff = self.tools.handoff(step.offer, calls[0].name) if len(calls) == 1 else None
        if handoff:
            turn.spend("max_handoffs")
        results = self.tools.answer(scope, number, calls, step.offer)
        turn.check_tokens()  # a tool may have called a model, or another agent
        exchange = [step.message, *[Message("tool", (result,)) for result in results]]
        return exchange, handoff if handoff and not results[0].is_error else None

    def _ask(
        self,
        given_prompt: str | None,
        turn: TurnState,
        resender: Resender,
        messages: tuple[Message, ...],
        failed: Sequence[Step],
        paused: Message | None,
        task: Scope,
    ) -> Step:
        """One model task. A reply that fails the turn raises here, so that recovery asks again."""
        prompt = self.prompt if given_prompt is None or self.internal else given_prompt
        available = self.tools.toolbox.available(task)
        system = prompt if isinstance(prompt, str) else _written(prompt, task)
        first = self._due_first(turn, available)
        messages += (paused,) if paused else ()
        request_for = partial(
            LlmRequest,
            system="\n\n".join(filter(None, [system, *available.notes])),
            tools=tuple([tool.spec for tool in available.tools.values()]),
            output_schema=self.output.schema,
            # Some servers can hold a reply to a schema only if it may call no tool.
            allow_tools=bool(first)
            or not (self.output.schema and failed and not failed[-1].sent_back),
            tool_choice=first,
            web_search=self.tools.toolbox.web_search,
            cancel=task.token,
        )
        hold = turn.hold_output or self.internal
        is_answer = task.answering and self.output.codec.form == task.outermost._output.form
        attempts = Attempts(
            task,
            self.name,
            streaming=self.streaming,
            hold=hold or bool(first),  # A reply that does not make the call is not shown.
            resumes=paused.text if paused else "",
            answer_format=self.output.format if is_answer else None,
        )
        client, middleware = self.model.client(task), (*task.middleware, *self.middleware)

        def send(messages: tuple[Message, ...]) -> LlmResponse:
            request = request_for(tuple(map(with_notes, messages)))
            return attempts.call(middleware, ModelCall(client, request))

        if paused and self.streaming:
            task.show_draft([paused.text])
        response = resender.call(task, client.model, messages, send)
        called = [call.name for call in response.message.tool_calls]
        if first and first in attempts.offered and called[:1] != [first]:
            attempts.discard_calls()
            return self._insist(task, first, len(failed))
        if first and not hold:
            attempts.release(response.message.text)
        if paused:
            response = replace(response, message=_joined(paused, response.message))
        cut_off = response.finish_reason == "length"
        if cut_off:
            self._check_cut_off(task, response.message, hold)
        try:
            step = self._read(task, response, turn.guardrails)
        except (InvalidAnswer, AskAgain) as fault:
            return self._retry(task, response, fault, len(failed))
        if not step.answer:
            step = copy_with(step, offer=Offer(attempts.offered, available))
        if self.internal:
            return step
        reply = _with_citations(task, step, messages, system)
        if hold and step.answer:
            attempts.release(reply.text)
        elif hold:  # No guardrail sees the text beside a tool call, so it is dropped.
            untold = tuple([part for part in reply.content if type(part) is not Text])
            reply = replace(reply, content=untold, sources=())
        if step.finish_reason != "pause":  # A paused reply joins the history once it is whole.
            task.add_message(
                copy_with(reply, agent=task.agent_id, ending="cut_off" if cut_off else None)
            )
        return step if reply is step.message else replace(step, message=reply)

    def _due_first(self, turn: TurnState, available: Available) -> str | None:
        """The tool that the next reply must call, if any. One that is not enabled is skipped."""
        name = self.first_tool
        if not name or any(call.name == name for each in turn.exchange for call in each.tool_calls):
            return None
        if name in available.tools:
            return name
        if name in self.tools.toolbox.fixed or available.notes:
            return None
        raise ConfigurationError(
            f"first_tool is {name!r}, but no toolset lists it. There are {list(available.tools)}."
        )

    def _insist(self, task: Scope, tool: str, retries: int) -> Step:
        """Ask again for the first tool. Nothing is kept of the reply that did not call it."""
        if retries >= self.max_retries:
            raise OutputError(
                f"The model of {task.agent_id!r} did not call its first tool, {tool}, in "
                f"{retries + 1} {'tries' if retries else 'try'}. Try a stronger model."
            )
        told = f"You must call the tool {tool} before you do anything else."
        return Step(Message.assistant(""), "stop", fault=told)

    def _check_cut_off(self, task: Scope, reply: Message, held: bool) -> None:
        """Fail the turn for a reply that the token limit cut off, unless the agent allows it."""
        is_prose = self.output.is_text and reply.text.strip() and not reply.tool_calls
        if is_prose and self.allow_cut_off:
            return
        text = "" if held else reply.text
        task.show_draft([text])  # The history keeps the draft, even if it was not streamed.
        remedy = ", or pass allow_cut_off=True to accept such an answer" if is_prose else ""
        raise OutputError(
            f"The model's reply to {task.agent_id!r} was cut off by the token limit. "
            f"Raise the client's max_tokens{remedy}.",
            partial_text=text,
        )

    def _read(self, task: Scope, response: LlmResponse, checks: Sequence[Guardrail]) -> Step:
        message, reason = response.message, response.finish_reason
        if message.tool_calls:
            return Step(message, "tool_calls" if reason == "pause" else reason)
        if reason == "pause":
            return Step(message, reason)
        answer = self.output.read(task, message.text)
        if checks:
            before = to_text(answer)  # a guardrail may change the value in place
            answer = apply_all(checks, task, answer, self._rewritten)
            if to_text(answer) != before:  # nothing of the original is kept, not even the thinking
                message = Message.assistant(to_text(answer))
        return Step(message, reason, answer=(answer,))

    def _retry(self, task: Scope, response: LlmResponse, fault: Exception, retries: int) -> Step:
        sent_back = isinstance(fault, AskAgain)
        if retries >= self.max_retries:
            raise OutputError(
                f"The model gave {task.agent_id!r} no usable {self.output.codec.name} in "
                f"{retries + 1} {'tries' if retries else 'try'} ({fault}). "
                "Try a clearer prompt, or a stronger model."
            ) from (fault if sent_back else fault.__cause__)
        told = self.output.ask_again(fault)
        return Step(response.message, response.finish_reason, fault=told, sent_back=sent_back)

    def _rewritten(self, value: object) -> Any:
        try:
            return self.output.codec.validate(value)
        except ValueError as error:
            raise OutputError(
                f"An output guardrail must return a {self.output.codec.name}: {explain(error)}"
            ) from error


def _with_citations(task: Scope, step: Step, turn: Sequence[Message], prompt: str) -> Message:
    """The reply with the sources that it names by number, before any that its provider cited."""
    reply = step.message
    if step.finish_reason == "pause" or not (reply.sources or may_cite(reply.text)):
        return reply
    text = to_text(step.answer[0]) if step.answer else reply.text
    citations = Citations(task)
    if cited := citations.cited(text, turn, prompt):
        reply = replace(reply, sources=(*cited, *reply.sources))
    if step.answer:
        citations.note(reply.sources, text)
    return reply


def _joined(paused: Message, rest: Message) -> Message:
    """One reply, from the part before a pause and the part after it."""
    gap = [Text("\n\n")] if paused.text and rest.text else []
    cited = {each.url for each in paused.sources}
    sources = (*paused.sources, *[each for each in rest.sources if each.url not in cited])
    return replace(rest, content=(*paused.content, *gap, *rest.content), sources=sources)


def _written(prompt: Callable[[Scope], object], task: Scope) -> str:
    with task.user_code():
        text = prompt(task)
    if not isinstance(text, str):
        raise OutputError(
            f"The prompt function of {task.agent_id!r} must return text, not {type(text).__name__}."
        )
    return text
