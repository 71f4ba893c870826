"""An image on its way to the engine: its file, undecoded, and how it is to become tiles."""

import contextlib
from collections.abc import Iterator
from typing import TypeAlias

import msgspec

from ebbtide.types.colors import WHITE, Color
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.vision import TilePlace

Box: TypeAlias = tuple[int, int, int, int]  # left, top, right and bottom, in pixels

MAX_TILE_TOKENS = 2**14  # Qwen3-VL's own limit
RAW_RGB = "RGB"  # in place of a file's format: rows of pixels, three bytes each


class BadImageError(ValueError):
    """Its message goes on from the image's place in a request: "is empty"."""


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Turns a BadImageError into the refusal of the request that has the image at `place`."""
    try:
        yield
    except BadImageError as error:
        raise InvalidRequestError(f"{place} {error}.", place) from None


class ImageFile(msgspec.Struct, frozen=True, gc=False):
    """A file whose header has been checked."""

    data: bytes
    format: str
    width: int  # once it is upright
    height: int
    orientation: int  # EXIF's, from 1 to 8
    decoding_bytes: int  # the most that its bitmap and its decoder take together


class Resize(msgspec.Struct, frozen=True, gc=False):
    width: int
    height: int
    box: Box | None = None  # the part of the upright image; without one, the last resize's result
    # The rows and columns of equal tiles that the result is cut into. Zeros if it is only a stage.
    grid: tuple[int, int] = (1, 1)

    @property
    def tile_sizes(self) -> list[tuple[int, int]]:
        """The height and width of each."""
        rows, columns = self.grid
        return [(self.height // rows, self.width // columns) for _ in range(rows * columns)]


class Preprocessing(msgspec.Struct, frozen=True, gc=False):
    resizes: tuple[Resize, ...]
    resample: int  # Pillow's number for the filter
    background: Color = WHITE

    @property
    def tile_sizes(self) -> list[tuple[int, int]]:
        return [size for resize in self.resizes for size in resize.tile_sizes]


class PromptImage(msgspec.Struct, frozen=True, gc=False):
    """The engine decodes it only if neither its KV nor its encoding is cached."""

    digest: bytes  # SHA-256 of the file and of all that decides its tiles' pixels
    file: ImageFile
    preprocessing: Preprocessing
    tiles: tuple[TilePlace, ...]  # in the prompt; other tokens may stand between them
    place: str = "the image"  # in the request, for an error

    @property
    def start(self) -> int:
        return self.tiles[0].start

    @property
    def stop(self) -> int:
        return self.tiles[-1].stop

    @property
    def num_tokens(self) -> int:
        return sum(tile.stop - tile.start for tile in self.tiles)
