"""The threads that every model of a process computes on."""

from ebbtide._kernels import ThreadPool
from ebbtide.backends.cpu.node_pages import NodePages
from ebbtide.config.cpu import CpuSettings
from ebbtide.platform.system import HostLimits
from ebbtide.platform.thread_layout import Role, choose_layout
from ebbtide.types.errors import SettingsError

__all__ = ["ThreadPool", "Threads", "engine_num_threads"]


def engine_num_threads() -> int:
    """What `LLM` takes here by default, which follows vLLM's variables as well as the machine."""
    return choose_layout(HostLimits(), None, CpuSettings().binding, Role()).num_threads


class Threads:
    """A pool that is laid out for this machine, and what puts weights near its threads."""

    def __init__(self, settings: CpuSettings, role: Role | None = None) -> None:
        layout = choose_layout(HostLimits(), settings.num_threads, settings.binding, role or Role())
        self.layout = layout
        try:
            self.pool = ThreadPool(layout.num_threads, layout.cpus, layout.nodes)
        except RuntimeError as error:
            raise SettingsError(
                f"the system refuses to start {layout.num_threads:,} threads ({error}). Lower "
                "--num-threads, or raise the limit on processes or on address space."
            ) from None
        self.node_pages = None
        if layout.nodes:
            self.node_pages = NodePages(layout.cpus_by_node, self.pool.node_bounds)
