"""Images' rows in a decoder, with the features that change how it runs."""

import copy
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.backends.interface import StepShape
from ebbtide.lora.request import LoRARequest
from ebbtide.types.step import ImageRows, SamplerSpec
from ebbtide.types.vision import TilePlace, mrope_positions
from tests.adapters import write_adapter
from tests.checkpoints import TOKENIZER_SIZE, copy_checkpoint, read_tensors, write_tensors
from tests.models.comparing import TOLERANCE
from tests.models.towers.running import build, errors_of, reference, run
from tests.mtp_heads import save_with_head
from tests.vision_checkpoints import save_vision_model
from tests.vision_gguf_files import model_for_gguf

LENGTH = 300
TILES = [TilePlace(3, 2, 3), TilePlace(11, 8, 6), TilePlace(245, 4, 5)]  # the last crosses a span


class Sequence:
    """Random tokens around tiles of random rows."""

    def __init__(self, model, num_threads, tiles=TILES):
        random = np.random.default_rng(0)
        self.rig = Standalone(model, num_threads, StepShape(LENGTH, 1, 16, 0), LENGTH)
        self.rig.tables.tokens[0, :LENGTH] = random.integers(TOKENIZER_SIZE, size=LENGTH)
        self.tiles = {
            tile: random.standard_normal((tile.stop - tile.start, model.vision.width), np.float32)
            for tile in tiles
        }

    def logits(self, start, stop):
        count = stop - start
        batch = self.rig.batch([Chunk(0, start, count, count)], SamplerSpec(prompt_len=LENGTH))
        images = [
            ImageRows(
                max(tile.start - start, 0), rows[max(start - tile.start, 0) : stop - tile.start]
            )
            for tile, rows in self.tiles.items()
            if tile.start < stop and start < tile.stop
        ]
        positions = mrope_positions(self.tiles, start, count) if self.tiles else None
        return self.rig.runner.logits_of(replace(batch, images=images, rope_positions=positions))


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype"),
    [("qwen3_vl", "auto"), ("qwen3_5", "auto"), ("gemma4_e", "auto"), ("gemma3", "int8")],
)
def test_any_allowed_cut_gives_the_same_bits(saved, family, kv_cache_dtype):
    model = build(saved(family), kv_cache_dtype=kv_cache_dtype)
    whole, sequence = Sequence(model, 1).logits(0, LENGTH), Sequence(model, 3)
    cuts = np.random.default_rng(1).integers(1, LENGTH, 25).tolist()
    if model.vision.config.is_bidirectional:
        cuts = [cut for cut in cuts if not any(tile.start < cut < tile.stop for tile in TILES)]
    cuts = sorted({0, 11, 59, *cuts, LENGTH})
    pieces = [sequence.logits(*ends) for ends in pairwise(cuts)]
    np.testing.assert_array_equal(np.concatenate(pieces), whole)
    if family != "qwen3_5":  # as after a prefix hit; that rig keeps no earlier recurrent state
        np.testing.assert_array_equal(sequence.logits(16, 70), whole[16:70])
        np.testing.assert_array_equal(sequence.logits(264, 265), whole[264:265])


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_text_has_the_bits_that_it_has_without_a_tower(saved, family):
    models = build(saved(family)), build(saved(family), mmproj="off")
    assert [model.vision is None for model in models] == [False, True]
    np.testing.assert_array_equal(*(Sequence(each, 1, []).logits(0, 50) for each in models))


def test_a_step_refuses_rows_that_do_not_fit(saved):
    sequence = Sequence(build(saved("qwen3_vl")), 1)
    batch, rows = sequence.rig.batch([Chunk(0, 0, 9)]), sequence.tiles[TILES[0]]
    for problem, changes in {
        "outside the step": {"images": [ImageRows(4, rows)]},
        "overlap": {"images": [ImageRows(0, rows), ImageRows(2, rows[:1])]},
        "too narrow": {"images": [ImageRows(0, rows[:, :-1].copy())]},
        "three RoPE positions": {"rope_positions": mrope_positions([], 0, 8)},
    }.items():
        with pytest.raises(ValueError, match=problem):
            sequence.rig.runner.submit(replace(batch, **changes))


@pytest.mark.parametrize("seed", range(5))
def test_mrope_positions_are_those_of_transformers_however_they_are_cut(seed):
    random, tiles, length = np.random.default_rng(seed), [], 0
    for gap, rows, columns in random.integers(1, 6, (4, 3)).tolist():
        tiles.append(TilePlace(length + gap, rows, columns))
        length = tiles[-1].stop
    kinds = torch.zeros(1, length + 5, dtype=torch.long)
    for tile in tiles:
        kinds[0, tile.start : tile.stop] = 1
    grids = torch.tensor([[1, 2 * tile.num_rows, 2 * tile.num_columns] for tile in tiles])
    expected = reference("qwen3_vl").model.get_rope_index(kinds, kinds, grids)[0][:, 0].T
    for start, stop in np.sort(random.integers(length + 6, size=(40, 2))).tolist():
        assert mrope_positions(tiles, start, stop - start).tolist() == expected[start:stop].tolist()


def test_two_ranks_get_the_rows_that_only_the_first_has(tmp_path):
    model = model_for_gguf("qwen3_vl")  # whose heads can be split
    folder = save_vision_model(model, "qwen3_vl", tmp_path)
    result = run(folder, "qwen3_vl", tensor_parallel_size=2)
    assert errors_of(result, "qwen3_vl", model).mean() < TOLERANCE


def test_an_mtp_head_drafts_after_images_and_changes_no_bit(saved, tmp_path):
    folder = copy_checkpoint(saved("qwen3_5"), tmp_path / "model")
    with_head = read_tensors(save_with_head(tmp_path / "head", "qwen3_5"))
    head = {name: values for name, values in with_head.items() if name.startswith("mtp.")}
    write_tensors(folder, read_tensors(folder) | head)
    drafted = run(folder, "qwen3_5", speculative_config={"method": "mtp"})
    assert drafted == run(folder, "qwen3_5", speculative_config={"method": "none"})


def test_an_adapter_applies_to_the_rows_of_images(saved, tmp_path):
    adapter = write_adapter(tmp_path, saved("idefics3"))
    factors, merged = (
        load_file(next(adapter.glob("*.safetensors"))),
        copy.deepcopy(reference("idefics3")),
    )
    for name in [name for name in factors if "lora_A" in name]:
        a, b = (torch.tensor(factors[name.replace("_A", end)].astype("f4")) for end in ("_A", "_B"))
        module = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        merged.get_submodule(module).weight.data += b @ a
    result = run(saved("idefics3"), "idefics3", LoRARequest("a", 1, str(adapter)), enable_lora=True)
    assert errors_of(result, "idefics3", merged).mean() < TOLERANCE
    assert errors_of(result, "idefics3").mean() > 2 * TOLERANCE
