from enum import Enum

import pytest

from agents_sync import (
    Agent,
    Branch,
    ConfigurationError,
    Forum,
    Graph,
    Loop,
    Parallel,
    Pipeline,
    ThreadStateError,
)
from agents_sync.testing import ScriptedModel
from support import ROOT, run_python
from tests.compose.parts import code, says, suspend

a, b, c, d = map(code, "abcd")


class Opaque:
    """Its repr has its address."""

    def __init__(self, number):
        self.number = number


class Size(Enum):
    S = Opaque(1)
    L = Opaque(2)


def ring(*names):
    agents = []
    for index, name in enumerate(names, 1):
        following = lambda index=index: agents[index % len(agents)]  # noqa: E731
        agents.append(Agent(name, model=ScriptedModel(), handoffs=[following]))
    return agents[0]


def branch(gives, *keys):
    return Branch(code("s", gives=gives), dict.fromkeys(keys, a), pass_input=True)


def flow(edges, **options):
    return Graph(str, {"x": a, "y": a, "z": a}, edges, **options)


def structures():
    return [
        a,
        b,
        says("a"),
        a | b,
        b | a,
        a | b | c,
        a | (b | c),
        Pipeline(a, b, name="p"),
        Parallel(a, b, name="p"),
        Forum([a], b, name="p"),
        a.wrap(b),
        Loop(a, str),
        Parallel(a | b, c | d),
        Parallel(c | d, a | b),
        Parallel(a | b, a | b, c | d),
        Parallel(a | b, c | d, c | d),
        Parallel(Loop(Loop(Loop(a, str), str), str), Loop(Loop(Loop(b, str), str), str)),
        Parallel(Loop(Loop(Loop(b, str), str), str), Loop(Loop(Loop(a, str), str), str)),
        branch(Size, Size.S, Size.L),
        branch(Size, Size.L, Size.S),
        branch(list[int] | list[str], list[int], list[str]),
        branch(list[int] | list[str], list[str], list[int]),
        flow({"x": "y", "y": "z"}),
        flow({"x": "z", "z": "y"}),
        flow({"x": {"y", "z"}}),
        flow({"x": {"y", "z"}}, defer="y"),
        flow({"x": lambda state: None}),
        flow({"x": lambda state: None}, start=["x", "y"]),
        ring("a", "b"),
        ring("a", "b", "c"),
        ring("a", "c", "b"),
    ]


def shapes():
    return [each._shape() for each in structures()]


def test_every_change_of_structure_changes_the_shape():
    assert len(set(shapes())) == len(structures())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (a | b, Pipeline(a, b)),
        (Parallel(a, a), Parallel(a, code("a"))),
        (ring("a", "b"), ring("a", "b", "a", "b")),
        (says("a"), says("a", prompt="New.", tools=[shapes])),
        (Loop(a, str), Loop(a, repr, max_iterations=99)),
        (branch(int | str, int | str), branch(int | str, str | int)),
    ],
)
def test_what_a_replay_can_bear_does_not_change_it(one, other):
    assert one._shape() == other._shape()


def test_the_shape_is_the_same_in_another_process():
    program = "from tests.compose.test_structure import shapes; print(*shapes())"
    done = run_python(program, cwd=ROOT, env={"PYTHONHASHSEED": "7"})
    assert done.stdout.split() == shapes()


def test_the_shapes_that_stored_threads_hold_do_not_change():
    assert Parallel(*structures())._shape() == "bda1ee7d65700f8b"


def test_swapped_members_of_one_name_are_refused_and_the_old_code_still_resumes(runtime):
    ask = code("ask", lambda text, ctx: ctx.ask("?"))
    old = Parallel(a | ask, code("up", str.upper) | b, runtime=runtime)
    answers = suspend(old, "q")
    with pytest.raises(ThreadStateError, match="structure has changed"):
        Parallel(*reversed(old.members), runtime=runtime).resume("t", answers)
    assert old.resume("t", answers) == ("yes", "Q")


def test_agents_that_make_agents_without_end_are_refused():
    def make():
        return Agent("again", model=ScriptedModel(), subagents=[make])

    with pytest.raises(ConfigurationError, match="must return an agent that exists"):
        make().invoke("q")
