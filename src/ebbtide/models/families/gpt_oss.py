"""gpt-oss: attention with sinks, a window in every other layer, and biased, clamped experts."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import llama, mixtral
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.feed_forward import ExpertNames, MoeSpec
from ebbtide.models.layers.norms import BlockNorms
from ebbtide.models.tensors import Name, Tensors, split_rows
from ebbtide.ops.experts import Clamp
from ebbtide.ops.weights import Linear
from ebbtide.types.quantized import TensorSource
from ebbtide.weights import mxfp4
from ebbtide.weights.views import alternate_rows, rows_as_vectors, transposed

_SINKS = Name("self_attn.sinks", "attn_sinks.weight")
_ROUTER = Name("mlp.router", "ffn_gate_inp")
_NAMES = ExpertNames(
    tuple(Name("mlp.experts.gate_up_proj", f"ffn_{part}_exps") for part in ("gate", "up")),
    Name("mlp.experts.down_proj", "ffn_down_exps"),
)
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_Biased: TypeAlias = tuple[TensorSource, TensorSource]  # a matrix and its bias


@dataclass(frozen=True)
class Experts(MoeSpec):
    """In safetensors a gate's rows alternate with the up's, and all but MXFP4 is transposed."""

    is_mxfp4: bool = False

    def take_experts(
        self, tensors: Tensors, names: ExpertNames, size: int
    ) -> tuple[tuple[Linear, Linear], ...]:
        if tensors.is_gguf:
            apart = (self._take(tensors, name, self.width, size) for name in names.up)
            ups = [tuple(zip(*both, strict=True)) for both in zip(*apart, strict=True)]
        else:
            joined = self._take(tensors, names.up[0], 2 * self.width, size)
            ups = [tuple(map(alternate_rows, each)) for each in joined]
        downs = self._take(tensors, names.down, size, self.width)
        return tuple(
            self.expert(up, down, up_biases, (down_bias,))
            for (up, up_biases), (down, down_bias) in zip(ups, downs, strict=True)
        )

    def _take(self, tensors: Tensors, name: Name, rows: int, inputs: int) -> list[_Biased]:
        checkpoint, stem, count = tensors.checkpoint, tensors.full_name(name, ""), self.num_experts
        if tensors.is_gguf:
            matrices = split_rows(tensors.weight(name, count, rows, inputs), [rows] * count)
        # Some tools keep the quantization_config when they save the model in bf16.
        elif self.is_mxfp4 and not checkpoint.has(stem):
            matrices = split_rows(checkpoint.take_mxfp4(stem, count, rows, inputs), [rows] * count)
        else:
            stored = split_rows(checkpoint.take(stem, count, inputs, rows), [inputs] * count)
            matrices = list(map(transposed, stored))
        biases = checkpoint.take(stem + (".bias" if tensors.is_gguf else "_bias"), count, rows)
        return list(zip(matrices, rows_as_vectors(biases), strict=True))


def _read_experts(config: Config) -> list[Experts]:
    config.require("hidden_act", "silu")
    plain = mixtral.moe(config, config.num_layers, 128, config.width("intermediate_size"))
    config.require("experts_per_token", plain.top_k)
    clamp = Clamp(config.factor("swiglu_limit"), config.factor("swiglu_alpha"))
    usual = Experts(
        [(_ROUTER, _NAMES)],
        plain.num_experts,
        plain.top_k,
        plain.width,
        plain.activation,
        renormalize=True,
        has_router_bias=True,
        clamp=clamp,
    )
    modules = (f"model.layers.{index}.mlp.experts" for index in range(config.num_layers))
    layers = [replace(usual, is_mxfp4=mxfp4.is_in_mxfp4(config, each)) for each in modules]
    for key in ("hidden_size", "intermediate_size"):
        if config.width(key) % mxfp4.GROUP_SIZE and any(each.is_mxfp4 for each in layers):
            raise config.wrong(key, f"a multiple of {mxfp4.GROUP_SIZE}, for MXFP4")
    return layers


def read(config: Config) -> DecoderSpec:
    has_bias = config.boolean("attention_bias", True)
    mixers = [
        replace(llama.attention(config, window, has_bias), sinks=_SINKS)
        for window in config.windows(lambda index: index % 2 == 0)
    ]
    spec = llama.decoder(config, mixers, _read_experts(config))
    norms = BlockNorms(llama.norm(config, Name("post_attention_layernorm", "post_attention_norm")))
    return replace(spec, layers=[replace(each, feed_forward_norms=norms) for each in spec.layers])


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    config = keys.llama_config() | keys.moe_config()
    scaling = config.get("rope_scaling", {})
    if scaling.get("rope_type") == "yarn" and scaling["truncate"] is None:
        scaling["truncate"] = False  # older files lack the key
    return config | {
        "intermediate_size": keys.count("expert_feed_forward_length"),
        "sliding_window": keys.count("attention.sliding_window"),
        "layer_types": keys.layer_types(period=2),
        "attention_bias": keys.has_tensor("blk.0.attn_output.bias"),
        "rope_parameters": None,
    }


FAMILY = Family(
    read,
    context=131_072,
    defaults={
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
        "rope_parameters": _YARN,
    },
    harmless_keys=(*mixtral.ROUTER_TRAINING_KEYS, "initial_context_length"),
    theta=150_000.0,
    read_gguf=read_gguf,
)
