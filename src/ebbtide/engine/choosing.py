"""Sizes up a model and the machine for its preset, and says what unset settings have come to."""

import logging
from dataclasses import replace
from typing import Any

from ebbtide.config.choices import Choice
from ebbtide.config.engine import EngineSettings
from ebbtide.config.parsing.checking import flag_of
from ebbtide.config.presets import Costs, Machine, Room, preset_choices
from ebbtide.config.speculation import Speculation
from ebbtide.memory.fitting import limit_in_bytes
from ebbtide.memory.gpu_plan import GpuMemory, GpuPlan
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.plan import MemoryPlan
from ebbtide.ops import Model
from ebbtide.ops.trace import count_weights
from ebbtide.platform.system import HostLimits, HostMemory
from ebbtide.types.sizes import format_bytes

logger = logging.getLogger(__name__)

# Of the memory that is left beside one whole sequence, which larger steps may take as scratch.
_SHARE_FOR_STEPS = 1 / 8


def choose_for_preset(
    settings: EngineSettings,
    model: Model,
    needs: ModelNeeds,
    machine: Machine,
    gpu: GpuMemory | None,
) -> dict[str, Choice]:
    """`needs` are the model's without a preset, for all of its context."""
    weight_bytes = needs.weights - needs.draft_weights
    costs = Costs.of(machine, weight_bytes, *count_weights(model.ops))
    choices = preset_choices(settings, needs.context, costs, _room(settings, needs, gpu))
    listed = ", ".join(f"{flag_of(name)}={choice.value}" for name, choice in choices.items())
    outcome = listed or "nothing, since the settings that it would choose are given"
    logger.info("For %s, the %s preset sets %s", needs.name, settings.scheduler.preset, outcome)
    return choices


def _room(settings: EngineSettings, needs: ModelNeeds, gpu: GpuMemory | None) -> Room:
    """A preset must not cost a model any of its context, or stop it from fitting."""
    host = HostLimits().memory()
    if gpu is None:
        limit = limit_in_bytes(settings.budget.limit, host)
        kv_bytes = MemoryPlan(
            limit, serving=True, elastic=True, num_threads=1, models=(needs,)
        ).kv_bytes
    else:
        limit = limit_in_bytes(settings.budget.limit, HostMemory(gpu.total, gpu.available))
        kv_bytes = min(limit, gpu.available) - gpu.runtime - needs.loaded_bytes
    # A sliding window holds a step's tokens beyond its own.
    in_windows = replace(needs, max_chunk=2 * needs.max_chunk).sequence_bytes - needs.sequence_bytes
    of_a_step = sum(needs.scratch.values()) + needs.tables + in_windows
    growth = _SHARE_FOR_STEPS * (kv_bytes - needs.least_kv_bytes) / of_a_step
    if host_tables := needs.on_host.get("sequence_tables"):
        host_limit = limit_in_bytes(settings.budget.host_memory_limit, host)
        spare = host_limit - GpuPlan.host_runtime - sum(needs.on_host.values())
        growth = min(growth, _SHARE_FOR_STEPS * spare / host_tables)
    if needs.max_blocks and in_windows:
        growth = 0  # a cache of a set size has no room for more
    return Room(needs.tokens_in(max(kv_bytes, 0)), 1 + max(growth, 0))


def derived_choices(
    settings: EngineSettings,
    needs: ModelNeeds,
    whole_context: int,
    num_threads: int,
    gpu: GpuMemory | None,
) -> dict[str, Choice]:
    """For settings whose default is no value but a rule. `settings` has the backend's defaults."""
    on_gpu = "" if gpu is None else f"for a GPU of {format_bytes(gpu.total)}"
    found: dict[str, tuple[Any, str]] = {
        "max_model_len": (needs.context, "the model's whole context"),
        "max_num_batched_tokens": (
            needs.token_budget,
            on_gpu or "long enough for prompts to run at full speed on a CPU",
        ),
    }
    if needs.context < whole_context:
        reason = f"as much of the model's context of {whole_context:,} as fits in memory"
        found["max_model_len"] = (needs.context, reason)
    if not settings.scheduler.enable_chunked_prefill:
        reason = "without chunked prefill a step must hold a whole context"
        found["max_num_batched_tokens"] = (needs.token_budget, reason)
    if gpu is None:
        found["num_threads"] = (num_threads, "one for each physical core that may be used")
    else:
        found["max_num_seqs"] = (settings.scheduler.max_num_seqs, on_gpu)
    found = {name: each for name, each in found.items() if not settings.was_set(name)}

    # These have a value that asks for their rule, which the user may have given.
    if not settings.model.served_model_name:
        found["served_model_name"] = (settings.names, "the model's name as it was given")
    if settings.device.device == "auto":
        found["device"] = ("cpu", "no GPU can be used") if gpu is None else ("cuda", gpu.name)
    if settings.model.dtype != "bfloat16" and (gpu is None or settings.model.dtype == "auto"):
        found["dtype"] = ("bfloat16", "models run in it, whatever they are stored in")
    if settings.speculation.is_default and (speculation := settings.speculation.chosen()):
        reason = "n-gram drafts need no second model, and shrink to nothing where they do not pay"
        found["speculative_config"] = (_ngram_config(speculation), reason)
    return {name: Choice(value, "derived", reason) for name, (value, reason) in found.items()}


def _ngram_config(speculation: Speculation) -> dict[str, Any]:
    return {
        "method": speculation.method,
        "num_speculative_tokens": speculation.max_draft,
        "prompt_lookup_min": speculation.shortest_ngram,
        "prompt_lookup_max": speculation.longest_ngram,
        "adaptive": speculation.adaptive,
    }
