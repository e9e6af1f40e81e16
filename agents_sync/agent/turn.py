"""Carrying a turn: through an agent's middleware and budget, to one skill, and across handoffs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from agents_sync.agent.budget import Budget, Ledger, within_duration
from agents_sync.agent.delegation import Handoff
from agents_sync.agent.guardrails import Guardrail, apply_all
from agents_sync.agent.loop import Conversation, Driver, Step
from agents_sync.agent.middleware import Middleware, around_turn
from agents_sync.codec import to_text
from agents_sync.compose.runnable import Runnable
from agents_sync.compose.signatures import Hook
from agents_sync.errors import ConfigurationError, OutputError
from agents_sync.model import Message
from agents_sync.runtime.execution.scope import Scope


@dataclass(frozen=True, eq=False, kw_only=True)
class Speaker:
    """An agent as a turn sees it, with its configuration checked and resolved."""

    agent: Runnable[Any, Any]
    #: Called once, where an answer is made, since a validator may transform its value.
    check_output: Callable[[object], Any]
    budget: Budget
    middleware: Sequence[Middleware]
    input_guardrails: tuple[Guardrail, ...]
    output_guardrails: tuple[Guardrail, ...]
    hold_output: bool
    #: Each skill is driven by a model, or is code.
    skills: Mapping[str, Driver | Hook]
    #: Who picks the skill: a model or a function. Nobody needs to, if there is only one.
    chooser: Driver | Hook | None
    handoffs: Sequence[Handoff]

    @property
    def streams_only_its_answer(self) -> bool:
        """Whether its tokens, if it sends any, are known beforehand to be its answer."""
        drivers = [each for each in self.skills.values() if isinstance(each, Driver)]
        plain = all(each.output.is_text and not each.toolbox.tools for each in drivers)
        return plain and not self.middleware and not self.output_guardrails

    def screen(self, scope: Scope, input: Any) -> Any:
        active = self._active(scope)
        checks = self.input_guardrails + (() if active is self else active.input_guardrails)
        return apply_all(checks, scope, input, self.agent._receive)

    def answer(self, scope: Scope, input: Any) -> Any:
        return self._take(scope, input, Conversation(), self._active(scope))

    def _active(self, scope: Scope) -> "Speaker":
        """The one that earlier turns' handoffs left the conversation with."""
        if not scope.writes_history or not self.handoffs:
            return self
        name = next((message.agent for message in reversed(scope.history) if message.agent), None)
        reachable = [self]
        for speaker in reachable:
            targets = [handoff.target._speaker for handoff in speaker.handoffs]
            reachable += [target for target in targets if target not in reachable]
        first, *others = [each for each in reachable if each.agent.name == name] or [self]
        if others and first is not self:
            raise ConfigurationError(
                f"Handoffs lead from {self.agent.name!r} to two agents named {name!r}, so it is "
                "unknown which has the conversation. Rename one."
            )
        return first

    def _take(self, scope: Scope, input: Any, so_far: Conversation, active: "Speaker") -> Any:
        """Carry the conversation on, inside this agent's middleware, budget and guardrails."""

        def attempt(input: Any) -> Any:
            talk = Conversation(
                list(so_far.exchange),
                [*so_far.ledgers, Ledger(self.budget, scope)],
                tuple(dict.fromkeys([*self.output_guardrails, *so_far.guardrails])),
                self.hold_output or so_far.hold_output,
            )
            with scope.retryable():
                if active is self:
                    return self._speak(scope, input, talk)
                place = active._place_after(scope)
                return self._adopt(active, active._take(place, input, talk, active))

        with within_duration(self.budget, scope):
            return around_turn(self.middleware, self.agent, scope, attempt, input)

    def _adopt(self, other: "Speaker", output: Any) -> Any:
        """Another agent's answer, as this one's."""
        same_type = other.agent.output_type == self.agent.output_type
        return output if same_type else self.check_output(output)

    def _speak(self, scope: Scope, input: Any, talk: Conversation) -> Any:
        query = Message.user(to_text(input))
        name = self._choose(scope, input, query, talk)
        skill = self.skills[name]
        with scope.skill(name):
            if not isinstance(skill, Driver):
                return self._do(scope, skill, input, talk)
            result = skill.drive(scope, query, talk)
        if isinstance(result, Handoff):
            target = result.target._speaker
            return self._adopt(target, target._take_over(scope, input, talk))
        if result.finish_reason not in ("stop", "tool_calls") and not scope.depth:
            scope.set_finish_reason(result.finish_reason)
        assert result.answer
        return result.answer[0]

    def _do(self, scope: Scope, code: Hook, input: Any, talk: Conversation) -> Any:
        def work(task: Scope) -> Any:
            with task.user_code():
                output = self.check_output(code(task, input))
            return apply_all(talk.guardrails, task, output, self.check_output)

        return scope.perform("skill", work, self.agent._output)

    def _take_over(self, source: Scope, input: Any, talk: Conversation) -> Any:
        scope, checks = self._place_after(source), self.input_guardrails
        if checks:
            input = scope.perform(
                "input",
                lambda task: apply_all(checks, task, input, self.agent._receive),
                self.agent._input,
            )
        return self._take(scope, input, talk, self)

    def _place_after(self, source: Scope) -> Scope:
        scope = source.child(self.agent.name, history=True)
        scope.writes_history, scope.prompt = source.writes_history, None
        return scope

    def _choose(self, scope: Scope, input: Any, query: Message, talk: Conversation) -> str:
        chooser = self.chooser
        if chooser is None:
            return next(iter(self.skills))
        if not isinstance(chooser, Driver):
            return scope.task("select", lambda task: self._skill_named(chooser(task, input)), str)
        aside = Conversation(ledgers=talk.ledgers)
        step = chooser.drive(scope, query, aside)
        talk.ledgers = aside.ledgers
        assert isinstance(step, Step) and step.answer
        return cast(str, step.answer[0])

    def _skill_named(self, name: object) -> str:
        if not isinstance(name, str) or name not in self.skills:
            raise OutputError(
                f"select_skill gave {name!r}, but the skills of {self.agent.name!r} are "
                f"{', '.join(self.skills)}."
            )
        return name
