"""Decodes an image, and makes of it the upright RGB tiles that a vision tower takes.

An image is resized across and then down, and rows do not affect one another in the first pass. So
turning, converting and that pass go a strip at a time, and the full-size bitmap exists only once.
"""

from typing import Any

import numpy as np
from PIL import Image

from ebbtide.multimodal.headers import open_image, reading
from ebbtide.multimodal.sizes import STRIP_PIXELS
from ebbtide.types.arrays import ByteArray
from ebbtide.types.colors import Color
from ebbtide.types.images import (
    RAW_RGB,
    BadImageError,
    Box,
    ImageFile,
    Preprocessing,
    Resize,
)

_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Bitmap:
    """A decoded image of any mode, seen upright and in RGB."""

    def __init__(self, stored: Image.Image, orientation: int, background: Color) -> None:
        self._stored = stored
        self._orientation = orientation
        self._background = background
        self._white = _white_level(stored)

    def resized(self, box: Box, width: int, height: int, resample: int) -> Image.Image:
        left, top, right, bottom = box
        across = Image.new("RGB", (width, bottom - top), None)
        num_rows = max(STRIP_PIXELS // max(right - left, width), 1)
        for first in range(top, bottom, num_rows):
            strip = self._part((left, first, right, min(first + num_rows, bottom)))
            across.paste(strip.resize((width, strip.height), resample), (0, first - top))
        return across if across.height == height else across.resize((width, height), resample)

    def _part(self, box: Box) -> Image.Image:
        left, top, right, bottom = box
        orientation, (width, height) = self._orientation, self._stored.size
        if orientation > 4:
            left, top, right, bottom = top, left, bottom, right
        if orientation in (2, 3, 7, 8):
            left, right = width - right, width - left
        if orientation in (3, 4, 6, 7):
            top, bottom = height - bottom, height - top
        part = self._in_rgb(self._stored.crop((left, top, right, bottom)))
        return part.transpose(_TURNS[orientation]) if orientation > 1 else part

    def _in_rgb(self, part: Image.Image) -> Image.Image:
        if self._white is not None:
            part = _in_eight_bits(part, self._white)
        if part.has_transparency_data:
            behind = Image.new("RGBA", part.size, self._background)
            part = Image.alpha_composite(behind, part.convert("RGBA"))
        return part if part.mode == "RGB" else part.convert("RGB")


def decode_tiles(file: ImageFile, preprocessing: Preprocessing) -> list[ByteArray]:
    """Each is [height, width, 3]. Raises BadImageError."""
    resample, tiles = preprocessing.resample, []
    with reading(file.format), _decoded(file) as stored:
        bitmap = Bitmap(stored, file.orientation, preprocessing.background)
        for index, resize in enumerate(preprocessing.resizes):
            if resize.box is not None:
                result = bitmap.resized(resize.box, resize.width, resize.height, resample)
            elif result.size != (resize.width, resize.height):
                result = result.resize((resize.width, resize.height), resample)
            if not any(later.box for later in preprocessing.resizes[index + 1 :]):
                stored.close()
            tiles += _cut(result, resize)
    return tiles


def _decoded(file: ImageFile) -> Image.Image:
    if file.format == RAW_RGB:
        return Image.frombytes("RGB", (file.width, file.height), file.data)
    image = open_image(file.data, file.format)
    image.load()
    size = (file.height, file.width) if file.orientation > 4 else (file.width, file.height)
    if image.size != size:
        raise BadImageError("has another size than its header states")
    return image


def _cut(image: Image.Image, resize: Resize) -> list[ByteArray]:
    """A strip at a time, since NumPy gets an image through two copies of it."""
    tiles = []
    for index, (height, width) in enumerate(resize.tile_sizes):
        row, column = divmod(index, resize.grid[1])
        left, top = column * width, row * height
        tile = np.empty((height, width, 3), np.uint8)
        num_rows = max(STRIP_PIXELS // width, 1)
        for first in range(0, height, num_rows):
            last = min(first + num_rows, height)
            tile[first:last] = np.asarray(image.crop((left, top + first, left + width, top + last)))
        tiles.append(tile)
    return tiles


def _white_level(image: Image.Image) -> float | None:
    """None for 8 bits. Pillow would clip wider greys at 255, which leaves nearly all white."""
    if image.mode.startswith("I;16"):
        return 65535.0
    if image.mode not in ("I", "F"):
        return None
    extrema: Any = image.getextrema()  # no file states the range of these
    usual = (1.0, 255.0, 65535.0) if image.mode == "F" else (255.0, 65535.0)
    return next((level for level in usual if extrema[1] <= level), float(extrema[1]))


def _in_eight_bits(part: Image.Image, white: float) -> Image.Image:
    values = np.asarray(part)
    with np.errstate(all="ignore"):
        scaled = np.nan_to_num(values.astype(np.float32) * np.float32(255 / white), copy=False)
    grey = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    if isinstance(transparent := part.info.get("transparency"), int):
        grey.putalpha(Image.fromarray((values != transparent).astype(np.uint8) * 255))
    return grey
