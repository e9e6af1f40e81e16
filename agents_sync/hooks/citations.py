"""Numbering a conversation's sources, and finding those that an answer cites.

All agents in a conversation share one numbering. So "[3]" means the same in a later turn, in a
summary, in a subagent's report and in the text that one member passes to the next.

The outermost agent's sources are in its messages. A member leaves no messages, so it commits a
`Note` of the sources that it found or cited, and a recovered turn reads those back.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace

from agents_sync.codec import Record, to_text
from agents_sync.frozen import frozen
from agents_sync.kernel.scope import Scope
from agents_sync.model import Message, Source
from agents_sync.model.citations import by_number, named, numbers_in, sources_in, texts_in

#: The prefix of the name under which a note is committed.
NOTE = "sources!"


@frozen()
class Note:
    """The sources that a member's tool returned or, with an `answer`, that its answer cites."""

    sources: tuple[Source, ...]
    answer: str = ""


_NOTE = Record(Note)


class _Index:
    """One run's notes and source numbers. Each is read from the journal when first needed."""

    def __init__(self) -> None:
        # Guards all below. It is held while the history is read, so that two tools which return
        # sources at once cannot be given the same number.
        self.lock = threading.RLock()
        self.notes: dict[str, Note] | None = None
        self.numbers: dict[Source, int] | None = None
        self.highest = 0


class Citations:
    """The conversation's sources, as seen from one scope. Its methods may block on the store."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        # A run with no conversation of its own shares its caller's numbers, since the caller may
        # pass its answer on.
        run, path = scope._run, scope.prefix
        while run.caller and run.request.thread_id is None and not run.request.history:
            if run.caller._run.inherited or run.caller._run.finished.is_set():
                break
            run, path = run.caller._run, (*run.caller.prefix, run.id, *path)
        self._journal, kept = run.journal, run.extensions
        self._index: _Index = kept.get(_Index) or kept.setdefault(_Index, _Index())
        self._path = "".join([f"{step}/" for step in path])

    def numbered(self, source: Source) -> Source:
        """Return the source with its number: the one that it has had before, or else the next."""
        journal, index = self._journal, self._index
        with index.lock:
            if index.numbers is None:
                said = sources_in([*journal.history.since(0), *journal.messages])
                known = by_number([*said, *self._noted()])
                index.numbers = {each: number for number, each in known.items()}
                index.highest = max(known, default=0)
            if source not in index.numbers:
                index.highest = index.numbers[source] = index.highest + 1
            return replace(source, number=index.numbers[source])

    def cited(self, reply: str, turn: Sequence[Message], prompt: str) -> tuple[Source, ...]:
        """The sources that a model's `reply` names, among those that the model could know of.

        `turn` is what it has read in this turn. Another member may have written its query or its
        `prompt`, and cited sources there.
        """
        if not (numbers := numbers_in(reply)):
            return ()
        known = by_number(sources_in(turn))
        if not known.keys() >= set(numbers):
            passed_on = named(numbers_in(prompt, turn[0].text), by_number(self._noted()))
            known |= by_number([*sources_in(self._scope.history.since(0)), *passed_on])
        return named(numbers, known)

    def note(self, sources: Sequence[Source], answer: str = "") -> None:
        """Record what the current task found or cited, unless its message in the history will."""
        scope = self._scope
        is_own = scope._run.journal is self._journal
        if sources and not (is_own and scope.writes_history):
            name, note = f"{NOTE}{os.urandom(6).hex()}", Note(tuple(sources), answer)
            if is_own:
                scope.remember(name, note, _NOTE)
            with self._index.lock:
                self._notes()[f"{self._path}{name}"] = note

    def answers(self) -> list[Note]:
        """The answers that cite something, of the members that have run within this scope."""
        with self._index.lock:
            notes = self._notes().items()
            return [note for key, note in notes if note.answer and key.startswith(self._path)]

    def _noted(self) -> list[Source]:
        with self._index.lock:
            return [source for note in self._notes().values() for source in note.sources]

    def _notes(self) -> dict[str, Note]:
        index, journal = self._index, self._journal
        if index.notes is None:
            keys = [key for key in journal.finished() if key.rpartition("/")[2].startswith(NOTE)]
            index.notes = {key: note for key in keys for note in journal.recall(key, _NOTE) or ()}
        return index.notes


def still_cited(output: object, answers: Sequence[Note]) -> tuple[Source, ...]:
    """The sources of these answers that still apply to an output which was made from them.

    A numbered source applies if the output names it. A page from a provider's search has no number,
    and applies if the output holds the whole answer that cited it.
    """
    if not answers:
        return ()
    whole = to_text(output)
    known = by_number([source for each in answers for source in each.sources])
    return tuple(dict.fromkeys([*named(numbers_in(whole), known), *_pages(whole, answers)]))


def _pages(whole: str, answers: Sequence[Note]) -> Iterator[Source]:
    texts = [whole, *texts_in(whole)]
    for each in answers:
        if any(each.answer.strip() in text for text in texts):
            yield from (source for source in each.sources if not source.number)
