"""An Excel workbook as Markdown: a table for each sheet, with values as the sheet means them."""

import re
from collections.abc import Callable, Iterator
from datetime import datetime, time, timedelta
from functools import lru_cache
from io import BytesIO
from itertools import repeat
from typing import Any

from openpyxl import load_workbook

from agents_sync.conversion import office
from agents_sync.conversion.formats import Unreadable

# Each is about half a million cells that have values.
MAX_UNPACKED_BYTES = 24 * 2**20
MAX_ELEMENTS = 1_200_000

# A workbook that a script wrote has formulas whose values nobody has worked out.
_UNCALCULATED = re.compile(rb"</f>(<v ?/>|<v></v>)?</c>")
# In a number format: quoted text, an escaped character, padding, or a colour, locale or condition.
_LITERAL = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]')
# The groups are quoted text, an escaped character and a currency. The rest only shapes the number.
_UNIT_PART = re.compile(
    r'(?i)"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|general|e[+-]|[\d#?.,@/]'
)


def markdown(data: bytes) -> str:
    parts = office.xml_parts(data, MAX_UNPACKED_BYTES)
    package, allowance = office.packed(parts, MAX_ELEMENTS), office.Allowance()
    needs_formulas = any(map(_UNCALCULATED.search, parts.values()))
    formulas = _sheets(package, values=False) if needs_formulas else repeat(None)
    sections = []
    for sheet, written in zip(_sheets(package, values=True), formulas, strict=False):
        if table := office.table(list(_rows(sheet, written, allowance)), allowance):
            hidden = "" if sheet.sheet_state == "visible" else " (hidden)"
            sections.append(f"## {sheet.title}{hidden}\n\n{table}")
    if not sections:
        raise Unreadable("has no cells that can be read. Save it as .xlsx again, or export a PDF.")
    return "\n\n".join(sections)


def _sheets(package: BytesIO, *, values: bool) -> list[Any]:
    book = load_workbook(package, read_only=True, data_only=values, keep_links=False)
    sheets: list[Any] = book.worksheets
    for sheet in sheets:
        sheet.reset_dimensions()  # Many programs state a size that leaves cells out.
    return sheets


def _rows(sheet: Any, written: Any, allowance: office.Allowance) -> Iterator[office.Row]:
    """A sheet's rows. `written` is the same sheet with formulas, if any may lack a value."""
    formulas = written.iter_rows(values_only=True) if written else repeat(None)
    for cells, sources in zip(sheet.iter_rows(), formulas, strict=False):
        row = {}
        for column, cell in enumerate(cells):
            if cell.value is not None:
                text = _shown(cell.value, cell.number_format)
            elif sources and sources[column] and cell.data_type == "n":
                text = str(getattr(sources[column], "text", sources[column]))
            else:
                continue
            if text:
                allowance.spend(characters=len(text))
                row[column] = text
        allowance.spend(cells=len(cells) or 1)
        if row:
            yield row


def _shown(value: object, number_format: str | None) -> str:
    match value:
        case bool():
            return str(value).upper()
        case int() | float():
            return _number_writer(_section(number_format or "", value))(value)
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case datetime():
            return value.isoformat(" ")
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            sign = "-" if value < timedelta() else ""
            return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value).strip()


def _section(number_format: str, value: float) -> str:
    """The part of a format for this value. Negative numbers may have a second, and zero a third."""
    sections = number_format.split(";")
    index = 1 if value < 0 else 2 if value == 0 else 0
    return sections[index if index < len(sections) else 0]


@lru_cache(maxsize=256)
def _number_writer(section: str) -> Callable[[float], str]:
    """A function that writes a number with its format's meaning, but without its rounding.

    The meaning is a percent sign, a code's leading zeros or a unit.
    """
    digits = _LITERAL.sub("", section)
    if "%" in digits:
        return lambda value: f"{value * 100:.15g}%"
    pattern = re.sub(r'\[[^\]]*\]|[_*].|["\\]', "", section)
    if digits.startswith("0"):  # As in Excel's format for French telephone numbers, 0# ## ## ## ##.
        digits, pattern = digits.replace("#", "0"), pattern.replace("#", "0")
    if re.fullmatch(r"[0 ()/+-]+", digits) and 1 < digits.count("0") == pattern.count("0"):
        return lambda value: _code(value, pattern)
    # A format that ends in a comma shows thousands, so its unit is not the value's.
    unit = "" if digits.strip().endswith(",") else _unit(section)
    return lambda value: f"{_plain(value)} {unit}".rstrip()


def _unit(section: str) -> str:
    """The words and the currency that a format shows beside its number."""
    words = _UNIT_PART.sub(lambda part: part[1] or part[2] or part[3] or "", section)
    return words.strip(" ()+-") if words.strip(" ()+-.,/") else ""


def _code(value: float, pattern: str) -> str:
    """A postcode or an account number, in a pattern such as 00000 or 000-00-0000."""
    digits = _plain(value).zfill(pattern.count("0"))
    if not digits.isdigit() or len(digits) > pattern.count("0"):
        return _plain(value)
    rest = iter(digits)
    return re.sub("0", lambda _: next(rest), pattern)


def _plain(value: float) -> str:
    """A number to Excel's 15 digits. Any more would be floating-point noise."""
    return str(value) if isinstance(value, int) else f"{value:.15g}"
