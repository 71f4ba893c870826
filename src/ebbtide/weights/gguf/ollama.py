"""Gives the files that Ollama publishes the keys and tensor names of llama.cpp's converter.

Their weights are the same. Each step knows such a file by a mark that llama.cpp's files lack.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ebbtide.weights.gguf.header import StoredArray
from ebbtide.weights.gguf.tensors import GgufTensor
from ebbtide.weights.stored import by_name

_ARCHITECTURE, _PRE = "general.architecture", "tokenizer.ggml.pre"
_TOKENS, _STYLE = "tokenizer.ggml.tokens", "tokenizer.ggml.model"
# Vision and audio towers, their projectors, and an MTP head under its source's names.
_OTHER_PARTS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_LLAMA_3_END_OF_TURN = 128_009
# Ollama keeps a template of its own kind in another file.
_GEMMA_3_TEMPLATE = (
    "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
    "{% for message in (messages[1:] if has_system else messages) %}"
    "<start_of_turn>{{ ('model' if message.role == 'assistant' else message.role) + '\\n' }}"
    "{{ messages[0].content + '\\n\\n' if has_system and loop.first else '' }}"
    "{{ (message.content | trim) + '<end_of_turn>\\n' }}{% endfor %}"
    "{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}"
)


@dataclass
class _File:
    architecture: str
    own: dict[str, Any]  # the keys under the architecture's name, without it
    general: dict[str, Any]  # the others
    tensors: dict[str, GgufTensor]
    has_other_parts: bool

    def rename(self, pattern: str, replacement: str) -> None:
        old = re.compile(pattern)
        self.tensors = by_name(
            replace(tensor, name=old.sub(replacement, name)) if old.search(name) else tensor
            for name, tensor in self.tensors.items()
        )

    def set_to_num_rows(self, key: str, ending: str) -> None:
        """Those of a layer's matrix, or of one expert's, if there is one."""
        for name, tensor in self.tensors.items():
            if name.endswith(ending) and len(tensor.shape) > 1:
                self.own[key] = tensor.shape[-2]
                return

    def lacks_splitting(self) -> bool:
        return self.general.get(_STYLE) == "gpt2" and self.general.get(_PRE) in (
            None,
            "",
            "default",
        )


def in_llama_cpp_form(
    metadata: dict[str, Any], tensors: dict[str, GgufTensor]
) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    architecture = metadata.get(_ARCHITECTURE)
    if not isinstance(architecture, str) or architecture not in _STEPS:
        return metadata, tensors
    prefix = f"{architecture}."
    own = {key[len(prefix) :]: value for key, value in metadata.items() if key.startswith(prefix)}
    general = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
    of_text = {name: each for name, each in tensors.items() if not name.startswith(_OTHER_PARTS)}
    file = _File(architecture, own, general, of_text, len(of_text) < len(tensors))
    _STEPS[architecture](file)
    for old, new in _KEYS.items():
        if old in own:
            own.setdefault(new, own.pop(old))
    prefixed = {f"{file.architecture}.{key}": value for key, value in own.items()}
    return general | prefixed | {_ARCHITECTURE: file.architecture}, file.tensors


def _llama(file: _File) -> None:
    tokens = file.general.get(_TOKENS)
    if file.lacks_splitting() and isinstance(tokens, StoredArray) and tokens.holds_strings:
        start = tokens.first(_LLAMA_3_END_OF_TURN + 1).strings()
        if start[_LLAMA_3_END_OF_TURN:] == ["<|eot_id|>"]:
            file.general[_PRE] = "llama-bpe"


def _gemma3(file: _File) -> None:
    own, epsilon = file.own, "attention.layer_norm_rms_epsilon"
    marks = {"mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base"}
    is_marked = marks & own.keys() or "tokenizer.ggml.add_padding_token" in file.general
    if not (is_marked or file.has_other_parts or epsilon not in own):
        return
    own.setdefault(epsilon, 1e-6)
    if "rope.global.freq_base" not in own:
        own.setdefault("rope.freq_base", 1e6)
    elif own.get("final_logit_softcapping") == 30:  # Gemma 2's, which that converter filled in
        del own["final_logit_softcapping"]
    # The models that see images, which are those with this context, stretch their positions.
    if file.has_other_parts or own.get("context_length") == 131_072:
        own.setdefault("rope.scaling.type", "linear")
        own.setdefault("rope.scaling.factor", 8.0)
    file.general.setdefault("tokenizer.ggml.add_space_prefix", False)
    file.general.setdefault("tokenizer.chat_template", _GEMMA_3_TEMPLATE)
    if table := file.tensors.get("token_embd.weight"):  # the image token may have no row
        for key in (_TOKENS, "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
            if isinstance(values := file.general.get(key), StoredArray):
                file.general[key] = values.first(table.shape[0])


def _gemma4(file: _File) -> None:
    if file.general.get(_STYLE) == "llama":
        file.general[_STYLE] = "gemma4"
    file.rename(r"ffn_gate_inp\.per_expert_scale$", "ffn_down_exps.scale")
    _fill_in_expert_width(file)


def _fill_in_expert_width(file: _File) -> None:
    if "expert_feed_forward_length" not in file.own:
        file.set_to_num_rows("expert_feed_forward_length", ".ffn_up_exps.weight")


def _gpt_oss(file: _File) -> None:
    file.architecture, file.general[_PRE] = "gpt-oss", "gpt-4o"
    file.own.setdefault("rope.scaling.type", "yarn")
    _fill_in_expert_width(file)
    file.rename(r"\.attn_out\.", ".attn_output.")
    file.rename(r"\.attn_sinks$", ".attn_sinks.weight")
    file.rename(r"\.ffn_norm\.", ".post_attention_norm.")


def _glm4_moe_lite(file: _File) -> None:
    """A head's sizes are under the plain keys, and the latent's under the others."""
    file.architecture, file.general[_PRE] = "deepseek2", "glm4"
    for key in ("attention.key_length", "attention.value_length"):
        if key in file.own:
            file.own[f"{key}_mla"] = file.own[key]


def _lfm2(file: _File) -> None:
    if "output_norm.weight" in file.tensors and "token_embd_norm.weight" not in file.tensors:
        file.rename(r"^output_norm\.", "token_embd_norm.")
        file.general[_PRE] = "lfm2"
        file.set_to_num_rows("feed_forward_length", ".ffn_gate.weight")  # not the config's


def _mistral3(file: _File) -> None:
    if file.lacks_splitting():
        file.general[_PRE] = "tekken"


def _nemotron_h(file: _File) -> None:
    if file.architecture == "nemotron_h_omni":
        file.architecture = "nemotron_h_moe" if file.own.get("expert_count") else "nemotron_h"
    file.set_to_num_rows("moe_latent_size", ".ffn_latent_in.weight")
    file.rename(r"\.ffn_latent_in\.", ".ffn_latent_down.")
    file.rename(r"\.ffn_latent_out\.", ".ffn_latent_up.")


def _gated_delta_net(file: _File) -> None:
    file.rename(r"\.ssm_dt$", ".ssm_dt.bias")
    # Any other order of the value heads stays a key that nothing reads, and is refused.
    if file.own.get("ssm.v_head_reordered") == (file.architecture != "qwen3next"):
        del file.own["ssm.v_head_reordered"]


_STEPS: dict[str, Callable[[_File], None]] = {
    "llama": _llama,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gptoss": _gpt_oss,
    "glm4moelite": _glm4_moe_lite,
    "mistral3": _mistral3,
    **dict.fromkeys(("qwen3moe", "qwen3vl", "qwen3vlmoe"), _fill_in_expert_width),
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
    **dict.fromkeys(("nemotron_h_moe", "nemotron_h_omni"), _nemotron_h),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _gated_delta_net),
}
