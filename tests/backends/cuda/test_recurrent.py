"""The recurrent kernels against their formulas, however a sequence is cut into steps."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from ebbtide.backends.cuda.executors.recurrent import EXECUTORS
from ebbtide.backends.cuda.step.forward import Forward
from ebbtide.backends.cuda.step.inputs import Layout
from ebbtide.backends.cuda.step.states import STATE_CHUNKS, States
from ebbtide.ops import Model
from ebbtide.ops.recurrent import StateShape
from ebbtide.types.step import NO_STATE, StateRows
from tests.backends.cuda.recurrent_layers import random_parameters, recurrent_op, whole_sequence
from tests.backends.cuda.rig import DEVICE, PRECISE

SHAPES = {
    "delta": StateShape(4, 12, num_heads=4, key_size=20, num_key_heads=2),
    "mamba": StateShape(4, 10, num_heads=4, key_size=24, num_key_heads=2),
    "conv": StateShape(3, 150),
}
PADDING_ROWS = 3


class Part(NamedTuple):
    """One chunk. Its rows continue `history`, which is all that its source stands for."""

    history: torch.Tensor
    rows: torch.Tensor
    source: int
    target: int
    drafts: int = 0
    replayed: int = 0
    checkpoints: tuple = ()  # each is a count of its rows, and a block


class OneLayer:
    """Its blocks and its padding rows start as NaN."""

    def __init__(self, kind, dtype=PRECISE, shape=None):
        torch.manual_seed(0)
        self.op, self.dtype = recurrent_op(kind, shape or SHAPES[kind]), dtype
        self.parameters = {key: x.to(DEVICE) for key, x in random_parameters(self.op).items()}
        model = Model((), (self.op.cache,), 1, 1).with_max_drafts(3)
        size = model.cache_specs[0].block_bytes
        self.memory = torch.full((4, 2 * size + 64), 0xFF, dtype=torch.uint8, device=DEVICE)
        self.states = States(model, self.memory[:, : 2 * size].unflatten(1, (2, -1)), 2, dtype)

    def text(self, length):
        return torch.randn(length, self.op.projected.width).to(self.dtype)

    def check(self, *parts, scans=True):
        counts = np.array([len(part.rows) for part in parts], np.int32)
        firsts = counts.cumsum() - counts
        kept = [
            (first + count - 1, block)
            for first, part in zip(firsts, parts, strict=True)
            for count, block in part.checkpoints
        ]
        columns = np.array([part[2:6] for part in parts], np.int32).T
        states = StateRows(*columns, *np.array(kept, np.int32).reshape(-1, 2).T)
        padding = self.text(PADDING_ROWS) * torch.nan
        rows = torch.cat([*(part.rows for part in parts), padding]).to(DEVICE)
        layout = Layout(len(rows), 0, 0, long_pieces=int(scans))
        words = np.zeros(STATE_CHUNKS.num_words(layout), np.int32)
        described = STATE_CHUNKS.describe(SimpleNamespace(counts=counts, states=states), layout)
        words[: len(described)] = described
        forward = Forward(
            weights=SimpleNamespace(parameters=self.parameters),
            caches=(),
            tiling=None,
            layout=layout,
            inputs=None,
            extras={STATE_CHUNKS: torch.from_numpy(words).to(DEVICE)},
            states=self.states,
        )
        results = EXECUTORS[type(self.op)].run(forward, self.op, rows).cpu().double()
        tolerance = {torch.float32: 2e-4, torch.float16: 0.03, torch.bfloat16: 0.25}[self.dtype]
        for first, part in zip(firsts, parts, strict=True):
            if not part.rows.isnan().any():
                whole = torch.cat([part.history, part.rows])
                expected = whole_sequence(self.op, self.parameters, whole)[len(part.history) :]
                own = results[first : first + len(part.rows)]
                torch.testing.assert_close(own, expected, atol=tolerance, rtol=tolerance / 4)


@pytest.mark.parametrize("kind", SHAPES)
def test_prompts_checkpoints_forks_and_drafts_continue_one_recurrence(kind):
    layer = OneLayer(kind)
    a, b, other = layer.text(70), layer.text(14), layer.text(12)
    layer.check(
        Part(b[:0], b[:2], NO_STATE, 1, checkpoints=((1, 7),)),
        Part(a[:0], a[:46], NO_STATE, 2, drafts=3, checkpoints=((2, 3), (35, 4), (43, 5))),
    )
    # Two of the drafts were accepted. The first chunk's source is left for the next step too.
    layer.check(
        Part(a[:45], a[45:56], 2, 6, replayed=2, checkpoints=((1, 0),)),
        Part(b[:2], b[2:6], 1, 1, drafts=3),
        Part(a[:35], other[:1], 4, 4),
        Part(a[:2], other[:10], 3, 3),
    )
    layer.check(
        Part(b[:6], b[6:9], 1, 1, drafts=2, replayed=3),
        Part(a[:44], other[:1], 2, 2, replayed=1),
        Part(a[:43], other[:1], 5, 5),
        Part(a[:46], other[:1], 0, 0),
        Part(a[:56], other[:1], 6, 6),
        Part(b[:1], other[:1], 7, 7),
        scans=False,
    )
    layer.check(Part(b[:8], b[8:9], 1, 1, replayed=1), scans=False)
    assert (layer.memory[:, -64:] == 0xFF).all()


@pytest.mark.parametrize("kind", ["delta", "mamba"])
def test_a_prompt_in_one_tile_with_nan_of_another_keeps_its_answers(kind):
    layer = OneLayer(kind)
    text, none = layer.text(10), layer.text(0)
    spoilt = Part(none, text * torch.nan, NO_STATE, 1)
    layer.check(spoilt, Part(none, text, NO_STATE, 2), spoilt._replace(target=3))


def test_one_token_repeated_is_scanned_in_16_bits_at_a_real_head_size():
    """Equal keys that are fully written and never decay are the worst case of the inverse."""
    shape = StateShape(4, 128, num_heads=1, key_size=128, num_key_heads=1)
    layer = OneLayer("delta", torch.float16, shape)
    text = layer.text(1).repeat(64, 1)
    text[:, 256:384] = layer.text(64)[:, 256:384]
    text[:, -2] = 10
    layer.check(Part(text[:0], text, NO_STATE, 1))
