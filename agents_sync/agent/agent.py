"""The agent: its configuration, and its part of a turn."""

import json
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from agents_sync.agent.budget import Budget, Ledger, within_duration
from agents_sync.agent.delegation import Handoff, Sibling, Subagent
from agents_sync.agent.guardrails import apply_all, guardrails
from agents_sync.agent.loop import Conversation, Driver
from agents_sync.agent.middleware import Middleware, chain, client_of
from agents_sync.agent.output import Output, choice_of
from agents_sync.agent.skills import Prompt, Skill, check_prompt
from agents_sync.agent.tool_calls import Toolbox
from agents_sync.agent.tools import ErrorHandler, FunctionTool, Tool
from agents_sync.codec import explain, to_text
from agents_sync.compose.checks import check_flow
from agents_sync.compose.runnable import IN_contra, OUT_co, Runnable, runnables
from agents_sync.compose.signatures import Hook, fits, hook
from agents_sync.errors import ConfigurationError, OutputError
from agents_sync.events import Pending
from agents_sync.model import Message, ModelClient
from agents_sync.runtime.context import RunContext
from agents_sync.runtime.runtime import Runtime
from agents_sync.runtime.scope import Scope

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")


class Agent(Runnable[IN_contra, OUT_co]):
    """Turns an `input_type` into an `output_type`, with a model and tools, or with code.

    `on_error(exception, call)` serves the tools that have no handler of their own. With
    `hold_output`, no text is shown until the answer has passed the output guardrails.
    `description` tells another agent's model what this one is for. In `handoffs` and
    `subagents`, a function stands for an agent that is defined later, which allows cycles.
    """

    def __init__(
        self,
        name: str,
        *,
        model: ModelClient | str | None = None,
        prompt: Prompt = "",
        tools: Sequence[Callable[..., Any]] = (),
        input_type: "TypeForm[IN_contra]" = str,  # type: ignore[assignment]
        output_type: "TypeForm[OUT_co]" = str,  # type: ignore[assignment]
        skills: Sequence[Skill] = (),
        select_skill: Callable[..., str] | None = None,
        budget: Budget | None = None,
        streaming: bool = True,
        parallel_tools: bool = False,
        on_error: ErrorHandler | None = None,
        middleware: Sequence[Middleware] = (),
        input_guardrails: Sequence[Callable[..., Any]] = (),
        output_guardrails: Sequence[Callable[..., Any]] = (),
        hold_output: bool = False,
        handoffs: Sequence["Agent[Any, Any] | Callable[[], Agent[Any, Any]]"] = (),
        subagents: Sequence[Runnable[Any, Any] | Callable[[], Runnable[Any, Any]]] = (),
        description: str = "",
        runtime: Runtime | None = None,
    ) -> None:
        super().__init__(
            name,
            input_type=input_type,
            output_type=output_type,
            description=description,
            runtime=runtime,
        )
        check_prompt(prompt)
        self.prompt = prompt
        self.model = None if model is None else client_of(model)
        (self.budget,) = _listed("budget", [budget or Budget()], Budget)
        self._streaming = streaming
        self._parallel_tools = parallel_tools
        self._on_error = on_error
        self._middleware = _listed("middleware", middleware, Middleware)
        self._input_guardrails = guardrails("input", _listed("input_guardrails", input_guardrails))
        self._output_guardrails = guardrails(
            "output", _listed("output_guardrails", output_guardrails)
        )
        self._screens = bool(self._input_guardrails)
        self._hold_output = hold_output
        self._select = None if select_skill is None else hook("select_skill", select_skill)
        self._skills = _by_name(name, "skills", _listed("skills", skills, Skill) or [Skill(name)])
        self._code = {
            skill.name: hook(f"Skill {skill.name!r}", skill.implemented_by)
            for skill in self._skills.values()
            if skill.implemented_by
        }
        self._tools = [FunctionTool(each) for each in _listed("tools", tools)]
        self._handoffs = _listed("handoffs", handoffs)
        self._subagents = _listed("subagents", subagents)
        self._siblings: tuple[Runnable[Any, Any], ...] = ()
        self._check()

    def absorb(self, *siblings: Runnable[Any, Any]) -> Self:
        """A new agent that has each sibling as a tool. Siblings called together run at once."""
        captain = copy(self)
        captain._siblings += runnables(self.name, siblings)
        for derived in ("_delegates", "_drivers"):
            vars(captain).pop(derived, None)
        captain._check()
        return captain

    # Configuration

    def _check(self) -> None:
        """Raise every configuration error now, but those of agents that are defined later."""
        given = [each for each in [*self._handoffs, *self._subagents] if not callable(each)]
        if len(given) == len(self._handoffs) + len(self._subagents):
            drivers = self._drivers
        else:
            drivers = self._make_drivers([])
        if not drivers and (self._tools or self._handoffs or self._subagents or self._siblings):
            raise ConfigurationError(
                f"No model can call the tools of {self.name!r}: it is all code."
            )
        if len(self._skills) > 1 and not self._select:
            self._client("choose among its skills. Or pass select_skill=")

    def _client(self, purpose: str) -> ModelClient:
        if self.model is None:
            raise ConfigurationError(
                f"{self.name!r} needs a model, such as model='ollama:llama3.2', to {purpose}."
            )
        return self.model

    @cached_property
    def _delegates(self) -> list[Sibling | Handoff]:
        def resolved(members: Sequence[Any]) -> Sequence[Any]:
            return runnables(self.name, [each() if callable(each) else each for each in members])

        for target in resolved(self._handoffs):
            if not isinstance(target, Agent):
                raise ConfigurationError(f"Only an Agent can take a handoff, not {target!r}.")
            check_flow(self.name, self.input_type, target)
            if not fits(target.output_type, self.output_type):
                raise ConfigurationError(
                    f"{target.name!r} gives {target._output.name}, but it answers for "
                    f"{self.name!r}, which gives {self._output.name}. Give them one output_type."
                )
        return [
            *[Sibling(each, self.budget) for each in self._siblings],
            *[Subagent(each, self.budget) for each in resolved(self._subagents)],
            *[Handoff(each) for each in resolved(self._handoffs)],
        ]

    @cached_property
    def _drivers(self) -> dict[str, Driver]:
        return self._make_drivers(self._delegates)

    def _make_drivers(self, delegates: Sequence[Tool]) -> dict[str, Driver]:
        drivers = {}
        for name, skill in self._skills.items():
            if name not in self._code:
                own = (
                    None
                    if skill.tools is None
                    else map(FunctionTool, _listed("tools", skill.tools))
                )
                transform = skill.transform_output and hook(
                    "transform_output", skill.transform_output
                )
                drivers[name] = Driver(
                    name,
                    self._client("answer"),
                    self.prompt if skill.prompt is None else skill.prompt,
                    self._toolbox([*(self._tools if own is None else own), *delegates]),
                    Output(self._output, transform or None),
                    self._streaming,
                )
        return drivers

    def _toolbox(self, tools: Sequence[Tool]) -> Toolbox:
        by_name, limit = _by_name(self.name, "tools", tools), self.budget.max_parallel
        return Toolbox(by_name, self._middleware, self._on_error, self._parallel_tools, limit)

    @property
    def members(self) -> Sequence[Runnable[Any, Any]]:
        return [
            each.target if isinstance(each, Handoff) else each.member for each in self._delegates
        ]

    def _layout(self) -> object:
        return "Agent", sorted((name, name in self._code) for name in self._skills)

    def _edit_faults(self, item: Pending, arguments: Any) -> list[str]:
        faults = []
        for driver in self._drivers.values() if item.agent_id == self.name else ():
            if tool := driver.toolbox.tools.get(item.tool_name or ""):
                try:
                    tool.arguments.parse(json.dumps(arguments))
                    faults.append("")
                except ValueError as error:
                    faults.append(explain(error))
        return faults

    # Running

    def _active(self, scope: Scope) -> "Agent[Any, Any]":
        """The agent that earlier turns' handoffs left the conversation with."""
        if not scope.speaks or not self._handoffs:
            return self
        name = next((message.agent for message in reversed(scope.history) if message.agent), None)
        reachable: list[Agent[Any, Any]] = [self]
        for agent in reachable:
            if agent.name == name:
                return agent
            targets = [each.target for each in agent._delegates if isinstance(each, Handoff)]
            reachable += [target for target in targets if target not in reachable]
        return self

    def _screen(self, scope: Scope, value: Any) -> Any:
        active = self._active(scope)
        checks = self._input_guardrails + (() if active is self else active._input_guardrails)
        return apply_all(checks, scope, value, self._accept)

    def run(self, ctx: RunContext, input: IN_contra) -> OUT_co:
        scope = cast(Scope, ctx)
        return cast(OUT_co, self._take(scope, input, Conversation(), self._active(scope)))

    def _take(
        self, scope: Scope, input: Any, so_far: Conversation, active: "Agent[Any, Any]"
    ) -> Any:
        """Carry the conversation on, inside this agent's middleware, budget and guardrails."""

        def attempt(input: Any) -> Any:
            talk = Conversation(
                list(so_far.exchange),
                [*so_far.ledgers, Ledger(self.budget, scope)],
                tuple(dict.fromkeys([*self._output_guardrails, *so_far.guardrails])),
                self._hold_output or so_far.hold_output,
            )
            with scope.rewinding():
                if active is not self:
                    return active._take(_successor(scope, active), input, talk, active)
                return self._speak(scope, input, talk)

        with within_duration(self.budget, scope):
            return chain([each.wrap_turn for each in self._middleware], scope, attempt)(input)

    def _speak(self, scope: Scope, input: Any, talk: Conversation) -> Any:
        query = Message.user(to_text(input))
        name = self._choose_skill(scope, input, query, talk)
        with scope.skill(name):
            if code := self._code.get(name):
                return scope.perform(
                    "skill", lambda task: self._do(task, code, input, talk), self._output
                )
            result = self._drivers[name].drive(scope, query, talk)
        if isinstance(result, Handoff):
            target, following = result.target, _successor(scope, result.target)
            if checks := target._input_guardrails:
                input = following.perform(
                    "input",
                    lambda task: apply_all(checks, task, input, target._accept),
                    target._input,
                )
            return target._take(following, input, talk, target)
        if result.finish_reason not in ("stop", "tool_calls") and not scope.depth:
            scope.owner.finish_reason = result.finish_reason
        assert result.answer
        return result.answer[0]

    def _do(self, task: Scope, code: Hook, input: Any, talk: Conversation) -> Any:
        with task.user_code():
            output = self._deliver(code(task, input))
        return apply_all(talk.guardrails, task, output, self._deliver)

    def _choose_skill(self, scope: Scope, input: Any, query: Message, talk: Conversation) -> str:
        if select := self._select:
            return scope.task("select", lambda task: self._skill_named(select(task, input)), str)
        if len(self._skills) == 1:
            return next(iter(self._skills))
        menu = "\n".join(f"- {skill.name}: {skill.description}" for skill in self._skills.values())
        chooser = Driver(
            self.name,
            self._client("choose among its skills"),
            f"Name the one skill that best serves the last request. The skills are:\n{menu}",
            self._toolbox([]),
            choice_of(list(self._skills)),
            self._streaming,
            aside=True,
        )
        aside = Conversation(ledgers=talk.ledgers)
        step = chooser.drive(scope, query, aside)
        talk.ledgers = aside.ledgers
        assert not isinstance(step, Handoff) and step.answer
        return cast(str, step.answer[0])

    def _skill_named(self, name: object) -> str:
        if not isinstance(name, str) or name not in self._skills:
            raise OutputError(
                f"select_skill gave {name!r}, but the skills of {self.name!r} are "
                f"{', '.join(self._skills)}."
            )
        return name


def _successor(scope: Scope, agent: Agent[Any, Any]) -> Scope:
    following = scope.place(agent.name, history=True)
    following.speaks, following.prompt = scope.speaks, None
    return following


def _listed(keyword: str, items: Sequence[T], kind: type = object) -> list[T]:
    if isinstance(items, str) or not isinstance(items, Sequence):
        raise ConfigurationError(f"{keyword} must be a list, not a {type(items).__name__}.")
    for item in items:
        if not isinstance(item, kind):
            raise ConfigurationError(f"{keyword} takes {kind.__name__} objects, not {item!r}.")
    return list(items)


Named = TypeVar("Named", Skill, Tool)


def _by_name(agent: str, what: str, items: Sequence[Named]) -> dict[str, Named]:
    found: dict[str, Named] = {}
    for item in items:
        if found.setdefault(item.name, item) is not item:
            raise ConfigurationError(f"{agent!r} has two {what} named {item.name!r}. Rename one.")
    return found
