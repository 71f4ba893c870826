"""Checkpoints with random weights and a made-up tokenizer, saved as transformers saves them."""

import copy
import json
import math
import struct
from itertools import islice, product

import tokenizers
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_init_weights

LEAST_MATRIX_SIDE = 64  # as in peers/random_gguf.py
_NOISE_SIZE = 2**22  # each row is a window into so many numbers, since a copy is quicker


def empty_model(values, dtype):
    config = AutoConfig.for_model(**copy.deepcopy(values))
    auto = AutoModelForImageTextToText if "text_config" in values else AutoModelForCausalLM
    with no_init_weights():
        model = auto.from_config(config, dtype=dtype, experts_implementation="eager")
    model.tie_weights()
    return model.eval()


def random_model(values, dtype):
    model = empty_model(values, dtype)
    buffers = [each for each in model.named_buffers() if each[0].endswith(("_bias", "_scalar"))]
    randomize([*model.named_parameters(), *buffers], model.config)
    return model


def randomize(named_weights, config):
    """The values are those of bf16. A product keeps its input's variance."""
    torch.manual_seed(0)
    noise = torch.randn(_NOISE_SIZE)
    for name, weight in named_weights:
        width = weight.shape[-1]
        if name.endswith("dt_bias"):
            weight.data.copy_(torch.linspace(-7, 1, width)[torch.randperm(width)].bfloat16())
            continue
        scaled = _scaled(noise, name, weight, config).bfloat16().to(weight.dtype)
        windows, rows = scaled.unfold(0, width, 1), weight.data.view(-1, width)
        torch.index_select(windows, 0, torch.randperm(len(windows))[: len(rows)], out=rows)


def _scaled(noise, name, weight, config):
    if "embed" in name and not config.get_text_config().tie_word_embeddings:
        return noise  # tokens must differ enough to go to different experts
    if weight.ndim > 1:
        return noise * (2 if "lm_head" in name or "embed" in name else 1) / weight.shape[-1] ** 0.5
    if name.endswith(("scale", "_scalar")):
        return noise / 5 + 1
    if not name.endswith((".weight", "bias")):
        return noise
    adds_one = config.model_type.startswith(("qwen3_5", "qwen3_next")) and "linear_attn" not in name
    adds_one |= config.model_type == "muse_glimmer" and "layernorm" in name
    return noise / 5 + (name.endswith(".weight") and not adds_one)


def save(model, values, folder):
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="2GB")
    _finish(values, folder)


def save_without_matrices(values, folder):
    """They are holes in the file, which take no time and no room."""
    with torch.device("meta"):
        model = empty_model(values, torch.bfloat16)
    tensors = model.state_dict()
    if model.config.get_text_config().tie_word_embeddings:
        del tensors["lm_head.weight"]
    tensors = revert_weight_conversion(model, tensors)
    small = {
        name: torch.empty(each.shape, dtype=torch.bfloat16)
        for name, each in tensors.items()
        if each.ndim < 2 or min(each.shape[-2:]) < LEAST_MATRIX_SIDE
    }
    randomize(small.items(), model.config)
    header, size = {}, 0
    for name, each in tensors.items():
        ends = size, size + 2 * math.prod(each.shape)
        header[name], size = {"dtype": "BF16", "shape": each.shape, "data_offsets": ends}, ends[1]
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    with open(folder / "model.safetensors", "wb") as file:
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        start = file.write(struct.pack("<Q", len(text)) + text)
        for name, each in small.items():
            file.seek(start + header[name]["data_offsets"][0])
            file.write(each.view(torch.int16).numpy())
        file.truncate(start + size)
    _finish(values, folder)


def _finish(values, folder):
    config = json.loads((folder / "config.json").read_text())
    saved, given = (each.get("text_config", each) for each in (config, values))
    # As published, since transformers renames Granite's layer types and drops Nemotron's count.
    saved |= {key: given[key] for key in ("layer_types", "num_hidden_layers") if key in given}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    _save_tokenizer(saved["vocab_size"], folder)


def _save_tokenizer(size, folder):
    """An end token, the bytes, and then their pairs and triples."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = ("".join(each) for length in (1, 2, 3) for each in product(alphabet, repeat=length))
    tokens = ["<|endoftext|>", *islice(words, size - 1)]
    merges = [(token[:-1], token[-1]) for token in tokens[1 + len(alphabet) :]]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokens[0]).save_pretrained(folder)
