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
    #: A summary of the messages before `start`.
    summary: str = ""
    #: Used by `hooks/screening.py`, where `start` is the first message not yet checked. It maps the
    #: index of each query that a guardrail changed to its new text, or `None` if that is too large.
    rewritten: Mapping[str, str | None] = field(default_factory=dict)
    #: Used by `resending.py`: the size of a request that a provider refused. `start` is then the
    #: length that the history had, so that a rewind discards the cut.
    refused_size: int = omitted_if(0)


class History:
    """The messages before the current turn, of which the older ones may be read only on demand.

    `messages` are those from index `start` on, and `fetch(start, stop)` reads earlier ones.
    """

    def __init__(
        self,
        messages: Sequence[Message] = (),
        start: int = 0,
        fetch: Callable[[int, int], Sequence[Message]] = lambda start, stop: (),
        cuts: Mapping[str, Cut] | None = None,
    ) -> None:
        self.length = start + len(messages)
        #: The cuts, by agent and policy. The journal replaces the whole mapping on a change.
        self.cuts = cuts or {}
        self._fetch = fetch
        # Replaced whole, so members that run at once share it without a lock.
        self._known = (start, tuple(messages))

    def since(self, start: int) -> tuple[Message, ...]:
        """Return the messages from `start` on. This may block, and their files may be unread."""
        first, messages = self._known
        if start < first:
            first, messages = self._known = (start, (*self._fetch(start, first), *messages))
        return messages[start - first :]

    def last_agent(self) -> str | None:
        """Return the name of the agent that has the conversation, after any handoffs."""
        for start in (max(self.length - _RECENT_MESSAGES, 0), 0):
            for message in reversed(self.since(start)):
                if message.agent:
                    return message.agent
        return None


NO_HISTORY = History()
