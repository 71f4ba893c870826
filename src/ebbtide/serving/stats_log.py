"""Logs a line of statistics for each busy model, every ten seconds."""

import asyncio
import logging
import time
import weakref
from collections.abc import MutableMapping
from typing import NamedTuple, Self

from ebbtide.metrics.engine import EngineStats
from ebbtide.serving.async_llm import AsyncLLM
from ebbtide.serving.models import ServedModel

INTERVAL_SECONDS = 10.0
_MOST_PROMPTS_LISTED = 4

logger = logging.getLogger(__name__)


class _Totals(NamedTuple):
    prompt_tokens: int = 0
    generation_tokens: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0

    @classmethod
    def of(cls, engine: EngineStats) -> Self:
        drafts = engine.drafts
        return cls(
            engine.prompt_tokens,
            engine.generation_tokens,
            drafts.num_drafts,
            drafts.num_draft_tokens,
            drafts.num_accepted_tokens,
        )

    def since(self, earlier: "_Totals") -> "_Totals":
        return _Totals(*(now - then for now, then in zip(self, earlier, strict=True)))


async def log_stats_forever(async_llm: AsyncLLM) -> None:
    # Weak, or a removed model's tokenizer would outlast its charge.
    totals: MutableMapping[ServedModel, _Totals] = weakref.WeakKeyDictionary()
    last_time = time.monotonic()
    while True:
        await asyncio.sleep(INTERVAL_SECONDS)
        now = time.monotonic()
        _log_models(async_llm, totals, now - last_time)
        last_time = now


def _log_models(
    async_llm: AsyncLLM, totals: MutableMapping[ServedModel, _Totals], seconds: float
) -> None:
    for name, model in async_llm.models.items():
        engine = async_llm.client.stats.models[name].engine
        earlier, totals[model] = totals.get(model, _Totals()), _Totals.of(engine)
        recent = totals[model].since(earlier)
        if model.num_open_requests or any(recent):
            _log_line(model, engine, recent, seconds)
            if engine.prompts:
                _log_prompts(model, engine)
        if recent.draft_tokens:
            _log_drafts(model, recent)


def _log_line(model: ServedModel, engine: EngineStats, recent: _Totals, seconds: float) -> None:
    """Under vLLM's labels, which scripts look for."""
    logger.info(
        "%s: Avg prompt throughput: %.1f tokens/s, Avg generation throughput: %.1f tokens/s, "
        "Running: %d reqs, Waiting: %d reqs, Preemptions: %d, KV cache usage: %.1f%%, "
        "Prefix cache hit rate: %.1f%%",
        model.name,
        recent.prompt_tokens / seconds,
        recent.generation_tokens / seconds,
        *model.running_and_waiting(engine),
        engine.num_preemptions,
        100 * engine.kv_cache_usage,
        100 * engine.prefix_cache_hits / max(engine.prefix_cache_queries, 1),
    )


def _log_prompts(model: ServedModel, engine: EngineStats) -> None:
    listed = [
        f"{each.num_computed_tokens:,} of {each.num_tokens:,} tokens "
        f"({100 * each.num_computed_tokens // each.num_tokens}%)"
        for each in engine.prompts[:_MOST_PROMPTS_LISTED]
    ]
    if others := len(engine.prompts) - len(listed):
        listed.append(f"{others:,} more")
    logger.info("%s: Prompts in progress: %s", model.name, "; ".join(listed))


def _log_drafts(model: ServedModel, recent: _Totals) -> None:
    logger.info(
        "%s: SpecDecoding metrics: Mean acceptance length: %.2f, Accepted: %d tokens, "
        "Drafted: %d tokens, Avg Draft acceptance rate: %.1f%%",
        model.name,
        1 + recent.accepted_tokens / recent.drafts,
        recent.accepted_tokens,
        recent.draft_tokens,
        100 * recent.accepted_tokens / recent.draft_tokens,
    )
