"""Sets two groups of saved results side by side: what changed, and what else differs."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from ebbtide.bench.report.figures import Figure, Rule, figures_of
from ebbtide.bench.report.saved import SavedResult, read_results
from ebbtide.bench.report.significance import Estimate, beyond_noise, chance_of_rise, estimate
from ebbtide.types.errors import SettingsError

MAX_FIGURES = 10_000
_FEWEST_SEPARATE_RESULTS = 3  # whose differences say more of the noise than their repeats do
_DEEPEST_FACT = 6
_WORKLOAD_KEYS = """
    num_requests total_num_tokens input_len output_len batch_size n use_beam_search context
    sample num_prompts request_rate burstiness max_concurrency backend text_bytes window workload
""".split()  # noqa: SIM905
_SETUP_KEYS = """
    ebbtide_version model_id model reference_model_id tokenizer_id quantization kv_cache_dtype
    hf_overrides instruction_set num_threads text settings server arguments machine
""".split()  # noqa: SIM905
# These say where a result went, or repeat a key above.
_IDLE_ARGUMENTS = """
    result_dir result_filename save_result save_detailed append_result label plot disable_tqdm
    repeats num_prompts request_rate burstiness max_concurrency backend
""".split()  # noqa: SIM905
_WORKLOAD_ARGUMENTS = ("dataset_", "random_", "input_len", "output_len", "workload", "system_")

Verdict = Literal["worse", "better", "unclear", "same"]
Key = tuple[str, str]  # a figure's part and name


@dataclass(frozen=True)
class Side:
    path: Path
    kind: str
    figures: Mapping[Key, Figure]
    facts: Mapping[str, str]  # as JSON, by dotted name; several values are joined

    @classmethod
    def read(cls, path: Path) -> Self:
        results = read_results(path)
        first = results[0]
        found: dict[Key, list[Figure]] = {}
        for result in results:
            if result.kind != first.kind:
                raise result.error(f"it is of {result.kind[:40]!r}, after one of {first.kind!r}")
            for figure in figures_of(result):
                found.setdefault((figure.part, figure.name), []).append(figure)
            if len(found) > MAX_FIGURES:
                raise result.error(f"there are more than {MAX_FIGURES:,} figures")
        figures = {key: _pool(same) for key, same in found.items()}
        return cls(path, first.kind, figures, _facts_of(results))

    @property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(part for part, _ in self.figures))


@dataclass(frozen=True)
class Change:
    part: str
    name: str
    rule: Rule
    before: Estimate
    after: Estimate
    verdict: Verdict | None = None  # None where the figure is not judged

    @property
    def share(self) -> float:
        """0.1 for a figure that rose by a tenth."""
        if self.before.value == 0:
            return math.inf if self.after.value else 0.0
        return self.after.value / self.before.value - 1


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    only_before: list[Key]
    only_after: list[Key]
    differences: dict[str, tuple[str | None, str | None]]  # None where a side does not say

    def count(self, verdict: Verdict) -> int:
        return sum(change.verdict == verdict for change in self.changes)

    @property
    def workloads_differ(self) -> bool:
        arguments = tuple(f"arguments.{start}" for start in _WORKLOAD_ARGUMENTS)
        return any(
            name.partition(".")[0] in _WORKLOAD_KEYS or name.startswith(arguments)
            for name, values in self.differences.items()
            if None not in values
        )


def compare(before: Side, after: Side, threshold: float) -> Comparison:
    """`threshold` is the least share by which a figure must change to matter."""
    if before.kind != after.kind:
        raise SettingsError(
            f"{before.path} is a result of bench {before.kind} and {after.path} of bench "
            f"{after.kind}. Compare two of one benchmark."
        )
    failures = [each for each in before.figures.values() if each.name == "failed_percent"]
    if failures and all(each.samples == [100] for each in failures):
        raise SettingsError(f"every request in {before.path} failed, so it is no baseline.")
    first, second = before.figures, after.figures
    if len(before.parts) == len(after.parts) == 1 and before.kind == "serve":
        first, second = _without_parts(first), _without_parts(second)  # the loads may differ
    changes = [_change(old, second[key]) for key, old in first.items() if key in second]
    if not any(change.rule.is_judged for change in changes):
        raise SettingsError(
            f"{before.path} and {after.path} have no case in common: the first has "
            f"{before.parts[0][:80]!r} and the second {after.parts[0][:80]!r}."
        )
    facts = {
        name: (before.facts.get(name), after.facts.get(name))
        for name in {**before.facts, **after.facts}
    }
    return Comparison(
        changes=_judge(changes, threshold),
        only_before=[key for key in first if key not in second],
        only_after=[key for key in second if key not in first],
        differences={name: pair for name, pair in facts.items() if pair[0] != pair[1]},
    )


def _judge(changes: list[Change], threshold: float) -> list[Change]:
    noisy = [
        at for at, each in enumerate(changes) if each.rule.is_judged and not each.rule.is_exact
    ]
    rises = [chance_of_rise(changes[at].before, changes[at].after) for at in noisy]
    # The chance of growing worse by luck. That of growing better is the rest.
    chances = [
        1 - rise if changes[at].rule.higher_is_better else rise
        for at, rise in zip(noisy, rises, strict=True)
    ]
    is_worse = dict(zip(noisy, beyond_noise(chances), strict=True))
    is_better = dict(zip(noisy, beyond_noise([1 - chance for chance in chances]), strict=True))
    return [
        replace(change, verdict=_verdict(change, threshold, is_worse.get(at), is_better.get(at)))
        for at, change in enumerate(changes)
    ]


def _verdict(
    change: Change, threshold: float, is_worse: bool | None, is_better: bool | None
) -> Verdict | None:
    rule = change.rule
    if not rule.is_judged:
        return None
    least = threshold if rule.threshold is None else rule.threshold
    if change.share == 0 or abs(change.share) < least:
        return "same"
    if (change.share > 0) == rule.higher_is_better:
        return "better" if rule.is_exact or is_better else "unclear"
    return "worse" if rule.is_exact or is_worse else "unclear"


def _change(old: Figure, new: Figure) -> Change:
    rule = old.rule if old.rule.is_judged else new.rule  # an op may have grown large
    return Change(old.part, old.name, rule, estimate(old.samples), estimate(new.samples))


def _without_parts(figures: Mapping[Key, Figure]) -> dict[Key, Figure]:
    return {("", name): replace(figure, part="") for (_, name), figure in figures.items()}


def _pool(same: Sequence[Figure]) -> Figure:
    if same[0].rule.is_exact:  # no outliers here: a run with failures must not be trimmed away
        samples = [sum(figure.samples[0] for figure in same) / len(same)]
    elif len(same) >= _FEWEST_SEPARATE_RESULTS:
        samples = [estimate(figure.samples).value for figure in same]
    else:
        samples = [sample for figure in same for sample in figure.samples]
    return replace(same[0], samples=samples)


def _facts_of(results: Sequence[SavedResult]) -> dict[str, str]:
    idle = {f"arguments.{name}" for name in _IDLE_ARGUMENTS}
    values: dict[str, dict[str, None]] = {}
    for result in results:
        for key in (*_WORKLOAD_KEYS, *_SETUP_KEYS):
            if key in result.fields:
                for name, value in _flatten(key, result.fields[key]):
                    values.setdefault(name, {})[value] = None
    return {name: " or ".join(sorted(seen)) for name, seen in values.items() if name not in idle}


def _flatten(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value and depth < _DEEPEST_FACT:
        for key, item in value.items():
            yield from _flatten(f"{name}.{key}", item, depth + 1)
    elif isinstance(value, float) and value.is_integer():
        yield name, str(int(value))  # as another tool may have written it
    else:
        yield name, json.dumps(value, ensure_ascii=False, sort_keys=True)
