"""`Runnable`, and the two operators that its own methods build: `Pipeline` and `Wrap`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from copy import copy, deepcopy
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast, overload

from agents_sync.checks import check_name
from agents_sync.codec import codec_for
from agents_sync.compose.base import BaseRunnable, IN_contra, OUT_co, output_is_checked
from agents_sync.compose.flow import check_flow, common_input
from agents_sync.compose.overrides import Override, overriding, overriding_store
from agents_sync.compose.structure import walk
from agents_sync.compose.subtypes import fits
from agents_sync.errors import ConfigurationError
from agents_sync.hooks.middleware import client_of
from agents_sync.kernel.context import RunContext
from agents_sync.kernel.scope import Scope
from agents_sync.model import File, ModelClient
from agents_sync.runtime import Runtime

if TYPE_CHECKING:
    from typing_extensions import TypeForm

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
NEXT = TypeVar("NEXT")


class Runnable(BaseRunnable[IN_contra, OUT_co]):
    """An agent, operator or graph. It keeps no state, so it serves any number of threads at once.

    To write one, call `__init__` and define `run`.
    """

    def __init__(
        self,
        name: str,
        *,
        input_type: "TypeForm[IN_contra]" = str,  # type: ignore[assignment]
        output_type: "TypeForm[OUT_co]" = str,  # type: ignore[assignment]
        members: Sequence["Runnable[Any, Any]"] = (),
        description: str = "",
        runtime: Runtime | None = None,
    ) -> None:
        self.name = check_name(f"A {type(self).__name__}", name)
        self.description = description
        self._input = codec_for(input_type)
        self._output = codec_for(output_type)
        self._members = runnables(self.name, members)
        self._runtime = _checked_runtime(runtime)
        self._identity = object()

    @property
    def members(self) -> Sequence["Runnable[Any, Any]"]:
        """The runnables that this one may run."""
        return self._members

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the types, clients and runtime, which never change."""
        memo.update({id(each): each for each in (self._input, self._output, self._identity)})
        other = memo[id(self)] = copy(self)
        vars(other).update(deepcopy(vars(self), memo))
        return other

    def with_runtime(self, runtime: Runtime) -> Self:
        """A copy that runs in `runtime`."""
        other = copy(self)
        other._runtime = _checked_runtime(runtime)
        return other

    def override(
        self,
        *,
        model: ModelClient | str | None = None,
        runtime: Runtime | None = None,
        store: str | None = None,
    ) -> AbstractContextManager[None]:
        """Within the block, this runnable, its members and their copies use these instead.

        `runtime` replaces the whole runtime. `store`, a URL such as "memory://", gives a copy of it
        with that store and no queue or relay, and closes the copy at the end of the block.

        It is meant for tests. It goes by `contextvars`, so other threads are not affected.
        """
        new = Override(None if model is None else client_of(model), _checked_runtime(runtime))
        identities = [each._identity for each in walk(self)]
        if store is None:
            return overriding(identities, new)
        if not isinstance(store, str):
            raise ConfigurationError(
                f"store is a URL such as 'memory://', not a {type(store).__name__}."
            )
        return overriding_store(identities, new, runtime or self.runtime, store)

    def then(self, other: "Runnable[OUT_co, NEXT]") -> "Runnable[IN_contra, NEXT]":
        """Run `other` on this runnable's output."""
        steps = self.members if isinstance(self, Chain) else [self]
        return Chain(*steps, other, runtime=self._runtime)

    def __or__(self, other: "Runnable[OUT_co, NEXT]") -> "Runnable[IN_contra, NEXT]":
        """`a | b` is the same as `a.then(b)`."""
        return self.then(other)

    def wrap(
        self: "Runnable[IN_contra, str]", student: "Runnable[IN_contra, NEXT]"
    ) -> "Runnable[IN_contra, NEXT]":
        """Run this runnable first, and use its text as `student`'s prompt. Both get the input."""
        return Wrap(self, student)


def _checked_runtime(runtime: object) -> Runtime | None:
    if not isinstance(runtime, Runtime | None):
        raise ConfigurationError(
            f"runtime must be a Runtime, such as Runtime('sqlite:///runs.db'), not a "
            f"{type(runtime).__name__}."
        )
    return runtime


def runnables(owner: str, members: Sequence[object]) -> tuple[Runnable[Any, Any], ...]:
    checked = []
    for member in members:
        if not isinstance(member, Runnable):
            raise ConfigurationError(
                f"The members of {owner!r} must be agents, operators or graphs, not a "
                f"{type(member).__name__}. For plain code, use Skill(implemented_by=)."
            )
        checked.append(member)
    return tuple(checked)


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

    @output_is_checked
    def run(self, ctx: RunContext, input: IN_contra) -> OUT_co:
        value: Any = input
        with ctx.skill(self.name):
            for index, step in enumerate(self.members):
                value = ctx.run(step, value, history=index == 0)
        return cast(OUT_co, value)

    def _check_file(self, file: File) -> None:
        self.members[0]._check_file(file)

    def _layout(self) -> object:
        return "Pipeline"  # A `Chain` too, so that either can continue the other's turn.


class Chain(Pipeline[Any, Any]):
    """What `|` makes. A further `|` extends a chain, whereas a `Pipeline` stays a single step."""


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
        prompt = scope.enter(teacher, input)
        return cast(OUT_co, ctx.run(student, input, history=True, prompt=prompt))
