"""Gemma's per-layer embeddings.

Their table is loaded here, unlike on the CPU: the host does not know a step's tokens in time.
"""

from functools import partial
from weakref import WeakKeyDictionary

import torch

from ebbtide.backends.cuda.kernels.rowwise import gate_layer_input
from ebbtide.backends.cuda.linear.products import look_up
from ebbtide.backends.cuda.step.forward import Executor, Forward
from ebbtide.ops.layer_inputs import GatedLayerInput, TableRows
from ebbtide.ops.trace import Embed, Op
from ebbtide.ops.weights import Linear

_LOOKUPS: WeakKeyDictionary[TableRows, Embed] = WeakKeyDictionary()


def lookup_of(op: TableRows) -> Embed:
    """An op that has the table as its weight, for those that place and load weights."""
    if op not in _LOOKUPS:
        _LOOKUPS[op] = Embed(Linear((op.table,), role="vocabulary"))
    return _LOOKUPS[op]


def _table_rows(forward: Forward, op: TableRows) -> torch.Tensor:
    tokens = forward.inputs.tokens
    if forward.images:
        tokens = tokens.clone()
        for first_row, encoded in forward.images:
            tokens[first_row : first_row + len(encoded)].fill_(op.image_token)
    rows = look_up(forward.weights.matrices[lookup_of(op).table], tokens)
    return rows.zero_() if forward.tp_group is not None and forward.tp_group.rank else rows


def _layer_input(
    forward: Forward,
    op: GatedLayerInput,
    gate: torch.Tensor,
    projected: torch.Tensor,
    looked_up: torch.Tensor,
) -> torch.Tensor:
    rows = forward.inputs.output_rows
    if not (op.outputs_only and rows.numel()):
        every_row = partial(torch.arange, gate.shape[0], dtype=rows.dtype, device=rows.device)
        rows = forward.once(GatedLayerInput, every_row)
    weight = forward.weights.norms[op.norm][0]
    return gate_layer_input(op, gate, projected, looked_up, rows, weight)


EXECUTORS: dict[type[Op], Executor] = {
    TableRows: Executor(_table_rows, widths=lambda op: {"projected and looked up": 2 * op.width}),
    GatedLayerInput: Executor(_layer_input),
}
