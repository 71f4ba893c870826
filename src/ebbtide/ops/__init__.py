"""The seam between models and backends: a model is a list of ops, and a runner executes it.

A model only describes its weights. A backend reads them in its own layout when it is told to load,
so a model can be sized, unloaded and loaded again without being rebuilt.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

from ebbtide.ops.trace import HiddenInput, Op, fits_float16
from ebbtide.ops.vision import Vision
from ebbtide.types.arrays import BoolArray
from ebbtide.types.cache import CacheSpec, KvSpec, RecurrentStateSpec
from ebbtide.types.dtype import Dtype
from ebbtide.types.sizes import round_up
from ebbtide.types.step import ModelRunnerOutput, Span, StepBatch, TokenMasks


@dataclass(frozen=True, eq=False)
class Model:
    """All that the engine and the backends know of an architecture."""

    ops: Sequence[Op]  # one forward pass, in order
    cache_specs: Sequence[CacheSpec]  # one for each cache group; a recurrent one comes last
    vocab_size: int
    max_position_embeddings: int  # at least `max_model_len`, where the user set that
    weight_files: Sequence[Path] = ()  # empty if the weights are random, or were not located
    # The pass of a multi-token prediction head, if it is to draft. It shares the embeddings, the
    # output head and the cache groups. Its row at a position takes the token there and, as its
    # `HiddenInput`, the `HiddenOutput` of the position before, and guesses the next token.
    mtp_ops: Sequence[Op] = ()
    dtype: Dtype = "bfloat16"
    vision: Vision | None = None
    why_no_vision: str = "it is a text model"  # ends "MODEL takes no images: ", for the user

    @property
    def kv_specs(self) -> list[KvSpec]:
        return [spec for spec in self.cache_specs if not isinstance(spec, RecurrentStateSpec)]

    @property
    def has_float16(self) -> bool:
        """In its weights or in its KV cache."""
        return "float16" in (self.dtype, *(spec.dtype for spec in self.kv_specs))

    @property
    def fits_float16(self) -> bool:
        return fits_float16(self.ops)

    @property
    def hidden_width(self) -> int:
        """Of the float32 rows that its MTP head takes, or 0."""
        return next((op.width for op in self.mtp_ops if isinstance(op, HiddenInput)), 0)

    def with_max_drafts(self, max_drafts: int) -> Self:
        """The model whose recurrent state, if it has one, can take back that many draft tokens."""
        sizes = {"max_drafts": max_drafts, "hidden_row_bytes": round_up(4 * self.hidden_width, 64)}
        specs = tuple(
            replace(spec, **sizes) if isinstance(spec, RecurrentStateSpec) else spec
            for spec in self.cache_specs
        )
        return replace(self, cache_specs=specs)


class ModelRunner(Protocol):
    """Runs a model and its sampler. Results are collected in the order of submission."""

    @property
    def overlaps(self) -> bool:
        """Whether a step may be submitted while one other has not been collected.

        If so, it is also an `OverlappingRunner`.
        """

    def submit(self, batch: StepBatch) -> None: ...

    def collect(self) -> ModelRunnerOutput: ...

    def load_weights(self) -> None: ...

    def unload_weights(self) -> None:
        """Gives the weights' memory back. No step may run until `load_weights`."""

    def release_scratch(self) -> None:
        """Gives back the memory that only a running step needs. The next step takes it again."""

    def forget_samplers(self, slots: Sequence[int]) -> None:
        """Gives back what these slots' samplers hold. Each must get a new one before it draws."""

    def set_known_tokens(self, known: BoolArray) -> None:
        """Ids that are false here, or past its end, are never drawn nor listed among the best."""

    def start_profile(self) -> None: ...

    def stop_profile(self) -> Iterable[Span]:
        """Returns a span for each op that ran since `start_profile`, named by its kind."""


class OverlappingRunner(ModelRunner, Protocol):
    def sample(self, masks: TokenMasks | None) -> None:
        """Ends the submission of a batch whose `masks_follow`. Its forward pass is under way, and
        the step before it has been collected. Collecting it without this call only drops it."""
