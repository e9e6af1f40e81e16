"""Run one member repeatedly, until `next_input` returns None."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, Optional

from agents_sync.checks import check_limit
from agents_sync.compose.runnable import IN_contra, OUT_co, Runnable, output_is_checked, runnables
from agents_sync.errors import BudgetExceededError
from agents_sync.hooks.callbacks import hook
from agents_sync.kernel.context import RunContext
from agents_sync.runtime import Runtime


class Loop(Runnable[IN_contra, OUT_co]):
    """Runs `body` on `next_input(output)` until that is `None`, and gives the last output.

    Wanting more than `max_iterations` is a `BudgetExceededError`.
    """

    def __init__(
        self,
        body: Runnable[IN_contra, OUT_co],
        next_input: Callable[[OUT_co], IN_contra | None]
        | Callable[[OUT_co, RunContext], IN_contra | None],
        *,
        max_iterations: int = 10,
        name: str = "loop",
        description: str = "",
        runtime: Runtime | None = None,
    ) -> None:
        members = runnables(name, [body])
        super().__init__(
            name,
            input_type=body.input_type,
            output_type=body.output_type,
            members=members,
            description=description,
            runtime=runtime,
        )
        self._body = body
        self._next_input = hook("next_input", next_input)
        self._max_iterations = check_limit("max_iterations", max_iterations)

    @output_is_checked
    def run(self, ctx: RunContext, input: IN_contra) -> OUT_co:
        following: Any = Optional[self.input_type]  # noqa: UP045 (not every type has `|`)
        for iteration in range(self._max_iterations):
            output = ctx.run(self._body, input, history=iteration == 0)
            input = ctx.task("next", partial(self._next, output), following)
            if input is None:
                return output
        raise BudgetExceededError(
            f"{self.name!r} has not stopped after max_iterations={self._max_iterations}. "
            "Have next_input return None sooner, or raise the limit.",
            limit="max_iterations",
        )

    def _next(self, output: object, task: RunContext) -> Any:
        # It gets a copy. A replay does not call it, and so would lose a change in place.
        value = self._next_input(task, deepcopy(output))
        return None if value is None else self._body._receive(value)
