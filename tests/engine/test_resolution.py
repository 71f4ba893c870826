"""An engine and a dry run come to the same settings, and to the same plan."""

from contextlib import closing

import pytest

from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.core import EngineCore
from ebbtide.engine_core.resolution import dry_run


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"device": "cpu", "dtype": "bfloat16", "max_num_batched_tokens": 2048}),
        ({"preset": "throughput"}, {"stream_interval": 8}),
        ({"preset": "offline", "max_num_seqs": 3}, {"max_num_seqs": 3, "num_scheduler_steps": 8}),
        ({"num_gpu_blocks_override": 8}, {"max_model_len": 128}),
    ],
)
def test_an_engine_runs_with_the_settings_of_its_dry_run(tiny_llama, given, expected):
    settings = EngineSettings.from_keywords(tiny_llama, memory_limit="2GiB", **given)
    planned = dry_run([settings])
    with closing(EngineCore(settings, serving=True)) as core:
        running = core.add_model(settings.names[0], settings)
        assert core.plan.table() == planned.plan.table()
    assert [running.settings] == planned.settings
    assert running.settings.public().items() >= expected.items()
    assert running.limits.max_num_seqs == running.settings.scheduler.max_num_seqs
