"""The tool calls of a composition's members, which are in its tasks and not in the history."""

import re
from collections.abc import Iterable

from agents_sync.conversations.contents import Contents
from agents_sync.conversations.files import loaded
from agents_sync.conversations.records import reading
from agents_sync.events import DurableEvent, ToolExecuted
from agents_sync.model import Message
from agents_sync.model.messages import read_message, read_part

_TASK = re.compile(r"(.*/)(?:model|tool)-(\d+)(?:-(\d+))?(?:#\d+)?")


def tool_messages(contents: Contents, log: Iterable[DurableEvent]) -> list[Message]:
    """For each call that a member of the latest turn finished, the call and then its result."""
    agents = {event.task: event.agent_id for event in log if isinstance(event, ToolExecuted)}
    replies: dict[tuple[str, str], Message] = {}
    messages, read_file = [], contents.files.file
    with reading():
        for key, stored in contents.results.items():
            if not (task := _TASK.fullmatch(key)):
                continue
            member, step, index = task.groups()
            match stored:
                case {"message": reply} if index is None:
                    replies[member, step] = read_message(reply, read_file)
                case {"call_id": _} if index and (reply := replies.get((member, step))):
                    call, result = reply.tool_calls[int(index)], read_part(stored, read_file)
                    messages.append(Message("assistant", (call,), agents.get(key)))
                    messages.append(Message("tool", (result,), agents.get(key)))
    return list(map(loaded, messages))
