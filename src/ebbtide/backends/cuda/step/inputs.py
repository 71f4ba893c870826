"""What the forward pass reads of a step, in one buffer on the device that one copy fills."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from ebbtide.backends.cuda.kernels.attention import PIECE_FIELDS
from ebbtide.backends.cuda.step.tiles import Tiling
from ebbtide.backends.cuda.transfers import Transfers
from ebbtide.backends.interface import StepShape
from ebbtide.types.arrays import Int32Array
from ebbtide.types.ranges import spread
from ebbtide.types.step import StepBatch

Array = TypeVar("Array")

_ALIGNMENT_WORDS = 4  # Triton would compile a kernel again for a pointer aligned otherwise


class Inputs(NamedTuple, Generic[Array]):
    """Flat int32 arrays. Padding is zeros, but its slots are -1."""

    tokens: Array  # [rows]
    positions: Array  # [rows]
    slots: Array  # [rows]
    output_rows: Array  # empty if every row is an output, once
    short_pieces: Array
    long_pieces: Array


class Layout(NamedTuple):
    """The sizes of a step's inputs, padding included. They decide every launch of the pass."""

    rows: int
    output_rows: int
    short_pieces: int
    long_pieces: int

    @classmethod
    def of(cls, inputs: Inputs[Int32Array]) -> "Layout":
        pieces = len(inputs.short_pieces), len(inputs.long_pieces)
        return cls(
            len(inputs.tokens), len(inputs.output_rows), *(n // PIECE_FIELDS for n in pieces)
        )

    @classmethod
    def largest(cls, shape: StepShape, tiling: Tiling) -> "Layout":
        rows = shape.max_tokens
        long_pieces = tiling.max_long_pieces(rows, shape.max_slots)
        return cls(rows, shape.max_outputs, tiling.max_short_pieces(rows), long_pieces)

    @property
    def num_outputs(self) -> int:
        return self.output_rows or self.rows

    @property
    def num_words(self) -> int:
        return int(self.sections()[-1].stop)

    def holds(self, step: "Layout") -> bool:
        """Whether a step of that layout can be padded to this one."""
        has_outputs = step.num_outputs <= self.output_rows or step.output_rows == self.output_rows
        return (
            step.rows <= self.rows
            and has_outputs
            and step.short_pieces <= self.short_pieces
            and step.long_pieces <= self.long_pieces
        )

    def sections(self) -> Inputs[slice]:
        pieces = self.short_pieces * PIECE_FIELDS, self.long_pieces * PIECE_FIELDS
        sections, start = [], 0
        for size in (self.rows, self.rows, self.rows, self.output_rows, *pieces):
            sections.append(slice(start, start + size))
            start += -(-size // _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS
        return Inputs(*sections)


class ExtraInput(NamedTuple):
    """An input that only some models have. It is sent in the same copy as the others."""

    num_words: Callable[[Layout], int]  # never more for any layout than for the largest
    describe: Callable[[StepBatch, Layout], Int32Array]  # flat, and no longer than `num_words`
    padding: int = 0  # fills the rest; a step of padding alone must touch no cache


def extra_sections(layout: Layout, extras: Sequence[ExtraInput]) -> dict[ExtraInput, slice]:
    """They follow the layout's own sections."""
    sections, stop = {}, layout.num_words
    for extra in extras:
        start = -(-stop // _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS
        stop = start + extra.num_words(layout)
        sections[extra] = slice(start, stop)
    return sections


def input_words(layout: Layout, extras: Sequence[ExtraInput]) -> int:
    stops = (section.stop for section in extra_sections(layout, extras).values())
    return max(stops, default=layout.num_words)


def describe(batch: StepBatch, tiling: Tiling) -> Inputs[Int32Array]:
    chunk, index = spread(batch.counts)
    slots = batch.slots[chunk]
    positions = batch.starts[chunk] + index
    output_rows = batch.output_rows
    if len(output_rows) == 0:
        output_rows = np.zeros(1, np.int32)  # so that no launch is empty
    elif len(output_rows) == len(slots) and (np.diff(output_rows) == 1).all():
        output_rows = output_rows[:0]
    short, long = tiling.cut(batch.slots, batch.starts, batch.counts)
    tokens = batch.tables.tokens[slots, positions]
    return Inputs(tokens, positions, slots, output_rows, short.ravel(), long.ravel())


class InputBuffer:
    """It stays where it is, because graphs hold its address."""

    def __init__(
        self,
        largest: Layout,
        extras: Sequence[ExtraInput],
        device: torch.device,
        transfers: Transfers,
    ) -> None:
        self._words = torch.zeros(input_words(largest, extras), dtype=torch.int32, device=device)
        self._extras = extras
        self._transfers = transfers

    def write(
        self, layout: Layout, inputs: Inputs[Int32Array], batch: StepBatch | None
    ) -> Inputs[torch.Tensor]:
        sections = layout.sections()
        staged = self._transfers.stage(input_words(layout, self._extras))
        words = staged.numpy()
        words.fill(0)
        words[sections.slots] = -1
        for section, values in zip(sections, inputs, strict=True):
            words[section][: len(values)] = values
        if layout.output_rows and not len(inputs.output_rows):
            words[sections.output_rows][: len(inputs.tokens)] = np.arange(len(inputs.tokens))
        for extra, section in extra_sections(layout, self._extras).items():
            words[section] = extra.padding
            if batch is not None:
                values = extra.describe(batch, layout)
                words[section][: len(values)] = values
        self._words[: len(words)].copy_(staged, non_blocking=True)
        return Inputs(*(self._words[section] for section in sections))

    def write_padding(self, layout: Layout) -> Inputs[torch.Tensor]:
        """A step that neither reads nor writes the cache."""
        nothing = np.empty(0, np.int32)
        return self.write(layout, Inputs(*[nothing] * len(Inputs._fields)), None)

    def extras(self, layout: Layout) -> dict[ExtraInput, torch.Tensor]:
        sections = extra_sections(layout, self._extras)
        return {extra: self._words[section] for extra, section in sections.items()}
