"""What sharing KV gains on a real model: a repeated prompt, and `n=8`.

python benchmarks/prefix_cache.py
"""

import argparse
import statistics
import time
from contextlib import closing

import numpy as np

from ebbtide import LLM, SamplingParams
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.core import EngineCore
from ebbtide.request import EngineRequest
from ebbtide.types.sizes import MIB
from ebbtide.weights.files import locate_model

RANDOM = np.random.default_rng(0)
HIGHEST_TOKEN_ID = 250  # within every vocabulary


def new_prompt(length: int) -> list[int]:
    return RANDOM.integers(3, HIGHEST_TOKEN_ID, length).tolist()


def seconds(llm: LLM, prompts: list[list[int]], max_tokens: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    start = time.perf_counter()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return time.perf_counter() - start


def repeated_prompt(llm: LLM, length: int) -> None:
    new, repeated = [], []
    for _ in range(3):
        prompt = new_prompt(length)
        new.append(seconds(llm, [prompt], 1))
        repeated.append(seconds(llm, [prompt], 1))
    ratio = statistics.median(first / again for first, again in zip(new, repeated, strict=True))
    print(
        f"first token of {length:,}: new {statistics.median(new) * 1e3:,.0f} ms, "
        f"repeated {statistics.median(repeated) * 1e3:,.0f} ms, {ratio:.1f} times sooner"
    )


def peak_kv_bytes(model: str, length: int, choices: int) -> int:
    settings = EngineSettings.from_keywords(
        model=model, device="cpu", enable_prefix_caching=False, speculative_config="off"
    )
    files = locate_model(settings.model, with_weights=True)
    with closing(EngineCore(settings)) as host:
        host.add_model(files.name, settings, files)
        params = SamplingParams(n=choices, max_tokens=4)
        host.add(files.name, EngineRequest(0, np.array(new_prompt(length), np.int32), params))
        peak = 0
        while host.has_work:
            host.step()
            peak = max(peak, host.stats().models[files.name].kv_pages["live"])
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--input-len", type=int, default=1500)
    args = parser.parse_args()

    with LLM(args.model, speculative_config="off") as llm:
        repeated_prompt(llm, args.input_len)
    one, eight = (peak_kv_bytes(args.model, args.input_len, choices) for choices in (1, 8))
    print(f"live KV pages at the peak: n=1 {one / MIB:,.1f} MiB, n=8 {eight / MIB:,.1f} MiB")


if __name__ == "__main__":
    main()
