"""A model's vision tower, and the op by which its results enter the decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ebbtide.ops.encoder import Encoder, EncoderBatch
from ebbtide.ops.trace import Op
from ebbtide.types.arrays import ByteArray, Float32Array
from ebbtide.types.vision import VisionConfig


@dataclass(frozen=True, eq=False, repr=False)
class ImageInput(Op):
    """Puts the step's `images` into the residual stream, which has all the step's rows.

    An encoded row has parts as wide as the stream. Part 0 replaces the token's embedding, and any
    other is added (deepstack).
    """

    name = "image input"
    residual: Op
    part: int = 0


@dataclass(frozen=True, eq=False)
class Vision:
    config: VisionConfig
    tower: Encoder  # its outputs are the parts of an encoded row, and sort in their order by name
    # Takes a tile's RGB pixels, [height, width, 3], with sides that `config` allows.
    batch_of: Callable[[ByteArray], EncoderBatch]
    rows_per_token: int  # of the tower's, for one of the decoder's
    input_bytes_per_token: int  # the most that `batch_of` holds at once

    @property
    def width(self) -> int:
        """Of an encoded row."""
        return sum(op.width for op in self.tower.outputs.values())

    def encoded_rows(self, outputs: Mapping[str, Float32Array]) -> Float32Array:
        """[tokens, width], from what the tower's runner returns."""
        parts = [outputs[name] for name in sorted(outputs)]
        return parts[0] if len(parts) == 1 else np.hstack(parts)
