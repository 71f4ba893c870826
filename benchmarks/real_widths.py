"""Models at their published widths, with random weights, against transformers and llama.cpp.

    python benchmarks/real_widths.py [MODEL ...] --configs DIR --llama-cpp DIR --peer-python FILE
    python benchmarks/real_widths.py Qwen3.5-27B --save DIR --configs DIR --llama-cpp DIR ...

A model keeps one layer of each kind, a few experts and 4,096 tokens (published_widths.py). Each
engine prefills 1,900 tokens in chunks, or more if the model's window is longer, and decodes 100.
Ebbtide reads safetensors against transformers in fp32, and the bf16 file that llama.cpp's converter
made against llama.cpp. The exit status is 1 if the median KL divergence of the prefill or of the
decode is above 0.001.

With --save, nothing is compared. The model keeps a few layers, all experts and the whole
vocabulary, and is left there for family_speed.py, as GGUF files in bf16 and in 4 bits.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from published_widths import MODELS, layers
from random_checkpoints import random_model, save, save_without_matrices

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


def config_values(args, name):
    widths = MODELS[name]
    values = widths.source
    if isinstance(values, str):
        values = json.loads((args.configs / values).read_text())
        values = values.get("text_config", values)
    values = {key: value for key, value in values.items() if key not in LEFT_OUT}
    values |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": 0}
    if not args.save:
        values |= widths.checked | {"vocab_size": VOCAB_SIZE}
        if values["model_type"] == "gemma4_text":
            values["vocab_size_per_layer_input"] = VOCAB_SIZE
    elif widths.timed or "layer_types" in values:
        values |= widths.timed or layers(*values["layer_types"][:4])
    else:
        sys.exit(f"--save needs to be told which layers of {name} to keep, in published_widths.py.")
    return widths.multimodal | {"text_config": values} if widths.multimodal else values


def run_peer(args, script, *words, given=""):
    command = [args.peer_python, PEERS / script, *map(str, words)]
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-3000:]}\n{script} failed.")


def converter_arguments(values, folder):
    has_mtp = values["model_type"].startswith(("qwen3_5", "qwen3_next"))
    return [folder, "--outtype", "bf16", *["--no-mtp"] * has_mtp]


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
    medians = [part.median() for part in kl.split([len(kl) - NUM_DECODED, NUM_DECODED])]
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).double().mean()
    cells = [name, peer, *(f"{each:.1e}" for each in (*medians, kl.mean())), f"{agreement:.1%}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return all(each <= MOST_KL for each in medians)


def compare(args, name, scratch):
    values, folder, file = config_values(args, name), scratch / "model", scratch / "model.gguf"
    model = random_model(values, torch.float32)
    MODELS[name].adjust(model)
    window = getattr(model.config.get_text_config(), "sliding_window", None) or 0
    num_prefilled = max(NUM_PREFILLED, window + NUM_DECODED)
    token_ids = np.random.default_rng(0).integers(VOCAB_SIZE, size=num_prefilled + NUM_DECODED)
    cuts = [*range(CHUNK, num_prefilled, CHUNK), *range(num_prefilled, len(token_ids))]
    chunks = [chunk.tolist() for chunk in np.split(token_ids, cuts)]
    with torch.no_grad():
        expected = model(torch.tensor(token_ids[None]), use_cache=False).logits[0]
    save(model, values, folder)
    del model
    passed = report(name, "transformers", our_logits(folder, chunks, args.threads), expected)
    if not args.llama_cpp:
        return passed
    words = converter_arguments(values, folder)
    run_peer(args, "convert_random.py", args.llama_cpp, *words, "--outfile", file)
    saved = scratch / "logits.npy"
    run_peer(args, "llama_cpp_tools.py", "logits", file, saved, args.threads, given=str(chunks))
    return (
        report(name, "llama.cpp", our_logits(file, chunks, args.threads), np.load(saved)) & passed
    )


def save_for_speed(args, name, scratch):
    values = config_values(args, name)
    save_without_matrices(values, scratch)
    args.save.mkdir(parents=True, exist_ok=True)
    types = args.types or f"BF16,{MODELS[name].quant}"
    words = converter_arguments(values, scratch)
    run_peer(args, "random_gguf.py", args.llama_cpp, args.save / name, types, *words)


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
    add("--types", metavar="TYPE,TYPE", help="for --save; default: BF16, and Q4_K_M for most")
    add("--threads", type=int, default=default_num_threads())
    args = parser.parse_args()
    if unknown := set(args.models).difference(MODELS):
        parser.error(f"{min(unknown)} is not one of {', '.join(MODELS)}")
    if args.save and not args.llama_cpp:
        parser.error("--save needs --llama-cpp")
    torch.set_num_threads(args.threads)
    if args.save:
        for name in args.models:
            with tempfile.TemporaryDirectory() as scratch:
                save_for_speed(args, name, Path(scratch))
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
