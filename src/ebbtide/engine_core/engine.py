"""One model's step loop: a scheduler, a runner, and the counts of what they did."""

import contextlib
import time
from collections import deque
from typing import cast

from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.engine_core.tracing import Tracer
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.metrics.engine import STEP_BOUNDS, EngineStats, Histogram, PromptProgress
from ebbtide.metrics.profiling import Profiler
from ebbtide.ops import ModelRunner, OverlappingRunner
from ebbtide.request import AnyRequest, EngineRequest, ModelLimits, StepOutputs, Vocabulary
from ebbtide.scheduler.adapters import AdapterSource
from ebbtide.scheduler.batch import SchedulerOutput
from ebbtide.scheduler.budget.step_times import StepTimes
from ebbtide.scheduler.budget.tokens import Neighbours
from ebbtide.scheduler.images import ImageSource
from ebbtide.scheduler.scheduler import Scheduler
from ebbtide.scheduler.spec_decode.speculator import Speculator
from ebbtide.scheduler.stops import Ending
from ebbtide.types.drafts import DraftCounts


def table_bytes(max_num_seqs: int, max_model_len: int) -> int:
    """The most that the table of tokens and the scheduler's other state by slot can take."""
    return max_num_seqs * (4 * (max_model_len + 1) + 1024)


class Engine:
    """Call it from one thread at a time."""

    def __init__(
        self,
        runner: ModelRunner,
        blocks: BlockManager,
        settings: SchedulerSettings,
        limits: ModelLimits,
        seed: int = 0,
        vocabulary: Vocabulary | None = None,
        speculator: Speculator | None = None,
        draft_runner: ModelRunner | None = None,
        adapters: AdapterSource | None = None,
        step_times: StepTimes | None = None,
        images: ImageSource | None = None,
    ) -> None:
        """`blocks` has `settings.max_num_seqs` slots. Only stop strings need the vocabulary.

        `draft_runner` is that of the speculator's draft model, if it has one.
        """
        self._speculator = speculator
        self._draft_runner = draft_runner
        self.limits = limits
        # The last step had open requests and could run none, for lack of memory or of `admitting`.
        self.stalled = False
        self.awaits_disk = False  # or it could run none until a prefix or an image has been read
        self._runner = runner
        self._images = images
        self._blocks = blocks
        self._settings = settings
        self._scheduler = Scheduler(
            blocks, settings, limits, seed, speculator, adapters, step_times, images
        )
        self._uncollected: deque[SchedulerOutput] = deque()
        self._step_seconds = Histogram.empty(STEP_BOUNDS)
        self._tracer: Tracer | None = None
        if vocabulary is not None:
            self.set_vocabulary(vocabulary)

    @property
    def has_work(self) -> bool:
        """Whether `step` has anything to run or to report."""
        committer = self._scheduler.committer
        return bool(committer.requests or self._uncollected) or not committer.outputs.is_empty

    @property
    def num_running(self) -> int:
        return self._scheduler.running.num_requests

    @property
    def num_waiting(self) -> int:
        return len(self._scheduler.committer.requests) - self.num_running

    @property
    def is_decoding(self) -> bool:
        return any(sequence.request.started for sequence in self._scheduler.running.sequences)

    @property
    def is_prefilling(self) -> bool:
        return not all(sequence.request.started for sequence in self._scheduler.running.sequences)

    def set_neighbours(self, neighbours: Neighbours) -> None:
        self._scheduler.budget.neighbours = neighbours

    @property
    def admitting(self) -> bool:
        """While this is false, running sequences go on and no waiting one starts."""
        return self._scheduler.admitting

    @admitting.setter
    def admitting(self, value: bool) -> None:
        self._scheduler.admitting = value

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """For a vocabulary that is ready later than the engine. Call it before the first `add`."""
        self._scheduler.set_vocabulary(vocabulary)
        self._runner.set_known_tokens(vocabulary.known)
        if self._draft_runner is not None:
            self._draft_runner.set_known_tokens(vocabulary.known[: self.limits.vocab_size])

    def add(self, request: AnyRequest) -> None:
        assert isinstance(request, EngineRequest)
        self._scheduler.add(request)

    def abort(self, request_id: int, error: str | None = None) -> None:
        """Ends the request's open choices, which the next `step` reports. Safe to repeat."""
        self._scheduler.abort(request_id, _abort_ending(error))

    def abort_all(self, error: str | None = None) -> None:
        while self._uncollected:
            self._uncollected.popleft()
            # The result is of no use, but blocks may be freed only once the step is over.
            with contextlib.suppress(Exception):
                self._runner.collect()
        self._scheduler.reset(_abort_ending(error))

    def step(self) -> StepOutputs:
        """Runs one forward pass, or all those of one decision if outputs are not streamed.

        An exception, Ctrl-C included, aborts the open requests and leaves the engine usable.
        """
        scheduler = self._scheduler
        start = time.perf_counter()
        try:
            has_encoded = self._encode()
            # A sequence may be admitted right at an image, with nothing to compute before it.
            has_run = self._advance() or has_encoded or self._encode()
            while not self._settings.multi_step_stream_outputs and scheduler.has_decided_steps:
                self._advance()
        except BaseException as error:
            self.abort_all(f"the step failed: {error!r}" if isinstance(error, Exception) else None)
            raise
        committer = scheduler.committer
        if not committer.requests:
            scheduler.map_ahead()  # an aborted prompt has only now left its slot
        if has_run:
            self._step_seconds.observe(time.perf_counter() - start)
        is_idle = not has_run and bool(committer.requests) and committer.outputs.is_empty
        disk = self._blocks.disk
        is_reading = scheduler.running.images.is_encoding or (disk is not None and disk.is_awaited)
        self.awaits_disk = is_idle and is_reading
        self.stalled = is_idle and not (self.awaits_disk or scheduler.grammars.wait_for_threads())
        return committer.outputs.take()

    def preempt_one(self) -> bool:
        """Takes the KV of the least important running sequence. Returns whether there was one."""
        self._settle()
        return self._scheduler.preempt_last()

    def preempt_all(self) -> None:
        """Afterwards no block is held. The requests go on at the next step, if `admitting`."""
        while self.preempt_one():
            pass

    def drop_swapped(self) -> None:
        """Empties swap. The sequences that were there will be recomputed."""
        self._scheduler.drop_swapped()

    def trim(self) -> None:
        """Gives back the free slots' rows and samplers, and idle grammars. Cheap to repeat."""
        self._scheduler.grammars.trim()
        slots = self._scheduler.running.slots
        if slots.has_stale_rows:
            slots.has_stale_rows = False
            self._blocks.release_rows(sorted(slots.free))
            self._runner.forget_samplers(slots.free)
            if self._speculator is not None:
                self._speculator.drafter.forget(slots.free)

    def drop_grammar_compiler(self) -> None:
        """It takes tenths of a second to make again, so `trim` leaves it."""
        self._scheduler.grammars.drop_compiler()

    def reset_prefix_cache(self) -> None:
        self._blocks.reset_prefix_cache()

    def stats(self) -> EngineStats:
        running, committer = self._scheduler.running, self._scheduler.committer
        return EngineStats(
            num_running=self.num_running,
            num_waiting=self.num_waiting,
            kv_cache_usage=self._blocks.usage,
            prompt_tokens=committer.num_prompt_tokens,
            generation_tokens=committer.num_generated_tokens,
            prefix_cache_queries=running.num_queried_tokens,
            prefix_cache_hits=running.num_hit_tokens,
            num_preemptions=running.num_preemptions,
            num_steps=running.num_collected,
            step_seconds=self._step_seconds.copy(),
            drafts=self._speculator.counts.copy() if self._speculator else DraftCounts.empty(),
            states=self._blocks.state_stats(),
            disk_hits=running.num_disk_hit_tokens,
            disk=self._blocks.disk_stats(),
            lora=running.adapters.requests(committer.requests.values()),
            images=None if self._images is None else self._images.stats(),
            prompts=[
                PromptProgress(
                    request.source.request_id,
                    int(running.slots.num_computed_tokens[each.slot]),
                    request.prompt_len,
                )
                for each in running.sequences
                if not (request := each.request).started
            ],
        )

    def start_profile(self, profiler: Profiler, name: str = "engine") -> None:
        """Records this engine's work and its runner's in `profiler`, on tracks called `name`."""
        self.stop_profile()
        self._tracer = Tracer(profiler, name, self._blocks)
        self._scheduler.running.blocks = self._tracer.timed_blocks
        self._runner.start_profile()
        if self._draft_runner is not None:
            self._draft_runner.start_profile()

    def stop_profile(self) -> None:
        if self._tracer is not None:
            self._tracer.add_ops(self._runner.stop_profile())
            if self._draft_runner is not None:
                self._tracer.add_draft_ops(self._draft_runner.stop_profile())
            self._scheduler.running.blocks = self._blocks
            self._tracer = None

    def _settle(self) -> None:
        while self._uncollected:
            self._collect()

    def _encode(self) -> bool:
        if self._images is None:
            return False
        tracer = self._tracer
        if tracer:
            tracer.begin()
        has_run = self._scheduler.encode(self._settle)
        if tracer and has_run:
            tracer.lap("encoding an image")
        return has_run

    def _advance(self) -> bool:
        """Submits the next step, and collects one unless it may overlap. Returns if either was."""
        tracer = self._tracer
        if tracer:
            tracer.begin()
        plan = self._scheduler.schedule()
        if tracer:
            tracer.lap("scheduling")
        if plan is not None:
            self._runner.submit(plan.batch)
            self._uncollected.append(plan)
            if tracer:
                tracer.lap_submit()
        self._scheduler.map_ahead()
        if not self._uncollected:
            return False
        if plan is not None and self._runner.overlaps and len(self._uncollected) == 1:
            return True
        self._collect()
        if plan is not None and plan.batch.masks_follow:
            cast(OverlappingRunner, self._runner).sample(self._scheduler.late_masks(plan))
            if tracer:
                tracer.lap("scheduling")
        return True

    def _collect(self) -> None:
        tracer = self._tracer
        if tracer:
            tracer.begin()
        plan = self._uncollected.popleft()
        result = self._runner.collect()
        if tracer:
            tracer.lap("collect, with its ops")
        self._scheduler.commit(plan, result)
        if tracer:
            tracer.lap("committing tokens")


def _abort_ending(error: str | None) -> Ending:
    return Ending("abort") if error is None else Ending("error", error)
