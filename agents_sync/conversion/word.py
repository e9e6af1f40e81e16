"""A Word document as Markdown. mammoth's own Markdown loses tables, so this goes through HTML."""

import re
from typing import Any
from xml.etree import ElementTree

import mammoth
from markdownify import MarkdownConverter

from agents_sync.conversion import numbering, office
from agents_sync.conversion.formats import Unreadable

MAX_UNPACKED_BYTES = 8 * 2**20
#: mammoth holds all the XML as objects, and each element takes it about a kilobyte.
MAX_ELEMENTS = 200_000

_MAX_COLUMNS = 63  # Word's own limit
_STYLES = "p.Title => h1:fresh\ncomment-reference => sup"
_DRAWING = rb'(?s)(?=<w:drawing[\s>](?:(?!</?w:drawing).)*? uri="[^"]{0,99}/%b")'
#: mammoth drops these elements and their text, so each is rewritten as one that it reads.
_REWRITES = {
    # Fields such as a mail merge's, right-to-left text, and text with a reading above it.
    rb"(</?)(?:w:(?:fldSimple|dir|bdo|ruby|rubyBase)|m:oMathPara)(?=[\s/>])": rb"\1w:smartTag",
    rb"(</?)w:(?:cr|ptab)(?=[\s/>])": rb"\1w:br",
    rb"(?=<m:oMath[\s>])": rb"<w:r><w:t>[Equation left out]</w:t></w:r>",
    **{
        _DRAWING % kind: rb"<w:t>[%b left out]</w:t>" % kind.title()
        for kind in (b"chart", b"diagram")
    },
    # A row that starts in a later column.
    rb'(?s)<w:gridBefore (w:val="\d\d?") ?/>(.{0,500}?</w:trPr>)': (
        rb"\2<w:tc><w:tcPr><w:gridSpan \1/></w:tcPr></w:tc>"
    ),
}


def markdown(data: bytes) -> str:
    parts = office.xml_parts(data, MAX_UNPACKED_BYTES)
    readable = {name: _rewritten(xml) for name, xml in parts.items()}
    office.check_elements(readable, MAX_ELEMENTS)  # Numbering would parse them all.
    html = mammoth.convert_to_html(
        office.packed(numbering.written_out(readable), MAX_ELEMENTS),
        style_map=_STYLES,
        include_embedded_style_map=False,
        convert_image=mammoth.images.img_element(lambda image: {}),  # It is never opened.
    ).value
    if not re.sub(r"<[^>]*>", "", html).strip():
        raise Unreadable("has no text. If it holds pictures or scans, export a PDF.")
    body = _Converter().convert(html).strip()
    return "\n\n".join([*_margins(parts, "header"), body, *_margins(parts, "footer")])


def _rewritten(xml: bytes) -> bytes:
    for pattern, replacement in _REWRITES.items():
        xml = re.sub(pattern, replacement, xml)
    return xml


def _margins(parts: dict[str, bytes], kind: str) -> list[str]:
    """The pages' headers or footers, which mammoth skips. A letter's sender is often only there."""
    texts = []
    for name, xml in parts.items():
        if re.fullmatch(rf"word/{kind}\d*\.xml", name):
            words = [
                each.text or "" if each.tag.endswith("}t") else " "
                for each in ElementTree.fromstring(xml).iter()
                if each.tag.endswith(("}t", "}p", "}tab", "}br"))
            ]
            texts.append(" ".join("".join(words).split()))
    return [f"[Page {kind}: {text}]" for text in dict.fromkeys(texts) if text]


class _Converter(MarkdownConverter):
    """markdownify calls `convert_<tag>` for each element, with the Markdown of its children."""

    def __init__(self) -> None:
        super().__init__(
            heading_style="ATX",
            bullets="-",
            sup_symbol="<sup>",
            sub_symbol="<sub>",
            escape_asterisks=False,
            escape_underscores=False,
        )
        self._allowance = office.Allowance()

    def convert_img(self, el: Any, text: str, parent_tags: Any) -> str:
        return f"[Picture left out: {el['alt']}]" if el.get("alt") else "[Picture left out]"

    def convert_input(self, el: Any, text: str, parent_tags: Any) -> str:
        return "[x]" if el.get("checked") else "[ ]"

    def convert_li(self, el: Any, text: str, parent_tags: Any) -> str:
        if el.parent.name == "ol" and not el.get("id"):  # It has its number, unless it is a note.
            return text.strip().replace("\n", "\n   ") + "\n"
        return str(super().convert_li(el, text, parent_tags))  # type: ignore[misc]

    def convert_td(self, el: Any, text: str, parent_tags: Any) -> str:
        el["markdown"] = text.strip()
        return ""

    convert_th = convert_td

    def convert_p(self, el: Any, text: str, parent_tags: Any) -> str:
        return f"\n\n{text.strip()}\n\n"  # markdownify would run a cell's paragraphs together.

    def convert_tr(self, el: Any, text: str, parent_tags: Any) -> str:
        return ""

    def convert_table(self, el: Any, text: str, parent_tags: Any) -> str:
        """Lay a table out. markdownify ignores `rowspan`, and would shift values sideways."""
        lines = [each for each in el.find_all("tr") if each.find_parent("table") is el]
        rows: list[dict[int, str]] = []
        covered_until: dict[int, int] = {}  # For each column, the row after its merged cell.
        for number, line in enumerate(lines):
            rows.append({})
            column = 0
            for cell in line.find_all(["td", "th"], recursive=False):
                while covered_until.get(column, 0) > number:
                    column += 1
                if cell["markdown"]:
                    rows[-1][column] = cell["markdown"]
                for _ in range(min(int(cell.get("colspan", 1)), _MAX_COLUMNS)):
                    covered_until[column] = number + int(cell.get("rowspan", 1))
                    column += 1
            self._allowance.spend(cells=column)
        return f"\n\n{office.table(rows, self._allowance)}\n\n"
