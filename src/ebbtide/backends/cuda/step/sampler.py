"""The device's half of the sampler: a slice of the head's logits in, tokens and logprobs out."""

from typing import NamedTuple

import numpy as np
import torch

from ebbtide.backends.cuda.kernels.draws import SCORE_FIELDS, draw_tokens, report_logprobs
from ebbtide.backends.cuda.kernels.logits import (
    EDIT,
    PENALTY_WORKERS,
    ROW,
    copy_logits,
    edit_logits,
    padded_size,
    penalise,
)
from ebbtide.backends.cuda.step.sampler_settings import RowSettings
from ebbtide.backends.cuda.transfers import Transfers
from ebbtide.types.arrays import Float32Array, Int32Array
from ebbtide.types.step import NO_LOGPROBS, ModelRunnerOutput

# Rows of logits made at a time. With this many the head's product is no longer bound by reading its
# weights. A multiple of 4, so that each slice of the drawn tokens is aligned as the first is.
SLICE_ROWS = 256
MAX_EDITS = 1 << 16  # sent at a time
_LOGPROB_FLOOR = -9999.0  # JSON has no infinity


class Report(NamedTuple):
    """One slice's logprobs, on their way to the host."""

    num_top: Int32Array  # [rows]
    words: Int32Array  # as `report_logprobs` lays them out


def scratch_bytes(num_rows: int, vocab_size: int, max_top: int) -> int:
    """For slices of that many rows, whatever their settings and however long their contexts."""
    logits_and_counts = 4 * (num_rows + min(num_rows, PENALTY_WORKERS)) * padded_size(vocab_size)
    masks = 4 * (num_rows + 1) * -(-vocab_size // 32)
    by_row = ROW.itemsize + 4 * (SCORE_FIELDS + 2 * max_top)
    return logits_and_counts + masks + num_rows * by_row + MAX_EDITS * EDIT.itemsize


class Sampler:
    def __init__(
        self,
        num_rows: int,
        vocab_size: int,
        cap: float | None,
        device: torch.device,
        transfers: Transfers,
    ) -> None:
        self._vocab_size = vocab_size
        self._cap = cap
        self._transfers = transfers
        width = padded_size(vocab_size)
        self._logits = torch.empty((num_rows, width), dtype=torch.float32, device=device)
        num_workers = min(num_rows, PENALTY_WORKERS)
        self._counts = torch.zeros((num_workers, width), dtype=torch.int32, device=device)
        self._known: tuple[Int32Array, torch.Tensor] | None = None

    def sample(
        self,
        head: torch.Tensor,
        settings: RowSettings,
        known_bits: Int32Array,
        inputs: torch.Tensor,
        history: torch.Tensor,
        tokens: torch.Tensor,
    ) -> Report | None:
        """Fills `tokens`. `inputs` are the step's tokens, and `history` is those of each slot."""
        send, logits = self._transfers.send, self._logits
        if self._known is None or self._known[0] is not known_bits:
            self._known = known_bits, send(known_bits)
        known = self._known[1]
        rows = send(settings.rows)
        masks = None if settings.masks is None else send(settings.masks)
        copy_logits(head, self._cap, logits, rows, known, masks)
        if settings.edits is not None:
            for first in range(0, len(settings.edits), MAX_EDITS):
                edit_logits(logits, send(settings.edits[first : first + MAX_EDITS]), inputs)
        if settings.has_penalties:
            penalise(logits, rows, history, self._counts)
        draw_tokens(logits, self._vocab_size, rows, tokens)

        num_top = settings.rows["num_top"]
        width = int(num_top.max())
        if width == NO_LOGPROBS:
            return None
        if width > self._vocab_size:
            raise ValueError(f"{width:,} best tokens are more than the vocabulary has")
        if masks is not None or settings.edits is not None or settings.has_penalties:
            copy_logits(head, self._cap, logits, rows, known, None)
        report = report_logprobs(head, self._cap, logits, rows, tokens, width)
        return Report(num_top, self._transfers.fetch(report))


def read_result(tokens: Int32Array, reports: dict[int, Report]) -> ModelRunnerOutput:
    """Call it once the copies have arrived. `reports` are by their slices' first rows."""
    num_rows = len(tokens)
    width = max((int(report.num_top.max()) for report in reports.values()), default=0)
    result = ModelRunnerOutput(
        token_ids=tokens.copy(),
        logprobs=np.zeros(num_rows, np.float32),
        ranks=np.zeros(num_rows, np.int32),
        top_token_ids=np.zeros((num_rows, width), np.int32),
        top_logprobs=np.zeros((num_rows, width), np.float32),
    )
    for first, report in reports.items():
        (asking,) = (report.num_top != NO_LOGPROBS).nonzero()
        rows, words = first + asking, report.words[asking]
        floats = words.view(np.float32)
        log_totals = floats[:, 2:3]
        result.ranks[rows] = words[:, 0]
        result.logprobs[rows] = _logprobs(floats[:, 1:2], log_totals)[:, 0]
        ids, logits = words[:, SCORE_FIELDS::2], floats[:, SCORE_FIELDS + 1 :: 2]
        if num_listed := ids.shape[1]:
            ids, logits = _best_first(ids, logits, report.num_top[asking])
            result.top_token_ids[rows, :num_listed] = ids
            result.top_logprobs[rows, :num_listed] = _logprobs(logits, log_totals)
    return result


def _best_first(
    ids: Int32Array, logits: Float32Array, num_top: Int32Array
) -> tuple[Int32Array, Float32Array]:
    places = np.arange(ids.shape[1])
    logits = np.where(places < num_top[:, None], logits, np.float32(-np.inf))
    order = np.argsort(-logits, axis=1, kind="stable")
    # If more were asked for than the tokenizer has, repeat the last, which a dictionary absorbs.
    last = np.maximum(np.isfinite(logits).sum(axis=1, keepdims=True) - 1, 0)
    order = np.take_along_axis(order, np.minimum(places, last), axis=1)
    return np.take_along_axis(ids, order, axis=1), np.take_along_axis(logits, order, axis=1)


def _logprobs(logits: Float32Array, log_totals: Float32Array) -> Float32Array:
    with np.errstate(invalid="ignore", over="ignore"):
        logprobs = logits - log_totals
    return np.where(logprobs > _LOGPROB_FLOOR, np.minimum(logprobs, 0), np.float32(_LOGPROB_FLOOR))
