"""A model that is on the device, and the order of the launches in its step.

A step patches the tables, copies its inputs, runs the forward pass or a graph of it, and then makes
and samples the logits in slices. All of that is queued; the host waits only in `finish`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from ebbtide.backends.cuda.kernels.lora import Adapted
from ebbtide.backends.cuda.linear.products import multiply
from ebbtide.backends.cuda.step.forward import Forward
from ebbtide.backends.cuda.step.graphs import Buckets, Capturer
from ebbtide.backends.cuda.step.inputs import InputBuffer, Inputs, Layout, describe, input_words
from ebbtide.backends.cuda.step.sampler import Report, Sampler, read_result
from ebbtide.backends.cuda.step.sampler_settings import SamplerSettings
from ebbtide.backends.cuda.step.spans import SpanRecorder
from ebbtide.backends.cuda.step.states import States
from ebbtide.backends.cuda.step.tables import CacheGroup, DrawnTokens, Mirror
from ebbtide.backends.cuda.step.tiles import Tiling
from ebbtide.backends.cuda.survey import Survey
from ebbtide.backends.cuda.transfers import Transfers
from ebbtide.backends.interface import StepShape, TpGroup
from ebbtide.ops import Model
from ebbtide.types.arrays import Int32Array
from ebbtide.types.step import PENDING_TOKEN, ImageRows, ModelRunnerOutput, StepBatch

# Pinned room in each step for patches, edits and logprobs, beside its inputs and masks.
_SPARE_WORDS = 1 << 20


@dataclass(frozen=True)
class Design:
    """What is known of a model's step before anything is on the device."""

    model: Model
    shape: StepShape
    device: torch.device
    dtype: torch.dtype
    survey: Survey
    tiling: Tiling
    buckets: Buckets
    slice_rows: int
    max_seq_len_to_capture: int | None
    tp_group: TpGroup | None = None  # of a model that is split

    @property
    def largest(self) -> Layout:
        return Layout.largest(self.shape, self.tiling)

    @property
    def input_words(self) -> int:
        return input_words(self.largest, self.survey.extras)

    def block_columns(self, context: int) -> int:
        return context // self.shape.block_size + 1


class Started(NamedTuple):
    """A step whose forward pass is queued."""

    batch: StepBatch
    step: Inputs[Int32Array]
    inputs: Inputs[torch.Tensor]
    hidden: torch.Tensor
    adapted: Adapted | None  # of the head


class Launched(NamedTuple):
    turn: int
    tokens: Int32Array
    reports: dict[int, Report]


class Stepper:
    """Owns every tensor and graph of a loaded model, so dropping it frees them."""

    def __init__(
        self,
        design: Design,
        groups: Sequence[CacheGroup],
        context: int,
        settings: SamplerSettings,
        state_blocks: torch.Tensor | None,
    ) -> None:
        shape, device, survey = design.shape, design.device, design.survey
        vocab_size = design.model.vocab_size
        self._design = design
        self._groups = groups
        self._settings = settings
        self._weights = survey.weights.load(device)
        mask_words = design.slice_rows * len(settings.known)
        self._transfers = Transfers(device, design.input_words + mask_words + _SPARE_WORDS)
        self._inputs = InputBuffer(design.largest, survey.extras, device, self._transfers)
        self._drawn = DrawnTokens(shape.max_outputs, shape.max_slots, device)
        mirror = partial(
            Mirror, shape.max_slots, device=device, transfers=self._transfers, drawn=self._drawn
        )
        self._blocks = [mirror(design.block_columns(context)) for _ in groups]
        self._history = mirror(context + 1)
        self._caches = [
            group.layers(blocks.table) for group, blocks in zip(groups, self._blocks, strict=True)
        ]
        self._states = None
        if state_blocks is not None:
            self._states = States(design.model, state_blocks, shape.max_slots, design.dtype)
        head_width = vocab_size if survey.head.weight.vocab_shard else survey.head_outputs
        # In bfloat16, the best two logits would often tie.
        self._head = torch.empty(
            (design.slice_rows, head_width), dtype=torch.float32, device=device
        )
        self._sampler = Sampler(
            design.slice_rows, vocab_size, survey.head.softcap, device, self._transfers
        )
        self._replays: dict[tuple[Layout, bool], Callable[[], None]] = {}  # True for an MTP head's
        self._graph_hidden: torch.Tensor

    def capture_graphs(self, capturer: Capturer) -> None:
        """The largest first, so that the others fit in the memory that it took."""
        design = self._design
        layouts = design.buckets.layouts
        size = max(layout.num_outputs for layout in layouts), design.survey.head.x.width
        self._graph_hidden = torch.empty(size, dtype=design.dtype, device=design.device)
        passes = [(layout, False) for layout in reversed(layouts)]
        if design.model.mtp_ops:
            passes += [(layout, True) for layout in reversed(layouts) if not layout.output_rows]
        for layout, is_mtp in passes:
            work = partial(self._run_for_graph, is_mtp, layout, self._inputs.write_padding(layout))
            self._replays[layout, is_mtp] = capturer.capture(work)
            self._transfers.abandon_step()

    def start(
        self,
        batch: StepBatch,
        recorder: SpanRecorder | None = None,
        *,
        eager: bool = False,
    ) -> Started:
        """Queues all but the head and the sampler. The next call to queue anything is `sample`."""
        try:
            if recorder:
                recorder.mark(None)
            step = describe(batch, self._design.tiling)
            self._check(batch, step)
            self._update_tables(batch, step)
            layout = Layout.of(step)
            padded = None if eager else self._graph_for(layout, step, batch)
            inputs = self._write_inputs(padded or layout, step, batch)
            if recorder:
                recorder.mark("inputs")
            if padded is None:
                hidden = self._forward(batch.is_mtp, layout, inputs, recorder, batch.images)
            else:
                self._replays[padded, batch.is_mtp]()
                hidden = self._graph_hidden
                if recorder:
                    recorder.mark("graph")
            head, extras = self._design.survey.head, self._inputs.extras(padded or layout)
            adapted = self._weights.adapted(extras, head, head.weight)
        except BaseException:
            self._transfers.abandon_step()
            raise
        return Started(batch, step, inputs, hidden, adapted)

    def sample(
        self,
        started: Started,
        recorder: SpanRecorder | None = None,
        watch_logits: Callable[[torch.Tensor], None] | None = None,
    ) -> Launched:
        """`watch_logits` sees each slice of the head's logits, before any cap."""
        batch = started.batch
        try:
            reports = self._sample(started, recorder, watch_logits)
            self._drawn.expect(batch.output_slots)
            tokens = self._transfers.fetch(self._drawn.tokens[: len(batch.output_rows)])
        except BaseException:
            self._transfers.abandon_step()
            raise
        return Launched(self._transfers.end_step(), tokens, reports)

    def finish(self, step: Launched) -> ModelRunnerOutput:
        self._transfers.wait(step.turn)
        return read_result(step.tokens, step.reports)

    def _check(self, batch: StepBatch, step: Inputs[Int32Array]) -> None:
        """An access out of bounds would end the CUDA context, and every model with it."""
        shape, vocab_size = self._design.shape, self._design.model.vocab_size
        if len(step.tokens) > shape.max_tokens or len(batch.output_rows) > shape.max_outputs:
            raise ValueError("the batch has more tokens or outputs than the step allows")
        if step.tokens.min() < PENDING_TOKEN or step.tokens.max() >= vocab_size:
            raise ValueError("a token id is outside the vocabulary")
        if batch.output_targets.max(initial=0) >= vocab_size:
            raise ValueError("a token to score is outside the vocabulary")
        if step.positions.max() >= self._history.table.shape[1]:
            raise ValueError("a chunk lies outside the context")

    def _update_tables(self, batch: StepBatch, step: Inputs[Int32Array]) -> None:
        if batch.new_samplers:
            seated = np.array([slot for slot, _ in batch.new_samplers], np.int32)
            for mirror in (*self._blocks, self._history):
                mirror.invalidate(seated, 0)
            for slot, spec in batch.new_samplers:
                self._settings.set(slot, spec)

        block_size = self._design.shape.block_size
        firsts, stops = batch.starts // block_size, -(-(batch.starts + batch.counts) // block_size)
        for group, mirror, blocks in zip(
            self._groups, self._blocks, batch.tables.blocks, strict=True
        ):
            mirror.invalidate(batch.slots, firsts)
            mirror.extend(batch.slots, stops, partial(group.offsets, blocks))

        # Only penalties read the history.
        self._history.invalidate(batch.slots, batch.starts)
        is_penalised = self._settings.has_penalties[batch.output_slots]
        if is_penalised.any():
            stops = np.zeros(self._design.shape.max_slots, np.int32)
            lengths = step.positions[batch.output_rows[is_penalised]] + 1
            np.maximum.at(stops, batch.output_slots[is_penalised], lengths)
            slots = np.flatnonzero(stops).astype(np.int32)
            self._history.extend(slots, stops[slots], partial(self._read_tokens, batch))

    def _read_tokens(
        self, batch: StepBatch, slots: Int32Array, positions: Int32Array
    ) -> Int32Array:
        return self._drawn.refer(batch.tables.tokens[slots, positions], slots)

    def _graph_for(
        self, layout: Layout, step: Inputs[Int32Array], batch: StepBatch
    ) -> Layout | None:
        longest = self._design.max_seq_len_to_capture
        if batch.images or (longest is not None and step.positions.max() >= longest):
            return None
        padded = self._design.buckets.padded(layout)
        return padded if (padded, batch.is_mtp) in self._replays else None

    def _write_inputs(
        self, layout: Layout, step: Inputs[Int32Array], batch: StepBatch
    ) -> Inputs[torch.Tensor]:
        if step.tokens.min() != PENDING_TOKEN:
            return self._inputs.write(layout, step, batch)
        referring = step._replace(tokens=self._drawn.refer(step.tokens, step.slots))
        inputs = self._inputs.write(layout, referring, batch)
        self._drawn.fill(inputs.tokens)
        return inputs

    def _forward(
        self,
        is_mtp: bool,
        layout: Layout,
        inputs: Inputs[torch.Tensor],
        recorder: SpanRecorder | None = None,
        images: Sequence[ImageRows] = (),
    ) -> torch.Tensor:
        design = self._design
        forward = Forward(
            weights=self._weights,
            caches=self._caches,
            tiling=design.tiling,
            layout=layout,
            inputs=inputs,
            extras=self._inputs.extras(layout),
            tp_group=design.tp_group,
            states=self._states,
            images=images,
        )
        survey = design.survey
        return forward.run(survey.guess_launches if is_mtp else survey.launches, recorder)

    def _run_for_graph(self, is_mtp: bool, layout: Layout, inputs: Inputs[torch.Tensor]) -> None:
        hidden = self._forward(is_mtp, layout, inputs)
        self._graph_hidden[: hidden.shape[0]].copy_(hidden)

    def _sample(
        self,
        started: Started,
        recorder: SpanRecorder | None,
        watch_logits: Callable[[torch.Tensor], None] | None,
    ) -> dict[int, Report]:
        batch, step, inputs, hidden, adapted = started
        design, num_outputs = self._design, len(batch.output_rows)
        tp_group = design.tp_group
        reports = {}
        for first in range(0, num_outputs, design.slice_rows):
            part = slice(first, min(first + design.slice_rows, num_outputs))
            logits = self._logits(hidden[part], adapted and adapted.of_rows(part))
            if recorder:
                recorder.mark("output head")
            if tp_group is not None and tp_group.rank:
                continue
            if watch_logits:
                watch_logits(logits)
            report = self._sampler.sample(
                logits,
                self._settings.of_rows(batch, part, step.positions),
                self._settings.known,
                inputs.tokens,
                self._history.table,
                self._drawn.tokens[part],
            )
            if report is not None:
                reports[first] = report
            if recorder:
                recorder.mark("sampling")
        if tp_group is not None and num_outputs:
            # The next step may need them before the host has seen them.
            tp_group.broadcast_tensor(self._drawn.tokens[:num_outputs])
        return reports

    def _logits(self, hidden: torch.Tensor, adapted: Adapted | None) -> torch.Tensor:
        design, logits = self._design, self._head[: hidden.shape[0]]
        weight = design.survey.head.weight
        matrix, scale = self._weights.matrices[weight], design.survey.head.scale
        product = partial(multiply, hidden, matrix, scale=scale, adapted=adapted)
        if weight.vocab_shard is None:
            return product(out=logits)[:, : design.model.vocab_size]
        assert design.tp_group is not None
        bounds, own_width = weight.vocab_shard.bounds, len(weight.vocab_shard.tokens)
        sent = logits.new_empty((len(logits), bounds[1]))  # as wide as the widest shard
        own = product(out=logits.new_empty((len(logits), matrix.width)))
        sent[:, :own_width] = own[:, :own_width]
        parts = design.tp_group.gather_tensors(sent)
        if weight.vocab_shard.rank == 0:
            for part, (start, stop) in zip(parts, pairwise(bounds), strict=True):
                logits[:, start:stop] = part[:, : stop - start]
        return logits
