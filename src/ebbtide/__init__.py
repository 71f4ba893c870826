"""Ebbtide: an LLM inference and serving engine.

Each name is imported when it is first used, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ebbtide.platform.imports import without_gc
from ebbtide.version import __version__

if TYPE_CHECKING:
    from ebbtide.engine.arg_utils import AsyncEngineArgs, EngineArgs
    from ebbtide.engine.async_llm_engine import AsyncLLMEngine
    from ebbtide.engine.llm_engine import LLMEngine
    from ebbtide.inputs import PromptType, TextPrompt, TokensPrompt
    from ebbtide.llm.offline import LLM
    from ebbtide.logprobs import Logprob
    from ebbtide.outputs import (
        BeamSearchOutput,
        BeamSearchSequence,
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from ebbtide.pooling_params import PoolingParams
    from ebbtide.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams
    from ebbtide.types.errors import (
        EbbtideError,
        EngineDeadError,
        InvalidRequestError,
        ModelLoadError,
        OverloadedError,
        SettingsError,
    )

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EbbtideError",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineDeadError",
    "InvalidRequestError",
    "LLMEngine",
    "Logprob",
    "ModelLoadError",
    "OverloadedError",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "SettingsError",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]

_NAMES_BY_MODULE = {
    "llm.offline": ("LLM",),
    "engine.arg_utils": ("AsyncEngineArgs", "EngineArgs"),
    "engine.async_llm_engine": ("AsyncLLMEngine",),
    "engine.llm_engine": ("LLMEngine",),
    "types.errors": tuple(name for name in __all__ if name.endswith("Error")),
    "outputs": ("BeamSearchSequence", *(name for name in __all__ if name.endswith("Output"))),
    "pooling_params": ("PoolingParams",),
    "logprobs": ("Logprob",),
    "inputs": ("PromptType", "TextPrompt", "TokensPrompt"),
    "sampling_params": ("BeamSearchParams", "RequestOutputKind", "SamplingParams"),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            with without_gc():
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
