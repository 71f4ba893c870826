"""The KV cache as models, the block manager and backends all see it."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Protocol, Self, TypeAlias

import msgspec

from ebbtide.types.arrays import ByteArray, Int32Array
from ebbtide.types.dtype import Dtype

KvDtype: TypeAlias = Literal[Dtype, "int8", "fp8"]  # int8 is the CPU's, and fp8 a GPU's


@dataclass(frozen=True)
class _AttentionSpec:
    """Layers that store a key and a value for each token and KV head."""

    num_layers: int
    num_kv_heads: int
    head_size: int
    dtype: KvDtype = field(default="bfloat16", kw_only=True)

    @property
    def element_bytes(self) -> int:
        return 1 if self.dtype in ("int8", "fp8") else 2

    @property
    def token_bytes(self) -> int:
        """In one layer. With int8, each key and value also has a 16-bit scale."""
        scale_bytes = 2 if self.dtype == "int8" else 0
        return 2 * self.num_kv_heads * (self.head_size * self.element_bytes + scale_bytes)

    def sharded(self, num_ranks: int) -> Self:
        """With fewer KV heads than ranks, neighbouring ranks store the same one."""
        return replace(self, num_kv_heads=max(self.num_kv_heads // num_ranks, 1))


@dataclass(frozen=True)
class FullAttentionSpec(_AttentionSpec):
    """Keeps every position."""

    sliding_window: ClassVar[None] = None

    def peak_blocks(self, num_tokens: int, block_size: int, max_chunk: int) -> int:
        """The most blocks that one sequence holds at once on its way to `num_tokens` positions."""
        return -(-num_tokens // block_size)


@dataclass(frozen=True)
class LatentAttentionSpec(FullAttentionSpec):
    """Its one KV head is a latent of `head_size`, which serves as both key and value.

    Every rank of a split model stores all of it.
    """

    rope_size: int  # elements that the key has besides

    @property
    def token_bytes(self) -> int:
        """In one layer. With int8, each of the two parts also has a 16-bit scale."""
        scale_bytes = 4 if self.dtype == "int8" else 0
        return (self.head_size + self.rope_size) * self.element_bytes + scale_bytes


@dataclass(frozen=True)
class SlidingWindowSpec(_AttentionSpec):
    """Position p attends to (p - sliding_window, p]. Earlier blocks are given back."""

    sliding_window: int

    def peak_blocks(self, num_tokens: int, block_size: int, max_chunk: int) -> int:
        """`max_chunk` is the most positions that are reserved past the committed ones."""
        span = self.sliding_window - 1 + max_chunk
        # The span need not start on a block's first position.
        return min(-(-num_tokens // block_size), -(-span // block_size) + 1)


@dataclass(frozen=True)
class RecurrentStateSpec:
    """Layers that sum up all earlier tokens in a state of a fixed size.

    One block is one sequence's state for all of them, or a checkpoint of it. A model has at most
    one such group. It has no block table: `StateRows` names each step's blocks.
    """

    num_layers: int
    state_bytes: int  # of one layer; a multiple of 64, as is the next
    draft_row_bytes: int  # what one layer logs of a draft token, to apply it once it is accepted
    max_drafts: int = 0  # the engine sets it in a model's `cache_specs`, and not in its ops
    # Also the engine's. For an MTP head, a block ends with the model's last hidden row, and one for
    # each draft token.
    hidden_row_bytes: int = 0

    sliding_window: ClassVar[None] = None

    @property
    def layer_bytes(self) -> int:
        return self.state_bytes + self.max_drafts * self.draft_row_bytes

    @property
    def block_bytes(self) -> int:
        return self.num_layers * self.layer_bytes + (1 + self.max_drafts) * self.hidden_row_bytes

    def peak_blocks(self, num_tokens: int, block_size: int, max_chunk: int) -> int:
        return 1


KvSpec: TypeAlias = FullAttentionSpec | SlidingWindowSpec
# A cache group: layers that keep the same positions, and so share their blocks.
CacheSpec: TypeAlias = KvSpec | RecurrentStateSpec


def attention_spec(
    num_layers: int,
    num_kv_heads: int,
    head_size: int,
    sliding_window: int | None = None,
    dtype: KvDtype = "bfloat16",
) -> KvSpec:
    if sliding_window is None:
        return FullAttentionSpec(num_layers, num_kv_heads, head_size, dtype=dtype)
    return SlidingWindowSpec(num_layers, num_kv_heads, head_size, sliding_window, dtype=dtype)


@dataclass(frozen=True, slots=True)
class BlockRegion:
    """Where a cache group's blocks lie in host memory.

    Block b starts at byte (b // blocks_per_page) * page_bytes + (b % blocks_per_page) * its size.
    """

    memory: ByteArray
    page_bytes: int
    blocks_per_page: int


class DiskStats(msgspec.Struct, frozen=True, gc=False):
    """Of the prefix cache's disk tier. With several ranks, they are rank 0's."""

    stored_bytes: int
    written_bytes: int
    read_bytes: int
    read_seconds: float
    write_failures: int
    read_failures: int
    problem: str  # of the last write that failed
    is_kept: bool  # in a folder, beyond the end of the process


class BlockStore(Protocol):
    """Moves the bytes of blocks for the block manager, which knows only their ids.

    Each call takes effect after the steps already submitted, and before the next.
    """

    def copy(self, group: int, sources: Int32Array, targets: Int32Array) -> None: ...

    def swap_out(self, group: int, blocks: Int32Array) -> Int32Array | None:
        """Saves the blocks and returns their places in swap, or None if there is no room."""

    def swap_in(self, group: int, places: Int32Array, blocks: Int32Array) -> None:
        """Fills `blocks` from swap. The places stay taken until `drop`. May raise OSError."""

    def drop(self, group: int, places: Int32Array) -> None: ...
