"""What a host reports about its models and its memory. Sizes are bytes."""

import msgspec

from ebbtide.metrics.engine import EngineStats, Histogram


class AdapterStats(msgspec.Struct, frozen=True, gc=False):
    num_loaded: int
    num_loads: int
    resident_bytes: int


class ModelStats(msgspec.Struct):
    engine: EngineStats
    loaded: bool
    num_loads: int
    last_load_seconds: float
    memory: dict[str, int]  # charged now, by use: weights, scratch, tables
    kv_pages: dict[str, int]  # by page state: unbacked, spare, live, cached, releasing
    block_size: int
    num_blocks: int  # that the model could hold alone under the present limit
    failure: str | None = None  # why it cannot answer now
    text_version: int = 0  # rises when new files need another tokenizer, or have other limits
    adapters: AdapterStats | None = None
    loading: bool = False


class CoreStats(msgspec.Struct):
    limit: int
    charged: int  # everything, the KV cache included
    # Charged to no one model, by use: runtime, tokenizers, http, requests, swap.
    shared_memory: dict[str, int]
    sleeping: bool
    gc_pauses: Histogram  # seconds
    models: dict[str, ModelStats]
    device: str = "cpu"  # whose memory `limit` and `charged` are of
