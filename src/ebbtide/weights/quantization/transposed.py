"""What AWQ and GPTQ share: `qweight`, `qzeros` and `scales`, each with a column for an output."""

from ebbtide.types.arrays import Float32Array
from ebbtide.weights.quantization.stored_module import (
    Block,
    StoredModule,
    as_numbers,
    checked_scales,
)
from ebbtide.weights.quantization.words import BAND_WEIGHTS, GATHERING_BYTES, Transposed, num_words
from ebbtide.weights.stored import FLOAT_TYPES


class TransposedTensors:
    def __init__(self, module: StoredModule, bits: int, block: Block, packs_outputs: bool) -> None:
        """A word of `qweight` has neighbouring outputs if `packs_outputs`, and otherwise inputs."""
        num_rows, width = module.num_rows, module.width
        num_groups, row_words = module.grid_shape(block)[1], num_words(num_rows, bits)
        band_rows = -(-BAND_WEIGHTS // (64 * width)) * 64
        band_words = num_words(band_rows, bits)

        def take(part: str, types: list[str], shape: tuple[int, int], band: int) -> Transposed:
            return Transposed(module.take(part, types, shape), part, band)

        if packs_outputs:
            self.codes = take("qweight", ["I32"], (width, row_words), band_words)
        else:
            self.codes = take("qweight", ["I32"], (num_words(width, bits), num_rows), band_rows)
        self.zeros = take("qzeros", ["I32"], (num_groups, row_words), band_words)
        self._scales = take("scales", [*FLOAT_TYPES], (num_groups, num_rows), band_rows)

    @property
    def held_bytes(self) -> int:
        bands = (self.codes, self.zeros, self._scales)
        return GATHERING_BYTES + sum(each.band_bytes for each in bands)

    def scales(self, start: int, stop: int) -> Float32Array:
        tensor = self._scales.tensor
        return checked_scales(as_numbers(self._scales.read(start, stop), tensor), tensor)
