"""Each family's decode speed at one sequence, as a share of what the memory's bandwidth allows.

The weights are random and have a published model's widths, with the layers cut to fit a size.
Since that leaves the output head too large a part, the layers' own share is given too.

    python benchmarks/families.py [qwen3_moe gpt2 ...] [--gib 2]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from ebbtide.backends.cpu.runner import StepShape
from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.bench.offline.limits import describe, measure_limits
from ebbtide.bench.offline.roofline import model_cost
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model
from ebbtide.platform.system import default_num_threads
from ebbtide.types.sizes import GIB
from ebbtide.types.step import SamplerSpec
from ebbtide.weights.files import locate_model

TARGET = 0.7
COLUMNS = ("vocab_size", "hidden_size", "intermediate_size")
COLUMNS += ("num_attention_heads", "num_key_value_heads", "head_dim")


def sizes(*values, **others):
    return dict(zip(COLUMNS, values, strict=True)) | others


# By model type: a published model, its number of layers, and the rest of its shape.
MODELS = {
    "llama": ("Llama-3.1-8B", 32, sizes(128_256, 4096, 14_336, 32, 8, 128)),
    "mistral": ("Mistral-7B", 32, sizes(32_000, 4096, 14_336, 32, 8, 128)),
    "mixtral": ("Mixtral-8x7B", 32, sizes(32_000, 4096, 14_336, 32, 8, 128)),
    "qwen2": ("Qwen2.5-7B", 28, sizes(152_064, 3584, 18_944, 28, 4, 128)),
    "qwen3": ("Qwen3-4B", 36, sizes(151_936, 2560, 9728, 32, 8, 128, tie_word_embeddings=True)),
    "qwen3_moe": ("Qwen3-30B-A3B", 48, sizes(151_936, 2048, 6144, 32, 4, 128, norm_topk_prob=True)),
    "gemma2": ("Gemma-2-2B", 26, sizes(256_000, 2304, 9216, 8, 4, 256)),
    "gemma3_text": ("Gemma-3-4B", 34, sizes(262_208, 2560, 10_240, 8, 4, 256)),
    "phi3": ("Phi-3-mini", 32, sizes(32_064, 3072, 8192, 32, 32, 96)),
    "smollm3": ("SmolLM3-3B", 36, sizes(128_256, 2048, 11_008, 16, 4, 128)),
    "opt": (
        "OPT-1.3B",
        24,
        {"vocab_size": 50_272, "hidden_size": 2048, "ffn_dim": 8192, "num_attention_heads": 32},
    ),
    "gpt2": ("GPT-2 XL", 48, {"vocab_size": 50_257, "n_embd": 1600, "n_head": 25}),
}


def dummy_model(model_type, num_layers):
    layers_key = "n_layer" if model_type == "gpt2" else "num_hidden_layers"
    config = {"model_type": model_type, layers_key: num_layers, **MODELS[model_type][2]}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        settings = ModelSettings(folder, load_format="dummy")
        return build_model(locate_model(settings, with_weights=False), settings)


def layers_that_fit(model_type, num_bytes):
    """Counts the layers alone, with all their experts. At least one."""
    cost = model_cost(dummy_model(model_type, 1))
    idle = sum((each.num_experts - each.top_k) * each.expert_weights for each in cost.moe_layers)
    return min(max(round(num_bytes / (2 * (cost.body + idle))), 1), MODELS[model_type][1])


def time_steps(model, num_threads, num_steps):
    """The median seconds of a step, and of its layers. The tokens vary, and so do their experts."""
    shape = StepShape(max_tokens=1, max_slots=1, block_size=16, max_top_logprobs=0)
    rig = Standalone(model, num_threads, shape, num_steps)
    rig.tables.tokens[0] = np.random.default_rng(0).integers(model.vocab_size, size=num_steps + 1)
    steps, layers = [], []
    for position in range(num_steps):
        batch = rig.batch([Chunk(0, position, 1)], SamplerSpec(prompt_len=0))
        rig.runner.start_profile()
        start = time.perf_counter()
        rig.runner.submit(batch)
        rig.runner.collect()
        steps.append(time.perf_counter() - start)
        ends = [s for s in rig.runner.stop_profile() if s.name in ("output head", "sampling")]
        layers.append(steps[-1] - sum(span.end_ns - span.start_ns for span in ends) / 1e9)
    rig.runner.unload_weights()
    rig.pool.close()
    return median(steps), median(layers), rig.runner.weight_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--gib", type=float, default=2, help="of layers (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=7, help="default: %(default)s")
    parser.add_argument("--num-threads", type=int, default=default_num_threads())
    args = parser.parse_args()
    for name in set(args.families) - set(MODELS):
        parser.error(f"{name} is not one of {', '.join(MODELS)}")

    limits = measure_limits(args.num_threads)
    print(describe(limits))
    print("| widths of | layers | GiB held | GB a token | tokens/s | of the limit | layers alone |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    shares = []
    for model_type in args.families or MODELS:
        num_layers = layers_that_fit(model_type, args.gib * GIB)
        model = dummy_model(model_type, num_layers)
        cost = model_cost(model)
        step, layers, held = time_steps(model, args.num_threads, args.steps)
        shares.append(cost.weight_bytes / limits.bandwidth / step)
        print(
            f"| {MODELS[model_type][0]} | {num_layers} | {held / GIB:.1f} "
            f"| {cost.weight_bytes / 1e9:.2f} | {1 / step:.1f} | {shares[-1]:.0%} "
            f"| {2 * cost.body / limits.bandwidth / layers:.0%} |",
            flush=True,
        )
    return 0 if min(shares) >= TARGET else 1


if __name__ == "__main__":
    raise SystemExit(main())
