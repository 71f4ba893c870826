"""The encoder's runner: its kernels against plain arithmetic, its slices, and its memory."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ebbtide.backends.cuda.device import OpenGpu
from ebbtide.backends.cuda.encoder.runner import CudaEncoderRunner
from ebbtide.backends.cuda.encoder.sizes import TensorSizes
from ebbtide.ops.encoder import EncoderShape
from ebbtide.types.step import StepInterrupted
from tests.backends.cuda.rig import PRECISE
from tests.encoder_ops import (
    batch_of,
    decoder_as_encoder,
    random_sequence,
    reference,
    text_encoder,
    vision_tower,
)

SHAPE = EncoderShape(max_rows=200, max_sequences=4)


class PeakBytes(TorchDispatchMode):
    """Of the tensors that are made while it is entered."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_new = not any(each.alias_info for each in function._schema.returns)
        if is_new and isinstance(result, torch.Tensor) and result.numel():
            storage = result.untyped_storage()
            self._live[storage.data_ptr()] = storage.nbytes()
            weakref.finalize(storage, self._live.pop, storage.data_ptr(), None)
            if sum(self._live.values()) > self.peak:
                gc.collect()  # the interpreter leaves a kernel's arguments in cycles
            self.peak = max(self.peak, sum(self._live.values()))
        return result


@pytest.mark.parametrize(
    ("make", "dtype"),
    [(text_encoder, PRECISE), (decoder_as_encoder, PRECISE), (vision_tower, torch.float16)],
)
@pytest.mark.usefixtures("frozen_heap")
def test_a_sliced_pass_matches_plain_arithmetic_within_its_memory(make, dtype, gpu):
    encoder = make()
    lengths = {text_encoder: (1, 131), decoder_as_encoder: (3, 67), vision_tower: (4, 68)}[make]
    sequences = [random_sequence(length) for length in lengths]
    runner = CudaEncoderRunner(encoder, SHAPE, OpenGpu(gpu), dtype)
    runner.load_weights()
    runner.start(batch_of(sequences))
    num_slices = 1
    with PeakBytes() as memory:
        while (outputs := runner.advance(0)) is None:
            num_slices += 1
    assert num_slices > 2
    planned = TensorSizes(encoder, dtype.itemsize).peak_bytes(sum(lengths), len(lengths))
    assert planned / 3 < memory.peak <= planned

    results = [reference(encoder, sequence) for sequence in sequences]
    tolerance = 1e-5 if dtype == torch.float32 else 0.005
    for name, values in outputs.items():
        expected = np.vstack([each[name] for each in results])
        assert np.linalg.norm(values - expected) < tolerance * np.linalg.norm(expected), name
    assert outputs.keys() == encoder.outputs.keys()


def test_the_cap_on_torch_follows_it_and_a_bad_or_interrupted_pass_costs_no_other(gpu):
    device = OpenGpu(gpu)
    runner, before = CudaEncoderRunner(vision_tower(), SHAPE, device, PRECISE), device._allowed
    runner.load_weights()
    assert device._allowed - before == runner.weight_bytes
    inputs, _ = sequence = random_sequence(4)
    with pytest.raises(ValueError, match="from 0 to 8"):
        runner.start(batch_of([(inputs | {"corners": inputs["corners"] + 9}, 0)]))
    runner.start(batch_of([sequence]))
    device.interrupted = True
    with pytest.raises(StepInterrupted):
        runner.advance()
    device.interrupted = False
    runner.start(batch_of([sequence], outputs=("deep",)))
    assert list(runner.advance()) == ["deep"]
    assert device._allowed - before == runner.weight_bytes + runner.scratch_bytes(4)
    runner.unload_weights()
    assert device._allowed == before
