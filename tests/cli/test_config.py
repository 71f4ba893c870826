"""`ebbtide config`: what it shows, that its files read back, and `--diff`."""

import json
import logging
import re
import shlex

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ebbtide.backends.cpu import threads
from ebbtide.cli import main
from ebbtide.config.display import writing
from ebbtide.config.display.effective import Effective, Row
from ebbtide.config.engine import ALL_GROUPS
from ebbtide.config.parsing.checking import settings_of
from ebbtide.config.parsing.file import read_config_file
from tests.checkpoints import write_checkpoint
from tests.config.command_line import engine_settings
from tests.platform.machines import TWO_SOCKETS

LIMIT = "--memory-limit 4GiB"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has no weights, which the command must not need."""
    return write_checkpoint(tmp_path_factory.mktemp("outline"), weights=False)


@pytest.fixture
def config(capsys):
    def run(line, status=0):
        assert main(["config", *shlex.split(line)]) == status
        captured = capsys.readouterr()
        return captured.err if status == 2 else captured.out

    return run


def values(document):
    sections = [document, *document.get("models", ())]
    return [{key: each["value"] for key, each in part["effective"].items()} for part in sections]


def changes(config, line):
    listed = json.loads(config(f"{line} --format json", status=1))["differences"]
    return {each["setting"]: (each["saved"], each["today"]) for each in listed}


def test_every_setting_has_a_value_a_source_and_a_reason(config, model, tmp_path):
    (tmp_path / "c.yaml").write_text("preset: latency\nblock-size: 32\nport: 1\n")
    line = f"{model} --config {tmp_path}/c.yaml --port 9"
    shown = json.loads(config(f"{line} --format json"))["effective"]
    assert shown.keys() == set(map(writing.key_of, settings_of(*ALL_GROUPS)))
    assert all(each["reason"] for each in shown.values())
    expected = {
        "port": (9, "flag"),
        "block-size": (32, "file"),
        "prefix-cache-ttl": (0, "preset"),
        "max-model-len": (1024, "derived"),
        "device": ("cpu", "derived"),
        "max-num-seqs": (128, "default"),
    }
    assert {key: (shown[key]["value"], shown[key]["source"]) for key in expected} == expected
    assert shown["block-size"]["reason"].endswith("c.yaml, line 2")
    table = {words[0]: words[1:3] for words in map(str.split, config(line).splitlines()) if words}
    assert table.keys() >= shown.keys()
    assert table["max-model-len"] == ["1024", "derived"]


def test_the_table_fits_100_columns_and_leads_with_what_was_given(config, model):
    text = config(f"{model} --port 9 --preset latency --max-num-seqs 3")
    assert max(map(len, text.splitlines())) <= 100
    first = text.split("\n\n")[0]
    assert first.startswith("Not the default\n")
    assert all(f"\n  {name} " in first for name in ("port", "max-num-seqs", "device"))
    assert " default  " not in first


def test_a_server_of_models_on_demand_has_settings_too(config, tmp_path):
    (tmp_path / "c.yaml").write_text(config("--cached-models --max-num-seqs 3 --format yaml"))
    shown = json.loads(config(f"--config {tmp_path}/c.yaml --format json"))
    assert (shown["cached-models"], shown["max-num-seqs"]) == (True, 3)


def test_a_context_that_does_not_fit_is_shown_as_lowered(config, model):
    line = f"{model} --kv-cache-memory-bytes 128KiB --format json"
    context = json.loads(config(line))["effective"]["max-model-len"]
    assert context["value"] <= 128 * 1024 // 256  # bytes of KV for a token
    assert "1,024 as fits" in context["reason"]


@pytest.mark.parametrize("form", ["yaml", "json"])
@pytest.mark.parametrize(
    "flags",
    [
        "--gpu-memory-utilization 0.5",
        f"{LIMIT} --preset throughput -q int8 --served-model-name no 007",
        f"{LIMIT} --preset offline --no-enable-chunked-prefill --spec-tokens 3",
        f"{LIMIT} --speculative-config off --hf-overrides.rms_norm_eps 1e-7 --dtype bfloat16",
    ],
)
def test_a_written_file_reads_back_the_same(config, model, tmp_path, caplog, form, flags):
    saved = tmp_path / "saved"
    saved.write_text(config(f"{model} {flags} --format {form}"))
    assert yaml.safe_load(saved.read_text())["model"] == str(model)
    with caplog.at_level(logging.WARNING):
        again = json.loads(config(f"--config {saved} --format json"))
        assert not engine_settings(f"--config {saved}").was_set("seed")
    notices = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert [each.split()[0] for each in notices] == ["stream-interval"] * ("throughput" in flags)
    assert values(again) == values(json.loads(config(f"{model} {flags} --format json")))
    assert "same" in config(f"--diff {saved} {flags}")


@pytest.mark.parametrize("form", ["yaml", "json"])
def test_each_of_several_models_keeps_its_own_settings(config, model, tmp_path, form):
    first = {"model": str(model), "served-model-name": "a", "preset": "throughput"}
    source, saved = tmp_path / "source.yaml", tmp_path / "saved"
    source.write_text(json.dumps({"models": [first, {"model": str(model), "block-size": 64}]}))
    line = f"--config {source} {LIMIT}"
    saved.write_text(config(f"{line} --format {form}"))
    shared, a, b = values(json.loads(config(f"--config {saved} --format json")))
    assert [shared, a, b] == values(json.loads(config(f"{line} --format json")))
    assert shared["stream-interval"] == {"a": 8, str(model): 1}
    assert (a["block-size"], b["block-size"]) == (16, 64)
    assert "same" in config(f"{line} --diff {saved}")
    assert changes(config, f"{line} --diff {saved} --block-size 16") == {"block-size": (64, 16)}


@settings(max_examples=40)
@example(text="null")
@example(text="\u2028\x85 #")
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12))
def test_any_text_reads_back(tmp_path_factory, text):
    row = Row("response_role", "Server", text, "flag", reason=text, written=text)
    effective = Effective([row], [[]])
    path = tmp_path_factory.getbasetemp() / "any-text.yaml"
    for written in (writing.as_yaml(effective, [text]), writing.as_json(effective)):
        path.write_text(written, encoding="utf-8")
        read, _ = read_config_file(path)
        read.pop("effective", None)
        assert {name: given.value for name, given in read.items()} == {"response_role": text}


@pytest.mark.parametrize("form", ["text", "json", "yaml"])
def test_secrets_are_never_shown(config, model, caplog, form):
    assert "s3cr" not in config(f"{model} --hf-token s3cr1 --api-key s3cr2 --format {form}")
    assert ("api-key is a secret and is not written" in caplog.text) == (form != "text")


def test_a_key_from_the_environment_is_named(config, model, monkeypatch):
    monkeypatch.setenv("EBBTIDE_API_KEY", "s3cr")
    text = config(str(model))
    assert "s3cr" not in text
    assert "derived  from $EBBTIDE_API_KEY" in text


def test_diff_finds_defaults_that_have_changed_since(config, model, tmp_path):
    old = yaml.safe_load(config(f"{model} --format yaml"))
    old |= {"max-num-seqs": 64, "max-num-batched-tokens": 512, "old-knob": 3, "dtype": "tf32"}
    today = old["effective"]["speculative-config"]["value"]
    old["effective"]["speculative-config"] = {"value": today | {"num_speculative_tokens": 5}}
    old["effective"]["memory-limit"] = {"value": 1}  # what is free changes all the time
    (tmp_path / "old.yaml").write_text(yaml.safe_dump(old))
    assert changes(config, f"--diff {tmp_path}/old.yaml") == {
        "max-num-seqs": (64, 128),
        "max-num-batched-tokens": (512, 2048),
        "old-knob": ("3", None),
        "dtype": ("tf32", "bfloat16"),
        "speculative-config": (today | {"num_speculative_tokens": 5}, today),
    }
    lines = config(f"--diff {tmp_path}/old.yaml", status=1).splitlines()
    assert ["max-num-seqs", "64", "128", "default:"] in [line.split()[:4] for line in lines]


def test_diff_takes_a_file_as_people_write_it(config, model, tmp_path):
    text = "Max_Model_Len: 1K\r\n\r\nno-enable-prefix-caching: yes\r\ntrust-remote-code: true\r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode("utf-16"))
    found = changes(config, f"{model} --diff {tmp_path}/c.yaml")
    assert found == {"enable-prefix-caching": (False, True)}


def test_diff_leaves_out_what_a_benchmark_set_itself(tiny_llama, tmp_path):
    sizes = "--input-len 8 --output-len 2 --num-iters 1 --num-iters-warmup 0"
    assert main(f"bench latency {tiny_llama} {sizes} --output-json {tmp_path}/a.json".split()) == 0
    assert main(f"config --diff {tmp_path}/a.json".split()) == 0


def test_diff_reads_a_benchmarks_result(config, tiny_llama, tmp_path, capsys):
    result = tmp_path / "result.json"
    flags = f"--preset offline {LIMIT} --speculative-config off"
    sizes = "--num-prompts 1 --input-len 2 --output-len 1 --no-measure-limit"
    assert (
        main(f"bench throughput {tiny_llama} {flags} {sizes} --output-json {result}".split()) == 0
    )
    capsys.readouterr()
    assert "same" in config(f"--diff {result} {flags}")
    found = changes(config, f"--diff {result} {LIMIT}")
    assert found["preset"] == ("offline", None)
    assert found["num-scheduler-steps"] == (8, 1)


def test_diff_reads_a_servers_settings_from_a_result(config, model, tmp_path):
    own = {"model": str(model), "max_num_seqs": 8, "max_model_len": None, "dtype": "auto"}
    info = {"server": {"stream_interval": 4, "port": 8000}, "models": {"m": own}}
    result = {"format_version": 1, "benchmark": "serve", "server": {"info": info}}
    (tmp_path / "r.json").write_text(json.dumps(result))
    found = changes(config, f"--diff {tmp_path}/r.json")
    assert found == {"stream-interval": (4, 1), "max-num-seqs": (8, 128)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no settings"),
        ("name: x", "holds no settings"),
        ("port: 1", "no model given"),
        ("port: 1\neffective: [1]", "effective must hold"),
        ('{"format_version": 1, "benchmark": "serve", "server": null}', "records no settings"),
        ('{"format_version": 99, "benchmark": "serve"}', "version"),
    ],
)
def test_diff_says_what_is_wrong_with_a_file(capsys, tmp_path, text, cause):
    (tmp_path / "f").write_text(text)
    assert main(["config", "--diff", str(tmp_path / "f")]) == 2
    assert cause in capsys.readouterr().err


def test_it_says_how_threads_are_placed_and_why(config, model, tmp_path, monkeypatch):
    host = TWO_SOCKETS.install(tmp_path, monkeypatch)
    monkeypatch.setattr(threads, "HostLimits", lambda: host)

    def rows(flags=""):
        lines = re.split(r"\n  (?=\w)", config(f"{model} {LIMIT} {flags}"))
        return {line.split()[0]: " ".join(line.split()) for line in lines if line.strip()}

    shown = rows()
    assert "num-threads 15 derived" in shown["num-threads"]
    assert "less 1 for HTTP" in shown["num-threads"]
    assert "8 to node 0, 7 to node 1" in shown["cpu-binding"]
    assert "num-threads 14 derived" in rows("-tp 2")["num-threads"]
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "0-3")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    shown = rows()
    assert "num-threads 4 derived" in shown["num-threads"]
    assert "from $VLLM_CPU_OMP_THREADS_BIND" in shown["cpu-binding"]
    assert "from $VLLM_CPU_KVCACHE_SPACE" in shown["kv-cache-memory-bytes"]
    shown = rows("--cpu-binding 8-9 --kv-cache-memory-bytes 64MiB")
    assert "num-threads 2 derived" in shown["num-threads"]
    assert "VLLM" not in shown["cpu-binding"] + shown["kv-cache-memory-bytes"]


@pytest.mark.parametrize("variable", ["VLLM_CPU_OMP_THREADS_BIND", "VLLM_CPU_KVCACHE_SPACE"])
def test_a_wrong_variable_of_vllms_is_named(config, model, monkeypatch, variable):
    monkeypatch.setenv(variable, "4G")
    assert f"${variable} is '4G'" in config(f"{model} {LIMIT}", status=2)


def test_a_cache_that_does_not_fit_names_the_variable_that_set_it(config, model, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "40")
    assert "from $VLLM_CPU_KVCACHE_SPACE" in config(f"{model} {LIMIT}", status=2)
