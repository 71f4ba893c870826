"""A model's vision tower on a backend: what an image takes of the memory, and its encoding."""

from collections.abc import Generator, Iterable
from functools import cached_property
from typing import Any, NamedTuple

from ebbtide.backends.interface import Backend
from ebbtide.config.engine import EngineSettings
from ebbtide.memory.needs import ImageNeeds
from ebbtide.multimodal.processors import image_processor
from ebbtide.multimodal.sizes import peak_bytes, tile_bytes
from ebbtide.ops.encoder import EncoderShape
from ebbtide.ops.vision import Vision
from ebbtide.types.arrays import ByteArray, Float32Array
from ebbtide.types.errors import ModelLoadError, SettingsError
from ebbtide.types.images import MAX_TILE_TOKENS, ImageFile, Preprocessing
from ebbtide.types.sizes import MIB

# The plan keeps requests from borrowing the room for a photo of this size, 48 megapixels.
_PHOTO = ImageFile(b"", "JPEG", 8064, 6048, 1, 8064 * 6048 * 4 + 32 * MIB)


class ImageSize(NamedTuple):
    """Bytes at their most, of the memory that the ledger counts unless `on_host` is set."""

    decoding: int
    encoding: int  # with the tiles' pixels, and the result
    result: int
    alone: int  # all that it takes, if the tower is loaded only once it has been decoded
    on_host: int = 0  # beside a device: the bitmap, the tiles and `result`, which stays there


class VisionEncoder:
    """Construction reads no weight and takes no memory."""

    def __init__(
        self,
        vision: Vision,
        backend: Backend[Any],
        settings: EngineSettings,
        *,
        on_device: bool = False,
    ) -> None:
        """`on_device` says that the ledger counts a device's memory, and not the host's."""
        self.on_device = on_device
        self.config = config = vision.config
        self._vision = vision
        try:
            self._processor = image_processor(config, {}, settings.multimodal.mm_processor_kwargs)
        except ModelLoadError as error:
            raise SettingsError(f"{error} For text alone, pass --language-model-only.") from None
        side = config.tile_size and config.tile_size // config.pixels_per_token
        most_tokens = side * side if side else MAX_TILE_TOKENS
        shape = EncoderShape(most_tokens * vision.rows_per_token, 1)
        self.runner = backend.local.encoder_runner(vision.tower, settings, shape, part="vision")
        self.token_bytes = 4 * vision.width  # of an encoded row

    @property
    def whole_tile_tokens(self) -> int:
        """The most tokens that one step must take together, under the operator's settings."""
        return self._processor.most_tile_tokens if self.config.is_bidirectional else 1

    @cached_property
    def needs(self) -> ImageNeeds:
        layout = self._processor.layout(_PHOTO.width, _PHOTO.height)
        size = self.size_of(_PHOTO, Preprocessing(layout.resizes, self._processor.resample))
        weights = self.runner.weight_bytes
        return ImageNeeds(weights, size.alone - weights)

    def size_of(self, file: ImageFile, preprocessing: Preprocessing) -> ImageSize:
        grids = (self.config.token_grid(*size) for size in preprocessing.tile_sizes)
        counts = [rows * columns for rows, columns in grids]
        largest, result = min(max(counts), MAX_TILE_TOKENS), sum(counts) * self.token_bytes
        runner = self.runner
        scratch = runner.scratch_bytes(largest * self._vision.rows_per_token)
        rows = result + largest * (self._vision.input_bytes_per_token + self.token_bytes)
        tiles, decoding = tile_bytes(preprocessing), peak_bytes(file, preprocessing)
        if self.on_device:
            encoding, on_host = max(scratch, runner.loading_bytes), max(decoding, tiles + rows)
            return ImageSize(0, encoding, result, runner.weight_bytes + encoding, on_host)
        encoding = tiles + max(scratch + rows, runner.loading_bytes)
        return ImageSize(decoding, encoding, result, max(decoding, runner.weight_bytes + encoding))

    def encoding(self, tiles: Iterable[ByteArray]) -> Generator[None, float, list[Float32Array]]:
        """Each `send` after the first gives it so many seconds, or the rest of a tile."""
        encoded = []
        for tile in tiles:
            seconds = yield
            self.runner.start(self._vision.batch_of(tile))
            while (outputs := self.runner.advance(seconds)) is None:
                seconds = yield
            encoded.append(self._vision.encoded_rows(outputs))
            del outputs
        return encoded
