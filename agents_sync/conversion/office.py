"""What Word and Excel files share: a zip of XML parts going in, and Markdown tables coming out."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from io import BytesIO

from agents_sync.conversion.formats import MAX_FILE_BYTES, Unreadable

#: The limit on a document's tables, in cells. Blank cells between others count too.
MAX_CELLS = 2_000_000

_MAX_PARTS = 10_000

#: A table's row: the text of each cell that has any, by its column.
Row = Mapping[int, str]


def xml_parts(data: bytes, limit: int) -> dict[str, bytes]:
    """A document's XML by name, if it is within `limit` bytes. Pictures stay packed."""
    with zipfile.ZipFile(BytesIO(data)) as archive:
        wanted = [e for e in archive.infolist() if e.filename.lower().endswith((".xml", ".rels"))]
        if len(wanted) > _MAX_PARTS or sum([each.file_size for each in wanted]) > limit:
            raise too_large(f"{limit >> 20} MiB when unpacked")
        parts = {}
        for each in wanted:
            if each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("Office writes no other method, and their output has no bound")
            with archive.open(each) as part:  # The size in the index may be a lie.
                parts[each.filename] = xml = part.read(each.file_size)
            if b"<!DOCTYPE" in xml.replace(b"\0", b""):
                raise ValueError("Office writes no DTD, and its entities could expand without end")
    return parts


def check_elements(parts: Mapping[str, bytes], limit: int) -> None:
    if sum([xml.count(b"<") - xml.count(b"</") for xml in parts.values()]) > limit:
        raise too_large(f"{limit:,} XML elements")


def packed(parts: Mapping[str, bytes], max_elements: int) -> BytesIO:
    """A zip of the checked parts alone, so that a library cannot unpack anything else."""
    check_elements(parts, max_elements)
    with zipfile.ZipFile(result := BytesIO(), "w") as archive:
        for name, xml in parts.items():
            archive.writestr(name, xml)
    return result


def too_large(limit: str) -> Unreadable:
    return Unreadable(f"is over the limit of {limit}. Attach a part of it.")


class Allowance:
    """Counts a document's cells and text as they are made, since a few bytes can stand for many."""

    def __init__(self) -> None:
        self._cells = self._characters = 0

    def spend(self, *, cells: int = 0, characters: int = 0) -> None:
        self._cells += cells
        self._characters += characters
        if self._cells > MAX_CELLS:
            raise too_large(f"{MAX_CELLS:,} cells")
        if self._characters > MAX_FILE_BYTES:
            raise too_large(f"{MAX_FILE_BYTES >> 20} MiB of text")


def table(rows: Sequence[Row], allowance: Allowance) -> str:
    """A Markdown table, without its blank rows and columns."""
    rows = [row for row in rows if row]
    columns = sorted({column for row in rows for column in row})
    allowance.spend(characters=3 * len(rows) * len(columns))
    lines = [" | ".join([_escaped(row.get(column, "")) for column in columns]) for row in rows]
    if lines:
        lines.insert(1, " | ".join(["---"] * len(columns)))
    return "\n".join([f"| {line} |" for line in lines])


def _escaped(text: str) -> str:
    return re.sub(r"[\r\n]+", "<br>", text).replace("|", r"\|")
