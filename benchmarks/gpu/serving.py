"""Loads sent over HTTP to `ebbtide serve`, which has its defaults but for dummy weights.

A phase returns its figures. Among them, `checks` are what must hold.
"""

import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.models import KV_CACHE_DTYPES, Sizes, config_of, write_config, write_tokenizer
from ebbtide._blocks import CudaContext
from ebbtide.backends.cuda.discovery import find_gpu
from ebbtide.bench.data.datasets import SampleRequest
from ebbtide.bench.serve.load import LoadResult, Target, run_load
from ebbtide.bench.serve.local_server import LocalServer, local_server, sampled
from ebbtide.bench.serve.summary import summarize

Figures = dict[str, Any]

WORST_SAMPLER = {
    "top_k": 100,
    "top_p": 0.9,
    "min_p": 0.001,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "logprobs": 20,
}
GRAMMAR = "( [a-c]{4}){6}"
_KEPT = (
    *("duration", "completed", "failures", "request_throughput", "output_throughput"),
    *("mean_ttft_ms", "p99_ttft_ms", "mean_tpot_ms", "p99_tpot_ms"),
)
_NAME = "model"
_PROBES = 8
_TINY_SETTINGS = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "enforce_eager": True}


class Client:
    """Every instance draws the same requests."""

    def __init__(
        self, server: LocalServer, words: list[str], sizes: Sizes, used_bytes: Callable[[], int]
    ) -> None:
        self._server = server
        self._words = np.array(words, dtype=object)
        self._sizes = sizes
        self._used_bytes = used_bytes
        self._random = np.random.default_rng(0)

    def warm_up(self) -> Figures:
        return _figures(self._send(self._requests(min(self._sizes.requests, 32), 4)))

    def all_at_once(self) -> Figures:
        return _figures(self._send(self._requests(self._sizes.requests)))

    def worst_sampler(self) -> Figures:
        """The prefixes of the requests before still fill the cache."""
        count, length = self._sizes.requests, max(self._sizes.output_len // 10, 2)
        drawn = self._send(self._requests(count, length), **WORST_SAMPLER)
        prompts = self._requests(max(count // 20, 1), 2)
        scored = self._send(prompts, stream=False, prompt_logprobs=20, **WORST_SAMPLER)
        return _figures(drawn, scored)

    def bursts(self) -> Figures:
        loads, sizes = [], self._sizes
        for _ in range(sizes.bursts):
            self._server.request("POST", "/reset_prefix_cache")
            time.sleep(sizes.gap_seconds)
            idle_bytes = self._used_bytes()
            loads.append(self._send(self._requests(max(sizes.requests // 5, 1))))
        return _figures(*loads) | {"idle_bytes": idle_bytes}

    def short_turns(self) -> Figures:
        prefix_len = self._sizes.prefix_len
        prefix = self._text(prefix_len)
        loads = [self._send([SampleRequest(prefix, prefix_len, 1)])]
        ttfts, hits = {}, []
        for length in self._sizes.turn_lens:
            before = self._count("prefix_cache_hits")
            turn = SampleRequest(prefix + self._text(length), prefix_len + length, 4)
            loads.append(self._send([turn]))
            ttfts[length] = summarize(loads[-1])["mean_ttft_ms"]
            hits.append(self._count("prefix_cache_hits") - before)
        return {
            "prefix_tokens_per_second": prefix_len / loads[0].duration,
            "ttft_ms_by_new_tokens": ttfts,
            "checks": _figures(*loads)["checks"]
            | {"the prefix was cached": min(hits) > prefix_len / 2},
        }

    def drafts(self) -> Figures:
        """One greedy reply from two tokens, which soon repeats itself."""
        names = "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens"
        before = list(map(self._count, names))
        load = self._send(self._requests(1), temperature=0, allowed_token_ids=[298, 299])
        counts = {name: self._count(name) - was for name, was in zip(names, before, strict=True)}
        return _figures(load) | counts

    def grammar(self) -> Figures:
        requests = [
            SampleRequest(self._text(8), 8, 40) for _ in range(min(self._sizes.requests, 32))
        ]
        load = self._send(requests, ignore_eos=False, structured_outputs={"regex": GRAMMAR})
        figures = _figures(load)
        is_kept = all(re.fullmatch(GRAMMAR, each.text) for each in load.outcomes)
        figures["checks"]["replies keep to their grammar"] = is_kept
        return figures

    def same_answer(self) -> Figures:
        """Greedy replies alone, and then among others. A GPU does not promise that they agree."""
        sizes = self._sizes
        probes = self._requests(min(_PROBES, sizes.requests // 2), max(sizes.output_len // 4, 2))
        alone = self._send(probes, concurrency=1, temperature=0, cache_salt="alone")
        crowd = self._requests(max(sizes.requests // 8, 2), max(sizes.output_len // 4, 2))
        together = self._send([*crowd, *probes], temperature=0, cache_salt="together")
        pairs = zip(alone.outcomes, together.outcomes[len(crowd) :], strict=True)
        return {
            "mean_tpot_ms_alone": summarize(alone)["mean_tpot_ms"],
            "replies": len(probes),
            "same_under_load": sum(first.text == second.text for first, second in pairs),
            "checks": _figures(alone, together)["checks"],
        }

    def _count(self, name: str) -> int:
        return int(self._server.metrics().total(f"vllm:{name}_total"))

    def _text(self, num_tokens: int) -> str:
        return "".join(self._random.choice(self._words, num_tokens))

    def _requests(self, count: int, output_len: int | None = None) -> list[SampleRequest]:
        def near(mean: int) -> int:
            return int(self._random.integers(mean - mean // 2, mean + mean // 2, endpoint=True))

        lengths = [near(self._sizes.input_len) for _ in range(count)]
        output_len = output_len or self._sizes.output_len
        return [SampleRequest(self._text(each), each, near(output_len)) for each in lengths]

    def _send(
        self,
        requests: list[SampleRequest],
        *,
        stream: bool = True,
        concurrency: int | None = None,
        **fields: object,
    ) -> LoadResult:
        body = {"ignore_eos": True} | fields
        target = Target(self._server.address, _NAME, stream=stream, extra_body=body)
        return run_load(target, requests, concurrency)


def _figures(*loads: LoadResult) -> Figures:
    outcomes = [outcome for load in loads for outcome in load.outcomes]
    summary = summarize(LoadResult(sum(load.duration for load in loads), outcomes))
    checks = {"every request was answered": not summary["failed"]}
    return {name: summary[name] for name in _KEPT} | {"checks": checks}


def _gpu_meter(device: str) -> Callable[[], int] | None:
    """What the whole GPU has in use beyond what it has now, as the driver sees it."""
    if (gpu := find_gpu(device)) is None:
        return None
    context = CudaContext(gpu.driver, gpu.ordinal)
    free_before = context.memory_info()[0]
    return lambda: free_before - context.memory_info()[0]


def measure_server(
    name: str, sizes: Sizes, device: str, phases: list[Callable[[Client], Figures]], **settings: Any
) -> Iterator[tuple[str, Figures]]:
    """On the CPU, which only tries this code, the limit is the host's."""
    config, meter = config_of(name, sizes), _gpu_meter(device)
    settings |= {"device": device, "load_format": "dummy"}
    settings |= {"kv_cache_dtype": KV_CACHE_DTYPES.get(name, "auto")}
    if sizes.is_tiny:
        settings |= _TINY_SETTINGS | {"num_gpu_blocks_override": 64}
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), config)
        words = write_tokenizer(Path(folder), config["vocab_size"])
        start = time.monotonic()
        with local_server([{"model": folder, "served_model_name": _NAME}], **settings) as server:
            limit = int(server.metrics().total("ebbtide:memory_limit_bytes"))
            yield "start", {"seconds": time.monotonic() - start, "limit_bytes": limit}
            used_bytes = meter or server.resident_bytes
            client = Client(server, words, sizes, used_bytes)
            try:
                for phase in [Client.warm_up, *phases]:
                    with sampled(used_bytes) as samples:
                        figures = phase(client)
                    figures["peak_bytes"] = max(size for _, size in samples)
                    figures["checks"]["the limit held"] = figures["peak_bytes"] <= limit
                    yield phase.__name__, figures
            finally:
                with server.log.open(errors="replace") as log:
                    shutil.copyfileobj(log, sys.stderr)
