"""Files of format version 1 still open and compare, and the same flags still do the same work.

Release 0.1.0 wrote `version_1/`, from inside that folder, with the commands below. Never make
those files again with a later release.
"""

import json
import shutil
from pathlib import Path

import pytest

from ebbtide.bench.offline import limits, quality
from ebbtide.bench.serve.local_server import local_server
from ebbtide.cli import main

STORED = Path(__file__).parent / "version_1"
MODEL = "model --load-format dummy --num-threads 1"
SHORT = "--num-prompts 2 --input-len 8 --output-len 3"
QUALITY = f"quality {MODEL} -q int8 --text text.txt --window 16 --reference-file quality.ref"
LATENCY = f"latency {MODEL} --batch-size 2 --input-len 8 --output-len 2 --num-iters-warmup 0"
OFFLINE = {
    "limits.json": "limits --num-threads 1 --repeats 2",
    "kernels.json": "kernels model --num-threads 1 --decode 1 --prefill 8 --context 8 --repeats 2",
    "throughput.json": f"throughput {MODEL} --num-prompts 3 --input-len 8 --output-len 4 "
    "--random-range-ratio 0.5 --repeats 2",
    "latency.json": f"{LATENCY} --num-iters 3",
    "scheduler.json": "scheduler --batch-size 4 --input-len 40 --output-len 3",
    "quality.json": QUALITY,
    "memory.json": f"memory {MODEL} --trace trace.csv --pause 0 --kv-cache-memory-bytes 16MiB",
}
SERVED = {
    "serve.json": "--dataset-name azure --dataset-path trace.csv --save-detailed",
    "sweep.json": f"{SHORT} --sweep-rates 100 inf --repeats 2",
}
# These follow from the flags and the seed, and not from the machine.
WORK = ("total_prompt_tokens", "total_output_tokens", "input_lens", "output_lens", "decode_steps")
WORK += ("num_scored_tokens", "workload", "arguments", "set_by_benchmark")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    monkeypatch.setattr(limits, "_BUFFER_BYTES", 8 << 20)
    monkeypatch.setattr(limits, "_ROUNDS", 1000)


def read(path):
    return json.loads(Path(path).read_text())


def keys_of(value, prefix=""):
    """Dotted, through lists too. The engine's settings and its kinds of op may change."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, prefix)}
    if not isinstance(value, dict) or prefix.endswith(("settings.", "server.", " 1.", " 8.")):
        return set()
    below = (key for name, item in value.items() for key in keys_of(item, f"{prefix}{name}."))
    return {*(prefix + name for name in value), *below}


def assert_follows_on(name, capsys):
    """The file `name` has just been written again."""
    stored, new = read(STORED / name), read(name)
    assert keys_of(stored) <= keys_of(new)
    for result in (stored, new):
        result.get("arguments", {}).pop("base_url", None)
    assert {key: new.get(key) for key in WORK} == {key: stored.get(key) for key in WORK}
    capsys.readouterr()
    status = main(["bench", "compare", str(STORED / name), name])
    report = capsys.readouterr().out
    assert ("No regression", "Regression")[status] in report
    assert "The workloads differ" not in report


@pytest.mark.parametrize("name", OFFLINE)
def test_a_stored_result_compares_with_a_new_one(name, capsys):
    assert main(f"bench {OFFLINE[name]} --output-json {name}".split()) == 0
    assert_follows_on(name, capsys)


def test_a_stored_result_of_a_server_compares_with_a_new_one(capsys):
    settings = {"load_format": "dummy", "num_threads": 1, "speculative_config": "off"}
    with local_server([{"model": "model"}], **settings) as server:
        for name, flags in SERVED.items():
            words = f"bench serve --base-url {server.address} {flags} --result-filename {name}"
            assert main(words.split()) == 0
            assert_follows_on(name, capsys)


def test_stored_results_give_the_comparison_that_they_gave():
    stored = read("comparison.json")
    status = main(["bench", "compare", "serve.json", "appended.jsonl", "--output-json", "new.json"])
    new = read("new.json")
    assert (status, new["differences"]) == (stored["regression"], stored["differences"])
    for before, now in zip(stored["figures"], new["figures"], strict=True):
        assert now == {key: pytest.approx(value) for key, value in before.items()}


def test_a_stored_sweep_is_drawn():
    pytest.importorskip("matplotlib")
    assert main(["bench", "compare", "sweep.json", "sweep.json", "--plot", "sweep.svg"]) == 0
    assert "rate 100" in Path("sweep.svg").read_text()


@pytest.mark.parametrize(
    "name", ["throughput.json", "latency.json", "quality.json", "serve.json", "tune.json"]
)
def test_the_settings_of_a_stored_result_are_read(name, capsys):
    assert main(f"config {MODEL} --block-size 32 --diff {name} --format json".split()) == 1
    differences = json.loads(capsys.readouterr().out)["differences"]
    assert ("block-size", 16, 32) in [(d["setting"], d["saved"], d["today"]) for d in differences]


def test_a_stored_tuning_is_a_config_file(capsys):
    assert main(["config", "--config", "tuned.yaml", "--format", "yaml"]) == 0
    assert "max-num-batched-tokens: 64" in capsys.readouterr().out


def test_a_stored_reference_takes_the_place_of_a_run(monkeypatch):
    rigs, make_rig = [], quality.Rig
    monkeypatch.setattr(quality, "Rig", lambda *given: rigs.append(given) or make_rig(*given))
    assert main(f"bench {QUALITY} --output-json new.json".split()) == 0
    stored, new = read("quality.json"), read("new.json")
    assert new["reference_perplexity"] == pytest.approx(stored["reference_perplexity"])
    assert new["perplexity"] == pytest.approx(stored["perplexity"], rel=0.01)
    assert len(rigs) == 1


def test_a_new_profile_has_the_form_of_a_stored_one():
    def forms(path):
        return {(event["ph"], *sorted(event)) for event in read(path)["traceEvents"]}

    assert main(f"bench {LATENCY} --profile --profile-result-dir traces".split()) == 0
    (new,) = Path("traces").iterdir()
    assert forms("profile.trace.json") <= forms(new)
