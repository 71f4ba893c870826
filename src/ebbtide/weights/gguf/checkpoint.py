"""Hands a GGUF file's tensors to a model that asks for them by the names of transformers."""

import math
import re
from collections import Counter
from dataclasses import replace

from ebbtide.config.model import ModelSettings
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.checkpoint import Weight
from ebbtide.weights.gguf.config import ROPE_TENSORS, architecture_of, head_size_of
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.gguf.tensors import GgufTensor, QuantizedMatrix
from ebbtide.weights.views import transposed

_OUTSIDE_LAYERS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
}
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_IN_A_GEMMA_LAYER = _IN_A_LAYER | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_LAYER = re.compile(r"(?:model\.layers|transformer\.h)\.(\d+)\.(.+)")
_EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(gate|up|down)_proj\.weight")


def format_notices(model: GgufModel, settings: ModelSettings) -> list[str]:
    """Says where the weights in memory will be neither the file's nor those that were asked for."""
    weights = Counter[str]()
    num_narrow = 0
    for tensor in model.tensors.values():
        weights[tensor.type.name] += math.prod(tensor.shape)
        if tensor.type.group_format is not None and tensor.type.group_format.bits < 8:
            num_narrow += math.prod(tensor.shape)
    if not weights:
        return []
    usual_type = weights.most_common(1)[0][0]
    is_float = usual_type in ("F16", "F32")
    if settings.load_format == "dummy":
        if is_float or usual_type == "BF16":
            return []
        made = settings.quantization or "bf16"
        return [f"{model.name} has {usual_type} weights, but dummy weights are {made}."]
    if settings.quantization is not None and num_narrow:
        return [
            f"{model.name} has {num_narrow / weights.total():.0%} of its weights in 4 to 6 bits. "
            f"Quantization {settings.quantization} has no effect on those."
        ]
    if is_float and settings.quantization is None:
        return [f"{model.name} has {usual_type} weights, which are rounded to bf16."]
    return []


class GgufCheckpoint:
    """A `Checkpoint`. It undoes what llama.cpp's converter did to the values."""

    def __init__(self, model: GgufModel) -> None:
        self._model = model
        self._architecture = architecture_of(model)
        self._is_gemma = self._architecture.startswith("gemma")
        self._unclaimed = set(model.tensors).difference(ROPE_TENSORS)

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._model.tensors

    def pass_over(self, pattern: str) -> None:
        """The converter has left out what a model would pass over."""

    def take(self, name: str, *shape: int) -> Weight:
        if expert := _EXPERT.fullmatch(name):
            return self._take_expert(expert[1], int(expert[2]), expert[3], shape)
        stored = self._stored_name(name)
        if self._architecture == "gpt2" and stored.startswith("blk.") and len(shape) == 2:
            return transposed(self._take(stored, shape[::-1]))
        tensor = self._take(stored, shape)
        if self._architecture == "llama" and re.search(r"\.attn_[qk]\.", stored):
            return replace(tensor, paired_head_size=head_size_of(self._model))
        if self._is_gemma and stored.endswith("norm.weight"):
            return replace(tensor, added=1.0)
        return tensor

    def take_tied(self, name: str, twin: str, *shape: int) -> tuple[Weight, Weight]:
        table = self.take(name, *shape)
        return table, self.take(twin, *shape) if self.has(twin) else table

    def finish(self) -> None:
        if self._unclaimed:
            more = f" and {len(self._unclaimed) - 1:,} more" if len(self._unclaimed) > 1 else ""
            raise ModelLoadError(
                f"{self._model.name} has unclaimed tensor {shown(min(self._unclaimed))}{more}: "
                "the model that its metadata describes has no use for it."
            )

    def _stored_name(self, name: str) -> str:
        """A name that GGUF has no word for stays as it is, and so is not found."""
        stem, _, suffix = name.rpartition(".")
        in_a_layer = _IN_A_GEMMA_LAYER if self._is_gemma else _IN_A_LAYER
        layer = _LAYER.fullmatch(stem)
        if layer and layer[2] in in_a_layer:
            return f"blk.{layer[1]}.{in_a_layer[layer[2]]}.{suffix}"
        return f"{_OUTSIDE_LAYERS.get(stem, stem)}.{suffix}"

    def _take_expert(self, layer: str, index: int, kind: str, shape: tuple[int, ...]) -> Weight:
        alone = f"blk.{layer}.ffn_{kind}.{index}.weight"  # as the first Mixtral files have it
        if alone in self._model.tensors:
            return self._take(alone, shape)
        count = self._model.fields().integer(f"{self._architecture}.expert_count", 1, 2**32)
        rows, inputs = shape
        fused = f"blk.{layer}.ffn_gate_up_exps.weight"
        if kind != "down" and fused in self._model.tensors:
            stack = self._take(fused, (count, 2 * rows, inputs))
            return replace(stack, shape=shape, first_row=(2 * index + (kind == "up")) * rows)
        stack = self._take(f"blk.{layer}.ffn_{kind}_exps.weight", (count, rows, inputs))
        return replace(stack, shape=shape, first_row=index * rows)

    def _take(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        file, entry = self._model.name, self._model.tensors.get(name)
        if entry is None:
            raise ModelLoadError(f"{file} is missing tensor {name}, which its metadata calls for.")
        if entry.shape != shape:
            raise ModelLoadError(
                f"{file} has tensor {name} of shape {list(entry.shape)}, where its metadata calls "
                f"for {list(shape)}."
            )
        self._unclaimed.discard(name)
        if entry.type.group_format is None:
            return GgufTensor(entry, shape)
        if len(shape) == 1:
            raise ModelLoadError(
                f"{file} stores {name} as {entry.type.name}, which is for matrices."
            )
        return QuantizedMatrix(entry, shape)
