"""A model's recurrent states on the device, and the input that says what a step does with them."""

import numpy as np
import torch

from ebbtide.backends.cuda.kernels.recurrent.hidden import AFTER_GUESS, KeptRows
from ebbtide.backends.cuda.kernels.recurrent.layout import CHUNK_FIELDS, STOP_FIELDS, Chunks, Pages
from ebbtide.backends.cuda.step.inputs import ExtraInput, Layout
from ebbtide.ops import Model
from ebbtide.types.arrays import Int32Array
from ebbtide.types.cache import RecurrentStateSpec
from ebbtide.types.sizes import FLOAT_BYTES, round_up
from ebbtide.types.step import StateRows, StepBatch

_ALIGNMENT_WORDS = 4
# A tile of the scan costs about as much as this many tokens one by one.
_MOST_STEPWISE_ROWS = 8
# For the chunks. With a program for each part of each head, that is many waves, and a graph that
# has room for a thousand sequences does not pay for those that a step lacks.
_MOST_PROGRAMS = 64


class States:
    def __init__(
        self, model: Model, blocks: torch.Tensor, max_slots: int, dtype: torch.dtype
    ) -> None:
        """`blocks` is bytes of [pages, blocks in a page, block]. A block has all the layers."""
        spec = model.cache_specs[-1]
        assert isinstance(spec, RecurrentStateSpec)
        self.pages = Pages(
            blocks.shape[1], blocks.stride(0) // FLOAT_BYTES, spec.block_bytes // FLOAT_BYTES
        )
        first, layer_floats = blocks[0, 0].view(torch.float32), spec.layer_bytes // FLOAT_BYTES
        self.layers = [first[index * layer_floats :] for index in range(spec.num_layers)]
        self.hidden = KeptRows(
            self.pages,
            first[spec.num_layers * layer_floats :],
            spec.hidden_row_bytes // FLOAT_BYTES,
            guessed=blocks.new_zeros((max_slots + 1, model.hidden_width), dtype=dtype),
        )
        self._max_slots = max_slots

    def chunks(self, words: torch.Tensor, layout: Layout) -> Chunks:
        """Takes the step's `STATE_CHUNKS`."""
        counts, of_row, records, stops = (words[each] for each in _sections(layout))
        num_programs = min(layout.rows, self._max_slots, _MOST_PROGRAMS)
        return Chunks(counts, records, stops, of_row, num_programs)


def has_scan(layout: Layout) -> bool:
    """Graphs of decodes do without its launches."""
    return layout.long_pieces > 0


def _sections(layout: Layout) -> list[slice]:
    """A row has at most one checkpoint, and ends at most one chunk."""
    rows = round_up(layout.rows, _ALIGNMENT_WORDS)
    sections, start = [], 0
    for size in (_ALIGNMENT_WORDS, rows, rows * CHUNK_FIELDS, 2 * rows * STOP_FIELDS):
        sections.append(slice(start, start + size))
        start += size
    return sections


def _describe(batch: StepBatch, layout: Layout) -> Int32Array:
    states = batch.states or _after_guesses(batch)
    first_rows = batch.counts.cumsum() - batch.counts
    ends = first_rows + batch.counts - states.num_drafts
    stop_rows = np.concatenate([states.checkpoint_rows + 1, ends])
    stop_blocks = np.concatenate([states.checkpoint_blocks, states.targets])
    in_order = np.argsort(stop_rows, kind="stable")  # a target follows a checkpoint at its row
    checkpoints_before = states.checkpoint_rows.searchsorted([first_rows, ends])
    first_stops, last_stops = checkpoints_before + np.arange(len(ends))
    blocks = states.sources, states.targets, states.num_replayed
    fields = first_rows, ends, states.num_drafts, *blocks, first_stops, last_stops + 1

    is_scanned = (ends - first_rows > _MOST_STEPWISE_ROWS) & has_scan(layout)
    order = np.argsort(~is_scanned, kind="stable")
    parts = (
        np.array([len(order), is_scanned.sum()]),
        (np.argsort(order) + 1).repeat(batch.counts),
        np.stack(fields, axis=1)[order],
        np.stack([stop_rows, stop_blocks], axis=1)[in_order],
    )
    sections = _sections(layout)
    words = np.zeros(sections[-1].start + parts[-1].size, np.int32)
    for section, values in zip(sections, parts, strict=True):
        words[section][: values.size] = values.ravel()
    return words


def _after_guesses(batch: StepBatch) -> StateRows:
    if not batch.is_mtp:
        raise ValueError("the model has recurrent layers, and the batch names no states")
    zeros = np.zeros_like(batch.slots)
    return StateRows(np.full_like(zeros, AFTER_GUESS), zeros, zeros, zeros, zeros[:0], zeros[:0])


STATE_CHUNKS = ExtraInput(lambda layout: _sections(layout)[-1].stop, _describe)
