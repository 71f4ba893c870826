"""A loaded CUDA runner with a cache and no scheduler."""

import numpy as np
import torch

from ebbtide.backends.cpu.standalone import Standalone
from ebbtide.backends.cuda.memory import num_ranges
from ebbtide.backends.cuda.runner import CudaRunner
from ebbtide.backends.cuda.step.graphs import CudaCapturer
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model
from ebbtide.types.step import SequenceTables
from ebbtide.weights.files import locate_model
from tests.backends.cuda.strict_graphs import StrictCapturer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The type to compare with transformers in, and the error to allow in a logit. The kernels take
# float32 only in the interpreter: on a GPU its tiles would not fit in shared memory.
PRECISE, TOLERANCE = (torch.float16, 0.06) if DEVICE.type == "cuda" else (torch.float32, 2e-4)
BLOCKS_PER_PAGE = 3
PAGE_PADDING = 192


def nan_layers(runner, specs, num_blocks):
    """Caches with padding between their pages, in which every byte starts as part of a NaN."""
    num_pages = -(-num_blocks // BLOCKS_PER_PAGE)
    groups = []
    for spec, block_bytes in zip(specs, runner.layer_block_bytes, strict=True):
        used = BLOCKS_PER_PAGE * block_bytes
        size = num_ranges(spec), num_pages, used + PAGE_PADDING
        memory = torch.full(size, 0xFF, dtype=torch.uint8, device=DEVICE)
        groups.append(list(memory[:, :, :used].unflatten(2, (BLOCKS_PER_PAGE, block_bytes))))
    return groups


class Rig:
    """Each slot owns blocks that are scattered over the cache. None is block 0."""

    def __init__(self, model, shape, context, dtype=PRECISE, **options):
        self.runner = CudaRunner(model, shape, device=DEVICE, dtype=dtype, **options)
        num_blocks = shape.max_slots * (context // shape.block_size + 1)
        self.layers = nan_layers(self.runner, model.cache_specs, num_blocks + 1)
        self.runner.attach_cache(self.layers, context)
        self.runner.load_weights()
        rng = np.random.default_rng(0)
        blocks = tuple(
            (1 + rng.permutation(num_blocks)).astype(np.int32).reshape(shape.max_slots, -1)
            for _ in model.kv_specs
        )
        self.tables = SequenceTables(np.zeros((shape.max_slots, context + 1), np.int32), blocks)
        self.has_states = len(model.cache_specs) > len(blocks)

    batch = Standalone.batch

    def step(self, batch):
        self.runner.submit(batch)
        return self.runner.collect()


def model_of(folder, **settings):
    settings = ModelSettings(str(folder), **settings)
    return build_model(locate_model(settings, with_weights=True), settings)


class CountingCapturer:
    """Real graphs on a GPU, and the strict stand-in elsewhere."""

    def __init__(self):
        self._capturer = CudaCapturer() if DEVICE.type == "cuda" else StrictCapturer()
        self.num_graphs = 0
        self.num_replays = 0

    def capture(self, work):
        self.num_graphs += 1
        replay = self._capturer.capture(work)

        def counted():
            self.num_replays += 1
            replay()

        return counted
