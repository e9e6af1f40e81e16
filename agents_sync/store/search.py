"""The text in which a search looks.

A store keeps it in the same row as the message, task, title or head that it came from, so whatever
erases the one erases the other. This is the only reason that a store looks inside a record.
"""

import json
import re
import unicodedata
from contextlib import suppress

# Control characters and surrogates, some of which a database would refuse.
_UNPRINTABLE = re.compile("[\0-\x1f\ud800-\udfff]")


def folded(text: str) -> str:
    """`text` on one line, in a form that is the same in any letter case and Unicode spelling."""
    if text.isascii() and text.isprintable():
        return text.lower()
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    # Turkish pairs I with a dotless i, and a dotted I with i. All four are made alike.
    return _UNPRINTABLE.sub(" ", text).replace("i\u0307", "i").replace("\u0131", "i")


def words(search: str) -> list[str]:
    """What a conversation must contain, each anywhere in it, to be found."""
    return list(dict.fromkeys(folded(search).split()))


def searchable(record: str) -> str:
    """The folded text that people are shown of a stored message, or of those that a task said."""
    if '"text"' not in record:  # Most tasks, and every tool's result, need not be parsed.
        return ""
    data = json.loads(record)
    texts = [
        "".join([part["text"] for part in message["content"] if part["kind"] == "text"])
        for message in data.get("said", [data])
        if not message.get("hidden")
    ]
    return folded(" ".join(texts))


def partial_answer(head: str | None) -> str:
    """The folded text of an answer that was stopped. Until the next turn, only the head has it."""
    if head and '"stopped_text"' in head:
        with suppress(ValueError):  # A damaged head must not stop a migration, or a renaming.
            return folded(json.loads(head).get("stopped_text", ""))
    return ""
