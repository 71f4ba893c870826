"""Llama-3.1-8B's shapes on a GPU, with an elastic KV cache and a static one: `make test-gpu`.

python benchmarks/gpu.py --output gpu.json

Each cache gets a process of its own, set up as a server's engine is, with dummy weights and no
tokenizer. The requests come all at once, then again with the worst sampler while the cache is full,
and then in bursts with idle gaps.
The exit status is 1 if a run fails or the GPU's memory passes the limit.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from ebbtide._blocks import CudaContext
from ebbtide.backends.cuda.discovery import find_gpu
from ebbtide.bench.report.results import check_outputs
from ebbtide.config.engine import EngineSettings
from ebbtide.engine.core import EngineCore
from ebbtide.io.logs import configure_logging
from ebbtide.io.output_files import writing
from ebbtide.io.redaction import redacted_data
from ebbtide.request import EngineRequest
from ebbtide.sampling_params import SamplingParams
from ebbtide.types.errors import EbbtideError
from ebbtide.weights.files import locate_model

FORMAT_VERSION = 1
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
}
WORST_SAMPLER = {
    "top_k": 100,
    "top_p": 0.9,
    "min_p": 0.001,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "logprobs": 20,
}
LATENCIES = ("mean_ttft_ms", "p99_ttft_ms", "mean_tpot_ms", "p99_tpot_ms")
SAMPLE_SECONDS = 0.05


class MemoryWatch(threading.Thread):
    """Samples what the whole GPU has in use, as the driver sees it."""

    def __init__(self, device: str) -> None:
        super().__init__(daemon=True)
        gpu = find_gpu(device)
        self._context = CudaContext(gpu.driver, gpu.ordinal)
        self._peak = 0
        self._stopping = threading.Event()

    def run(self) -> None:
        while not self._stopping.wait(SAMPLE_SECONDS):
            self.used()

    def used(self) -> int:
        free, total = self._context.memory_info()
        self._peak = max(self._peak, total - free)
        return total - free

    def take_peak(self) -> int:
        now = self.used()
        peak, self._peak = self._peak, now
        return peak

    def close(self) -> None:
        self._stopping.set()
        self.join()


class Load:
    """Sends requests to a host. Every instance draws the same ones, and no prompt twice."""

    def __init__(self, host: EngineCore, vocab_size: int, args: argparse.Namespace) -> None:
        self._host = host
        self._vocab_size = vocab_size
        self._args = args
        self._random = np.random.default_rng(0)
        self._num_sent = 0

    def requests(self, count: int, output_len: int, **sampling: object) -> list[EngineRequest]:
        requests = []
        for _ in range(count):
            prompt = self._random.integers(0, self._vocab_size, self._near(self._args.input_len))
            params = SamplingParams(max_tokens=self._near(output_len), **sampling)
            requests.append(EngineRequest(self._num_sent, prompt.astype(np.int32), params))
            self._num_sent += 1
        return requests

    def run(self, requests: list[EngineRequest]) -> np.ndarray:
        """Sends them at once. Rows: seconds to the first token and to the last, and the tokens."""
        first_id = requests[0].request_id
        first, last, counts = seen = np.zeros((3, len(requests)))
        start = time.monotonic()
        for request in requests:
            self._host.add("model", request)
        while self._host.has_work:
            for outputs in self._host.step():
                which = outputs.request_ids - first_id
                first[which[counts[which] == 0]] = last[which] = outputs.time - start
                np.add.at(counts, which, 1)
                for finished in outputs.finished:
                    if finished.reason != "length":
                        raise RuntimeError(f"a request ended early: {finished}")
        return seen

    def idle(self) -> None:
        """Long enough for an elastic cache to give its pages back."""
        self._host.reset_prefix_cache()
        end = time.monotonic() + self._args.gap
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, self._host.maintain()))

    def _near(self, mean: int) -> int:
        return int(self._random.integers(mean - mean // 2, mean + mean // 2, endpoint=True))


def summary(runs: list[np.ndarray]) -> dict[str, float]:
    first, last, counts = np.concatenate(runs, axis=1)
    seconds = sum(run[1].max() for run in runs)
    ttft, tpot = 1e3 * first, 1e3 * (last - first) / np.maximum(counts - 1, 1)
    figures = (ttft.mean(), np.percentile(ttft, 99), tpot.mean(), np.percentile(tpot, 99))
    return {
        "requests": len(first),
        "busy_seconds": seconds,
        "requests_per_second": len(first) / seconds,
        "output_tokens_per_second": counts.sum() / seconds,
        **dict(zip(LATENCIES, figures, strict=True)),
    }


def measure(args: argparse.Namespace, folder: Path) -> dict[str, object]:
    (folder / "config.json").write_text(json.dumps(LLAMA_8B | args.shapes))
    settings = EngineSettings.from_keywords(
        str(folder),
        device=args.device,
        load_format="dummy",
        skip_tokenizer_init=True,
        gpu_memory_utilization=args.gpu_memory_utilization,
        speculative_config="off",  # random weights may repeat themselves, which drafts would guess
        elastic_kv=args.cache == "elastic",
        **args.settings,
    )
    start = time.monotonic()
    with (
        closing(EngineCore(settings, serving=True)) as host,
        closing(MemoryWatch(args.device)) as memory,
    ):
        memory.start()
        model = host.add_model("model", settings, locate_model(settings.model, with_weights=True))
        phases = {"start": {"seconds": time.monotonic() - start, "peak_bytes": memory.take_peak()}}
        load = Load(host, model.limits.vocab_size, args)

        def record(phase: str, runs: list[np.ndarray], **more: int) -> None:
            phases[phase] = summary(runs) | {"peak_bytes": memory.take_peak(), **more}
            print(args.cache, phase, json.dumps(phases[phase]), flush=True)

        load.run(load.requests(min(args.requests, 32), min(args.output_len, 16)))  # to warm up
        record("all_at_once", [load.run(load.requests(args.requests, args.output_len))])
        # The prefixes of the requests before still fill the cache.
        worst = load.requests(args.requests, max(args.output_len // 10, 2), **WORST_SAMPLER)
        worst += load.requests(args.requests // 20, 2, prompt_logprobs=20, **WORST_SAMPLER)
        record("worst_sampler", [load.run(worst)])
        bursts, idle_bytes = [], []
        for _ in range(args.bursts):
            burst = load.requests(args.requests // args.bursts, args.output_len)
            load.idle()
            idle_bytes.append(memory.used())
            bursts.append(load.run(burst))
        record("bursts", bursts, idle_bytes=idle_bytes[-1])
        plan = host.plan
    others = plan.gpu.total - plan.gpu.available
    peak = max(phase["peak_bytes"] for phase in phases.values()) - others
    return {
        "gpu": plan.gpu.name,
        "others_bytes": others,
        "limit_bytes": plan.limit,
        "own_peak_bytes": peak,
        "within_limit": peak <= plan.limit,
        "plan": plan.table() + plan.cache_sizes(),
        **phases,
    }


def in_own_process(cache: str, seconds: float) -> dict[str, object]:
    with tempfile.NamedTemporaryFile(suffix=".json") as output:
        command = [sys.executable, *sys.argv, "--cache", cache, "--output", output.name]
        try:
            subprocess.run(command, check=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            return {"error": f"it took more than {seconds:.0f} s"}
        except subprocess.CalledProcessError as error:
            return {"error": f"it ended with status {error.returncode}"}
        return json.loads(Path(output.name).read_text())


def compared(elastic: dict, static: dict) -> dict[str, object]:
    if "error" in elastic or "error" in static:
        return {"passed": False}
    ratios = {name: elastic["bursts"][name] / static["bursts"][name] for name in LATENCIES}
    return {
        "elastic_over_static_in_bursts": ratios,
        "elastic_within_2_percent": max(ratios.values()) <= 1.02,
        "passed": elastic["within_limit"] and static["within_limit"],
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.9)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--input-len", type=int, default=215, help="the mean; each is within half")
    parser.add_argument("--output-len", type=int, default=200, help="likewise")
    parser.add_argument("--bursts", type=int, default=5)
    parser.add_argument("--gap", type=float, default=4.0, help="seconds before each burst")
    parser.add_argument("--most-seconds", type=float, default=360, help="for both caches together")
    parser.add_argument(
        "--shapes", type=json.loads, default={}, help="JSON over the model's config"
    )
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON of LLM's keywords")
    parser.add_argument("--cache", choices=("elastic", "static"), help="run only this one")
    return parser.parse_args()


def save(path: Path, results: dict) -> None:
    with writing(path, sources=()) as file:
        file.write(json.dumps(redacted_data(results), indent=2).encode())


def main() -> int:
    args = parse_arguments()
    check_outputs([args.output])
    if args.cache:
        configure_logging()
        with tempfile.TemporaryDirectory() as folder:
            save(args.output, measure(args, Path(folder)))
        return 0
    deadline = time.monotonic() + args.most_seconds
    results = {"version": FORMAT_VERSION, "arguments": vars(args) | {"output": str(args.output)}}
    for cache in ("elastic", "static"):
        results[cache] = in_own_process(cache, max(deadline - time.monotonic(), 1))
        if "error" not in results[cache]:
            save(args.output, results)  # kept if the next is cut short
    verdict = compared(results["elastic"], results["static"])
    print(json.dumps(verdict, indent=2))
    if "error" in results["elastic"] and "error" in results["static"]:
        sys.exit(f"error: neither cache ran: {results['static']['error']}")
    save(args.output, results | verdict)
    print(f"Wrote {args.output}")
    return 0 if verdict["passed"] else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except EbbtideError as error:
        sys.exit(f"error: {error}")
