"""A model's KV cache on a GPU: an address range for each layer, and pools of pages in them."""

from collections.abc import Sequence

from ebbtide._blocks import MAX_BLOCKS, CudaContext, DeviceBacking
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger, PageLayout, PagePool
from ebbtide.types.cache import CacheSpec, RecurrentStateSpec
from ebbtide.types.errors import SettingsError

# Mapping a page takes three calls for each layer, so the background thread keeps pages ready for
# this many full steps, but for no more than this share of the limit.
_RESERVE_STEPS = 2
_MOST_RESERVE_SHARE = 0.05
_STATES_IN_STEP = 2  # a new sequence's own, and a checkpoint
# One call maps a layer's part of a page, whatever its size. So a page has up to this many times the
# fewest granules, until it has so many tokens, or so large a share of the memory.
_LONGEST_RUN = 4
_PAGE_TOKENS = 2048
_MOST_PAGE_SHARE = 1 / 256


def num_ranges(spec: CacheSpec) -> int:
    """One layer of a recurrent state fills granules by itself, so its layers share a range."""
    return 1 if isinstance(spec, RecurrentStateSpec) else spec.num_layers


def page_layouts(
    specs: Sequence[CacheSpec],
    layer_block_bytes: Sequence[int],
    granularity: int,
    block_size: int,
    memory_bytes: int,
) -> tuple[PageLayout, ...]:
    """A page is the same whole granules of every layer's range. `memory_bytes` bounds the cache."""
    layouts = []
    for spec, block_bytes in zip(specs, layer_block_bytes, strict=True):
        piece, layers = PageLayout.for_blocks(block_bytes, granularity), num_ranges(spec)
        run = 1
        if not isinstance(spec, RecurrentStateSpec):
            by_share = int(_MOST_PAGE_SHARE * memory_bytes) // (layers * piece.page_bytes)
            by_tokens = _PAGE_TOKENS // (piece.blocks_per_page * block_size)
            run = max(min(_LONGEST_RUN, by_share, by_tokens), 1)
        page_bytes = run * piece.page_bytes
        layouts.append(
            PageLayout(layers * block_bytes, page_bytes // block_bytes, layers * page_bytes)
        )
    return tuple(layouts)


def open_pools(
    context: CudaContext, needs: ModelNeeds, ledger: Ledger, device_bytes: int
) -> tuple[list[PagePool], list[DeviceBacking]]:
    """The pools are asleep, so that a static one takes nothing before the model is measured."""
    pools, backings = [], []
    for group, (spec, layout) in enumerate(zip(needs.specs, needs.layouts, strict=True)):
        # The limit can be raised while serving, so there are addresses for the whole GPU.
        max_blocks = needs.max_blocks[group] if needs.max_blocks else layout.blocks_in(device_bytes)
        max_blocks = min(max_blocks, MAX_BLOCKS // 2)
        step_bytes = layout.bytes_for(needs.token_budget // needs.cache.block_size + 1)
        if isinstance(spec, RecurrentStateSpec):
            step_bytes = layout.bytes_for(_STATES_IN_STEP)
        backings.append(_reserve(context, num_ranges(spec), layout, max_blocks))
        pool = PagePool(
            ledger,
            layout,
            max_blocks=max_blocks,
            elastic=needs.static_blocks is None,
            ttl=needs.cache.prefix_cache_ttl or None,
            reserve_bytes=min(_RESERVE_STEPS * step_bytes, int(_MOST_RESERVE_SHARE * ledger.limit)),
            backing=backings[-1],
            asleep=True,
            slow_to_back=True,
        )
        pools.append(pool)
    return pools, backings


def _reserve(
    context: CudaContext, num_layers: int, layout: PageLayout, max_blocks: int
) -> DeviceBacking:
    try:
        return DeviceBacking(
            context,
            num_layers=num_layers,
            num_pages=1 + layout.bytes_for(max_blocks) // layout.page_bytes,
            blocks_per_page=layout.blocks_per_page,
            block_bytes=layout.block_bytes // num_layers,
            piece_bytes=layout.page_bytes // num_layers,
        )
    except RuntimeError as error:
        raise SettingsError(
            f"the KV cache cannot be set up: {error}. See nvidia-smi for what else is using the "
            "GPU, and raise `ulimit -v` if it is set."
        ) from None
