"""One step's forward pass: what the ops' executors share, and the loop that calls them.

A tensor is a plain contiguous [rows, width] one in the model's type, as a collective takes it.
No executor reads a value on the host or depends on one, and each launch follows from the step's
`Layout` alone, which is what lets a graph stand for the pass.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ebbtide.backends.cuda.kernels.paging import LayerCache
from ebbtide.backends.cuda.step.inputs import ExtraInput, Inputs, Layout
from ebbtide.backends.cuda.step.passes import SharedByLayers
from ebbtide.backends.cuda.step.spans import SpanRecorder
from ebbtide.backends.cuda.step.states import States
from ebbtide.backends.cuda.step.tiles import Tiling
from ebbtide.backends.cuda.weights import Weights
from ebbtide.backends.interface import TpGroup
from ebbtide.ops.trace import MatMul, Op
from ebbtide.types.step import ImageRows


class Executor(NamedTuple):
    """How one type of op runs. All but `run` take the op alone, before anything is loaded."""

    run: Callable[..., torch.Tensor]  # takes a `Forward`, the op, and its inputs' tensors
    # What it allocates for each row, by use, in elements of the model's type. A float32 counts as
    # two. Ops that name the same use take turns with one tensor.
    widths: Callable[[Any], Mapping[object, int]] = lambda op: {op.name: op.width}
    check: Callable[[Any], None] = lambda op: None  # raises ModelLoadError past a kernel's limits
    extras: Callable[[Any], Iterable[ExtraInput]] = lambda op: ()  # what it reads of `extras`
    fixed_bytes: Callable[[Any], int] = lambda op: 0  # what it allocates for any number of rows


class Launch(NamedTuple):
    op: Op
    executor: Executor
    frees: Sequence[Op]  # the results that no later op reads


@dataclass
class Forward(SharedByLayers):
    weights: Weights
    caches: Sequence[Sequence[LayerCache]]  # by group and layer
    tiling: Tiling
    layout: Layout
    inputs: Inputs[torch.Tensor]
    extras: Mapping[ExtraInput, torch.Tensor]
    tp_group: TpGroup | None = None
    states: States | None = None
    images: Sequence[ImageRows] = ()  # none in a graph

    def run(self, launches: Sequence[Launch], recorder: SpanRecorder | None) -> torch.Tensor:
        """Returns the last op's result."""
        results: dict[Op, torch.Tensor] = {}
        for op, executor, frees in launches:
            results[op] = executor.run(self, op, *[results[each] for each in op.inputs])
            for each in frees:
                del results[each]
            if recorder:
                is_gated = isinstance(op, MatMul) and op.weight.gated
                recorder.mark("gated linear" if is_gated else op.name)
        return results[launches[-1].op]

    def output_rows(self, x: torch.Tensor) -> torch.Tensor:
        """Of a tensor with all the step's rows, those whose logits are needed."""
        rows = self.inputs.output_rows
        return x.index_select(0, rows) if rows.numel() else x
