"""Holds each sequence back at its next image until that is encoded, and gives steps its rows.

An image is encoded only when a sequence has come to it, so one inside a cached prefix never is. A
sequence keeps an encoding from shortly before the image's first token until its last is computed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import numpy as np

from ebbtide.metrics.engine import ImageStats
from ebbtide.request import EngineRequest
from ebbtide.scheduler.batch import Chunks
from ebbtide.scheduler.sequence import Sequence
from ebbtide.scheduler.slots import SlotTable
from ebbtide.types.arrays import Float32Array, Int32Array
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.images import PromptImage
from ebbtide.types.step import ImageRows, StepBatch
from ebbtide.types.vision import TilePlace, VisionConfig, mrope_positions

# The request's cache salt, and the image's digest. A hit is quicker, which a tenant could tell.
ImageKey: TypeAlias = tuple[str | None, bytes]
Encoding: TypeAlias = list[Float32Array]  # for each tile, [tokens, width]


class ImageSource(Protocol):
    """Encodes one image at a time, and keeps the results in memory."""

    @property
    def config(self) -> VisionConfig: ...

    @property
    def current(self) -> ImageKey | None:
        """The image that it is at work on."""

    def check(self, request: EngineRequest) -> None:
        """Raises InvalidRequestError if the request could not run even alone."""

    def acquire(self, key: ImageKey) -> Encoding | None:
        """Keeps it, if it is there."""

    def release(self, key: ImageKey) -> None: ...

    def begin(self, key: ImageKey, image: PromptImage) -> bool:
        """Returns False if there is no room now."""

    def advance(self, seconds: float) -> bool:
        """Returns whether it computed anything. Raises EncodingError, and then has given up."""

    def stats(self) -> ImageStats: ...

    def cancel(self) -> None:
        """The image stays `current` until another thread's work on it has ended."""


class EncodingError(Exception):
    def __init__(self, cause: str, is_own_fault: bool) -> None:
        self.cause = cause  # goes on from the image's place in its request
        self.is_own_fault = is_own_fault


@dataclass(slots=True)
class _Progress:
    """Of a slot whose sequence has images still to compute."""

    sequence: Sequence
    first: int = 0  # of those images
    held: list[Encoding] = field(default_factory=list)  # of `first` and those after it

    @property
    def images(self) -> tuple[PromptImage, ...]:
        return self.sequence.request.source.images

    def key(self, index: int) -> ImageKey:
        return self.sequence.request.source.cache_salt, self.images[index].digest

    def held_tiles(self) -> Iterator[tuple[TilePlace, Float32Array]]:
        for index, encoding in enumerate(self.held, self.first):
            yield from zip(self.images[index].tiles, encoding, strict=True)


class SlotImages:
    def __init__(self, source: ImageSource | None, token_budget: int) -> None:
        self.source = source
        self._token_budget = token_budget
        self._pending: dict[int, _Progress] = {}  # by slot
        self._has_lags = False  # until then, a step without images costs nothing here

    def __bool__(self) -> bool:
        """Whether a running sequence has an image still to compute."""
        return bool(self._pending)

    @property
    def is_encoding(self) -> bool:
        return self.source is not None and self.source.current is not None

    def check(self, request: EngineRequest) -> None:
        if not request.images:
            return
        if self.source is None:
            raise InvalidRequestError("the request has images, but this model takes only text.")
        self.source.check(request)

    def seat(self, table: SlotTable, sequence: Sequence) -> None:
        slot, images = sequence.slot, sequence.request.source.images
        table.rope_lags[slot] = 0
        if not images or self.source is None:
            return
        if self.source.config.has_mrope:
            stop = images[-1].stop
            table.rope_lags[slot] = stop - mrope_positions(_tiles_of(images), stop, 1)[0, 0]
            self._has_lags = True
        if table.num_computed_tokens[slot] < images[-1].stop:
            self._pending[slot] = _Progress(sequence)

    def release(self, slot: int) -> None:
        """Safe to repeat. An encoding that no other sequence waits for is given up."""
        if (progress := self._pending.pop(slot, None)) is None:
            return
        assert self.source is not None
        while progress.held:
            self._pass_image(progress)
        others = (each for each in self._pending.values() if each.first < len(each.images))
        if all(each.key(each.first) != self.source.current for each in others):
            self.source.cancel()

    def stopped(self, table: SlotTable) -> list[tuple[Sequence, ImageKey, PromptImage]]:
        """By rank: those that could go on but for the encoding of the image that they are at."""
        found = []
        for slot, progress in list(self._pending.items()):
            start = int(table.num_computed_tokens[slot])
            if self._ready_until(slot, start) == start and table.num_behind(progress.sequence):
                first = progress.first
                found.append((progress.sequence, progress.key(first), progress.images[first]))
        return sorted(found, key=lambda each: each[0].rank)

    def limit(self, slots: Int32Array, starts: Int32Array, ends: Int32Array) -> None:
        """Lowers `ends` to each sequence's first image that is not encoded."""
        for row in self._rows_in(slots):
            if (end := self._ready_until(int(slots[row]), int(starts[row]))) is not None:
                ends[row] = min(ends[row], end)

    def align(self, chunks: Chunks) -> Chunks:
        """Where a tile's tokens see one another, no chunk may end among them.

        One chunk a step may grow to its tile's end, at the cost of others, the longest first.
        """
        assert self.source is not None
        if not self.source.config.is_bidirectional:
            return chunks
        slots, starts, ends = chunks.slots, chunks.starts, chunks.ends.copy()
        grown = None
        for row in self._rows_in(slots):
            for tile, _ in self._pending[int(slots[row])].held_tiles():
                if not tile.start < ends[row] < tile.stop:
                    continue
                if tile.start <= starts[row] and grown is None:
                    grown, ends[row] = row, tile.stop
                else:
                    ends[row] = max(tile.start, starts[row])
        counts = ends - starts
        excess = int(counts.sum()) - self._token_budget
        for row in np.argsort(counts, kind="stable")[::-1] if excess > 0 else ():
            if excess > 0 and row != grown:
                excess -= int(counts[row])
                counts[row] = 0
        (rows,) = counts.nonzero()
        return Chunks(slots[rows], starts[rows], ends[rows])

    def add_inputs(self, batch: StepBatch, table: SlotTable) -> None:
        """Call it once the batch has its drafts."""
        if self.source is None or not (self._pending or self._has_lags):
            return
        rows = self._rows_in(batch.slots) if self._pending else []
        if self.source.config.has_mrope and (rows or table.rope_lags[batch.slots].any()):
            batch.rope_positions = table.rope_positions(batch.slots, batch.starts, batch.counts)
        image_rows = []
        for row in rows:
            progress = self._pending[int(batch.slots[row])]
            start, count = int(batch.starts[row]), int(batch.counts[row])
            first_row = int(batch.counts[:row].sum())
            for tile, encoded in progress.held_tiles():
                low, high = max(tile.start, start), min(tile.stop, start + count)
                if low < high:
                    part = encoded[low - tile.start : high - tile.start]
                    image_rows.append(ImageRows(first_row + low - start, part))
            if batch.rope_positions is not None:
                positions = mrope_positions(_tiles_of(progress.images), start, count)
                batch.rope_positions[first_row : first_row + count] = positions
        batch.images = image_rows

    def _rows_in(self, slots: Int32Array) -> list[int]:
        return [row for row, slot in enumerate(slots.tolist()) if slot in self._pending]

    def _ready_until(self, slot: int, start: int) -> int | None:
        """Lets go of the images before `start`, and holds those that a step could reach.

        None if no image is in the way.
        """
        assert self.source is not None
        progress = self._pending[slot]
        images = progress.images
        while progress.first < len(images) and images[progress.first].stop <= start:
            self._pass_image(progress)
        if progress.first == len(images):
            del self._pending[slot]
        for index in range(progress.first + len(progress.held), len(images)):
            is_near = images[index].start < start + self._token_budget
            if not is_near or (encoding := self.source.acquire(progress.key(index))) is None:
                return max(images[index].start, start)
            progress.held.append(encoding)
        return None

    def _pass_image(self, progress: _Progress) -> None:
        assert self.source is not None
        if progress.held:
            self.source.release(progress.key(progress.first))
            del progress.held[0]
        progress.first += 1


def _tiles_of(images: tuple[PromptImage, ...]) -> Iterator[TilePlace]:
    return (tile for image in images for tile in image.tiles)
