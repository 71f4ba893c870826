"""Reads an image file's size and orientation, and what decoding it would take, without decoding."""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import (
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from PIL import ImageFile as PillowFile

from ebbtide.types import allowance
from ebbtide.types.images import BadImageError, ImageFile
from ebbtide.types.sizes import MIB

MAX_SIDE = 2**16  # pixels
MAX_JPEG_SCANS = 256  # each is a pass over the whole image; encoders write about ten
# Pillow walks a file's segments in Python. A PNG of 256 MiB takes a quarter of these.
_MOST_READS = 2**19
_DECODER_BYTES = 2 * MIB  # its tables and buffers, whatever the image

# `Image.open` would try every format, and has a limit of pixels that is set for a whole process.
_READERS: dict[str, type[PillowFile.ImageFile]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "TIFF": TiffImagePlugin.TiffImageFile,
}
_SIGNATURES = (  # the format, and what stands at which offset
    ("JPEG", 0, (b"\xff\xd8\xff",)),
    ("PNG", 0, (b"\x89PNG\r\n\x1a\n",)),
    ("WebP", 8, (b"WEBP",)),
    ("GIF", 0, (b"GIF87a", b"GIF89a")),
    ("BMP", 0, (b"BM",)),
    ("TIFF", 0, (b"II*\0", b"MM\0*", b"II+\0")),
    ("AVIF", 4, (b"ftypavi",)),
    ("HEIC", 4, (b"ftyphei", b"ftypmif1")),
    ("video", 4, (b"ftyp",)),
    ("PDF", 0, (b"%PDF",)),
    ("SVG, XML or HTML", 0, (b"<",)),
)
_CHUNK_HEAD = struct.Struct(">I4s")  # of PNG
# Pillow refuses a PNG if one chunk of metadata inflates past 1 MiB, as an editor's history may. One
# of this length cannot.
_SMALL_CHUNK_BYTES = 1000


class _MeteredFile(io.BytesIO):
    _num_reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._num_reads += 1
        if self._num_reads > _MOST_READS:
            raise BadImageError("is made of too many small pieces. Save it again")
        return super().read(size)


class _PngChunks(NamedTuple):
    exif: bytes | None  # it may follow the pixels, where Pillow finds it only by decoding them
    text_bytes: int  # the most that its compressed text grows to
    unread: list[tuple[int, int]]  # where large chunks that change no pixel start and stop


@contextlib.contextmanager
def reading(image_format: str) -> Iterator[None]:
    """Pillow has no one type of error for a damaged file."""
    try:
        yield
    except (BadImageError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise BadImageError(f"cannot be read as {image_format} ({cause})") from None


def open_image(data: bytes, image_format: str) -> PillowFile.ImageFile:
    """On its first frame, which is not decoded yet."""
    return _READERS[image_format](_MeteredFile(data))


def read_header(data: bytes, most_pixels: int) -> ImageFile:
    """Raises BadImageError, also for most files that are cut short."""
    image_format = _format_of(data)
    with reading(image_format):
        chunks = _walk_png(data) if image_format == "PNG" else _PngChunks(None, 0, [])
        data = _without(data, chunks.unread)
        metadata_bytes = _DECODER_BYTES + len(data) + chunks.text_bytes
        allowance.borrow(metadata_bytes)
        if image_format == "GIF":  # opening one may fill a bitmap
            width, height = struct.unpack_from("<HH", data, 6)
            check_size(width, height, most_pixels)
            allowance.borrow(metadata_bytes + width * height)
        with open_image(data, image_format) as image:
            width, height = image.size
            check_size(width, height, most_pixels)
            _check_whole(image, data)
            if chunks.exif is not None:
                image.info["exif"] = chunks.exif
            # Pillow turns a TIFF upright itself.
            orientation = 1 if image_format == "TIFF" else orientation_of(image)
            decoding_bytes = metadata_bytes + _bitmap_bytes(image)
    if orientation > 4:
        width, height = height, width
    return ImageFile(data, image_format, width, height, orientation, decoding_bytes)


def check_size(width: int, height: int, most_pixels: int) -> None:
    if min(width, height) < 1:
        raise BadImageError(f"has no pixels: its size is {width} by {height}")
    if width * height > most_pixels or max(width, height) > MAX_SIDE:
        raise BadImageError(
            f"has {width:,} by {height:,} pixels; the limits are {most_pixels:,} in all and "
            f"{MAX_SIDE:,} on a side. Make it smaller"
        )


def orientation_of(image: Image.Image) -> int:
    """Viewers take a damaged EXIF block for none."""
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's decodes
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _format_of(data: bytes) -> str:
    if not data:
        raise BadImageError("is empty")
    found = next((name for name, at, signs in _SIGNATURES if data.startswith(signs, at)), None)
    if found is None or found not in _READERS:
        what = "no image of a known format" if found is None else f"{found}, which is not supported"
        raise BadImageError(f"is {what}. Send one of {', '.join(_READERS)}")
    return found


def _walk_png(data: bytes) -> _PngChunks:
    exif, num_compressed, position = None, 0, 8
    unread: list[tuple[int, int]] = []
    for _ in range(_MOST_READS // 4):
        if position == len(data) or data.startswith(b"IEND", position + 4):
            most_text = PngImagePlugin.MAX_TEXT_CHUNK * num_compressed
            return _PngChunks(exif, min(most_text, PngImagePlugin.MAX_TEXT_MEMORY), unread)
        start = position + _CHUNK_HEAD.size
        if start > len(data):
            raise _cut_short()
        length, kind = _CHUNK_HEAD.unpack_from(data, position)
        position = start + length + 4  # with its checksum
        if kind == b"eXIf":
            exif = data[start : start + length]
        if length > _SMALL_CHUNK_BYTES and _is_compressed_note(kind, data[start : start + 82]):
            unread.append((start - _CHUNK_HEAD.size, position))
        else:
            num_compressed += kind in (b"zTXt", b"iTXt", b"iCCP")
    raise BadImageError("is made of too many small pieces. Save it again")


def _is_compressed_note(kind: bytes, head: bytes) -> bool:
    """`head` has the chunk's keyword. ImageMagick keeps EXIF, and so the orientation, in text."""
    keyword, _, rest = head.partition(b"\0")
    is_compressed = kind in (b"zTXt", b"iCCP") or (kind == b"iTXt" and rest.startswith(b"\1"))
    return is_compressed and keyword != b"Raw profile type exif"


def _without(data: bytes, spans: list[tuple[int, int]]) -> bytes:
    if not spans:
        return data
    allowance.keep(len(data))
    kept, view, position = io.BytesIO(), memoryview(data), 0
    for start, stop in spans:
        kept.write(view[position:start])
        position = stop
    kept.write(view[position:])
    return kept.getvalue()


def _check_whole(image: PillowFile.ImageFile, data: bytes) -> None:
    if not isinstance(image, JpegImagePlugin.JpegImageFile):
        return
    assert image.fp is not None
    first_scan = image.fp.tell()  # past any thumbnail
    if (end := data.find(b"\xff\xd9", first_scan)) < 0:
        raise _cut_short()
    if (num_scans := data.count(b"\xff\xda", first_scan, end)) >= MAX_JPEG_SCANS:
        raise BadImageError(f"has {num_scans + 1:,} scans; the limit is {MAX_JPEG_SCANS}")


def _bitmap_bytes(image: PillowFile.ImageFile) -> int:
    """With what its decoder holds beside it."""
    num_pixels = image.width * image.height
    bitmap = num_pixels * (1 if image.mode in ("1", "L", "P") else 4)
    match image:
        case JpegImagePlugin.JpegImageFile():
            return bitmap + _coefficient_bytes(image)
        case WebPImagePlugin.WebPImageFile():
            return 5 * bitmap  # two canvases, the frame, and a lossless decoder's own
        case TiffImagePlugin.TiffImageFile():
            return 2 * bitmap + _tiff_buffer_bytes(image.tag_v2, num_pixels)
        case GifImagePlugin.GifImageFile() | BmpImagePlugin.BmpImageFile() if bitmap == num_pixels:
            return 3 * bitmap  # what a frame covers, or the runs of a BMP
    return bitmap


def _coefficient_bytes(image: JpegImagePlugin.JpegImageFile) -> int:
    """A file of several scans is kept whole, at two bytes a sample, until the last is read."""
    assert isinstance(image.fp, io.BytesIO)
    data, first_scan = image.fp.getvalue(), image.fp.tell()
    end = data.find(b"\xff\xd9", first_scan)
    num_components = len(image.getbands())
    if not image.info.get("progressive") and data.find(b"\xff\xda", first_scan, end) < 0:
        return 0
    padded_pixels = (image.width + 32) * (image.height + 32)
    factors = [across * down for _, across, down, _ in image.layer[:num_components]]
    return 2 * padded_pixels * sum(factors) // max(factors)


def _tiff_buffer_bytes(tags: Any, num_pixels: int) -> int:
    """For one strip or tile, which may be larger than the image."""
    width = int(tags.get(TiffImagePlugin.TILEWIDTH, 0))
    length = int(tags.get(TiffImagePlugin.TILELENGTH, 0))
    bits = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (8,)))
    pixel_bits = bits * tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    return int(max(width * length, num_pixels) * max(pixel_bits // 8, 4))


def _cut_short() -> BadImageError:
    return BadImageError("is cut short. Send the whole file")
