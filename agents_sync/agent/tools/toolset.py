"""Tools that are listed at run time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from agents_sync.kernel.context import RunContext


class Toolset(ABC):
    """Put one in `tools=` to offer tools that are not known until a run. It serves all runs."""

    @abstractmethod
    def tools(self, ctx: RunContext) -> Sequence[Callable[..., Any]]:
        """The functions to offer now, plain or made by `tool()`.

        It is called before each model call, and when a resumed or recovered run has calls left
        to make. It may block. Return the same objects each time, and each is inspected only once.
        If it raises, the agent's `on_error` can let the turn go on without these tools.
        """
