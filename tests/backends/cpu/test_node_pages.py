"""Weights on two memory nodes. The nodes are made up, and the threads and pages are real."""

import mmap
import os
from pathlib import Path

import numpy as np
import psutil
import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.backends.cpu import packing, threads
from ebbtide.backends.cpu.arena import HUGE_PAGE_BYTES, Arena
from ebbtide.backends.cpu.node_pages import Extent, NodePages
from ebbtide.platform.thread_layout import ThreadLayout
from ebbtide.types.sizes import MIB

CPUS = sorted(os.sched_getaffinity(0))[:2]
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


@pytest.fixture
def touches(monkeypatch):
    """For each arena and small page, the index in CPUS of the thread that touched it first."""
    first_by_arena, touch = {}, Arena.touch

    def recording(arena, offsets):
        [cpu] = os.sched_getaffinity(0)
        first = first_by_arena.setdefault(arena, np.full(len(arena.memory) // mmap.PAGESIZE, -1))
        pages = offsets // mmap.PAGESIZE
        first[pages[first[pages] < 0]] = CPUS.index(cpu)
        touch(arena, offsets)

    monkeypatch.setattr(Arena, "touch", recording)
    return first_by_arena


def test_pages_are_first_touched_on_the_node_that_reads_them(touches):
    """One node has one thread and the other three. There is a large matrix and some experts."""
    arena, readers = Arena(), []
    matrices = []
    for num_panels, panel_bytes in [(64, 256 << 10), *[(16, 8 << 10)] * 24]:
        num_bytes = 4 * num_panels * panel_bytes
        matrices.append(Extent(arena.reserve(num_bytes), 4, num_panels, num_bytes))
        for _ in range(4):
            for panel in range(num_panels):
                readers += [int(panel >= num_panels // 4)] * (panel_bytes // mmap.PAGESIZE)
    before = psutil.Process().memory_info().rss
    pages = NodePages([frozenset({cpu}) for cpu in CPUS], lambda count: [0, count // 4, count])
    pages.place(arena, reversed(matrices))
    assert touches[arena].tolist() == readers
    assert psutil.Process().memory_info().rss - before > arena.resident_bytes - 4 * MIB
    assert not arena.memory.any()
    if "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
        entry = Path("/proc/self/smaps").read_text().partition(f"{_start_of(arena):x}-")[2]
        huge_kib = int(entry.partition("AnonHugePages:")[2].split()[0])
        assert huge_kib << 10 <= 64 * MIB  # the experts' pages are small


def _start_of(arena):
    maps = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    return next(int(low, 16) for low, high in maps if int(low, 16) <= arena.address < int(high, 16))


def test_a_page_that_is_nearly_all_one_nodes_stays_huge(touches):
    arena = Arena()
    matrix = Extent(arena.reserve(HUGE_PAGE_BYTES), 1, 32, HUGE_PAGE_BYTES)
    NodePages([frozenset({cpu}) for cpu in CPUS], lambda count: [0, 1, count]).place(
        arena, [matrix]
    )
    assert set(touches[arena]) == {1}


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_two_nodes_give_the_same_answer_after_any_load(
    tiny_llama, tmp_path, monkeypatch, touches, quantization
):
    """Quantised, the second load reads the kept copy."""
    monkeypatch.setattr(packing, "SLOW_SECONDS", 0)
    params = SamplingParams(temperature=1, seed=1, max_tokens=8, logprobs=1, ignore_eos=True)

    def answer(llm):
        [output] = llm.generate([list(range(3, 40))], params, use_tqdm=False)
        return output.outputs[0].token_ids, output.outputs[0].cumulative_logprob

    with LLM(tiny_llama, quantization=quantization, quantization_cache_dir="off") as llm:
        plain = answer(llm)
    touches.clear()
    layout = ThreadLayout(3, [CPUS[:1], CPUS[1:], CPUS[1:]], [0, 1, 1])
    monkeypatch.setattr(threads, "choose_layout", lambda *_: layout)
    with LLM(tiny_llama, quantization=quantization, quantization_cache_dir=tmp_path) as llm:
        for _ in range(2):
            assert answer(llm) == plain
            assert [set(first) <= {0, 1} for first in touches.values()] == [True]
            touches.clear()
            llm.sleep()
            llm.wake_up()
    assert len(list(tmp_path.glob("*.packed"))) == (quantization is not None)


def test_listed_cpus_bind_the_real_threads(tiny_llama, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", f"{CPUS[0]},{CPUS[1]}")
    own, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    with LLM(tiny_llama) as llm:
        llm.generate([[3, 4]], SamplingParams(max_tokens=2), use_tqdm=False)
        new = set(os.listdir("/proc/self/task")) - before
        bound = [cpus for task in new if (cpus := os.sched_getaffinity(int(task))) != own]
        assert llm.settings["num_threads"] == 2
    assert bound in ([{CPUS[0]}], [{CPUS[1]}])  # the engine's thread is only moved
    assert os.sched_getaffinity(0) == own
