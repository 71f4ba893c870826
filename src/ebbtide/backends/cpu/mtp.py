"""The hidden rows that go from a model to its MTP head, and from one of its guesses to the next.

The head's row at a position takes the model's row for the position before. For a chunk's first,
that was made in an earlier step, perhaps of another sequence. So it is kept at the end of the
recurrent state's block, and goes wherever the state goes.
"""

import numpy as np

from ebbtide.backends.cpu.arena import Arena
from ebbtide.backends.interface import StepShape
from ebbtide.types.arrays import Float32Array, Int32Array
from ebbtide.types.cache import BlockRegion, RecurrentStateSpec
from ebbtide.types.ranges import spread
from ebbtide.types.sizes import FLOAT_BYTES
from ebbtide.types.step import NO_STATE, StateRows, StepBatch


class HiddenRows:
    def __init__(self, width: int, shape: StepShape, scratch: Arena) -> None:
        self._width = width
        self._scratch = scratch
        self._max_tokens, self._max_slots = shape.max_tokens, shape.max_slots
        self._step_offset = scratch.reserve((1 + shape.max_tokens) * width * FLOAT_BYTES)
        self._slots_offset = scratch.reserve(shape.max_slots * width * FLOAT_BYTES)
        # [pages, blocks in a page, 1 + max_drafts, width]: the row at the state, then the drafts'.
        self._kept: Float32Array

    def attach(self, region: BlockRegion, spec: RecurrentStateSpec) -> None:
        num_pages = len(region.memory) // region.page_bytes
        self._kept = np.ndarray(
            (num_pages, region.blocks_per_page, 1 + spec.max_drafts, self._width),
            np.float32,
            buffer=region.memory.data,
            offset=spec.num_layers * spec.layer_bytes,
            strides=(region.page_bytes, spec.block_bytes, spec.hidden_row_bytes, FLOAT_BYTES),
        )

    @property
    def output(self) -> Float32Array:
        """Where a pass of the model, or of the head, is to put its rows."""
        return self._step_rows[1:]

    def after_step(self, batch: StepBatch) -> Float32Array:
        """Keeps what later steps need of `output`, and returns the head's input for the batch."""
        states, output = batch.states, self.output
        assert states is not None
        before_chunks = self._at_sources(states)
        ends = batch.counts.cumsum()
        chunk, depth = spread(1 + states.num_drafts)
        last_final_rows = ends - states.num_drafts - 1
        self._keep(states.targets[chunk], depth, output[last_final_rows[chunk] + depth])
        self._keep(states.checkpoint_blocks, 0, output[states.checkpoint_rows])
        shifted = self._step_rows[: ends[-1]]
        shifted[ends - batch.counts] = before_chunks
        return shifted

    def before_guess(self, batch: StepBatch) -> Float32Array:
        if batch.states is None:
            return self._of_slots[batch.slots]
        return self._at_sources(batch.states)

    def after_guess(self, batch: StepBatch) -> None:
        self._of_slots[batch.output_slots] = self.output[: len(batch.output_slots)]

    def _at_sources(self, states: StateRows) -> Float32Array:
        has_state = states.sources != NO_STATE
        pages, places = np.divmod(states.sources[has_state], self._kept.shape[1])
        rows = np.zeros((len(has_state), self._width), np.float32)
        rows[has_state] = self._kept[pages, places, states.num_replayed[has_state]]
        return rows

    def _keep(self, blocks: Int32Array, depths: Int32Array | int, rows: Float32Array) -> None:
        pages, places = np.divmod(blocks, self._kept.shape[1])
        self._kept[pages, places, depths] = rows

    @property
    def _step_rows(self) -> Float32Array:
        return self._floats(self._step_offset, 1 + self._max_tokens)

    @property
    def _of_slots(self) -> Float32Array:
        return self._floats(self._slots_offset, self._max_slots)

    def _floats(self, offset: int, num_rows: int) -> Float32Array:
        return np.ndarray((num_rows, self._width), np.float32, self._scratch.memory.data, offset)
