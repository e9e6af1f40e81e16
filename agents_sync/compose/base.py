"""The keywords that the ways of running a turn take."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from agents_sync.checks import UserScope
from agents_sync.model import File, Message


class ContinueOptions(TypedDict, total=False):
    tenant_id: str | None
    #: Reaches only this user's conversations or, if it is `None`, those that have no user.
    user_id: UserScope
    timeout: float | None
    context: Any


class SubmitOptions(ContinueOptions, total=False):
    request_id: str | None
    #: What a new conversation concerns, such as "order:7". A later turn cannot change it.
    about: str | None
    attachments: Sequence[File]
    #: The new turn replaces those after this many.
    keep_turns: int | None


class TurnOptions(SubmitOptions, total=False):
    thread_id: str | None
    history: Sequence[Message | Mapping[str, Any]] | None
