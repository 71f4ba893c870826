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
    done = before = 0  # bytes of the tiles so far, and of the last result
    for index, resize in enumerate(resizes):
        source = file.decoding_bytes if any(later.box for later in resizes[index:]) else 0
        if resize.box is None:  # Pillow chooses which way it goes first
            last = resizes[index - 1]
            halfway = PIXEL_BYTES * max(resize.width * last.height, last.width * resize.height)
        else:
            halfway = PIXEL_BYTES * resize.width * (resize.box[3] - resize.box[1])
        result = PIXEL_BYTES * resize.width * resize.height
        peak = max(peak, done + source + before + halfway + result)
        done += 3 * sum(height * width for height, width in resize.tile_sizes)
        still_needed = source if any(later.box for later in resizes[index + 1 :]) else 0
        peak = max(peak, done + still_needed + result)
        before = result
    return peak + _STRIP_BYTES
