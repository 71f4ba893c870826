"""How many threads compute and where each may run, with the reasons that `ebbtide config` gives.

Unless CPUs are listed, a thread is bound to a whole memory node and never to one core, and each
node gets its proportion of an engine's threads. So engines that know nothing of each other, and
together have no more threads than cores, never bind more to a node than it has cores.
"""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, islice
from typing import NamedTuple

from ebbtide.platform.kernel_files import format_list, parse_list
from ebbtide.platform.placement import Placement, part_of
from ebbtide.platform.system import NODES_VARIABLE, HostLimits, allowed_cpus, threads_within
from ebbtide.platform.topology import Core, CoreKind
from ebbtide.types.errors import SettingsError

AUTO, NO_BINDING = "auto", "nobind"
MAX_THREADS = 1024
RESERVED_VARIABLE = "VLLM_CPU_NUM_OF_RESERVED_CPU"
THREADS_VARIABLE = "OMP_NUM_THREADS"

# From here on a core is at most 6% of the arithmetic, and next to none of the bandwidth.
_LEAST_CORES_TO_SPARE_ONE = 16
# With fewer, the engine is a small guest of the machine, and the kernel knows best where is room.
_LEAST_THREADS_ON_A_NODE = 4


class Role(NamedTuple):
    """What else runs on the machine as part of the same engine."""

    serving: bool = False  # an HTTP process
    rank: int = 0  # among the tensor-parallel ranks of this machine
    num_ranks: int = 1


@dataclass(frozen=True)
class ThreadLayout:
    num_threads: int
    cpus: Sequence[Sequence[int]] = ()  # by thread; empty binds none
    # By thread: the node whose weights it reads, if that matters. Those of a node are neighbours.
    nodes: Sequence[int] = ()
    placement: Placement = field(default_factory=Placement)  # for the process's other threads
    count_reason: str = ""
    binding_reason: str = ""

    @property
    def cpus_by_node(self) -> list[frozenset[int]]:
        """In the order of `nodes`. Those of each node's first thread, which is always bound."""
        return [frozenset(self.cpus[self.nodes.index(node)]) for node in dict.fromkeys(self.nodes)]


def parse_binding(binding: str) -> list[list[int]]:
    """Each rank's CPUs, or nothing for the two words. Raises ValueError."""
    if binding in (AUTO, NO_BINDING):
        return []
    if binding.count("|") >= MAX_THREADS:
        raise ValueError(f"has more than {MAX_THREADS:,} lists")
    lists = [parse_list(each) for each in binding.split("|")]
    if max(map(len, lists)) > MAX_THREADS:
        raise ValueError(f"lists more than {MAX_THREADS:,} CPUs for one rank")
    return lists


def choose_layout(
    host: HostLimits, num_threads: int | None, binding: str, role: Role
) -> ThreadLayout:
    """For one process. `num_threads` is its own, if the user has given a number."""
    if lists := parse_binding(binding):
        return _listed(host, num_threads, lists, role)
    cores = host.cores()
    count, reason = (num_threads, "") if num_threads else _count(host, cores, binding, role)
    if binding == NO_BINDING:
        return ThreadLayout(count, count_reason=reason, binding_reason="no thread is bound")
    own = part_of(cores, role.rank, role.num_ranks)
    placement = Placement.on(own, host) if role.num_ranks > 1 else Placement()
    cpus, nodes, how = _bind(host, own, count)
    if role.num_ranks > 1:
        how = f"the cores are divided among {role.num_ranks} ranks; in the first, {how}"
    elif nodes:
        placement = Placement(nodes=frozenset(nodes))
    return ThreadLayout(count, cpus, nodes, placement, reason, how)


def cores_to_spare(num_cores: int, role: Role) -> int:
    """Of those that an engine could use, how many it leaves to its HTTP process and others."""
    if (reserved := _number_in(RESERVED_VARIABLE, least=0)) is not None:
        return reserved * role.num_ranks
    return int(role.serving and num_cores >= _LEAST_CORES_TO_SPARE_ONE)


def _count(host: HostLimits, cores: Sequence[Core], binding: str, role: Role) -> tuple[int, str]:
    if binding == NO_BINDING and (wanted := _number_in(THREADS_VARIABLE, least=1)):
        return wanted, f"from ${THREADS_VARIABLE}"
    quota = host.cpu_quota()
    usable = threads_within(len(cores), quota)
    reason = f"one for each physical core that may be used ({_describe(host, cores)})"
    if usable < len(cores):
        reason = f"the CPU quota is {quota:g} cores, of {len(cores)} that may be used"
    if spare := min(cores_to_spare(usable, role), usable - 1):
        is_given = bool(os.environ.get(RESERVED_VARIABLE, "").strip())
        reason += f", less {spare} for {f'${RESERVED_VARIABLE}' if is_given else 'HTTP'}"
    if role.num_ranks > 1:
        reason += f", in equal parts for {role.num_ranks} ranks"
    return min(max((usable - spare) // role.num_ranks, 1), MAX_THREADS), reason


def _describe(host: HostLimits, cores: Sequence[Core]) -> str:
    kinds = Counter(core.kind for core in cores)
    facts = [str(len(cores))]
    if len(kinds) > 1:
        facts = [" and ".join(f"{kinds[kind]} {kind.name.lower()}" for kind in sorted(kinds))]
    if siblings := sum(len(core.cpus) - 1 for core in cores):
        facts.append(f"not their {siblings} further hyper-threads")
    if unused := allowed_cpus() - set(_cpus_of(cores)):
        cause = f"${NODES_VARIABLE} hides" if host.visible_nodes() else "are low-power cores"
        facts.append(f"not CPUs {format_list(unused)}, which {cause}")
    return "; ".join(facts)


def _bind(
    host: HostLimits, cores: Sequence[Core], count: int
) -> tuple[list[list[int]], list[int], str]:
    """Returns each thread's CPUs, each thread's node, and those in words."""
    everywhere = _cpus_of(cores)
    if (num_nodes := len({core.node for core in cores})) > 1:
        least = max(min(_LEAST_THREADS_ON_A_NODE * num_nodes, len(cores) - 1), num_nodes)
        if count >= least:
            return _spread(cores, count, is_alone=len(cores) - count < least)
    is_confined = set(everywhere) != allowed_cpus()
    cpus = [everywhere] * count if is_confined else []
    how = f"threads run on CPUs {format_list(everywhere)}" if is_confined else "no thread is bound"
    if num_nodes > 1:
        how += f": {count} are too few to spread over {num_nodes} memory nodes"
    elif not is_confined:
        how += ": the cores share one memory node"
    if len({core.kind for core in cores}) > 1:
        fastest = _cpus_of([core for core in cores if core.kind == CoreKind.PERFORMANCE])
        cpus = [fastest or everywhere, *[everywhere] * (count - 1)]
        how += "; each step starts on a performance core"
    is_on_one_of_many = is_confined and num_nodes == 1 < host.count_nodes()
    return cpus, [cores[0].node] * count if is_on_one_of_many else [], how


def _spread(
    cores: Sequence[Core], count: int, is_alone: bool
) -> tuple[list[list[int]], list[int], str]:
    """`is_alone` says that no other engine which binds its threads would fit beside this one.

    Otherwise those that rounding leaves over stay free, or all engines' would crowd one node.
    """
    sizes = Counter(core.node for core in cores)
    bound = Counter({node: count * size // len(cores) for node, size in sizes.items()})
    neediest = sorted(sizes, key=lambda node: -(count * sizes[node] % len(cores)))
    if is_alone:
        bound.update(neediest[: count - bound.total()])
    # A free thread reads the weights of a node that has bound ones.
    free = Counter(islice(cycle(filter(bound.get, neediest)), count - bound.total()))
    cpus, nodes, parts = [], [], []
    for node in filter(bound.get, sizes):
        own = _cpus_of([core for core in cores if core.node == node])
        cpus += [own] * bound[node] + [_cpus_of(cores)] * free[node]
        nodes += [node] * (bound[node] + free[node])
        parts.append(f"{bound[node]} to node {node}")
    how = f"threads are bound, {', '.join(parts)}, and read weights that lie on their node"
    return cpus, nodes, how + (f"; {free.total()} more may run anywhere" if free else "")


def _listed(
    host: HostLimits, num_threads: int | None, lists: Sequence[Sequence[int]], role: Role
) -> ThreadLayout:
    """One thread on each CPU, as in vLLM. Another number of threads shares them."""
    if len(lists) < role.num_ranks:
        raise SettingsError(
            f"the CPU binding has a list of CPUs for {len(lists)} of the {role.num_ranks} ranks on "
            "this machine. Give one for each, as in 0-31|32-63."
        )
    listed = lists[role.rank]
    with Placement(frozenset(listed)).bound():  # isolated CPUs are allowed only to those who ask
        refused = set(listed) - allowed_cpus()
    if refused:
        raise SettingsError(
            f"the CPU binding lists CPUs {format_list(refused)}, which this process may not use. "
            f"Choose from {format_list(allowed_cpus())}, or give --cpu-binding auto."
        )
    cores = host.cores_of(listed)
    node_of = {cpu: core.node for core in cores for cpu in core.cpus}
    count = num_threads or min(map(len, lists[: role.num_ranks]))  # ranks wait for the slowest
    if num_threads in (None, len(listed)):
        chosen = sorted(listed[:count], key=node_of.__getitem__)
        cpus, nodes = [[cpu] for cpu in chosen], [node_of[cpu] for cpu in chosen]
        how = f"each thread is bound to one of CPUs {format_list(chosen)}"
    else:
        cpus, nodes, _ = _bind(host, cores, count)
        cpus = cpus or [list(listed)] * count
        how = f"{count} threads share CPUs {format_list(listed)}"
    placement = Placement.on(cores, host)
    if role.num_ranks == 1:
        placement = Placement(nodes=frozenset(nodes) if host.count_nodes() > 1 else frozenset())
    nodes = nodes if host.count_nodes() > 1 else []
    return ThreadLayout(count, cpus, nodes, placement, "one for each CPU that is listed", how)


def _cpus_of(cores: Sequence[Core]) -> list[int]:
    return sorted(chain.from_iterable(core.cpus for core in cores))


def _number_in(variable: str, least: int) -> int | None:
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= MAX_THREADS):
        raise SettingsError(
            f"${variable} is {text[:40]!r}; it must be a number from {least} to {MAX_THREADS:,}."
        )
    return int(text)
