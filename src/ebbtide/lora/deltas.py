"""What an adapter adds to each matrix of a model.

A model fuses, splits, reorders and shards its checkpoint's tensors. So it is traced a second time,
from tensors that are only names, and each matrix of that outline tells where its rows come from.
The outline's matrices pair off with the model's own, whatever format those were read from.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ebbtide.lora.adapter import Adapter, LoraWeights, tensor_name
from ebbtide.ops import Model
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import Embed, LmHead, MatMul, Op
from ebbtide.ops.weights import Linear
from ebbtide.types.arrays import Bf16Array, Int64Array
from ebbtide.weights.views import Selection, selection_of


@dataclass(frozen=True, eq=False)
class NamedTensor:
    """A `TensorSource` of an outline, which cannot be read."""

    module: str
    shape: tuple[int, ...]
    num_experts: int  # whose matrices lie one above the other

    def read(self, start: int, stop: int) -> Bf16Array:
        raise RuntimeError("an outline has no values")


class Fitted(NamedTuple):
    """An adapter that has been named as its model names things."""

    adapter: Adapter
    outline: Model  # or one rank's shard of it
    modules: Mapping[str, LoraWeights]  # by `NamedTensor.module`


class Delta(NamedTuple):
    """What one module adds to one matrix: some rows of its B, times some columns of its A."""

    module: str
    weights: LoraWeights
    expert: int
    outputs: Int64Array  # of the matrix, with its parts one after another
    b_rows: Int64Array  # for each of those
    a_columns: Int64Array  # for each input of the matrix


def adaptable_matrices(model: Model) -> Iterator[tuple[Op, Linear]]:
    """Latent attention's two are not among them: it multiplies them into its queries and sums."""
    for op in model.ops:
        if isinstance(op, Embed | MatMul | MoE | LmHead):
            yield from ((op, each) for each in op.weights if isinstance(each, Linear))


def with_layout_of_stacks(fitted: Fitted) -> Fitted:
    """Up to 0.19.0, PEFT took some stacks' outputs for their inputs.

    The shapes tell, unless every adapted stack is square.
    """
    stacks = {name: each for name, each in fitted.modules.items() if each.num_experts > 1}
    if not stacks:
        return fitted
    release, is_swapped = fitted.adapter.peft_release, False
    for part in (each for _, matrix in adaptable_matrices(fitted.outline) for each in matrix.parts):
        tensor, _, _, is_transposed = selection_of(part)
        if not isinstance(tensor, NamedTensor) or tensor.module not in stacks:
            continue
        height, width = tensor.shape[0] // tensor.num_experts, tensor.shape[1]
        if height != width:
            is_swapped = stacks[tensor.module].a.shape[1] == (width if is_transposed else height)
            break
        is_swapped = release == (0, 19, 0) or (release < (0, 19, 0) and not is_transposed)
    changed = {name: replace(each, is_swapped=is_swapped) for name, each in stacks.items()}
    return fitted._replace(modules={**fitted.modules, **changed})


def deltas_of(fitted: Fitted) -> Iterator[list[Delta]]:
    """A list for each of `adaptable_matrices`. Raises ModelLoadError where a shape is wrong."""
    for op, matrix in adaptable_matrices(fitted.outline):
        deltas: dict[str, Delta] = {}
        first_output = 0
        for part in matrix.parts:
            selection = selection_of(part)
            if isinstance(op, Embed):  # its rows are tokens, which are a product's inputs
                selection = selection._replace(is_transposed=True)
            if delta := _delta(fitted, selection, first_output, isinstance(op, Embed)):
                deltas[delta.module] = _joined(deltas.get(delta.module), delta)
            first_output += part.shape[0]
        yield list(deltas.values())


def _delta(fitted: Fitted, selection: Selection, first_output: int, is_table: bool) -> Delta | None:
    tensor = selection.tensor
    if not isinstance(tensor, NamedTensor) or tensor.module not in fitted.modules:
        return None
    weights, height = fitted.modules[tensor.module], tensor.shape[0] // tensor.num_experts
    sides = [(selection.rows % height, height), (selection.columns, tensor.shape[1])]
    (b_rows, num_outputs), (a_columns, num_inputs) = sides[:: -1 if selection.is_transposed else 1]
    ranks = tensor.num_experts * weights.rank
    if weights.is_swapped:
        num_inputs, num_outputs = num_outputs, num_inputs
    for factor, shape in ((weights.a, (ranks, num_inputs)), (weights.b, (num_outputs, ranks))):
        if factor.shape != shape or weights.is_embedding != is_table:
            raise fitted.adapter.error(
                f"tensor {tensor_name(factor)} has shape {list(factor.shape)}, where the model "
                f"calls for {'an embedding of ' * is_table}{list(shape)}. Check that the adapter "
                "was trained on this model."
            )
    outputs = first_output + np.arange(len(b_rows))
    expert = int(selection.rows[0]) // height
    return Delta(tensor.module, weights, expert, outputs, b_rows, a_columns)


def _joined(earlier: Delta | None, delta: Delta) -> Delta:
    """Parts that were split from one module share its A."""
    if earlier is None:
        return delta
    return delta._replace(
        outputs=np.concatenate([earlier.outputs, delta.outputs]),
        b_rows=np.concatenate([earlier.b_rows, delta.b_rows]),
    )
