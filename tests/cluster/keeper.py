"""Holds a network namespace and the Ray nodes in it: `keeper.py FOLDER NODES ISOLATED`.

It ends, and with it every process below it, once no file in FOLDER/users names a live process.
"""

import contextlib
import ctypes
import fcntl
import os
import shutil
import socket
import struct
import sys
import time
from pathlib import Path

import psutil

CPUS_PER_NODE = 4  # Ray only counts them
_SIOCSIFFLAGS, _IFF_UP, _PR_SET_CHILD_SUBREAPER = 0x8914, 1, 36


def bring_loopback_up():
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def start_nodes(count):
    from ray.cluster_utils import Cluster

    cluster = Cluster(shutdown_at_exit=False, enable_token_auth=False)
    for index in range(count):
        cluster.add_node(
            num_cpus=CPUS_PER_NODE,
            num_gpus=0,
            object_store_memory=150 << 20,
            include_dashboard=False,
            include_log_monitor=index == 0,  # the nodes have one folder of logs
        )
    return cluster


def end_descendants():
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        time.sleep(0.02)


def main(folder, nodes, is_isolated):
    # Ray's workers outlive a killed parent. They then become this process's children.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        if is_isolated:
            bring_loopback_up()
        cluster = start_nodes(nodes) if nodes else None
        (folder / "starting").write_text(cluster.address if cluster else "")
        (folder / "starting").rename(folder / "address")
        while any(psutil.pid_exists(int(user.name)) for user in (folder / "users").iterdir()):
            time.sleep(0.2)
    finally:
        end_descendants()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Ray's objects would try to reach the nodes


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "True")
