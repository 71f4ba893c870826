"""Runs steps with no scheduler, each slot owning a fixed run of blocks. For measuring kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ebbtide.backends.cpu.arena import Arena
from ebbtide.backends.cpu.runner import CpuRunner, StepShape
from ebbtide.backends.cpu.threads import Threads
from ebbtide.config.cpu import CpuSettings
from ebbtide.config.model import Quantization
from ebbtide.ops import Model
from ebbtide.types.cache import BlockRegion, RecurrentStateSpec
from ebbtide.types.step import (
    DRAW,
    NO_LOGPROBS,
    NO_STATE,
    SamplerSpec,
    SequenceTables,
    StateRows,
    StepBatch,
)


class Chunk(NamedTuple):
    slot: int
    start: int
    length: int
    num_outputs: int = 1  # its last rows, which draw a token
    num_drafts: int = 0  # these two are for a recurrent state, as in `StateRows`
    num_replayed: int = 0


class Rig:
    """Loads a runner and gives it a cache. Fill `tables.tokens`, then submit a `batch`.

    A slot's recurrent state is the block of its own number, and starts anew at position 0.
    """

    def __init__(self, runner: CpuRunner, num_slots: int, block_size: int, context: int) -> None:
        self.runner = runner
        self.runner.load_weights()
        num_blocks = num_slots * -(-context // block_size)
        self.regions = []
        is_state = [isinstance(spec, RecurrentStateSpec) for spec in runner.cache_specs]
        self.has_states = any(is_state)
        for block_bytes, one_a_slot in zip(runner.block_bytes, is_state, strict=True):
            arena = Arena()
            arena.reserve((num_slots if one_a_slot else num_blocks) * block_bytes)
            self.regions.append(BlockRegion(arena.memory, block_bytes, blocks_per_page=1))
        self.runner.attach_cache(self.regions)
        blocks = np.arange(num_blocks, dtype=np.int32).reshape(num_slots, -1)
        tokens = np.zeros((num_slots, context + 1), np.int32)
        self.tables = SequenceTables(tokens, (blocks,) * is_state.count(False))

    def batch(
        self,
        chunks: Sequence[Chunk],
        sampler: SamplerSpec | None = None,
        num_top: int = NO_LOGPROBS,
    ) -> StepBatch:
        slots, starts, counts, num_outputs, drafts, replayed = np.array(chunks, np.int32).T.copy()
        states = None
        if self.has_states:
            sources = np.where(starts == 0, np.int32(NO_STATE), slots)
            states = StateRows(sources, slots, drafts, replayed, slots[:0], slots[:0])
        output_rows = [
            row
            for end, outputs in zip(counts.cumsum(), num_outputs, strict=True)
            for row in range(end - outputs, end)
        ]
        return StepBatch(
            tables=self.tables,
            slots=slots,
            starts=starts,
            counts=counts,
            output_rows=np.array(output_rows, np.int32),
            output_slots=slots.repeat(num_outputs),
            output_targets=np.full(len(output_rows), DRAW, np.int32),
            output_num_top=np.full(len(output_rows), num_top, np.int32),
            new_samplers=[(chunk.slot, sampler) for chunk in chunks] if sampler else [],
            states=states,
        )


class Standalone(Rig):
    """A rig with a runner and threads of its own."""

    def __init__(
        self,
        model: Model,
        num_threads: int,
        shape: StepShape,
        context: int,
        quantization: Quantization | None = None,
    ) -> None:
        threads = Threads(CpuSettings(num_threads))
        self.pool = threads.pool
        runner = CpuRunner(model, self.pool, shape, quantization, node_pages=threads.node_pages)
        super().__init__(runner, shape.max_slots, shape.block_size, context)
