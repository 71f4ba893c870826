"""Rank 0's runner, with the other ranks' following it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from ebbtide.backends.interface import StepShape
from ebbtide.distributed.group import RankGroup
from ebbtide.distributed.member import Member
from ebbtide.distributed.messages import RankCall
from ebbtide.distributed.steps import StepWriter
from ebbtide.memory.pages import Ledger
from ebbtide.ops import Model, ModelRunner, OverlappingRunner
from ebbtide.types.arrays import BoolArray, Float32Array
from ebbtide.types.step import ModelRunnerOutput, Span, StepBatch, StepInterrupted, TokenMasks
from ebbtide.weights.content import current_stamps, known_digests

Result = TypeVar("Result")


class ParallelRunner:
    """An `ops.ModelRunner`. It can be sized before `attach`, and nothing else.

    Only rank 0 samples, so the others hear nothing of samplers and grammars.
    """

    def __init__(
        self,
        number: int,
        own: ModelRunner,
        whole: Model,
        shape: StepShape,
        member: Member,
        is_interrupted: Callable[[], bool],
    ) -> None:
        self.number = number
        self.own = own
        self.shape = shape
        self.others_scratch = 0  # the most that another rank needs, once they have loaded
        self._whole = whole
        self._member = member
        self._placement = member.placement
        self._is_interrupted = is_interrupted
        self._writer = StepWriter(number, shape)
        self._group: RankGroup
        self._ledger: Ledger

    @property
    def overlaps(self) -> bool:
        return self.own.overlaps

    def identity(self) -> str:
        return self._member.identity(self._whole)

    def attach(self, group: RankGroup, ledger: Ledger) -> None:
        self._group, self._ledger = group, ledger
        self._writer.start_over()

    def submit(self, batch: StepBatch) -> None:
        self._step(batch, self.own.submit)

    def sample(self, masks: TokenMasks | None) -> None:
        with self._group.in_step(), self._placement.bound():
            cast(OverlappingRunner, self.own).sample(masks)

    def collect(self) -> ModelRunnerOutput:
        with self._group.in_step():
            return self.own.collect()

    def logits_of(self, batch: StepBatch) -> Float32Array:
        """Runs a step on the CPU, and returns its [output rows, vocabulary] logits."""
        own: Any = self.own
        logits: Float32Array = self._step(batch, own.logits_of)
        return logits

    def load_weights(self) -> None:
        spare_bytes = max(self._ledger.limit - self._ledger.used, 0)
        stamps = current_stamps(self._whole.weight_files).values()
        digests = [known_digests.get(stamp) if stamp else None for stamp in stamps]
        call = RankCall("load_weights", (self.number, spare_bytes, digests))
        if self._member.backend.hardware.has_trial_run:
            answers = self._group.ask(call, self._load_own, in_step=True)
        else:
            answers = self._group.ask_aside(call, self._load_own)
        self.others_scratch = max(answers)

    def unload_weights(self) -> None:
        self._group.tell(RankCall("unload_weights", runner=self.number))
        self.own.unload_weights()

    def release_scratch(self) -> None:
        self._group.tell(RankCall("release_scratch", runner=self.number))
        self._writer.start_over()
        self.own.release_scratch()

    def forget_samplers(self, slots: Sequence[int]) -> None:
        self.own.forget_samplers(slots)

    def set_known_tokens(self, known: BoolArray) -> None:
        self.own.set_known_tokens(known)

    def start_profile(self) -> None:
        self.own.start_profile()

    def stop_profile(self) -> Iterable[Span]:
        return self.own.stop_profile()

    def _step(self, batch: StepBatch, run: Callable[[StepBatch], Result]) -> Result:
        if self._is_interrupted():
            raise StepInterrupted
        with self._group.in_step(), self._placement.bound():
            self._group.tell(self._writer.write(batch))
            return run(batch)

    def _load_own(self) -> None:
        with self._placement.bound():
            self.own.load_weights()
