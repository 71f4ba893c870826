"""Makes a model's vision tower from its files, and fits its decoder to take the tower's rows."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from ebbtide.config.model import ModelSettings
from ebbtide.models.decoder import DecoderSpec, LayerSpec
from ebbtide.models.layers.attention import AttentionSpec
from ebbtide.models.layers.rope import with_mrope
from ebbtide.models.registry import entry_for_config
from ebbtide.models.towers import gguf
from ebbtide.models.towers.patches import PatchCutter, read_normalization
from ebbtide.models.towers.spec import Tower, TowerFamily, TowerSource
from ebbtide.ops.encoder import Encoder
from ebbtide.ops.vision import Vision
from ebbtide.types.dtype import Dtype
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.vision import VisionConfig
from ebbtide.weights.checkpoint import Checkpoint
from ebbtide.weights.dummy import DummyCheckpoint
from ebbtide.weights.files import ModelFiles
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.gguf.projector import from_mmproj, from_ollama
from ebbtide.weights.json_files import Fields
from ebbtide.weights.vision_files import read_image_processor

_TOKEN_KEYS = ("image_token_id", "image_token_index")


class _Taken(NamedTuple):
    family: TowerFamily
    tower: Tower
    processor: Fields
    image_token_id: int | None = None


def add_tower(
    decoder: DecoderSpec,
    files: ModelFiles,
    settings: ModelSettings,
    checkpoint: Checkpoint,
    dtype: Dtype,
) -> tuple[DecoderSpec, Vision]:
    """Call it before the decoder takes its tensors. Raises ModelLoadError."""
    width = decoder.embedding_size
    if files.gguf is None:
        taken = _from_safetensors(files, checkpoint, width)
    else:
        taken = _from_gguf(files, files.gguf, settings, width)
    family, tower, processor, image_token_id = taken
    layout, with_defaults = tower.layout, {**family.pixel_defaults, **_stated(processor)}
    normalization = read_normalization(Fields(with_defaults, processor.origin), layout)
    config = VisionConfig(
        kind=family.kind,
        patch_size=layout.patch_size,
        merge_size=layout.merge_size,
        tile_size=tower.tile_size,
        max_side=tower.max_side,
        processor=dict(processor.values),
        image_token_id=image_token_id,
        has_mrope=bool(tower.mrope_section),
        is_bidirectional=bool(decoder.bidirectional_layers),
    )
    embedding, *deepstack = tower.outputs
    # A deepstack output reads a layer's result before the next layer adds to it.
    outputs = {_output_name(part): op for part, op in [*enumerate(deepstack, 1), (0, embedding)]}
    vision = Vision(
        config,
        Encoder(outputs, files.weight_files, dtype),
        PatchCutter(layout, normalization, tower.taps),
        layout.rows_per_token,
        layout.input_bytes_per_token,
    )
    return _fitted(decoder, tower), vision


def _output_name(part: int) -> str:
    return f"part {part:04}"


def _stated(fields: Fields) -> dict[str, Any]:
    return {key: value for key, value in fields.values.items() if value is not None}


def _family(module: str) -> TowerFamily:
    family: TowerFamily = importlib.import_module(f"ebbtide.models.towers.{module}").FAMILY
    return family


def _from_safetensors(files: ModelFiles, checkpoint: Checkpoint, text_width: int) -> _Taken:
    origin = f"config.json of {files.name}"
    entry = entry_for_config(Fields(files.config, origin))
    config = Fields({**files.config, "model_type": entry.model_type}, origin)
    family = _family(entry.tower)
    tower = family.take(TowerSource(config, checkpoint, text_width))
    checkpoint.finish(family.tensors)
    settings = read_image_processor(files.folder) or tower.usual_processor
    processor = Fields(settings, f"the image processor's config of {files.name}")
    token_ids = (config.integer(key, 0, 2**31 - 1) for key in _TOKEN_KEYS if config.has(key))
    return _Taken(family, tower, processor, next(token_ids, None))


def _from_gguf(
    files: ModelFiles, model: GgufModel, settings: ModelSettings, text_width: int
) -> _Taken:
    if isinstance(files.mmproj, str):
        raise ModelLoadError(files.mmproj)
    projector = from_ollama(model) if files.mmproj is None else from_mmproj(files.mmproj)
    restored, origin = gguf.restore_configs(projector, model), f"the metadata of {projector.name}"
    family = _family(restored.tower)
    is_dummy = settings.load_format == "dummy"
    checkpoint = DummyCheckpoint(settings.seed) if is_dummy else gguf.open_projector(projector)
    tower = family.take(TowerSource(Fields(restored.config, origin), checkpoint, text_width))
    checkpoint.finish(gguf.TENSORS)
    return _Taken(family, tower, Fields({**tower.usual_processor, **restored.processor}, origin))


def _fitted(decoder: DecoderSpec, tower: Tower) -> DecoderSpec:
    if len(tower.outputs) > len(decoder.layers):
        raise ModelLoadError(
            f"its tower has {len(tower.outputs) - 1} deepstack layers, and its decoder only "
            f"{len(decoder.layers)} layers."
        )
    rope_for = cache(lambda rope: with_mrope(rope, tower.mrope_section))  # layers share theirs

    def fit(layers: Sequence[LayerSpec], bidirectional: frozenset[int]) -> list[LayerSpec]:
        fitted = list(layers)
        for index, layer in enumerate(layers):
            if isinstance(mixer := layer.mixer, AttentionSpec):
                rope = rope_for(mixer.rope) if mixer.rope and tower.mrope_section else mixer.rope
                mixer = replace(mixer, rope=rope, bidirectional_images=index in bidirectional)
                fitted[index] = replace(layer, mixer=mixer)
        return fitted

    mtp, inputs = decoder.mtp, decoder.layer_inputs
    if inputs and tower.pad_token >= inputs.table_rows:
        raise ModelLoadError(f"its pad token {tower.pad_token:,} is outside its vocabulary.")
    return replace(
        decoder,
        layers=fit(decoder.layers, decoder.bidirectional_layers),
        mtp=mtp and replace(mtp, layers=fit(mtp.layers, frozenset())),
        layer_inputs=inputs and replace(inputs, image_token=tower.pad_token),
        num_image_parts=len(tower.outputs),
    )
