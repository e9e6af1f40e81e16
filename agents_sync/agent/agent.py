"""The agent and its configuration. `turn.py` has what it does with them."""

import json
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from agents_sync.agent.budget import Budget
from agents_sync.agent.delegation import Handoff, Sibling, Subagent
from agents_sync.agent.guardrails import guardrails
from agents_sync.agent.loop import Driver
from agents_sync.agent.middleware import Middleware, client_of
from agents_sync.agent.output import Output, choice_of
from agents_sync.agent.skills import Prompt, Skill, check_prompt, check_text
from agents_sync.agent.tool_calls import Toolbox
from agents_sync.agent.tools import ErrorHandler, FunctionTool, Tool, check_handler
from agents_sync.agent.turn import Speaker
from agents_sync.codec import explain
from agents_sync.compose.base import IN_contra, OUT_co
from agents_sync.compose.flow import check_flow
from agents_sync.compose.runnable import Runnable, runnables
from agents_sync.compose.signatures import Hook, fits, hook
from agents_sync.errors import ConfigurationError
from agents_sync.events import Pending
from agents_sync.model import ModelClient
from agents_sync.runtime.context import RunContext
from agents_sync.runtime.execution.scope import Scope
from agents_sync.runtime.runtime import Runtime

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
        check_text("An Agent's description", description)
        if on_error is not None:
            check_handler(on_error)
        self._prompt = prompt
        self._model = None if model is None else client_of(model)
        self._needs_query = self._model is not None
        (self._budget,) = _listed("budget", [Budget() if budget is None else budget], Budget)
        self._streaming = streaming
        self._parallel_tools = parallel_tools
        self._on_error = on_error
        self._middleware = _listed("middleware", middleware, Middleware)
        self._input_guardrails = guardrails("input", _listed("input_guardrails", input_guardrails))
        self._output_guardrails = guardrails(
            "output", _listed("output_guardrails", output_guardrails)
        )
        self._guards_input = bool(self._input_guardrails)
        self._hold_output = hold_output
        self._select = None if select_skill is None else hook("select_skill", select_skill)
        self._skills = _by_name(name, "skills", _listed("skills", skills, Skill) or [Skill(name)])
        self._tools = [FunctionTool(each) for each in _listed("tools", tools)]
        self._handoffs = _listed("handoffs", handoffs)
        self._subagents = _listed("subagents", subagents)
        self._siblings: tuple[Runnable[Any, Any], ...] = ()
        self._check()

    # Read-only: an assignment would be ignored, and a test would go on calling the real model.

    @property
    def model(self) -> ModelClient | None:
        return self._model

    @property
    def prompt(self) -> Prompt:
        return self._prompt

    @property
    def budget(self) -> Budget:
        return self._budget

    def absorb(self, *siblings: Runnable[Any, Any]) -> Self:
        """A new agent that has each sibling as a tool. Siblings called together run at once."""
        captain = copy(self)
        captain._siblings += runnables(self.name, siblings)
        for derived in ("_delegates", "_speaker"):
            vars(captain).pop(derived, None)
        captain._check()
        return captain

    def run(self, ctx: RunContext, input: IN_contra) -> OUT_co:
        return cast(OUT_co, self._speaker.answer(Scope.of(ctx), input))

    def _guard_input(self, ctx: RunContext, value: Any) -> Any:
        return self._speaker.screen(Scope.of(ctx), value)

    def _deliver(self, value: object) -> OUT_co:
        """The speaker has checked it."""
        return cast(OUT_co, value)

    def _check(self) -> None:
        """Raise every configuration error now, but those of agents that are defined later."""
        later = any(map(callable, [*self._handoffs, *self._subagents]))
        speaker = self._assemble([]) if later else self._speaker
        has_tools = self._tools or self._handoffs or self._subagents or self._siblings
        if has_tools and not any(isinstance(each, Driver) for each in speaker.skills.values()):
            raise ConfigurationError(
                f"No model can call the tools of {self.name!r}: it is all code."
            )

    def _client(self, purpose: str) -> ModelClient:
        if self._model is None:
            raise ConfigurationError(
                f"{self.name!r} needs a model, such as model='ollama:llama3.2', to {purpose}."
            )
        return self._model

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
            *[Sibling(each, self._budget) for each in self._siblings],
            *[Subagent(each, self._budget) for each in resolved(self._subagents)],
            *[Handoff(each) for each in resolved(self._handoffs)],
        ]

    @cached_property
    def _speaker(self) -> Speaker:
        return self._assemble(self._delegates)

    def _assemble(self, delegates: Sequence[Tool]) -> Speaker:
        return Speaker(
            agent=self,
            check_output=super()._deliver,
            budget=self._budget,
            middleware=self._middleware,
            input_guardrails=self._input_guardrails,
            output_guardrails=self._output_guardrails,
            hold_output=self._hold_output,
            skills={name: self._skill(skill, delegates) for name, skill in self._skills.items()},
            chooser=self._select or self._chooser(),
            handoffs=[each for each in delegates if isinstance(each, Handoff)],
        )

    def _skill(self, skill: Skill, delegates: Sequence[Tool]) -> Driver | Hook:
        if skill.implemented_by is not None:
            return hook(f"Skill {skill.name!r}", skill.implemented_by)
        tools, transform = self._tools, None
        if skill.tools is not None:
            tools = [FunctionTool(each) for each in _listed("tools", skill.tools)]
        if skill.transform_output is not None:
            transform = hook("transform_output", skill.transform_output)
        return Driver(
            skill.name,
            self._client("answer"),
            self._prompt if skill.prompt is None else skill.prompt,
            self._toolbox([*tools, *delegates]),
            Output(self._output, transform),
            self._streaming,
        )

    def _chooser(self) -> Driver | None:
        if len(self._skills) == 1:
            return None
        menu = "\n".join(f"- {skill.name}: {skill.description}" for skill in self._skills.values())
        return Driver(
            self.name,
            self._client("choose among its skills. Or pass select_skill="),
            f"Name the one skill that best serves the last request. The skills are:\n{menu}",
            self._toolbox([]),
            choice_of(list(self._skills)),
            self._streaming,
            aside=True,
        )

    def _toolbox(self, tools: Sequence[Tool]) -> Toolbox:
        by_name, limit = _by_name(self.name, "tools", tools), self._budget.max_parallel
        return Toolbox(by_name, self._middleware, self._on_error, self._parallel_tools, limit)

    @property
    def members(self) -> Sequence[Runnable[Any, Any]]:
        return [
            each.target if isinstance(each, Handoff) else each.member for each in self._delegates
        ]

    def _layout(self) -> object:
        skills = self._skills.values()
        return "Agent", sorted((each.name, each.implemented_by is not None) for each in skills)

    def _edit_faults(self, item: Pending, arguments: Any) -> list[str]:
        faults = []
        for skill in self._speaker.skills.values() if item.agent_id == self.name else ():
            tools = skill.toolbox.tools if isinstance(skill, Driver) else {}
            if tool := tools.get(item.tool_name or ""):
                try:
                    tool.arguments.parse(json.dumps(arguments))
                    faults.append("")
                except ValueError as error:
                    faults.append(explain(error))
        return faults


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
