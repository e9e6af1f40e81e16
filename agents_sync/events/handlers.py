"""Listeners with more structure than one function."""

from collections.abc import Callable
from copy import copy
from typing import Any, Generic, Never, overload

from typing_extensions import TypeVar

from agents_sync.errors import ConfigurationError
from agents_sync.events.base import Event
from agents_sync.events.event_type import EventType
from agents_sync.events.live import Nested
from agents_sync.events.outcomes import Completed, Suspended, error_of

E = TypeVar("E", bound=Event)
T = TypeVar("T")
S = TypeVar("S")
R_co = TypeVar("R_co", covariant=True, default=Never)


class Listener:
    """Receives a run's events.

    Override what you need. All three are called on the listener's own dispatcher thread.
    """

    def on_event(self, event: Event) -> None:
        """Called with each event, the last one included."""

    def on_complete(self, outcome: Completed[Any] | Suspended) -> None:
        """Called after the run has completed or suspended."""

    def on_error(self, error: BaseException) -> None:
        """Called instead if it failed or was cancelled, or the subscription was disconnected."""

    def __call__(self, event: Event) -> None:
        self.on_event(event)
        if isinstance(event, Completed | Suspended):
            self.on_complete(event)
        elif (error := error_of(event)) is not None:
            self.on_error(error)


class EventHandlers(Generic[R_co]):
    """An immutable listener that calls one handler for each type of event."""

    def __init__(self) -> None:
        self._routes: dict[tuple[str, int], tuple[Any, Callable[[Any], Any]]] = {}
        self._children: dict[str, Callable[[Event], Any]] = {}
        self._otherwise: Callable[[Event], Any] | None = None

    @overload
    def on(self, kind: type[E], handler: Callable[[E], S]) -> "EventHandlers[R_co | S]": ...

    @overload
    def on(self, kind: EventType[T], handler: Callable[[T], S]) -> "EventHandlers[R_co | S]": ...

    def on(self, kind: Any, handler: Callable[[Any], Any]) -> "EventHandlers[Any]":
        """Also handle an event class, or an `EventType`'s payload. The last `on` for it wins."""
        is_event = isinstance(kind, type) and issubclass(kind, Event) and kind.name
        if not is_event and not isinstance(kind, EventType):
            raise ConfigurationError(
                f"Give one kind of event, such as Token, or an EventType, not {kind!r}. "
                "For a whole family of events, use otherwise()."
            )
        handlers = copy(self)
        handlers._routes = {**self._routes, (kind.name, kind.version): (kind, _checked(handler))}
        return handlers

    def on_child(self, child: str, handler: Callable[[Event], S]) -> "EventHandlers[R_co | S]":
        """Also pass the live events of the subagent named `child`, unwrapped, to `handler`."""
        if not isinstance(child, str):
            raise ConfigurationError(f"on_child takes the subagent's name, not {child!r}.")
        handlers = copy(self)
        handlers._children = {**self._children, child: _checked(handler)}
        return handlers

    def otherwise(self, handler: Callable[[Event], S]) -> "EventHandlers[R_co | S]":
        """Handle notices, and whatever else is unmatched or cannot be decoded."""
        handlers = copy(self)
        handlers._otherwise = _checked(handler)
        return handlers

    def dispatch(self, event: Event) -> R_co | None:
        """Call the event's handler in this thread, and pass on what it returned."""
        results = self._results(event)
        return results[0] if results else None

    def __call__(self, event: Event) -> R_co | None:
        return self.dispatch(event)

    def _results(self, event: Event) -> tuple[R_co, ...]:
        """What the event's handler returned, or nothing if it has none."""
        if isinstance(event, Nested) and event.child in self._children:
            child = self._children[event.child]
            if not isinstance(child, EventHandlers):
                return (child(event.event),)
            if results := child._results(event.event):
                return results
        elif route := self._routes.get((event.name, event.version)):
            kind, handler = route
            if found := kind._match(event) if isinstance(kind, EventType) else (event,):
                return (handler(found[0]),)
        return (self._otherwise(event),) if self._otherwise else ()

    def _handlers(self) -> list[Callable[[Any], Any]]:
        routed = [handler for _, handler in self._routes.values()]
        return [*routed, *self._children.values(), *filter(None, [self._otherwise])]

    def _wants(self, event: Event, nested: bool) -> bool:
        """Whether any handler takes this event. `on_child` asks for that subagent's events."""
        if (event.name, event.version) in self._routes:
            return True
        if isinstance(event, Nested):
            return event.child in self._children or (nested and self._otherwise is not None)
        return self._otherwise is not None


def _checked(handler: Callable[[T], S]) -> Callable[[T], S]:
    if not callable(handler):
        raise ConfigurationError(
            f"A handler is a function of one argument, not a {type(handler).__name__}. "
            "Pass it without calling it."
        )
    return handler
