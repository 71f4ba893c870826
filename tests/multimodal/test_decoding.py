"""An image as people save it gives the pixels that a viewer shows, in the memory that is stated."""

import io
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from ebbtide.multimodal import decoding
from ebbtide.multimodal.decoding import decode_tiles
from ebbtide.multimodal.headers import read_header
from ebbtide.multimodal.objects import ImageObject
from ebbtide.types.images import BadImageError, Preprocessing, Resize
from tests.pictures import ORIENTATION, picture, png_chunk, png_claiming, saved

MOST_PIXELS = 2**28
PLAIN = picture(70, 44)
GREY = np.asarray(PLAIN.convert("L"))


def whole(image, size=None, **options):
    width, height = size or (image.width, image.height)
    return Preprocessing((Resize(width, height, (0, 0, image.width, image.height)),), 3, **options)


def pixels_of(data, size=None, **options):
    file = read_header(data, MOST_PIXELS)
    [tile] = decode_tiles(file, whole(file, size, **options))
    return tile


@settings(max_examples=60)
@given(
    image_format=st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF"]),
    orientation=st.integers(1, 8),
    size=st.tuples(st.integers(1, 120), st.integers(1, 120)),
    strip_pixels=st.sampled_from([1, 500, 2**18]),
)
def test_strips_give_what_turning_and_resizing_the_whole_gives(
    image_format, orientation, size, strip_pixels
):
    data = saved(PLAIN, image_format, orientation)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    assert upright.size == ((44, 70) if orientation > 4 else (70, 44))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "STRIP_PIXELS", strip_pixels)
        assert np.array_equal(
            pixels_of(data, size), upright.resize((size[0], upright.height), 3).resize(size, 3)
        )


def test_an_orientation_after_a_pngs_pixels_counts_and_a_damaged_one_does_not():
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    before, end = saved(PLAIN)[:-12], png_chunk(b"IEND", b"")
    turned = pixels_of(before + png_chunk(b"eXIf", exif.tobytes()[6:]) + end)
    assert np.array_equal(turned, np.rot90(PLAIN, -1))
    assert np.array_equal(pixels_of(before + png_chunk(b"eXIf", b"nonsense") + end), PLAIN)


@pytest.mark.parametrize(
    ("kind", "head"),
    [(b"zTXt", b"a\0\0"), (b"iCCP", b"a\0\0"), (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0")],
)
def test_megabytes_of_a_pngs_metadata_change_nothing(kind, head):
    data, note = saved(PLAIN, orientation=6), png_chunk(kind, head + zlib.compress(bytes(2**21)))
    noted = data[:33] + note + data[33:-12] + note + data[-12:]
    assert np.array_equal(pixels_of(noted), np.rot90(PLAIN, -1))


def half_transparent(mode):
    image = PLAIN.convert(mode)
    image.putalpha(Image.fromarray(np.where(GREY > 128, 255, 0).astype(np.uint8)))
    return image


def on_background(mode, color):
    shown = np.asarray(PLAIN.convert(mode).convert("RGB"))
    return np.where((GREY > 128)[:, :, None], shown, color)


def palette_with_hole():
    image = PLAIN.quantize(255)
    indices = np.where(GREY > 128, image, 255).astype(np.uint8)
    holed = Image.fromarray(indices).convert("P")
    holed.putpalette([*image.getpalette()[:765], 9, 9, 9])
    expected = np.where((GREY > 128)[:, :, None], image.convert("RGB"), 255)
    return holed, expected


WIDE = Image.fromarray(GREY.astype(np.uint16) * 257)
FORMS = {
    "transparency": lambda: (saved(half_transparent("RGB")), on_background("RGB", 255), 0),
    "grey transparency": lambda: (saved(half_transparent("L")), on_background("L", 255), 0),
    "transparent WebP": lambda: (
        saved(half_transparent("RGB"), "WEBP", lossless=True),
        on_background("RGB", 255),
        0,
    ),
    "palette": lambda: (saved(palette_with_hole()[0], transparency=255), palette_with_hole()[1], 0),
    "GIF": lambda: (
        saved(palette_with_hole()[0], "GIF", transparency=255, optimize=False),
        palette_with_hole()[1],
        0,
    ),
    "animation": lambda: (
        saved(PLAIN, save_all=True, append_images=[picture(70, 44, seed=1)]),
        PLAIN,
        0,
    ),
    "BigTIFF": lambda: (saved(PLAIN, "TIFF", big_tiff=True), PLAIN, 0),
    "CMYK JPEG": lambda: (saved(PLAIN.convert("CMYK"), "JPEG", quality=98), PLAIN, 6),
    "CMYK TIFF": lambda: (saved(PLAIN.convert("CMYK"), "TIFF", compression="tiff_lzw"), PLAIN, 0),
    "progressive": lambda: (
        saved(PLAIN, "JPEG", progressive=True, quality=98, subsampling=0),
        PLAIN,
        8,
    ),
    "a video after the JPEG": lambda: (
        saved(PLAIN, "JPEG", quality=98, subsampling=0) + b"\xff\xda" * 1000,
        PLAIN,
        8,
    ),
    "16-bit PNG": lambda: (saved(WIDE), GREY[:, :, None], 0),
    "16-bit TIFF": lambda: (saved(WIDE, "TIFF"), GREY[:, :, None], 0),
    "float TIFF": lambda: (
        saved(Image.fromarray(GREY / np.float32(255)), "TIFF"),
        GREY[:, :, None],
        0,
    ),
    "one bit": lambda: (saved(Image.fromarray(GREY > 128)), 255 * (GREY > 128)[:, :, None], 0),
    "BMP": lambda: (saved(PLAIN, "BMP"), PLAIN, 0),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_file_gives_what_it_shows_as_bytes_and_as_pillows_object(form):
    data, expected, tolerance = FORMS[form]()
    pixels = pixels_of(data, (31, 23))
    assert np.abs(pixels_of(data).astype(int) - np.asarray(expected)).max() <= tolerance
    opened = ImageObject(Image.open(io.BytesIO(data)), MOST_PIXELS)
    assert np.array_equal(decode_tiles(*opened.packed(whole(opened, (31, 23))))[0], pixels)


def test_the_background_can_be_chosen():
    pixels = pixels_of(saved(half_transparent("RGB")), background=(1, 2, 3))
    assert np.array_equal(pixels, on_background("RGB", (1, 2, 3)))


@pytest.mark.parametrize(
    "array",
    [np.asarray(PLAIN), np.asarray(PLAIN).transpose(2, 0, 1), np.asarray(PLAIN) / 255],
    ids=["channels last", "channels first", "fractions"],
)
def test_an_array_is_an_image(array):
    given = ImageObject(array, MOST_PIXELS)
    assert np.array_equal(decode_tiles(*given.packed(whole(given)))[0], PLAIN)


JPEG = saved(PLAIN, "JPEG")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"hello", "no image of a known format. Send one of JPEG, PNG, WebP, GIF, BMP, TIFF"),
        (b"\0\0\0\x18ftypheic" + bytes(20), "is HEIC"),
        (b"<svg/>", "is SVG"),
        (saved(PLAIN, "PPM"), "no image of a known format"),  # Pillow could read it
        (saved(PLAIN)[:-40], "cut short"),
        (JPEG[:-40], "cut short"),
        (saved(PLAIN, "WEBP")[:-40], "cannot be read as WebP"),
        (png_claiming(60_000, 60_000), "60,000 by 60,000 pixels"),
        (png_claiming(1, 2**20), "on a side"),
        (b"GIF89a\xff\xff\xff\xff" + bytes(30), "65,535 by 65,535 pixels"),
        (JPEG[:-2] + b"\xff\xda" * 300 + JPEG[-2:], "301 scans"),
        (JPEG[:20] + bytes(2**20) + JPEG[20:], "too many small pieces"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_from_its_header(data, cause):
    with pytest.raises(BadImageError, match=cause):
        read_header(data, MOST_PIXELS)


def test_damage_among_the_pixels_is_found_when_they_are_decoded():
    with pytest.raises(BadImageError, match="cannot be read as PNG"):
        pixels_of(png_claiming(8, 8))


MEASURE = """
import re, sys
from pathlib import Path
from ebbtide.multimodal.decoding import decode_tiles
from ebbtide.multimodal.headers import read_header
from ebbtide.multimodal.sizes import peak_bytes
from ebbtide.platform.system import keep_heaps_trimmable, trim_heap
from ebbtide.types.images import Preprocessing, Resize

def status(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

keep_heaps_trimmable()
for path in sorted(Path(sys.argv[1]).iterdir()):
    file = read_header(path.read_bytes(), 2**28)
    first = Resize(1024, 700, (0, 0, file.width, file.height), (0, 0))
    steps = Preprocessing((first, Resize(1024, 1024, grid=(2, 2)), Resize(512, 512)), 2)
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    decode_tiles(file, steps)
    print(path.name, status("VmHWM") - before, peak_bytes(file, steps))
"""


def test_decoding_takes_no_more_memory_than_is_charged(tmp_path):
    large = picture(2400, 1800)
    files = {
        "turned.jpg": saved(large, "JPEG", orientation=6),
        "progressive.jpg": saved(large.convert("CMYK"), "JPEG", progressive=True),
        "transparent.png": saved(large.convert("RGBA"), compress_level=0),
        "lossy.webp": saved(large, "WEBP", method=0),
        "turned.tiff": saved(large, "TIFF", 6, compression="packbits", strip_size=2**30),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    lines = subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path], text=True)
    print(lines)
    sizes = [(int(used), int(stated)) for _, used, stated in map(str.split, lines.splitlines())]
    assert len(sizes) == len(files)
    assert all(stated / 3 < used <= stated for used, stated in sizes)
