"""A runnable and all within it, seen as a graph that may have cycles."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

from agents_sync.errors import ConfigurationError
from agents_sync.kernel.context import Member

MAX_NESTING = 500


class Node(Member[Any, Any], Protocol):
    """A `Runnable`, as far as is needed to compare its structure and settings with another's."""

    @property
    def members(self) -> Sequence[Any]: ...

    def _layout(self) -> object: ...

    def _fixed_prompts(self) -> object: ...

    def _fixed_model(self) -> object: ...


N = TypeVar("N", bound=Node)


def walk(root: N) -> Iterator[N]:
    """`root` and all within it, depth first, each once."""
    seen: dict[int, object] = {}  # It holds each runnable, so that no id is used twice.
    stack = [(root, 0)]
    while stack:
        each, depth = stack.pop()
        if id(each) in seen:
            continue
        if depth > MAX_NESTING:
            raise ConfigurationError(
                f"{each.name!r} lies more than {MAX_NESTING} deep in {root.name!r}. A function in "
                "handoffs= or subagents= must return an agent that exists, not make a new one."
            )
        seen[id(each)] = each
        yield each
        stack += [(member, depth + 1) for member in reversed(each.members)]


def shape(root: Node) -> str:
    """Digest the names and layouts of `root` and its members. It is stored, so must not change.

    Each round hashes the members' digests into their owner's, until the number of distinct digests
    stops growing. So cycles are harmless, and using one member twice gives the same digest as using
    two that are alike.
    """
    found = list(walk(root))
    digests = {id(each): _digest(each.name, each._layout()) for each in found}
    while True:
        kinds = len(set(digests.values()))
        digests = {
            id(each): _digest(*[digests[id(part)] for part in [each, *each.members]])
            for each in found
        }
        if len(set(digests.values())) == kinds:
            return _digest(digests[id(root)], sorted(set(digests.values())))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
