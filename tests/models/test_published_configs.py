"""The published configs of Gemma 4 and Muse Glimmer, as `ebbtide plan` sizes them."""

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
MINISTRAL_8B = {"model_type": "mistral3", "text_config": {"model_type": "ministral3"}}


def plan(folder, config, capsys, caplog):
    write_json(folder / "config.json", config)
    assert main(["plan", str(folder), "--memory-limit", "200GiB"]) == 0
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
    number, unit = re.search(r"Weights +([\d.,]+) ([MG])iB", printed).groups()
    return float(number.replace(",", "")) * {"M": 2**20, "G": 2**30}[unit]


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
    assert weight_bytes(printed) == pytest.approx(
        BF16 * 2.28e9, rel=0.02
    )  # and 2.35e9 in the table


def test_ministral_3_keeps_every_layers_kv(tmp_path, capsys, caplog):
    assert kv_line((34, 8, 128)) in plan(tmp_path, MINISTRAL_8B, capsys, caplog)
