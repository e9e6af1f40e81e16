"""Running an agent's turn: its middleware and budget, its skill, and handoffs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from agents_sync.agent.budget import Budget, Spending, within_duration
from agents_sync.agent.choosing import Chooser
from agents_sync.agent.loop import ModelLoop, TurnState
from agents_sync.agent.steering import Screen, screened
from agents_sync.agent.tools.delegation import Handoff
from agents_sync.codec import to_text
from agents_sync.compose.runnable import Runnable
from agents_sync.errors import AskAgain, ConfigurationError, OutputError
from agents_sync.frozen import copy_with, frozen
from agents_sync.hooks.callbacks import Guardrail, Hook
from agents_sync.hooks.guardrails import apply_all, file_text, guard_query, of_text
from agents_sync.hooks.middleware import Middleware, chain
from agents_sync.hooks.screening import screen_files, screen_history
from agents_sync.kernel.scope import Scope
from agents_sync.model import Message


@frozen(kw_only=True, eq=False)
class AgentRunner:
    """An agent's configuration, checked and resolved, and the code that runs a turn with it."""

    agent: Runnable[Any, Any]
    budget: Budget
    middleware: Sequence[Middleware]
    input_guardrails: tuple[Guardrail, ...]
    output_guardrails: tuple[Guardrail, ...]
    hold_output: bool
    #: Gives a name that tells the agent from all others in the run.
    unique_name: Callable[[Scope], str]
    #: Each skill is driven by a model, or is code.
    skills: Mapping[str, ModelLoop | Hook]
    #: `None` if there is only one skill.
    chooser: Chooser | None
    #: Each handoff's target. It is looked up late, since handoffs may form a cycle.
    handoffs: Mapping[Handoff, Callable[[], "AgentRunner"]]

    @property
    def streams_only_its_answer(self) -> bool:
        """Whether every token that it sends is sure to be part of its answer."""
        loops = [each for each in self.skills.values() if isinstance(each, ModelLoop)]
        plain = all(each.output.is_text and not each.tools.toolbox for each in loops)
        return plain and not self.middleware and not self.output_guardrails

    def guard_input(self, scope: Scope, input: Any) -> Any:
        route = [self, *self._route_to(self._active(scope))]
        checks = [check for each in route for check in each.input_guardrails]
        if not checks:
            return input
        # The outermost agent's files are stored as they pass. A member's are screened later.
        guard = guard_query if scope.writes_history else apply_all
        return guard(checks, scope, input, self.agent._receive)

    def _screen(self, scope: Scope, input: Any, *, files: bool = True) -> None:
        """Have this agent read the earlier queries and the files through its input guardrails."""
        if checks := self.input_guardrails:
            if files:
                screen_files(scope, checks, input)
            screen_history(scope, self.agent, checks, input, self.unique_name)

    def _screen_steer(self, task: Scope, steer: Message) -> Message:
        """A steer as this agent's input guardrails pass it. A steer is text, whatever the input."""
        task.attachments = steer.files
        checks = of_text(
            self.input_guardrails, steer.text if self.agent.input_type is str else None
        )
        text = guard_query(checks, task, steer.text, file_text)
        return replace(steer, content=Message.user(text, task.attachments).content)

    def _active(self, scope: Scope) -> "AgentRunner":
        """The agent that has the conversation, after the handoffs of earlier turns."""
        if not scope.writes_history or not self.handoffs:
            return self
        since = (message.agent for message in reversed(scope.journal.given) if message.agent)
        name = next(since, None) or scope.history.last_agent()
        first, *others = [each for each in self._reachable() if each.agent.name == name] or [self]
        if others and first is not self:
            raise ConfigurationError(
                f"Handoffs lead from {self.agent.name!r} to two agents named {name!r}, so it is "
                "unknown which has the conversation. Rename one."
            )
        return first

    def _reachable(self, avoiding: "AgentRunner | None" = None) -> list["AgentRunner"]:
        """This agent and those that handoffs lead to, nearest first."""
        found = [self]
        for runner in found:
            targets = [target() for target in runner.handoffs.values()]
            found += [each for each in targets if each not in found and each is not avoiding]
        return found

    def _route_to(self, active: "AgentRunner") -> list["AgentRunner"]:
        """The agents after this one that every chain of handoffs to `active` passes, itself last.

        A later turn skips their models, but not their guardrails.
        """
        if active is self:
            return []
        return [each for each in self._reachable()[1:] if active not in self._reachable(each)]

    def _screen_steers(self, earlier: Screen | None) -> Screen | None:
        """What checks a steer with this agent's input guardrails, after those of `earlier`."""
        if not self.input_guardrails:
            return earlier
        if earlier is None:
            return self._screen_steer
        return lambda task, steer: self._screen_steer(task, earlier(task, steer))

    def answer(self, scope: Scope, input: Any, so_far: TurnState | None = None) -> Any:
        """Answer inside this agent's middleware, budget and guardrails.

        `so_far` is the turn of the agent that has handed off to this one.
        """
        active = self if so_far else self._active(scope)
        if not so_far and not scope.writes_history:
            self._screen(scope, input)
        before = so_far or TurnState(list(scope.journal.given[1:]) if scope.writes_history else [])
        turn = TurnState(
            list(before.exchange),
            [*before.spending, Spending(self.budget, scope)],
            tuple(dict.fromkeys([*self.output_guardrails, *before.guardrails])),
            self.hold_output or before.hold_output,
            # The outermost agent's guardrails see a steer when it is submitted.
            screen=self._screen_steers(before.screen) if scope.path else None,
        )
        if self.budget.max_cost is not None:
            scope.cost_checks += (turn.spending[-1].check_cost,)
        scope.budgeted |= self.budget.max_tokens is not None or self.budget.max_cost is not None
        scope.guarded |= bool(turn.guardrails)
        attempt = self._run_skill if active is self else partial(self._pass_to, active)
        middleware = (*scope.middleware, *self.middleware)
        with within_duration(self.budget, scope):
            if not middleware:
                return attempt(scope, input, turn)
            return _around_turn(middleware, self.agent, attempt, scope, input, turn)

    def _pass_to(self, active: "AgentRunner", scope: Scope, input: Any, turn: TurnState) -> Any:
        """Let the target of an earlier turn's handoff answer."""
        place, is_given = active._scope_after(scope), bool(scope.journal.given)
        for runner in self._route_to(active):
            if is_given:  # Any other query has passed their guardrails already.
                input, turn = runner._guard_turn(place, input, turn)
            runner._screen(place, input, files=is_given)
            if runner is not active:
                turn = replace(
                    turn,
                    guardrails=(*runner.output_guardrails, *turn.guardrails),
                    hold_output=turn.hold_output or runner.hold_output,
                    screen=runner._screen_steers(turn.screen),
                )
        return self._adopt(active, active.answer(place, input, turn))

    def _adopt(self, other: "AgentRunner", output: Any) -> Any:
        """Another agent's answer, checked against this agent's output type."""
        same_type = other.agent.output_type == self.agent.output_type
        return output if same_type else self.agent._checked_output(output)

    def _run_skill(self, scope: Scope, input: Any, turn: TurnState) -> Any:
        query = _query(scope, to_text(input))
        chooser = self.chooser
        name = chooser.choose(scope, input, query, turn) if chooser else next(iter(self.skills))
        skill = self.skills[name]
        with scope.skill(name):
            if not isinstance(skill, ModelLoop):
                return self._run_code(scope, skill, input, turn)
            result = skill.run(scope, query, turn)
        if isinstance(result, Handoff):
            target = self.handoffs[result]()
            return self._adopt(target, target._take_over(scope, input, turn))
        if result.finish_reason not in ("stop", "tool_calls") and not scope.depth_checks:
            scope.journal.finish_reason = result.finish_reason  # A subagent's is not the run's.
        assert result.answer
        return result.answer[0]

    def _run_code(self, scope: Scope, code: Hook, input: Any, turn: TurnState) -> Any:
        def work(task: Scope) -> Any:
            with task.user_code():
                output = self.agent._checked_output(code(task, input))
            try:
                return apply_all(turn.guardrails, task, output, self.agent._checked_output)
            except AskAgain as refusal:
                raise OutputError(
                    f"A guardrail refused the answer of {self.agent.name!r} ({refusal}). Code gave "
                    "that answer, so there is no model to ask again."
                ) from refusal

        return scope.perform("skill", work, self.agent._output)

    def _take_over(self, source: Scope, input: Any, turn: TurnState) -> Any:
        """Answer the rest of the turn, as the target of a handoff."""
        scope = self._scope_after(source)
        input, turn = self._guard_turn(scope, input, turn)
        self._screen(scope, input)
        return self.answer(scope, input, turn)

    def _guard_turn(self, scope: Scope, input: Any, turn: TurnState) -> tuple[Any, TurnState]:
        """The input and the steers so far, as this agent's input guardrails pass them."""
        if checks := self.input_guardrails:
            input = scope.perform(
                "input",
                lambda task: apply_all(checks, task, input, self.agent._receive),
                self.agent._input,
            )
            turn = replace(turn, exchange=screened(scope, turn.exchange, self._screen_steer))
        return input, turn

    def _scope_after(self, source: Scope) -> Scope:
        """This agent's scope, when the agent in `source` has handed off to it."""
        scope = source.child(self.agent.name, history=True)
        scope.writes_history, scope.prompt = source.writes_history, None
        scope.answering = source.answering
        return scope


def _query(scope: Scope, text: str) -> Message:
    """Make the message that an agent answers. It is hidden if the turn's own query is."""
    query, messages = Message.user(text, scope.attachments), scope.journal.messages
    is_hidden = messages and messages[0].hidden and messages[0].text == text
    return replace(query, hidden=True) if is_hidden else query


def _around_turn(
    middleware: Sequence[Middleware],
    agent: Runnable[Any, Any],
    attempt: Callable[[Scope, Any, TurnState], Any],
    scope: Scope,
    input: Any,
    start: TurnState,
) -> Any:
    """Take an agent's turn through its middleware, and validate an output that middleware made.

    After a failure, trying the same input again replays the tasks that finished. Another input
    gets tasks of its own, and its model reads the tool calls that were made, so as not to repeat
    them.

    If middleware caught a failure, the output is stored. Failures are not stored, so a replay might
    succeed, and give another output than the one that later members have acted on.
    """
    if found := scope.recall("turn!", agent._output):
        return found[0]

    outputs, place = [], scope
    failed: tuple[str, TurnState] | None = None

    def call_next(input: Any) -> Any:
        nonlocal failed, place, start
        text = to_text(input)
        if failed and failed[0] != text:
            place = copy_with(place, prefix=(*place.prefix, "again"), begun={})
            start = replace(start, exchange=failed[1].exchange)
            failed = text, start
        turn, begun = replace(start, exchange=list(start.exchange)), dict(place.begun)
        try:
            outputs.append(attempt(place, input, turn))
        except Exception:
            place.begun.clear()  # A retry's tasks must get the same keys, so that they replay.
            place.begun.update(begun)
            failed = text, turn
            raise
        return outputs[-1]

    output = chain([each.wrap_turn for each in middleware], scope, call_next)(input)
    if not any(output is each for each in outputs):
        output = agent._checked_output(output)
    if failed:
        scope.remember("turn!", output, agent._output)
    return output
