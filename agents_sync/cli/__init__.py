"""The terminal: `live_show`, and the `agents-sync` command.

rich and prompt_toolkit are imported by whatever draws, so `--help` and `run` start without them.
"""

from collections.abc import Sequence
from typing import Any, TypeVar, overload

from agents_sync.checks import UserScope, check_list
from agents_sync.cli.commands import main
from agents_sync.compose.runnable import Runnable
from agents_sync.errors import ConfigurationError
from agents_sync.model import File

__all__ = ["live_show", "main"]

IN = TypeVar("IN")
OUT = TypeVar("OUT")


@overload
def live_show(
    runnable: Runnable[Any, Any],
    /,
    *,
    thread_id: str | None = None,
    tenant_id: str | None = None,
    user_id: UserScope = ...,
    about: str | None = None,
    timeout: float | None = None,
    context: Any = None,
    attachments: Sequence[File] = (),
) -> None: ...


@overload
def live_show(
    runnable: Runnable[IN, OUT],
    input: IN,
    /,
    *,
    thread_id: str | None = None,
    tenant_id: str | None = None,
    user_id: UserScope = ...,
    about: str | None = None,
    timeout: float | None = None,
    context: Any = None,
    attachments: Sequence[File] = (),
) -> OUT: ...


def live_show(
    runnable: Runnable[Any, Any],
    input: Any = ...,
    /,
    *,
    thread_id: str | None = None,
    tenant_id: str | None = None,
    user_id: UserScope = ...,
    about: str | None = None,
    timeout: float | None = None,
    context: Any = None,
    attachments: Sequence[File] = (),
) -> Any:
    """Chat with `runnable` in the terminal, and block until the user leaves.

    Given an `input`, show that one turn instead, and return or raise as `invoke` does. Without a
    `thread_id`, the conversation is kept in memory. `timeout` applies to each run, and
    `attachments` go with the first message.
    """
    from agents_sync.cli.chat import Chat
    from agents_sync.cli.conversation import open_conversation

    if not isinstance(runnable, Runnable):
        raise ConfigurationError(
            f"live_show takes an agent, an operator or a graph, not a {type(runnable).__name__}."
        )
    with open_conversation(
        runnable,
        None,
        thread_id,
        tenant_id=tenant_id,
        user_id=user_id,
        about=about,
        timeout=timeout,
        context=context,
    ) as conversation:
        chat = Chat(conversation, check_list("attachments", attachments, File))
        return chat.repl() if input is ... else chat.once(input)
