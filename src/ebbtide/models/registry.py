"""Every architecture that can be run, and the file in `families/` that describes it."""

import importlib
from typing import NamedTuple

from ebbtide.models.config import Family
from ebbtide.types.checks import shown
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.json_files import Fields


class Entry(NamedTuple):
    module: str
    architecture: str  # in config.json, as is the next
    model_type: str
    gguf_architectures: str = ""  # with spaces between them
    tower: str = ""  # its file in `towers/`

    @property
    def family(self) -> Family:
        """Imported only now, so that a launch does not pay for the other families."""
        family: Family = importlib.import_module(f"ebbtide.models.families.{self.module}").FAMILY
        return family


REGISTRY = (
    Entry("llama", "LlamaForCausalLM", "llama", "llama"),
    Entry("mistral", "MistralForCausalLM", "mistral"),
    Entry("mistral", "MinistralForCausalLM", "ministral"),
    Entry("ministral3", "Ministral3ForCausalLM", "ministral3", "mistral3"),
    Entry("mistral3", "Mistral3ForConditionalGeneration", "mistral3"),
    Entry("mixtral", "MixtralForCausalLM", "mixtral"),
    Entry("qwen2", "Qwen2ForCausalLM", "qwen2", "qwen2"),
    Entry("qwen3", "Qwen3ForCausalLM", "qwen3", "qwen3"),
    Entry("qwen3_moe", "Qwen3MoeForCausalLM", "qwen3_moe", "qwen3moe"),
    Entry("qwen3_next", "Qwen3NextForCausalLM", "qwen3_next", "qwen3next"),
    Entry("qwen3_5", "Qwen3_5ForCausalLM", "qwen3_5_text", "qwen35"),
    Entry("qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5", tower="qwen3_vl"),
    Entry("qwen3_5_moe", "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", "qwen35moe"),
    Entry("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", tower="qwen3_vl"),
    Entry("qwen3_vl", "Qwen3VLForConditionalGeneration", "qwen3_vl", "qwen3vl", "qwen3_vl"),
    Entry(
        "qwen3_vl_moe",
        "Qwen3VLMoeForConditionalGeneration",
        "qwen3_vl_moe",
        "qwen3vlmoe",
        "qwen3_vl",
    ),
    Entry("gemma2", "Gemma2ForCausalLM", "gemma2", "gemma2"),
    Entry("gemma3", "Gemma3ForCausalLM", "gemma3_text", "gemma3"),
    Entry("gemma3", "Gemma3ForConditionalGeneration", "gemma3", tower="gemma3"),
    Entry("gemma4", "Gemma4ForCausalLM", "gemma4_text", "gemma4"),
    Entry("gemma4", "Gemma4ForConditionalGeneration", "gemma4", tower="gemma4"),
    Entry("gemma4_unified", "Gemma4UnifiedForCausalLM", "gemma4_unified_text"),
    Entry(
        "gemma4_unified",
        "Gemma4UnifiedForConditionalGeneration",
        "gemma4_unified",
        tower="gemma4_unified",
    ),
    Entry("muse_glimmer", "MuseGlimmerForConditionalGeneration", "muse_glimmer", "muse-glimmer"),
    Entry("phi3", "Phi3ForCausalLM", "phi3", "phi3"),
    Entry("smollm3", "SmolLM3ForCausalLM", "smollm3", "smollm3"),
    Entry("idefics3", "Idefics3ForConditionalGeneration", "idefics3", tower="idefics3"),
    Entry("idefics3", "SmolVLMForConditionalGeneration", "smolvlm", tower="idefics3"),
    Entry("lfm2", "Lfm2ForCausalLM", "lfm2", "lfm2"),
    Entry("lfm2_moe", "Lfm2MoeForCausalLM", "lfm2_moe", "lfm2moe"),
    Entry("lfm3", "Lfm3ForCausalLM", "lfm3", "lfm3"),
    Entry("nemotron_h", "NemotronHForCausalLM", "nemotron_h", "nemotron_h nemotron_h_moe"),
    Entry("granite", "GraniteForCausalLM", "granite", "granite"),
    Entry("granite_moe", "GraniteMoeForCausalLM", "granitemoe"),
    Entry("granite_moe", "GraniteMoeSharedForCausalLM", "granitemoeshared", "granitemoe"),
    Entry("granite_hybrid", "GraniteMoeHybridForCausalLM", "granitemoehybrid", "granitehybrid"),
    Entry("gpt_oss", "GptOssForCausalLM", "gpt_oss", "gpt-oss"),
    Entry("deepseek_v3", "DeepseekV3ForCausalLM", "deepseek_v3", "deepseek2"),
    Entry("glm4_moe_lite", "Glm4MoeLiteForCausalLM", "glm4_moe_lite"),
    Entry("opt", "OPTForCausalLM", "opt"),
    Entry("gpt2", "GPT2LMHeadModel", "gpt2", "gpt2"),
)
# Those of `pooling/registry.py`.
_ENCODERS = ", and the encoders BERT, DistilBERT, RoBERTa, XLM-R, MPNet, ModernBERT and nomic"
_GGUF_ENCODERS = ", and the encoders bert, modern-bert, nomic-bert and gemma-embedding"


def entry_for_config(fields: Fields) -> Entry:
    architectures = fields.get("architectures", [])
    model_type = fields.get("model_type")
    if not isinstance(architectures, list | tuple):
        raise fields.wrong("architectures", "a list of names")
    # The first Llama conversions wrote LLaMAForCausalLM.
    names = [name.lower() for name in architectures if isinstance(name, str)]
    for entry in REGISTRY:
        if entry.architecture.lower() in names or (
            not architectures and entry.model_type == model_type
        ):
            return entry
    supported = ", ".join(entry.architecture for entry in REGISTRY) + _ENCODERS
    if not architectures and model_type is None:
        raise fields.error(f"it names no architecture. These are supported: {supported}.")
    name = architectures[0] if architectures else model_type
    raise fields.error(f"architecture {shown(name)} is not supported. These are: {supported}.")


def entry_for_gguf(model: GgufModel) -> Entry:
    entries = {name: entry for entry in REGISTRY for name in entry.gguf_architectures.split()}
    if (name := model.architecture()) not in entries:
        raise model.fields().error(
            f"architecture {shown(name)} is not supported. In GGUF files these are: "
            f"{', '.join(entries)}{_GGUF_ENCODERS}."
        )
    return entries[name]
