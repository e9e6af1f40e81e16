"""Word, Excel and PDF files. `samples/make.py` says how the real ones were made."""

import re
import subprocess
import sys
import zipfile
from datetime import date, datetime, time, timedelta
from io import BytesIO

import openpyxl
import pypdf
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from agents_sync import Agent, File, InputError, Runtime
from agents_sync.conversion import numbering, word
from agents_sync.testing import ScriptedModel, call
from support.files import PDF, photo, png, sample

LEASE = """\
[Page header: Fjord Lettings]

# Lease

Write to ann_lee@example.com.<sup>[[1]](#footnote-2)</sup>

1 Sign
2 Pay

| Flat | Month | Rent |
| --- | --- | --- |
| Ålesund | May | 900 € |
|  | June | 950 €<br>with heating |
| Total |  | 1850 € |
"""
ORDERS = """\
## Orders

| Code | Item | Due | Discount | Price | Double |
| --- | --- | --- | --- | --- | --- |
| 00042 | Crème brûlée | 2026-02-01 | 15% | 6.5 € | 13 € |

## Notes 2026

| Pay \\| collect |
| --- |
| First<br>Second |"""


def workbook(change):
    book = openpyxl.Workbook()
    change(book.active)
    book.save(saved := BytesIO())
    return saved.getvalue()


def edited(data, part, pattern, replacement):
    with zipfile.ZipFile(BytesIO(data)) as old:
        with zipfile.ZipFile(saved := BytesIO(), "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                xml = old.read(name)
                if name.endswith(part):
                    xml, count = re.subn(pattern, lambda _: replacement, xml, count=1)
                    assert count
                new.writestr(name, xml)
    return saved.getvalue()


def test_a_word_document_keeps_its_structure():
    text = File(sample("lease.docx")).text()
    assert text.startswith(LEASE)
    assert "Or telephone." in text


def said(text):
    return f"<w:r><w:t>{text}</w:t></w:r>"


def cell(text):
    return f"<w:tc><w:p>{said(text)}</w:p></w:tc>"


MATHS = 'xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"'
DRAWING = (
    '<w:r><w:drawing><wp:inline><a:graphic xmlns:a="a"><a:graphicData '
    'uri="http://schemas.openxmlformats.org/drawingml/2006/{}"/></a:graphic></wp:inline>'
    "</w:drawing></w:r>"
)
BOX = '<w:sdt><w:sdtPr><w14:checkbox><w14:checked w14:val="{}"/></w14:checkbox></w:sdtPr></w:sdt>'


@pytest.mark.parametrize(
    ("xml", "shown"),
    [
        (f'<w:fldSimple w:instr="MERGEFIELD due">{said("1 May")}</w:fldSimple>', "1 May"),
        (f'<w:dir w:val="rtl">{said("שלום")}</w:dir>', "שלום"),
        (
            f"<w:ruby><w:rt>{said('とう')}</w:rt><w:rubyBase>{said('東')}</w:rubyBase></w:ruby>",
            "東",
        ),
        ("<w:r><w:t>1</w:t><w:cr/><w:t>2</w:t></w:r>", "1  \n2"),
        (f"<m:oMathPara {MATHS}><m:oMath><m:r/></m:oMath></m:oMathPara>", "[Equation left out]"),
        (DRAWING.format("chart"), "[Chart left out]"),
        (DRAWING.format("diagram") + DRAWING.format("chart"), "[Diagram left out][Chart left out]"),
        (BOX.format(1) + said("Yes") + BOX.format(0) + said("No"), "[x]Yes[ ]No"),
        (
            f"</w:p><w:tbl><w:tr>{cell('a')}{cell('b')}</w:tr><w:tr><w:trPr>"
            f'<w:gridBefore w:val="1"/></w:trPr>{cell(2)}</w:tr></w:tbl><w:p>',
            "| a | b |\n| --- | --- |\n|  | 2 |",
        ),
    ],
)
def test_a_word_document_loses_nothing_silently(xml, shown):
    body = f"<w:body><w:p>{xml}</w:p>".encode()
    text = File(edited(sample("lease.docx"), "document.xml", b"<w:body>", body)).text()
    assert f"\n\n{shown}\n\n# Lease" in text


def level(number, form, text, start=1):
    values = {"start": start, "numFmt": form, "lvlText": text}
    rules = "".join(f'<w:{name} w:val="{value}"/>' for name, value in values.items())
    return f'<w:lvl w:ilvl="{number}">{rules}</w:lvl>'


def clause(text, depth=0, list_id=91):
    place = f'<w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{list_id}"/></w:numPr>'
    return f"<w:p><w:pPr>{place}</w:pPr>{said(text)}</w:p>"


def test_a_word_document_has_the_numbers_that_word_shows():
    levels = [level(0, "decimal", "%1.", 3), level(1, "decimal", "%1.%2")]
    levels += [level(2, "lowerLetter", "(%3)"), level(3, "upperRoman", "%4)", 4)]
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride>'
    rules = f'<w:abstractNum w:abstractNumId="90">{"".join(levels)}</w:abstractNum>'
    for list_id, more in {91: "", 92: restart}.items():
        rules += f'<w:num w:numId="{list_id}"><w:abstractNumId w:val="90"/>{more}</w:num>'
    style = '<w:style w:type="paragraph" w:styleId="Part"><w:name w:val="Heading 2"/><w:pPr>'
    style += '<w:numPr><w:numId w:val="91"/></w:numPr></w:pPr></w:style></w:styles>'
    body = [
        *[clause("Rent"), clause("Amount", 1), f"<w:p>{said('An aside.')}</w:p>"],
        *[clause("Date", 1), clause("Cash", 2), clause("Coins", 3), clause("Card", 2)],
        f'<w:p><w:pPr><w:pStyle w:val="Part"/></w:pPr>{said("Pets")}</w:p>',
        *[clause("Cats", 1), clause("Annex", 0, 92), clause("Keys", 0, 92)],
    ]
    data = edited(sample("lease.docx"), "styles.xml", b"</w:styles>", style.encode())
    data = edited(data, "numbering.xml", b"</w:numbering>", f"{rules}</w:numbering>".encode())
    data = edited(data, "document.xml", b"<w:body>", f"<w:body>{''.join(body)}".encode())
    lines = [line.strip(" -") for line in File(data).text().splitlines() if line.strip()]
    assert lines[1:12] == [
        *["3. Rent", "3.1 Amount", "An aside.", "3.2 Date", "(a) Cash", "IV) Coins", "(b) Card"],
        *["## 4. Pets", "4.1 Cats", "1. Annex", "2. Keys"],
    ]


def clauses(body):
    rules = f'<w:abstractNum w:abstractNumId="90">{level(0, "decimal", "%1.")}</w:abstractNum>'
    rules += '<w:num w:numId="91"><w:abstractNumId w:val="90"/></w:num></w:numbering>'
    data = edited(sample("lease.docx"), "numbering.xml", b"</w:numbering>", rules.encode())
    text = File(edited(data, "document.xml", b"<w:body>", f"<w:body>{body}".encode())).text()
    return [line for line in text.partition("# Lease")[0].splitlines() if line][1:]


def test_clauses_are_numbered_as_if_tracked_changes_were_accepted():
    def tracked(change, content):
        mark = f"<w:rPr><w:{change}/></w:rPr></w:pPr>"
        return clause("").replace(f"</w:pPr>{said('')}", mark + content)

    body = [
        tracked("moveFrom", f"<w:moveFrom>{said('Pets')}</w:moveFrom>"),
        *[tracked("del", said("Rent ")), clause("and fees")],
        f"<w:tbl><w:tr><w:trPr><w:del/></w:trPr><w:tc>{tracked('del', '')}</w:tc></w:tr></w:tbl>",
        tracked("moveTo", f"<w:moveTo>{said('Pets')}</w:moveTo>"),
    ]
    assert clauses("".join(body)) == ["1. Rent and fees", "2. Pets"]


def test_the_rules_for_numbers_are_not_read_again_for_each_clause(monkeypatch):
    read, value = [], numbering._value

    def noting(parent, *more):
        read.append(parent.tag.rpartition("}")[2])
        return value(parent, *more)

    monkeypatch.setattr(numbering, "_value", noting)
    assert clauses(clause("Rent") * 200)[-1] == "200. Rent"
    assert 0 < read.count("lvl") < 200


def test_a_workbook_keeps_what_its_cells_mean():
    assert File(sample("orders.xlsx"), "application/zip", "orders.csv").text() == ORDERS


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (1234.567, "#,##0.00", "1234.567"),
        (0.07, "0%", "7%"),
        (0.12345, "0.0%;[Red]-0.0%", "12.345%"),
        (15, '0"%"', "15 %"),
        (15, "0\\%", "15 %"),
        (12345678, "000\\-00\\-0000", "012-34-5678"),
        (42, '"INV-"00000', "INV-00042"),
        (4.5, "000", "4.5"),
        (1234567890123, "0", "1234567890123"),
        (-5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "-5 $"),
        (5, "[$£-809]#,##0.00", "5 £"),
        (5, "[$-409]0.00", "5"),
        (5000, '0,"k"', "5000"),
        (5, '0 "m/s"', "5 m/s"),
        (5, '0" per 100"', "5 per 100"),
        (-5, '0.00" CR";0.00" DR"', "-5 DR"),
        (0, '"Yes";;"No"', "0 No"),
        (0, '_("$"* 0_);_("$"* \\(0\\);_("$"* "-"??_)', "0 $"),
        (1e-7, "0.00E+00", "1e-07"),
        (612345678, '0#" "##" "##" "##" "##', "06 12 34 56 78"),
        ("007", "@", "007"),
        (0, "General", "0"),
        (False, "General", "FALSE"),
        ("#DIV/0!", "General", "#DIV/0!"),
        ("=1+2", "General", "=1+2"),
        (date(2026, 2, 1), "mm/dd/yy", "2026-02-01"),
        (datetime(2026, 2, 1, 9, 30), "d.m.yyyy h:mm", "2026-02-01 09:30:00"),
        (time(9, 30), "h:mm AM/PM", "09:30:00"),
        (timedelta(hours=37, minutes=30), "[h]:mm", "37:30:00"),
    ],
)
def test_a_cell(value, number_format, shown):
    def fill(sheet):
        sheet["A1"] = value
        sheet["A1"].number_format = number_format

    assert File(workbook(fill)).text() == f"## Sheet\n\n| {shown} |\n| --- |"


def test_a_table_reads_the_same_however_its_workbook_was_saved():
    def fill(sheet, top=1, left=1, gap=1):
        for row, values in enumerate([("Day", "Sum"), (date(2026, 2, 1), 5)]):
            for column, value in enumerate(values):
                sheet.cell(top + row * gap, left + column * gap, value)

    def from_a_mac(sheet):
        sheet.parent.epoch = CALENDAR_MAC_1904
        fill(sheet)

    def with_blanks(sheet):
        fill(sheet)
        sheet["XFD90000"].number_format = "0%"
        sheet.parent.create_sheet("Empty", 0)

    clean = workbook(fill)
    for data in [
        clean,
        workbook(lambda sheet: fill(sheet, top=4, left=3, gap=2)),
        workbook(from_a_mac),
        workbook(with_blanks),
        edited(clean, "sheet1.xml", b'ref="A1:B2"', b'ref="A1"'),
    ]:
        assert File(data).text() == "## Sheet\n\n| Day | Sum |\n| --- | --- |\n| 2026-02-01 | 5 |"


def test_a_hidden_sheet_is_marked():
    data = edited(sample("orders.xlsx"), "workbook.xml", b'"visible"', b'"hidden"')
    assert File(data).text().startswith("## Orders (hidden)\n")


@pytest.mark.parametrize(
    ("name", "cut", "words"),
    [
        ("locked.docx", None, "protected by a password"),
        ("locked.pdf", None, "protected by a password"),
        ("lease.docx", -200, "damaged"),
        ("orders.xlsx", 100, "damaged"),
        ("photo.heic", -50, "damaged"),
        ("lease.odt", None, "export a PDF"),
        ("orders.xls", None, "Save it as .docx or .xlsx, or export a PDF"),
    ],
)
def test_a_refusal_names_its_cause(name, cut, words):
    with pytest.raises(InputError, match=f"'{name}' .*{words}"):
        File(sample(name)[:cut], name=name)


def test_a_pdf_that_only_restricts_copying_passes():
    writer = pypdf.PdfWriter()
    writer.add_blank_page(72, 72)
    writer.encrypt("", "owner", algorithm="AES-256")
    writer.write(saved := BytesIO())
    assert File(saved.getvalue()).media_type == PDF.media_type


def test_a_conversation_converts_once_and_keeps_both_forms(tmp_path, monkeypatch):
    url, lease = f"sqlite:///{tmp_path}/db", File(sample("lease.docx"), name="lease.docx")
    pounds = File(b"Tea,\xa35", encoding="cp1252")
    monkeypatch.setattr(word, "markdown", None)

    def fetch() -> File:
        return File(sample("orders.xlsx"))

    model = ScriptedModel(call("fetch"), "One.", "Two.", "Three.")
    with Runtime(url) as runtime:
        agent = Agent("a", model=model, tools=[fetch], runtime=runtime)
        agent.invoke("Read", attachments=[lease, pounds], thread_id="t")
        agent.invoke("More", thread_id="t")
        runtime.rewind("t")
    monkeypatch.setattr("agents_sync.conversion.excel.markdown", None)
    with Runtime(url) as runtime:
        agent.with_runtime(runtime).invoke("Again", thread_id="t")
    query, _, result, *_ = model.requests[-1].messages
    assert query.files == (lease, pounds)
    assert [file.text() for file in query.files] == [lease.text(), "Tea,£5"]
    assert result.tool_results[0].files[0].text() == ORDERS


def run(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


READ_EACH = """
from agents_sync import File, InputError
for path in sys.argv[1:]:
    try:
        print(File.from_path(path).media_type)
    except InputError as error:
        print(error)
"""


def written(folder, files):
    for number, data in enumerate(files):
        (folder / str(number)).write_bytes(data)
        yield folder / str(number)


def test_without_the_extra_the_error_names_it(tmp_path):
    hide = "import sys; sys.modules.update(dict.fromkeys('PIL pi_heif mammoth openpyxl'.split()))"
    needing = [*map(sample, ["lease.docx", "orders.xlsx", "photo.heic"]), photo()]
    files = written(tmp_path, [png(), photo(turn=1), *needing])
    plain, located, *others = run(hide + READ_EACH, *files)
    assert (plain, located) == ("image/png", "image/jpeg")
    assert ["`files` extra" in each for each in others] == [True] * 4


def test_small_files_that_unpack_to_much_are_refused_within_300_mb_and_10_seconds(tmp_path):
    from PIL import Image

    lease, orders = sample("lease.docx"), sample("orders.xlsx")
    Image.new("1", (9000, 9000)).save(huge := BytesIO(), "PNG")
    long_string = edited(orders, "sharedStrings.xml", b"Code", b"x" * 2**20)

    def rows(xml):
        return "sheet1.xml", b"</sheetData>", xml + b"</sheetData>"

    cases = {
        "8 MiB when unpacked": edited(lease, "document.xml", b"Lease", b" " * 2**23),
        "200,000 XML elements": edited(lease, "document.xml", b"Lease", b"<w:p/>" * 200_000),
        "24 MiB when unpacked": edited(orders, *rows(b" " * 24 * 2**20)),
        "20 MiB of text": edited(long_string, *rows(b'<row><c t="s"><v>0</v></c></row>' * 999)),
        "2,000,000 cells": edited(orders, *rows(b'<row r="999999999"><c><v>1</v></c></row>')),
        "damaged": edited(
            lease, "document.xml", b"<w:doc", b'<!DOCTYPE a [<!ENTITY a "b">]><w:doc'
        ),
        "65 megapixels": huge.getvalue(),
    }
    cap = """
import resource, sys
sys.modules["numpy"] = None  # openpyxl would load it, and its threads reserve much memory.
resource.setrlimit(resource.RLIMIT_AS, (300 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
"""
    said = run(cap + READ_EACH, *written(tmp_path, cases.values()))
    for words, line in zip(cases, said, strict=True):
        assert words in line
