"""Making an image upright, free of its location, and small enough for every provider.

An image that needs none of that keeps its bytes. The limits are the strictest provider's,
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
# The rows that are scaled at a time. Pillow copies all that it converts or scales.
_STRIP_HEIGHT = 256
# Metadata is found by searching the bytes, which needs no library. EXIF has two byte orders.
_TURNED = (rb"\x01\x12\0\x03\0\0\0\x01\0[\x02-\x08]", rb"\x12\x01\x03\0\x01\0\0\0[\x02-\x08]\0")
_LOCATED = (rb"\x88\x25\0[\x04\x0d]\0\0\0\x01", rb"\x25\x88[\x04\x0d]\0\x01\0\0\0", rb"GPSLatitude")
# EXIF as ImageMagick writes it in a PNG. It is encoded, so it may hold either.
_OPAQUE = rb"Raw profile type (exif|APP1)"
_ORIENTATION = 0x0112
_PNG_METADATA = (b"eXIf", b"iTXt", b"tEXt", b"zTXt")
_JPEG_METADATA = (0xE1, 0xED)  # The segments that hold EXIF, XMP and IPTC.


def prepared(data: bytes, found: Format) -> tuple[bytes, Format]:
    """The image as it is to be sent, and its format."""
    needs_converting = found.media_type not in SENT_AS_BYTES or _has(data, *_TURNED, _OPAQUE)
    if not needs_converting and _has(data, *_LOCATED):
        data = _without_metadata(data, found)
        needs_converting = _has(data, *_LOCATED)
    if not needs_converting and not find_spec("PIL"):
        return data, found
    if found is PNG:
        data = _png_without(data, ())
    image = _heic(data) if found is HEIC else _opened(data, found)
    if not needs_converting and len(data) <= MAX_BYTES and max(image.size) <= MAX_SIDE:
        _check_whole(image)
        return data, found
    return _encoded(_upright(image), is_photo=found in (JPEG, HEIC))


def _has(data: bytes, *patterns: bytes) -> bool:
    return any(re.search(pattern, data) for pattern in patterns)


def _without_metadata(data: bytes, found: Format) -> bytes:
    """Cut the metadata out of a JPEG or a PNG. That loses no quality, and needs no library."""
    if found is not JPEG:
        return _png_without(data, _PNG_METADATA) if found is PNG else data
    kept, start = bytearray(data[:2]), 2
    # Each segment has a marker and a length. The picture follows the marker FF DA.
    while re.match(rb"\xff[^\xda\xff]", data[start : start + 2]):
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        if data[start + 1] not in _JPEG_METADATA:
            kept += data[start:end]
        start = end
    return bytes(kept) + data[start:]


def _png_without(png: bytes, kinds: tuple[bytes, ...]) -> bytes:
    """Drop these chunks, and optional ones with a wrong checksum, on which Pillow gives up."""
    view, start = memoryview(png), 8
    kept = [view[:8]]
    while (kind := png[start + 4 : start + 8]).isalpha():
        chunk = view[start : start + 12 + int.from_bytes(png[start : start + 4])]
        is_required = kind[:1].isupper()
        if is_required or (kind not in kinds and zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]):
            kept.append(chunk)
        start += len(chunk)
    return png if sum(map(len, kept)) == start else b"".join([*kept, view[start:]])


def _opened(data: bytes, found: Format) -> "Image":
    """Open an image and check its size. This reads only the header."""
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
    """Decode a HEIC photo, upright, without registering a plug-in with the host's Pillow."""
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

    image.draft(None, _scaled(image, _scale(image)))  # A JPEG can be decoded at a smaller size.
    profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA") else None
    image.load()
    result = _within_limits(image)
    result.getexif()[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
    ImageOps.exif_transpose(result, in_place=True)
    result.info = {"icc_profile": profile}
    return result


def _within_limits(image: "Image") -> "Image":
    """A copy in a common mode, scaled down if need be. It is made one strip at a time."""
    from PIL import Image

    width, height = _scaled(image, _scale(image))
    is_grey = image.mode in ("1", "L") or image.mode.startswith("I")
    mode = "RGBA" if image.has_transparency_data else "L" if is_grey else "RGB"
    result, ratio = Image.new(mode, (width, height)), image.height / height
    for top in range(0, height, _STRIP_HEIGHT):
        rows = min(_STRIP_HEIGHT, height - top)
        start, end = top * ratio, min((top + rows) * ratio, image.height)
        strip = image.crop((0, int(start), image.width, math.ceil(end)))
        if strip.mode.startswith("I;16"):  # Pillow would clip these values, and give a white page.
            strip = strip.convert("I").point(lambda value: value / 257)
        box = (0, start % 1, image.width, end - int(start))
        result.paste(strip.convert(mode).resize((width, rows), box=box), (0, top))
    return result


def _scale(image: "Image") -> float:
    """The factor that brings an image within the size of a converted one."""
    return min(1, MAX_SIDE / max(image.size), math.sqrt(_CONVERTED_PIXELS / math.prod(image.size)))


def _encoded(image: "Image", is_photo: bool) -> tuple[bytes, Format]:
    """Encode an image within `MAX_BYTES`. Unless it is a photo, try PNG first for sharp text."""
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
