"""Measures a batch of the base model and several LoRA adapters against the same batch without any.

The adapters are random, on all seven projections of a Llama-shaped model. Each answer of the mixed
batch is first compared with its solo run, bit for bit.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from pairs import DEFAULT_PAIRS, compare
from safetensors.numpy import save_file

from ebbtide import LLM, CompletionOutput, SamplingParams
from ebbtide.bench import options
from ebbtide.bench.offline.common import random_prompts
from ebbtide.bench.offline.workloads import STANDARD_MODEL
from ebbtide.bench.report.results import cpu_name
from ebbtide.config.model import ModelSettings
from ebbtide.lora.adapter import CONFIG, WEIGHTS
from ebbtide.lora.request import LoRARequest
from ebbtide.weights.files import locate_model
from ebbtide.weights.safetensors_file import open_safetensors


def write_adapters(folder: Path, model: str, count: int, rank: int) -> list[LoRARequest]:
    files = locate_model(ModelSettings(model), with_weights=True).weight_files
    shapes = {
        f"base_model.model.{name.removesuffix('.weight')}": tensor.shape
        for path in files
        for name, tensor in open_safetensors(path).items()
        if name.endswith("_proj.weight")
    }
    random, adapters = np.random.default_rng(0), []
    for number in range(1, count + 1):
        tensors = {}
        for module, (outputs, inputs) in shapes.items():
            for letter, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                values = random.standard_normal(shape, np.float32) * np.float32(0.02)
                tensors[f"{module}.lora_{letter}.weight"] = values
        own = folder / str(number)
        own.mkdir()
        save_file(tensors, own / WEIGHTS)
        (own / CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": 2 * rank}))
        adapters.append(LoRARequest(own.name, number, str(own)))
    return adapters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=STANDARD_MODEL)
    parser.add_argument("--adapters", type=options.count, default=8)
    parser.add_argument("--rank", type=options.count, default=8)
    parser.add_argument("--requests", type=options.count, default=9, help="they take turns")
    parser.add_argument("--input-len", type=options.count, default=32)
    parser.add_argument("--output-len", type=options.count, default=32)
    parser.add_argument("--quantization")
    parser.add_argument("--pairs", type=options.count, default=DEFAULT_PAIRS)
    args = parser.parse_args()

    settings = {"enable_lora": True, "speculative_config": "off", "quantization": args.quantization}
    with tempfile.TemporaryDirectory() as folder, LLM(args.model, **settings) as llm:
        kinds = [None, *write_adapters(Path(folder), args.model, args.adapters, args.rank)]
        mixed = [kinds[index % len(kinds)] for index in range(args.requests)]
        lengths = [args.input_len] * args.requests
        prompts = random_prompts(np.random.default_rng(0), len(llm.get_tokenizer()), lengths)
        params = SamplingParams(temperature=0, max_tokens=args.output_len, ignore_eos=True)
        scored = params.clone()
        scored.logprobs = 1

        def answers(some: slice) -> list[CompletionOutput]:
            llm.reset_prefix_cache()
            outputs = llm.generate(prompts[some], scored, lora_request=mixed[some], use_tqdm=False)
            return [each.outputs[0] for each in outputs]

        def throughput(adapters: list[LoRARequest | None] | None) -> float:
            llm.reset_prefix_cache()
            start = time.perf_counter()
            llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
            return args.requests * args.output_len / (time.perf_counter() - start)

        together = answers(slice(None))[: len(kinds)]
        alone = [answers(slice(index, index + 1))[0] for index in range(len(together))]
        if together != alone:
            raise SystemExit("An answer in the batch differs from its solo run.")
        result = compare(lambda: throughput(None), lambda: throughput(mixed), args.pairs)
    print(f"{args.model} on {cpu_name()}: {args.requests} requests, {args.adapters} adapters")
    print(f"{len(alone)} answers equal their solo runs")
    print(result.describe("output tokens/s with adapters over without"))


if __name__ == "__main__":
    main()
