"""The text model of SmolVLM and Idefics3, which is a Llama."""

from dataclasses import replace

from ebbtide.models.config import Config
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import llama

NAMES = llama.NAMES._replace(
    prefixes=("model.text_model.", "text_model."),
    passed_over=r"(model\.)?(vision_model|connector)\..*",
)
# Its config leaves out whatever equals these.
_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32_000,
}
# Older releases of transformers wrote all their defaults into a nested config.
_UNUSED_DEFAULTS = (
    *("diversity_penalty", "do_sample", "early_stopping", "encoder_no_repeat_ngram_size"),
    *("length_penalty", "max_length", "min_length", "no_repeat_ngram_size", "num_beam_groups"),
    *("num_beams", "num_return_sequences", "output_scores", "remove_invalid_values"),
    *("repetition_penalty", "return_dict_in_generate", "temperature", "top_k", "top_p"),
    *("typical_p", "tf_legacy_loss", "tie_encoder_decoder", "use_bfloat16"),
)
_TRAINING_KEYS = (
    *(
        "neftune_noise_alpha",
        "perceiver_config",
        "pixel_shuffle_factor",
        "use_reentrant_checkpointing",
    ),
    *("qk_layer_norms", "use_resampler"),  # their tensors would be left over
)


def read(config: Config) -> DecoderSpec:
    return replace(llama.read(config), names=NAMES)


FAMILY = replace(
    llama.FAMILY,
    read=read,
    defaults=_SIZES,
    harmless_keys=(
        *("vision_config", "image_token_id", "scale_factor"),
        *(*_UNUSED_DEFAULTS, *_TRAINING_KEYS),
    ),
)
