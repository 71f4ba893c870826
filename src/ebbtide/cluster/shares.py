"""Divides a cluster's nodes among replicas: what each reserves of Ray, and what it may then use."""

import dataclasses
import logging
import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from ebbtide.config.cluster import MAX_REPLICAS_PER_NODE, ClusterSettings
from ebbtide.config.cpu import CpuSettings
from ebbtide.config.engine import EngineSettings
from ebbtide.config.memory import limit_in_bytes
from ebbtide.config.parsing.checking import notice
from ebbtide.config.server import KEY_VARIABLES
from ebbtide.platform.placement import Placement, part_of
from ebbtide.platform.system import HostLimits, HostMemory, default_num_threads
from ebbtide.platform.thread_layout import AUTO, Role, cores_to_spare, parse_binding
from ebbtide.types.errors import SettingsError

Resources = Mapping[str, float]  # of one node, under Ray's names

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Share:
    """One replica's part of a node."""

    per_node: int  # the most replicas on a node
    num_cpus: float
    num_gpus: int

    @classmethod
    def of(
        cls, cluster: ClusterSettings, model: EngineSettings, nodes: Sequence[Resources]
    ) -> Self:
        """`model` is any of a replica's models."""
        ranks = model.parallel.tensor_parallel_size
        if model.parallel.has_ranks_on_ray:
            raise SettingsError(
                "--distributed-executor-backend ray cannot be used with replicas: the ranks of "
                "each are on one node. Leave it out, or run one command for each replica."
            )
        on_gpus = _runs_on_gpus(model.device.device, nodes)
        usable = [node for node in nodes if node.get("GPU" if on_gpus else "CPU")]
        per_node = cluster.data_parallel_size_local or min(
            math.ceil(cluster.most_replicas / max(len(usable), 1)), MAX_REPLICAS_PER_NODE
        )
        per_node = min(per_node, cluster.most_replicas)
        if on_gpus:
            most_gpus = int(max((node["GPU"] for node in usable), default=ranks * per_node))
            if most_gpus < ranks:
                raise SettingsError(
                    f"--tensor-parallel-size is {ranks}, and no node has more than {most_gpus} "
                    "GPUs. The ranks of a replica are on one node."
                )
            return cls(min(per_node, most_gpus // ranks), 0, ranks)
        if parse_binding(model.cpu.binding):
            notice(
                "A list of CPUs to bind to", "replicas would all share it, and so place themselves"
            )
        # A cluster that adds nodes on demand may have none yet.
        cpus = min((node["CPU"] for node in usable), default=os.cpu_count() or 1) / per_node
        cpus = min(cpus, model.cpu.num_threads or cpus)
        # Ray takes a fraction only below 1.
        return cls(per_node, math.floor(cpus) or math.floor(cpus * 1000) / 1000, 0)

    def __str__(self) -> str:
        reserved = f"{self.num_gpus} GPUs" if self.num_gpus else f"{self.num_cpus:g} CPUs"
        return f"each reserves {reserved}, and a node takes at most {self.per_node}"

    def room_in(self, nodes: Sequence[Resources], free: Resources) -> int:
        """How many replicas these nodes can take, with so much free on all of them together."""
        kind, need = ("GPU", self.num_gpus) if self.num_gpus else ("CPU", self.num_cpus)
        on_nodes = sum(min(int(node.get(kind, 0) / need), self.per_node) for node in nodes)
        return min(on_nodes, int(free.get(kind, 0) / need))

    def check_room(
        self, wanted: int, nodes: Sequence[Resources], free: Resources, can_grow: bool
    ) -> None:
        """Ray would wait for room in silence, and on a cluster that cannot grow, for ever."""
        room = self.room_in(nodes, free)
        if room < wanted:
            lack = f"the cluster has room for {room} of the {wanted} replicas: {self}"
            if not can_grow:
                raise SettingsError(f"{lack}. Lower --data-parallel-size.")
            logger.warning("Waiting for more nodes or for other jobs to end, since %s", lack)

    def applied_to(self, model: EngineSettings, node: Resources | None = None) -> EngineSettings:
        """A replica's settings. Call it on the replica's own node, whose resources are `node`."""
        host = HostLimits().memory()
        # What was available before any replica started, so that a restarted one gets no less.
        available = (node or {}).get("memory", host.available)
        host = HostMemory(host.total, min(int(available), host.total))
        budget, cpu, ranks = model.budget, model.cpu, model.parallel.tensor_parallel_size
        if self.num_gpus:
            limit = self._part_of(budget.host_memory_limit, host)
            budget = dataclasses.replace(budget, host_memory_limit=limit)
        else:
            limit = self._part_of(budget.limit, host)
            budget = dataclasses.replace(budget, memory_limit=limit, gpu_memory_utilization=None)
            cores = min(default_num_threads() // self.per_node, int(self.num_cpus))
            cores -= cores_to_spare(cores, Role(serving=True, num_ranks=ranks))
            cpu = CpuSettings(cpu.num_threads or max(cores, 1), _binding_of_replica(cpu))
        device = dataclasses.replace(model.device, device="cuda" if self.num_gpus else "cpu")
        return dataclasses.replace(model, budget=budget, cpu=cpu, device=device)

    def placement(self, index: int, model: EngineSettings) -> Placement:
        """For the engine of the node's `index`-th replica.

        Ranks bind themselves to parts of the cores that they find, so each replica's must find
        others. An engine with one rank spreads over all the memory nodes, as any server does.
        """
        if self.num_gpus or model.parallel.tensor_parallel_size == 1 or model.cpu.binding != AUTO:
            return Placement()
        host = HostLimits()
        return Placement.on(part_of(host.cores(), index % self.per_node, self.per_node), host)

    def _part_of(self, limit: int | float | None, host: HostMemory) -> int:
        return min(limit_in_bytes(limit, host), host.total) // self.per_node


def cluster_nodes() -> list[Resources]:
    """The live nodes. For a process that is not connected to Ray, this machine is the only one."""
    ray = sys.modules.get("ray")
    if ray is not None and ray.is_initialized():
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]
    from ebbtide.backends.device import count_gpus

    return [{"CPU": default_num_threads(), "GPU": count_gpus()}]


def own_node() -> Resources:
    """For a Ray worker: the node that it runs on."""
    import ray

    node_id = ray.get_runtime_context().get_node_id()
    [resources] = [dict(node["Resources"]) for node in ray.nodes() if node["NodeID"] == node_id]
    return resources


def passed_variables() -> dict[str, str]:
    """Those of this process that an engine on any node gets."""
    prefixes = ("EBBTIDE_", "HF_", "VLLM_CPU_", "VLLM_IMAGE_", "VLLM_MEDIA_", "VLLM_MAX_")
    keys = {variable for variables in KEY_VARIABLES.values() for variable in variables}
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(prefixes) and name not in keys
    }


def _binding_of_replica(cpu: CpuSettings) -> str:
    return AUTO if parse_binding(cpu.binding) else cpu.binding


def _runs_on_gpus(device: str, nodes: Sequence[Resources]) -> bool:
    if device.startswith("cuda:"):
        raise SettingsError(
            f"--device {device} cannot be used with replicas: Ray gives each its GPUs. Use "
            "--device cuda, and CUDA_VISIBLE_DEVICES where Ray starts."
        )
    return device == "cuda" or (device == "auto" and any(node.get("GPU") for node in nodes))
