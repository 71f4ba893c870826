"""Measures how much of `LLM.generate` is spent outside the native step, and the text layer's part.

python benchmarks/python_overhead.py [MODEL] [--requests 1] [--prompt 128] [--output 128]
"""

import argparse
import statistics
import time

import numpy as np

from ebbtide import LLM, SamplingParams
from ebbtide.backends.cpu.runner import CpuRunner
from ebbtide.llm.calls import Calls


class Stopwatch:
    """Adds up the time spent in the given methods of a class."""

    def __init__(self, owner: type, *names: str) -> None:
        self.seconds = 0.0
        for name in names:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, method):
        def timed(*args):
            start = time.perf_counter()
            result = method(*args)
            self.seconds += time.perf_counter() - start
            return result

        return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--requests", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--output", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    runner = Stopwatch(CpuRunner, "submit", "collect")
    rendering = Stopwatch(Calls, "on_outputs")
    params = SamplingParams(temperature=0, max_tokens=args.output, ignore_eos=True)
    random = np.random.default_rng(0)
    rows = []
    with LLM(args.model, speculative_config="off") as llm:
        llm.generate([1], use_tqdm=False)
        for _ in range(args.repeats):
            prompts = random.integers(len(llm.get_tokenizer()), size=(args.requests, args.prompt))
            runner.seconds = rendering.seconds = 0.0
            start = time.perf_counter()
            llm.generate(prompts.tolist(), params, use_tqdm=False)
            seconds = time.perf_counter() - start
            rows.append((seconds, 1 - runner.seconds / seconds, rendering.seconds))
    seconds, outside, rendering_seconds = map(statistics.median, zip(*rows, strict=True))
    print(f"wall time: {seconds:.3f} s")
    print(f"outside the runner: {outside:.2%}")
    print(f"rendering: {rendering_seconds / args.requests / args.output * 1e6:.1f} us a token")


if __name__ == "__main__":
    main()
