"""Run one of several members, chosen by the output of another."""

from collections.abc import Mapping
from enum import Enum
from functools import partial
from itertools import product
from math import prod
from types import GenericAlias
from typing import Any, Literal, Union, get_args, get_origin

from typing_extensions import is_typeddict

from agents_sync.checks import check_container, own_copy
from agents_sync.codec import codec_for, type_name
from agents_sync.compose.runnable import IN_contra, OUT_co, Runnable, output_is_checked, runnables
from agents_sync.compose.types import cases, check_flow, common_input, fits
from agents_sync.errors import ConfigurationError, OutputError
from agents_sync.kernel.context import RunContext
from agents_sync.runtime import Runtime

#: A tuple with more combinations than this counts as one case.
MAX_COMBINATIONS = 256


class Branch(Runnable[IN_contra, OUT_co]):
    """Routes `source`'s output by its type, or by an enum or literal value.

    The narrowest key that matches wins. The route gets that output or, with `pass_input`, what
    the source got. A branch has its source's name.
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
        check_container("routes", routes, dict)
        ways = [*routes.values(), *([otherwise] if otherwise else [])]
        members = runnables("a Branch", [source, *ways])
        self._routes = [(_key_type(key), route) for key, route in routes.items()]
        if otherwise:
            self._routes.append((Any, otherwise))
        self._keys = {index: key for index, (key, _) in enumerate(self._routes)}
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
            if not any(
                fits(key, case) or fits(case, key) for case in [given, *_combinations(given)]
            ):
                raise ConfigurationError(
                    f"{source.name!r} gives {type_name(given)}, so the route for "
                    f"{type_name(key)} to {route.name!r} could never be taken."
                )
            if fits(key, given) and not pass_input:
                check_flow(source.name, key, route)
        for case in _combinations(given):
            kind = object if case is Any else case
            matching = {index: key for index, key in self._keys.items() if fits(kind, key)}
            if not matching:
                raise ConfigurationError(
                    f"{source.name!r} may give {type_name(case)}, which has no route. "
                    "Add one, or otherwise=."
                )
            if not pass_input:
                check_flow(source.name, case, self._routes[_narrowest(matching)][1])

    def _layout(self) -> object:
        return "Branch", [_label(key) for key, _ in self._routes], self._pass_input

    @output_is_checked
    def run(self, ctx: RunContext, input: IN_contra) -> OUT_co:
        value = ctx.run(
            self.members[0], own_copy(input) if self._pass_input else input, history=True
        )
        # Recorded, since a value that has been stored may no longer show which key it matched.
        _, route = self._routes[ctx.task("route", partial(self._choose, value), int)]
        with ctx.skill("branch"):
            passed = input if self._pass_input else value
            output: OUT_co = ctx.run(route, passed, history=self._pass_input, answers=True)
        return output

    def _choose(self, value: object, task: RunContext) -> int:
        matching = {index: key for index, key in self._keys.items() if _matches(value, key)}
        if not matching:
            raise OutputError(
                f"{self.name!r} gave a {type(value).__name__} that fits none of its routes. "
                "Add one, or otherwise=."
            )
        return _narrowest(matching)


def _combinations(form: Any) -> list[Any]:
    """Each case of a type. A tuple, such as a Parallel's, is split by the cases of its items."""
    found = []
    for case in cases(form):
        is_fixed = get_origin(case) is tuple and ... not in get_args(case)
        items = [_combinations(item) for item in get_args(case)] if is_fixed else []
        if items and prod(map(len, items)) <= MAX_COMBINATIONS:
            found += [GenericAlias(tuple, each) for each in product(*items)]
        else:
            found.append(case)
    return found


def _key_type(key: object) -> Any:
    if key is None:
        return type(None)
    if isinstance(key, str | int | bytes | Enum):
        return Literal[key]
    return object if key is Any else key


def _label(key: Any) -> str:
    """A key's name without its module, which may differ between processes (`__main__`)."""
    labels = []
    for case in cases(key):
        if get_origin(case) is Literal:
            (value,) = get_args(case)
            labels.append(f".{value.name}" if isinstance(value, Enum) else repr(value))
        else:
            name = getattr(case, "__name__", type(case).__name__)
            labels.append(f"{name}[{','.join(map(_label, get_args(case)))}]")
    return "|".join(sorted(labels))


def _narrowest(keys: Mapping[int, Any]) -> int:
    best, *others = keys
    for index in others:
        key = keys[index]
        if key is not Any and fits(key, keys[best]) and not fits(keys[best], key):
            best = index
    return best


def _matches(value: Any, key: Any) -> bool:
    if key is Any:
        return True
    return any(_is_case(value, case) for case in cases(key))


def _is_case(value: Any, case: Any) -> bool:
    if get_origin(case) is Literal:
        (wanted,) = get_args(case)
        same_kind = isinstance(value, bool) == isinstance(wanted, bool)  # True == 1
        return same_kind and isinstance(value, type(wanted)) and value == wanted
    if get_origin(case) is tuple and ... not in (items := get_args(case)) and items:
        same_length = isinstance(value, tuple) and len(value) == len(items)
        return same_length and all(map(_matches, value, items))
    if isinstance(case, type) and not is_typeddict(case):
        return isinstance(value, (int, float) if case is float else case)
    try:
        valid = codec_for(case).validate(value)
    except ValueError:
        return False
    if is_typeddict(case):  # a TypedDict that extends it has more keys
        return isinstance(value, dict) and all(value.get(name) == valid[name] for name in valid)
    return bool(valid == value)
