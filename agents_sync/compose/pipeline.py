"""Run one member after another: `Pipeline` passes on an output, and `Wrap` a prompt."""

from itertools import pairwise
from typing import Any, TypeVar, cast, overload

from agents_sync.checks import own_copy
from agents_sync.compose.runnable import IN_contra, OUT_co, Runnable, output_is_checked, runnables
from agents_sync.compose.types import check_flow, common_input, fits
from agents_sync.errors import ConfigurationError
from agents_sync.kernel.context import RunContext
from agents_sync.kernel.scope import Scope
from agents_sync.model import File
from agents_sync.runtime import Runtime

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")

_Step = Runnable[Any, Any]
_Many = tuple[_Step, _Step, _Step, _Step, _Step, *tuple[_Step, ...]]


class Pipeline(Runnable[IN_contra, OUT_co]):
    """Each step's output is the next one's input. `a | b | c` makes one.

    A type checker follows up to four steps here, and any number joined by `|`.
    """

    _is_joined = False

    @overload
    def __init__(
        self,
        a: Runnable[IN_contra, A],
        b: Runnable[A, OUT_co],
        /,
        *,
        name: str = ...,
        description: str = ...,
        runtime: Runtime | None = ...,
    ) -> None: ...

    @overload
    def __init__(
        self,
        a: Runnable[IN_contra, A],
        b: Runnable[A, B],
        c: Runnable[B, OUT_co],
        /,
        *,
        name: str = ...,
        description: str = ...,
        runtime: Runtime | None = ...,
    ) -> None: ...

    @overload
    def __init__(
        self,
        a: Runnable[IN_contra, A],
        b: Runnable[A, B],
        c: Runnable[B, C],
        d: Runnable[C, OUT_co],
        /,
        *,
        name: str = ...,
        description: str = ...,
        runtime: Runtime | None = ...,
    ) -> None: ...

    @overload
    def __init__(
        self: "Pipeline[Any, Any]",
        *steps: *_Many,
        name: str = ...,
        description: str = ...,
        runtime: Runtime | None = ...,
    ) -> None: ...

    @overload
    def __init__(
        self,
        a: Runnable[IN_contra, OUT_co],
        /,
        *,
        name: str = ...,
        description: str = ...,
        runtime: Runtime | None = ...,
    ) -> None: ...

    def __init__(
        self,
        *steps: Any,
        name: str = "pipeline",
        description: str = "",
        runtime: Runtime | None = None,
    ) -> None:
        if not runnables(name, steps):
            raise ConfigurationError("A Pipeline needs at least one step.")
        for step, following in pairwise(steps):
            check_flow(step.name, step.output_type, following)
        super().__init__(
            name,
            input_type=steps[0].input_type,
            output_type=steps[-1].output_type,
            members=steps,
            description=description,
            runtime=runtime,
        )

    @output_is_checked
    def run(self, ctx: RunContext, input: IN_contra) -> OUT_co:
        value: Any = input
        last = len(self.members) - 1
        with ctx.skill(self.name):
            for index, step in enumerate(self.members):
                value = ctx.run(step, value, history=index == 0, answers=index == last)
        return cast(OUT_co, value)

    @property
    def _reads_steers(self) -> bool:
        return self.members[-1]._reads_steers

    def _check_file(self, file: File) -> None:
        self.members[0]._check_file(file)

    def _layout(self) -> object:
        return "Pipeline"


def joined(first: _Step, second: _Step) -> Pipeline[Any, Any]:
    """What `first | second` makes. `a | b | c` has three steps, but a `Pipeline(...)` stays one."""
    steps = first.members if isinstance(first, Pipeline) and first._is_joined else [first]
    pipeline: Pipeline[Any, Any] = Pipeline(*steps, second, runtime=first._runtime)
    pipeline._is_joined = True
    return pipeline


class Wrap(Runnable[IN_contra, OUT_co]):
    """What `teacher.wrap(student)` makes. It has the student's name."""

    def __init__(
        self, teacher: Runnable[IN_contra, str], student: Runnable[IN_contra, OUT_co]
    ) -> None:
        members = runnables(teacher.name, [teacher, student])
        if not fits(teacher.output_type, str):
            raise ConfigurationError(
                f"{teacher.name!r} gives {teacher._output.name}, but the prompt for "
                f"{student.name!r} must be str. Change the teacher's output_type."
            )
        super().__init__(
            student.name,
            input_type=common_input(members),
            output_type=student.output_type,
            members=members,
            description=student.description,
        )

    @output_is_checked
    def run(self, ctx: RunContext, input: IN_contra) -> OUT_co:
        teacher, student = self.members
        scope = Scope.of(ctx).child(teacher.name, history=True)
        scope.writes_prompt = True
        prompt = scope.enter(teacher, own_copy(input))
        return cast(OUT_co, ctx.run(student, input, history=True, prompt=prompt, answers=True))
