"""Makes a pooling model from its files."""

import logging
from dataclasses import replace

from ebbtide.config.model import ModelSettings
from ebbtide.models.build import check_quantization, open_checkpoint, stated_fields
from ebbtide.models.config_keys import account_for_other_keys
from ebbtide.models.pooling.model import PoolingModel
from ebbtide.models.pooling.reading import read_backbone
from ebbtide.models.pooling.spec import HEAD_KEYS, PoolingSpec, SpecReader
from ebbtide.weights.checkpoint import Checkpoint, SafetensorsCheckpoint
from ebbtide.weights.dtype import choose_dtype, rounding_notices
from ebbtide.weights.dummy import DummyCheckpoint
from ebbtide.weights.files import ModelFiles
from ebbtide.weights.gguf.notices import format_notices
from ebbtide.weights.layout import find_weight_files
from ebbtide.weights.sentence_modules import Module

logger = logging.getLogger(__name__)


def build_pooling_model(files: ModelFiles, settings: ModelSettings) -> PoolingModel:
    """`build_model` for a model that `is_pooling`."""
    spec, notices = read_pooling_spec(files, settings)
    if files.gguf is not None:
        notices += format_notices(files.gguf, settings)
    for notice in notices + rounding_notices(files, settings):
        logger.warning("%s", notice)
    is_stored = bool(files.weight_files) and settings.load_format != "dummy"

    def open_module(module: Module) -> Checkpoint:
        if is_stored:
            name = f"{files.name}/{module.folder.name}"
            return SafetensorsCheckpoint(name, find_weight_files(name, module.folder))
        return DummyCheckpoint(settings.seed) if settings.load_format == "dummy" else Checkpoint()

    model = spec.trace(open_checkpoint(files, settings), open_module)
    of_modules = files.sentence.weight_paths if files.sentence and is_stored else []
    dtype = settings.asked_dtype or choose_dtype(files, settings).value
    encoder = replace(model.encoder, weight_files=(*files.weight_files, *of_modules), dtype=dtype)
    return replace(model, encoder=encoder)


def read_pooling_spec(files: ModelFiles, settings: ModelSettings) -> tuple[PoolingSpec, list[str]]:
    reading = read_backbone(files, settings, stated_fields(files, settings))
    check_quantization(files, settings, reading.config)
    reader = SpecReader(files, settings, reading)
    spec = reader.read()
    reading.config.asked.update(HEAD_KEYS)
    others = account_for_other_keys(reading.config, reading.stated.values, settings)
    return spec, reader.notices + reading.config.notices + others
