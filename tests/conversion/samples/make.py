"""Makes the files in this folder. It needs LibreOffice, pillow-heif and msoffcrypto-tool.

    python tests/conversion/samples/make.py

The sources are written here, and LibreOffice saves them in Word's and Excel's formats.
"""

import subprocess
import tempfile
from pathlib import Path

import pillow_heif
from msoffcrypto.format.ooxml import OOXMLFile
from PIL import Image

HERE = Path(__file__).parent
ODF = "urn:oasis:names:tc:opendocument:xmlns"
NAMESPACES = (
    " ".join(
        f'xmlns:{prefix}="{ODF}:{name}:1.0"'
        for prefix, name in [
            *[(each, each) for each in ("office", "style", "table", "text")],
            ("number", "datastyle"),
        ]
    )
    + f' xmlns:of="{ODF}:of:1.2"'
)


def document(kind, styles, body, masters=""):
    return f"""<?xml version="1.0" encoding="UTF-8"?>
<office:document {NAMESPACES} office:version="1.3"
 office:mimetype="application/vnd.oasis.opendocument.{kind}">
<office:styles><style:style style:name="Heading_20_1" style:display-name="Heading 1"
 style:family="paragraph" style:default-outline-level="1"/></office:styles>
<office:automatic-styles>{styles}</office:automatic-styles>
<office:master-styles>{masters}</office:master-styles>
<office:body><office:{kind}>{body}</office:{kind}></office:body></office:document>"""


def table(name, columns, *rows):
    lines = "".join(f"<table:table-row>{''.join(row)}</table:table-row>" for row in rows)
    widths = f'<table:table-column table:number-columns-repeated="{columns}"/>'
    return f'<table:table table:name="{name}">{widths}{lines}</table:table>'


def words(*paragraphs, more=""):
    text = "".join(f"<text:p>{each}</text:p>" for each in paragraphs)
    return f'<table:table-cell office:value-type="string" {more}>{text}</table:table-cell>'


def value(kind, given, style):
    attribute = "date-value" if kind == "date" else "value"
    return (
        f'<table:table-cell table:style-name="c{style}" office:value-type="{kind}" '
        f'office:{attribute}="{given}"/>'
    )


def number(decimals, digits=1):
    return (
        f'<number:number number:decimal-places="{decimals}" number:min-integer-digits="{digits}"/>'
    )


DOT = "<number:text>.</number:text>"
FORMATS = {
    "number": number(0, 5),
    "percentage": f"{number(0)}<number:text>%</number:text>",
    "currency": f"{number(2)}<number:currency-symbol>€</number:currency-symbol>",
    "date": f"<number:day/>{DOT}<number:month/>{DOT}<number:year/>",
}
ORDERS = document(
    "spreadsheet",
    "".join(
        f'<number:{kind}-style style:name="{kind}">{parts}</number:{kind}-style>'
        f'<style:style style:name="c{kind}" style:family="table-cell" '
        f'style:data-style-name="{kind}"/>'
        for kind, parts in FORMATS.items()
    ),
    table(
        "Orders",
        6,
        map(words, ["Code", "Item", "Due", "Discount", "Price", "Double"]),
        [
            value("float", 42, "number"),
            words("Crème brûlée"),
            value("date", "2026-02-01", "date"),
            value("percentage", 0.15, "percentage"),
            value("currency", 6.5, "currency"),
            '<table:table-cell table:formula="of:=[.E2]*2" table:style-name="ccurrency"/>',
        ],
    )
    + table("Notes 2026", 1, [words("Pay | collect")], [words("First", "Second")]),
)
COVERED = "<table:covered-table-cell/>"
LEASE = document(
    "text",
    '<style:page-layout style:name="page"/><text:list-style style:name="steps">'
    '<text:list-level-style-number text:level="1" style:num-format="1"/></text:list-style>',
    '<text:h text:style-name="Heading_20_1" text:outline-level="1">Lease</text:h>'
    '<text:p>Write to ann_lee@example.com.<text:note text:note-class="footnote">'
    "<text:note-body><text:p>Or telephone.</text:p></text:note-body></text:note></text:p>"
    '<text:list text:style-name="steps"><text:list-item><text:p>Sign</text:p></text:list-item>'
    "<text:list-item><text:p>Pay</text:p></text:list-item></text:list>"
    + table(
        "Rents",
        3,
        map(words, ["Flat", "Month", "Rent"]),
        [words("Ålesund", more='table:number-rows-spanned="2"'), words("May"), words("900 €")],
        [COVERED, words("June"), words("950 €", "with heating")],
        [words("Total", more='table:number-columns-spanned="2"'), COVERED, words("1850 €")],
    ),
    '<style:master-page style:name="Standard" style:page-layout-name="page">'
    "<style:header><text:p>Fjord Lettings</text:p></style:header></style:master-page>",
)


def save(source, name, target, options=""):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_text(source, encoding="utf-8")
        suffix = Path(target).suffix[1:]
        command = ["soffice", f"-env:UserInstallation=file://{folder}/profile", "--headless"]
        command += ["--convert-to", suffix + options, "--outdir", folder, path]
        subprocess.run(command, check=True, capture_output=True)
        (HERE / target).write_bytes(path.with_suffix(f".{suffix}").read_bytes())


def photo():
    """As a phone held upright saves it: on its side, with a turn and a location."""
    image = Image.new("RGB", (128, 64), "blue")
    image.paste("red", (0, 0, 64, 64))
    exif = Image.Exif()
    exif[0x0112] = 6
    exif.get_ifd(0x8825).update({1: "N", 2: (59.0, 54.0, 0.0)})
    heif = pillow_heif.from_bytes("RGB", image.size, image.tobytes())
    heif.save(HERE / "photo.heic", exif=exif.tobytes())


if __name__ == "__main__":
    password = '{"%s":{"type":"string","value":"secret"}%s}'
    encrypt = ',"EncryptFile":{"type":"boolean","value":"true"}'
    save(ORDERS, "a.fods", "orders.xlsx")
    save(ORDERS, "a.fods", "orders.xls")
    save(ORDERS, "a.fods", "orders.csv", ":Text - txt - csv (StarCalc):59,34,1")  # Windows-1252
    save(LEASE, "a.fodt", "lease.docx")
    save(LEASE, "a.fodt", "lease.odt")
    locked = password % ("DocumentOpenPassword", encrypt)
    save(LEASE, "a.fodt", "locked.pdf", f":writer_pdf_Export:{locked}")
    with open(HERE / "lease.docx", "rb") as plain, open(HERE / "locked.docx", "wb") as target:
        OOXMLFile(plain).encrypt("secret", target)
    photo()
