"""Images for tests: as Pillow's, as files, as URLs, and as parts of a message."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image

ORIENTATION = 0x0112  # EXIF's tag


def picture(width=64, height=48, seed=0):
    """Smooth colours with no symmetry, which lossy formats keep well."""
    corners = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, image_format="PNG", orientation=None, **options):
    if orientation is not None:
        options["exif"] = exif = Image.Exif()
        exif[ORIENTATION] = orientation
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_claiming(width, height):
    """Its header is right, and its pixels are damaged."""
    head = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + head + png_chunk(b"IDAT", b"x") + png_chunk(b"IEND", b"")


def in_base64(image):
    """Takes a file's bytes too."""
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def part_of(item):
    """Text is text, and anything else an image."""
    if isinstance(item, dict):
        return item
    if isinstance(item, str):
        return {"type": "text", "text": item}
    return url_part(data_url(item))


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def user(*items):
    return {"role": "user", "content": list(map(part_of, items))}
