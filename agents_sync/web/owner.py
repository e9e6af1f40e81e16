"""Whose conversations a request may reach."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from agents_sync.checks import UserScope, as_id
from agents_sync.conversations import ThreadStatus
from agents_sync.errors import ConfigurationError, InputError
from agents_sync.web.replies import forbidden

# What `str` gives for a missing id, and for Django's anonymous user.
_NOBODY = ("", "None", "AnonymousUser")


@dataclass(frozen=True)
class Owner:
    """What `authorize` returns to keep a request within one user's conversations.

    With `about`, the request reaches only those that concern it, and a new conversation gets it.
    An id is text, a number, a UUID or a Django model's instance. A missing, blank or anonymous
    one refuses the request.
    """

    tenant_id: Any
    user_id: Any
    about: Any = None


class Reach(NamedTuple):
    """The conversations that an authorised request may use."""

    tenant_id: str
    user_id: UserScope = ...
    about: str | None = None

    def covers(self, status: ThreadStatus) -> bool:
        return (
            self.tenant_id == status.tenant_id
            and self.user_id in (..., status.user_id)
            and self.about in (None, status.about)
        )


def reach_of(verdict: object) -> Reach:
    """Read what `authorize` returned. Raises a refusal if it names nobody."""
    if isinstance(verdict, Owner):
        about = None if verdict.about is None else _id("about", verdict.about)
        return Reach(_id("tenant_id", verdict.tenant_id), _id("user_id", verdict.user_id), about)
    if verdict and not isinstance(verdict, str):
        raise ConfigurationError(
            f"authorize returned a {type(verdict).__name__}. It must return an Owner, the tenant's "
            "id as a string, or None to refuse, and cannot be `async def`."
        )
    return Reach(_id("tenant_id", verdict or None))


def _id(field: str, given: object) -> str:
    """An id as text. Accepting "None" would make one owner of all who are not signed in."""
    if given is None or given is False or getattr(given, "is_anonymous", False):
        raise forbidden()
    try:
        text = as_id(field, given)
    except InputError as error:  # The fault is the application's, not the request's.
        raise ConfigurationError(f"Owner's {error}") from error
    if not isinstance(text, str):
        raise ConfigurationError(
            f"Owner's {field} is text, a number or a UUID, or a model's instance; not a "
            f"{type(given).__name__}."
        )
    if text.strip() in _NOBODY:
        raise forbidden()
    return text
