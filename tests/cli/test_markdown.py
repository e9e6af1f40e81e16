import io
import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from agents_sync._text import call_text, duration_text, one_line, terminal_safe
from agents_sync.cli import markdown
from agents_sync.cli.markdown import MarkdownStream, markdown_lines

REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def console(height=10):
    return Console(file=io.StringIO(), width=40, height=height, force_terminal=True)


def plain(lines):
    return "\n".join(line.plain for line in lines)


def streamed(source, size, height=10):
    text, lines = MarkdownStream(console(height)), []
    for start in range(0, len(source), size):
        text.add(source[start : start + size])
        lines += text.overflow()
    return lines + text.finish()


def test_no_control_character_survives_and_json_keeps_its_meaning():
    everything = "".join(map(chr, [*range(0xD800), 0xDC00, *range(0xE000, 0x10000)]))
    for character in set(terminal_safe(everything)) - set("\n\t"):
        assert unicodedata.category(character) not in ("Cc", "Cs")
        assert unicodedata.bidirectional(character) not in REORDERING
    assert json.loads(terminal_safe(json.dumps(everything, ensure_ascii=False))) == everything


def test_ordinary_text_is_left_alone():
    text = "é\tשלום\u200f 👩\u200d💻 می\u200cخواهم [bold]\n"
    assert terminal_safe(text) == text


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("[red]a[/red] :smile: [/oops]", "[red]a[/red] :smile: [/oops]"),
        ("a &#x202e;b", "a \\u202eb"),
        ("<http://a/%1b%5b2J>", "http://a/\\u001b[2J (http://a/%1b%5b2J)"),
        ("[bank](http://evil.test)", "bank (http://evil.test)"),
        ("![cat](http://a/b.png)", "!cat (http://a/b.png)"),
        ("a List<int> b", "a List<int> b"),
        ("<div>\nkept\n</div>", "<div>\nkept\n</div>"),
        ("[1]: http://a/", "[1]: http://a/"),
        ("one\r\ntwo", "one\ntwo"),
        ("**bold** `code`", "bold code"),
    ],
)
def test_markdown_hides_nothing_and_drives_nothing(source, shown):
    lines = markdown_lines(console(), source)
    assert plain(lines) == shown
    assert not any(getattr(span.style, "link", None) for line in lines for span in line.spans)


@pytest.mark.parametrize(
    "source",
    [
        f"| a | b |\n|---|---|\n| {'Z' * 90} | c |",
        ">" * 25 + " Z\n\nZ",
        "".join(f"{'  ' * depth}- Z\n" for depth in range(12)) + "\nZ",
        f"```\n{'Z' * 90}\n```",
    ],
    ids=["wide cell", "deep quote", "deep list", "wide code"],
)
def test_no_text_is_lost(source):
    assert plain(streamed(source, 5)).count("Z") == source.count("Z")


BLOCKS = [
    "# Title\n",
    "Some *words* here.\n",
    "Under\n---\n",
    "1. one\n\n2. two\n\n   more\n\n3. three\n",
    "```python\nx = 1\n\n# not a title\n\n\ny = 2\n```\n",
    "| a | b |\n|---|---|\n| 1 | 2 |\n",
    "> quoted\n",
    "- a\n  - b\n",
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(BLOCKS), min_size=1, max_size=8), st.integers(1, 30))
def test_streaming_gives_the_lines_that_the_whole_text_would(blocks, size):
    source = "\n".join(blocks)
    whole = markdown_lines(console(), source)
    assert [line.plain for line in streamed(source, size, height=4) if line] == [
        line.plain for line in whole if line
    ]


@pytest.mark.parametrize(
    ("opening", "piece"),
    [("", "A paragraph.\n\n"), ("```\n", "code\n\n"), ("", "- item\n"), ("", "endless ")],
)
def test_the_text_that_is_parsed_grows_in_step_with_the_answer(opening, piece, monkeypatch):
    parsed, parse = [], markdown._PARSER.parse
    monkeypatch.setattr(
        markdown._PARSER, "parse", lambda text: parsed.append(len(text)) or parse(text)
    )
    source = opening + piece * 600
    assert streamed(source, 4)
    assert sum(parsed) < 8 * len(source)


def test_a_preview_of_a_huge_block_is_its_end():
    text = MarkdownStream(console())
    text.add("```\n" + "".join(f"line {number}\n" for number in range(5000)))
    assert len(text.preview()) <= 10
    assert text.preview()[-1].plain == "line 4999"


def test_json_is_not_read_as_markdown():
    assert plain(streamed('{"a": "__init__ *x*"}', 3)) == '{"a": "__init__ *x*"}'


def test_a_call_shows_what_is_invisible():
    assert call_text("rm", {"path": "a\u200b\nb", "x, y": 1}) == 'rm(path="a\\u200b\\nb", "x, y"=1)'


def test_short_forms():
    assert one_line("a\nb" + "c" * 9, 5) == "a bcc…"
    assert list(map(duration_text, [0, 0.0123, 0.9999, 59.99, 119.7])) == [
        "<1 ms",
        "12 ms",
        "1.0 s",
        "1 min 0 s",
        "2 min 0 s",
    ]
