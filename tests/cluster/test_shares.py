"""The settings of replicas, and each one's part of a node. None of this needs Ray."""

import os

import pytest

from ebbtide import LLM
from ebbtide.cli.commands import run_command
from ebbtide.cluster import shares
from ebbtide.cluster.shares import Share
from ebbtide.config.layers import serve_settings_from
from ebbtide.platform.system import HostLimits
from ebbtide.types.errors import SettingsError
from tests.config.command_line import serve_settings

HEAD = {"memory": 1}  # with no CPUs
CPUS = {"CPU": 16}
GPUS = {"CPU": 16, "GPU": 4}


def share_of(line, nodes):
    settings = serve_settings(f"m {line}")
    return Share.of(settings.cluster, settings.models[0], nodes), settings.models[0]


@pytest.mark.parametrize(
    ("line", "nodes", "expected"),
    [
        ("-dp 2", [HEAD, CPUS, CPUS], (1, 16, 0)),
        ("-dp 5", [CPUS, {"CPU": 64}], (3, 5, 0)),
        ("-dp 3", [{"CPU": 2}], (3, 0.666, 0)),
        ("-dp 2 --num-threads 2", [CPUS], (2, 2, 0)),
        ("-dp 2 --num-threads 99", [CPUS], (2, 8, 0)),
        ("-dp 1 --autoscaling-config.max_replicas 4", [CPUS], (4, 4, 0)),
        ("-dp 100 -dpl 2", [CPUS], (2, 8, 0)),
        ("-dp 2 -tp 2", [CPUS, GPUS], (2, 0, 2)),
        ("-dp 8 -tp 2", [GPUS], (2, 0, 2)),
        ("-dp 2 --device cpu", [GPUS], (2, 8, 0)),
        ("-dp 2 --device cuda", [HEAD], (2, 0, 1)),
    ],
)
def test_replicas_divide_the_nodes(line, nodes, expected):
    assert share_of(line, nodes)[0] == Share(*expected)


def test_room_is_counted_by_node_and_by_what_is_free():
    assert Share(2, 0, 2).room_in([HEAD, GPUS, {"GPU": 3}], {"GPU": 7}) == 3
    assert Share(3, 0.666, 0).room_in([{"CPU": 2}], {"CPU": 2}) == 3
    assert Share(1, 16, 0).room_in([CPUS, CPUS], {"CPU": 31}) == 1


def test_a_lack_of_room_is_refused_or_told(monkeypatch):
    warnings = []
    monkeypatch.setattr(shares.logger, "warning", lambda text, *values: warnings.append(values))
    Share(2, 0, 2).check_room(2, [GPUS], GPUS, can_grow=False)
    with pytest.raises(SettingsError, match="room for 2 of the 3"):
        Share(2, 0, 2).check_room(3, [GPUS], GPUS, can_grow=False)
    Share(1, 16, 0).check_room(1, [CPUS], {"CPU": 15}, can_grow=True)
    [(lack,)] = warnings
    assert "room for 0 of the 1" in lack


def test_those_on_a_node_share_its_limit_and_its_cores(monkeypatch):
    monkeypatch.setattr(shares, "default_num_threads", lambda: 8)  # with two threads on a core

    def applied(line, node):
        share, model = share_of(line, [node])
        return share.applied_to(model, node)

    given = applied("-dp 4 --memory-limit 1GiB", CPUS)
    assert (given.budget.limit, given.cpu.num_threads, given.device.device) == (1 << 28, 2, "cpu")
    assert applied("-dp 2", CPUS | {"memory": 1e9}).budget.limit == 460_000_000
    gpu = applied("-dp 2 --gpu-memory-utilization 0.5 --host-memory-limit 1GiB", GPUS)
    assert (gpu.budget.limit, gpu.budget.host_memory_limit) == (0.5, 1 << 29)


def test_replicas_never_share_a_list_of_cpus_and_large_ones_leave_a_core(monkeypatch):
    notices = []
    monkeypatch.setattr(shares, "notice", lambda what, why: notices.append(what))
    monkeypatch.setattr(shares, "default_num_threads", lambda: 64)
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "0-31")
    share, model = share_of("-dp 2", [{"CPU": 64}])
    cpu = share.applied_to(model).cpu
    assert (cpu.num_threads, cpu.binding, len(notices)) == (31, "auto", 1)


def test_the_ranks_of_two_replicas_on_a_node_get_different_cores():
    if len(HostLimits().cores()) < 2:
        pytest.skip("needs two cores")
    share, model = share_of("-dp 2 -tp 2", [CPUS])
    first, second = (share.placement(index, model).cpus for index in (0, 1))
    assert first | second == os.sched_getaffinity(0)
    assert first.isdisjoint(second)
    share, model = share_of("-dp 2", [CPUS])
    assert not share.placement(0, model).cpus


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-dp 2 --device cuda:1", "--device cuda:1 cannot be used with replicas"),
        ("-dp 2 -tp 2 --distributed-executor-backend ray", "backend ray cannot be used"),
        ("-dp 2 -tp 8", "no node has more than 4 GPUs"),
        ("-dp 0", "at least 1"),
        ("-dp 3 --autoscaling-config.max_replicas 2", "from data_parallel_size"),
        ("--autoscaling-config.min_replicas 2", "max_replicas"),
        ("--data-parallel-rank 1", "--data-parallel-rank '1' is not supported"),
    ],
)
def test_what_cannot_work_is_refused_by_name(line, cause):
    with pytest.raises(SettingsError, match=cause):
        share_of(line, [GPUS])


def test_one_engine_refuses_replicas():
    with pytest.raises(SettingsError, match="data_parallel_size 2 is not supported here"):
        LLM("m", data_parallel_size=2)


def test_the_plan_is_that_of_one_replica(tiny_llama, capsys):
    assert run_command(["plan", str(tiny_llama), "-dp", "2", "--memory-limit", "1GiB"]) == 0
    assert "limit of 512.0 MiB" in capsys.readouterr().out


def test_an_applications_arguments_are_a_config_files_keys():
    listed = ["a", {"model": "b", "max-model-len": "2K"}]
    settings = serve_settings_from({"models": listed, "max_model_len": 64, "api-key": "k"})
    assert [each.model.max_model_len for each in settings.models] == [64, 2048]
    assert settings.server.api_key == ("k",)
    for wrong in ({}, {"models": "a"}, {"model": "a", "models": ["b"]}, {"model": "a", "prot": 1}):
        with pytest.raises(SettingsError):
            serve_settings_from(wrong)
