"""A stored conversation as text. Files appear by name and size, and are never read."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.text import Text

from agents_sync._text import (
    clock_text,
    count_text,
    file_text,
    one_line,
    pending_text,
    source_text,
    terminal_safe,
)
from agents_sync.cli.markdown import markdown_lines
from agents_sync.cli.screen import Screen
from agents_sync.cli.tables import state_text
from agents_sync.conversations import ThreadStatus
from agents_sync.model import File, Message

_ENDINGS = {
    "stopped": "This answer was stopped.",
    "failed": "This turn failed.",
    "cut_off": "This answer was cut off by the token limit.",
}


def print_thread(status: ThreadStatus, messages: Sequence[Message]) -> None:
    screen = Screen()
    screen.print(_heading(status))
    print_messages(screen, messages, status.agent_id)
    for item in status.pending:
        screen.print([Text(), Text(f"? {pending_text(item)}", "bold yellow")])
    for waiting in status.inbox:
        when = f", due {clock_text(waiting.due)}" if waiting.timed else ""
        screen.say(one_line(f"… waiting ({waiting.request_id}{when}): {waiting.text}", 300), "dim")


def print_removed(screen: Screen, messages: Sequence[Message], agent: str | None = None) -> None:
    turns = len({message.turn for message in messages})
    screen.say(f"Removed {count_text(turns, 'turn')}:", "yellow")
    print_messages(screen, messages, agent)


def print_messages(screen: Screen, messages: Sequence[Message], agent: str | None) -> None:
    """Print a conversation's messages. `agent` is the speaker until a message names another."""
    speaker = None
    for message in messages:
        agent = message.agent or agent
        if message.role == "user":
            speaker = None
            mark = ("› (hidden) ", "dim") if message.hidden else ("› ", "bold")
            screen.print([Text(), Text.assemble(mark, terminal_safe(message.text))])
            screen.print(map(file_line, message.files))
        elif message.role == "assistant":
            if speaker != (name := message.by or agent or "assistant"):
                speaker = name
                screen.print([Text(), Text(f"● {one_line(name)}", "bold cyan")])
            screen.print(markdown_lines(screen.console, message.text))
            for source in message.sources:
                screen.say(source_text(source), "cyan")
            for call in message.tool_calls:
                screen.say(f"→ {one_line(f'{call.name} {call.arguments}')}")
        for result in message.tool_results:
            mark = ("✗ ", "red") if result.is_error else ("✓ ", "green")
            content = (f"  {one_line(result.content)}", "dim")
            screen.print([Text.assemble(mark, one_line(result.name), content)])
            screen.print(map(file_line, result.files))
        if message.rating:
            why = f": {one_line(message.rating_comment, 2000)}" if message.rating_comment else ""
            screen.say(f"Rated {'up' if message.rating > 0 else 'down'}{why}", "magenta")
        if message.ending:
            screen.say(f"■ {_ENDINGS[message.ending]}", "yellow")
        if message.refused:
            screen.say("■ The provider refused this, so it is not sent again.", "yellow")


def file_line(file: File) -> Text:
    return Text(f"  + {file_text(file.name, file.media_type, file.size)}", "magenta")


def message_data(message: Message) -> dict[str, Any]:
    return {
        "role": message.role,
        "agent": message.agent,
        "text": message.text,
        "stopped": message.stopped,
        "refused": message.refused,
        **{
            name: getattr(message, name)
            for name in ("id", "time", "turn", "by", "hidden", "ending", "rating", "rating_comment")
        },
        "files": _files_data(message.files),
        "sources": list(map(asdict, message.sources)),
        "tool_calls": [
            {"id": call.id, "name": call.name, "arguments": call.arguments}
            for call in message.tool_calls
        ],
        "tool_results": [
            {
                "call_id": result.call_id,
                "name": result.name,
                "content": result.content,
                "is_error": result.is_error,
                "files": _files_data(result.files),
            }
            for result in message.tool_results
        ],
    }


def _files_data(files: Sequence[File]) -> list[dict[str, Any]]:
    return [{"name": f.name, "media_type": f.media_type, "size": f.size} for f in files]


def _heading(status: ThreadStatus) -> Iterator[Text]:
    yield Text(one_line(status.title or status.thread_id, 500), "bold")
    times = f"created {clock_text(status.created_at)} · updated {clock_text(status.updated_at)}"
    yield Text.assemble(state_text(status), (f" · {times}", "dim"))
    facts = {"user": status.user_id, "about": status.about, "taken over by": status.taken_over_by}
    if known := [f"{name} {one_line(value, 300)}" for name, value in facts.items() if value]:
        yield Text(" · ".join(known), "dim")
    if status.metadata:
        yield Text(terminal_safe(json.dumps(status.metadata, ensure_ascii=False)), "dim")
