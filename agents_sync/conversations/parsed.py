"""The messages that this process has lately parsed, so that a turn parses only the new ones.

Every turn still reads its history from the store, and a message is looked up by the text that was
read. So nothing here can be stale, whatever another process has changed.
"""

import threading
from collections.abc import Callable, Iterable, Sequence

from agents_sync.model import Message
from agents_sync.model.messages import files_in

#: A shorter history is quick to parse, and is not kept.
_FEWEST_MESSAGES = 32
#: How much stored text is kept, over all conversations. In memory it takes several times that.
_MOST_CHARACTERS = 4_000_000


class ParsedHistories:
    """The histories of the conversations that had a turn most recently, by incarnation."""

    def __init__(self) -> None:
        # Guards both. A history is taken out while it is used, and so is not shared.
        self._lock = threading.RLock()
        self._kept: dict[str, tuple[dict[str, Message], int]] = {}
        self._size = 0

    def read(
        self,
        incarnation: str,
        texts: Sequence[str],
        parse: Callable[[Sequence[str]], tuple[Message, ...]],
    ) -> tuple[Message, ...]:
        """The same as `parse(texts)`, where `texts` are a conversation's stored messages."""
        known = self._take(incarnation)
        size = sum(map(len, texts))
        if len(texts) < _FEWEST_MESSAGES or size > _MOST_CHARACTERS:
            return parse(texts)
        new = [text for text in texts if text not in known]
        known.update(zip(new, parse(new), strict=True))
        messages = tuple([known[text] for text in texts])
        if len(known) > len(texts):  # Some have been erased.
            known = dict(zip(texts, messages, strict=True))
        for text in {*new}:
            if files_in(known[text]):  # A file belongs to the run that read it, and may be large.
                del known[text]
        self._keep(incarnation, known, size)
        return messages

    def forget(self, incarnations: Iterable[str]) -> None:
        for incarnation in incarnations:
            self._take(incarnation)

    def _take(self, incarnation: str) -> dict[str, Message]:
        with self._lock:
            known, size = self._kept.pop(incarnation, ({}, 0))
            self._size -= size
            return known

    def _keep(self, incarnation: str, known: dict[str, Message], size: int) -> None:
        with self._lock:
            self._take(incarnation)
            self._kept[incarnation] = known, size
            self._size += size
            while self._size > _MOST_CHARACTERS:
                self._take(next(iter(self._kept)))
