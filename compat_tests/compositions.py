"""Every operator as a function from text to text, each beside what it is designed to do.

A `Plan` is a tree of operators. `plan.build(world)` makes the real thing. `plan.expect(...)` works
out its output and events without the library: a list is events in order, a `Together` is strands
that may interleave.
"""

import random
import re
import threading
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from agents_sync import (
    Agent,
    Branch,
    Discussion,
    Forum,
    Graph,
    Loop,
    Parallel,
    Pipeline,
    Runnable,
    Skill,
    Usage,
    tool,
)
from agents_sync.testing import ScriptedModel, call

USAGE = Usage(input_tokens=3, output_tokens=2)


def mix(*texts):
    """A short text that depends on all of `texts`, and keeps the marks that loops put in them."""
    whole = "|".join(texts)
    return f"{zlib.crc32(whole.encode()):08x}" + "".join(sorted(set(re.findall(r"<\d>", whole))))


class InjectedError(Exception):
    pass


class World:
    """Sees every task that starts, and can fail one, gate the tools, or replace leaves' models."""

    def __init__(self, *, fail_at=None, gated=False, leaf_model=None):
        self.fail_at = fail_at
        self.gated = gated
        self.leaf_model = leaf_model
        self.steps = Counter()
        self._lock = threading.Lock()

    def step(self, kind, *texts):
        with self._lock:
            if (kind, *texts) == self.fail_at:
                self.fail_at = None
                raise InjectedError(kind)
            self.steps[kind, *texts] += 1
        return mix(*texts)

    def model(self, calls):
        """Makes `calls(query)`, then answers from its prompt and their results."""

        def reply(request):
            query = next(m.text for m in reversed(request.messages) if m.role == "user")
            results = [
                part.content
                for message in request.messages
                if message.role == "tool"
                for part in message.content
                if not part.name.startswith("transfer_to_")
            ]
            answer = self.step("model", request.system, query, *results)
            return [answer[:4], answer[4:]] if results else calls(query)

        return ScriptedModel(reply, usage=USAGE)


class Seen(NamedTuple):
    """An event, as far as the contract goes."""

    kind: str
    agent_id: str
    path: tuple
    detail: str = ""
    inside: tuple = ()  # the subagents whose Nested wrap it, outermost first


class Together(tuple):
    pass


@dataclass(frozen=True)
class At:
    name: str = "root"
    path: tuple = ()
    prompt: str | None = None
    inside: tuple = ()

    def member(self, position, name="twin"):
        return replace(self, name=name, path=(*self.path, str(position)))

    def live(self, kind, detail=""):
        return Seen(kind, self.name, self.path, detail, self.inside)

    def durable(self, kind, detail=""):
        return Seen(kind, self.name, self.path, detail)

    def skill(self, name, *within):
        return [self.live("SkillStarted", name), *within, self.live("SkillCompleted", name)]

    def model_call(self, tokens=0):
        said = [self.live("Token")] * tokens
        return [self.live("ModelCallStarted"), *said, self.durable("ModelCallCompleted")]


@dataclass(frozen=True)
class Plan:
    """Members share the name "twin" wherever they may, so that only their paths differ."""

    a: "Plan | None" = None
    b: "Plan | None" = None

    def __str__(self):
        name = type(self).__name__.removesuffix("Plan").lower()
        return f"{name}({self.a},{self.b})" if self.a else name

    @property
    def height(self):
        return 1 + max(self.a.height, self.b.height) if self.a else 0

    def both(self, world):
        return self.a.build(world, "twin"), self.b.build(world, "twin")

    def expect_both(self, at, text):
        one, first = self.a.expect(at.member(0), text)
        two, second = self.b.expect(at.member(1), text)
        return one, two, Together([first, second])


class AgentPlan(Plan):
    def build(self, world, name):
        @tool(needs_approval=world.gated)
        def work(text: str) -> str:
            return world.step("tool", text)

        model = world.leaf_model or world.model(lambda query: [call("work", text=query)])
        return Agent(name, model=model, prompt="own", tools=[work])

    def expect(self, at, text):
        used = at.durable("ToolExecuted", "work")
        events = at.skill(at.name, at.model_call(), used, at.model_call(tokens=2))
        return mix(at.prompt or "own", text, mix(text)), events


def code(name, function, **types):
    return Agent(name, skills=[Skill("code", implemented_by=function)], **types)


class PipelinePlan(Plan):
    def build(self, world, name):
        return Pipeline(*self.both(world), name=name)

    def expect(self, at, text):
        middle, first = self.a.expect(at.member(0), text)
        output, second = self.b.expect(at.member(1), middle)
        return output, at.skill(at.name, first, second)


def side(digest):
    return "ab"[int(digest[0], 16) % 2]


class BranchPlan(Plan):
    def build(self, world, name):
        source = code(
            name, lambda text: side(world.step("source", text)), output_type=Literal["a", "b"]
        )
        return Branch(source, dict(zip("ab", self.both(world), strict=True)), pass_input=True)

    def expect(self, at, text):
        output, route = getattr(self, side(mix(text))).expect(at.member(1), text)
        return output, [at.member(0, at.name).skill("code"), at.skill("branch", route)]


class WrapPlan(Plan):
    def build(self, world, name):
        return self.a.build(world, "twin").wrap(self.b.build(world, name))

    def expect(self, at, text):
        prompt, teacher = self.a.expect(at.member(0), text)
        output, student = self.b.expect(replace(at.member(1, at.name), prompt=prompt), text)
        return output, [teacher, student]


class ParallelPlan(Plan):
    def build(self, world, name):
        join = code("join", lambda pair: world.step("join", *pair), input_type=tuple[str, str])
        return Pipeline(Parallel(*self.both(world)), join, name=name)

    def expect(self, at, text):
        one, two, members = self.expect_both(at.member(0), text)
        return mix(one, two), at.skill(at.name, members, at.member(1, "join").skill("code"))


class ForumPlan(Plan):
    def build(self, world, name):
        return Forum(self.both(world), AgentPlan().build(world, "captain"), name=name)

    def expect(self, at, text):
        one, two, members = self.expect_both(at, text)
        brief = str(Discussion(text, (("twin", one), ("twin", two))))
        output, captain = AgentPlan().expect(at.member(2, "captain"), brief)
        return output, [members, captain]


class LoopPlan(Plan):
    def again(self, output):
        mark = f"<{self.height}>"
        return None if mark in output else output + mark

    def build(self, world, name):
        def next_input(output):
            world.step("next", output)
            return self.again(output)

        return Loop(self.a.build(world, "twin"), next_input, name=name)

    def expect(self, at, text):
        rounds = []
        while text is not None:
            output, events = self.a.expect(at.member(len(rounds)), text)
            rounds.append(events)
            text = self.again(output)
        return output, rounds


class AbsorbPlan(Plan):
    hidden = False

    def build(self, world, name):
        model = world.model(lambda query: [call("left", task=query), call("right", task=query)])
        members = [self.a.build(world, "left"), self.b.build(world, "right")]
        if self.hidden:
            return Agent(name, model=model, prompt="lead", subagents=members)
        return Agent(name, model=model, prompt="lead").absorb(*members)

    def expect(self, at, text):
        reports, strands = [], []
        for index, (name, plan) in enumerate([("left", self.a), ("right", self.b)]):
            inside = (*at.inside, name) if self.hidden else at.inside
            child = At(name, (*at.path, f"tool-0-{index}", "0"), None, inside)
            report, events = plan.expect(child, text)
            if self.hidden:
                events = [at.live("SubagentStarted", name), events]
                events.append(at.durable("SubagentEnded", name))
            reports.append(report)
            strands.append([events, at.durable("ToolExecuted", name)])
        events = at.skill(at.name, at.model_call(), Together(strands), at.model_call(tokens=2))
        return mix(at.prompt or "lead", text, *reports), events


class SubagentsPlan(AbsorbPlan):
    hidden = True


class HandoffPlan(Plan):
    """Only an agent can take a handoff, so the members are the target's."""

    def build(self, world, name):
        target = AbsorbPlan(self.a, self.b).build(world, "target")
        model = world.model(lambda query: [call("transfer_to_target")])
        return Agent(name, model=model, prompt="triage", handoffs=[target])

    def expect(self, at, text):
        following = replace(at.member(0, "target"), prompt=None)
        output, target = AbsorbPlan(self.a, self.b).expect(following, text)
        passed = [at.durable("ToolExecuted", "transfer_to_target"), at.durable("HandedOff")]
        return output, [at.skill(at.name, at.model_call(), passed), target]


class GraphPlan(Plan):
    def build(self, world, name):
        def note(state, ctx):
            ctx.progress("test.noting", 1, {})
            ctx.emit("test.noted", 1, {})
            return world.step("node", state)

        def stop(state):
            world.step("route", state)

        a, b = self.both(world)
        return Graph(
            str,
            {"a": a, "b": b, "note": note},
            {"a": "note", "b": "note", "note": stop},
            start=["a", "b"],
            join=lambda before, results: world.step("join", *results),
            name=name,
        )

    def expect(self, at, text):
        one, two, members = self.expect_both(at, text)
        node = at.member(2, at.name)
        noted = node.skill("note", node.live("UserProgress"), node.durable("UserEvent"))
        return mix(mix(one, two)), [members, noted]


class Own(Runnable):
    """A user's operator."""

    def __init__(self, name, world, members):
        super().__init__(name, members=members)
        self.world = world

    def run(self, ctx, input):
        with ctx.skill("own"):
            salted = ctx.task("salt", lambda task: self.world.step("salt", input), str)
            return mix(*ctx.run_all([(member, salted) for member in self.members]))


class OwnPlan(Plan):
    def build(self, world, name):
        return Own(name, world, self.both(world))

    def expect(self, at, text):
        one, two, members = self.expect_both(at, mix(text))
        return mix(one, two), at.skill("own", members)


OPERATORS = [
    PipelinePlan,
    BranchPlan,
    WrapPlan,
    ParallelPlan,
    ForumPlan,
    LoopPlan,
    AbsorbPlan,
    HandoffPlan,
    SubagentsPlan,
    GraphPlan,
    OwnPlan,
]


def nesting(seed):
    """Three operators deep. The seeds take turns at the outermost."""
    chance = random.Random(seed)

    def grow(depth):
        if not depth:
            return AgentPlan()
        return chance.choice(OPERATORS)(grow(depth - 1), grow(depth - 1))

    return OPERATORS[seed % len(OPERATORS)](grow(2), grow(2))


def flatten(trace):
    return (
        [trace] if isinstance(trace, Seen) else [seen for part in trace for seen in flatten(part)]
    )


def first_wave(trace):
    """How many leaves are at work at once, if none of them gets to finish."""
    if isinstance(trace, Seen):
        return int(trace.detail == "work")
    widths = map(first_wave, trace)
    return sum(widths) if isinstance(trace, Together) else next(filter(None, widths), 0)
