"""Refuses weights that are NaN or infinite. One can make every logit NaN, and every token 0."""

import numpy as np

from ebbtide.types.arrays import Bf16Array
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError

# In bf16, the NaNs of each sign follow its infinity.
_INFINITY = 0x7F80
_MINUS_INFINITY = 0xFF80


def check_finite(weights: Bf16Array, file: str, tensor: str) -> Bf16Array:
    """Returns `weights`."""
    highest_positive = weights.view(np.int16).max(initial=0)
    if highest_positive >= _INFINITY or weights.max(initial=0) >= _MINUS_INFINITY:
        raise ModelLoadError(
            f"{file} has NaN or infinity in tensor {shown(tensor)}. Download it again, or export "
            "the model again if it is your own."
        )
    return weights
