"""What one model needs of the memory budget, and what a given room holds of its KV cache."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

from ebbtide.config.memory import CacheSettings
from ebbtide.memory.pages import PageLayout
from ebbtide.types.cache import CacheSpec, RecurrentStateSpec

# A model is loaded beside busy ones only if each is left the KV for a sequence of this length.
_WORKING_TOKENS = 1024
# A cache of a set size is divided between KV and recurrent state as for sequences of this length,
# each with this many states: its own, and a checkpoint.
_USUAL_TOKENS, _USUAL_STATES = 4096, 2
_SPARE_STATES = 4  # so that one agent keeps a checkpoint of each kind beside its running state


class ImageNeeds(NamedTuple):
    """Bytes that are borrowed from the KV cache while a large photo is encoded."""

    tower: int
    work: int


@dataclass(frozen=True)
class ModelNeeds:
    """Sizes are bytes at their worst. Tuples have an entry for each cache group."""

    name: str
    context: int
    token_budget: int
    max_chunk: int  # positions that a sequence may reserve past those it has committed
    cache: CacheSettings
    specs: tuple[CacheSpec, ...]
    layouts: tuple[PageLayout, ...]
    weights: int
    scratch: Mapping[str, int]  # by use: activations, logits, sampler, ...
    tables: int
    tokenizer: int  # stays when the weights are unloaded
    disk_cache: int = 0  # the disk tier's buffers and index, on the host; they stay too
    static_blocks: tuple[int, ...] | None = None  # set by the plan, for a cache that is not elastic
    on_host: Mapping[str, int] = field(default_factory=dict)  # by use, outside a device's budget
    draft_weights: int = 0  # a part of `weights`; a draft model's cache groups come last
    block_caps: tuple[int, ...] | None = None  # set by `only_groups`
    images: ImageNeeds | None = None
    # A pooling model has no cache groups. This is what its largest pass borrows in their place.
    longest_pass: int = 0

    @property
    def image_bytes(self) -> int:
        return sum(self.images or ())

    @cached_property
    def loaded_bytes(self) -> int:
        """What is charged while the weights are loaded, and given back when they are not."""
        return self.weights + sum(self.scratch.values()) + self.tables

    @cached_property
    def sequence_bytes(self) -> int:
        """What one sequence as long as the context takes: its pages, or its pass."""
        return self.bytes_for(self.peak_blocks(self.context)) + self.longest_pass

    @property
    def token_bytes(self) -> dict[int | None, int]:
        """What a token's KV is charged, by the window within which it is kept. None is for good."""
        by_window = Counter[int | None]()
        for spec, layout in zip(self.specs, self.layouts, strict=True):
            if not isinstance(spec, RecurrentStateSpec):
                by_window[spec.sliding_window] += layout.block_bytes // self.cache.block_size
        return by_window

    @cached_property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent state, and so of one checkpoint."""
        groups = zip(self.specs, self.layouts, strict=True)
        return sum(layout.block_bytes for spec, layout in groups if _is_state(spec))

    @cached_property
    def working_bytes(self) -> int:
        """The least KV room in which the model is worth running."""
        if self.static_blocks:
            return 0
        return self.bytes_for(self.peak_blocks(min(self.context, _WORKING_TOKENS)))

    @cached_property
    def max_blocks(self) -> tuple[int, ...] | None:
        """None where only the budget bounds the cache."""
        if self.static_blocks or self.block_caps:
            return self.static_blocks or self.block_caps
        if (num_blocks := self.cache.num_gpu_blocks_override) is not None:
            tokens = num_blocks * self.cache.block_size
            num_sequences = tokens // min(self.context, _USUAL_TOKENS)
            num_states = _SPARE_STATES + _USUAL_STATES * num_sequences
            return tuple(num_states if _is_state(spec) else num_blocks for spec in self.specs)
        if self.cache.kv_cache_memory_bytes is None:
            return None
        if self.state_bytes and self.cache.kv_cache_memory_bytes >= self.sequence_bytes:
            return self._divide_with_states(self.cache.kv_cache_memory_bytes)
        peaks = self.peak_blocks(self.context)
        one_sequence = sum(n * at.block_bytes for n, at in zip(peaks, self.layouts, strict=True))
        return tuple(self.cache.kv_cache_memory_bytes * peak // one_sequence for peak in peaks)

    @property
    def least_kv_bytes(self) -> int:
        """The room that the KV cache must be able to have."""
        return self.bytes_for(self.max_blocks) if self.max_blocks else self.sequence_bytes

    def kv_bytes_until(self, num_tokens: int) -> int:
        """What the KV cache holds at least while one sequence has that length."""
        return self.bytes_for(self.static_blocks or self.peak_blocks(num_tokens))

    def only_groups(self, groups: slice) -> Self:
        """These cache groups alone, with the sizes that they have among all of them."""
        return replace(
            self,
            specs=self.specs[groups],
            layouts=self.layouts[groups],
            static_blocks=self.static_blocks and self.static_blocks[groups],
            block_caps=self.max_blocks and self.max_blocks[groups],
        )

    def peak_blocks(self, num_tokens: int) -> tuple[int, ...]:
        block_size = self.cache.block_size
        return tuple(
            spec.peak_blocks(num_tokens, block_size, self.max_chunk) for spec in self.specs
        )

    def bytes_for(self, blocks: tuple[int, ...]) -> int:
        return sum(at.bytes_for(count) for at, count in zip(self.layouts, blocks, strict=True))

    def blocks_in(self, room: int) -> tuple[int, ...]:
        """Divides `room` among the groups as sequences of the whole context would."""
        peaks = zip(self.layouts, self.peak_blocks(self.context), strict=True)
        blocks = tuple(
            layout.blocks_in(room * layout.bytes_for(peak) // self.sequence_bytes)
            for layout, peak in peaks
        )
        if self.max_blocks and self.bytes_for(self.max_blocks) <= room:
            return self.max_blocks
        return tuple(map(min, blocks, self.max_blocks or blocks))

    def static_blocks_in(self, room: int) -> tuple[int, ...]:
        """Divides `room`, which holds one whole sequence, for good."""
        if self.state_bytes and not self.max_blocks:
            return self._divide_with_states(room)
        return self.blocks_in(room)

    def concurrency(self, room: int) -> float:
        """How many sequences of the whole context fit in `room`."""
        if not self.specs:
            return float(room >= self.longest_pass)
        pairs = zip(self.blocks_in(room), self.peak_blocks(self.context), strict=True)
        return min(blocks / peak for blocks, peak in pairs)

    def tokens_in(self, room: int) -> int:
        if len(self.specs) == 1 and not self.state_bytes:
            return self.blocks_in(room)[0] * self.cache.block_size
        return int(self.concurrency(room) * self.context)

    def states_in(self, room: int) -> int:
        """The most recurrent states and checkpoints that `room` holds, with no KV beside them."""
        group = next(index for index, spec in enumerate(self.specs) if _is_state(spec))
        most = self.layouts[group].blocks_in(room)
        return min(most, self.max_blocks[group]) if self.max_blocks else most

    def _divide_with_states(self, room: int) -> tuple[int, ...]:
        """One sequence has the whole context. If all had, there would be far too few states."""
        usual = self.peak_blocks(min(self.context, _USUAL_TOKENS))
        shares = [
            layout.block_bytes * (_USUAL_STATES if _is_state(spec) else blocks)
            for spec, layout, blocks in zip(self.specs, self.layouts, usual, strict=True)
        ]
        rest = room - self.sequence_bytes
        groups = zip(self.layouts, self.peak_blocks(self.context), shares, strict=True)
        return tuple(
            layout.blocks_in(layout.bytes_for(peak) + rest * share // sum(shares))
            for layout, peak, share in groups
        )


def _is_state(spec: CacheSpec) -> bool:
    return isinstance(spec, RecurrentStateSpec)
