"""Every family through the CUDA backend, against transformers."""

import numpy as np
import pytest
import torch

from ebbtide.backends.cpu.standalone import Chunk
from ebbtide.backends.interface import StepShape
from tests.backends.cuda.rig import DEVICE, PRECISE, TOLERANCE, CountingCapturer, Rig, model_of
from tests.families import (
    FAMILIES,
    WINDOW,
    reference_model,
    save_model,
)

pytestmark = pytest.mark.usefixtures("little_padding")

LENGTH = WINDOW + 6
TOKENS = np.random.default_rng(0).integers(3, 300, size=LENGTH)
CASES = [(family, PRECISE) for family in FAMILIES]
CASES += [("qwen3", torch.bfloat16), ("gpt2", torch.float16)]


@pytest.mark.parametrize(("family", "dtype"), CASES)
def test_a_prompt_and_then_a_graphs_decode_give_transformers_logits(family, dtype, tmp_path):
    # LongRoPE's frequencies follow the engine's context here, and the text's length there.
    changes = {"original_max_position_embeddings": 16} if family == "phi3" else {}
    theirs = reference_model(family, **changes)
    with torch.no_grad():
        expected = theirs(torch.tensor(TOKENS[None])).logits[0, -3:].numpy()

    capturer = CountingCapturer()
    shape = StepShape(LENGTH, max_slots=1, block_size=16, max_top_logprobs=0)
    model = model_of(save_model(theirs, tmp_path), max_model_len=LENGTH)
    rig = Rig(model, shape, LENGTH, dtype, new_capturer=lambda: capturer)
    rig.tables.tokens[0, :LENGTH] = TOKENS
    chunks = Chunk(0, 0, LENGTH - 1, 2), Chunk(0, LENGTH - 1, 1)
    logits = np.concatenate([rig.runner.logits_of(rig.batch([chunk])) for chunk in chunks])
    assert capturer.num_replays == 1
    errors = np.abs(logits - expected)
    if dtype == PRECISE and DEVICE.type == "cpu":
        assert errors.max() < TOLERANCE
    else:
        assert errors.mean() < 8 * torch.finfo(dtype).eps * expected.std()
