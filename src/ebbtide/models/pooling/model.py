"""A pooling model as the engine sees it: an encoder, and what comes before and after its pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ebbtide.ops.encoder import POSITIONS, TOKENS, Encoder
from ebbtide.pooling_params import PoolingParams
from ebbtide.types.arrays import Float32Array, Int32Array
from ebbtide.types.pooling import TOKEN_TYPES, PoolingInfo

OutputActivation: TypeAlias = Literal["normalize", "sigmoid", "softmax", "tanh", "identity"]
_Rows: TypeAlias = NDArray[np.float64]


def _normalized(rows: _Rows) -> _Rows:
    lengths: _Rows = np.sqrt(np.square(rows).sum(axis=1, keepdims=True))
    return rows / np.maximum(lengths, 1e-12)


def _softmax(rows: _Rows) -> _Rows:
    weights: _Rows = np.exp(rows - rows.max(axis=1, keepdims=True))
    totals: _Rows = weights.sum(axis=1, keepdims=True)
    return weights / totals


_ACTIVATIONS: Mapping[OutputActivation, Callable[[_Rows], _Rows]] = {
    "normalize": _normalized,
    "sigmoid": lambda rows: np.exp(-np.logaddexp(0, -rows)),
    "softmax": _softmax,
    "tanh": np.tanh,
    "identity": lambda rows: rows,
}
_ROWS_AT_ONCE = 64  # so that the copies in float64 stay small


@dataclass(frozen=True)
class Finish:
    """What is done to a row of the encoder's output. It depends on no other row."""

    activation: OutputActivation
    is_difference: bool = False  # the row is two logits, and the first less the second is kept
    logit_mean: float = 0.0
    logit_sigma: float = 1.0

    def __call__(self, rows: Float32Array, params: PoolingParams) -> Float32Array:
        """`params` are resolved."""
        assert params.dimensions is not None
        result = np.empty((len(rows), params.dimensions), np.float32)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE].astype(np.float64)
            part = part[:, :1] - part[:, 1:] if self.is_difference else part[:, : params.dimensions]
            part = (part - self.logit_mean) / self.logit_sigma
            if params.use_activation:
                part = _ACTIVATIONS[self.activation](part)
            result[start : start + _ROWS_AT_ONCE] = part
        return result


@dataclass(frozen=True, eq=False)
class PoolingModel:
    encoder: Encoder  # it has an output for each task, under the task's name
    info: PoolingInfo
    finish: Finish
    vocab_size: int
    context: int  # the most tokens that it can take
    usual_length: int  # the most that its checkpoint says it should
    padding_id: int | None = None  # as in `Backbone`

    def inputs(
        self, token_ids: Int32Array, token_type_ids: Int32Array, lengths: Int32Array
    ) -> dict[str, Int32Array | Float32Array]:
        """Of an `EncoderBatch`."""
        inputs: dict[str, Int32Array | Float32Array] = {TOKENS: token_ids}
        if self.info.num_token_types:
            inputs[TOKEN_TYPES] = token_type_ids
        if self.padding_id is not None:
            counts = token_ids != self.padding_id
            so_far = np.concatenate(([0], counts.cumsum()))
            before_each = np.repeat(so_far[lengths.cumsum() - lengths], lengths)
            positions = self.padding_id + counts * (so_far[1:] - before_each)
            inputs[POSITIONS] = positions.astype(np.int32)
        return inputs
