"""Takes the images of a Python caller, Pillow's or arrays, in the form that goes to the engine."""

from typing import Any

import msgspec
import numpy as np
from PIL import Image

from ebbtide.multimodal.decoding import Bitmap
from ebbtide.multimodal.headers import check_size, orientation_of, reading
from ebbtide.multimodal.sizes import PIXEL_BYTES
from ebbtide.types.images import RAW_RGB, BadImageError, ImageFile, Preprocessing

_CHANNELS = (1, 3, 4)


class ImageObject:
    """Raises BadImageError. The caller's image is not changed, and may be once it is packed."""

    def __init__(self, given: object, most_pixels: int) -> None:
        self._image = given if isinstance(given, Image.Image) else _from_array(given)
        self.width, self.height = self._image.size
        check_size(self.width, self.height, most_pixels)
        with reading("an image"):
            self._image.load()
        self._orientation = orientation_of(self._image)
        if self._orientation > 4:
            self.width, self.height = self.height, self.width

    def packed(self, preprocessing: Preprocessing) -> tuple[ImageFile, Preprocessing]:
        """A first resize that shrinks the image is done now, so that less waits in a queue."""
        first, *others = preprocessing.resizes
        width, height = self.width, self.height
        box = (0, 0, width, height)
        if first.width * first.height < width * height and not any(each.box for each in others):
            width, height = first.width, first.height
            first = msgspec.structs.replace(first, box=(0, 0, width, height))
        with reading("an image"):
            bitmap = Bitmap(self._image, self._orientation, preprocessing.background)
            data = bitmap.resized(box, width, height, preprocessing.resample).tobytes()
        file = ImageFile(data, RAW_RGB, width, height, 1, PIXEL_BYTES * width * height)
        return file, msgspec.structs.replace(preprocessing, resizes=(first, *others))


def _from_array(given: Any) -> Image.Image:
    """Channels may come first or last. Floats run from 0 to 1, or to 255."""
    if not hasattr(given, "__array__"):
        raise BadImageError(
            f"is a {type(given).__name__}. Give a Pillow image, an array, a file's bytes or a URL"
        )
    with reading("an array"):
        array = np.asarray(given)
        if array.ndim == 3 and array.shape[0] in _CHANNELS and array.shape[2] not in _CHANNELS:
            array = array.transpose(1, 2, 0)
        if array.ndim == 3 and array.shape[2] == 1:
            array = array[:, :, 0]
        has_pixels = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)
        if not (has_pixels and array.size and array.dtype.kind in "buif"):
            raise BadImageError(
                f"is an array of {array.dtype} with the shape {array.shape}. Give numbers as "
                "[height, width, 3]; embeddings are not supported"
            )
        if array.dtype != np.uint8:
            is_fraction = array.dtype.kind in "bf" and array.max() <= 1
            whole_white = 65535 if array.dtype == np.uint16 else 255
            white = 1 if is_fraction else whole_white
            if not 0 <= array.min() <= array.max() <= white:
                raise BadImageError(f"has values that are not from 0 to {white:,}")
            array = (array * np.float32(255 / white)).round().astype(np.uint8)
        return Image.fromarray(array)
