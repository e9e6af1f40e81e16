"""A graph of nodes that pass a state along its edges, one step at a time."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from agents_sync.checks import check_container, check_limit, check_name, own_copy
from agents_sync.compose.merge import merge
from agents_sync.compose.runnable import Runnable, output_is_checked
from agents_sync.compose.types import check_flow
from agents_sync.errors import BudgetExceededError, ConfigurationError, OutputError
from agents_sync.hooks.callbacks import Hook, hook
from agents_sync.kernel.context import RunContext
from agents_sync.runtime import Runtime

if TYPE_CHECKING:
    from typing_extensions import TypeForm

S = TypeVar("S")

Targets = str | Sequence[str] | None
Node = Runnable[S, S] | Callable[[S], S] | Callable[[S, RunContext], S]
Edge = Targets | Callable[[S], Targets] | Callable[[S, RunContext], Targets]


class _FunctionNode(Runnable[Any, Any]):
    def __init__(self, graph: str, node: str, function: Hook, state_type: Any) -> None:
        super().__init__(graph, input_type=state_type, output_type=state_type)
        self._node = node
        self._function = function

    @output_is_checked
    def run(self, ctx: RunContext, input: Any) -> Any:
        with ctx.skill(self._node):
            return ctx.task("node", partial(self._call, input), self.output_type)

    def _call(self, state: Any, task: RunContext) -> Any:
        result = self._function(task, state)
        if result is None and state is not None:
            raise OutputError(f"Node {self._node!r} of {self.name!r} must return the state.")
        return self._checked_output(result)


class Graph(Runnable[S, S]):
    """Runs from `start`, by default the first node, until no edge leads on.

    A node is a runnable, or a function of the state (and a `RunContext`) that returns the state.
    An edge is a node's name, a list of names, or a function of the state that returns either or
    `None`. The nodes of one step run at once, each on its own copy of the state, and
    `join(before, results)` gets their results in the order of `nodes`.

    A node waits for those that lead to it by fixed edges. Where a route's target is to wait for
    the other branches too, name it in `defer`: it then runs when nothing else is ready.
    """

    def __init__(
        self,
        state_type: "TypeForm[S]",
        nodes: Mapping[str, Node[S]],
        edges: Mapping[str, Edge[S]] | None = None,
        *,
        start: str | Sequence[str] | None = None,
        defer: Targets = None,
        join: Callable[[S, list[S]], S] = merge,
        max_steps: int = 25,
        name: str = "graph",
        description: str = "",
        runtime: Runtime | None = None,
    ) -> None:
        check_container("nodes", nodes, dict)
        if not nodes:
            raise ConfigurationError("A Graph needs at least one node.")
        self._nodes: dict[str, Runnable[Any, Any]] = {
            check_name("A node", key): node
            if isinstance(node, Runnable)
            else _FunctionNode(name, key, hook(f"Node {key!r}", node), state_type)
            for key, node in nodes.items()
        }
        super().__init__(
            name,
            input_type=state_type,
            output_type=state_type,
            members=list(self._nodes.values()),
            description=description,
            runtime=runtime,
        )
        for node in self.members:
            check_flow(name, state_type, node)
            check_flow(node.name, node.output_type, self)
        edges = edges or {}
        check_container("edges", edges, dict)
        self._names(list(edges), "An edge starts at", ConfigurationError)
        self._start = self._names(start or next(iter(nodes)), "start is", ConfigurationError)
        self._routes = {
            key: hook(f"The route from {key!r}", edge)
            for key, edge in edges.items()
            if callable(edge)
        }
        self._edges = {
            key: self._names(edge, f"The edge from {key!r} leads to", ConfigurationError)
            for key, edge in edges.items()
            if not callable(edge)
        }
        self._downstream = _downstream([*self._start, *nodes], self._edges)
        self._deferred = self._names(defer, "defer names", ConfigurationError)
        self._check_reach()
        if not callable(join):
            raise ConfigurationError(f"join must be a function, not a {type(join).__name__}.")
        self._join = join
        self._max_steps = check_limit("max_steps", max_steps)

    def _check_reach(self) -> None:
        reached = list(self._start)
        for name in reached:
            targets = self._nodes if name in self._routes else self._edges.get(name, ())
            reached += [target for target in targets if target not in reached]
        if lost := [name for name in self._nodes if name not in reached]:
            raise ConfigurationError(
                f"Nothing leads to node {lost[0]!r} of {self.name!r}. Add an edge to it, or name "
                "it in start=."
            )

    def _names(self, targets: object, subject: str, error: type[Exception]) -> list[str]:
        several = isinstance(targets, list | tuple | set | frozenset)
        names: Any = targets if several else [] if targets is None else [targets]
        for name in names:
            if not isinstance(name, str) or name not in self._nodes:
                raise error(
                    f"{subject} {name!r}, but the nodes of {self.name!r} are "
                    f"{', '.join(self._nodes)}."
                )
        return [name for name in self._nodes if name in names]

    def _layout(self) -> object:
        return (
            "Graph",
            list(self._nodes),
            self._start,
            sorted(self._edges.items()),
            sorted(self._routes),
            self._deferred,
        )

    def run(self, ctx: RunContext, input: S) -> S:
        state, ready = input, self._start
        for step in range(self._max_steps):
            # A node waits while another ready node leads to it, so that branches meet once.
            now = [n for n in ready if not any(n in self._downstream[other] for other in ready)]
            now = [name for name in now if name not in self._deferred] or now
            if len(ready) == 1 and not (self._edges.get(now[0]) or now[0] in self._routes):
                return cast(
                    S,
                    ctx.run(self._nodes[now[0]], own_copy(state), history=step == 0, answers=True),
                )
            results = ctx.run_all([(self._nodes[name], state) for name in now], history=step == 0)
            if len(results) == 1:
                state = results[0]
            else:
                state = ctx.task("join", partial(self._joined, state, results), self.output_type)
            following = set(ready) - set(now)
            for name in now:
                following.update(self._edges.get(name, ()))
                if name in self._routes:
                    following.update(
                        ctx.task("route", partial(self._route, name, state), list[str])
                    )
            ready = [name for name in self._nodes if name in following]
            if not ready:
                return state
        raise BudgetExceededError(
            f"{self.name!r} has not ended after max_steps={self._max_steps}; "
            f"{', '.join(ready)} would run next. Check its routes, or raise the limit.",
            limit="max_steps",
        )

    def _joined(self, before: S, results: list[S], task: RunContext) -> S:
        return self._checked_output(self._join(before, results))

    def _route(self, name: str, state: S, task: RunContext) -> list[str]:
        # The route gets a copy. A replay does not call it, and so would lose a change in place.
        targets = self._routes[name](task, deepcopy(state))
        return self._names(targets, f"The route from {name!r} chose", OutputError)


def _downstream(order: Sequence[str], edges: Mapping[str, Sequence[str]]) -> dict[str, set[str]]:
    """The nodes that each leads to by fixed edges, leaving out those that close a cycle."""
    reach: dict[str, set[str]] = {}
    stack = [(name, False) for name in reversed(order)]
    entered = set()
    while stack:
        name, leaving = stack.pop()
        if leaving:
            forward = [target for target in edges.get(name, ()) if target in reach]
            reach[name] = set(forward).union(*[reach[target] for target in forward])
        elif name not in entered:
            entered.add(name)
            stack += [(name, True), *[(target, False) for target in reversed(edges.get(name, ()))]]
    return reach
