"""Starts the ranks of a split model across a Ray cluster.

Ray only places them and reserves their CPUs or GPUs. An actor starts each rank's process and hands
it a connection to rank 0, which is this process. No step goes through Ray.
"""

import contextlib
import hmac
import os
import secrets
import socket
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ebbtide.distributed.messages import LOOPBACK, Seat
from ebbtide.distributed.processes import spawn_rank
from ebbtide.distributed.ray_session import ray_session
from ebbtide.platform.children import Child, cause_of_death
from ebbtide.platform.thread_layout import THREADS_VARIABLE
from ebbtide.types.errors import SettingsError
from ebbtide.version import __version__

_FLAG = "--distributed-executor-backend ray"
_PLACING_SECONDS = 120.0  # a cluster that adds nodes on demand needs a while
_CONNECT_SECONDS = 10.0
_CAUSE_SECONDS = 1.5
_SILENCE_SECONDS = 5  # after which a machine that does not answer counts as lost
_TOKEN_BYTES = 32
# Variables that go to the ranks, where their own nodes do not set them.
_SHARED_PREFIXES = ("EBBTIDE_", "HF_", "NCCL_", "TORCH_NCCL_", "VLLM_CPU_", THREADS_VARIABLE)


class _Place(NamedTuple):
    address: str
    gpu_ids: list[str]
    version: str


class _Keeper:
    """The actor that holds one rank's resources, and is its process's parent."""

    _child: Child

    def place(self) -> _Place:
        import ray

        gpu_ids = list(map(str, ray.get_gpu_ids()))
        return _Place(ray.util.get_node_ip_address(), gpu_ids, __version__)

    def start(
        self, rank: int, leader: tuple[str, int], token: bytes, variables: Mapping[str, str]
    ) -> None:
        # Ray sets it to the CPUs that this actor reserves, which by default is one.
        os.environ.pop(THREADS_VARIABLE, None)
        with socket.create_connection(leader, _CONNECT_SECONDS) as sock:
            _prepare(sock)
            sock.sendall(token)
            self._child = spawn_rank(rank, sock, variables)

    def cause_of_death(self) -> str:
        return cause_of_death(self._child)

    def kill(self) -> None:
        self._child.kill()


class RayProcesses:
    """A `RankProcesses`."""

    def __init__(self, size: int, cpus_each: int, resource: str) -> None:
        self.sockets: dict[int, socket.socket] = {}
        with contextlib.ExitStack() as held:
            is_private = held.enter_context(ray_session(_FLAG))
            import ray

            # A private cluster has nobody else to keep CPUs from, and may have fewer than ranks.
            amount = {"CPU": 0.001 if is_private else cpus_each, "GPU": 1.0}[resource]
            try:
                self._keepers = _place_keepers(size, {resource: amount}, is_private, held)
                self.seats = _seats(ray.get([each.place.remote() for each in self._keepers]))
                self._connect(held)
            except (ray.exceptions.RayError, OSError) as error:
                cause = str(error).strip().rpartition("\n")[2]
                raise SettingsError(f"cannot start the ranks on Ray: {cause}") from error
            self._held = held.pop_all()

    def cause_of_death(self, rank: int) -> str:
        import ray

        if not ray.is_initialized():
            return "this process has left Ray"
        try:
            return str(ray.get(self._keepers[rank].cause_of_death.remote(), timeout=_CAUSE_SECONDS))
        except Exception:  # whatever Ray says, the other ranks must be ended
            return "its Ray actor or its node is gone"

    def kill(self) -> None:
        import ray

        if ray.is_initialized():  # or the call would start Ray again
            for keeper in self._keepers[1:]:
                keeper.kill.remote()

    def close(self) -> None:
        self._held.close()

    def _connect(self, held: contextlib.ExitStack) -> None:
        import ray

        address = self.seats[0].address
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        variables = {
            name: value for name, value in os.environ.items() if name.startswith(_SHARED_PREFIXES)
        }
        with socket.create_server((address, 0), family=family) as listener:
            leader = listener.getsockname()[:2]
            for rank, keeper in enumerate(self._keepers[1:], start=1):
                token = secrets.token_bytes(_TOKEN_BYTES)
                ray.get(keeper.start.remote(rank, leader, token, variables))
                self.sockets[rank] = held.enter_context(_accept(listener, token))


def _place_keepers(
    size: int, each: Mapping[str, float], is_private: bool, held: contextlib.ExitStack
) -> list[Any]:
    """The first is on this machine, and only keeps rank 0's resources from others."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    bundles = [dict(each) for _ in range(size)]
    bundles[0][f"node:{ray.util.get_node_ip_address()}"] = 0.001
    # GPUs talk fastest within a machine. A rank on the CPU gains only from a machine's own memory.
    group = ray.util.placement_group(bundles, strategy="PACK" if "GPU" in each else "SPREAD")
    held.callback(_remove, group)
    if not group.wait(_CONNECT_SECONDS if is_private else _PLACING_SECONDS):
        [(resource, amount)] = each.items()
        raise SettingsError(
            f"the Ray cluster has no room for {size} ranks of {amount:g} {resource} each, one of "
            f"them on this machine. It has {ray.cluster_resources().get(resource, 0):g} in all; "
            "see `ray status` for what uses them."
        )
    actor = ray.remote(num_cpus=each.get("CPU", 0), num_gpus=each.get("GPU", 0))(_Keeper)
    return [
        actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank)).remote()
        for rank in range(size)
    ]


def _remove(group: Any) -> None:
    """This ends its actors. A user's program may have left Ray before it closes the engine."""
    import ray

    if ray.is_initialized():
        ray.util.remove_placement_group(group)


def _seats(places: list[_Place]) -> list[Seat]:
    for place in places:
        if place.version != __version__:
            raise SettingsError(
                f"the node {place.address} has Ebbtide {place.version}, and this one has "
                f"{__version__}. Install the same on every node."
            )
    is_one_machine = len({place.address for place in places}) == 1
    return [
        Seat(LOOPBACK if is_one_machine else place.address, _device(rank, place))
        for rank, place in enumerate(places)
    ]


def _device(rank: int, place: _Place) -> str:
    if not place.gpu_ids:
        return "cpu"
    if rank:
        return "cuda:0"  # Ray shows an actor only its own
    [gpu] = place.gpu_ids
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return f"cuda:{gpu}"
    if gpu not in visible.split(","):
        raise SettingsError(
            f"Ray gives rank 0 GPU {gpu}, which CUDA_VISIBLE_DEVICES={visible} hides. Unset it."
        )
    return f"cuda:{visible.split(',').index(gpu)}"


@contextlib.contextmanager
def _accept(listener: socket.socket, token: bytes) -> Iterator[socket.socket]:
    """The connection that brings the token. It has been made already."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        listener.settimeout(left)
        with listener.accept()[0] as sock:
            sock.settimeout(1.0)
            try:
                shown = sock.recv(len(token), socket.MSG_WAITALL)
            except OSError:
                continue
            if hmac.compare_digest(shown, token):
                _prepare(sock)
                yield sock
                return
    raise TimeoutError("a rank's connection did not arrive")


def _prepare(sock: socket.socket) -> None:
    """A machine that loses power or its network closes nothing, so the kernel must ask after it."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        socket.TCP_NODELAY: 1,
        socket.TCP_KEEPIDLE: 1,
        socket.TCP_KEEPINTVL: 1,
        socket.TCP_USER_TIMEOUT: _SILENCE_SECONDS * 1000,
    }
    for option, value in options.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
