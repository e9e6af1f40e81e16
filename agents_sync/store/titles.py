"""The title that a thread gets from its first query."""

TITLE_LENGTH = 80


def title_of(query: str) -> str | None:
    """The beginning of `query` on one line, or `None` if it is blank."""
    line = " ".join(query.split(maxsplit=TITLE_LENGTH)[:TITLE_LENGTH])
    if len(line) > TITLE_LENGTH:
        line = line[: TITLE_LENGTH - 1].rstrip() + "…"
    return line or None
