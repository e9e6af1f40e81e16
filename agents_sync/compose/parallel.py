"""Run several members at once: `Parallel`, and `Forum`, which then has a captain decide."""

from collections.abc import Sequence
from types import GenericAlias
from typing import Any, TypeVar, cast, overload

from agents_sync.checks import check_container
from agents_sync.codec import to_text
from agents_sync.compose.runnable import IN_contra, OUT_co, Runnable, output_is_checked, runnables
from agents_sync.compose.types import check_flow, common_input
from agents_sync.errors import ConfigurationError
from agents_sync.frozen import frozen
from agents_sync.kernel.context import RunContext
from agents_sync.runtime import Runtime

IN = TypeVar("IN")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")


class Parallel(Runnable[IN_contra, OUT_co]):
    """Every member gets a copy of the input. The output is a tuple of theirs, in declared order."""

    @overload
    def __init__(
        self: "Parallel[IN, tuple[A, B]]",
        a: Runnable[IN, A],
        b: Runnable[IN, B],
        /,
        *,
        name: str = ...,
        description: str = ...,
        runtime: Runtime | None = ...,
    ) -> None: ...

    @overload
    def __init__(
        self: "Parallel[IN, tuple[A, B, C]]",
        a: Runnable[IN, A],
        b: Runnable[IN, B],
        c: Runnable[IN, C],
        /,
        *,
        name: str = ...,
        description: str = ...,
        runtime: Runtime | None = ...,
    ) -> None: ...

    @overload
    def __init__(
        self: "Parallel[IN, tuple[A, ...]]",
        *members: Runnable[IN, A],
        name: str = ...,
        description: str = ...,
        runtime: Runtime | None = ...,
    ) -> None: ...

    def __init__(
        self,
        *members: Runnable[Any, Any],
        name: str = "parallel",
        description: str = "",
        runtime: Runtime | None = None,
    ) -> None:
        if not runnables(name, members):
            raise ConfigurationError("A Parallel needs at least one member.")
        outputs: Any = GenericAlias(tuple, tuple(member.output_type for member in members))
        super().__init__(
            name,
            input_type=common_input(members),
            output_type=outputs,
            members=members,
            description=description,
            runtime=runtime,
        )

    @output_is_checked
    def run(self, ctx: RunContext, input: IN_contra) -> OUT_co:
        outputs = ctx.run_all([(member, input) for member in self.members], history=True)
        return cast(OUT_co, tuple(outputs))


@frozen()
class Discussion:
    """A forum's input, and each member's name and output. `str()` is what a model reads."""

    input: Any
    contributions: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        said = [f"Contribution from {name}:\n{to_text(text)}" for name, text in self.contributions]
        return "\n\n".join([to_text(self.input), *said])


class Forum(Runnable[IN_contra, OUT_co]):
    """Runs the members at once, and then the captain, which takes a `Discussion` or its text."""

    def __init__(
        self,
        members: Sequence[Runnable[IN_contra, Any]],
        captain: Runnable[str, OUT_co] | Runnable[Discussion, OUT_co],
        *,
        name: str = "forum",
        description: str = "",
        runtime: Runtime | None = None,
    ) -> None:
        check_container("members", members, list)
        everyone = runnables(name, [*members, captain])
        if len(everyone) < 2:
            raise ConfigurationError("A Forum needs at least one member beside its captain.")
        if captain.input_type is not str:
            check_flow(name, Discussion, captain)
        super().__init__(
            name,
            input_type=common_input(everyone[:-1]),
            output_type=captain.output_type,
            members=everyone,
            description=description,
            runtime=runtime,
        )

    @output_is_checked
    def run(self, ctx: RunContext, input: IN_contra) -> OUT_co:
        *members, captain = self.members
        outputs = ctx.run_all([(member, input) for member in members], history=True)
        discussion = Discussion(input, tuple(zip([m.name for m in members], outputs, strict=True)))
        brief = str(discussion) if captain.input_type is str else discussion
        return cast(OUT_co, ctx.run(captain, brief, history=True, answers=True))
