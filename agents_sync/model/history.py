"""A conversation's earlier turns. A long one is read from its store only as far back as needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field

from agents_sync.codec.plain import omitted_if
from agents_sync.frozen import frozen
from agents_sync.model import Message

_RECENT_MESSAGES = 16


@frozen()
class Cut:
    """What one agent's compaction leaves out. It is stored, and the numbers index the history."""

    #: The first message that is sent.
    start: int = 0
    #: The first message whose files are sent.
    files_from: int = 0
    #: Stands for the messages before `start`.
    summary: str = ""
    #: Only in the cut of an agent's input guardrails, whose `start` is the first message that they
    #: have not checked: by index, the queries that they changed. `None` is one too large to keep.
    rewritten: Mapping[str, str | None] = field(default_factory=dict)
    #: If it records a provider's refusal: the size that was refused. `start` is then the length
    #: that the history had, so that a rewind forgets it.
    refused_size: int = omitted_if(0)


class History:
    """`messages` are those from `start` on. `fetch(start, stop)` reads earlier ones."""

    def __init__(
        self,
        messages: Sequence[Message] = (),
        start: int = 0,
        fetch: Callable[[int, int], Sequence[Message]] = lambda start, stop: (),
        cuts: Mapping[str, Cut] | None = None,
    ) -> None:
        self.length = start + len(messages)
        #: By agent and policy. The journal replaces this whole when it commits a new one.
        self.cuts = cuts or {}
        self._fetch = fetch
        # Replaced whole, so members that run at once share it without a lock.
        self._known = (start, tuple(messages))

    def since(self, start: int) -> tuple[Message, ...]:
        """This may block on the store. Files in the messages may not have been read yet."""
        first, messages = self._known
        if start < first:
            first, messages = self._known = (start, (*self._fetch(start, first), *messages))
        return messages[start - first :]

    def last_agent(self) -> str | None:
        """The agent that has the conversation."""
        for start in (max(self.length - _RECENT_MESSAGES, 0), 0):
            for message in reversed(self.since(start)):
                if message.agent:
                    return message.agent
        return None


NO_HISTORY = History()
