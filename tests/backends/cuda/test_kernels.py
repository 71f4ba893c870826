"""Each kernel of the forward pass against plain torch in double precision."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ebbtide.backends.cuda.kernels.rowwise import normalize
from tests.backends.cuda.rig import DEVICE

FP16, BF16 = torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32, gain=1.0):
    return (gain * torch.randn(shape)).to(DEVICE, dtype)


def integers(values):
    return torch.tensor(np.array(values), dtype=torch.int32, device=DEVICE)


def assert_rounds_to(actual, expected, roundings=1):
    step = 2 * roundings * torch.finfo(actual.dtype).eps  # the interpreter truncates to bf16
    slack = step * float(expected.abs().mean()) if roundings > 1 else 1e-5
    actual, expected = actual.double().cpu().numpy(), expected.cpu().numpy()
    np.testing.assert_allclose(actual, expected, rtol=step, atol=slack, equal_nan=False)


@pytest.mark.parametrize(
    ("dtype", "rows", "width", "centred", "adds"),
    [(BF16, 3, 2560, False, False), (FP16, 37, 77, True, True), (FP16, 1, 112, False, True)],
)
def test_norms(dtype, rows, width, centred, adds):
    x, residual = randn(rows, width, dtype=dtype) + 1, randn(rows, width, dtype=dtype)
    weight, bias = randn(width), randn(width)
    if centred:
        expected = F.layer_norm(x.double(), [width], weight.double(), bias.double(), 0.1)
    else:
        expected = F.rms_norm(x.double(), [width], weight.double(), 0.1)
    actual = normalize(x, weight, bias if centred else None, 0.1, residual if adds else None)
    assert_rounds_to(actual, expected + adds * residual.double())
