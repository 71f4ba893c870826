"""`ebbtide bench compare` tells a regression from noise, and reads what people have saved."""

import json

import numpy as np
import pytest

from ebbtide.bench.report import significance
from ebbtide.cli import main

JITTER = (1.0, 1.01, 0.99, 1.005, 0.995)
CASE = {"name": "plain", "batch_size": 8, "block_size": 16, "input_len": 4, "output_len": 2}


def serve_run(slow):
    rates = {"request_throughput": 2 / slow, "output_throughput": 200 / slow}
    times = {f"mean_{name}_ms": 50 * slow for name in ("ttft", "tpot", "e2el")}
    return {"completed": 10, "failed": 0, **rates, **times}


def repeated(run, slow, repeats):
    return run(slow) | ({"repeats": [run(slow * by) for by in JITTER]} if repeats else {})


def result(kind, slow=1.0, repeats=True, **fields):
    """A result of a machine that takes `slow` times as long."""
    step = [{"linear": 0.02 * slow * by, "norm": 1e-5 / by} for by in JITTER]
    figures = {
        "serve": repeated(serve_run, slow, repeats),
        "throughput": repeated(lambda slow: {"tokens_per_second": 90 / slow}, slow, repeats),
        "latency": {"avg_latency": slow, "latencies": repeats and [slow * by for by in JITTER]},
        "limits": repeated(lambda slow: {"flops": 1e11 / slow}, slow, repeats),
        "kernels": {"seconds": {"decode 1": step[0]}, "repeats": repeats and {"decode 1": step}},
        "scheduler": {"cases": [CASE | repeated(lambda slow: {"total_ms": slow}, slow, repeats)]},
        "memory": {"runs": {"elastic": repeated(serve_run, slow, repeats)}},
        "quality": {"perplexity": 12 * slow},
    }[kind]
    return {"format_version": 1, "benchmark": kind, **figures, **fields}


@pytest.fixture
def compare(tmp_path, capsys):
    def run(before, after, *flags):
        for name, content in (("a.json", before), ("b.json", after)):
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            (tmp_path / name).write_bytes(data)
        status = main(["bench", "compare", f"{tmp_path}/a.json", f"{tmp_path}/b.json", *flags])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("repeats", [True, False])
@pytest.mark.parametrize(
    "kind",
    ["serve", "throughput", "latency", "limits", "kernels", "scheduler", "memory", "quality"],
)
def test_a_tenth_slower_fails_and_the_same_or_faster_passes(compare, kind, repeats):
    base = result(kind, 1.0, repeats)
    status, report = compare(base, result(kind, 1.1, repeats))
    assert (status, "WORSE" in report) == (1, True)
    assert ("of 5" in report) == (repeats and kind != "quality")
    assert compare(base, result(kind, 1.005, repeats))[0] == 0
    status, report = compare(base, result(kind, 0.9, repeats))
    assert (status, "B is better" in report) == (0, True)


def latencies(*seconds):
    return {"avg_latency": 1, "latencies": seconds}


def test_a_change_within_a_wide_spread_is_unclear_and_passes(compare):
    status, report = compare(latencies(0.8, 1.0, 1.2), latencies(0.9, 1.1, 1.3))
    assert (status, "within the noise" in report, "20.0% of 3" in report) == (0, True, True)


def test_one_disturbed_repeat_neither_hides_a_regression_nor_makes_one(compare):
    assert compare(latencies(1, 1, 1, 1, 3), latencies(1.1, 1.1, 1.1, 1.1, 1.1))[0] == 1
    assert compare(latencies(1, 1, 1, 1, 1), latencies(1, 1, 1, 1, 3))[0] == 0


def test_threshold_sets_the_change_that_matters(compare):
    assert compare(result("latency"), result("latency", 1.1), "--threshold", "15%")[0] == 0


def test_separate_results_show_a_drift_that_their_repeats_do_not(compare):
    before = [result("latency", slow) for slow in (0.85, 1.0, 1.15)]
    after = [result("latency", slow) for slow in (0.95, 1.1, 1.25)]
    assert compare(before, after)[0] == 0


def test_failures_are_a_regression_even_in_one_repeat_of_five(compare):
    after = result("serve")
    after["repeats"][3] |= {"completed": 9, "failed": 1}
    assert compare(result("serve"), after)[0] == 1
    assert compare([result("serve")] * 5, [result("serve")] * 4 + [after])[0] == 1


def test_false_alarms_are_rare_among_many_figures_and_a_tenth_is_found():
    random = np.random.default_rng(0)

    def is_flagged(slow):
        pairs = random.normal(1, 0.03, (10, 2, 5)) * [[1], [slow]]
        sides = [map(significance.Estimate, pair.tolist()) for pair in pairs]
        chances = [significance.chance_of_rise(*pair) for pair in sides]
        return any(significance.beyond_noise(chances))

    assert sum(is_flagged(1.0) for _ in range(60)) <= 3
    assert all(is_flagged(1.1) for _ in range(20))


def test_the_statistics_are_scipys(monkeypatch):
    stats = pytest.importorskip("scipy.stats")
    monkeypatch.setattr(significance, "_BETWEEN_PROCESSES", 0.0)
    random = np.random.default_rng(1)
    chances = []
    for size in range(2, 30):
        before, after = random.normal(1, 0.1, size), random.normal(1.1, 0.2, size + 3)
        expected = stats.ttest_ind(after, before, equal_var=False, trim=0.2, alternative="greater")
        chances.append(significance.chance_of_rise(*map(significance.Estimate, (before, after))))
        assert chances[-1] == pytest.approx(expected.pvalue, rel=1e-3)
    expected = stats.false_discovery_control(chances) <= significance.FALSE_ALARM_RATE
    assert significance.beyond_noise(chances) == expected.tolist()


def test_only_what_differs_is_listed_and_it_stays_text(compare, tmp_path):
    before = {"settings": {"max_num_seqs": 128, "seed": 0}, "machine": {"cpu": "Zen"}, "n": 1}
    after = {"settings": {"max_num_seqs": 64, "seed": 0.0}, "machine": {"cpu\x1b[2J": "X"}, "n": 2}
    saved = tmp_path / "comparison.json"
    pair = result("latency", **before), result("latency", 1.1, **after)
    _, report = compare(*pair, "--output-json", str(saved))
    assert ["settings.max_num_seqs", "128", "64"] in map(str.split, report.splitlines())
    assert "The workloads differ" in report
    assert "settings.seed" not in report
    assert "\x1b" not in report
    (figure,) = json.loads(saved.read_text())["figures"]
    assert (figure["verdict"], figure["change"]) == ("worse", pytest.approx(0.1))


def test_a_sweep_is_matched_by_rate_with_vllms_appended_results(compare, tmp_path):
    pytest.importorskip("matplotlib")
    slowness = {1: 1.0, 2: 1.5, "inf": 3.0}
    lines = [json.dumps(serve_run(by) | {"request_rate": rate}) for rate, by in slowness.items()]
    sweep = [serve_run(by) | {"request_rate": rate} for rate, by in ((2.0, 1.5), ("inf", 3.6))]
    plot = tmp_path / "sweep.svg"
    after = {"format_version": 1, "benchmark": "serve", "sweep": sweep}
    status, report = compare("\r\n".join(lines).encode("utf-16"), after, "--plot", str(plot))
    light, heavy = report.split("rate inf")
    assert (status, "WORSE" in light, "WORSE" in heavy) == (1, False, True)
    assert "Only in A: rate 1" in report
    assert all(text in plot.read_text() for text in ("A: a.json, mean", "rate 2", "first token"))


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (b"", "no records"),
        (b'{"avg_latency": 1,', "not valid JSON"),
        (b"[" * 100_000, "b.json"),
        ({"model": "x"}, "not a benchmark's result"),
        (result("latency", format_version=2), "format_version is 2"),
        (result("latency", latencies=[1, "2"]), "must be a number"),
        (result("latency", latencies=[float("nan")]), "must be a number"),
        (result("latency", latencies=[10**400]), "must be a number"),
        (result("latency", benchmark="tune"), "cannot be compared"),
        (result("serve", sweep=[1]), "list of objects"),
        (result("memory", runs={}), "none of the figures"),
        (result("throughput"), "Compare two of one benchmark"),
        ([result("latency"), result("serve")], "after one of 'latency'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_compared_gets_one_line_and_is_no_regression(compare, after, cause):
    status, report = compare(result("latency"), after)
    assert (status, len(report.splitlines()), cause in report) == (2, 1, True)


def test_real_results_are_compared_from_folders(tiny_llama, tmp_path, capsys):
    commands = {
        "throughput": f"{tiny_llama} --num-prompts 2 --input-len 40 --no-measure-limit",
        "scheduler": "--batch-size 4 --input-len 40",
    }
    for name, flags in commands.items():
        path = tmp_path / name / "result.json"
        assert (
            main(f"bench {name} {flags} --output-len 2 --repeats 3 --output-json {path}".split())
            == 0
        )
        assert main(["bench", "compare", str(path), str(path.parent)]) == 0
        assert "% of 3" in capsys.readouterr().out
    runs = json.loads((tmp_path / "throughput" / "result.json").read_text())["repeats"]
    assert [run["total_cached_tokens"] for run in runs] == [0, 0, 0]


def test_a_baseline_in_which_every_request_failed_is_refused(compare):
    broken = result("serve", repeats=False, completed=0, failed=10)
    status, report = compare(broken, broken)
    assert (status, "no baseline" in report) == (2, True)


def test_settings_that_one_side_does_not_record_take_one_line(compare):
    _, report = compare(result("serve"), result("serve", settings={"block_size": 16}))
    assert ("A does not record: settings." in report, "block_size" in report) == (True, False)
