"""What decoding an image takes, in bytes. A plan asks too, so this needs no Pillow."""

from ebbtide.types.images import ImageFile, Preprocessing

STRIP_PIXELS = 2**18
PIXEL_BYTES = 4  # of Pillow's RGB
_STRIP_BYTES = 32 * STRIP_PIXELS  # in all the forms that one takes


def tile_bytes(preprocessing: Preprocessing) -> int:
    """Of what `decode_tiles` returns."""
    return 3 * sum(height * width for height, width in preprocessing.tile_sizes)


def peak_bytes(file: ImageFile, preprocessing: Preprocessing) -> int:
    """The most that `decode_tiles` holds, with its result."""
    resizes, peak = preprocessing.resizes, 0
    done = before = before_height = 0  # bytes of the tiles so far, and of the last result
    for index, resize in enumerate(resizes):
        source = file.decoding_bytes if any(later.box for later in resizes[index:]) else 0
        num_rows = before_height if resize.box is None else resize.box[3] - resize.box[1]
        across = PIXEL_BYTES * resize.width * num_rows
        result = PIXEL_BYTES * resize.width * resize.height
        peak = max(peak, done + source + before + across + result)
        done += 3 * sum(height * width for height, width in resize.tile_sizes)
        still_needed = source if any(later.box for later in resizes[index + 1 :]) else 0
        peak = max(peak, done + still_needed + result)
        before, before_height = result, resize.height
    return peak + _STRIP_BYTES
