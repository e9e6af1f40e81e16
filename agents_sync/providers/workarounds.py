"""Learning from refusals: when a server refuses a request for its form, send another form.

A client lists its workarounds, and its request builder is told which are in use. One is tried
only if it changes the request, and is remembered only once the server has accepted the result.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from agents_sync.model import LlmRequest
from agents_sync.providers.faults import Fault
from agents_sync.providers.tools import Demotion


@dataclass(frozen=True, eq=False, slots=True)
class Workaround:
    """Another form of a request, for a refusal whose message matches the pattern `refusal`.

    `scope` says which later requests use it too: all the client's, those with the same output
    schema, or none. With `any_status`, a server's error or an error in the stream counts too.
    One that overrides something that the user asked for has a `warning`, which is logged.
    """

    refusal: str
    scope: Literal["client", "schema", "call"] = "client"
    any_status: bool = False
    warning: str = ""

    def answers(self, fault: Fault) -> bool:
        applies = _is_about_form(fault) or (self.any_status and fault.kind is None)
        return applies and bool(re.search(f"(?is){self.refusal}", fault.quote[:4000]))


InUse = frozenset[Workaround | Demotion]

#: The most schemas, of answers or of tools, for which a client remembers a workaround.
_MAX_SCHEMAS = 256


def without(option: str, refusal: str | None = None) -> Workaround:
    """The workaround that leaves out an option. By default, any refusal that names it counts."""
    warning = f"The option {option} is left out of its requests."
    # A name with a number after it is only part of the request, which some servers quote.
    return Workaround(refusal or rf"""\b{option}\b(?!['"]: ?\d)""", warning=warning)


def _is_about_form(fault: Fault) -> bool:
    """Whether the server may have refused the request for the way it is written."""
    return fault.kind is None and fault.status in (400, 404, 422)


class Workarounds:
    """What one client can try, and what it has learned.

    There is no lock. If two threads learn at once and one update is lost, the cost is one more
    refused request.
    """

    def __init__(self, *available: Workaround) -> None:
        self._available = available
        self._for_client: InUse = frozenset()
        self._by_schema: dict[str, InUse] = {}

    def learned(self, request: LlmRequest) -> InUse:
        if self._by_schema:
            return self._for_client.union(self._by_schema.get(_schema_key(request), ()))
        return self._for_client

    def candidates(
        self, fault: Fault, in_use: InUse, demotions: Iterable[Demotion]
    ) -> Iterator[InUse]:
        """The sets of workarounds to try after this refusal. The last has the `demotions`."""
        answering = [each for each in self._available if each.answers(fault)]
        # If a refusal still names an option that was left out, the option was not its cause.
        needed = in_use - {each for each in answering if each.warning}
        for each in answering:
            if each not in in_use:
                yield (in_use if each.warning else needed) | {each}
        if _is_about_form(fault) and (demoted := frozenset(demotions)):
            yield needed | demoted

    def remember(self, request: LlmRequest, accepted: InUse) -> None:
        """Keep the workarounds of a request that the server has accepted, each for its scope."""
        lasting = {each for each in accepted if _scope(each) == "client"}
        if len(self._for_client) >= _MAX_SCHEMAS:
            sent = {tool.name for tool in request.tools}
            lasting = {
                each for each in lasting if isinstance(each, Workaround) or each.tool in sent
            }
            self._for_client = frozenset()
        self._for_client |= lasting
        if for_schema := frozenset([each for each in accepted if _scope(each) == "schema"]):
            if len(self._by_schema) >= _MAX_SCHEMAS:
                self._by_schema = {}
            self._by_schema[_schema_key(request)] = for_schema


def _scope(workaround: Workaround | Demotion) -> str:
    return workaround.scope if isinstance(workaround, Workaround) else "client"


def _schema_key(request: LlmRequest) -> str:
    return json.dumps(request.output_schema, default=repr)
