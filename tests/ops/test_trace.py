"""What every reader of a model's list of ops relies on."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from ebbtide.backends.cpu.runner import CpuRunner, StepShape
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.distributed.sharding import shard_model
from ebbtide.models.config import MAX_LAYERS
from ebbtide.ops.trace import AllReduce, count_weights
from tests.checkpoints import write_json
from tests.families import FAMILIES, family_config
from tests.models.test_build import build


def outline(folder, config):
    write_json(folder / "config.json", config.to_diff_dict())
    return build(folder, with_weights=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_op_reads_only_results_that_exist_and_are_not_overwritten(tmp_path, family):
    whole = outline(tmp_path, family_config(family, num_heads=8))
    for model in (whole, shard_model(whole, 1, 2)):
        intact = set()
        for op in model.ops:
            assert intact.issuperset(op.inputs)
            intact = intact - {op.overwrites} | {op}


def test_the_deepest_model_that_is_allowed_can_be_sharded_and_sized(tmp_path):
    whole = outline(tmp_path, family_config("mixtral", 8, num_hidden_layers=MAX_LAYERS))
    shard = shard_model(whole, 0, 2)
    assert sum(isinstance(op, AllReduce) for op in shard.ops) == 1 + 2 * MAX_LAYERS
    shape, pool = StepShape(16, 1, 16, 0), ThreadPool(1)
    ratio = CpuRunner(shard, pool, shape).weight_bytes / CpuRunner(whole, pool, shape).weight_bytes
    assert 0.5 <= ratio < 0.55


def test_weights_are_counted_as_transformers_has_them(tmp_path):
    config = family_config("mixtral", tie_word_embeddings=True)
    with torch.device("meta"):
        parameters = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    in_all = sum(each.numel() for each in parameters.values() if each.ndim > 1)
    in_experts = sum(each.numel() for name, each in parameters.items() if "experts" in name)
    assert count_weights(outline(tmp_path, config).ops) == (in_all, in_all - in_experts * 3 // 5)
