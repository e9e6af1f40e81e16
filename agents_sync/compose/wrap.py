"""One writes the other's prompt."""

from typing import cast

from agents_sync.compose.checks import common_input
from agents_sync.compose.runnable import IN_contra, OUT_co, Runnable, runnables
from agents_sync.compose.signatures import fits
from agents_sync.errors import ConfigurationError
from agents_sync.runtime.context import RunContext
from agents_sync.runtime.scope import Scope


class Wrap(Runnable[IN_contra, OUT_co]):
    """What `teacher.wrap(student)` makes. It goes by the student's name."""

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
        self._teacher = teacher
        self._student = student

    def run(self, ctx: RunContext, input: IN_contra) -> OUT_co:
        scope = cast(Scope, ctx).place(self._teacher.name, history=True)
        scope.owner.teachers.add(scope.path)
        prompt = scope.enter(self._teacher, input)
        return ctx.run(self._student, input, history=True, prompt=prompt)
