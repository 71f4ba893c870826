"""The published configs of Gemma 4, Muse Glimmer and Ministral 3, as `ebbtide plan` sizes them."""

import json
import re

import pytest

from ebbtide.cli import main
from tests.checkpoints import write_json

BF16, KEYS_AND_VALUES = 2, 2
# The size that E2B's config gives, among transformers' defaults.
E2B = {
    "model_type": "gemma4_text",
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": 7 * [*4 * ["sliding_attention"], "full_attention"],
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
E4B = E2B | {
    "hidden_size": 2560,
    "intermediate_size": 10_240,
    "num_hidden_layers": 42,
    "layer_types": 7 * [*5 * ["sliding_attention"], "full_attention"],
    "num_key_value_heads": 2,
    "num_kv_shared_layers": 18,
    "use_double_wide_mlp": False,
}
GEMMA_12B = {
    "model_type": "gemma4_unified_text",
    "hidden_size": 3840,
    "intermediate_size": 15_360,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
}
MINISTRAL_8B = {"model_type": "mistral3", "text_config": {"model_type": "ministral3"}}


def plan(folder, config, capsys, caplog, *flags):
    write_json(folder / "config.json", config)
    assert main(["plan", str(folder), "--memory-limit", "200GiB", *flags]) == 0
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []
    printed = capsys.readouterr()
    assert "does not read" not in printed.err
    return printed.out


def kv_line(full, windowed=None, window=None):
    """Of (layers, KV heads, head size)."""

    def num_bytes(layers, heads, size):
        return f"{layers * heads * size * KEYS_AND_VALUES * BF16:,}"

    more = (
        f", and {num_bytes(*windowed)} more within a window of {window:,} tokens" if window else ""
    )
    return f"KV cache per token: {num_bytes(*full)} bytes{more}\n"


def weight_bytes(printed):
    number, unit = re.search(r"Weights +([\d.,]+) ([MGT])iB", printed).groups()
    return float(number.replace(",", "")) * {"M": 2**20, "G": 2**30, "T": 2**40}[unit]


@pytest.mark.parametrize(
    ("name", "kv", "num_weights"),
    [
        ("google--gemma-4-26B-A4B", [(5, 2, 512), (25, 8, 256), 1024], 25.2e9),
        ("nvidia--Gemma-4-26B-A4B-NVFP4", [(5, 2, 512), (25, 8, 256), 1024], 25.2e9),
        ("nvidia--Gemma-4-31B-IT-NVFP4", [(10, 4, 512), (50, 16, 256), 1024], 30.7e9),
        ("meta-models--Muse-Glimmer-30B", [(13, 2, 128), (39, 2, 128), 2048], 27.85e9),
    ],
)
def test_a_published_config_has_no_unknown_key_and_the_right_sizes(
    shared_data, tmp_path, capsys, caplog, name, kv, num_weights
):
    config = json.loads((shared_data / "models" / "configs" / f"{name}.json").read_text())
    config.pop("quantization_config", None)
    printed = plan(tmp_path, config, capsys, caplog)
    assert kv_line(*kv) in printed
    assert weight_bytes(printed) == pytest.approx(BF16 * num_weights, rel=0.01)


def test_layers_that_share_kv_store_it_once_and_their_table_is_not_loaded(tmp_path, capsys, caplog):
    printed = plan(tmp_path, E2B, capsys, caplog)
    assert kv_line((3, 1, 512), (12, 1, 256), 512) in printed  # of the first 15 layers
    # The table has 2.35e9 weights more.
    assert weight_bytes(printed) == pytest.approx(BF16 * 2.28e9, rel=0.02)


@pytest.mark.parametrize(
    ("config", "num_ranks", "kv"),
    [
        (MINISTRAL_8B, 1, [(34, 8, 128)]),
        (MINISTRAL_8B, 2, [(34, 8, 128)]),
        (E4B, 1, [(4, 2, 512), (20, 2, 256), 512]),
        (GEMMA_12B, 1, [(8, 1, 512), (40, 8, 256), 1024]),
        (GEMMA_12B, 2, [(8, 2, 512), (40, 8, 256), 1024]),  # both ranks hold the one head
    ],
)
def test_a_kv_head_is_counted_once_for_each_rank_that_holds_it(
    tmp_path, capsys, caplog, config, num_ranks, kv
):
    assert kv_line(*kv) in plan(tmp_path, config, capsys, caplog, "-tp", str(num_ranks))
