"""What a stream yields in place of events: the answer's text."""

from collections.abc import Callable, Iterable

from agents_sync.events import Event, Failed, Outcome, Token
from agents_sync.runtime.delivery.stream import View


def text_view(result: Callable[[], object]) -> View:
    """The tokens' text or, if there were none, a text answer. It raises what `result` does."""
    streamed = False

    def view(event: Event) -> Iterable[str]:
        nonlocal streamed
        if type(event) is Token and not event.is_prompt:
            streamed = True
            return (event.text,)
        if isinstance(event, Failed) and isinstance(event.cause, StopAsyncIteration):
            # Raised as it is, it would end an `async for` as if the run had succeeded.
            raise RuntimeError("The run failed with StopAsyncIteration.") from event.cause
        if isinstance(event, Outcome) and isinstance(output := result(), str) and not streamed:
            return (output,)
        return ()

    return view
