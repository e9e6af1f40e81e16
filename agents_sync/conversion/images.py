"""Making an image upright, free of its location, and small enough for every provider.

An image that is all of that already keeps its bytes. The limits are the strictest provider's,
since an image is converted once and a conversation may move to another model.
"""

import math
import re
import zlib
from importlib.util import find_spec
from io import BytesIO
from typing import TYPE_CHECKING

from agents_sync.conversion.formats import HEIC, JPEG, PNG, SENT_AS_BYTES, TIFF, Format, Unreadable

if TYPE_CHECKING:
    from PIL.Image import Image

#: Decoding takes about 4 bytes for each pixel, however small the file is.
MAX_PIXELS = 65_000_000
MAX_SIDE = 8000
MAX_BYTES = 3_750_000  # 5 MB in base64

# A converted image is scaled down to about a phone's photo, which is more than any model looks at.
_CONVERTED_PIXELS = 12_600_000
# Metadata that calls for a conversion: EXIF's entries for a turn and for a location, in both byte
# orders, then XMP's location, and EXIF as ImageMagick writes it in a PNG. Searching for them needs
# no library, so without Pillow such a photo is refused and is not sent as it is.
_MARKS = (
    rb"\x01\x12\0\x03\0\0\0\x01\0[\x02-\x08]",
    rb"\x12\x01\x03\0\x01\0\0\0[\x02-\x08]\0",
    rb"\x88\x25\0[\x04\x0d]\0\0\0\x01",
    rb"\x25\x88[\x04\x0d]\0\x01\0\0\0",
    rb"GPSLatitude",
    rb"Raw profile type (exif|APP1)",
)


def prepared(data: bytes, found: Format) -> tuple[bytes, Format]:
    """The image as it is to be sent, and its format."""
    is_plain = found.media_type in SENT_AS_BYTES and not any(
        re.search(mark, data) for mark in _MARKS
    )
    if is_plain and not find_spec("PIL"):
        return data, found
    if found is PNG:
        data = _without_broken_metadata(data)
    image = _heic(data) if found is HEIC else _opened(data, found)
    if is_plain and len(data) <= MAX_BYTES and max(image.size) <= MAX_SIDE:
        _check_whole(image)
        return data, found
    return _encoded(_upright(image), is_photo=found in (JPEG, HEIC))


def _without_broken_metadata(png: bytes) -> bytes:
    """Drop optional chunks whose checksum is wrong. Viewers skip them, but Pillow gives up."""
    kept, start = [png[:8]], 8
    while (kind := png[start + 4 : start + 8]).isalpha() and kind != b"IDAT":
        chunk = png[start : start + 12 + int.from_bytes(png[start : start + 4])]
        if kind[:1].isupper() or zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            kept.append(chunk)
        start += len(chunk)
    return b"".join([*kept, png[start:]])


def _opened(data: bytes, found: Format) -> "Image":
    """Only the header is read."""
    from PIL import Image

    try:
        image = Image.open(BytesIO(data), formats=[found.media_type.removeprefix("image/")])
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels() from None
    if image.width * image.height > MAX_PIXELS:
        raise _too_many_pixels()
    if found is TIFF and getattr(image, "is_animated", False):
        raise Unreadable("is a TIFF with several pages. Export a PDF, so that none is lost.")
    return image


def _heic(data: bytes) -> "Image":
    """libheif turns the image upright. Its plug-in is not registered with the host's Pillow."""
    import pi_heif

    photo = pi_heif.open_heif(BytesIO(data))
    if math.prod(photo.size) > MAX_PIXELS:
        raise _too_many_pixels()
    image: Image = photo.to_pillow()
    return image


def _too_many_pixels() -> Unreadable:
    return Unreadable(f"is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down.")


def _check_whole(image: "Image") -> None:
    """Raise if the image is cut off or corrupt."""
    image.draft(None, (1, 1))
    image.load()


def _upright(image: "Image") -> "Image":
    """The image scaled down and turned, with no metadata but its colour profile."""
    from PIL import ImageOps

    scale = min(1, MAX_SIDE / max(image.size), (_CONVERTED_PIXELS / math.prod(image.size)) ** 0.5)
    size = _scaled(image, scale)
    image.draft(None, size)  # A JPEG can be decoded at a smaller size, in less memory.
    profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA") else None
    if image.mode.startswith("I;16"):  # Pillow would clip these values, and give a white page.
        image = image.convert("I").point(lambda value: value / 257)
    is_grey = image.mode in ("1", "L", "I")
    mode = "RGBA" if image.has_transparency_data else "L" if is_grey else "RGB"
    image.load()
    if image.mode != mode:
        image = image.convert(mode)
    if scale < 1:
        image.thumbnail((max(size), max(size)))
    ImageOps.exif_transpose(image, in_place=True)
    image.info = {"icc_profile": profile}
    return image


def _encoded(image: "Image", is_photo: bool) -> tuple[bytes, Format]:
    """A PNG keeps small print sharp, so any image but a photo is first tried as one."""
    from PIL import Image

    if not is_photo:
        image.save(saved := BytesIO(), "PNG", compress_level=3)
        if saved.tell() <= MAX_BYTES:
            return saved.getvalue(), PNG
    if image.mode == "RGBA":
        page = Image.new("RGB", image.size, "white")
        page.paste(image, mask=image)
        image = page
    while True:
        image.save(
            saved := BytesIO(), "JPEG", quality=88, icc_profile=image.info.get("icc_profile")
        )
        if saved.tell() <= MAX_BYTES:
            return saved.getvalue(), JPEG
        image = image.resize(_scaled(image, 0.9 * (MAX_BYTES / saved.tell()) ** 0.5))
        image.info.clear()  # The profile may be what is too large.


def _scaled(image: "Image", scale: float) -> tuple[int, int]:
    return max(int(image.width * scale), 1), max(int(image.height * scale), 1)
