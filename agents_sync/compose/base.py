"""The keywords that the ways of running a turn take."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from agents_sync.model import File, Message


class ContinueOptions(TypedDict, total=False):
    tenant_id: str | None
    timeout: float | None
    context: Any


class SubmitOptions(ContinueOptions, total=False):
    request_id: str | None
    attachments: Sequence[File]
    #: The new turn replaces those after this many.
    keep_turns: int | None


class TurnOptions(SubmitOptions, total=False):
    thread_id: str | None
    history: Sequence[Message | Mapping[str, Any]] | None
