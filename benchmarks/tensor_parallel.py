"""What splitting a model changes, on the CPU and on the same cores as one rank.

`quality` scores the start of a text in each number format, whole and split, against whole bf16.
`speed` times a prompt, one stream's decoding and 16 streams', in alternating runs.

    python benchmarks/tensor_parallel.py quality TEXT [MODEL] [-tp 2] [--tokens 512]
    python benchmarks/tensor_parallel.py speed TEXT [MODEL] [-tp 2] [--rounds 3]
"""

import argparse
import statistics
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ebbtide import LLM, SamplingParams
from ebbtide.backends.cpu.standalone import Chunk, Rig
from ebbtide.backends.device import Device
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.loader import ModelLoader, open_backend
from ebbtide.memory.pages import Ledger
from ebbtide.models.build import fetch_model
from ebbtide.tokenizer.tokenizer import load_tokenizer
from ebbtide.types.cache import RecurrentStateSpec
from ebbtide.types.sizes import format_bytes
from ebbtide.types.step import SequenceTables

PROMPT_TOKENS, NEW_TOKENS, STREAMS = 256, 16, 16


class Ranks:
    """Runs models on the CPU with no scheduler, to get all their logits."""

    def __init__(self, size):
        self.size = size
        settings = EngineSettings.from_keywords("any", device="cpu", tensor_parallel_size=size)
        self.backend = open_backend(settings, Device.find(settings.device.device))
        self.weight_bytes = 0  # of each rank, for the last model

    def close(self):
        self.backend.close()

    @contextmanager
    def loaded(self, model, context, **keywords):
        keywords |= {"max_model_len": context, "max_num_seqs": 1, "speculative_config": "off"}
        settings = EngineSettings.from_keywords(model, tensor_parallel_size=self.size, **keywords)
        loader = ModelLoader(self.backend, "model", settings, fetch_model(settings.model))
        runner, needs = loader.runner(context), loader.size(context, context)
        self.weight_bytes = needs.weights // self.size
        ledger = Ledger(1 << 40, background=False)
        with closing(self.backend.open_cache(runner, needs, settings, ledger)) as kv:
            runner.load_weights()
            blocks = np.arange(context // 16 + 1, dtype=np.int32)[None]
            tokens = np.zeros((1, context + 1), np.int32)
            num_tables = sum(not isinstance(spec, RecurrentStateSpec) for spec in needs.specs)
            tables = SequenceTables(tokens, (blocks,) * num_tables)
            yield runner, SimpleNamespace(tables=tables, has_states=num_tables < len(kv.pools))
            runner.unload_weights()

    def logprobs(self, model, token_ids, chunk=None, **keywords):
        """[tokens, vocabulary], computed `chunk` tokens at a time."""
        length = len(token_ids)
        with self.loaded(model, length, **keywords) as (runner, rig):
            rig.tables.tokens[0, :length] = token_ids
            parts = []
            for start in range(0, length, chunk or length):
                count = min(chunk or length, length - start)
                batch = Rig.batch(rig, [Chunk(0, start, count, count)])
                parts.append(runner.logits_of(batch))
        logits = np.concatenate(parts)
        logits -= logits.max(axis=1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def mean_kl(exact, other):
    return float((np.exp(exact) * (exact - other)).sum(axis=1, dtype=np.float64).mean())


def measure_quality(args, token_ids):
    token_ids = token_ids[: args.tokens]
    with closing(Ranks(1)) as one, closing(Ranks(args.tp)) as many:
        exact, split = (ranks.logprobs(args.model, token_ids) for ranks in (one, many))
        sizes = map(format_bytes, (one.weight_bytes, many.weight_bytes))
        print("Weights: {} whole, {} on each rank".format(*sizes))
        gaps = np.abs(split - exact)[np.arange(len(token_ids) - 1), token_ids[1:]]
        agreement = (split.argmax(axis=1) == exact.argmax(axis=1)).mean()
        print(
            f"bf16: the text's logprobs differ by {gaps.mean():.5f} on average and {gaps.max():.5f}"
            f" at most; KL {mean_kl(exact, split):.2e}; the same best token {agreement:.1%}"
        )
        for name in args.formats:
            options = {"quantization": name, "quantization_cache_dir": "off"}
            whole, split = (
                mean_kl(exact, ranks.logprobs(args.model, token_ids, **options))
                for ranks in (one, many)
            )
            print(f"{name}: KL {whole:.5f} whole, {split:.5f} split, {split / whole:.2f} times")


def measure_speed(args, token_ids):
    def seconds(llm, prompts, max_tokens):
        params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)
        return time.perf_counter() - start

    singles = [[token] for token in token_ids[:STREAMS]]
    workloads = {  # prompts, new tokens for each, and the tokens that count
        "prompt": ([token_ids[:PROMPT_TOKENS]], 1, PROMPT_TOKENS),
        "1 stream": (singles[:1], NEW_TOKENS, NEW_TOKENS),
        f"{STREAMS} streams": (singles, NEW_TOKENS, STREAMS * NEW_TOKENS),
    }
    plain = {"enable_prefix_caching": False, "speculative_config": "off", "max_model_len": 512}
    with ExitStack() as stack:
        llms = [
            stack.enter_context(LLM(args.model, tensor_parallel_size=size, device="cpu", **plain))
            for size in (1, args.tp)
        ]
        for llm in llms:
            seconds(llm, singles, 2)
        for name, (prompts, max_tokens, count) in workloads.items():
            rounds = [
                [count / seconds(llm, prompts, max_tokens) for llm in llms]
                for _ in range(args.rounds)
            ]
            whole, split = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name}: {whole:.1f} tokens/s whole, {split:.1f} split, {split / whole:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("text", type=Path)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    parser.add_argument("-tp", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--formats", nargs="*", default=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    settings = EngineSettings.from_keywords(args.model)
    tokenizer = load_tokenizer(fetch_model(settings.model), settings)
    token_ids = tokenizer.encode(args.text.read_text()[: 16 * max(args.tokens, PROMPT_TOKENS)])
    (measure_quality if args.measure == "quality" else measure_speed)(args, token_ids)


if __name__ == "__main__":
    main()
