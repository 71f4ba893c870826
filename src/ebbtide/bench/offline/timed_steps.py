"""What `bench kernels` and `bench scaling` share: a model that runs steps with no scheduler."""

import argparse
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ebbtide.backends.cpu.backend import int8_for_fp8
from ebbtide.backends.cpu.runner import CpuRunner, StepShape
from ebbtide.backends.cpu.standalone import Standalone
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.bench import options
from ebbtide.bench.offline.workloads import STANDARD_MODEL
from ebbtide.config.model import ModelSettings
from ebbtide.config.parsing.arguments import add_keyword_flag
from ebbtide.models.build import build_model, fetch_model
from ebbtide.ops import Model
from ebbtide.platform.system import HostLimits
from ebbtide.types.cache import RecurrentStateSpec
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import format_bytes
from ebbtide.types.step import SamplerSpec, Span
from ebbtide.weights.files import locate_model

MAX_ROWS = 16_384
_BLOCK_SIZE = 16
_GREEDY = SamplerSpec(prompt_len=0)
_SAMPLED = SamplerSpec(prompt_len=0, temperature=0.8, top_p=0.9, repetition_penalty=1.1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.section(parser)
    meaning = "gives the shapes; the weights are random, unless it is a GGUF file"
    add("model", str, meaning, nargs="?", default=STANDARD_MODEL)
    add_keyword_flag(parser, "quantization")
    add_keyword_flag(parser, "dtype")
    add_keyword_flag(parser, "kv_cache_dtype")
    add("--hf-overrides", options.json_object, 'for its config, such as {"num_hidden_layers": 4}')
    add("--context", options.whole(1, MAX_ROWS), "of a decoding sequence", default=256)
    add("--sample", options.SWITCH, "with temperature, top-p and a penalty, not greedy")


def build(args: argparse.Namespace) -> Model:
    settings = ModelSettings(
        args.model,
        hf_overrides=args.hf_overrides,
        quantization=args.quantization,
        dtype=args.dtype or "auto",
        kv_cache_dtype=args.kv_cache_dtype or "auto",
    )
    if settings.kv_cache_dtype == "fp8":
        settings = replace(settings, kv_cache_dtype=int8_for_fp8().value)
    files = locate_model(settings, with_weights=False)
    if files.gguf is not None:  # its tensors' types choose the kernels
        return build_model(fetch_model(settings), settings)
    return build_model(files, replace(settings, load_format="dummy"))


def number_types(model: Model) -> dict[str, str]:
    """For a saved result."""
    kv_cache_dtype = next((each.dtype for each in model.kv_specs), "auto")
    return {"dtype": model.dtype, "kv_cache_dtype": kv_cache_dtype}


def sampler_of(args: argparse.Namespace) -> SamplerSpec:
    return _SAMPLED if args.sample else _GREEDY


def make_rig(
    model: Model,
    args: argparse.Namespace,
    num_threads: int,
    max_tokens: int,
    max_slots: int,
    context: int,
) -> Standalone:
    """Its sequences are random tokens, so that the experts vary."""
    shape = StepShape(max_tokens, max_slots, _BLOCK_SIZE, max_top_logprobs=0)
    rounding = ModelSettings(quantization=args.quantization).rounding
    _check_room(CpuRunner(model, ThreadPool(1), shape, rounding), max_slots, args.context)
    rig = Standalone(model, num_threads, shape, context, rounding)
    tokens = rig.tables.tokens
    tokens[:] = np.random.default_rng(0).integers(model.vocab_size, size=tokens.shape)
    back_contexts(rig, args.context)
    return rig


def _check_room(runner: CpuRunner, num_slots: int, context: int) -> None:
    """No memory limit holds a rig, so the kernel would end this process, or another."""
    num_blocks = context // _BLOCK_SIZE + 1
    cache = num_slots * sum(
        block_bytes * (1 if isinstance(spec, RecurrentStateSpec) else num_blocks)
        for spec, block_bytes in zip(runner.cache_specs, runner.block_bytes, strict=True)
    )
    available = HostLimits().memory().available
    if runner.weight_bytes + sum(runner.scratch_bytes.values()) + cache > available:
        raise SettingsError(
            f"the step does not fit in the {format_bytes(available)} that are available: its "
            f"weights take {format_bytes(runner.weight_bytes)} and its KV cache "
            f"{format_bytes(cache)}. Use fewer sequences, a lower --context, or fewer layers with "
            "--hf-overrides."
        )


def back_contexts(rig: Standalone, context: int) -> None:
    """Pages that were never written are all one page of zeros, which would stay in the cache."""
    for states in rig.regions[len(rig.tables.blocks) :]:
        states.memory.fill(0)
    for region, blocks in zip(rig.regions, rig.tables.blocks, strict=False):
        for block in blocks[:, : context // _BLOCK_SIZE + 1].ravel().tolist():
            region.memory[block * region.page_bytes : (block + 1) * region.page_bytes] = 0


def seconds_by_kind(spans: Iterable[Span]) -> dict[str, float]:
    nanoseconds: Counter[str] = Counter()
    for span in spans:
        nanoseconds[span.name] += span.end_ns - span.start_ns
    return {kind: spent / 1e9 for kind, spent in nanoseconds.items()}
