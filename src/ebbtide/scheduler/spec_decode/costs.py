"""What a decode step costs, and what each further row in it would, learnt from the steps run."""

import math
from dataclasses import dataclass
from typing import NamedTuple

_BANDS_PER_DOUBLING = 3  # of the batch size
_MEAN_WEIGHT = 0.25  # of the latest step
_SLOPE_DECAY = 0.97  # for each step, so that a slope that is never tried returns to its guess
# A prompt's rows are spared the output head and the sampler.
_DECODE_OVER_PROMPT_ROW = 1.25
# Even on a slow processor, reading the weights takes as long as the arithmetic of this many rows.
_ROWS_PER_READ = 4
_SURPRISE = 2.0  # a step this many times off the estimate says nothing about its rows


class Price(NamedTuple):
    """Of a decode step, in seconds."""

    base: float  # with one row for each sequence
    per_row: float  # for each row more


@dataclass(slots=True)
class _Line:
    """Seconds against rows for one band of batch sizes: a running least-squares fit."""

    rows: float
    seconds: float
    spread: float = 0.0  # the decayed sum of the rows' squared deviations
    covariance: float = 0.0


class StepCosts:
    """One model's. Until steps with drafts have been timed, a row is priced as a prompt's is."""

    def __init__(self) -> None:
        self._lines: dict[int, _Line] = {}
        self.bulk_row_seconds = math.inf  # the least that a row has lately cost in any step

    def observe_prompt(self, rows: int, seconds: float) -> None:
        # It creeps up, so that it follows a machine that has become slower.
        self.bulk_row_seconds = min(1.05 * self.bulk_row_seconds, seconds / rows)

    def observe_decode(self, batch_size: int, rows: int, seconds: float) -> None:
        band = _band_of(batch_size)
        line = self._lines.get(band)
        expected = math.inf if line is None else self._price(line, rows).base
        if line is None or seconds * _SURPRISE < expected:
            self._lines[band] = _Line(rows, seconds)
            return
        more_rows = rows - line.rows
        more_seconds = min(seconds, _SURPRISE * expected) - line.seconds
        line.spread = _SLOPE_DECAY * line.spread + more_rows * more_rows
        line.covariance = _SLOPE_DECAY * line.covariance + more_rows * more_seconds
        line.rows += _MEAN_WEIGHT * more_rows
        line.seconds += _MEAN_WEIGHT * more_seconds

    def price(self, batch_size: int) -> Price | None:
        """None until a batch of about this size has been timed."""
        line = self._lines.get(_band_of(batch_size))
        return None if line is None else self._price(line, batch_size)

    def _price(self, line: _Line, rows: int) -> Price:
        guess = min(
            _DECODE_OVER_PROMPT_ROW * self.bulk_row_seconds,
            line.seconds / (line.rows + _ROWS_PER_READ),
        )
        # The guess counts as one experiment, of a size that would stand out from a step's noise.
        weight = (3 + line.rows / 4) ** 2
        slope = (line.covariance + weight * guess) / (line.spread + weight)
        slope = min(max(slope, guess / 4), line.seconds / line.rows)
        return Price(line.seconds + slope * (rows - line.rows), slope)


def _band_of(batch_size: int) -> int:
    return round(_BANDS_PER_DOUBLING * math.log2(batch_size))
