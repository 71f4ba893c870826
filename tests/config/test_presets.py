"""What the presets choose, for models that are only planned for."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebbtide._kernels import supported_kernels
from ebbtide.backends.cpu.backend import CpuHardware
from ebbtide.backends.cuda.planning import GpuHardware
from ebbtide.config.choices import values_of, with_values
from ebbtide.config.engine import EngineSettings
from ebbtide.config.presets import Costs, Room, preset_choices
from ebbtide.engine_core.resolution import dry_run
from ebbtide.types.sizes import GIB
from tests.checkpoints import write_checkpoint
from tests.config.command_line import serve_settings


def cpu(instruction_set, num_threads):
    return CpuHardware(arithmetic=instruction_set, num_threads=num_threads).machine()


def gpu(num_bytes):
    return GpuHardware(name="GPU", total=num_bytes, available=num_bytes, runtime=0).machine()


PRESETS = ("latency", "throughput", "offline")
LAPTOP, SERVER = cpu("avx2", 2), cpu("avx512_bf16", 64)
AMPLE = Room(kv_tokens=10**7, growth=100)
ONLY_MOVE_TOKENS_IN_TIME = {
    *("max_num_seqs", "max_num_batched_tokens", "prefix_cache_ttl", "stream_interval"),
    *("num_scheduler_steps", "multi_step_stream_outputs"),
}


def chosen(preset, machine=LAPTOP, weights=135e6, active=None, room=AMPLE, **keywords):
    settings = EngineSettings.from_keywords("m", preset=preset, **keywords)
    costs = Costs.of(machine, 2 * weights, weights, active or weights)
    return values_of(preset_choices(settings, 4096, costs, room))


def test_steps_are_shortest_for_latency_and_fullest_offline():
    latency, throughput, offline = (chosen(preset, SERVER) for preset in PRESETS)
    key = "max_num_batched_tokens"
    assert latency[key] < 2048 <= throughput[key] <= offline[key]
    assert chosen("throughput")["max_num_seqs"] < chosen("offline")["max_num_seqs"]


def test_a_machine_with_more_arithmetic_for_its_bandwidth_gets_larger_batches():
    assert chosen("throughput", SERVER)["max_num_seqs"] > chosen("throughput")["max_num_seqs"]


def test_experts_need_larger_steps_than_a_dense_model_of_their_size():
    dense, experts = ({"weights": 30e9}, {"weights": 30e9, "active": 1e9})
    for preset, key in (("throughput", "max_num_seqs"), ("latency", "max_num_batched_tokens")):
        assert chosen(preset, **experts)[key] > chosen(preset, **dense)[key]


def test_tokens_are_gathered_only_where_they_are_quick():
    for preset, key in (("throughput", "stream_interval"), ("offline", "num_scheduler_steps")):
        assert chosen(preset)[key] > 1
        assert chosen(preset, weights=8e9)[key] == 1
        assert chosen(preset, gpu(80 * GIB), weights=8e9)[key] == 8


def test_no_more_sequences_are_added_than_the_kv_cache_holds():
    assert chosen("offline", SERVER)["max_num_seqs"] == 512
    assert chosen("offline", SERVER, room=Room(256 * 512, 100))["max_num_seqs"] == 256


def test_a_draft_model_keeps_every_step_for_its_drafts():
    assert "num_scheduler_steps" not in chosen("offline", speculative_config={"model": "draft"})


def test_every_instruction_set_has_rates():
    for kernels in supported_kernels():
        assert cpu(kernels.name, 1).flops > 0


@given(
    preset=st.sampled_from(PRESETS),
    machine=st.sampled_from([LAPTOP, SERVER, gpu(8 * GIB), gpu(141 * GIB)]),
    weights=st.integers(10**4, 10**12),
    experts=st.integers(1, 64),
    room=st.builds(Room, st.integers(0, 10**8), st.floats(1, 1000)),
    keywords=st.fixed_dictionaries(
        {},
        optional={
            "max_num_seqs": st.integers(1, 8192),
            "max_num_batched_tokens": st.integers(4096, 1 << 22),
            "enable_chunked_prefill": st.booleans(),
            "num_scheduler_steps": st.integers(1, 16),
            "multi_step_stream_outputs": st.booleans(),
            "prefix_cache_ttl": st.just(600),
            "stream_interval": st.just(1),
        },
    ),
)
def test_choices_are_valid_and_leave_given_settings_alone(
    preset, machine, weights, experts, room, keywords
):
    values = chosen(preset, machine, weights, weights // experts, room, **keywords)
    assert values.keys() <= ONLY_MOVE_TOKENS_IN_TIME - keywords.keys()
    plain = EngineSettings.from_keywords("m", **keywords)
    checked = EngineSettings.from_keywords("m", **keywords, **values)
    interval = values.get("stream_interval")  # a setting of the server, which `checked` drops
    assert with_values(plain, values) == replace(checked, stream_interval=interval)
    before, after = plain.scheduler, checked.scheduler
    assert after.token_budget(4096) <= room.growth * before.token_budget(4096)
    assert after.max_num_seqs <= room.growth * before.max_num_seqs


@pytest.mark.parametrize("window", [{}, {"sliding_window": 64}], ids=["full", "window"])
def test_a_preset_fits_wherever_the_defaults_do(tmp_path, window):
    model = write_checkpoint(tmp_path, weights=False, max_position_embeddings=32768, **window)

    def planned(flags):
        return dry_run(serve_settings(f"{model} --max-model-len 32K {flags}").models)

    least = planned("").plan.least_limit
    sizes = set()
    for spare in (0, 1 << 26, 1 << 30, 1 << 33):
        for preset in PRESETS:
            result = planned(f"--memory-limit {least + spare} --preset {preset}")
            assert result.plan.least_limit <= least + spare // 8
        sizes.add(result.choices[0]["max_num_seqs"].value)
    assert sizes == {128, 256, 512} or sizes == {128, 512}
