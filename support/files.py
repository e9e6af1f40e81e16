"""Small, valid files for tests."""

import struct
import zlib
from io import BytesIO
from pathlib import Path

from agents_sync import File


def png(colour=(255, 0, 0), side=8, marker=b""):
    """The bytes of a square of one colour. A test can search a database for the `marker`."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    rows = zlib.compress((b"\0" + bytes(colour) * side) * side)
    note = chunk(b"noTe", marker) if marker else b""
    chunks = chunk(b"IHDR", header) + note + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def sample(name):
    """The bytes of a file that LibreOffice or another real program wrote."""
    return (Path(__file__).parents[1] / "tests/conversion/samples" / name).read_bytes()


def photo(format="JPEG", top="red", bottom="blue", side=64, turn=6, **options):
    """A photo as a phone saves it: on its side, with EXIF that says so and gives the location."""
    from PIL import Image

    image = Image.new("RGB", (2 * side, side), bottom)
    image.paste(top, (0, 0, side, side))
    exif = Image.Exif()
    exif[0x0112] = turn
    exif[0x8825] = {1: "N", 2: (59.0, 54.0, 0.0)}
    image.save(saved := BytesIO(), format, **{"exif": exif.tobytes(), **options})
    return saved.getvalue()


PNG = File(png(), "image/png", "red.png")
PDF = File(
    b"%PDF-1.1\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
    b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
    b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 72 72]>>endobj\n"
    b"trailer<</Root 1 0 R>>\n%%EOF\n",
    "application/pdf",
    "blank.pdf",
)
CSV = File(b"city,people\r\nOslo,717710\r\n", "text/csv", "cities.csv")
