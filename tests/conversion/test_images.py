"""Photos and scans become upright images that every provider takes."""

import random
from io import BytesIO
from itertools import pairwise

import pytest
from PIL import Image

from agents_sync import File, InputError
from agents_sync.conversion.images import MAX_BYTES, MAX_SIDE
from support.files import photo, png, sample


def opened(file):
    image = Image.open(BytesIO(file.data))
    assert image.get_format_mimetype() == file.media_type
    return image


def saved(image, format, **options):
    image.save(result := BytesIO(), format, **options)
    return result.getvalue()


@pytest.mark.parametrize(
    ("format", "name"),
    [
        *[(each, "IMG_1.jpg") for each in ("HEIC", "JPEG")],
        *[(each, "IMG_1.png") for each in ("PNG", "WEBP", "TIFF", "AVIF")],
    ],
)
def test_a_turned_photo_comes_out_upright_and_without_its_location(format, name):
    data = sample("photo.heic") if format == "HEIC" else photo(format)
    file = File(data, "image/jpeg", "IMG_1.png" if format == "PNG" else "IMG_1.jpg")
    image = opened(file)
    assert (file.name, image.size, dict(image.getexif())) == (name, (64, 128), {})
    assert image.getpixel((32, 10))[0] > 200 < image.getpixel((32, 118))[2]  # Red is above blue.
    assert File(file.data).data == file.data


@pytest.mark.parametrize("options", [{}, {"exif": b"", "xmp": b"<x exif:GPSLatitude='59,54N'/>"}])
def test_an_upright_photo_loses_its_location_too(options):
    file = File(photo(turn=1, **options))
    assert not opened(file).getexif()
    assert b"GPS" not in file.data


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_removing_a_location_leaves_the_picture_as_it_was(format):
    assert File(photo(format, turn=1)).data == photo(format, exif=b"")


def test_a_location_in_a_second_picture_is_removed_too():
    data = File(photo(turn=1) + photo(turn=1)).data
    assert (b"Exif" in data, opened(File(data)).size) == (False, (128, 64))


def test_scaling_down_leaves_no_seams():
    image = Image.linear_gradient("L").resize((3, 9001))
    rows = opened(File(saved(image, "PNG"))).tobytes()[::2]
    assert (len(rows), rows[0], rows[-1]) == (MAX_SIDE, 0, 255)
    assert {later - earlier for earlier, later in pairwise(rows)} == {0, 1}


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP"])
def test_an_image_that_needs_nothing_keeps_its_bytes(format):
    data = saved(Image.new("RGB", (9, 9), "red"), format)
    assert File(data).data == data


@pytest.mark.parametrize(
    ("format", "mode", "colour", "seen"),
    [
        ("BMP", "RGB", (1, 2, 3), (1, 2, 3)),
        ("BMP", "1", 1, 255),
        ("TIFF", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("TIFF", "I;16", 128 * 257, 128),
        ("TIFF", "RGBA", (1, 2, 3, 4), (1, 2, 3, 4)),
    ],
)
def test_a_scan_keeps_its_colours(format, mode, colour, seen):
    assert opened(File(saved(Image.new(mode, (9, 9), colour), format))).getpixel((0, 0)) == seen


def test_an_image_with_too_many_bytes_or_too_long_a_side_is_made_to_fit():
    noise = Image.frombytes("RGB", (1200, 1200), random.Random(1).randbytes(3 * 1200**2))
    assert File(saved(noise, "PNG", compress_level=0)).size <= MAX_BYTES
    assert opened(File(saved(Image.new("L", (100, 2 * MAX_SIDE)), "PNG"))).size == (50, MAX_SIDE)


def test_a_wrong_checksum_on_metadata_does_not_spoil_the_picture():
    assert File(png(marker=b"right").replace(b"right", b"wrong")).data == png()


def test_pages_are_not_dropped():
    page = Image.new("1", (9, 9))
    with pytest.raises(InputError, match="several pages. Export a PDF"):
        File(saved(page, "TIFF", save_all=True, append_images=[page]))


@pytest.mark.parametrize("data", [png()[:-28], photo(exif=b"")[:-40]], ids=["png", "jpeg"])
def test_an_image_that_was_cut_off_is_damaged(data):
    with pytest.raises(InputError, match="damaged"):
        File(data)
