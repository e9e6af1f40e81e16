"""What an answer may cite."""

from dataclasses import field

from agents_sync.frozen import frozen


@frozen(slots=True)
class Source:
    """A page or a passage that an answer may cite. A tool may return any number of them.

    The model reads all three fields, and a browser gets only the `title` and a safe `url`. Treat
    each as untrusted text.

    The runtime sets `number`, by which an answer cites the source, as in "[2]". An equal source has
    the same number throughout a conversation. A page that a provider's search cites has none.
    """

    title: str
    url: str | None = None
    text: str = ""
    number: int | None = field(default=None, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        # These often come from a database or from Django: null, blank, or lazily translated.
        object.__setattr__(self, "title", _text(self.title).strip())
        object.__setattr__(self, "url", _text(self.url).strip() or None)
        object.__setattr__(self, "text", _text(self.text))


def _text(value: object) -> str:
    return "" if value is None else str.__str__(str(value))
