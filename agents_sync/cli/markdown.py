"""Drawing Markdown while it streams in, in time that is linear in its length."""

from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import CodeBlock, Markdown, TableElement
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from agents_sync._text import terminal_safe

# rich leaves out HTML, such as the end of `List<int>`, images' addresses and references'
# definitions. With those rules off, they stay text.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["table", "strikethrough"])
    .disable(["image", "reference"])
)
_PREVIEW_SCREENS = 2


class _FoldingTable(TableElement):
    """A table that wraps a long word, such as a URL, where rich would cut it short."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _BareCode(CodeBlock):
    """A code block with no margin, since a margin would be copied along with the code."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme=self.theme, word_wrap=True)


class _Markdown(Markdown):
    elements = {
        **Markdown.elements,
        "table_open": _FoldingTable,
        "fence": _BareCode,
        "code_block": _BareCode,
    }


def _walk(tokens: list[Token]) -> Iterator[Token]:
    for token in tokens:
        yield token
        yield from _walk(token.children or [])


def lines_of(console: Console, renderable: RenderableType) -> list[Text]:
    """The lines that rich would print, without padding or blank lines around them."""
    lines = []
    for segments in console.render_lines(renderable, pad=False):
        line = Text.assemble(*[(each.text, each.style or "") for each in segments])
        line.rstrip()
        lines.append(line)
    filled = [index for index, line in enumerate(lines) if line]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def markdown_lines(console: Console, source: str, style: str = "") -> list[Text]:
    """Render Markdown. A link shows its address, since a terminal hyperlink could hide it."""
    markdown = _Markdown("", code_theme="ansi_dark", hyperlinks=False, style=style or "none")
    markdown.parsed = _PARSER.parse(terminal_safe(source))
    if any(token.level >= _PARSER.options["maxNesting"] - 1 for token in markdown.parsed):
        return lines_of(console, Text(terminal_safe(source), style))  # The parser gave up.
    for token in _walk(markdown.parsed):
        token.content = terminal_safe(token.content)  # Parsing decodes `&#x202e;` and `%1b`.
        if token.type == "softbreak":
            token.type = "hardbreak"
    return lines_of(console, markdown)


class MarkdownStream:
    """A model's text as it arrives. It stays a preview, which can be erased, until it is long."""

    def __init__(self, console: Console, style: str = "") -> None:
        self.style = style
        self._console = console
        self._width, height = console.size
        self._screenful = self._width * height
        self._raw: list[str] = []
        self._open: list[str] = []  # What has not been printed.
        self._recent = ""  # The end of that text, as far back as a preview needs.
        self._cells = 0  # Roughly how many cells of the screen it would fill.
        self._look_at = self._screenful // 2
        self._preview: list[Text] | None = None
        self._is_json: bool | None = None
        self.partly_printed = False

    @property
    def text(self) -> str:
        return "".join(self._raw)

    def add(self, text: str) -> None:
        self._raw.append(text)
        if self._is_json is None and text.strip():
            self._is_json = text.lstrip().startswith("{")
        self._keep(terminal_safe(text))

    def _keep(self, text: str) -> None:
        self._open.append(text)
        self._preview = None
        self._recent = (self._recent + text)[-_PREVIEW_SCREENS * self._screenful :]
        self._cells += len(text) + self._width * text.count("\n")

    def preview(self) -> list[Text]:
        if self._preview is None:
            self._preview = self._draft()
        return self._preview

    def _draft(self) -> list[Text]:
        """Render the unprinted text. If it is too long to format each frame, show its end plain."""
        if self._cells <= _PREVIEW_SCREENS * self._screenful:
            return self._lines(self._recent)
        end = "\n".join(self._recent.split("\n")[-self._console.height :])
        return lines_of(self._console, Text(end, self.style))

    def overflow(self) -> list[Text]:
        """Once the text fills half the screen, remove and return its finished blocks' lines."""
        if self._cells < self._look_at or self._is_json:
            return []
        source = "".join(self._open)
        # An unfinished line can seem to start a block: "1" is a paragraph until ". " follows.
        blocks = _PARSER.parse(source[: source.rfind("\n") + 1])
        starts = [each.map[0] for each in blocks if each.map and not each.level]
        rest = source.split("\n", starts[-1])[-1] if len(starts) > 1 else source
        lines = self._take(source[: len(source) - len(rest)], rest)
        # Parse again only after it has grown by a quarter, so one endless block costs linear time.
        self._look_at = max(self._screenful // 2, self._cells * 5 // 4)
        return lines

    def finish(self) -> list[Text]:
        return self._take("".join(self._open), "")

    def _take(self, finished: str, rest: str) -> list[Text]:
        lines = self._lines(finished)
        self.partly_printed |= bool(lines)
        self._open, self._recent, self._cells = [], "", 0
        self._keep(rest)
        return lines

    def _lines(self, source: str) -> list[Text]:
        if self._is_json:
            lines = lines_of(self._console, Text(source, self.style))
        else:
            lines = markdown_lines(self._console, source, self.style)
        return [Text(), *lines] if lines and self.partly_printed else lines
