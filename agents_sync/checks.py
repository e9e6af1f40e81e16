"""Checks of the arguments that users pass. Each error names the keyword and what it takes."""

import inspect
import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from datetime import MAXYEAR, MINYEAR, UTC, datetime, timedelta
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from agents_sync.errors import ConfigurationError, InputError

if TYPE_CHECKING:
    from uuid import UUID
else:
    UUID = Any  # Importing it would add to every program's start.

T = TypeVar("T")

#: Whose conversations a call reaches: one user's, those that have no user (`None`), or, when
#: `user_id=` is left out, anyone's (`...`).
UserScope = str | EllipsisType | None


class _Row(Protocol):
    """An instance of a Django model."""

    @property
    def pk(self) -> object: ...


#: What a caller may pass as `user_id=` or `about=`. `as_id` converts it to text.
IdLike = str | int | UUID | _Row
AnyUser = IdLike | EllipsisType | None

MAX_ID_LENGTH = 256
MAX_NAME_LENGTH = 200


def as_id(keyword: str, value: object) -> Any:
    """A primary key or a model instance as the text that is stored. Anything else is unchanged.

    An instance is its key, or as `about` is "app.model:key". The anonymous user is `None`.
    """
    if isinstance(value, str | bool | EllipsisType | None):
        return value
    from uuid import UUID

    if isinstance(value, int | UUID):
        return str(value)
    is_user = keyword in ("user_id", "to_user")
    if is_user and getattr(value, "is_anonymous", None) is True:
        return None
    row: Any = value
    if not hasattr(getattr(row, "_meta", None), "concrete_model") or isinstance(row, type):
        return value
    label = row._meta.concrete_model._meta.label_lower
    if row.pk is None:
        raise InputError(f"{keyword} is a {label} that has no primary key yet. Save it first.")
    if is_user and not hasattr(row, "is_anonymous"):
        # Its key may also be some user's, whose conversations it would then share.
        raise InputError(
            f"{keyword} takes a user, not a {label}. Pass the user that it belongs to."
        )
    return f"{label}:{row.pk}" if keyword == "about" else str(row.pk)


def check_id(keyword: str, value: object, *, optional: bool = True) -> None:
    """Ids are compared exactly, so one that only looks like another is refused."""
    if value is None and optional:
        return
    if not isinstance(value, str):
        raise InputError(f"{keyword} must be a string, not {type(value).__name__}. Use str().")
    if not 0 < len(value) <= MAX_ID_LENGTH:
        raise InputError(f"{keyword} must have 1 to {MAX_ID_LENGTH} characters.")
    if not value.isprintable() or value != value.strip():
        raise InputError(
            f"{keyword} {value!r} has a control character, or space at one end. Strip it."
        )


def check_owner(tenant_id: object, user_id: object) -> None:
    check_id("tenant_id", tenant_id)
    if user_id is not ...:
        check_id("user_id", user_id)


def check_rating(rating: object) -> None:
    if type(rating) is not int or rating not in (1, -1):
        raise InputError(f"A rating is 1, -1 or None; not {rating!r}.")


def check_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise ConfigurationError(f"{what} needs a name, on one line; {name!r} is not one.")
    if len(name) > MAX_NAME_LENGTH:
        raise ConfigurationError(f"{what}'s name may have {MAX_NAME_LENGTH} characters at most.")
    return name


def check_seconds(
    keyword: str,
    value: object,
    error: type[Exception] = ConfigurationError,
    *,
    finite: bool = False,
) -> float:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    seconds: Any = value
    if not is_number or not seconds > 0 or (finite and seconds == math.inf):
        kind = "a positive, finite" if finite and value == math.inf else "a positive"
        raise error(f"{keyword} must be {kind} number of seconds, not {value!r}.")
    return float(seconds)


def check_limit(keyword: str, value: object, error: type[Exception] = ConfigurationError) -> int:
    if type(value) is not int or value < 1:
        raise error(f"{keyword} must be a whole number from 1, not {value!r}.")
    return value


def check_function(role: str, function: object, /, *parameters: str, **keywords: str) -> None:
    """Refuse a callback that cannot be called with just these arguments."""
    wanted = f"{role} must be a plain function of ({', '.join([*parameters, *keywords])})"
    if not callable(function):
        raise ConfigurationError(f"{wanted}, not a {type(function).__name__}.")
    if inspect.iscoroutinefunction(function):
        raise ConfigurationError(f"{wanted}. Only tools can be `async def`.")
    try:
        inspect.signature(function).bind(*parameters, **keywords)
    except ValueError:
        pass  # A built-in such as `int` has no signature.
    except TypeError as error:
        raise ConfigurationError(f"{wanted}, and this one is not: {error}.") from error


def check_text(role: str, text: object) -> None:
    if not isinstance(text, str):
        raise ConfigurationError(f"{role} must be text, not a {type(text).__name__}.")


def check_prompt(prompt: object) -> None:
    if not isinstance(prompt, str):
        check_function("A prompt that is not text", prompt, "ctx")


def check_handler(on_error: object) -> None:
    if on_error is not None:
        check_function("on_error", on_error, "exception", "call")


def check_seq(after_seq: object) -> None:
    if type(after_seq) is not int or not 0 <= after_seq < 2**63:
        raise InputError(f"after_seq is an event's seq, or 0 for all; not {after_seq!r}.")


def check_container(keyword: str, value: object, kind: type[list[Any] | dict[Any, Any]]) -> None:
    if isinstance(value, str) or not isinstance(value, Mapping if kind is dict else Sequence):
        raise ConfigurationError(
            f"{keyword} must be a {kind.__name__}, not a {type(value).__name__}."
        )


def check_list(keyword: str, items: Sequence[T], kind: type = object) -> list[T]:
    check_container(keyword, items, list)
    for item in items:
        if not isinstance(item, kind):
            raise ConfigurationError(f"{keyword} takes {kind.__name__} objects, not {item!r}.")
    return list(items)


def check_expiry(expires: object, error: type[Exception] = ConfigurationError) -> None:
    if not (expires is None or (isinstance(expires, timedelta) and expires > timedelta())):
        raise error(f"expires is a positive timedelta, such as timedelta(days=1); not {expires!r}.")


def unix_time(keyword: str, moment: datetime | float | None) -> float | None:
    if isinstance(moment, datetime):
        # The local zone cannot be looked up for `datetime.min` or `max`, and does not matter there.
        in_range = moment.tzinfo or MINYEAR < moment.year < MAXYEAR
        return (moment if in_range else moment.replace(tzinfo=UTC)).timestamp()
    if isinstance(moment, bool) or not isinstance(moment, int | float | None) or moment != moment:
        raise InputError(f"{keyword} is a datetime or a Unix time, not {moment!r}.")
    return moment


def own_copy(input: T) -> T:
    """A copy of an input that several members get, so that none sees another's changes to it."""
    try:
        return deepcopy(input)
    except TypeError as error:
        raise InputError(
            f"Each member gets its own copy of a shared input, and this {type(input).__name__} "
            f"cannot be copied ({error}). Pass such objects as context=."
        ) from error
