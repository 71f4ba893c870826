"""Hybrid models at their published widths, with random weights, against transformers and llama.cpp.

    python benchmarks/real_widths.py [MODEL ...] --configs DIR --llama-cpp DIR --peer-python FILE
    python benchmarks/real_widths.py Qwen3.5-27B --save DIR --configs DIR ...

A model keeps one layer of each kind, a few experts and 4,096 tokens. Each engine prefills 1,900
tokens in chunks and decodes 100 more. Ebbtide reads safetensors against transformers in fp32, and
the bf16 file that llama.cpp's converter made against llama.cpp. The exit status is 1 if the median
KL divergence of the prefill or of the decode is above 0.001.

With --save, nothing is compared. The model keeps its first four layers, all experts and the whole
vocabulary, and is left there for measuring speed: as safetensors, and as GGUF in bf16 and Q4_K_M.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import islice, product
from pathlib import Path

import numpy as np
import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.initialization import no_init_weights

from ebbtide.backends.cpu.runner import StepShape
from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model, fetch_model
from ebbtide.platform.system import default_num_threads
from ebbtide.types.step import SamplerSpec

NUM_PREFILLED, NUM_DECODED, CHUNK = 1900, 100, 380
VOCAB_SIZE = 4096
MOST_KL = 0.001
LEFT_OUT = ("auto_map", "quantization_config", "dtype", "torch_dtype")
LEFT_OUT += ("mtp_num_hidden_layers", "num_nextn_predict_layers")  # transformers makes no MTP head
PEERS = Path(__file__).with_name("peers")


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


QWEN = layers("linear_attention", "full_attention")
NEMOTRON = {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E"}
# A published config.json, or a model type for transformers' defaults; and what is cut.
MODELS = {
    "Qwen3.5-27B": ("Qwen--Qwen3.5-27B.json", QWEN),
    "Qwen3.5-35B-A3B": ("Qwen--Qwen3.5-35B-A3B.json", QWEN | {"num_experts": 16}),
    "Qwen3-Next": ("qwen3_next", QWEN | {"num_experts": 16}),
    "LFM2": ("lfm2", layers("conv", "full_attention")),
    "LFM2-MoE": (
        "lfm2_moe",
        layers("conv", "full_attention") | {"num_dense_layers": 1, "num_experts": 8},
    ),
    "LFM3": ("lfm3", layers("conv", "sliding_attention", "full_attention")),
    "Nemotron-3-Nano": (
        "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16.json",
        NEMOTRON | {"n_routed_experts": 12},
    ),
    "Nemotron-3-Super": (
        "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8.json",
        NEMOTRON | {"n_routed_experts": 32},
    ),
    "Granite-4": (
        "granitemoehybrid",
        layers("mamba", "attention")
        # By default the multipliers are 1, and each of the few experts is as wide as a dense MLP.
        | {"embedding_multiplier": 1.5, "residual_multiplier": 0.6, "logits_scaling": 1.3}
        | {"attention_multiplier": 0.07, "intermediate_size": 768},
    ),
}


def config_values(args, name):
    source, cuts = MODELS[name]
    values = {"model_type": source}
    if source.endswith(".json"):
        values = json.loads((args.configs / source).read_text())
        values = values.get("text_config", values)
    values = {key: value for key, value in values.items() if key not in LEFT_OUT}
    values |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": 0}
    if not args.save:
        return values | cuts | {"vocab_size": VOCAB_SIZE}
    if "layer_types" not in values:
        sys.exit(f"--save takes a model whose config lists its layer_types, and {name}'s does not.")
    return values | layers(*values["layer_types"][:4])


def random_model(values, dtype):
    """Its values are those of bf16. A product keeps its input's variance."""
    config = AutoConfig.for_model(**values)
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, experts_implementation="eager"
        )
    model.tie_weights()
    torch.manual_seed(0)
    noise = torch.randn(2**22)  # each row is a window into this, since a copy is quicker
    adds_one = config.model_type.startswith("qwen")
    biases = [(name, each) for name, each in model.named_buffers() if name.endswith("_bias")]
    for name, weight in [*model.named_parameters(), *biases]:
        width = weight.shape[-1]
        if name.endswith("dt_bias"):
            weight.data.copy_(torch.linspace(-7, 1, width)[torch.randperm(width)].bfloat16())
            continue
        scaled = noise * (2 if "lm_head" in name or "embed" in name else 1) / width**0.5
        if "embed" in name and not config.tie_word_embeddings:
            scaled = noise  # tokens must differ enough to go to different experts
        elif weight.ndim == 1:
            is_factor = name.endswith(".weight") and ("linear_attn" in name or not adds_one)
            scaled = noise / 5 + is_factor if name.endswith((".weight", "bias")) else noise
        windows, rows = scaled.bfloat16().to(dtype).unfold(0, width, 1), weight.data.view(-1, width)
        torch.index_select(windows, 0, torch.randperm(len(windows))[: len(rows)], out=rows)
    return model.eval()


def sharpen_attention(model):
    """Or it would average over all the tokens, to nearly nothing, and its errors would not show."""
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "q_norm.weight", "q_layernorm.weight")):
            is_offset = "norm" in name and model.config.model_type.startswith("qwen")
            weight.data = (3 * weight.data + 2 * is_offset).bfloat16().float()


def save(model, values, folder):
    """With a made-up tokenizer: an end token, the bytes, and then their pairs and triples."""
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="2GB")
    config = json.loads((folder / "config.json").read_text())
    # As published, since transformers renames Granite's layer types and drops Nemotron's count.
    config |= {key: values[key] for key in ("layer_types", "num_hidden_layers") if key in values}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = ("".join(each) for size in (1, 2, 3) for each in product(alphabet, repeat=size))
    tokens = ["<|endoftext|>", *islice(words, config["vocab_size"] - 1)]
    merges = [(token[:-1], token[-1]) for token in tokens[1 + len(alphabet) :]]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokens[0]).save_pretrained(folder)


def run_peer(args, script, *words, given=""):
    command = [args.peer_python, PEERS / script, *map(str, words)]
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-3000:]}\n{script} failed.")


def convert(args, values, folder, target):
    words = [args.llama_cpp, folder, "--outtype", "bf16", "--outfile", target]
    if values["model_type"].startswith("qwen"):
        words.append("--no-mtp")
    run_peer(args, "convert_random.py", *words)


def our_logits(path, chunks, num_threads):
    settings, length = ModelSettings(str(path)), sum(map(len, chunks))
    model = build_model(fetch_model(settings), settings)
    rig = Standalone(model, num_threads, StepShape(CHUNK, 1, 16, 0), length)
    rig.tables.tokens[0, :length] = np.concatenate(chunks)
    rows = []
    for chunk in chunks:
        step = Chunk(0, len(rows), len(chunk), num_outputs=len(chunk))
        rows.extend(rig.runner.logits_of(rig.batch([step], SamplerSpec(prompt_len=length))))
    return np.array(rows)


def report(name, peer, ours, theirs):
    ours, theirs = (torch.as_tensor(each).double().log_softmax(-1) for each in (ours, theirs))
    kl = (theirs.exp() * (theirs - ours)).sum(-1)
    medians = [part.median() for part in kl.split([NUM_PREFILLED, NUM_DECODED])]
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).double().mean()
    cells = [name, peer, *(f"{each:.1e}" for each in (*medians, kl.mean())), f"{agreement:.1%}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return all(each <= MOST_KL for each in medians)


def compare(args, name, scratch):
    values, folder, file = config_values(args, name), scratch / "model", scratch / "model.gguf"
    token_ids = np.random.default_rng(0).integers(VOCAB_SIZE, size=NUM_PREFILLED + NUM_DECODED)
    cuts = [*range(CHUNK, NUM_PREFILLED, CHUNK), *range(NUM_PREFILLED, len(token_ids))]
    chunks = [chunk.tolist() for chunk in np.split(token_ids, cuts)]
    model = random_model(values, torch.float32)
    sharpen_attention(model)
    with torch.no_grad():
        expected = model(torch.tensor(token_ids[None]), use_cache=False).logits[0]
    save(model, values, folder)
    del model
    passed = report(name, "transformers", our_logits(folder, chunks, args.threads), expected)
    if not args.llama_cpp:
        return passed
    convert(args, values, folder, file)
    saved = scratch / "logits.npy"
    run_peer(args, "llama_cpp_tools.py", "logits", file, saved, args.threads, given=str(chunks))
    return (
        report(name, "llama.cpp", our_logits(file, chunks, args.threads), np.load(saved)) & passed
    )


def save_for_speed(args, name):
    values, folder = config_values(args, name), args.save / name
    save(random_model(values, torch.bfloat16), values, folder)
    if args.llama_cpp:
        exact, small = (args.save / f"{name}-{kind}.gguf" for kind in ("BF16", "Q4_K_M"))
        convert(args, values, folder, exact)
        run_peer(args, "llama_cpp_tools.py", "quantize", exact, small, "Q4_K_M")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", default=list(MODELS), metavar="MODEL", help=", ".join(MODELS))
    add("--configs", type=Path, required=True, metavar="DIR", help="has OWNER--NAME.json files")
    add("--llama-cpp", type=Path, metavar="DIR", help="its source; without it, no GGUF is made")
    add("--peer-python", default=sys.executable, help="with llama_cpp and what the converter needs")
    add("--save", type=Path, metavar="DIR")
    add("--threads", type=int, default=default_num_threads())
    args = parser.parse_args()
    if unknown := set(args.models).difference(MODELS):
        parser.error(f"{min(unknown)} is not one of {', '.join(MODELS)}")
    torch.set_num_threads(args.threads)
    if args.save:
        for name in args.models:
            save_for_speed(args, name)
        return 0
    titles = ["model", "against", "median KL, prefill", "decode", "mean KL", "same best token"]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    verdicts = []
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            verdicts.append(compare(args, name, Path(scratch)))
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
