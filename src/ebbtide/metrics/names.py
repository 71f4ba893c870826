"""Names an engine's counts as vLLM does, for a server's /metrics and for `LLM.get_metrics`."""

from ebbtide.metrics.engine import EngineStats
from ebbtide.types.metrics import Counter, Gauge, Metric, Vector

ACCEPTED_BY_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos"


def counters(stats: EngineStats) -> list[tuple[str, str, int]]:
    """The name, the help text and the value of each."""
    drafts, images = stats.drafts, stats.images
    of_images = images and [
        ("vllm:mm_cache_queries", "Images outside a cached prefix.", images.num_queries),
        ("vllm:mm_cache_hits", "Those whose encoding was cached.", images.num_hits),
        ("ebbtide:images_encoded", "Images that the vision tower encoded.", images.num_encoded),
    ]
    return [
        ("vllm:prompt_tokens", "Prompt tokens, cached or not.", stats.prompt_tokens),
        ("vllm:generation_tokens", "Tokens generated.", stats.generation_tokens),
        ("vllm:prefix_cache_queries", "Tokens looked up.", stats.prefix_cache_queries),
        ("vllm:prefix_cache_hits", "Tokens found cached.", stats.prefix_cache_hits),
        ("vllm:num_preemptions", "Preemptions.", stats.num_preemptions),
        ("vllm:spec_decode_num_drafts", "Drafts that a step checked.", drafts.num_drafts),
        ("vllm:spec_decode_num_draft_tokens", "Tokens in drafts.", drafts.num_draft_tokens),
        ("vllm:spec_decode_num_accepted_tokens", "Those accepted.", drafts.num_accepted_tokens),
        *(of_images or ()),
    ]


def snapshot(model_name: str, stats: EngineStats) -> list[Metric]:
    labels = {"model_name": model_name, "engine": "0"}
    return [
        Gauge("vllm:num_requests_running", labels, stats.num_running),
        Gauge("vllm:num_requests_waiting", labels, stats.num_waiting),
        Gauge("vllm:kv_cache_usage_perc", labels, stats.kv_cache_usage),
        *(Counter(name, labels, value) for name, _, value in counters(stats)),
        Vector(ACCEPTED_BY_POSITION, labels, stats.drafts.accepted_by_position),
    ]
