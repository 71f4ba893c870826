"""Sets two groups of saved results side by side: what changed, and what else differs."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ebbtide.bench.report.figures import Figure, figures_of
from ebbtide.bench.report.results import SavedResult, read_results
from ebbtide.bench.report.significance import Estimate, beyond_noise, chance_of_rise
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
    dtype hf_overrides instruction_set num_threads text settings server arguments machine
""".split()  # noqa: SIM905
# These say where a result went, or repeat a key above.
_IDLE_ARGUMENTS = """
    result_dir result_filename save_result save_detailed append_result label plot disable_tqdm
    repeats num_prompts request_rate burstiness max_concurrency backend
""".split()  # noqa: SIM905
_WORKLOAD_ARGUMENTS = ("dataset_", "random_", "input_len", "output_len", "workload", "system_")

Key = tuple[str, str]  # a figure's part and name


class Side:
    """The results of a file or a folder, pooled."""

    def __init__(self, path: Path) -> None:
        results = read_results(path)
        self.path = path
        self.kind = results[0].kind
        found: dict[Key, list[Figure]] = {}
        for result in results:
            if result.kind != self.kind:
                raise result.error(f"it is of {result.kind[:40]!r}, after one of {self.kind!r}")
            try:
                for figure in figures_of(result.kind, result.fields):
                    found.setdefault((figure.part, figure.name), []).append(figure)
            except ValueError as problem:
                raise result.error(str(problem)) from None
            if len(found) > MAX_FIGURES:
                raise result.error(f"there are more than {MAX_FIGURES:,} figures")
        self.figures = {key: _pool(same) for key, same in found.items()}
        self.parts = list(dict.fromkeys(part for part, _ in found))
        self.facts = _facts_of(results)


class Change:
    def __init__(self, key: Key, old: Figure, new: Figure, threshold: float) -> None:
        self.part, self.name = key
        self.rule = old.rule if old.rule.is_judged else new.rule  # an op may have grown large
        self.before, self.after = before, after = Estimate(old.samples), Estimate(new.samples)
        from_zero = math.inf if after.value else 0.0
        self.share = after.value / before.value - 1 if before.value else from_zero  # 0.1 is a tenth
        self.is_better = (self.share > 0) == self.rule.higher_is_better
        self.is_beyond_noise = True  # until the comparison has judged it among the others
        self._least = threshold if self.rule.threshold is None else self.rule.threshold

    @property
    def verdict(self) -> Literal["worse", "better", "unclear", "same"] | None:
        if not self.rule.is_judged:
            return None
        if self.share == 0 or abs(self.share) < self._least:
            return "same"
        if not self.is_beyond_noise:
            return "unclear"
        return "better" if self.is_better else "worse"


class Comparison:
    def __init__(self, before: Side, after: Side, threshold: float) -> None:
        """`threshold` is the least share by which a figure must change to matter."""
        if before.kind != after.kind:
            raise SettingsError(
                f"{before.path} is a result of bench {before.kind} and {after.path} of bench "
                f"{after.kind}. Compare two of one benchmark."
            )
        old, new = before.figures, after.figures
        failures = [each for each in old.values() if each.name == "failed_percent"]
        if failures and all(each.samples == [100] for each in failures):
            raise SettingsError(f"every request in {before.path} failed, so it is no baseline.")
        if len(before.parts) == len(after.parts) == 1 and before.kind == "serve":
            old, new = _without_parts(old), _without_parts(new)  # the loads may differ
        self.changes = [Change(key, old[key], new[key], threshold) for key in old if key in new]
        judged = [change for change in self.changes if change.rule.is_judged]
        if not judged:
            raise SettingsError(
                f"{before.path} and {after.path} have no case in common: the first has "
                f"{before.parts[0][:80]!r} and the second {after.parts[0][:80]!r}."
            )
        self.noisy = [change for change in judged if not change.rule.is_exact]
        _judge_noise(self.noisy)
        self.sides = {"A": before, "B": after}
        self.only_in = {
            "A": [key for key in old if key not in new],
            "B": [key for key in new if key not in old],
        }
        # A value is None where a side does not say.
        self.differences = {
            name: (before.facts.get(name), after.facts.get(name))
            for name in before.facts | after.facts
            if before.facts.get(name) != after.facts.get(name)
        }

    def count(self, verdict: str) -> int:
        return sum(change.verdict == verdict for change in self.changes)

    @property
    def workloads_differ(self) -> bool:
        arguments = tuple(f"arguments.{start}" for start in _WORKLOAD_ARGUMENTS)
        return any(
            name.partition(".")[0] in _WORKLOAD_KEYS or name.startswith(arguments)
            for name, values in self.differences.items()
            if None not in values
        )


def _judge_noise(changes: list[Change]) -> None:
    # The chance of growing worse by luck. That of growing better is the rest.
    chances = []
    for change in changes:
        rise = chance_of_rise(change.before, change.after)
        chances.append(1 - rise if change.rule.higher_is_better else rise)
    worse, better = beyond_noise(chances), beyond_noise([1 - chance for chance in chances])
    for at, change in enumerate(changes):
        change.is_beyond_noise = better[at] if change.is_better else worse[at]


def _without_parts(figures: dict[Key, Figure]) -> dict[Key, Figure]:
    return {("", name): figure for (_, name), figure in figures.items()}


def _pool(same: Sequence[Figure]) -> Figure:
    if same[0].rule.is_exact:  # no outliers here: a run with failures must not be trimmed away
        samples = [sum(figure.samples[0] for figure in same) / len(same)]
    elif len(same) >= _FEWEST_SEPARATE_RESULTS:
        samples = [Estimate(figure.samples).value for figure in same]
    else:
        samples = [sample for figure in same for sample in figure.samples]
    return replace(same[0], samples=samples)


def _facts_of(results: Sequence[SavedResult]) -> dict[str, str]:
    """Each as JSON, by its dotted name. Where the results differ, their values are joined."""
    idle = {f"arguments.{name}" for name in _IDLE_ARGUMENTS}
    values: dict[str, set[str]] = {}
    for result in results:
        for key in (*_WORKLOAD_KEYS, *_SETUP_KEYS):
            if key in result.fields:
                for name, value in _flatten(key, result.fields[key]):
                    values.setdefault(name, set()).add(value)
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
