"""What `bench throughput` and `bench latency` share: an `LLM`, its prompts and its result."""

import argparse
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ebbtide.bench.data.datasets import check_total_tokens
from ebbtide.bench.report import acceptance, results
from ebbtide.config.engine import EngineSettings
from ebbtide.config.speculation import OFF
from ebbtide.inputs import PromptType
from ebbtide.llm.offline import LLM
from ebbtide.models.build import build_model
from ebbtide.ops import Model
from ebbtide.sampling_params import SamplingParams
from ebbtide.types.errors import SettingsError
from ebbtide.weights.files import locate_model
from ebbtide.weights.read_files import files_read_for


def describe_model(settings: EngineSettings) -> Model:
    """The model's shapes, without its weights."""
    return build_model(locate_model(settings.model, with_weights=False), settings.model)


def random_prompts(
    random: np.random.Generator, vocab_size: int, lengths: Sequence[int], prefix_len: int = 0
) -> list[PromptType]:
    """Token ids that are new with each call, so that only their shared prefix can be cached."""
    check_total_tokens(sum(lengths) + prefix_len * len(lengths))
    prefix = random.integers(vocab_size, size=prefix_len).tolist()
    return [
        {"prompt_token_ids": prefix + random.integers(vocab_size, size=length).tolist()}
        for length in lengths
    ]


class OfflineBench:
    """The caller closes `llm`. Without a data set, the prompts are random tokens."""

    def __init__(
        self, args: argparse.Namespace, settings: EngineSettings, dataset: Path | None = None
    ) -> None:
        self._own_settings = []
        if dataset is None and settings.speculation.is_default:
            settings = replace(settings, speculation=OFF)  # on random tokens a model soon loops
            self._own_settings = ["speculative_config"]
        self._args, self.settings = args, settings
        inputs = [args.config, dataset]
        self._sources = results.check_outputs([args.output_json], inputs, files_read_for(settings))
        self.model = describe_model(settings)
        self.random = np.random.default_rng(settings.model.seed % 2**64)
        self.llm = LLM.from_settings(settings)

    def prompts(self, lengths: Sequence[int], prefix_len: int = 0) -> list[PromptType]:
        return random_prompts(self.random, self.model.vocab_size, lengths, prefix_len)

    def params(self, output_len: int, temperature: float = 1.0) -> SamplingParams:
        return SamplingParams(
            n=self._args.n,
            temperature=temperature,
            max_tokens=output_len,
            ignore_eos=True,
            detokenize=not self._args.disable_detokenize,
        )

    def check_context(self, lengths: Iterable[tuple[int, int]]) -> None:
        """An output that the context cut short would make the benchmark look faster than it is."""
        prompt, output = max(lengths, key=sum)
        if prompt + output > (context := self.llm.max_model_len):
            raise SettingsError(
                f"a prompt of {prompt:,} tokens and an output of {output:,} do not fit the context "
                f"of {context:,}. Lower --input-len or --output-len, or raise --max-model-len."
            )

    @contextlib.contextmanager
    def counting_drafts(self) -> Iterator[dict[str, Any]]:
        """Yields a dict that gets the block's figures of acceptance at its end."""
        figures: dict[str, Any] = {}
        before = acceptance.from_metrics(self.llm.get_metrics())
        yield figures
        figures |= acceptance.figures(before, acceptance.from_metrics(self.llm.get_metrics()))

    def finish(self, kind: str, figures: dict[str, Any]) -> None:
        acceptance.print_report(figures)
        result = {"model_id": self.settings.model.model, **figures, "settings": self.llm.settings}
        result[results.OWN_SETTINGS_KEY] = self._own_settings
        results.write_result(self._args.output_json, kind, result, self._sources)
