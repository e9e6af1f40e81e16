"""The agent and its configuration. `runner.py` runs its turns."""

import json
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, cast

from agents_sync.agent.budget import Budget
from agents_sync.agent.choosing import Chooser
from agents_sync.agent.context_window.compaction import Compactor, KeepRecent, Summarize, Summarizer
from agents_sync.agent.loop import ModelLoop
from agents_sync.agent.models import Model, ModelChoice
from agents_sync.agent.output import Output, choice_of
from agents_sync.agent.retries import Fallback
from agents_sync.agent.runner import AgentRunner
from agents_sync.agent.skills import Prompt, Skill
from agents_sync.agent.tools.calls import ToolRunner
from agents_sync.agent.tools.define import ErrorHandler, FunctionTool, Tool
from agents_sync.agent.tools.delegation import Handoff, Sibling, Subagent, tool_name
from agents_sync.agent.tools.toolset import Toolbox, ToolItem, ToolLike, as_tool
from agents_sync.checks import check_handler, check_list, check_prompt, check_text
from agents_sync.codec import explain
from agents_sync.compose.runnable import IN_contra, OUT_co, Runnable, runnables
from agents_sync.compose.structure import walk
from agents_sync.compose.types import check_flow, fits
from agents_sync.errors import ConfigurationError
from agents_sync.events import Pending
from agents_sync.hooks.callbacks import Hook, guardrails, hook
from agents_sync.hooks.middleware import Middleware
from agents_sync.kernel.context import RunContext
from agents_sync.kernel.scope import Scope
from agents_sync.model import File, ModelClient
from agents_sync.runtime import Runtime

if TYPE_CHECKING:
    from typing_extensions import TypeForm


class Agent(Runnable[IN_contra, OUT_co]):
    """Turns an `input_type` into an `output_type`, with a model and tools, or with code.

    An agent is read-only and keeps no state, so any number of threads may call it.

    - `model` is a name, a client, or a function of the `RunContext` that gives one for each call.
    - `prompt` is text, or a function of the `RunContext` that is called before each model call.
    - `tools` holds functions, `Toolset`s and `WebSearch`. With `parallel_tools`, the calls of one
      reply run at once.
    - `first_tool` is one of its tools or subagents, or its name. The model must call it first.
    - `on_error(exception, call)` returns text for the model, or raises. It serves toolsets, and
      tools that have no handler of their own. `call` has `name`, `arguments` and `call_id`.
    - `select_skill(input)` names one of `skills`, and may take a `RunContext` too. Without it, the
      model chooses.
    - `streaming=False` asks for whole replies, so there are no `Token` events.
    - `allow_cut_off` lets a text answer that the token limit cut off complete the turn.
    - `hold_output=False` streams text before the output guardrails have passed it, and `True`
      holds it even if there are none.
    - `handoffs` and `subagents` may hold a function that returns an agent defined later, which
      allows cycles. `description` tells another agent's model what this one is for.
    - `compaction` limits how much of the earlier turns is sent.
    - `runtime` stores conversations, and holds the policies that all its agents share.
    """

    def __init__(
        self,
        name: str,
        *,
        model: Model | None = None,
        prompt: Prompt = "",
        tools: Sequence[ToolLike] = (),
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
        hold_output: bool | None = None,
        handoffs: Sequence["Agent[Any, Any] | Callable[[], Agent[Any, Any]]"] = (),
        subagents: Sequence[Runnable[Any, Any] | Callable[[], Runnable[Any, Any]]] = (),
        description: str = "",
        runtime: Runtime | None = None,
        compaction: KeepRecent | Summarize | None = None,
        allow_cut_off: bool = False,
        first_tool: str | Callable[..., Any] | Runnable[Any, Any] | None = None,
    ) -> None:
        #: The arguments, for `replace`. A list is copied, since its owner may change it.
        self._arguments: dict[str, Any] = {
            keyword: tuple(value) if isinstance(value, list) else value
            for keyword, value in locals().items()
            if keyword not in ("self", "__class__")
        }
        super().__init__(
            name,
            input_type=input_type,
            output_type=output_type,
            description=description,
            runtime=runtime,
        )
        check_prompt(prompt)
        check_text("An Agent's description", description)
        check_handler(on_error)
        self._prompt = prompt
        self._model = None if model is None else ModelChoice(name, model, self._identity)
        self._needs_query = self._model is not None
        (self._budget,) = check_list("budget", [Budget() if budget is None else budget], Budget)
        self._streaming = streaming
        self._allow_cut_off = allow_cut_off
        self._parallel_tools = parallel_tools
        self._on_error = on_error
        self._middleware = check_list("middleware", middleware, Middleware)
        self._input_guardrails = guardrails(
            "input", check_list("input_guardrails", input_guardrails)
        )
        self._output_guardrails = guardrails(
            "output", check_list("output_guardrails", output_guardrails)
        )
        self._guards_input = bool(self._input_guardrails)
        self._hold_output = bool(self._output_guardrails) if hold_output is None else hold_output
        self._select = None if select_skill is None else hook("select_skill", select_skill)
        self._skills = _by_name(name, check_list("skills", skills, Skill) or [Skill(name)])
        self._tools = _tools(tools)
        self._first_tool = _name_of(first_tool)
        self._handoffs = check_list("handoffs", handoffs)
        self._subagents = check_list("subagents", subagents)
        self._compactor = self._compactor_for(compaction)
        self._siblings: tuple[Runnable[Any, Any], ...] = ()
        self._check()

    # These are read-only. An assignment would have no effect, and a test would call the real model.

    @property
    def model(self) -> ModelClient | None:
        """Its client. `None` if it has no model, or if a function chooses one for each call."""
        return self._model.fixed if self._model else None

    @property
    def prompt(self) -> Prompt:
        """The `prompt=` that it was given: text, or a function of the `RunContext`."""
        return self._prompt

    @property
    def budget(self) -> Budget:
        """The limits on each of its turns."""
        return self._budget

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """An agent never changes, so its copy shares its tools too."""
        return copy(self)

    def absorb(self, *siblings: Runnable[Any, Any]) -> Self:
        """A new agent that has each sibling as a tool. Siblings called together run at once."""
        agent = self._unassembled_copy()
        agent._siblings += runnables(self.name, siblings)
        agent._check()
        return agent

    def replace(self, **changes: Any) -> "Agent[Any, Any]":
        """A new agent with these of `Agent`'s arguments changed, as in `replace(prompt=...)`.

        It shares this one's client, unless `model` is changed. It is an agent of its own, so an
        `override` of this one does not reach it.
        """
        agent, arguments = self._unassembled_copy(), self._arguments
        kept: dict[str, Any] = {"model": self.model or arguments["model"], "runtime": self._runtime}
        Agent.__init__(agent, **arguments | kept | changes)
        return agent.absorb(*self._siblings) if self._siblings else agent

    def _unassembled_copy(self) -> Self:
        agent = copy(self)
        for derived in ("_delegates", "_runner", "_reads_steers"):
            vars(agent).pop(derived, None)
        return agent

    def run(self, ctx: RunContext, input: IN_contra) -> OUT_co:
        return cast(OUT_co, self._runner.answer(Scope.of(ctx), input))

    def _guard_input(self, ctx: RunContext, value: Any) -> Any:
        return self._runner.guard_input(Scope.of(ctx), value)

    def _check_file(self, file: File) -> None:
        if self._model:
            self._model.check_file(file)

    def _deliver(self, value: object) -> OUT_co:
        """Return the output unchanged, since the runner has already checked it."""
        return cast(OUT_co, value)

    def _check(self) -> None:
        """Raise configuration errors now. If a delegate is defined later, check those on use."""
        later = any(map(callable, [*self._handoffs, *self._subagents]))
        runner = self._assemble([]) if later else self._runner
        has_tools = self._tools or self._handoffs or self._subagents or self._siblings
        if has_tools and not any(isinstance(each, ModelLoop) for each in runner.skills.values()):
            raise ConfigurationError(
                f"No model can call the tools of {self.name!r}: it is all code."
            )

    def _compactor_for(self, policy: object) -> Compactor:
        if policy is None:
            return Compactor()
        if not isinstance(policy, KeepRecent | Summarize) or self._model is None:
            raise ConfigurationError(
                "compaction is KeepRecent(max_tokens) or Summarize(max_tokens), on an agent that "
                f"has a model. {self.name!r} was given {policy!r}."
            )
        if isinstance(policy, KeepRecent):
            return Compactor(policy.max_tokens)
        model = (
            self._model
            if policy.model is None
            else ModelChoice(self.name, policy.model, self._identity)
        )
        summarizer = Summarizer(model, self._middleware, self._streaming)
        return Compactor(policy.max_tokens, summarizer, self._unique_name)

    def _unique_name(self, scope: Scope) -> str:
        """Its name, with a number if other agents of that name come before it in the run."""
        everyone = walk(cast("Runnable[Any, Any]", scope.outermost))
        agents = [each for each in everyone if isinstance(each, Agent)]
        identities = [each._identity for each in [*agents, self] if each.name == self.name]
        earlier = identities.index(self._identity)
        return f"{self.name} #{earlier + 1}" if earlier else self.name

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
    def _runner(self) -> AgentRunner:
        runner = self._assemble(self._delegates)
        loops = [each for each in runner.skills.values() if isinstance(each, ModelLoop)]
        if self._first_tool and not any(each.first_tool for each in loops):
            raise ConfigurationError(
                f"first_tool is {self._first_tool!r}, but {self.name!r} has no such tool. "
                "Add it to tools=."
            )
        return runner

    def _assemble(self, delegates: Sequence[Tool]) -> AgentRunner:
        return AgentRunner(
            agent=self,
            budget=self._budget,
            middleware=self._middleware,
            input_guardrails=self._input_guardrails,
            output_guardrails=self._output_guardrails,
            hold_output=self._hold_output,
            unique_name=self._unique_name,
            skills={name: self._skill(skill, delegates) for name, skill in self._skills.items()},
            chooser=self._chooser(),
            handoffs={h: partial(_runner_of, h) for h in delegates if isinstance(h, Handoff)},
        )

    def _skill(self, skill: Skill, delegates: Sequence[Tool]) -> ModelLoop | Hook:
        if skill.implemented_by is not None:
            return hook(f"Skill {skill.name!r}", skill.implemented_by)
        tools = self._tools if skill.tools is None else _tools(skill.tools)
        transform = skill.transform_output and hook("transform_output", skill.transform_output)
        prompt = self._prompt if skill.prompt is None else skill.prompt
        output = Output(self._output, transform)
        loop = self._loop("answer", skill.name, prompt, [*tools, *delegates], output)
        toolbox, first = loop.tools.toolbox, self._first_tool
        if toolbox.web_search:
            loop.model.check_web_search()
            for each in self._middleware:
                if isinstance(each, Fallback):
                    each._check_web_search()
        # A skill that has tools of its own begins with this one only if it is among them.
        if first and (toolbox.may_have(first) if skill.tools is None else first in toolbox.fixed):
            return replace(loop, first_tool=first)
        return loop

    def _chooser(self) -> Chooser | None:
        if self._select:
            return Chooser(self._skills, self._select)
        if len(self._skills) == 1:
            return None
        menu = "\n".join(f"- {skill.name}: {skill.description}" for skill in self._skills.values())
        prompt = f"Name the one skill that best serves the last request. The skills are:\n{menu}"
        purpose = "choose among its skills. Or pass select_skill="
        loop = self._loop(purpose, self.name, prompt, [], choice_of(list(self._skills)))
        return Chooser(self._skills, replace(loop, internal=True))

    def _loop(
        self,
        purpose: str,
        name: str,
        prompt: Prompt,
        tools: Sequence[ToolItem],
        output: Output,
    ) -> ModelLoop:
        if self._model is None:
            raise ConfigurationError(
                f"{self.name!r} needs a model, such as model='ollama:llama3.2', to {purpose}."
            )
        return ModelLoop(
            name=name,
            model=self._model,
            compactor=self._compactor,
            prompt=prompt,
            tools=ToolRunner(
                toolbox=Toolbox(self.name, tools, self._on_error),
                middleware=self._middleware,
                parallel=self._parallel_tools,
                max_parallel=self._budget.max_parallel,
            ),
            middleware=self._middleware,
            output=output,
            max_retries=self._budget.max_output_retries,
            streaming=self._streaming,
            allow_cut_off=self._allow_cut_off,
        )

    @cached_property
    def _reads_steers(self) -> bool:
        return all(skill.implemented_by is None for skill in self._skills.values())

    @property
    def members(self) -> Sequence[Runnable[Any, Any]]:
        return [
            each.target if isinstance(each, Handoff) else each.member for each in self._delegates
        ]

    def _layout(self) -> object:
        skills = self._skills.values()
        return "Agent", sorted((each.name, each.implemented_by is not None) for each in skills)

    def _fixed_prompts(self) -> Sequence[str | None]:
        prompts = [self._prompt, *[skill.prompt for skill in self._skills.values()]]
        return [each if isinstance(each, str) else None for each in prompts]

    def _fixed_model(self) -> str | None:
        client = self._model and self._model._known()
        return f"{client.provider}:{client.model}" if client else None

    def _tools_for(self, item: Pending) -> list[Tool]:
        """Its tools that `item` may be a call of. A toolset's tools are unknown outside a run."""
        skills = self._runner.skills.values() if item.agent_id == self.name else ()
        fixed = [each.tools.toolbox.fixed for each in skills if isinstance(each, ModelLoop)]
        return [tool for tools in fixed if (tool := tools.get(item.tool_name or ""))]

    def _edit_faults(self, item: Pending, arguments: Any) -> list[str]:
        faults = []
        for tool in self._tools_for(item):
            try:
                tool.arguments.parse(json.dumps(arguments))
                faults.append("")
            except ValueError as error:
                faults.append(explain(error))
        return faults


def streams_only_its_answer(runnable: Runnable[Any, Any]) -> bool:
    """Whether it is a plain `Agent`, all of whose tokens are sure to be part of its answer."""
    return type(runnable) is Agent and runnable._runner.streams_only_its_answer


def _name_of(tool: str | Callable[..., Any] | Runnable[Any, Any] | None) -> str | None:
    if tool is None or (isinstance(tool, str) and tool):
        return tool
    if isinstance(tool, Runnable):
        return tool_name(tool.name)
    if not callable(tool):
        raise ConfigurationError(
            f"first_tool is a function among tools=, a subagent, or a name; not {tool!r}."
        )
    return FunctionTool(tool).name


def _tools(items: Sequence[ToolLike]) -> list[ToolItem]:
    return list(map(as_tool, check_list("tools", items)))


def _runner_of(handoff: Handoff) -> AgentRunner:
    return cast("Agent[Any, Any]", handoff.target)._runner


def _by_name(agent: str, skills: Sequence[Skill]) -> dict[str, Skill]:
    found: dict[str, Skill] = {}
    for skill in skills:
        if found.setdefault(skill.name, skill) is not skill:
            raise ConfigurationError(f"{agent!r} has two skills named {skill.name!r}. Rename one.")
    return found
