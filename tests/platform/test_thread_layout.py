"""Threads are counted and placed for machines that `machines.py` describes."""

import os
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.platform.kernel_files import format_list, parse_list
from ebbtide.platform.placement import Placement
from ebbtide.platform.thread_layout import Role, choose_layout
from ebbtide.types.errors import SettingsError
from tests.platform import machines
from tests.platform.machines import TWO_SOCKETS, Machine, server

NODE_0, NODE_1 = TWO_SOCKETS.cpus_of(0), TWO_SOCKETS.cpus_of(1)


@pytest.fixture
def layout_on(tmp_path, monkeypatch):
    def layout_on(machine, threads=None, binding="auto", role=None, **container):
        host = machine.install(tmp_path, monkeypatch, **container)
        return choose_layout(host, threads, binding, role or Role())

    return layout_on


def test_two_sockets_get_a_thread_for_each_core_bound_to_its_node(layout_on):
    layout = layout_on(TWO_SOCKETS)
    assert layout.cpus == [NODE_0] * 8 + [NODE_1] * 8
    assert layout.nodes == [0] * 8 + [1] * 8
    assert layout.placement == Placement(nodes=frozenset({0, 1}))
    assert "not their 16 further hyper-threads" in layout.count_reason
    assert "8 to node 0, 8 to node 1" in layout.binding_reason


@pytest.mark.parametrize(("cores_on_a_node", "threads"), [(7, 14), (8, 15), (64, 127)])
def test_only_a_large_server_leaves_a_core_for_http(layout_on, cores_on_a_node, threads):
    layout = layout_on(server(cores_on_a_node), role=Role(serving=True))
    assert layout.num_threads == len(layout.cpus) == len(layout.nodes) == threads
    assert len({tuple(cpus) for cpus in layout.cpus}) == 2  # none is left free
    assert ("less 1 for HTTP" in layout.count_reason) == (cores_on_a_node >= 8)


def test_nodes_may_have_any_numbers_and_alternate(layout_on):
    machine = server(6, nodes=(0, 2, 33, 72), alternating=True)
    layout = layout_on(machine)
    assert layout.cpus_by_node == [set(machine.cpus_of(node)) for node in (0, 2, 33, 72)]


@pytest.mark.parametrize(
    ("machine", "threads", "fastest", "used"),
    [
        (machines.RAPTOR_LAKE, 14, "0-11", "0-19"),
        (machines.METEOR_LAKE, 14, "0-11", "0-19"),
        (machines.ARROW_LAKE, 14, "0-5", "0-13"),
        (machines.LUNAR_LAKE, 8, "0-3", "0-7"),
        (machines.ARM_DESKTOP, 20, "5-9,15-19", "0-19"),
    ],
)
def test_a_hybrid_starts_steps_on_a_fast_core_and_skips_the_slowest(
    layout_on, machine, threads, fastest, used
):
    layout = layout_on(machine)
    assert list(map(format_list, layout.cpus)) == [fastest] + [used] * (threads - 1)
    assert not layout.nodes
    assert "efficiency" in layout.count_reason


def test_in_order_cores_are_left_out(layout_on):
    layout = layout_on(machines.ARM_BOARD)
    assert layout.cpus == [[4, 5, 6, 7]] * 4
    assert "not CPUs 0-3, which are low-power cores" in layout.count_reason


def test_low_power_cores_are_used_if_there_are_no_others(layout_on):
    assert layout_on(machines.METEOR_LAKE, allowed={20, 21}).num_threads == 2


def test_a_plain_machine_binds_nothing(layout_on):
    layout = layout_on(server(8, nodes=(0,)))
    assert (layout.num_threads, layout.cpus, layout.nodes) == (8, [], [])
    assert layout.placement == Placement()


def test_a_container_with_a_small_quota_is_left_free_to_move(layout_on):
    layout = layout_on(server(32), role=Role(serving=True), quota="350000 100000")
    assert (layout.num_threads, layout.cpus) == (4, [])
    assert "quota is 3.5 cores, of 64" in layout.count_reason


def test_a_container_with_a_large_quota_uses_both_nodes(layout_on):
    layout = layout_on(server(32), quota="2400000 100000")
    assert Counter(layout.nodes) == {0: 12, 1: 12}


def test_a_containers_cpuset_counts_whole_cores_on_each_node(layout_on):
    layout = layout_on(TWO_SOCKETS, allowed={*range(2, 11), *range(18, 24)})
    assert layout.cpus == [[*range(2, 8), *range(18, 24)]] * 6 + [[8, 9, 10]] * 3


def test_firmware_that_lists_every_cpu_under_every_node_gives_one_node(layout_on):
    files = {f"sys/devices/system/node/node{node}/cpulist": "0-7" for node in range(1, 8)}
    assert not layout_on(Machine([(cpu,) for cpu in range(8)], files=files)).nodes


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Nodes of 1, 9, 14 and 16 cores."""
    node_of = dict(enumerate([0] + [1] * 9 + [2] * 14 + [3] * 16))
    machine = Machine([(cpu,) for cpu in node_of], node_of)
    with pytest.MonkeyPatch.context() as patch:
        host = machine.install(tmp_path_factory.mktemp("sys"), patch)
        return machine, {
            count: choose_layout(host, count, "auto", Role()) for count in range(1, 41)
        }


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4).filter(lambda each: sum(each) <= 40))
@settings(max_examples=60)
def test_servers_that_fit_the_machine_together_never_crowd_a_node(uneven, counts):
    machine, layouts = uneven
    bound = Counter(tuple(cpus) for count in counts for cpus in layouts[count].cpus)
    assert all(threads <= len(cpus) for cpus, threads in bound.items())
    for count in counts:
        layout = layouts[count]
        assert len(layout.cpus) == len(layout.nodes) == (count if count >= 16 else 0)
        assert list(layout.nodes) == sorted(layout.nodes)
        assert layout.cpus_by_node == [set(machine.cpus_of(n)) for n in sorted(set(layout.nodes))]


def test_ranks_get_whole_cores_and_the_memory_that_is_near_them(layout_on):
    machine = server(4, alternating=True)

    def ranks(count):
        return [layout_on(machine, role=Role(False, rank, count)) for rank in range(count)]

    for node, rank in enumerate(ranks(2)):
        assert rank.cpus == [machine.cpus_of(node)] * 4
        assert rank.placement == Placement(frozenset(machine.cpus_of(node)), frozenset({node}))
    assert ranks(4)[3].placement == Placement(frozenset({5, 7, 13, 15}), frozenset({1}))
    assert [set(rank.placement.nodes) for rank in ranks(3)] == [{0}, set(), {1}]
    assert {(rank.num_threads, len(rank.cpus[0])) for rank in ranks(16)} == {(1, 2)}


def test_a_rank_with_several_nodes_spreads_over_its_own(layout_on):
    layout = layout_on(server(4, nodes=(0, 1, 2, 3)), role=Role(False, 1, 2))
    assert layout.nodes == [2] * 4 + [3] * 4
    assert not layout.placement.nodes  # a policy would overrule the weights' first touch


def test_listed_cpus_get_a_thread_each_by_node(layout_on):
    layout = layout_on(TWO_SOCKETS, binding="8-9,0,16")
    assert (layout.cpus, layout.nodes) == ([[0], [16], [8], [9]], [0, 0, 1, 1])
    second = layout_on(TWO_SOCKETS, binding="0-1|8-10", role=Role(True, 1, 2))
    assert second.cpus == [[8], [9]]
    assert second.placement == Placement(frozenset({8, 9, 10}), frozenset({1}))
    assert layout_on(TWO_SOCKETS, 2, "0-3").cpus == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize(
    ("binding", "num_ranks", "cause"),
    [("0-40", 1, "CPUs 32-40, which this process may not use"), ("0-3", 2, "1 of the 2 ranks")],
)
def test_a_list_that_cannot_be_followed_is_refused(layout_on, binding, num_ranks, cause):
    with pytest.raises(SettingsError, match=cause):
        layout_on(TWO_SOCKETS, binding=binding, role=Role(num_ranks=num_ranks))


def test_vllms_variables_are_followed(layout_on, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    unbound = layout_on(TWO_SOCKETS, binding="nobind")
    assert (unbound.num_threads, unbound.cpus, unbound.nodes) == (3, (), ())
    for reserved, threads in (("0", 16), ("2", 14), ("99", 1)):
        monkeypatch.setenv("VLLM_CPU_NUM_OF_RESERVED_CPU", reserved)
        assert layout_on(TWO_SOCKETS, role=Role(serving=True)).num_threads == threads
    monkeypatch.setenv("VLLM_CPU_NUM_OF_RESERVED_CPU", "1")
    assert layout_on(TWO_SOCKETS, role=Role(False, 0, 2)).num_threads == 7
    monkeypatch.setenv("CPU_VISIBLE_MEMORY_NODES", "1")
    layout = layout_on(TWO_SOCKETS)
    assert (layout.cpus, layout.nodes) == ([NODE_1] * 7, [1] * 7)
    monkeypatch.setenv("CPU_VISIBLE_MEMORY_NODES", "1,0")
    assert layout_on(TWO_SOCKETS, role=Role(False, 0, 2)).cpus[0] == NODE_1


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("VLLM_CPU_NUM_OF_RESERVED_CPU", "-1"),
        ("CPU_VISIBLE_MEMORY_NODES", "5"),
        ("CPU_VISIBLE_MEMORY_NODES", "first"),
    ],
)
def test_a_wrong_variable_is_named(layout_on, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SettingsError, match=variable):
        layout_on(TWO_SOCKETS)


def test_lists_that_end_with_a_nul_are_read(tmp_path, monkeypatch):
    host = TWO_SOCKETS.install(tmp_path, monkeypatch)
    for path in tmp_path.glob("sys/devices/system/node/*/cpulist"):
        path.write_text(path.read_text() + "\0")
    assert choose_layout(host, None, "auto", Role()).nodes == [0] * 8 + [1] * 8


def test_a_sys_that_only_root_may_read_is_no_error(tmp_path, monkeypatch):
    host = TWO_SOCKETS.install(tmp_path, monkeypatch)

    def refusing(call):
        def refuse(path, *arguments, **keywords):
            if "/sys/" in str(path):
                raise PermissionError(path)
            return call(path, *arguments, **keywords)

        return refuse

    with monkeypatch.context() as patch:
        for owner, name in ((os, "stat"), (os, "scandir"), (Path, "open")):
            patch.setattr(owner, name, refusing(getattr(owner, name)))
        layout = choose_layout(host, None, "auto", Role())
    assert (layout.num_threads, layout.cpus) == (32, [])


def test_a_memory_policy_that_was_there_is_kept():
    def policy():
        return Path("/proc/thread-self/numa_maps").read_text().split()[1]

    with Placement(nodes=frozenset({0, 1})).bound():  # as numactl --interleave does
        if not os.path.exists("/proc/thread-self/numa_maps") or "interleave" not in policy():
            pytest.skip("memory policies cannot be set here")
        with Placement(nodes=frozenset({0})).bound():
            assert "interleave" in policy()


@given(st.sets(st.integers(0, 40), min_size=1))
def test_a_list_of_cpus_reads_back(cpus):
    assert parse_list(format_list(cpus)) == sorted(cpus)


@pytest.mark.parametrize("text", ["", "3-1", "0-99999999999", "1-2-3", "0,,1", "-1", "²"])
def test_a_wrong_list_is_refused(text):
    with pytest.raises(ValueError, match=r"list of numbers|ranges that rise"):
        parse_list(text)
