"""What fits is planned, what does not is refused, and the settings that a refusal offers work."""

import logging
import re

import pytest

from ebbtide.cli import main
from ebbtide.config.memory import parse_memory_limit
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import GIB, MIB
from tests.checkpoints import write_checkpoint
from tests.engine.hosting import KV_BYTES_PER_TOKEN, Driver, FakeMachine, write_kv_heavy_model

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
SMOL_360M = {
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_kv_heavy_model(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def config_360m(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("360m"), weights=False, **SMOL_360M)


@pytest.fixture
def plan(capsys):
    """Runs `ebbtide plan`. Returns its status, and all that it wrote."""

    def plan(*arguments):
        status = main(["plan", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return plan


def mebibytes(text, label):
    size, unit = re.search(rf"^  {label} +([\d,.]+) (.)iB", text, re.MULTILINE).groups()
    return float(size.replace(",", "")) * 1024.0 ** ("KMG".index(unit) - 1)


def number(text, pattern):
    return float(re.search(pattern, text)[1].replace(",", ""))


def started(folder, names="a", **keywords):
    driver = Driver(folder, names, **keywords)
    plan = driver.host.plan
    driver.host.close()
    return plan


@pytest.mark.parametrize(
    ("given", "limit"),
    [("1500MiB", 1500 * MIB), (2 * GIB, 2 * GIB), ("0.5", 0.5), ("50%", 0.5), (1, 1.0)],
)
def test_a_limit_is_a_size_or_a_fraction(given, limit):
    parsed = parse_memory_limit(given)
    assert (parsed, type(parsed)) == (limit, type(limit))


@pytest.mark.parametrize("given", ["0", -1, "150%", "nan", "inf", "lots", True, "", [1]])
def test_anything_else_is_not_a_limit(given):
    with pytest.raises(ValueError, match="1500MiB"):
        parse_memory_limit(given)


def test_the_plan_comes_from_the_config_alone_and_adds_up(plan, config_360m):
    status, text = plan(config_360m, "--memory-limit", "2GiB")
    assert status == 0
    parts = text[: text.index("  Total")].splitlines()[1:]
    total = sum(mebibytes(line, ".*?") for line in parts)
    assert total == pytest.approx(mebibytes(text, "Total without the KV cache"), abs=1)
    assert total + mebibytes(text, "KV cache") == pytest.approx(2048, abs=1)
    assert mebibytes(text, "Weights") == pytest.approx(361.8e6 * 2 / MIB, rel=0.02)
    tokens = number(text, r"KV cache size: ([\d,]+) tokens")
    assert tokens == pytest.approx(mebibytes(text, "KV cache") * MIB / 40_960, rel=0.03)
    assert f"Maximum concurrency for 8,192 tokens per request: {tokens / 8192:.2f}x" in text


@pytest.mark.parametrize("name", ["int8", "int8_per_token_head"])
def test_an_8_bit_cache_holds_nearly_twice_the_tokens(plan, config_360m, name):
    _, text = plan(config_360m, "--memory-limit", "2GiB", "--kv-cache-dtype", name)
    tokens = number(text, r"KV cache size: ([\d,]+) tokens")
    token_bytes = 32 * 5 * 2 * (64 + 2)
    assert tokens == pytest.approx(mebibytes(text, "KV cache") * MIB / token_bytes, rel=0.03)


@pytest.mark.parametrize(
    ("shape", "limit", "sequences"), [(SMOL_360M, "8GiB", 256), (LLAMA_8B, "55GiB", 1024)]
)
def test_the_samplers_worst_case_costs_under_a_hundredth_of_the_kv_cache(
    plan, tmp_path, shape, limit, sequences
):
    model = write_checkpoint(tmp_path, weights=False, **shape)
    _, text = plan(model, "--memory-limit", limit, "--max-num-seqs", sequences)
    sampling = mebibytes(text, "Logits") + mebibytes(text, "Sampler")
    assert 0 < sampling < mebibytes(text, "KV cache") / 100


@pytest.mark.parametrize(
    "flags",
    [
        "--memory-limit 500MiB",
        "--memory-limit 1100MiB --max-model-len 8192",
        "--memory-limit 1100MiB --max-model-len 8192 --no-elastic-kv",
        "--memory-limit 1100MiB --max-model-len 8192 --no-enable-chunked-prefill",
        "--memory-limit 1GiB --max-num-batched-tokens 32768",
        "--memory-limit 2GiB --kv-cache-memory-bytes 4GiB",
        "--memory-limit 2GiB --kv-cache-memory-bytes 100MiB --max-model-len 8192",
        "--memory-limit 2GiB --kv-cache-memory-bytes 1000",
        "--memory-limit 2GiB --num-gpu-blocks-override 8 --max-model-len 1000",
    ],
)
@pytest.mark.parametrize("beside_another", [False, True])
def test_every_setting_that_a_refusal_offers_fits(plan, config_360m, folder, flags, beside_another):
    models = (config_360m, folder) if beside_another else (config_360m,)
    status, text = plan(*models, *flags.split())
    assert status != 0
    assert len(text.strip().splitlines()) == 1
    remedies = re.findall(r"with (--[a-z-]+) (\w+)", text)
    assert remedies
    for remedy in remedies:
        assert plan(*models, *flags.split(), *remedy)[0] == 0, text


@pytest.mark.parametrize(
    ("flags", "formats"),
    [
        ("--memory-limit 200MiB", []),
        ("--memory-limit 600MiB", ["--quantization int4"]),
        ("--memory-limit 850MiB", ["--quantization int8"]),
        (
            "--memory-limit 1150MiB --max-model-len 8192",
            ["--quantization int8", "--kv-cache-dtype int8"],
        ),
    ],
)
def test_a_refusal_offers_the_most_exact_formats_that_fit(plan, config_360m, flags, formats):
    _, text = plan(config_360m, *flags.split())
    assert "does not fit" in text
    assert re.findall(r"--[a-z-]+ int\d", text) == formats


def test_a_context_that_does_not_fit_is_lowered_and_then_runs_whole(folder, caplog):
    limit = started(folder).non_kv_bytes + 8 * MIB
    with caplog.at_level(logging.WARNING, "ebbtide"):
        driver = Driver(folder, memory_limit=limit)
    assert "lowered from 8,192 to 512 tokens" in caplog.text
    request = driver.add("a", 500, 12)
    driver.run()
    assert (driver.limits["a"].max_model_len, len(driver.tokens[request])) == (512, 12)
    driver.host.close()


def test_vllms_settings_map_onto_the_plan(folder):
    assert started(folder, gpu_memory_utilization=0.25).limit == 2 * GIB
    plan = started(folder, num_gpu_blocks_override=8)
    assert (plan.models[0].context, plan.cache_sizes()[0]) == (128, "KV cache size: 128 tokens")
    plan = started(folder, kv_cache_memory_bytes=10_000 * KV_BYTES_PER_TOKEN)
    assert plan.cache_sizes()[0] == "KV cache size: 10,000 tokens"
    with pytest.raises(SettingsError, match="only one"):
        started(folder, gpu_memory_utilization=0.5, memory_limit="1GiB")


def test_the_default_limit_follows_what_is_available(folder):
    assert started(folder, machine=FakeMachine(8 * GIB, 2 * GIB)).limit == int(0.92 * 2 * GIB)


def test_a_busy_host_is_no_reason_to_refuse_but_a_small_one_is(folder):
    assert started(folder, machine=FakeMachine(8 * GIB, MIB)).models[0].context >= 2048
    with pytest.raises(SettingsError, match="does not fit"):
        started(folder, machine=FakeMachine(32 * MIB, MIB))


def test_a_limit_above_the_hosts_memory_is_lowered_to_it(folder):
    assert started(folder, memory_limit="100GiB").limit == 8 * GIB


def test_static_caches_divide_the_room_and_are_backed_at_start(folder):
    limit = started(folder, "ab", max_model_len=512).non_kv_bytes + 40 * MIB
    driver = Driver(folder, "ab", max_model_len=512, elastic_kv=False, memory_limit=limit)
    assert [driver.model(name).kv_pages["spare"] for name in "ab"] == [20 * MIB] * 2
    driver.host.close()


def test_a_sliding_window_lets_a_long_context_fit_in_little_memory(tmp_path):
    types = ["sliding_attention"] * 3 + ["full_attention"]
    mixed = write_kv_heavy_model(tmp_path, sliding_window=32, layer_types=types)
    least = started(mixed).least_limit
    driver = Driver(mixed, memory_limit=least, max_model_len=1024)
    assert driver.host.plan.kv_bytes < 1024 * KV_BYTES_PER_TOKEN * 0.7
    requests = [driver.add("a", 1000, 24, seed) for seed in range(3)]
    driver.run()
    assert [len(driver.tokens[request]) for request in requests] == [24] * 3
    driver.host.close()
