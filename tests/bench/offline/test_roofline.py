"""The roofline against the formula written out for SmolLM2-360M, and a step-by-step count."""

from dataclasses import replace

import numpy as np
import pytest

from ebbtide.bench.offline.common import describe_model
from ebbtide.bench.offline.roofline import AttentionCost, ModelCost, model_cost, roofline_seconds
from ebbtide.bench.offline.workloads import WORKLOADS
from ebbtide.config.engine import EngineSettings
from tests.checkpoints import write_json

BANDWIDTH, FLOPS = 33e9, 740e9


@pytest.mark.parametrize("name", WORKLOADS)
def test_standard_workloads_follow_the_formula(smol_360m, name):
    workload = WORKLOADS[name]
    requests, prompt, output = workload.requests, workload.input_len, workload.output_len
    body, head, kv_bytes = 314.6e6, 47.2e6, 40_960
    prefill = requests * prompt * (2 * body + 4 * 32 * 15 * 64 * prompt / 2) / FLOPS
    step = max(requests * 2 * (body + head) / FLOPS, 2 * (body + head) / BANDWIDTH)
    step += requests * (prompt + output / 2) * kv_bytes / BANDWIDTH

    cost = model_cost(describe_model(EngineSettings.from_keywords(model=str(smol_360m))))
    least = roofline_seconds(cost, [(prompt, output)] * requests, BANDWIDTH, FLOPS)
    assert least == pytest.approx(prefill + output * step, rel=1e-3)


@pytest.mark.parametrize("window", [None, 300])
def test_uneven_requests_cost_what_their_steps_do(window):
    cost = ModelCost(body=3000, head=1000, layers=(AttentionCost(4 * 16, 32, window),))
    lengths = [(100, 400), (900, 50), (250, 120)]
    bandwidth, flops = 1000.0, 1500.0

    def seen(position):
        return min(position + 0.5, window or position + 1)

    expected = sum(2 * 3000 + 4 * 16 * seen(at) for p, _ in lengths for at in range(p)) / flops
    for step in range(400):
        contexts = [seen(prompt + step) for prompt, output in lengths if output > step]
        expected += max(len(contexts) * 2 * 4000 / flops, 8000 / bandwidth)
        expected += sum(contexts) * 32 / bandwidth
    assert roofline_seconds(cost, lengths, bandwidth, flops) == pytest.approx(expected)


def test_integer_weights_have_their_own_bytes_and_rate(smol_360m):
    cost = model_cost(describe_model(EngineSettings.from_keywords(model=str(smol_360m))), "int8")
    assert cost.weight_bytes == pytest.approx(361.8e6, rel=0.02)
    prefill = 100 * (2 * 314.6e6 / (2 * FLOPS) + 4 * 32 * 15 * 64 * 100 / 2 / FLOPS)
    step = cost.weight_bytes / BANDWIDTH + 101 * 40_960 / BANDWIDTH
    least = roofline_seconds(cost, [(100, 2)], BANDWIDTH, FLOPS, int8_ops=2 * FLOPS)
    assert least == pytest.approx(prefill + 2 * step, rel=1e-3)


def test_a_step_reads_only_the_experts_that_its_rows_take(tmp_path):
    """Mixtral-8x7B has 46.7 billion weights, of which a token meets 12.9."""
    config = {"model_type": "mixtral", "vocab_size": 32_000, "hidden_size": 4096}
    config |= {"intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32}
    write_json(tmp_path / "config.json", config)
    cost = model_cost(describe_model(EngineSettings.from_keywords(model=str(tmp_path))))
    one, two, many = cost.step_bytes(np.array([1.0, 2.0, 1000.0])) / 2 + 32_000 * 4096
    assert (one, many) == pytest.approx((12.9e9, 46.7e9), rel=5e-3)
    # A second row shares half an expert with the first on average, so it adds 1.5 of the other 6.
    assert two == pytest.approx(one + (many - one) * 1.5 / 6)


def test_a_hybrid_pays_for_its_state(tmp_path):
    """Qwen3.5-27B has 48 recurrent layers, each of 48 heads of 128 by 128 and 10,240 channels."""
    config = {"model_type": "qwen3_5_text", "vocab_size": 1000, "hidden_size": 5120}
    config |= {"intermediate_size": 17_408, "num_hidden_layers": 64, "num_attention_heads": 24}
    write_json(tmp_path / "config.json", config | {"linear_num_value_heads": 48})
    cost = model_cost(describe_model(EngineSettings.from_keywords(model=str(tmp_path))))
    state_bytes = 48 * 4 * (48 * 128 * 128 + 3 * 10_240)
    operations = 48 * (7 * 48 * 128 * 128 + 2 * 4 * 10_240)
    without = replace(cost, state_bytes=0, state_operations=0)
    for flops in (FLOPS, FLOPS / 100):
        own, others = (
            roofline_seconds(c, [(100, 5)] * 3, BANDWIDTH, flops) for c in (cost, without)
        )
        step = max(state_bytes / BANDWIDTH, operations / flops)
        assert own - others == pytest.approx(3 * (100 * operations / flops + 5 * step))
