"""What is measured, in the order of its worth, and what the figures come to."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.gpu.models import CONFIGS, Sizes
from benchmarks.gpu.serving import Client, measure_server

VLLM_REQUESTS_PER_SECOND = 48.5  # Llama-3.1-8B on an H100
_COMPARED = ("duration", "mean_ttft_ms", "mean_tpot_ms")
_MOST_OVER_STATIC = 1.02

Stage = Callable[[Sizes, str], Iterator[tuple[str, Any]]]


def _served(name: str, phases: list[Any], *, share: int = 1, **settings: Any) -> Stage:
    """It gets one in `share` of the requests."""

    def run(sizes: Sizes, device: str) -> Iterator[tuple[str, Any]]:
        fewer = replace(sizes, requests=max(sizes.requests // share, 2))
        return measure_server(name, fewer, device, phases, **settings)

    return run


def _kernels(name: str, sizes: Sizes, device: str) -> Iterator[tuple[str, Any]]:
    from benchmarks.gpu.kernels import measure_kernels  # it imports torch

    return measure_kernels(name, sizes, device)


# Elastic and static begin alike, so that they draw the same requests.
_BOTH = [Client.bursts, Client.all_at_once]
_FEATURES = [Client.worst_sampler, Client.short_turns, Client.same_answer]
STAGES: dict[str, Stage] = {
    "llama": _served("llama", [*_BOTH, *_FEATURES, Client.drafts, Client.grammar]),
    "hybrid": _served("hybrid", [Client.all_at_once, *_FEATURES, Client.drafts], share=4),
    "fp8": _served("fp8", [Client.all_at_once, *_FEATURES], share=4),
    "llama-static": _served("llama", _BOTH, elastic_kv=False),
    **{f"{name}-kernels": partial(_kernels, name) for name in CONFIGS},
}


def failures(stages: dict[str, dict[str, Any]]) -> list[str]:
    found = []
    for stage, phases in stages.items():
        for phase, figures in phases.items():
            if phase == "error":
                found.append(f"{stage}: {figures}")
                continue
            checks = figures.get("checks", {})
            found += [
                f"{stage}, {phase}: not true that {name}" for name in checks if not checks[name]
            ]
    return found


def targets(stages: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Speeds vary from run to run, so missing one of these fails nothing."""
    elastic, static = stages.get("llama", {}), stages.get("llama-static", {})
    found: dict[str, Any] = {}
    if "all_at_once" in elastic:
        found["requests_per_second"] = rate = elastic["all_at_once"]["request_throughput"]
        found["share_of_vllm_on_an_h100"] = rate / VLLM_REQUESTS_PER_SECOND
    ratios = {
        f"{phase} {name}": elastic[phase][name] / static[phase][name]
        for phase in ("bursts", "all_at_once")
        for name in _COMPARED
        if all(each.get(phase, {}).get(name) for each in (elastic, static))
    }
    if ratios:
        found["elastic_over_static"] = ratios
        found["elastic_within_2_percent"] = max(ratios.values()) <= _MOST_OVER_STATIC
    return found
