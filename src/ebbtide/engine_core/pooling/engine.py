"""A pooling model's step loop: packs inputs into a pass, and runs it a slice at a time."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.engine_core.pooling.memory import BorrowedMemory, PassSizes
from ebbtide.metrics.engine import STEP_BOUNDS, EngineStats, Histogram
from ebbtide.metrics.profiling import Profiler
from ebbtide.models.pooling.model import PoolingModel
from ebbtide.ops.encoder import EncoderBatch, EncoderRunner
from ebbtide.request import AnyRequest, PoolingRequest, StepOutputs, Vocabulary
from ebbtide.scheduler.budget.tokens import Neighbours
from ebbtide.scheduler.pooling import Part, PoolingScheduler
from ebbtide.types.arrays import Float32Array
from ebbtide.types.pooling import PoolingTask, is_by_token

# A pass takes about a step's time, but has enough tokens to make up for reading the weights.
_LEAST_TOKENS = 384
_SMOOTHING = 0.3  # the weight of the latest pass in the time that a token is expected to take
_NOT_FINITE = (
    "the model's result is not finite. Its weights may be damaged, or need --dtype bfloat16"
)


@dataclass(slots=True)
class _Pass:
    parts: list[Part]
    task: PoolingTask
    num_tokens: int
    seconds: float = 0.0  # so far


class PoolingEngine:
    """A `ModelEngine`. Call it from one thread at a time."""

    awaits_disk = False
    is_decoding = False

    def __init__(
        self,
        model: PoolingModel,
        runner: EncoderRunner,
        sizes: PassSizes,
        memory: BorrowedMemory,
        settings: SchedulerSettings,
    ) -> None:
        self.admitting = True
        self.stalled = False
        self._model = model
        self._runner = runner
        self._sizes = sizes
        self._memory = memory
        self._target = settings.target_step_seconds or None
        by_priority = settings.scheduling_policy == "priority"
        self._scheduler = PoolingScheduler(settings.max_num_seqs, by_priority)
        self._neighbours = Neighbours()
        self._pass: _Pass | None = None
        self._token_seconds: float | None = None
        self._num_passes = self._num_preemptions = 0
        self._step_seconds = Histogram.empty(STEP_BOUNDS)
        self._profile: tuple[Profiler, str] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.num_requests) or not self._scheduler.outputs.is_empty

    @property
    def num_running(self) -> int:
        return len(self._scheduler.running)

    @property
    def num_waiting(self) -> int:
        return self._scheduler.num_requests - self.num_running

    @property
    def is_prefilling(self) -> bool:
        return bool(self._scheduler.num_requests)

    def set_neighbours(self, neighbours: Neighbours) -> None:
        self._neighbours = neighbours

    def add(self, request: AnyRequest) -> None:
        assert isinstance(request, PoolingRequest)
        self._scheduler.add(request)

    def abort(self, request_id: int, error: str | None = None) -> None:
        self._scheduler.abort(request_id, error)
        if self._pass and not any(self._scheduler.is_open(at.request) for at in self._pass.parts):
            self._end_pass()

    def abort_all(self, error: str | None = None) -> None:
        self._scheduler.abort_all(error)
        self._end_pass()

    def step(self) -> StepOutputs:
        """An exception, Ctrl-C included, aborts the open requests and leaves the engine usable."""
        self.stalled = False
        try:
            if self._pass is None and self.admitting and self._scheduler.num_requests:
                self._begin_pass()
            if self._pass is not None:
                self._advance(self._pass)
        except BaseException as error:
            self.abort_all(f"the step failed: {error!r}" if isinstance(error, Exception) else None)
            raise
        if self._pass is None and (self.stalled or not self.admitting):
            self._scheduler.running.clear()
        return self._scheduler.outputs.take()

    def preempt_one(self) -> bool:
        """Drops the pass under way, whose inputs go into a later one."""
        had_pass = self._pass is not None
        self._num_preemptions += had_pass
        self._end_pass()
        self._scheduler.running.clear()
        return had_pass

    def preempt_all(self) -> None:
        self.preempt_one()

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """It makes no text."""

    def drop_swapped(self) -> None:
        """It swaps nothing."""

    def trim(self) -> None:
        """It keeps nothing of a request that has ended."""

    def drop_grammar_compiler(self) -> None:
        """It has none."""

    def reset_prefix_cache(self) -> None:
        """It has none."""

    def stats(self) -> EngineStats:
        return EngineStats(
            num_running=self.num_running,
            num_waiting=self.num_waiting,
            kv_cache_usage=0.0,
            prompt_tokens=self._scheduler.num_prompt_tokens,
            generation_tokens=0,
            prefix_cache_queries=0,
            prefix_cache_hits=0,
            num_preemptions=self._num_preemptions,
            num_steps=self._num_passes,
            step_seconds=self._step_seconds.copy(),
        )

    def start_profile(self, profiler: Profiler, name: str) -> None:
        self.stop_profile()
        self._profile = profiler, name
        self._runner.start_profile()

    def stop_profile(self) -> None:
        if self._profile is not None:
            profiler, name = self._profile
            profiler.add_spans(self._runner.stop_profile(), f"{name} ops")
            self._profile = None

    def _max_tokens(self) -> int:
        most = self._sizes.usual_tokens
        if self._target is None:
            return most
        in_time = 0 if self._token_seconds is None else int(self._target / self._token_seconds)
        return min(max(in_time, _LEAST_TOKENS), most)

    def _begin_pass(self) -> None:
        parts = self._scheduler.schedule(self._max_tokens())
        lengths = np.concatenate([part.lengths for part in parts])
        task, num_tokens = parts[0].request.params.task, int(lengths.sum())
        assert task is not None
        if not self._memory.borrow(self._sizes.beyond_plan(num_tokens, task)):
            self.stalled = True
            return
        self._pass = _Pass(parts, task, num_tokens)
        token_ids = np.concatenate([part.token_ids for part in parts])
        token_type_ids = np.concatenate([part.token_type_ids for part in parts])
        pool_starts = None
        if not self._model.info.pools_prompt:
            prompt_lengths = np.array([part.request.prompt_length for part in parts], np.int32)
            pool_starts = prompt_lengths.repeat([len(part.lengths) for part in parts])
        inputs = self._model.inputs(token_ids, token_type_ids, lengths)
        self._runner.start(EncoderBatch(lengths, inputs, pool_starts, outputs=(task,)))

    def _advance(self, current: _Pass) -> None:
        seconds, start_ns = self._target, time.monotonic_ns()
        if seconds is not None and self._neighbours.any_decodes:
            seconds /= 1 + self._neighbours.num_prefilling  # all their steps lie between two tokens
        outputs = self._runner.advance(seconds)
        if outputs is not None:
            self._scheduler.commit(self._results(current, outputs[current.task]))
        end_ns = time.monotonic_ns()
        current.seconds += (end_ns - start_ns) / 1e9
        self._step_seconds.observe((end_ns - start_ns) / 1e9)
        if self._profile is not None:
            self._profile[0].add("encode, with its ops", start_ns, end_ns, self._profile[1])
        if outputs is not None:
            self._num_passes += 1
            self._note_speed(current)
            self._end_pass(is_complete=True)

    def _results(self, current: _Pass, rows: Float32Array) -> Iterator[tuple[Part, Float32Array]]:
        end = 0
        for part in current.parts:
            request = part.request
            start = end
            end += len(part.token_ids if is_by_token(current.task) else part.lengths)
            if not self._scheduler.is_open(request):
                continue
            if np.isfinite(rows[start:end]).all():
                yield part, self._model.finish(rows[start:end], request.params)
            else:
                self._scheduler.abort(request.request_id, _NOT_FINITE)

    def _note_speed(self, ended: _Pass) -> None:
        """A small pass takes as long as reading the weights does, and so tells nothing."""
        if 2 * ended.num_tokens >= _LEAST_TOKENS:
            latest = ended.seconds / ended.num_tokens
            before = self._token_seconds or latest
            self._token_seconds = before + _SMOOTHING * (latest - before)

    def _end_pass(self, is_complete: bool = False) -> None:
        if (ended := self._pass) is None:
            return
        self._pass = None
        if not is_complete or ended.num_tokens > self._sizes.usual_tokens:
            self._runner.release_scratch()
        self._memory.give_back()
