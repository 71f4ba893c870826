"""`ebbtide bench quality`: what a number format costs, against 16 bits, on a text.

Drives the runner directly: through `LLM`, every logprob would become a Python object.
"""

import argparse
import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ebbtide.backends.cpu.backend import CpuBackend
from ebbtide.backends.cpu.runner import CpuRunner
from ebbtide.backends.cpu.standalone import Chunk, Rig
from ebbtide.bench import options
from ebbtide.bench.offline.quality_reference import Predictions, through_a_file
from ebbtide.bench.offline.workloads import STANDARD_MODEL
from ebbtide.bench.report import results
from ebbtide.config import speculation
from ebbtide.config.engine import EngineSettings
from ebbtide.config.lora import LoraSettings
from ebbtide.config.memory import BudgetSettings, CacheSettings
from ebbtide.config.model import ModelSettings
from ebbtide.config.parsing import checking as resolve
from ebbtide.config.parsing.arguments import add_engine_arguments, read_engine_settings
from ebbtide.config.profile import ProfileSettings
from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.engine_core.loader import ModelLoader
from ebbtide.io.output_files import Sources
from ebbtide.io.user_text import read_user_text
from ebbtide.models.build import fetch_model, outline_model
from ebbtide.tokenizer.tokenizer import Tokenizer, load_tokenizer
from ebbtide.types.arrays import Float32Array, Int32Array
from ebbtide.types.errors import EbbtideError, SettingsError
from ebbtide.types.step import SamplerSpec
from ebbtide.weights.content import file_digest
from ebbtide.weights.read_files import files_of_model, files_read_for

MAX_TEXT_BYTES = 64 * 2**20
_STEP_TOKENS = 256
_SCORED_AT_ONCE = 64  # positions whose logits are held
# A conversion may drop the rows that pad a vocabulary to a round size.
_MOST_PADDING = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, path = options.section(parser, "benchmark"), options.path
    add("--text", path, "the text to score", required=True)
    size = options.whole(0, MAX_TEXT_BYTES)
    add("--last-bytes", size, "score only this much of the text's end; 0 is all", default=38_400)
    add("--window", options.whole(4), "tokens in a context; its second half is scored", default=512)
    add("--reference-model", str, "such as a GGUF file's source (default: the same model)")
    add("--reference-file", path, "keeps the reference's results, or has them if it exists")
    add("--output-json", path)
    add_engine_arguments(parser, default_model=STANDARD_MODEL)


def run(args: argparse.Namespace) -> int:
    settings = read_engine_settings(args)
    options.refuse_gpu(settings.device.device, "this benchmark measures the CPU's number formats")
    unused = SchedulerSettings, BudgetSettings, ProfileSettings, speculation.SpeculationSettings
    for name in resolve.settings_of(*unused, CacheSettings, LoraSettings):
        if settings.was_set(name) and name != "block_size":
            resolve.notice(resolve.flag_of(name), "this benchmark runs the model alone")
    if args.window > (settings.model.max_model_len or args.window):
        raise SettingsError(f"--window is {args.window:,}, which is more than --max-model-len.")
    sources = _check_files(args, settings)
    text = read_text_end(args.text, args.last_bytes)

    tried = replace(
        settings,
        model=replace(settings.model, max_model_len=args.window),
        scheduler=SchedulerSettings(max_num_seqs=1),
        speculation=speculation.OFF,
    )
    exact = _reference_settings(tried, args.reference_model)
    with closing(CpuBackend(settings.cpu)) as backend:
        model = _Scorer(backend, tried)
        reference = model if exact == tried else _Scorer(backend, exact)
        windows = cut_into_windows(text, reference.tokenizer(), args.window)
        figures = _measure(model, reference, windows, args.reference_file, sources)

    result = {
        "model_id": tried.model.model,
        "reference_model_id": None if reference is model else exact.model.model,
        "instruction_set": model.runner.instruction_set,
        "weight_bytes": model.runner.weight_bytes,
        "text": str(args.text),
        "text_bytes": len(text.encode()),
        "window": args.window,
        "num_windows": len(windows),
        "num_scored_tokens": sum(_scored_counts(windows)),
        **figures,
        "settings": settings.public(),
    }
    _report(result)
    results.write_result(args.output_json, "quality", result, sources)
    return 0


def _check_files(args: argparse.Namespace, settings: EngineSettings) -> Sources:
    outputs, inputs = [args.output_json], [args.config, args.text]
    is_kept = args.reference_file and args.reference_file.exists()
    (inputs if is_kept else outputs).append(args.reference_file)
    model_files = list(files_read_for(settings))
    if args.reference_model:
        model_files += files_of_model(args.reference_model, settings.model.download_dir)
    return results.check_outputs(outputs, inputs, model_files)


def read_text_end(path: Path, last_bytes: int) -> str:
    data = read_user_text(path, MAX_TEXT_BYTES, "text file").encode()
    return data[-last_bytes:].decode(errors="ignore")  # the cut may fall inside a character


def cut_into_windows(text: str, tokenizer: Tokenizer, window: int) -> Int32Array:
    """Returns [windows, tokens], as llama.cpp's perplexity tool cuts a text."""
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    if adds_bos:
        token_ids.insert(0, tokenizer.encode("")[0])
    if len(token_ids) < window:
        raise SettingsError(
            f"the text comes to {len(token_ids):,} tokens, and one window takes {window:,}. Give "
            "more text, raise --last-bytes or lower --window."
        )
    windows = np.array(token_ids[: len(token_ids) // window * window], np.int32).reshape(-1, window)
    if adds_bos:
        windows[:, 0] = token_ids[0]
    return windows


def _reference_settings(tried: EngineSettings, name: str | None) -> EngineSettings:
    """Keeps what says which model it is, and leaves every number format at its default."""
    given = tried.model
    model = ModelSettings(
        model=name or given.model,
        hf_token=given.hf_token,
        hf_overrides=given.hf_overrides,
        download_dir=given.download_dir,
        quantization_cache_dir=given.quantization_cache_dir,
        max_model_len=given.max_model_len,
        seed=given.seed,
    )
    if name is None:
        model = replace(model, revision=given.revision, load_format=given.load_format)
    return replace(tried, model=model, cache=CacheSettings(block_size=tried.cache.block_size))


class _Scorer:
    """A model that is checked at once, and loaded only while it predicts."""

    def __init__(self, backend: CpuBackend, settings: EngineSettings) -> None:
        self.settings = settings
        self.files = fetch_model(settings.model)
        loader = ModelLoader(backend, self.files.name, settings, self.files)
        runner = loader.runner(_STEP_TOKENS)
        if not isinstance(runner, CpuRunner):
            raise SettingsError("bench quality runs on the CPU only. Pass --device cpu.")
        self.runner = runner
        self._dtype = loader.model.dtype
        self.vocab_size = outline_model(self.files, settings.model).vocab_size

    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.files, self.settings)
        if tokenizer is None:
            raise SettingsError("scoring a text needs a tokenizer. Name one with --tokenizer.")
        return tokenizer

    def identity(self, windows: Int32Array) -> dict[str, object]:
        return {
            "model": list(map(file_digest, self.files.weight_files)) or self.settings.model.seed,
            "config": self.files.config,
            **({"dtype": "float16"} if self._dtype == "float16" else {}),  # no key is bfloat16
            "window": windows.shape[1],
            "text_or_tokenizer": hashlib.sha256(windows.data).hexdigest(),
        }

    def predict(self, windows: Int32Array, label: str) -> Iterator[Predictions]:
        if windows.max() >= self.vocab_size:
            raise SettingsError(
                f"the tokenizer gives id {windows.max():,}, and {self.files.name} has only "
                f"{self.vocab_size:,} tokens. Name its own tokenizer."
            )
        window = windows.shape[1]
        rig = Rig(self.runner, 1, self.settings.cache.block_size, window)
        sampler = SamplerSpec(prompt_len=window)
        try:
            for token_ids in tqdm(windows, label, disable=None):
                rig.tables.tokens[0, :window] = token_ids
                for chunk in _chunks(window):
                    logits = self.runner.logits_of(rig.batch([chunk], sampler))
                    if not np.isfinite(logits).all():
                        raise EbbtideError(f"{self.files.name} gives logits that are not finite.")
                    if chunk.num_outputs:
                        targets = token_ids[chunk.start + 1 :][: chunk.length]
                        yield Predictions.from_logits(logits, targets)
        finally:
            self.runner.unload_weights()


def _chunks(window: int) -> Iterator[Chunk]:
    """The first half is only context, and the last token is only a target."""
    half, last = window // 2, window - 1
    for start in range(0, half, _STEP_TOKENS):
        yield Chunk(0, start, min(_STEP_TOKENS, half - start), num_outputs=0)
    for start in range(half, last, _SCORED_AT_ONCE):
        length = min(_SCORED_AT_ONCE, last - start)
        yield Chunk(0, start, length, num_outputs=length)


def _scored_counts(windows: Int32Array) -> list[int]:
    """The positions of each `Predictions` that a model gives for these windows."""
    counts = [chunk.num_outputs for chunk in _chunks(windows.shape[1]) if chunk.num_outputs]
    return counts * len(windows)


def _measure(
    model: _Scorer, reference: _Scorer, windows: Int32Array, path: Path | None, sources: Sources
) -> dict[str, float]:
    ours = model.predict(windows, "Model")
    if reference is model and path is None:
        return {"perplexity": _perplexity([chunk.target_logprobs for chunk in ours])}
    if abs(model.vocab_size - reference.vocab_size) > _MOST_PADDING:
        raise SettingsError(
            f"{model.files.name} has {model.vocab_size:,} tokens and {reference.files.name} has "
            f"{reference.vocab_size:,}: they are not forms of one model."
        )
    shape = _scored_counts(windows), reference.vocab_size
    predictions = reference.predict(windows, "Reference")
    theirs = through_a_file(predictions, *shape, reference.identity(windows), path, sources)
    if reference is model:
        return {"perplexity": _perplexity([chunk.target_logprobs for chunk in theirs])}
    return _compare(zip(theirs, ours, strict=True))  # the reference runs first, and is unloaded


def _compare(pairs: Iterable[tuple[Predictions, Predictions]]) -> dict[str, float]:
    our_logprobs, their_logprobs, divergences, agreements = [], [], [], []
    for theirs, ours in pairs:
        width = min(ours.logprobs.shape[1], theirs.logprobs.shape[1])
        exact = theirs.logprobs[:, :width]
        divergences.append((np.exp(exact) * (exact - ours.logprobs[:, :width])).sum(axis=1))
        agreements.append(ours.best_tokens == theirs.best_tokens)
        our_logprobs.append(ours.target_logprobs)
        their_logprobs.append(theirs.target_logprobs)
    divergence = np.concatenate(divergences).clip(min=0)  # rounding can take it below
    ratio = _perplexity(our_logprobs) / _perplexity(their_logprobs)
    gaps = np.concatenate(our_logprobs) - np.concatenate(their_logprobs)
    return {
        "perplexity": _perplexity(our_logprobs),
        "reference_perplexity": _perplexity(their_logprobs),
        "perplexity_ratio": ratio,
        "perplexity_ratio_error": ratio * _standard_error(gaps),
        "mean_kl": float(divergence.mean(dtype=np.float64)),
        "mean_kl_error": _standard_error(divergence),
        "median_kl": float(np.median(divergence)),
        "p99_kl": float(np.percentile(divergence, 99)),
        "max_kl": float(divergence.max()),
        "agreement": float(np.concatenate(agreements).mean()),
    }


def _perplexity(logprobs: list[Float32Array]) -> float:
    return float(np.exp(-np.concatenate(logprobs).mean(dtype=np.float64)))


def _standard_error(values: Float32Array) -> float:
    return float(values.std(dtype=np.float64)) / math.sqrt(len(values))


def _report(result: dict[str, Any]) -> None:
    lines = {
        "Scored tokens": "{num_scored_tokens:,}, in {num_windows:,} windows of {window:,}",
        "Weights": f"{result['weight_bytes'] / 1e6:,.1f} MB",
        "Perplexity": "{perplexity:.4f}",
    }
    if "mean_kl" in result:
        lines |= {
            "Reference's": "{reference_perplexity:.4f}",
            "Perplexity ratio": "{perplexity_ratio:.4f} +/- {perplexity_ratio_error:.4f}",
            "Mean KL divergence": "{mean_kl:.6f} +/- {mean_kl_error:.6f}",
            "Median, P99, largest": "{median_kl:.6f}, {p99_kl:.4f}, {max_kl:.4f}",
            "Same best token": "{agreement:.2%}",
        }
    for label, template in lines.items():
        print(f"{label + ':':<23}{template.format_map(result)}")
