"""What the benchmarks that run a model in their own process share."""

from collections.abc import Iterable, Sequence

import numpy as np

from ebbtide.bench.data.datasets import check_total_tokens
from ebbtide.config.engine import EngineSettings
from ebbtide.inputs import PromptType
from ebbtide.models.build import build_model
from ebbtide.ops import Model
from ebbtide.types.errors import SettingsError
from ebbtide.weights.files import locate_model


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


def check_context(max_model_len: int, lengths: Iterable[tuple[int, int]]) -> None:
    """An output that the context cut short would make the benchmark look faster than it is."""
    prompt, output = max(lengths, key=sum)
    if prompt + output > max_model_len:
        raise SettingsError(
            f"a prompt of {prompt:,} tokens and an output of {output:,} do not fit the context of "
            f"{max_model_len:,}. Lower --input-len or --output-len, or raise --max-model-len."
        )
