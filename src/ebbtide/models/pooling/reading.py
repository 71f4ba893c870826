"""Reads a pooling model's config, from config.json or from a GGUF file, with its family."""

from dataclasses import replace
from typing import Any, NamedTuple

from ebbtide.config.model import ModelSettings
from ebbtide.models import registry as decoders
from ebbtide.models.config import Config
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.gguf_other_keys import refuse_other_keys
from ebbtide.models.pooling import from_decoder
from ebbtide.models.pooling.backbone import Backbone, EncoderFamily
from ebbtide.models.pooling.classifier import MAX_LABELS
from ebbtide.models.pooling.registry import SavedHead, any_entry_for_gguf, architecture_in
from ebbtide.weights.config_file import merged_config
from ebbtide.weights.files import ModelFiles
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.json_files import Fields

_GGUF_LABELS = "classifier.output_labels"
# The tensors tell these.
_GGUF_SIZES = [f"dense_{number}_feat_{end}" for number in (2, 3) for end in ("in", "out")]


class Reading(NamedTuple):
    stated: Fields
    config: Config
    backbone: Backbone
    saved_head: SavedHead
    decoder: DecoderSpec | None  # what the backbone was made from


def read_backbone(files: ModelFiles, settings: ModelSettings, stated: Fields) -> Reading:
    if (architecture := architecture_in(stated.values)) is None:
        entry = decoders.entry_for_config(stated)  # which names those that are supported
        raise stated.error(f"{entry.architecture} cannot embed or classify.")
    family, head = architecture.family, architecture.head
    if files.gguf is not None and "cls.output.weight" in files.gguf.tensors:
        head = "sequence"
    if isinstance(family, EncoderFamily):
        stated = Fields(family.respelled(stated.values), stated.origin)
        config = Config(stated, architecture.name, family, settings)
        return Reading(stated, config, family.read(config), head, None)
    values = dict(stated.values)
    causal = from_decoder.is_causal(values)
    stated = Fields(values, stated.origin)
    # The cache's settings mean nothing here.
    config = Config(stated, architecture.name, family, replace(settings, kv_cache_dtype="auto"))
    decoder = family.read(config)
    return Reading(stated, config, from_decoder.backbone_of(config, decoder, causal), head, decoder)


def config_of_gguf(model: GgufModel, settings: ModelSettings) -> dict[str, Any]:
    """The config.json that the file's source model had, with `hf_overrides`."""
    keys, entry = GgufKeys(model), any_entry_for_gguf(model)
    stated = keys.common_config() | {"model_type": entry.model_type} | entry.family.read_gguf(keys)
    causal = keys.get("attention.causal", True)
    if model.architecture() == "gemma-embedding":
        stated["use_bidirectional_attention"] = True
    elif isinstance(entry, decoders.Entry) and not causal:
        stated["is_causal"] = False
    if (head := model.tensors.get("cls.output.weight")) is not None:
        stated["num_labels"] = num_labels = (1, *head.shape)[-2]
        if keys.get(_GGUF_LABELS) is not None and num_labels <= MAX_LABELS:
            labels = model.array(keys.prefix + _GGUF_LABELS, True, num_labels)
            stated["id2label"] = dict(enumerate(labels.strings()))
    for key in (_GGUF_LABELS, *_GGUF_SIZES):
        keys.get(key)
    refuse_other_keys(keys, entry.family.applies_rope)
    return merged_config(stated, settings.hf_overrides or {})
