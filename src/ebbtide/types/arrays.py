"""Names for the NumPy arrays that cross package boundaries."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Int32Array: TypeAlias = NDArray[np.int32]
Int64Array: TypeAlias = NDArray[np.int64]
Float32Array: TypeAlias = NDArray[np.float32]
BoolArray: TypeAlias = NDArray[np.bool_]
ByteArray: TypeAlias = NDArray[np.uint8]
# NumPy has no bfloat16 of its own, so the values travel as their bit patterns.
Bf16Array: TypeAlias = NDArray[np.uint16]
# Values that no reader has rounded: a `Bf16Array`, or of float16 or float32.
ExactArray: TypeAlias = NDArray[Any]
