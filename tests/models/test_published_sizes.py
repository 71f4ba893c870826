"""`ebbtide plan` on every published config, against the weights' bytes worked out by hand."""

import json

import pytest

from tests.checkpoints import write_json
from tests.models.test_published_configs import plan, weight_bytes

BF16, FP8, NVFP4, MXFP4 = 2, 1, (4 + 8 / 16) / 8, (4 + 8 / 32) / 8  # bytes a weight
NOT_YET = ("bge_large", "Qwen--Qwen3-VL-4B-Instruct", "Qwen--Qwen3-VL-30B-A3B-Instruct")


def attention(hidden, heads, kv_heads, size, gated=False, kv_matrices=2):
    return hidden * size * ((3 if gated else 2) * heads + kv_matrices * kv_heads)


def mlp(hidden, inner, matrices=3):
    return matrices * hidden * inner


def qwen3_5(hidden, layers, heads, kv_heads, value_heads, inner, mixers=BF16, rest=BF16):
    """One layer in four has attention. The MTP head is one more, and is never quantised."""
    full = attention(hidden, heads, kv_heads, 256, gated=True)
    recurrent = hidden * 128 * (2 * 16 + 3 * value_heads)
    body = layers * ((full + 3 * recurrent) / 4 * mixers + mlp(hidden, inner) * rest)
    mtp = full + mlp(hidden, inner) + 2 * hidden**2
    return body + BF16 * mtp + 248_320 * hidden * (BF16 + rest)


def gemma4(hidden, layers, heads, kv_heads):
    """Its attention and its tied embeddings. One layer in six is global, with K as V."""
    local = attention(hidden, heads, kv_heads, 256)
    whole = attention(hidden, heads, kv_heads // 4, 512, kv_matrices=1)
    return BF16 * (layers * (5 * local + whole) / 6 + 262_144 * hidden)


def nemotron(hidden, mamba_layers, mamba_heads, attention_layers, routed, shared, experts=BF16):
    """As many layers have experts as have Mamba2."""
    mamba = hidden * (3 * 64 * mamba_heads + 2 * 8 * 128 + mamba_heads)
    rest = attention_layers * attention(hidden, 32, 2, 128) + 2 * 131_072 * hidden
    return mamba_layers * (BF16 * mamba + experts * (routed + shared)) + BF16 * rest


def gpt_oss(layers, experts):
    layer = BF16 * attention(2880, 64, 8, 64) + MXFP4 * experts * mlp(2880, 2880)
    return layers * layer + BF16 * 2 * 201_088 * 2880


GEMMA_26B = gemma4(2816, 30, 16, 8) + BF16 * 30 * mlp(2816, 2112)
NANO = (2688, 23, 64, 6, 128 * mlp(2688, 1856, 2), mlp(2688, 3712, 2))
SUPER = (4096, 40, 128, 8, 512 * mlp(1024, 2688, 2), mlp(4096, 5376 + 1024, 2))
LATENT_ATTENTION = 7168 * (1536 + 576) + 128 * (1536 * 192 + 512 * 256 + 128 * 7168)
DEEPSEEK = 61 * LATENT_ATTENTION + 3 * mlp(7168, 18_432) + 58 * 257 * mlp(7168, 2048)
LIGHTNING = "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4"
LIGHTNING_MTP = attention(2688, 32, 2, 128) + sum(NANO[-2:]) + 2 * 2688**2
BY_HAND = {
    "Qwen--Qwen3-30B-A3B-FP8": FP8 * 48 * (attention(2048, 32, 4, 128) + 128 * mlp(2048, 768))
    + BF16 * 2 * 151_936 * 2048,
    "Qwen--Qwen3.5-27B": qwen3_5(5120, 64, 24, 4, 48, 17_408),
    "Qwen--Qwen3.5-35B-A3B": qwen3_5(2048, 40, 16, 2, 32, 257 * 512),
    "Qwen--Qwen3.5-122B-A10B": qwen3_5(3072, 48, 32, 2, 64, 257 * 1024),
    "nvidia--Qwen3.6-27B-NVFP4": qwen3_5(5120, 64, 24, 4, 48, 17_408, FP8, NVFP4),
    "nvidia--Qwen3.6-35B-A3B-NVFP4": qwen3_5(2048, 40, 16, 2, 32, 257 * 512, FP8, NVFP4),
    "qwen3_embedding_8b": BF16
    * (36 * (attention(4096, 32, 8, 128) + mlp(4096, 12_288)) + 2 * 151_665 * 4096),
    "deepseek_v3": BF16 * (DEEPSEEK + 2 * 129_280 * 7168),
    "google--gemma-4-26B-A4B": GEMMA_26B + BF16 * 30 * 128 * mlp(2816, 704),
    "nvidia--Gemma-4-26B-A4B-NVFP4": GEMMA_26B + NVFP4 * 30 * 128 * mlp(2816, 704),
    "nvidia--Gemma-4-31B-IT-NVFP4": gemma4(5376, 60, 32, 16) + NVFP4 * 60 * mlp(5376, 21_504),
    "meta-models--Muse-Glimmer-30B": BF16
    * (52 * (attention(6656, 32, 2, 128, gated=True) + mlp(6656, 19_968)) + 2 * 202_048 * 6656),
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": nemotron(*NANO),
    # These two tell of their quantisation only in hf_quant_config.json.
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": nemotron(*SUPER),
    LIGHTNING: nemotron(*NANO) + BF16 * LIGHTNING_MTP,
    "openai--gpt-oss-20b": gpt_oss(24, 32),
    "openai--gpt-oss-120b": gpt_oss(36, 128),
}


@pytest.fixture
def configs(shared_data):
    return shared_data / "models" / "configs"


def test_every_config_is_counted(configs):
    assert {path.stem for path in configs.glob("*.json")} == {*BY_HAND, *NOT_YET}


@pytest.mark.parametrize("name", BY_HAND)
def test_the_plan_has_the_weights_at_their_size_on_disk(configs, name, tmp_path, capsys, caplog):
    config = json.loads((configs / f"{name}.json").read_text())
    config.pop("auto_map", None)  # DeepSeek's gets a notice, since its code is not run
    printed = plan(tmp_path, config, capsys, caplog, "--memory-limit", "2000GiB")
    assert weight_bytes(printed) == pytest.approx(BY_HAND[name], rel=0.03)


def test_the_plan_follows_modelopts_own_file(configs, tmp_path, capsys, caplog):
    skipped = [
        "lm_head",
        "mtp*",
        "*mixer.in_proj",
        "*mixer.out_proj",
        "backbone.layers.*.mixer.?_proj",
    ]
    stated = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": skipped}
    write_json(tmp_path / "hf_quant_config.json", {"quantization": stated})
    config = json.loads((configs / f"{LIGHTNING}.json").read_text())
    printed = plan(tmp_path, config, capsys, caplog)
    expected = nemotron(*NANO, experts=NVFP4) + BF16 * LIGHTNING_MTP
    assert weight_bytes(printed) == pytest.approx(expected, rel=0.03)
