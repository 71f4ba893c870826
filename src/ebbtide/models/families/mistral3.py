"""The text model of Mistral's multimodal checkpoints: Ministral 3, or Mistral Small 3."""

from dataclasses import replace

from ebbtide.models.config import Config
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import ministral3


def read(config: Config) -> DecoderSpec:
    if config.has("kv_lora_rank"):
        raise config.error("its text model is Mistral 4, which is not supported.")
    return ministral3.read(config)


FAMILY = replace(
    ministral3.FAMILY,
    read=read,
    # These are Mistral Small 3's, which has no YaRN.
    context=131_072,
    defaults=ministral3.SIZES | {"tie_word_embeddings": True},
    theta=1e9,
    harmless_keys=(
        *("vision_config", "vision_feature_layer", "image_token_index", "spatial_merge_size"),
        *("multimodal_projector_bias", "projector_hidden_act"),
    ),
)
