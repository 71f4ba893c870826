"""Runs a model on the CPU: owns its weights, its scratch memory and its recorded step."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product

import numpy as np

from ebbtide._kernels import STRIP_WIDTH, Program, ThreadPool, kv_layer_bytes, sampler_scratch_bytes
from ebbtide.backends.cpu.arena import Arena
from ebbtide.backends.cpu.isa import choose_kernels
from ebbtide.backends.cpu.lora import CpuAdapterStore
from ebbtide.backends.cpu.mtp import HiddenRows
from ebbtide.backends.cpu.node_pages import NodePages
from ebbtide.backends.cpu.packed_cache import Origin
from ebbtide.backends.cpu.packing import PackedWeights
from ebbtide.backends.cpu.recording import Recording
from ebbtide.backends.cpu.table_rows import UnloadedTables
from ebbtide.backends.interface import StepShape as StepShape
from ebbtide.backends.interface import TpGroup
from ebbtide.config.model import Quantization
from ebbtide.ops import Model
from ebbtide.types.arrays import BoolArray, Float32Array
from ebbtide.types.cache import BlockRegion, CacheSpec, LatentAttentionSpec, RecurrentStateSpec
from ebbtide.types.errors import WeightsReadError
from ebbtide.types.step import (
    ModelRunnerOutput,
    SamplerSpec,
    Span,
    StepBatch,
    StepInterrupted,
    TracedJob,
)

# For each thread: room to split the attention of a few long sequences along their contexts.
_PARTIALS_BYTES_PER_THREAD = 512 << 10
# Of the widest inputs at a time. A product with more rows goes in several rounds.
_MAX_QUANTIZED_ROWS = 768


def _block_bytes(spec: CacheSpec, block_size: int) -> int:
    if isinstance(spec, RecurrentStateSpec):
        return spec.block_bytes
    rope_size = spec.rope_size if isinstance(spec, LatentAttentionSpec) else 0
    sizes = spec.num_kv_heads, spec.head_size, rope_size
    return spec.num_layers * kv_layer_bytes(*sizes, block_size, spec.element_bytes)


class CpuRunner:
    """Making this `ModelRunner` reads no weight and maps no memory, so it can size any model."""

    overlaps = False

    def __init__(
        self,
        model: Model,
        pool: ThreadPool,
        shape: StepShape,
        quantization: Quantization | None = None,
        origin: Origin | None = None,
        tp_group: TpGroup | None = None,
        node_pages: NodePages | None = None,
    ) -> None:
        if shape.block_size % STRIP_WIDTH:
            raise ValueError(f"block size {shape.block_size} is no multiple of {STRIP_WIDTH}")
        self._kernels = choose_kernels(model.has_float16)
        self._pool = pool
        self._shape = shape
        self._model = model
        self._vocab_size = model.vocab_size
        self._weights = PackedWeights(
            self._kernels, pool.num_threads, quantization, origin, node_pages, model.dtype
        )
        self._recording = Recording(model, self._kernels, self._weights, shape.block_size)
        self._tables = UnloadedTables(model.ops, tp_group is None or tp_group.rank == 0)
        self._regions: Sequence[BlockRegion] = ()
        self.tp_group = tp_group
        self._ranks_go_on = False  # as they agreed at their last exchange
        self._loaded = False
        self._result: ModelRunnerOutput | None = None

        self._scratch = Arena()
        sampler_bytes = pool.num_threads * sampler_scratch_bytes(model.vocab_size)
        self._sampler_offset = self._scratch.reserve(sampler_bytes)
        self._partials_bytes = pool.num_threads * _PARTIALS_BYTES_PER_THREAD
        self._partials_offset = self._scratch.reserve(self._partials_bytes)
        input_rows = min(shape.max_outputs, _MAX_QUANTIZED_ROWS)
        self._inputs_bytes = input_rows * self._weights.quantized_row_bytes
        self._inputs_offset = self._scratch.reserve(self._inputs_bytes)
        logits_bytes = self._recording.place_logits(self._scratch, shape.max_outputs)
        self._recording.place_activations(self._scratch, shape.max_outputs)
        self._hidden: HiddenRows | None = None
        if model.mtp_ops:
            self._hidden = HiddenRows(model.hidden_width, shape, self._scratch)
        # A token, a logprob and a rank for each row, and an id and a logprob for each of its best.
        result_bytes = shape.max_outputs * (12 + 8 * shape.max_top_logprobs)

        self.instruction_set = self._kernels.name
        self.weight_bytes = self._weights.resident_bytes
        self.cache_specs = model.cache_specs
        self.block_bytes = [_block_bytes(spec, shape.block_size) for spec in model.cache_specs]
        # Resident bytes at their worst. Loading happens while the activations are unused.
        activation_bytes = self._scratch.resident_bytes - sampler_bytes - logits_bytes
        activation_bytes += self._tables.held_bytes
        self.scratch_bytes = {
            "activations": max(activation_bytes, self._weights.loading_bytes),
            "logits": logits_bytes,
            "sampler": sampler_bytes + result_bytes,
        }

    @cached_property
    def _programs(self) -> list[Program]:
        """The model's, and its MTP head's if it has one."""
        return [self._record(mtp) for mtp in ((False, True) if self._hidden else (False,))]

    def _record(self, mtp: bool) -> Program:
        program = Program(
            self._kernels,
            self._pool,
            vocab_size=self._vocab_size,
            max_tokens=self._shape.max_tokens,
            max_outputs=self._shape.max_outputs,
            max_slots=self._shape.max_slots,
            sampler_address=self._scratch.address + self._sampler_offset,
            partials_address=self._scratch.address + self._partials_offset,
            partials_bytes=self._partials_bytes,
        )
        inputs_address = self._scratch.address + self._inputs_offset
        program.attach_input_scratch(inputs_address, self._inputs_bytes)
        self._recording.emit(program, self._scratch, mtp)
        return program

    def attach_cache(self, regions: Sequence[BlockRegion]) -> None:
        for group, (region, spec) in enumerate(zip(regions, self.cache_specs, strict=True)):
            size = self.block_bytes[group]
            layout = region.memory, region.page_bytes, size, region.blocks_per_page
            if isinstance(spec, RecurrentStateSpec):
                self._programs[0].attach_states(*layout, spec.layer_bytes, spec.max_drafts)
                if self._hidden:
                    self._hidden.attach(region, spec)
            else:
                for program in self._programs:
                    program.attach_cache(group, *layout)
        self._regions = regions  # the program holds only their addresses

    def adapter_store(self) -> CpuAdapterStore:
        return CpuAdapterStore(self._model, self._weights, lambda: self._programs[0])

    def load_weights(self) -> None:
        self._weights.load()
        self._tables.open()
        self._loaded = True

    def unload_weights(self) -> None:
        self._loaded = False
        self._tables.close()
        self._weights.unload()
        self.release_scratch()

    def release_scratch(self) -> None:
        self._scratch.release()

    def forget_samplers(self, slots: Sequence[int]) -> None:
        empty = SamplerSpec(prompt_len=0)
        for program, slot in product(self._programs, slots):
            program.set_sampler(slot, empty)

    def set_known_tokens(self, known: BoolArray) -> None:
        unknown = np.ones(self._vocab_size, np.bool_)
        unknown[: len(known)] = ~known[: self._vocab_size]
        for program in self._programs:
            program.set_unknown_tokens(np.flatnonzero(unknown).tolist())

    def submit(self, batch: StepBatch) -> None:
        self._result = self._run(batch, logits=None)

    def collect(self) -> ModelRunnerOutput:
        result, self._result = self._result, None
        if result is None:
            raise RuntimeError("no step has been submitted")
        return result

    def logits_of(self, batch: StepBatch) -> Float32Array:
        """Runs a step and returns its [output rows, vocabulary] logits, to measure accuracy."""
        logits = np.empty((len(batch.output_rows), self._vocab_size), np.float32)
        self._run(batch, logits)
        return logits

    def trace(self, batch: StepBatch, num_threads: int) -> list[TracedJob]:
        """Cuts a step as for so many threads, and times its tasks one at a time."""
        program = self._programs[0]
        program.start_trace(num_threads)
        try:
            self._run(batch, logits=None)
        finally:
            jobs = program.stop_trace()
        return [TracedJob(*job) for job in jobs]

    def start_profile(self) -> None:
        for program in self._programs:
            program.start_profile()

    def stop_profile(self) -> Iterable[Span]:
        prefixes = zip(self._programs, ("", "MTP "), strict=False)
        spans = [_named(program.stop_profile(), prefix) for program, prefix in prefixes]
        return heapq.merge(*spans, key=lambda span: span.end_ns)

    def _run(self, batch: StepBatch, logits: Float32Array | None) -> ModelRunnerOutput:
        if not self._loaded:
            raise RuntimeError("the model's weights are not loaded")
        result, hidden = _empty_result(batch), self._hidden
        unread = self._fill_table_rows(batch)
        if hidden is None:
            finished = self._replay(self._programs[0], batch, result, logits)
        elif batch.is_mtp:
            rows = hidden.before_guess(batch)
            guess = replace(batch, states=None, hidden_input=rows, hidden_output=hidden.output)
            finished = self._replay(self._programs[1], guess, result, logits)
            hidden.after_guess(batch)
        else:
            step = replace(batch, hidden_output=hidden.output)
            finished = self._replay(self._programs[0], step, result, logits)
            # Ranks leave a step together, at an exchange. If none was left, the head has the next.
            if finished or self._ranks_go_on:
                fill = _without_outputs(batch, hidden.after_step(batch))
                finished &= self._replay(self._programs[1], fill, _empty_result(fill), None)
        if not finished:
            raise StepInterrupted
        if unread:
            raise unread
        return result

    def _fill_table_rows(self, batch: StepBatch) -> WeightsReadError | None:
        """Other ranks wait for this one, so with them the error is for after the step."""
        for op in self._tables.ops:
            rows = self._recording.result_of(op, self._scratch, int(batch.counts.sum()))
            try:
                self._tables.fill(op, batch, rows)
            except WeightsReadError as error:
                if self.tp_group is None:
                    raise
                rows[:] = 0
                return error
        return None

    def _replay(
        self,
        program: Program,
        batch: StepBatch,
        result: ModelRunnerOutput,
        logits: Float32Array | None,
    ) -> bool:
        """Returns False if it was interrupted."""
        for slot, spec in batch.new_samplers:
            program.set_sampler(slot, spec)
        return program.run(
            batch.tables.tokens,
            batch.tables.blocks,
            batch.slots,
            batch.starts,
            batch.counts,
            batch.output_rows,
            batch.output_slots,
            batch.output_targets,
            batch.output_num_top,
            result.token_ids,
            result.logprobs,
            result.ranks,
            result.top_token_ids,
            result.top_logprobs,
            logits,
            batch.masks,
            batch.states,
            batch.hidden_input,
            batch.hidden_output,
            batch.adapters,
            batch.images,
            batch.rope_positions,
            None if self.tp_group is None else partial(self._exchange, self.tp_group),
        )

    def _exchange(self, tp_group: TpGroup, index: int, num_rows: int, stopped: bool) -> bool:
        exchange = self._recording.exchange
        self._ranks_go_on = exchange(tp_group, self._scratch, index, num_rows, stopped)
        return self._ranks_go_on


def _empty_result(batch: StepBatch) -> ModelRunnerOutput:
    num_outputs = len(batch.output_rows)
    top_shape = (num_outputs, int(batch.output_num_top.max(initial=0)))
    return ModelRunnerOutput(
        token_ids=np.empty(num_outputs, np.int32),
        logprobs=np.empty(num_outputs, np.float32),
        ranks=np.empty(num_outputs, np.int32),
        top_token_ids=np.empty(top_shape, np.int32),
        top_logprobs=np.empty(top_shape, np.float32),
    )


def _without_outputs(batch: StepBatch, hidden_input: Float32Array) -> StepBatch:
    """The pass in which an MTP head only writes its KV."""
    chunks, none = (batch.slots, batch.starts, batch.counts), batch.output_rows[:0]
    return StepBatch(
        batch.tables,
        *chunks,
        *(none, none, none, none),
        new_samplers=[],
        hidden_input=hidden_input,
        images=batch.images,
        rope_positions=batch.rope_positions,
    )


def _named(timings: Iterable[tuple[str, int, int]], prefix: str) -> Iterable[Span]:
    return (Span(prefix + name, start, end) for name, start, end in timings)
