"""The op that puts images' encoded rows into the residual stream.

A step with images runs without a graph, and a graph has nothing of this op.
"""

import torch

from ebbtide.backends.cuda.step.forward import Executor, Forward
from ebbtide.ops.trace import Op
from ebbtide.ops.vision import ImageInput
from ebbtide.types.step import ImageRows

_SLICE_BYTES = 4 << 20  # of float32, on their way to the model's type


def _image_input(forward: Forward, op: ImageInput, x: torch.Tensor) -> torch.Tensor:
    uploaded = forward.once(ImageInput, lambda: [_upload(each, x) for each in forward.images])
    for image, rows in zip(forward.images, uploaded, strict=True):
        target = x[image.first_row : image.first_row + rows.shape[0]]
        part = rows[:, op.part * op.width : (op.part + 1) * op.width]
        if op.part:
            target.add_(part)
        else:
            target.copy_(part)
    return x


def _upload(image: ImageRows, like: torch.Tensor) -> torch.Tensor:
    """It waits for the step before, as the tower did. Pinned room for a step of images is large."""
    rows = like.new_empty(image.encoded.shape)
    step = max(_SLICE_BYTES // image.encoded[0].nbytes, 1)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        rows[part].copy_(torch.tensor(image.encoded[part], device=like.device))
    return rows


EXECUTORS: dict[type[Op], Executor] = {
    ImageInput: Executor(_image_input, widths=lambda op: {(op.name, op.part): op.width}),
}
