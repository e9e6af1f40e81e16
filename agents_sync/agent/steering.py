"""Reading the messages that arrive while an agent is answering. Each is a task, so it replays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from agents_sync.conversations.inbox import Withdrawn
from agents_sync.conversations.steering import Steering
from agents_sync.events import Steered
from agents_sync.frozen import frozen
from agents_sync.kernel.scope import Scope
from agents_sync.model import Message
from agents_sync.model.messages import FileReader, read_message

#: Gives a user's message as one agent's input guardrails pass it. It is called within a task.
Screen = Callable[[Scope, Message], Message]


def read_steers(
    scope: Scope, steering: Steering, number: int, screen: Screen | None, *, last: bool
) -> list[Message]:
    """The steers that come before model call `number`.

    With `last`, the agent has answered, and makes that call only if there are any.
    """
    model_task = f"model-{number}"
    name = f"steer-{number}.{scope.begun.get(model_task, 0)}"
    read: list[Message] = []
    # In a replay, a model call that has finished read only the steers that are stored.
    while scope.has_finished(name) or (
        not scope.has_finished(model_task) and steering.has_next(last=last and not read)
    ):
        position = scope.begun.get(name, 0)
        try:
            work = partial(_take, steering, screen)
            read.append(scope.perform(name, work, _MessageCodec(scope.journal.read_file)))
        except Withdrawn:
            scope.begun[name] = position
    return read


def _take(steering: Steering, screen: Screen | None, task: Scope) -> Message:
    message = steering.next()
    passed = screen(task, message) if screen else message
    task.in_task().messages.append(passed)  # Even a member's steer goes into the history.
    task.record(Steered, message_id=message.id, hidden=message.hidden)
    steering.take(task.in_task().key, rewritten=passed != message)
    return passed


def screened(scope: Scope, exchange: Sequence[Message], screen: Screen) -> list[Message]:
    """A turn's messages after its query, as an agent that takes the turn over may read them."""
    codec = _MessageCodec(scope.journal.read_file)
    return [
        scope.perform("input-steer", partial(_screen, screen, each), codec)
        if each.role == "user"
        else each
        for each in exchange
    ]


def _screen(screen: Screen, message: Message, task: Scope) -> Message:
    return screen(task, message)


@frozen()
class _MessageCodec:
    read_file: FileReader

    def store(self, message: Message) -> Any:
        return message

    def restore(self, data: Any) -> Message:
        return read_message(data, self.read_file)
