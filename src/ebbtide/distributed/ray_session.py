"""The one place that joins a Ray cluster or starts one. Importing this file does not import Ray."""

import contextlib
import importlib.util
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from ebbtide.platform import owned_files
from ebbtide.platform.children import signals_blocked
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5.0  # Ray itself would go on trying for minutes
# Only messages pass through the store. By default Ray would take a third of the memory for it.
_OBJECT_STORE_BYTES = 256 << 20

_STAY_ON_THIS_MACHINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # Despite its name it works on Linux: Ray takes loopback for its address, where it would
    # otherwise look for the route to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def require_ray(needed_by: str) -> None:
    """`needed_by` is the flag or the function that the error names."""
    if importlib.util.find_spec("ray") is None:
        raise SettingsError(
            f"{needed_by} needs Ray, which is not installed. "
            "Install the cluster extra: pip install 'ebbtide[cluster]'"
        )


@contextlib.contextmanager
def ray_session(needed_by: str, address: str | None = None) -> Iterator[bool]:
    """Connects this process to Ray for the block. Yields whether the cluster is a private one.

    `address` is `HOST:PORT`, `auto` for the cluster that `RAY_ADDRESS` names or that `ray start`
    left on this machine, or `local` for a private cluster, which ends with the block. None is
    `auto` where there is such a cluster, and otherwise `local`. A process that is already
    connected keeps its connection, in the block and after it.

    Workers do not run in this process's working directory.
    """
    require_ray(needed_by)
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield False
        return
    head = _find_head(address)
    with contextlib.ExitStack() as stack:
        # Ray puts the working directory on its workers' path, and it may hold a checkpoint's code.
        with contextlib.chdir("/"), contextlib.ExitStack() as after:
            if threading.current_thread() is threading.main_thread():  # Ray installs a handler
                after.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            if head is None:
                _start(stack)
            else:
                _join(head, stack)
        yield head is None


def _find_head(address: str | None) -> str | None:
    """The address of a head node that answers, or None for a private cluster."""
    if address in (None, "auto"):
        address = os.environ.get("RAY_ADDRESS") or address
    if address == "local":
        return None
    if address is not None and address != "auto":
        if not _answers(address):
            raise SettingsError(
                f"no Ray cluster answers at {address}. Start one with `ray start --head`."
            )
        return address
    started = _started_on_this_machine()
    if started and _answers(started):
        return started
    if address == "auto":
        raise SettingsError(
            "no Ray cluster runs on this machine. Start one with `ray start`, or give the Ray "
            "address `local` for a private one."
        )
    return None


def _started_on_this_machine() -> str | None:
    root = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        return Path(root, "ray", "ray_current_cluster").read_text().strip()
    except OSError:
        return None


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    if "://" in host or not host or not port.isdecimal() or int(port) > 65535:
        raise SettingsError(
            f"the Ray address {address!r} is not HOST:PORT, `auto` or `local`. Run Ebbtide on a "
            "node of the cluster, and give the head's address, such as 10.0.0.1:6379."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError):
        return False
    return True


def _join(head: str, stack: contextlib.ExitStack) -> None:
    import ray

    stack.callback(ray.shutdown)
    try:
        ray.init(head, logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError) as error:
        raise SettingsError(f"cannot join the Ray cluster at {head}: {error}") from error
    logger.info("Joined the Ray cluster at %s", head)


def _start(stack: contextlib.ExitStack) -> None:
    # Ray would run the engines at nice 15, where any other program starves them.
    variables = {"RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0")}  # noqa: SIM112
    variables |= _STAY_ON_THIS_MACHINE
    if "ray" not in sys.modules and "RAY_AUTH_MODE" not in os.environ:
        # Whoever can call Ray can run code, and loopback is open to every user of the machine.
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    stack.enter_context(_environment(variables))

    import ray
    from ray._private import ray_constants

    # Ray reads the variable as it is imported, which the caller's program may have done already.
    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False

    # Unless it finds this file in the home folder, Ray asks three clouds' metadata services where
    # it runs, even with usage statistics off. Workers get the real home back, for the hub's cache.
    real_home = Path.home()
    daemons = stack.enter_context(_ending_with_its_processes())
    home = Path(tempfile.mkdtemp(prefix="ebbtide-ray-"))
    stack.enter_context(owned_files.owning(str(home)))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".ray").symlink_to(real_home / ".ray")  # the user's own token, if there is one
    others = psutil.Process().children()
    # The daemons go on while a server whose terminal closed drains.
    with _environment({"HOME": str(home)}), signals_blocked(signal.SIGHUP):
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.WARNING,
            runtime_env={"env_vars": {"HOME": str(real_home)}},
        )
    daemons += [child for child in psutil.Process().children() if child not in others]
    logger.info("Started a private Ray cluster on this machine")


@contextlib.contextmanager
def _ending_with_its_processes() -> Iterator[list[psutil.Process]]:
    """Yields a list for Ray's daemons. `ray.shutdown` leaves their workers to end by themselves."""
    import ray

    daemons: list[psutil.Process] = []
    try:
        yield daemons
    except KeyboardInterrupt:
        _kill(_with_descendants(daemons))  # the command line does not wait for an orderly end
        raise
    finally:
        processes = _with_descendants(daemons)
        ray.shutdown()
        _kill(processes)


def _with_descendants(roots: list[psutil.Process]) -> list[psutil.Process]:
    processes = list(roots)
    for root in roots:
        with contextlib.suppress(psutil.Error):
            processes += root.children(recursive=True)
    return processes


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
