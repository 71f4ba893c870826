"""How many draft tokens were accepted during a benchmark, under vLLM's keys and labels."""

from collections.abc import Mapping
from typing import Any

from ebbtide.bench.report.text import labelled
from ebbtide.bench.serve.scrape import Scrape
from ebbtide.metrics.names import ACCEPTED_BY_POSITION
from ebbtide.types.drafts import DraftCounts
from ebbtide.types.metrics import Counter, Metric, Vector

_DRAFTS = "vllm:spec_decode_num_drafts"
_DRAFT_TOKENS = "vllm:spec_decode_num_draft_tokens"
_LABELS = {
    "spec_decode_acceptance_rate": "Acceptance rate (%)",
    "spec_decode_acceptance_length": "Acceptance length",
    "spec_decode_num_drafts": "Drafts",
    "spec_decode_draft_tokens": "Draft tokens",
    "spec_decode_accepted_tokens": "Accepted tokens",
}


def from_metrics(metrics: list[Metric]) -> DraftCounts:
    counters = {each.name: each.value for each in metrics if isinstance(each, Counter)}
    vectors = {each.name: each.values for each in metrics if isinstance(each, Vector)}
    return DraftCounts(counters[_DRAFTS], counters[_DRAFT_TOKENS], vectors[ACCEPTED_BY_POSITION])


def from_scrape(scrape: Scrape) -> DraftCounts:
    """Of all the server's models together."""
    accepted: list[int] = []
    while count := scrape.total(f"{ACCEPTED_BY_POSITION}_total", position=str(len(accepted))):
        accepted.append(int(count))
    totals = (int(scrape.total(f"{name}_total")) for name in (_DRAFTS, _DRAFT_TOKENS))
    return DraftCounts(next(totals), next(totals), accepted)


def figures(before: DraftCounts, after: DraftCounts) -> dict[str, Any]:
    """Empty if nothing was drafted in between."""
    num_drafts = after.num_drafts - before.num_drafts
    num_tokens = after.num_draft_tokens - before.num_draft_tokens
    if num_drafts <= 0 or num_tokens <= 0:
        return {}
    earlier = dict(enumerate(before.accepted_by_position))
    accepted = [count - earlier.get(at, 0) for at, count in enumerate(after.accepted_by_position)]
    return {
        "spec_decode_acceptance_rate": 100 * sum(accepted) / num_tokens,
        "spec_decode_acceptance_length": 1 + sum(accepted) / num_drafts,
        "spec_decode_num_drafts": num_drafts,
        "spec_decode_draft_tokens": num_tokens,
        "spec_decode_accepted_tokens": sum(accepted),
        "spec_decode_per_position_acceptance_rates": [count / num_drafts for count in accepted],
    }


def print_report(result: Mapping[str, Any]) -> None:
    if "spec_decode_num_drafts" in result:
        lines = labelled({label: result[key] for key, label in _LABELS.items()})
        print("\nSpeculative decoding", *lines, sep="\n")
