"""What needs no second process: the cuts, the refusals, the plan and the cores."""

import os
import re
import socket
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebbtide import LLM
from ebbtide.backends.cpu.runner import CpuRunner
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.backends.interface import StepShape
from ebbtide.cli import main
from ebbtide.config.model import ModelSettings
from ebbtide.distributed import ray_ranks
from ebbtide.distributed.member import identity_of
from ebbtide.distributed.sharding import check_heads, cut, shard_model
from ebbtide.models.build import build_model, fetch_model
from ebbtide.platform.placement import Placement
from ebbtide.types.errors import SettingsError
from ebbtide.weights.safetensors_file import open_safetensors
from ebbtide.weights.views import columns_of, rows_of, transposed
from tests.checkpoints import write_checkpoint, write_tensors
from tests.distributed.ranks import new_ranks

WIDE = {"hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 1, "head_dim": 256}
WIDE |= {"num_attention_heads": 8, "num_key_value_heads": 2}


@given(st.integers(1, 16), st.integers(16, 300_000), st.sampled_from([1, 32]))
def test_a_cut_leaves_no_rank_empty_nor_larger_than_the_first(size, units, unit):
    total = units * unit
    bounds = cut(total, size)
    widths = [stop - start for start, stop in pairwise(bounds)]
    assert (bounds[0], bounds[-1], len(widths)) == (0, total, size)
    assert min(widths) > 0
    assert widths[0] == max(widths) < max(1.06 * total / size + 1, total / size + 32)
    assert all(bound % unit == 0 for bound in bounds)


def test_usual_sizes_are_cut_between_the_blocks_of_integer_formats():
    assert cut(11_008, 8) == (0, 1408, 2816, 4224, 5632, 6976, 8320, 9664, 11_008)
    assert cut(50_257, 2) == (0, 25_152, 50_257)


@pytest.mark.parametrize(
    ("heads", "size", "sizes"),
    [((9, 3), 2, "1, 3, 9"), ((12, 4), 6, "1, 2, 4, 12"), ((8, 1), 16, "1, 2, 4, 8")],
)
def test_a_size_that_does_not_divide_the_heads_is_refused_with_those_that_do(heads, size, sizes):
    with pytest.raises(SettingsError, match=f"size of {size} .* sizes that do are {sizes}\\.$"):
        check_heads("m", *heads, size)


def test_the_refusal_needs_no_weights_and_starts_no_rank(tmp_path, capsys):
    folder = write_checkpoint(tmp_path, **WIDE | {"hidden_size": 32, "head_dim": 16})
    (folder / "model.safetensors").unlink()
    with new_ranks() as started, pytest.raises(SettingsError, match="are 1, 2, 4, 8"):
        LLM(folder, tensor_parallel_size=3)
    assert not started
    assert main(["plan", str(folder), "-tp", "3"]) != 0
    assert "are 1, 2, 4, 8" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("columns", [(0, 3000), (1, 2999), (1500, 3000), (700, 701)])
def test_columns_are_those_of_the_whole_matrix(tmp_path, dtype, columns):
    write_tensors(tmp_path, {"m": np.random.default_rng(0).normal(size=(100, 3000)).astype(dtype)})
    stored = open_safetensors(tmp_path / "model.safetensors")["m"]
    whole, part = stored.read(0, 100), slice(*columns)
    assert np.array_equal(columns_of(stored, *columns).read(3, 200), whole[3:, part])
    assert np.array_equal(
        columns_of(rows_of(stored, 5, 60), *columns).read(1, 99), whole[6:60, part]
    )
    assert np.array_equal(columns_of(transposed(stored), 7, 30).read(*columns), whole[7:30, part].T)
    assert columns_of(stored, *columns).read(4, 4).shape == (0, columns[1] - columns[0])


def test_a_rank_reads_and_holds_only_its_part(tmp_path, monkeypatch):
    settings = ModelSettings(str(write_checkpoint(tmp_path, **WIDE)))
    whole = build_model(fetch_model(settings), settings)
    counts, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *asked: counts.append(n := read(*asked)) or n)

    def sizes(model):
        counts.clear()
        runner = CpuRunner(model, ThreadPool(1), StepShape(16, 1, 16, 0))
        runner.load_weights()
        return np.array([sum(counts), runner.weight_bytes])

    read_share, held_share = sizes(shard_model(whole, 1, 2)) / sizes(whole)
    assert 0.49 < read_share < 0.51
    assert 0.49 < held_share < 0.55  # of whole huge pages


def test_other_weights_of_the_same_shapes_are_another_model(tmp_path):
    def identity(name, seed):
        settings = ModelSettings(str(write_checkpoint(tmp_path / name, seed=seed)))
        return identity_of(build_model(fetch_model(settings), settings))

    assert identity("here", 0) == identity("copy", 0) != identity("fine-tune", 1)


def test_the_plan_covers_every_rank_and_neither_it_nor_one_rank_imports_torch(tmp_path, tiny_llama):
    folder = write_checkpoint(tmp_path, **WIDE | {"hidden_size": 32})
    program = f"""
import sys
from ebbtide import LLM
from ebbtide.cli import main
sizes = '{{"hidden_size": 4096, "num_hidden_layers": 8}}'
for size in "124":
    main(["plan", "{folder}", "-tp", size, "--memory-limit", "8GiB", "--hf-overrides", sizes])
LLM("{tiny_llama}", tensor_parallel_size=1).generate("Hello")
assert not {{"torch", "ray"}} & sys.modules.keys()
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    def figures(pattern):
        return [float(each.replace(",", "")) for each in re.findall(pattern, run.stdout)]

    one, two, _ = figures(r"Weights +([\d,.]+) MiB")
    assert two == pytest.approx(one, rel=0.02)
    assert figures(r"([\d,.]+) MiB on each rank")[0] == two / 2
    runtime = figures(r"Runtime +([\d,.]+) MiB")
    assert runtime[2] == pytest.approx(2 * runtime[1], rel=0.1)
    # Four ranks hold each of the two KV heads twice.
    tokens = figures(r"KV cache size: ([\d,]+)")
    assert tokens[0] > tokens[1] > 2 * tokens[2] > 0.7 * tokens[0]


def test_a_bound_thread_gets_its_own_settings_back():
    maps = Path("/proc/thread-self/numa_maps")
    before, policy = os.sched_getaffinity(0), maps.read_text().split()[1] if maps.exists() else None
    with Placement(frozenset({max(before)}), nodes=frozenset({0})).bound():
        assert os.sched_getaffinity(0) == {max(before)}
        # A container may forbid the call.
        assert policy is None or maps.read_text().split()[1] in ("prefer:0", policy)
    assert os.sched_getaffinity(0) == before
    assert policy is None or maps.read_text().split()[1] == policy


def test_a_rank_on_ray_is_not_held_to_the_one_cpu_that_its_actor_reserves(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as Ray does
    inherited = []
    monkeypatch.setattr(ray_ranks, "spawn_rank", lambda *_: inherited.append(dict(os.environ)))
    with socket.create_server(("127.0.0.1", 0)) as leader:
        ray_ranks._Keeper().start(1, leader.getsockname(), b"token", {})
    assert "OMP_NUM_THREADS" not in inherited[0]
