"""Reads a model's ops to learn its weights and sizes, and refuses what the kernels cannot run."""

from collections import defaultdict
from weakref import WeakKeyDictionary

import torch

from ebbtide.backends.cuda.executors import launch_order
from ebbtide.backends.cuda.executors.layer_inputs import lookup_of
from ebbtide.backends.cuda.executors.mtp import GUESS_EXECUTORS, with_head_filled
from ebbtide.backends.cuda.linear.adapters import Adapters
from ebbtide.backends.cuda.weights import WeightPlan
from ebbtide.config.model import Quantization
from ebbtide.ops import Model
from ebbtide.ops.attention import Attention
from ebbtide.ops.layer_inputs import TableRows
from ebbtide.ops.trace import LmHead
from ebbtide.types.errors import SettingsError

_surveys: WeakKeyDictionary[Model, dict[object, "Survey"]] = WeakKeyDictionary()


def survey_of(
    model: Model, dtype: torch.dtype, quantization: Quantization | None, enable_lora: bool
) -> "Survey":
    """A plan tries several sizes of step, and laying out 10,000 experts takes half a second."""
    made, key = _surveys.setdefault(model, {}), (dtype, quantization, enable_lora)
    if key not in made:
        made[key] = Survey(model, *key)
    return made[key]


class Survey:
    def __init__(
        self,
        model: Model,
        dtype: torch.dtype,
        quantization: Quantization | None,
        enable_lora: bool,
    ) -> None:
        ops = [*model.ops[:-1], *model.mtp_ops[:-1], model.ops[-1]]
        *body, head = ops
        assert isinstance(head, LmHead)
        if any(spec.dtype == "int8" for spec in model.kv_specs):
            raise SettingsError(
                "--kv-cache-dtype int8 is not supported on a GPU, whose KV cache of 8 bits is fp8. "
                "Use that, or --device cpu."
            )
        self.launches = launch_order(with_head_filled(model))
        self.guess_launches = launch_order(model.mtp_ops, GUESS_EXECUTORS)  # of an MTP head
        launches = [*self.launches, *self.guess_launches]
        widths: dict[object, int] = defaultdict(int)
        for op, executor, _ in launches:
            for use, width in executor.widths(op).items():
                widths[use] = max(widths[use], width)
        self.fixed_bytes = max(executor.fixed_bytes(op) for op, executor, _ in launches)
        extras = (each for op, executor, _ in launches for each in executor.extras(op))
        self.extras = list(dict.fromkeys(extras))
        self.adapters = Adapters(model, dtype) if enable_lora else None
        if self.adapters is not None:
            self.extras += self.adapters.extras
        # One tensor for each use, at its widest: torch's allocator keeps each size that it met.
        self.bytes_per_row = sum(widths.values()) * dtype.itemsize
        lookups = [lookup_of(op) for op in body if isinstance(op, TableRows)]
        self.weights = WeightPlan([*ops, *lookups], dtype, quantization, self.adapters)
        self.head = head
        self.head_outputs = self.weights.padded_outputs(head.weight)
        self.layers = [op for op in body if isinstance(op, Attention)]
