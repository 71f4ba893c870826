"""Puts images into an engine's requests, with no tokenizer."""

import hashlib
from types import SimpleNamespace

import numpy as np

from ebbtide.backends.cpu.encoder.runner import CpuEncoderRunner
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.hosting.images import EncoderCache
from ebbtide.engine_core.hosting.vision import VisionEncoder
from ebbtide.multimodal.headers import read_header
from ebbtide.multimodal.processors import image_processor
from ebbtide.types.images import Preprocessing, PromptImage
from ebbtide.types.vision import TilePlace
from tests.vision_checkpoints import IMAGE_TOKEN

BETWEEN_TILES = 5  # any token


class _SlicedRunner(CpuEncoderRunner):
    def advance(self, seconds=None):
        return super().advance(0.0)


def encoder_cache(model, thread_pool, ledger, shape, most_idle_bytes=2**30, in_slices=False):
    """For an engine that was put together by hand, with memory to spare."""

    def encoder_runner(encoder, settings, encoder_shape, part):
        return (_SlicedRunner if in_slices else CpuEncoderRunner)(
            encoder, thread_pool, encoder_shape
        )

    backend = SimpleNamespace(local=SimpleNamespace(encoder_runner=encoder_runner))
    tower = VisionEncoder(model.vision, backend, EngineSettings.from_keywords("m"))
    needs = SimpleNamespace(name="m", token_budget=shape.max_tokens, max_chunk=0, context=0)
    needs.kv_bytes_until = lambda _: 0
    return EncoderCache(
        tower, needs, most_idle_bytes, ledger, decodes_aside=False, loads_aside=False
    )


def add_image(request, config, data, at, **options):
    """Inserts the file's tokens at that place, which lies after the request's other images."""
    file, processor = read_header(data, 2**28), image_processor(config, {}, options)
    steps = Preprocessing(processor.layout(file.width, file.height).resizes, processor.resample)
    tokens, tiles = [], []
    for size in steps.tile_sizes:
        tiles.append(TilePlace(at + len(tokens), *config.token_grid(*size)))
        tokens += [IMAGE_TOKEN] * (tiles[-1].stop - tiles[-1].start) + [BETWEEN_TILES]
    request.prompt_token_ids = np.insert(request.prompt_token_ids, at, tokens)
    digest = hashlib.sha256(data + repr(steps).encode()).digest()
    request.images += (PromptImage(digest, file, steps, tuple(tiles)),)
    return at + len(tokens)
