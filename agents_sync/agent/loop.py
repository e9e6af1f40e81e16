"""Model, tools, model again: until there is an answer, or another agent takes over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from agents_sync.agent.budget import Ledger
from agents_sync.agent.delegation import Handoff
from agents_sync.agent.guardrails import Guardrail, apply_all
from agents_sync.agent.middleware import ModelCall
from agents_sync.agent.model_call import Attempts
from agents_sync.agent.output import Output, Unusable
from agents_sync.agent.skills import Prompt
from agents_sync.agent.tool_calls import Toolbox
from agents_sync.codec import Codec, explain, to_text
from agents_sync.errors import OutputError
from agents_sync.model import LlmRequest, LlmResponse, Message, ModelClient
from agents_sync.runtime.execution.scope import Scope
from agents_sync.runtime.persistence.records import read_message

OUTPUT_RETRIES = 2

_CUT_SHORT = {
    "length": "was cut off by the token limit. Raise the client's max_tokens",
    "content_filter": "was stopped by the provider's content filter",
    "refusal": "was a refusal",
}


@dataclass
class Conversation:
    """What passes from agent to agent in a turn. Each takes a copy, and adds its own rules."""

    #: The turn's messages after its query.
    exchange: list[Message] = field(default_factory=list)
    ledgers: list[Ledger] = field(default_factory=list)
    guardrails: Sequence[Guardrail] = ()
    hold_output: bool = False

    def spend(self, limit: str, amount: int = 1) -> None:
        self.ledgers = [ledger.spend(limit, amount) for ledger in self.ledgers]


@dataclass(frozen=True)
class Step:
    """A model task's result: a reply that is the `answer`, has a `fault`, or asks to go on."""

    message: Message
    finish_reason: str
    answer: tuple[Any] | None = None
    fault: str | None = None


@dataclass(frozen=True)
class _StepCodec:
    output: Codec[Any]

    def store(self, step: Step) -> Any:
        return replace(step, answer=step.answer and (self.output.store(step.answer[0]),))

    def restore(self, data: Any) -> Step:
        answer = (self.output.restore(data["answer"][0]),) if data["answer"] else None
        return Step(read_message(data["message"]), data["finish_reason"], answer, data["fault"])


@dataclass(frozen=True)
class Driver:
    """A skill that a model drives."""

    name: str
    client: ModelClient
    prompt: Prompt
    toolbox: Toolbox
    output: Output
    streaming: bool
    #: A driver that only makes a choice: its text is not shown, guarded or kept.
    aside: bool = False

    def drive(self, scope: Scope, query: Message, talk: Conversation) -> Step | Handoff:
        faults: list[Message] = []  # unusable answers, and what the model was told: never kept
        codec, number = _StepCodec(self.output.codec), 0
        while True:
            talk.spend("max_model_calls")
            messages = (*scope.history, query, *talk.exchange, *faults)
            ask = partial(self._ask, scope.prompt, talk, messages, retries=_retries(faults))
            step = scope.perform(f"{'choice' if self.aside else 'model'}-{number}", ask, codec)
            for ledger in talk.ledgers:
                ledger.check_tokens()
            if step.answer:
                return step
            if step.fault:
                faults += [step.message] if step.message.text.strip() else []
                faults.append(Message.user(step.fault))
            else:
                faults.clear()
                if handoff := self._use_tools(scope, talk, number, step.message):
                    return handoff
            number += 1

    def _use_tools(
        self, scope: Scope, talk: Conversation, number: int, reply: Message
    ) -> Handoff | None:
        calls = reply.tool_calls
        talk.spend("max_tool_calls", len(calls))
        if len(calls) == 1 and isinstance(self.toolbox.tools.get(calls[0].name), Handoff):
            talk.spend("max_handoffs")
        results = self.toolbox.answer(scope, number, calls)
        talk.exchange += [reply, *[Message("tool", (result,)) for result in results]]
        for result in results:
            tool = self.toolbox.tools.get(result.name)
            if isinstance(tool, Handoff) and not result.is_error:
                return tool
        return None

    def _ask(
        self,
        given_prompt: str | None,
        talk: Conversation,
        messages: tuple[Message, ...],
        task: Scope,
        *,
        retries: int,
    ) -> Step:
        prompt = self.prompt if given_prompt is None or self.aside else given_prompt
        request = LlmRequest(
            messages,
            system=prompt if isinstance(prompt, str) else _written(prompt, task),
            tools=tuple([tool.spec for tool in self.toolbox.tools.values()]),
            output_schema=self.output.schema,
            # Some servers can hold a reply to a schema only if it may call no tool.
            allow_tools=not (retries and self.output.schema),
            cancel=task.token,
        )
        hold = talk.hold_output or self.aside
        attempts = Attempts(task, self.name, streaming=self.streaming, hold=hold)
        response = attempts.call(self.toolbox.middleware, ModelCall(self.client, request))
        step = self._judge(task, response, retries)
        if self.aside or step.fault:
            return step
        if step.answer:
            step = self._guarded(task, talk.guardrails, step, step.answer[0])
            if hold:
                attempts.release(step.message.text)
        task.add_message(replace(step.message, agent=task.agent_id))
        return step

    def _judge(self, task: Scope, response: LlmResponse, retries: int) -> Step:
        """A reply that fails the turn raises here, uncommitted, so that recovery asks again."""
        message, reason = response.message, response.finish_reason
        is_prose = self.output.is_text and message.text.strip() and not message.tool_calls
        if reason in _CUT_SHORT and not is_prose:
            raise OutputError(f"The model's reply to {task.agent_id!r} {_CUT_SHORT[reason]}.")
        if message.tool_calls or reason == "pause":
            return Step(message, reason)
        try:
            return Step(message, reason, answer=(self.output.read(task, message.text),))
        except Unusable as fault:
            if retries < OUTPUT_RETRIES:
                return Step(message, reason, fault=str(fault))
            cause = fault.__cause__
            why = explain(cause) if isinstance(cause, ValueError) else "it was blank"
            raise OutputError(
                f"The model gave {task.agent_id!r} no usable {self.output.codec.name} in "
                f"{retries + 1} tries ({why}). Try a clearer prompt, or a stronger model."
            ) from cause

    def _guarded(self, task: Scope, checks: Sequence[Guardrail], step: Step, answer: Any) -> Step:
        """If the answer is rewritten, nothing of the original is kept, not even the thinking."""
        if not checks:
            return step
        before = to_text(answer)  # a guardrail may change the value in place
        passed = apply_all(checks, task, answer, self._rewritten)
        if to_text(passed) != before:
            step = replace(step, message=Message.assistant(to_text(passed)))
        return replace(step, answer=(passed,))

    def _rewritten(self, value: object) -> Any:
        try:
            return self.output.codec.validate(value)
        except ValueError as error:
            raise OutputError(
                f"An output guardrail must return a {self.output.codec.name}: {explain(error)}"
            ) from error


def _written(prompt: Callable[[Scope], object], task: Scope) -> str:
    with task.user_code():
        text = prompt(task)
    if not isinstance(text, str):
        raise OutputError(
            f"The prompt function of {task.agent_id!r} must return text, not {type(text).__name__}."
        )
    return text


def _retries(faults: Sequence[Message]) -> int:
    return sum(message.role == "user" for message in faults)
