"""Makes a model from its files."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ebbtide.config.model import MMPROJ_OFF, ModelSettings
from ebbtide.models.config import Config
from ebbtide.models.config_keys import account_for_other_keys
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.gguf_other_keys import refuse_other_keys
from ebbtide.models.pooling.registry import any_entry_for_gguf, is_pooling
from ebbtide.models.registry import entry_for_config, entry_for_gguf
from ebbtide.ops import Model
from ebbtide.ops.vision import Vision
from ebbtide.types.dtype import Dtype
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.pooling import PoolingInfo
from ebbtide.weights.checkpoint import Checkpoint, SafetensorsCheckpoint
from ebbtide.weights.config_file import merged_config
from ebbtide.weights.dtype import choose_dtype, rounding_notices
from ebbtide.weights.dummy import DummyCheckpoint
from ebbtide.weights.files import ModelFiles, locate_model
from ebbtide.weights.gguf.checkpoint import GgufCheckpoint
from ebbtide.weights.gguf.notices import format_notices
from ebbtide.weights.gguf.projector import may_have_projector
from ebbtide.weights.json_files import Fields
from ebbtide.weights.quantization.checkpoint import QuantizedCheckpoint
from ebbtide.weights.quantization.registry import KEYS, check_method, read_quantization
from ebbtide.weights.quantization.stand_ins import StandInCheckpoint

logger = logging.getLogger(__name__)


def fetch_model(settings: ModelSettings) -> ModelFiles:
    """Locates a model with its weights, but downloads none for a config that cannot be run."""
    files = locate_model(settings, with_weights=False)
    if pooling_info(files, settings) is None:
        read_spec(files, settings)
    return locate_model(settings, with_weights=True)


def build_model(files: ModelFiles, settings: ModelSettings, *, mtp: bool = False) -> Model:
    """Checks the config, `max_model_len` and every tensor's header. A backend reads the values.

    A model that was located without its weights can be sized, but not loaded. With `mtp`, it gets
    the pass of its multi-token prediction head, if it has one.
    """
    rounded = rounding_notices(files, settings)
    dtype = settings.asked_dtype or choose_dtype(files, settings).value
    spec, notices = read_spec(files, replace(settings, dtype=dtype))
    if files.gguf is not None:
        notices += format_notices(files.gguf, settings)
    for notice in notices + rounded:
        logger.warning("%s", notice)
    checkpoint = open_checkpoint(files, settings)
    spec, vision = _with_vision(spec, files, settings, checkpoint, dtype)
    model = replace(spec.trace(checkpoint, mtp), weight_files=files.weight_files, dtype=dtype)
    if isinstance(vision, str):
        return replace(model, why_no_vision=vision)
    return replace(model, vision=vision)


def _with_vision(
    spec: DecoderSpec,
    files: ModelFiles,
    settings: ModelSettings,
    checkpoint: Checkpoint,
    dtype: Dtype,
) -> tuple[DecoderSpec, Vision | str]:
    """Or why there is none. A fault in a tower that nobody named is no reason to refuse text."""
    if (reason := why_no_tower(files, settings)) is not None:
        return spec, reason
    from ebbtide.models.towers.build import add_tower

    try:
        return add_tower(spec, files, settings, checkpoint, dtype)
    except ModelLoadError as error:
        if settings.mmproj is not None:
            raise
        logger.warning("%s takes no images: %s", files.name, error)
        return spec, f"its vision tower cannot be used. {str(error).removesuffix('.')}"


def why_no_tower(files: ModelFiles, settings: ModelSettings) -> str | None:
    if settings.mmproj == MMPROJ_OFF:
        return "--language-model-only, --limit-mm-per-prompt or --mmproj has turned its images off"
    if files.gguf is None:
        if files.config.get("vision_config") is None:
            return Model.why_no_vision
        has_tower = entry_for_config(stated_fields(files, settings)).tower
        return None if has_tower else "its vision tower is not supported"
    if files.mmproj is not None:
        return None
    if not may_have_projector(files.gguf):
        return "no vision tower is supported for its architecture"
    if files.gguf.tower_tensors:
        return None
    return "no mmproj file for it lies beside it. If the model has one, name it with --mmproj"


def pooling_info(files: ModelFiles, settings: ModelSettings) -> PoolingInfo | None:
    """From the configs alone. None for a model that generates."""
    if not is_pooling(files, settings):
        return None
    from ebbtide.models.pooling.build import read_pooling_spec

    # Only the engine knows whether that setting was meant for this model.
    return read_pooling_spec(files, replace(settings, max_model_len=None))[0].head.info


def open_checkpoint(files: ModelFiles, settings: ModelSettings) -> Checkpoint:
    is_dummy = settings.load_format == "dummy"
    if files.gguf is not None and not is_dummy:  # its header tells the types, and so the sizes
        keys, family = GgufKeys(files.gguf), any_entry_for_gguf(files.gguf).family
        return GgufCheckpoint(files.gguf, lambda tensor: family.restore_gguf(keys, tensor))
    quantization = read_quantization(files.name, files.config)
    if files.weight_files and not is_dummy:
        if quantization is None:
            return SafetensorsCheckpoint(files.name, files.weight_files)
        return QuantizedCheckpoint(files.name, files.weight_files, quantization)
    plain = DummyCheckpoint(settings.seed) if is_dummy else Checkpoint()
    return plain if quantization is None else StandInCheckpoint(plain, quantization)


def outline_model(files: ModelFiles, settings: ModelSettings) -> Model:
    """The model's shapes, from its config alone and with no notice."""
    return read_spec(files, settings)[0].trace(Checkpoint())


def read_spec(files: ModelFiles, settings: ModelSettings) -> tuple[DecoderSpec, list[str]]:
    """Also returns the notices that the user should get."""
    if is_pooling(files, settings):
        raise ModelLoadError(
            f"{files.name} embeds or classifies, and a model that generates text is needed here."
        )
    stated = stated_fields(files, settings)
    entry = entry_for_config(stated)
    config = Config(stated, entry.architecture, entry.family, settings)
    check_quantization(files, settings, config)
    spec = entry.family.read(config)
    return spec, config.notices + account_for_other_keys(config, stated.values, settings)


def stated_fields(files: ModelFiles, settings: ModelSettings) -> Fields:
    source = "the metadata" if files.gguf else "config.json"
    overridden = " with hf_overrides" if settings.hf_overrides else ""
    return Fields(stated_config(files, settings), f"{source} of {files.name}{overridden}")


def check_quantization(files: ModelFiles, settings: ModelSettings, config: Config) -> None:
    quantization = read_quantization(files.name, files.config)
    check_method(settings, quantization)
    if quantization is not None:
        config.asked.update(KEYS)


def stated_config(files: ModelFiles, settings: ModelSettings) -> Mapping[str, Any]:
    """config.json with `hf_overrides` applied. For GGUF, the one that its source model had."""
    if files.gguf is None:
        return files.config
    if is_pooling(files, settings):
        from ebbtide.models.pooling.reading import config_of_gguf

        return config_of_gguf(files.gguf, settings)
    entry = entry_for_gguf(files.gguf)
    keys = GgufKeys(files.gguf)
    if not keys.get("attention.causal", True):
        raise keys.wrong("attention.causal", "true, as in a model that generates text")
    stated = keys.common_config() | {"model_type": entry.model_type} | entry.family.read_gguf(keys)
    refuse_other_keys(keys, entry.family.applies_rope)
    return merged_config(stated, settings.hf_overrides or {})
