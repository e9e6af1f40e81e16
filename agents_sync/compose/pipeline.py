"""One after another."""

from itertools import pairwise
from typing import Any, TypeVar, cast, overload

from agents_sync.compose.checks import check_flow
from agents_sync.compose.runnable import IN_contra, OUT_co, Runnable, runnables
from agents_sync.errors import ConfigurationError
from agents_sync.runtime.context import RunContext
from agents_sync.runtime.runtime import Runtime

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")

_Step = Runnable[Any, Any]
_Many = tuple[_Step, _Step, _Step, _Step, _Step, *tuple[_Step, ...]]


class Pipeline(Runnable[IN_contra, OUT_co]):
    """Each step's output is the next one's input. `a | b | c` makes one.

    A type checker follows up to four steps here, and any number joined by `|`.
    """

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

    def run(self, ctx: RunContext, input: IN_contra) -> OUT_co:
        value: Any = input
        with ctx.skill(self.name):
            for index, step in enumerate(self.members):
                value = ctx.run(step, value, history=index == 0)
        return cast(OUT_co, value)

    def _layout(self) -> object:
        return "Pipeline"


class Chain(Pipeline[Any, Any]):
    """What `|` makes, and a further `|` lengthens. A pipeline that was spelt out stays one step."""
