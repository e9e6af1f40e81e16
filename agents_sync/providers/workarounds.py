"""Learning from refusals: when a server refuses a request for its form, send another form.

A client lists its workarounds, and its request builder is told which are in use. One is tried
only if it changes the request, and is remembered only once the server has accepted the result.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from agents_sync.model import LlmRequest
from agents_sync.providers.faults import Fault


@dataclass(frozen=True, eq=False, slots=True)
class Workaround:
    """`refusal` is a pattern for the server's message.

    `scope` says which later requests use it too: all the client's, those with the same output
    schema, or none. With `any_status`, a server's error or an error in the stream counts too.
    """

    refusal: str
    scope: Literal["client", "schema", "call"] = "client"
    any_status: bool = False


InUse = frozenset[Workaround]

_MAX_SCHEMAS = 256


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

    def candidates(self, fault: Fault, in_use: InUse) -> Iterator[InUse]:
        """`in_use` with one more workaround, for each whose refusal this is."""
        for each in self._available if fault.kind is None else ():
            applies = each not in in_use and (each.any_status or fault.status in (400, 404, 422))
            if applies and re.search(f"(?is){each.refusal}", fault.quote[:4000]):
                yield in_use | {each}

    def remember(self, request: LlmRequest, accepted: InUse) -> None:
        self._for_client |= {each for each in accepted if each.scope == "client"}
        if for_schema := frozenset([each for each in accepted if each.scope == "schema"]):
            if len(self._by_schema) >= _MAX_SCHEMAS:
                self._by_schema = {}
            self._by_schema[_schema_key(request)] = for_schema


def _schema_key(request: LlmRequest) -> str:
    return json.dumps(request.output_schema, default=repr)
