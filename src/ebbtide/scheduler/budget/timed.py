"""A step's budget as a length of time, which prompts share so that a short one passes a long one.

Decoding sequences get their token. Prompts are then taken whole, in order of rank, up to the first
that does not fit: the leader. Much shorter prompts may have half of what is left, the shortest
first, and the leader has the rest. So prompts of like length keep their order, and none starves.
"""

import math
from bisect import bisect_right, insort
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.scheduler.batch import Chunks, SchedulerOutput
from ebbtide.scheduler.budget.step_times import StepTimes
from ebbtide.scheduler.budget.tokens import Offer, TokenBudget
from ebbtide.scheduler.running import RunningSet
from ebbtide.scheduler.sequence import NO_SLOT, Sequence
from ebbtide.scheduler.waiting import WaitingQueue

DECODE_STEPS = 4  # a step may always take as long as this many, or prompts would hardly move
TARGETS_WITHOUT_DECODING = 4
_MOST_WASTE = 0.1  # of the time of a step that has only prompts, over that of the largest step
# A reply's steps grow to the target over its first tokens, so that a short reply ends soon.
_RAMP_TOKENS = 32
_MOST_LOOKED_AT = 128  # waiting sequences, in a search for those that may pass
_DECODE_STEPS_A_TIMING = 8  # timing each would cost a small model's step a percent


@dataclass(slots=True)
class _Prompt:
    """A sequence that is more than one token behind."""

    sequence: Sequence
    start: int
    remaining: int
    count: int = 0  # of its tokens in the step

    @property
    def rank(self) -> int:
        return self.sequence.rank


@dataclass(slots=True)
class _Limit:
    seconds: float
    rows: int


class _Step:
    """The work that has been put into a step so far."""

    def __init__(
        self, times: StepTimes, num_decodes: int, decode_seconds: float, longest_chunk: int
    ) -> None:
        self.rows = num_decodes
        self._times = times
        self._own_seconds = decode_seconds
        self._longest_chunk = longest_chunk

    @property
    def seconds(self) -> float:
        return self._times.shared(self.rows) + self._own_seconds

    def has_room(self, limit: _Limit) -> bool:
        return self.rows < limit.rows and self.seconds < limit.seconds

    def halfway_to(self, limit: _Limit) -> _Limit:
        return _Limit((self.seconds + limit.seconds) / 2, (self.rows + limit.rows) // 2)

    def take_whole(self, prompt: _Prompt, limit: _Limit) -> bool:
        """Takes nothing unless all that one step may have of the prompt fits."""
        count = min(prompt.remaining, self._longest_chunk)
        fits = self.rows + count - prompt.count <= limit.rows
        if fits := fits and self._seconds_with(prompt, count) <= limit.seconds:
            self._set(prompt, count)
        return fits

    def take_part(self, prompt: _Prompt, limit: _Limit) -> None:
        """As much as fits, and one token even if only the time is up."""
        most = min(prompt.remaining, self._longest_chunk, prompt.count + limit.rows - self.rows)
        if most > prompt.count:
            counts = range(1, most + 1)
            fitting = bisect_right(
                counts, limit.seconds, key=lambda n: self._seconds_with(prompt, n)
            )
            self._set(prompt, max(fitting, 1))

    def _seconds_with(self, prompt: _Prompt, count: int) -> float:
        shared = self._times.shared(self.rows + count - prompt.count)
        return shared + self._own_seconds + self._growth(prompt, count)

    def _set(self, prompt: _Prompt, count: int) -> None:
        self._own_seconds += self._growth(prompt, count)
        self.rows += count - prompt.count
        prompt.count = count

    def _growth(self, prompt: _Prompt, count: int) -> float:
        is_scored = prompt.sequence.request.num_scored_tokens is not None
        before = self._times.chunk(prompt.start, prompt.count, is_scored)
        return self._times.chunk(prompt.start, count, is_scored) - before


class TimeBudget(TokenBudget):
    """The budget of tokens still holds too."""

    def __init__(
        self,
        running: RunningSet,
        waiting: WaitingQueue,
        settings: SchedulerSettings,
        max_model_len: int,
        times: StepTimes,
    ) -> None:
        super().__init__(running, waiting, settings, max_model_len)
        assert settings.target_step_seconds
        self._target = settings.target_step_seconds
        self._times = times
        self._wanted: Chunks  # of the last `share`
        self._last_end = -math.inf  # of a step
        self._num_decode_steps = 0

    def share(self, wanted: Chunks) -> Chunks:
        self._wanted = slots, starts, ends = wanted
        is_prompt = ends - starts > 1
        if not is_prompt.any():
            return super().share(wanted)
        step, limit, prompts = self._begin()
        self._divide(step, limit, prompts)
        counts = np.zeros_like(starts)
        counts[np.flatnonzero(~is_prompt)[: self._tokens]] = 1
        counts[is_prompt] = [prompt.count for prompt in prompts]
        (rows,) = counts.nonzero()
        return Chunks(slots[rows], starts[rows], (starts + counts)[rows])

    def offers(self, chunks: Chunks) -> Iterator[Offer]:
        step, limit, prompts = self._begin()
        while (sequence := self._waiting.first()) is not None:
            while prompts and prompts[0].rank < sequence.rank:
                if not step.take_whole(prompts[0], limit):
                    yield from self._offers_to_pass(step, step.halfway_to(limit), prompts)
                    self._announce_next()
                    return
                del prompts[0]
            if not step.has_room(limit):
                return
            yield Offer(sequence, self._tokens - step.rows)
            if sequence.slot != NO_SLOT:
                insort(prompts, self._prompt_of(sequence), key=attrgetter("rank"))

    def spare_rows(self, chunks: Chunks) -> int:
        position = int(chunks.ends.max())
        row_seconds = self._times.chunk(position, 2) - self._times.chunk(position, 1)
        rows = max(int(self._target / row_seconds), DECODE_STEPS * len(chunks.slots))
        return min(rows, self._tokens) - len(chunks.slots)

    def encoder_seconds(self, num_stopped: int) -> float:
        """An image has what a prompt would, and shares time with prompts as another model does."""
        table, sequences = self._running.slots, self._running.sequences
        decoding = [each.slot for each in sequences if each.request.started]
        has_prompts = len(sequences) > len(decoding) + num_stopped
        if not (decoding or has_prompts or self.neighbours.any_decodes):
            return TARGETS_WITHOUT_DECODING * self._target
        decode_seconds = 0.0
        if decoding:
            decode_seconds = self._times.shared(len(decoding))
            decode_seconds += self._times.decodes(table.num_computed_tokens[decoding])
        seconds = self._target / (1 + self.neighbours.num_prefilling + has_prompts)
        return max(seconds, DECODE_STEPS * decode_seconds) - decode_seconds

    def begin_step(self, plan: SchedulerOutput) -> None:
        plan.start_time = self._times.clock()

    def end_step(self, plan: SchedulerOutput) -> None:
        start = max(plan.start_time, self._last_end)  # it may have waited behind the one before
        self._last_end = self._times.clock()
        if plan.num_drafts is not None:
            return  # their rows cost less than a prompt's
        if plan.batch.counts.max() == 1:
            self._num_decode_steps += 1
            if self._num_decode_steps % _DECODE_STEPS_A_TIMING != 1:
                return
        self._times.observe(plan.batch, self._last_end - start)

    def _begin(self) -> tuple[_Step, _Limit, list[_Prompt]]:
        """A step with its decodes, and with a token of the oldest prompt, whatever its priority."""
        decoding: list[tuple[int, int]] = []  # the position, and the length of the reply
        prompts = []
        for slot, start, end in zip(*(column.tolist() for column in self._wanted), strict=True):
            sequence = self._running.slots.sequences[slot]
            if end - start > 1:
                prompts.append(_Prompt(sequence, start, end - start))
            elif len(decoding) < self._tokens:
                decoding.append((start, end - sequence.request.prompt_len))
        positions, reply_lengths = np.array(decoding, np.int32).reshape(-1, 2).T
        step = _Step(
            self._times, len(decoding), self._times.decodes(positions), self._longest_chunk
        )
        most_rows = min(self._tokens, step.rows + self._times.trusted_rows)
        if prompts:
            oldest = min(prompts, key=lambda prompt: prompt.sequence.age)
            step.take_part(oldest, _Limit(0.0, most_rows))

        if not decoding and not self.neighbours.any_decodes:
            seconds = self._seconds_alone(prompts[0].start if prompts else 0)
        else:
            seconds = self._target / (1 + self.neighbours.num_prefilling + self.is_encoding)
            seconds *= reply_lengths.min(initial=_RAMP_TOKENS) / _RAMP_TOKENS
        return step, _Limit(max(seconds, DECODE_STEPS * step.seconds), most_rows), prompts

    def _seconds_alone(self, position: int) -> float:
        """For a step that holds up no stream. Each step more reads the weights once more."""
        shared = self._times.shared(self._tokens)
        overhead = shared + self._times.chunk(position, 1)
        largest = shared + self._times.chunk(position, self._tokens)
        efficient = 1 / (_MOST_WASTE / overhead + 1 / largest)
        return max(TARGETS_WITHOUT_DECODING * self._target, efficient)

    def _divide(self, step: _Step, limit: _Limit, prompts: list[_Prompt]) -> None:
        decode_seconds, rest = step.seconds, iter(prompts)
        leader = next((prompt for prompt in rest if not step.take_whole(prompt, limit)), None)
        if leader is None:
            return
        halfway = step.halfway_to(limit)
        for prompt in _passing(leader, list(rest)):
            if not step.take_whole(prompt, halfway):
                step.take_part(prompt, halfway)
                break
        if any(prompt.count == prompt.remaining for prompt in prompts):
            # A first token comes when the step ends. The leader adds as much as the others took.
            prompt_end = max(2 * step.seconds - decode_seconds, DECODE_STEPS * decode_seconds)
            limit = _Limit(min(limit.seconds, prompt_end), limit.rows)
        step.take_part(leader, limit)

    def _offers_to_pass(
        self, step: _Step, limit: _Limit, prompts: list[_Prompt]
    ) -> Iterator[Offer]:
        """`prompts` are the leader and those that run behind it."""
        if not self._running.slots.free:
            return
        leader, *others = prompts
        for sequence in self._waiting.foremost(_MOST_LOOKED_AT):
            if sequence.num_uncached is None:
                self._running.look_ahead(sequence)
            others.append(_Prompt(sequence, 0, sequence.num_uncached or 0))
        for prompt in _passing(leader, others):
            if not step.has_room(limit):
                return
            sequence = prompt.sequence
            if sequence in self._waiting:
                while sequence in self._waiting:
                    yield Offer(sequence, limit.rows - step.rows)
                if sequence.slot == NO_SLOT:
                    continue
                prompt = self._prompt_of(sequence)
            if not step.take_whole(prompt, limit):
                return

    def _prompt_of(self, sequence: Sequence) -> _Prompt:
        table = self._running.slots
        start = int(table.num_computed_tokens[sequence.slot])
        return _Prompt(sequence, start, table.num_behind(sequence))


def _passing(leader: _Prompt, others: list[_Prompt]) -> list[_Prompt]:
    """Sharing a step lowers the mean wait only if one is less than half as long as the other."""
    short = [
        prompt
        for prompt in others
        if 2 * prompt.remaining < leader.remaining
        and prompt.sequence.standing <= leader.sequence.standing
    ]
    return sorted(short, key=attrgetter("remaining", "rank"))
