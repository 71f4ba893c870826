"""Runs a model on a GPU, or on CPU tensors under Triton's interpreter.

All work goes on the stream that is current when a method is called.
"""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ebbtide.backends.cuda.executors.attention import split_kv_bytes
from ebbtide.backends.cuda.kernels.paging import block_elements, element_type
from ebbtide.backends.cuda.step import sampler
from ebbtide.backends.cuda.step.graphs import Buckets, Capturer, CudaCapturer
from ebbtide.backends.cuda.step.sampler_settings import SamplerSettings
from ebbtide.backends.cuda.step.spans import SpanRecorder
from ebbtide.backends.cuda.step.stepper import Design, Launched, Started, Stepper
from ebbtide.backends.cuda.step.tables import MAX_PATCHES, CacheGroup
from ebbtide.backends.cuda.step.tiles import Tiling
from ebbtide.backends.cuda.step.worst_case import worst_batches
from ebbtide.backends.cuda.survey import survey_of
from ebbtide.backends.cuda.transfers import STEPS_IN_FLIGHT
from ebbtide.backends.interface import StepShape, TpGroup
from ebbtide.config.model import Quantization
from ebbtide.ops import Model
from ebbtide.types.arrays import BoolArray, Float32Array
from ebbtide.types.cache import CacheSpec, LatentAttentionSpec, RecurrentStateSpec, attention_spec
from ebbtide.types.step import ModelRunnerOutput, Span, StepBatch, TokenMasks


class CudaRunner:
    """Making this `ModelRunner` touches no GPU and reads no weight, so it can size any model."""

    overlaps = True

    def __init__(
        self,
        model: Model,
        shape: StepShape,
        *,
        device: torch.device,
        dtype: torch.dtype,
        quantization: Quantization | None = None,
        enable_lora: bool = False,
        enforce_eager: bool = False,
        max_seq_len_to_capture: int | None = None,
        new_capturer: Callable[[], Capturer] | None = None,
        tp_group: TpGroup | None = None,
    ) -> None:
        """A step with a context longer than `max_seq_len_to_capture` runs without a graph.

        On CPU tensors there are graphs only if `new_capturer` is given.
        """
        survey = survey_of(model, dtype, quantization, enable_lora)
        num_heads = max((layer.num_heads for layer in survey.layers), default=1)
        # The layouts count pieces also in a model whose layers are all recurrent.
        tiling = Tiling(num_heads, model.kv_specs or [attention_spec(1, 1, 16)])
        self._design = Design(
            model=model,
            shape=shape,
            device=device,
            dtype=dtype,
            survey=survey,
            tiling=tiling,
            buckets=Buckets(shape, tiling),
            slice_rows=min(sampler.SLICE_ROWS, shape.max_outputs),
            max_seq_len_to_capture=max_seq_len_to_capture,
            tp_group=tp_group,
        )
        if new_capturer is None and device.type == "cuda":
            new_capturer = CudaCapturer
        self._new_capturer = None if enforce_eager else new_capturer
        self._settings = SamplerSettings(shape.max_slots, model.vocab_size)
        self._groups: list[CacheGroup] = []
        self._state_blocks: torch.Tensor | None = None
        self._context = 0
        self._stepper: Stepper | None = None
        self._uncollected: deque[Launched] = deque()
        self._unsampled: Started | None = None  # comes after those
        self._recorder: SpanRecorder | None = None

        self.tp_group = tp_group
        self.adapters = survey.adapters
        self.weight_bytes = survey.weights.num_bytes
        # For each cache group: a block's keys and values in one layer, or a whole recurrent state.
        self.layer_block_bytes = [
            _layer_block_bytes(spec, shape.block_size, dtype) for spec in model.cache_specs
        ]
        self.scratch_bytes = _scratch_bytes(self._design, self._new_capturer is not None)

    def table_bytes(self, context: int) -> int:
        """The device's copies of the token and block tables, and the patches on their way there."""
        design = self._design
        columns = context + 1 + len(design.model.kv_specs) * design.block_columns(context)
        row_bytes: int = design.model.hidden_width * design.dtype.itemsize
        guessed = (design.shape.max_slots + 1) * row_bytes  # an MTP head's last rows
        return 4 * (design.shape.max_slots * columns + 3 * MAX_PATCHES) + guessed

    def attach_cache(self, layers: Sequence[Sequence[torch.Tensor]], context: int) -> None:
        """By group and layer, bytes of [pages, blocks in a page, `layer_block_bytes`].

        Call it before `load_weights`. Only block 0 and those that a step names are touched.
        """
        design = self._design
        self._context = context
        self._groups = [
            CacheGroup(spec, design.shape.block_size, tensors, design.dtype)
            for spec, tensors in zip(design.model.kv_specs, layers, strict=False)
        ]
        if len(layers) > len(self._groups):
            (self._state_blocks,) = layers[-1]

    def load_weights(self) -> None:
        """Also allocates all that stays between steps, and captures the graphs."""
        if not self._context:
            raise RuntimeError("the model has no cache")
        self.unload_weights()
        stepper = Stepper(
            self._design, self._groups, self._context, self._settings, self._state_blocks
        )
        if self._new_capturer is not None:
            stepper.capture_graphs(self._new_capturer())
        self._stepper = stepper

    def unload_weights(self) -> None:
        while self._uncollected or self._unsampled:
            self.collect()
        self._stepper = None

    def run_worst_case(self) -> None:
        """Compiles every kernel that a step can need, and takes as much memory as one can.

        Call it while no sequence has a slot. It writes to block 0 alone.
        """
        stepper = self._loaded()
        for batch in worst_batches(self._design, self._context):
            stepper.finish(stepper.sample(stepper.start(batch, eager=True)))
        self.forget_samplers(range(self._design.shape.max_slots))

    def release_scratch(self) -> None:
        if self._design.device.type == "cuda":
            torch.cuda.empty_cache()

    def forget_samplers(self, slots: Sequence[int]) -> None:
        self._settings.forget(slots)

    def set_known_tokens(self, known: BoolArray) -> None:
        self._settings.set_known(known)

    def submit(self, batch: StepBatch) -> None:
        if len(self._uncollected) == STEPS_IN_FLIGHT:
            raise RuntimeError(f"{STEPS_IN_FLIGHT} steps have not been collected")
        if self._unsampled is not None:
            raise RuntimeError("the last step's masks have not come")
        self._unsampled = self._loaded().start(batch, self._recorder)
        if not batch.masks_follow:
            self.sample(batch.masks)

    def sample(self, masks: TokenMasks | None) -> None:
        started, self._unsampled = self._unsampled, None
        if started is None:
            raise RuntimeError("no step waits for its masks")
        started.batch.masks = masks
        self._uncollected.append(self._loaded().sample(started, self._recorder))

    def collect(self) -> ModelRunnerOutput:
        if not self._uncollected and self._unsampled is not None:
            self.sample(None)  # it is being dropped, but other ranks wait for its logits
        if not self._uncollected:
            raise RuntimeError("no step has been submitted")
        return self._loaded().finish(self._uncollected.popleft())

    def logits_of(self, batch: StepBatch) -> Float32Array:
        """Runs a step and returns its [output rows, vocabulary] logits, to measure accuracy."""
        if self._uncollected:
            raise RuntimeError("a step has not been collected")
        stepper, cap = self._loaded(), self._design.survey.head.softcap
        slices = [np.empty((0, self._design.model.vocab_size), np.float32)]

        def keep(logits: torch.Tensor) -> None:
            slices.append(logits.to("cpu", torch.float32, copy=True).numpy())

        stepper.finish(stepper.sample(stepper.start(batch), watch_logits=keep))
        logits = np.concatenate(slices)
        return logits if cap is None else cap * np.tanh(logits / cap)

    def start_profile(self) -> None:
        self._recorder = SpanRecorder(self._design.device)

    def stop_profile(self) -> list[Span]:
        recorder, self._recorder = self._recorder, None
        return recorder.spans() if recorder else []

    def _loaded(self) -> Stepper:
        if self._stepper is None:
            raise RuntimeError("the model's weights are not loaded")
        return self._stepper


def _layer_block_bytes(spec: CacheSpec, block_size: int, dtype: torch.dtype) -> int:
    if isinstance(spec, RecurrentStateSpec):
        return spec.block_bytes
    element_bytes: int = element_type(spec, dtype).itemsize
    if isinstance(spec, LatentAttentionSpec):
        return block_size * (spec.head_size + spec.rope_size) * element_bytes
    return block_elements(spec, block_size) * element_bytes


def _scratch_bytes(design: Design, has_graphs: bool) -> dict[str, int]:
    """Tensors only. What cuBLAS and the driver take for themselves has to be measured."""
    shape, survey, tiling = design.shape, design.survey, design.tiling
    partials = max((split_kv_bytes(layer, tiling) for layer in survey.layers), default=0)
    partials += survey.fixed_bytes
    inputs = 4 * (design.input_words + shape.max_outputs)
    logits_width = survey.head_outputs
    if (shard := survey.head.weight.vocab_shard) is not None:
        # Its own as made and as sent, and all the ranks' as received, as listed and as joined.
        logits_width *= 2 + 3 * (len(shard.bounds) - 1)
    sizes = {
        "activations": shape.max_outputs * survey.bytes_per_row + partials + inputs,
        "logits": design.slice_rows * logits_width * torch.float32.itemsize,
        "sampler": sampler.scratch_bytes(
            design.slice_rows, design.model.vocab_size, shape.max_top_logprobs
        ),
    }
    sizes["activations"] += survey.weights.scratch_bytes(shape.max_tokens)
    if has_graphs:
        row_bytes = survey.bytes_per_row + survey.head.x.width * design.dtype.itemsize
        sizes["graphs"] = design.buckets.layouts[-1].rows * row_bytes + partials
    return sizes
