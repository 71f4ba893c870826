"""Runs a pooling model on token ids, and saves random ones with transformers."""

import json
from contextlib import closing

import numpy as np

from tests.engine.hosting import Driver

VOCAB_SIZE = 99
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "max_position_embeddings": 202,
}
_DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 32}
_IDS = dict.fromkeys(("pad", "bos", "eos", "cls", "sep"), 1)
_MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
# By a name of ours: the stem of transformers' classes, and the config.
FAMILIES = {
    "bert": ("Bert", SIZES | {"layer_norm_eps": 0.05}),
    "distilbert": (
        "DistilBert",
        {"vocab_size": 99, "dim": 72, "hidden_dim": 104, "n_layers": 2, "n_heads": 3},
    ),
    "roberta": ("Roberta", SIZES | {"type_vocab_size": 1}),
    "xlm_roberta": ("XLMRoberta", SIZES | {"hidden_act": "relu"}),
    "mpnet": ("MPNet", SIZES),
    "modernbert": (
        "ModernBert",
        SIZES
        | {f"{name}_token_id": at for name, at in _IDS.items()}
        | {"local_attention": 20, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"}
        | {"global_rope_theta": 5000.0, "local_rope_theta": 50.0},
    ),
    "nomic_bert": ("NomicBert", SIZES),
    "qwen3": ("Qwen3", _DECODER),
    "mistral": ("Mistral", _DECODER | {"sliding_window": 21}),
    "both_ways": ("Qwen2", _DECODER | {"is_causal": False}),
    "gemma": (
        "Gemma3Text",
        _DECODER
        | {"use_bidirectional_attention": True, "sliding_window": 22, "layer_types": _MIXED}
        | {"query_pre_attn_scalar": 32},
    ),
}


def save_family(folder, family, head="Model", **changes):
    """Returns transformers' model. Its weights are large enough for every mechanism to show."""
    import torch
    import transformers

    stem, config = FAMILIES[family]
    torch.manual_seed(0)
    config = getattr(transformers, f"{stem}Config")(**config | changes)
    model = getattr(transformers, stem + head)(config).eval()
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.data.normal_(std=1.0 if "relative" in name else 1.1 / weight.shape[1] ** 0.5)
        elif name.endswith("bias"):
            weight.data.normal_(std=0.2)
        else:
            weight.data += torch.rand_like(weight) - 0.5
    model.save_pretrained(folder)
    return model


def some_inputs(lengths=(1, 7, 33, 200)):
    """Any of the ids may be a model's padding, and the longest passes MPNet's farthest bucket."""
    rng = np.random.default_rng(0)
    inputs = [rng.integers(0, VOCAB_SIZE, length, np.int32) for length in lengths]
    inputs[-1][[3, 9]] = 1
    for each in inputs:
        each[-1] = 5
    return inputs


def pooled(folder, inputs, task, token_types=None, **settings):
    """The rows before any activation, in one array."""
    driver = Driver(folder, skip_tokenizer_init=True, **settings)
    with closing(driver.host):
        request_id = driver.pool("a", inputs, task, token_types, use_activation=False)
        driver.run()
        assert driver.reasons[request_id] == "stop", driver.causes[request_id]
        return driver.rows(request_id)


def error_of(ours, expected):
    """The worst row's, against the usual length of a row."""
    assert ours.shape == expected.shape
    usual = np.sqrt(np.square(expected).sum(axis=1).mean())
    return float(np.linalg.norm(ours - expected, axis=1).max() / usual)


def read_config(folder):
    return json.loads((folder / "config.json").read_text())
