"""A runner that costs nothing, under a real scheduler and block manager."""

from collections.abc import Sequence

import numpy as np

from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.config.speculation import SpeculationSettings
from ebbtide.engine_core.engine import Engine
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.request import MAX_BEAM_CANDIDATES, ModelLimits
from ebbtide.scheduler.spec_decode.ngrams import NgramDrafter
from ebbtide.scheduler.spec_decode.speculator import Speculator
from ebbtide.types.arrays import BoolArray
from ebbtide.types.step import ModelRunnerOutput, Span, StepBatch

VOCAB_SIZE = 49_152
_NUM_OFFSETS = 1021


class FreeRunner:
    """Answers each step with a slice of tables of random results, and never samples token 0.

    It has a row for each slot and each draft, and so none to score prompts with.
    """

    overlaps = False

    def __init__(self, max_rows: int, num_top: int = 0) -> None:
        random = np.random.default_rng(0)
        rows = max_rows + _NUM_OFFSETS
        self._token_ids = random.integers(1, VOCAB_SIZE - num_top, rows, np.int32)
        self._logprobs = np.zeros(rows, np.float32)
        self._ranks = np.ones(rows, np.int32)
        self._top_token_ids = self._token_ids[:, None] + np.arange(num_top, dtype=np.int32)
        self._top_logprobs = -random.random((rows, num_top), np.float32).cumsum(axis=1)
        self._rows = slice(0, 0)

    def submit(self, batch: StepBatch) -> None:
        start = (self._rows.start + 1) % _NUM_OFFSETS
        self._rows = slice(start, start + len(batch.output_rows))

    def collect(self) -> ModelRunnerOutput:
        rows = self._rows
        return ModelRunnerOutput(
            self._token_ids[rows],
            self._logprobs[rows],
            self._ranks[rows],
            self._top_token_ids[rows],
            self._top_logprobs[rows],
        )

    def load_weights(self) -> None:
        pass

    def unload_weights(self) -> None:
        pass

    def release_scratch(self) -> None:
        pass

    def forget_samplers(self, slots: Sequence[int]) -> None:
        pass

    def set_known_tokens(self, known: BoolArray) -> None:
        pass

    def start_profile(self) -> None:
        pass

    def stop_profile(self) -> list[Span]:
        return []


def free_engine(
    blocks: BlockManager, settings: SchedulerSettings, beam_width: int = 0, *, ngrams: bool = False
) -> Engine:
    """With `ngrams` it looks for drafts at every step, as a model does by default."""
    max_model_len = blocks.tables.tokens.shape[1] - 1
    max_rows = settings.max_num_seqs + (settings.token_budget(max_model_len) if ngrams else 0)
    runner = FreeRunner(max_rows, min(2 * beam_width, MAX_BEAM_CANDIDATES))
    limits = ModelLimits(max_model_len, VOCAB_SIZE, settings.max_num_seqs, max_logprobs=0)
    speculator = None
    if ngrams and (default := SpeculationSettings().chosen()):
        bounds = (default.shortest_ngram, default.longest_ngram)
        drafter = NgramDrafter(blocks.tables.tokens, default.max_draft, *bounds)
        speculator = Speculator(drafter, default.max_draft)
    return Engine(runner, blocks, settings, limits, speculator=speculator)
