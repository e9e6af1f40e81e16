"""The keywords that the ways of running a turn take."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from agents_sync.checks import AnyUser, IdLike
from agents_sync.model import File, Message


class ContinueOptions(TypedDict, total=False):
    #: Whose conversation it is. Another tenant's raises `TenantMismatchError`.
    tenant_id: str | None
    #: Reaches only this user's conversations or, if it is `None`, those that have no user.
    user_id: AnyUser
    #: Seconds for the whole run.
    timeout: float | None
    #: Any object of yours. Tools and prompts read it as `ctx.context`. It is never stored.
    context: Any


class RegenerateOptions(ContinueOptions, total=False):
    #: Makes the request safe to send again: the repeat continues the turn, or gives its outcome.
    request_id: str | None
    #: The id of the last message that the caller has seen, or "" if none. If the conversation has
    #: moved on since, the request raises `MovedOnError`.
    last_seen: str | None


class _NewTurnOptions(RegenerateOptions, total=False):
    #: What a new conversation concerns, such as "order:7". A later turn cannot change it.
    about: IdLike | None
    #: Files that go with the input.
    attachments: Sequence[File]
    #: The new turn replaces those after this many.
    keep_turns: int | None
    #: Who is making that edit, or "" if they have no name. If given, the edit is refused when it
    #: would remove a message or a decision whose `by` is anyone else.
    edited_by: str | None
    #: The ids of all that a suspended turn waits for. They are declined, and the new turn begins.
    declines: Sequence[str]


class SubmitOptions(_NewTurnOptions, total=False):
    #: Marks the message as the application's. The model is told so, and users never see it.
    hidden: bool


class TurnOptions(_NewTurnOptions, total=False):
    #: The stored conversation to start or continue.
    thread_id: str | None
    #: The earlier messages, if you keep them yourself. `session.messages` has the new ones.
    history: Sequence[Message | Mapping[str, Any]] | None


class MapOptions(ContinueOptions, total=False):
    about: IdLike | None
    attachments: Sequence[File]
    history: Sequence[Message | Mapping[str, Any]] | None
