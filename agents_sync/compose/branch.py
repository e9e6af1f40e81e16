"""One of several, chosen by an output."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, Literal, Union, get_args, get_origin

from typing_extensions import is_typeddict

from agents_sync.codec import codec_for, type_name
from agents_sync.compose.checks import check_flow, common_input
from agents_sync.compose.runnable import IN_contra, OUT_co, Runnable, runnables
from agents_sync.compose.signatures import cases, fits
from agents_sync.errors import ConfigurationError
from agents_sync.runtime.context import RunContext
from agents_sync.runtime.runtime import Runtime


class Branch(Runnable[IN_contra, OUT_co]):
    """Routes `source`'s output by its type, or by an enum or literal value.

    The narrowest key that matches wins. The route gets that output or, with `pass_input`, what
    the source got. A branch goes by its source's name.
    """

    def __init__(
        self,
        source: Runnable[IN_contra, Any],
        routes: Mapping[Any, Runnable[Any, OUT_co]],
        otherwise: Runnable[Any, OUT_co] | None = None,
        *,
        pass_input: bool = False,
        description: str = "",
        runtime: Runtime | None = None,
    ) -> None:
        ways = [*routes.values(), *([otherwise] if otherwise else [])]
        members = runnables("a Branch", [source, *ways])
        self._routes = [(_key_type(key), route) for key, route in routes.items()]
        if otherwise:
            self._routes.append((Any, otherwise))
        self._check_routes(source, pass_input)
        outputs: Any = Union[tuple(way.output_type for way in ways)]  # noqa: UP007
        super().__init__(
            source.name,
            input_type=common_input(members) if pass_input else source.input_type,
            output_type=outputs,
            members=members,
            description=description or source.description,
            runtime=runtime,
        )
        self._pass_input = pass_input

    def _check_routes(self, source: Runnable[Any, Any], pass_input: bool) -> None:
        given = source.output_type
        for key, route in self._routes:
            if key is Any:
                continue
            if not any(fits(key, case) or fits(case, key) for case in [given, *cases(given)]):
                raise ConfigurationError(
                    f"{source.name!r} gives {type_name(given)}, so the route for "
                    f"{type_name(key)} to {route.name!r} could never be taken."
                )
            if fits(key, given) and not pass_input:
                check_flow(source.name, key, route)
        for case in cases(given):
            matching = [
                pair for pair in self._routes if fits(object if case is Any else case, pair[0])
            ]
            if not matching:
                raise ConfigurationError(
                    f"{source.name!r} may give {type_name(case)}, which has no route. "
                    "Add one, or otherwise=."
                )
            if not pass_input:
                check_flow(source.name, case, _narrowest(matching))

    def _layout(self) -> object:
        return "Branch", [_label(key) for key, _ in self._routes], self._pass_input

    def run(self, ctx: RunContext, input: IN_contra) -> OUT_co:
        value = ctx.run(self.members[0], input, history=True)
        route = _narrowest([pair for pair in self._routes if _matches(value, pair[0])])
        with ctx.skill("branch"):
            passed = input if self._pass_input else value
            output: OUT_co = ctx.run(route, passed, history=self._pass_input)
        return output


def _key_type(key: object) -> Any:
    is_value = key is None or isinstance(key, str | int | bytes | Enum)
    return Literal[key] if is_value and key is not None else type(None) if is_value else key


def _label(key: Any) -> list[str]:
    """Names a key alike in every process, whatever its module is called there."""
    return [
        repr(get_args(case)) if get_origin(case) is Literal else case.__name__
        for case in cases(key)
    ]


def _narrowest(matching: list[tuple[Any, Runnable[Any, Any]]]) -> Runnable[Any, Any]:
    best, route = matching[0]
    for key, other in matching[1:]:
        if key is not Any and fits(key, best) and not fits(best, key):
            best, route = key, other
    return route


def _matches(value: object, key: Any) -> bool:
    if key is Any:
        return True
    if len(members := cases(key)) > 1:
        return any(_matches(value, member) for member in members)
    if get_origin(key) is Literal:
        (wanted,) = get_args(key)
        return isinstance(value, type(wanted)) and value == wanted
    if isinstance(key, type) and not is_typeddict(key):
        return isinstance(value, (int, float) if key is float else key)
    try:
        return bool(codec_for(key).validate(value) == value)
    except ValueError:
        return False
