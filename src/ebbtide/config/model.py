"""Settings that say which model to load, from where, and how to read it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, cast, get_args

from ebbtide.config.declare import setting
from ebbtide.config.parsing.checking import notice
from ebbtide.config.parsing.values import parse_int, parse_text
from ebbtide.types.dtype import Dtype
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)

Quantization: TypeAlias = Literal["int8", "int4"]
# vLLM's names for what a checkpoint holds. The last stands for either of the two before it.
QuantizationMethod: TypeAlias = Literal[
    "fp8", "compressed-tensors", "modelopt", "awq", "gptq", "moe_wna16"
]
# vLLM's other names, most of which pick one of its kernels.
_METHOD_ALIASES = {
    **dict.fromkeys(("awq_marlin", "auto_awq", "cpu_awq"), "awq"),
    **dict.fromkeys(("gptq_marlin", "auto_gptq"), "gptq"),
    **dict.fromkeys(("modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8"), "modelopt"),
    "compressed_tensors": "compressed-tensors",
    "fbgemm_fp8": "fp8",
}
MMPROJ_OFF = "off"
_OTHER_FP8_CACHES = ("fp8_e5m2", "fp8_inc", "fp8_ds_mla", "fp8_per_token_head")


def parse_quantization(value: Any) -> Quantization | QuantizationMethod | None:
    word = str(value).strip().lower()
    if word == "gguf":
        notice("quantization gguf", "a GGUF file is recognised, and says what it holds")
    if word == "mxfp4":
        notice("quantization mxfp4", "a checkpoint says if it has that format; none is rounded")
    if word in ("", "none", "gguf", "mxfp4"):
        return None
    word = _METHOD_ALIASES.get(word, word)
    if word in (*get_args(Quantization), *get_args(QuantizationMethod)):
        return cast(Quantization | QuantizationMethod, word)
    raise ValueError(
        "must be none, int8 or int4, which are made from any checkpoint as it loads, or the "
        "checkpoint's own method: fp8, compressed-tensors, modelopt, awq, gptq, mxfp4 or gguf"
    )


def is_quantization_name(text: str) -> bool:
    names = (*get_args(Quantization), *get_args(QuantizationMethod), *_METHOD_ALIASES)
    return text.lower() in (*names, "gguf", "mxfp4", "none")


def _parse_kv_cache_dtype(value: Any) -> str:
    word = str(value).strip().lower()
    if word in ("auto", "bfloat16", "float16", "int8"):
        return word
    if word == "int8_per_token_head":  # vLLM's name for it
        return "int8"
    if word in _OTHER_FP8_CACHES:
        logger.warning("--kv-cache-dtype %s is taken as fp8, which has 8 bits too.", word)
    if word in ("fp8", "fp8_e4m3", *_OTHER_FP8_CACHES):
        return "fp8"
    raise ValueError("must be auto, bfloat16, float16, int8 or fp8")


def _parse_max_model_len(value: Any) -> int | None:
    if value is None or str(value).strip().lower() in ("auto", "-1"):
        return None
    return parse_int(value)


def _parse_token(value: Any) -> str | None:
    """vLLM takes true for "the token that I am logged in with", which is the default."""
    is_default = value is None or str(value).lower() == "true"  # a config file gives it as text
    token = "" if is_default else parse_text(value).strip()
    # Otherwise the HTTP client would refuse it, in a message that shows it.
    if not (token.isascii() and token.isprintable()):
        raise ValueError("must be one line of ASCII text")
    return token or None


@dataclass(frozen=True)
class ModelSettings:
    model: str = setting(
        "",
        "A hub id, a folder with config.json and safetensors, a GGUF file, or `repo:quant`.",
    )
    served_model_name: tuple[str, ...] = setting(
        (), "The names that requests pick the model by; replies use the first. Default: `model`."
    )
    revision: str | None = setting(None, "The branch, tag or commit of a hub model.")
    hf_token: str | None = setting(
        None,
        "The hub token for gated and private models. Default: HF_TOKEN.",
        parse=_parse_token,
        secret=True,
    )
    hf_overrides: Mapping[str, Any] | None = setting(
        None, "A JSON object whose entries replace those of the model's config.json."
    )
    download_dir: str | None = setting(
        None, "Where downloaded models are kept. Default: the hub's cache."
    )
    load_format: Literal["auto", "hf", "safetensors", "gguf", "dummy"] = setting(
        "auto",
        "`auto` reads safetensors, or GGUF where there is nothing else; `gguf` prefers GGUF. "
        "`dummy` makes random weights from the config alone.",
    )
    mmproj: str | None = setting(
        None,
        "The vision tower of a GGUF model: a file, OWNER/REPO/FILE.gguf, or `off`. Default: the "
        "mmproj file that lies beside the model.",
    )
    runner: Literal["auto", "generate", "pooling"] = setting(
        "auto",
        "Whether the model generates text, or embeds and classifies (`pooling`). `auto` follows "
        "its architecture and its sentence-transformers files.",
    )
    convert: Literal["auto", "none", "embed", "classify"] = setting(
        "auto",
        "Runs a model as an embedder or a classifier, whatever head it was saved with. A chat "
        'model classifies by its logit for "yes" against "no".',
    )
    pooler_config: Mapping[str, Any] | None = setting(
        None,
        "A JSON object that replaces a pooling model's own choices: `pooling_type` (CLS, MEAN, "
        "LAST or ALL), `use_activation`, `dimensions`, `task`, `logit_mean` and `logit_sigma`.",
        aliases=("--override-pooler-config",),
    )
    dtype: Literal["auto", "bfloat16", "half", "float16", "float", "float32"] = setting(
        "auto",
        "The type of the weights and the KV cache. `auto` is float16 for an "
        "unquantised checkpoint in fp16 or fp32, and otherwise bfloat16. float32 is refused.",
    )
    quantization: Literal[Quantization, QuantizationMethod] | None = setting(
        None,
        "Rounds the weights as they load: `int8` halves them and is nearly exact; `int4` leaves a "
        "third and loses some quality. The other values only check a quantised checkpoint's "
        "method.",
        aliases=("-q",),
        parse=parse_quantization,
        why="rounding changes answers, so only you choose it",
    )
    quantization_cache_dir: str | None = setting(
        None,
        "Where weights that took over 3 s of work to quantize are kept for the next start, or "
        "`off`. Default: ~/.cache/ebbtide.",
    )
    kv_cache_dtype: Literal["auto", "bfloat16", "float16", "int8", "fp8"] = setting(
        "auto",
        "The KV cache's type; `auto` follows the weights' 16 bits. Nearly twice the tokens fit "
        "with `int8` on the CPU or `fp8` on a GPU. On the CPU, `fp8` means `int8`.",
        parse=_parse_kv_cache_dtype,
        why="16 bits, since rounding to 8 changes answers",
    )
    max_model_len: int | None = setting(
        None,
        "The most tokens in a sequence, prompt and output together. Default, or `auto`: the "
        "model's context, lowered if it does not fit in memory.",
        minimum=1,
        parse=_parse_max_model_len,
    )
    enforce_eager: bool = setting(
        False,
        "On a GPU, use no CUDA graphs: a quicker start and less memory, but slower steps.",
        why="on a GPU, CUDA graphs make small steps quicker",
    )
    max_seq_len_to_capture: int | None = setting(
        None,
        "On a GPU, a step with a longer sequence than this runs without a CUDA graph. By default "
        "graphs serve every length.",
        minimum=1,
    )
    generation_config: str = setting(
        "auto",
        "Where sampling defaults come from: `auto` is the model's generation_config.json, `vllm` "
        "is neutral defaults, and anything else is a folder that holds such a file.",
    )
    override_generation_config: Mapping[str, Any] | None = setting(
        None, "A JSON object whose entries replace those of the generation config."
    )
    seed: int = setting(0, "Seeds dummy weights, and requests that bring no seed of their own.")

    @property
    def rounding(self) -> Quantization | None:
        """What `quantization` asks the loader to do."""
        return self.quantization if self.quantization in ("int8", "int4") else None

    @property
    def asked_dtype(self) -> Dtype | None:
        """None for `auto`."""
        if self.dtype == "auto":
            return None
        return "bfloat16" if self.dtype == "bfloat16" else "float16"

    def __post_init__(self) -> None:
        if self.runner == "generate" and self.convert in ("embed", "classify"):
            raise SettingsError(f"convert {self.convert} needs runner pooling, not generate.")
        if self.dtype in ("float", "float32"):
            raise SettingsError(
                f"dtype {self.dtype} is not supported: models run in 16 bits. Use --dtype auto."
            )
