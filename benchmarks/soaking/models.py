"""The soak's models. Between them they have each way of storing, drafting and preempting."""

from pathlib import Path
from typing import Any

from tests.adapters import write_adapter
from tests.vision_checkpoints import save_vision_family

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CONTEXT = 640


def model_entries(first: str, second: str, folder: Path) -> list[dict[str, Any]]:
    """Their KV caches overflow. The adapter and the hybrid are random, and are made in `folder`."""
    common = {
        "max_model_len": CONTEXT,
        "max_num_batched_tokens": 128,
        "scheduling_policy": "priority",
    }
    cramped = common | {"num_gpu_blocks_override": CONTEXT // 16 + 8}
    swapping = {"preemption_mode": "swap", "swap_space": 0.25}
    adapter = write_adapter(folder / "adapter", first)
    adapted = {"enable_lora": True, "lora_modules": [f"adapter={adapter}"]}
    small_formats = {"quantization": "int4", "kv_cache_dtype": "int8"}
    drafted = {"speculative_config": {"model": first}}
    text = {"max_position_embeddings": CONTEXT}
    hybrid = save_vision_family(folder / "hybrid", "qwen3_5", text=text)
    entries = {
        "first": cramped | swapping | adapted | {"model": first},
        "second": cramped | small_formats | drafted | {"model": second},
        "hybrid": common | {"model": str(hybrid), "prefix_cache_ttl": 2},
        "embedder": {"model": EMBEDDER},
        "reranker": {"model": RERANKER, "quantization": "int8"},
    }
    return [entry | {"served_model_name": name} for name, entry in entries.items()]
