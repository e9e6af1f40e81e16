"""Users' own events."""

import json
import re
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from agents_sync.codec import Codec, codec_for, explain, jsonable
from agents_sync.errors import ConfigurationError, InputError
from agents_sync.events.base import Event
from agents_sync.events.durable import UserEvent
from agents_sync.events.json_form import RESERVED_PREFIX
from agents_sync.events.live import UserProgress

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")


class _Emitter(Protocol):
    def emit(self, name: str, version: int, payload: object) -> None: ...

    def progress(self, name: str, version: int, payload: object) -> None: ...


def check_identity(name: str, version: int) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9_.]{1,64}", name):
        raise ConfigurationError(
            f"An event's name is 1 to 64 of a-z, 0-9, '_' and '.', such as 'myapp.checked'; "
            f"{name!r} is not."
        )
    if name.startswith(RESERVED_PREFIX):
        raise ConfigurationError(
            f"Names that begin with {RESERVED_PREFIX!r} are the library's. Rename {name!r}."
        )
    if type(version) is not int or version < 1:
        raise ConfigurationError(f"An event's version is an integer from 1, not {version!r}.")


def plain_data(what: str, value: object) -> Any:
    """A copy of what a user's code puts in an event. `what` names it in the error."""
    try:
        return jsonable(value)
    except ValueError as error:
        raise InputError(f"The {what} has no JSON form: {error}") from error


def user_fields(name: str, version: int, payload: object) -> dict[str, Any]:
    """The fields of a `UserEvent` or a `UserProgress`, checked."""
    check_identity(name, version)
    data = plain_data(f"payload of {name!r}", payload)
    return {"name": name, "version": version, "payload": data}


class EventType(Generic[T]):
    """A name, a version and the type of the payload."""

    def __init__(self, name: str, version: int, payload_type: "TypeForm[T]") -> None:
        check_identity(name, version)
        self.name = name
        self.version = version
        self._codec: Codec[T] = codec_for(payload_type)

    def __repr__(self) -> str:
        return f"EventType({self.name!r}, {self.version}, {self._codec.name})"

    def emit(self, ctx: _Emitter, value: T) -> None:
        """Add a durable event to the current task. It vanishes if the task fails."""
        ctx.emit(self.name, self.version, self._dump(value))

    def progress(self, ctx: _Emitter, value: T) -> None:
        """Send a live event now."""
        ctx.progress(self.name, self.version, self._dump(value))

    def decode(self, event: Event) -> T | None:
        """The payload, if the event's name, version and shape all fit. No value is converted."""
        found = self._match(event)
        return found[0] if found else None

    def _match(self, event: Event) -> tuple[T] | None:
        if not isinstance(event, UserEvent | UserProgress):
            return None
        if (event.name, event.version) != (self.name, self.version):
            return None
        try:
            return (self._codec.parse(json.dumps(event.payload), strict=True),)
        except (ValueError, TypeError):
            return None

    def _dump(self, value: T) -> object:
        try:
            return self._codec.dump(self._codec.validate(value))
        except ValueError as error:
            raise InputError(
                f"The payload of {self.name!r} must be {self._codec.name}: {explain(error)}"
            ) from error
