"""`ebbtide bench throughput` and `ebbtide bench latency`, on a tiny model."""

import json
import statistics
from types import SimpleNamespace

import pytest

from ebbtide.bench.offline import throughput
from ebbtide.cli import main

BATCH = "--input-len 20 --output-len 5 --batch-size 2 --num-iters-warmup 1"


@pytest.fixture
def bench(tiny_llama, tmp_path):
    def run(command, flags, model=tiny_llama):
        path = tmp_path / "result.json"
        words = ["bench", command, "--model", str(model), "--output-json", str(path)]
        assert main(words + flags.split()) == 0
        return json.loads(path.read_text())

    return run


def test_throughput_counts_every_token_and_gives_the_share_of_the_limit(bench, monkeypatch, capsys):
    machine = SimpleNamespace(bandwidth=1e9, flops=1e10, int8_ops=2e10, int4_ops=3e10)
    monkeypatch.setattr(throughput, "measure_limits", lambda threads: machine)
    result = bench("throughput", "--num-prompts 6 --input-len 10 --output-len 7 --n 2")
    assert (result["num_requests"], result["total_num_tokens"]) == (6, 6 * (10 + 2 * 7))
    assert result["tokens_per_second"] == pytest.approx(144 / result["elapsed_time"])
    assert result["share_of_limit"] == pytest.approx(result["least_time"] / result["elapsed_time"])
    assert f"Share of the limit: {result['share_of_limit']:.0%}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command", [f"latency {BATCH} --num-iters 1", "throughput --num-prompts 2 --no-measure-limit"]
)
def test_random_tokens_get_drafts_only_when_asked(bench, tiny_llama, capsys, command):
    name, flags = f"{command} --input-len 20 --output-len 5".split(maxsplit=1)
    plain = bench(name, flags)
    assert plain["settings"]["speculative_config"] == {"method": "none"}
    assert "spec_decode_num_drafts" not in plain
    itself = f"-sc.model {tiny_llama} -sc.adaptive false -sc.quantization none"
    result = bench(name, f"{flags} {itself}")
    assert (result["spec_decode_num_drafts"], result["spec_decode_draft_tokens"]) == (2, 6)
    assert result["spec_decode_acceptance_rate"] == 100
    assert "Acceptance length:" in capsys.readouterr().out


@pytest.mark.parametrize("prefix_len", [0, 32])
def test_only_a_shared_prefix_is_ever_cached(bench, prefix_len):
    flags = f"--num-prompts 4 --input-len 20 --output-len 2 --prefix-len {prefix_len}"
    result = bench("throughput", f"{flags} --no-measure-limit")
    assert result["total_prompt_tokens"] == 4 * (20 + prefix_len)
    assert result["total_cached_tokens"] == 3 * prefix_len


def test_throughput_reads_sharegpt(bench, smol_135m, tmp_path):
    turns = [{"from": "human", "value": "one two three four five"}]
    turns.append({"from": "gpt", "value": "six seven eight nine"})
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps([{"conversations": turns}]))
    flags = f"--dataset-path {path} --num-prompts 2 --no-measure-limit"
    result = bench("throughput", flags, smol_135m)
    assert (result["total_prompt_tokens"], result["total_output_tokens"]) == (10, 8)


@pytest.mark.parametrize("flags", ["", "--n 2", "--n 2 --use-beam-search"])
def test_latency_has_vllms_keys(bench, flags):
    result = bench("latency", f"{BATCH} --num-iters 3 {flags}")
    assert len(result["latencies"]) == 3
    assert result["avg_latency"] == pytest.approx(statistics.mean(result["latencies"]))
    assert result["percentiles"]["50"] == statistics.median(result["latencies"])


def test_profile_writes_a_trace_and_prints_where_the_time_went(tiny_llama, tmp_path, capsys):
    flags = f"bench latency {tiny_llama} {BATCH} --profile --profile-result-dir {tmp_path}/traces"
    assert main(flags.split()) == 0
    (trace,) = (tmp_path / "traces").iterdir()
    names = " ".join(event["name"] for event in json.loads(trace.read_text())["traceEvents"])
    assert "attention" in names
    assert "attention" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "latency --max-model-len 32 --input-len 30 --output-len 3",
            "do not fit the context of 32",
        ),
        ("throughput --max-model-len 32 --num-prompts 1", "do not fit the context of 32"),
        ("latency --profile-result-dir traces", "without --profile"),
        ("latency --batch-size 0", "--batch-size: must be"),
        ("throughput --dataset-name sharegpt", "needs --dataset-path"),
        ("throughput --dataset-path data.json --input-len 5", "--input-len does nothing"),
    ],
)
def test_mistake_names_its_cause(tiny_llama, capsys, flags, message):
    assert main(["bench", *flags.split(), "--model", str(tiny_llama)]) == 2
    assert message in capsys.readouterr().err
