"""Learning from refusals: when a server refuses a request for its form, send another form.

A client lists its workarounds, and its request builder is told which are in use. One is tried
only if it changes the request, and is remembered only once the server has accepted the result.
That does not prove that it was needed, or that other conversations need it, so it is forgotten
after a while. If it is still needed then, the cost is one more refused request.
"""

import math
import re
from collections.abc import Hashable, Iterator, Sequence
from time import monotonic
from typing import Literal

from agents_sync.frozen import frozen
from agents_sync.model import LlmRequest
from agents_sync.providers.faults import Fault
from agents_sync.providers.http.bodies import serialised
from agents_sync.providers.tools import Demotion, FittedTool, ToolRules, demotions

REMEMBERED_SECONDS = 600.0
#: The most workarounds, and the most sets of tools, that a client remembers.
_MAX_REMEMBERED = 4096


@frozen(slots=True, eq=False)
class Workaround:
    """Another form of a request, for a refusal whose message matches the pattern `refusal`.

    `scope` says which later requests use it too: all the client's, those with the same output
    schema, or none. With `any_status`, a server's error or an error in the stream counts too.
    One that overrides something that the user asked for has a `warning`, which is logged.
    It is remembered for `seconds`.
    """

    refusal: str
    scope: Literal["client", "schema", "call"] = "client"
    any_status: bool = False
    warning: str = ""
    seconds: float = REMEMBERED_SECONDS

    def answers(self, fault: Fault) -> bool:
        applies = _is_about_form(fault) or (self.any_status and fault.kind is None)
        return applies and bool(re.search(f"(?is){self.refusal}", fault.quote[:4000]))


InUse = frozenset[Workaround | Demotion]


def without(option: str, refusal: str | None = None) -> Workaround:
    """The workaround that leaves out an option. By default, any refusal that names it counts."""
    warning = f"The option {option} is left out of its requests."
    # A name with a number after it is only part of the request, which some servers quote.
    return Workaround(refusal or rf"""\b{option}\b(?!['"]: ?\d)""", warning=warning)


def _is_about_form(fault: Fault) -> bool:
    """Whether the server may have refused the request for the way it is written.

    Groq also answers 400 when the model has written a bad call, and that fault is retryable.
    """
    return fault.kind is None and fault.status in (400, 404, 422) and not fault.retryable


class Workarounds:
    """What one client can try, and what it has learned.

    There is no lock, since `_learned` is replaced and never changed. If two threads learn at once
    and one update is lost, the cost is one more refused request.
    """

    def __init__(self, *available: Workaround) -> None:
        self._available = available
        self._learned = _Learned({})
        #: The hashes of the sets of tools that the server has accepted.
        self._accepted_tools: set[int] = set()

    def learned(self, request: LlmRequest) -> InUse:
        learned = self._learned
        if not learned.until:
            return frozenset()
        if learned.next_expiry <= monotonic():
            learned = self._learned = _Learned(learned.until)
        found = [learned.by_scope.get((each, _key(each, request)), ()) for each in learned.scopes]
        return frozenset().union(*found)

    def candidates(
        self, fault: Fault, in_use: InUse, sent: Sequence[FittedTool], rules: ToolRules
    ) -> Iterator[InUse]:
        """The sets of workarounds to try after this refusal. Changes to the tools come last."""
        answering = [each for each in self._available if each.answers(fault)]
        # If a refusal still names an option that was left out, the option was not its cause.
        needed = in_use - {each for each in answering if each.warning}
        for each in answering:
            if each not in in_use:
                yield (in_use if each.warning else needed) | {each}
        if _is_about_form(fault):
            are_untried = _hashed(sent) not in self._accepted_tools
            if demoted := frozenset(demotions(fault, sent, rules, are_untried)):
                yield needed | demoted

    def note_accepted(self, tools: Sequence[FittedTool]) -> None:
        """Record that the server took these tools, so that a vague refusal does not blame them."""
        if len(self._accepted_tools) >= _MAX_REMEMBERED:
            self._accepted_tools = set()
        self._accepted_tools.add(_hashed(tools))

    def remember(self, request: LlmRequest, added: InUse) -> None:
        """Keep the workarounds that made the server accept this request, each for its scope."""
        now = monotonic()
        new = {
            (each, _key(each.scope, request)): now + getattr(each, "seconds", REMEMBERED_SECONDS)
            for each in added
            if each.scope != "call"
        }
        if new:
            newest = [*self._learned.until.items(), *new.items()][-_MAX_REMEMBERED:]
            self._learned = _Learned(dict(newest))


class _Learned:
    """The workarounds that have not expired, indexed by the requests that they are for."""

    def __init__(self, until: dict[tuple[Workaround | Demotion, Hashable], float]) -> None:
        now = monotonic()
        #: When each workaround ends, with the key of the requests that it is for.
        self.until = {entry: end for entry, end in until.items() if end > now}
        self.next_expiry = min(self.until.values(), default=math.inf)
        self.by_scope: dict[tuple[str, Hashable], set[Workaround | Demotion]] = {}
        for workaround, key in self.until:
            self.by_scope.setdefault((workaround.scope, key), set()).add(workaround)
        self.scopes = {scope for scope, _ in self.by_scope}


def _key(scope: str, request: LlmRequest) -> Hashable:
    """What the requests that share a workaround of this scope have in common."""
    if scope == "schema":
        return serialised(request.output_schema)
    if scope == "tools":
        return hash(serialised([(tool.name, tool.parameters) for tool in request.tools]))
    return None


def _hashed(tools: Sequence[FittedTool]) -> int:
    return hash(tuple([tool.original for tool in tools]))
