"""A place where Ray can run and reach nothing outside: a network namespace with only loopback, if
one can be made, a scratch home folder, and the variables that turn Ray's reports off.

The test's own process stays outside and never imports Ray. It starts programs inside, and reaches
them through files, Unix sockets (`--uds`) and process ids, which are the same on both sides.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil

PATIENCE = 180  # seconds; only a fault uses it up
ROOT = Path(__file__).parents[2]

# How to make the namespace, and how to enter it: as root, or else inside a user namespace.
_WAYS = [
    (["--net"], ["--net"]),
    (["--net", "--map-root-user"], ["--net", "--user", "--preserve-credentials"]),
]


@functools.cache
def _way_to_isolate():
    for make, enter in _WAYS:
        with contextlib.suppress(FileNotFoundError):
            if subprocess.run(["unshare", *make, "true"], capture_output=True).returncode == 0:
                return make, enter
    return None


class Sandbox:
    """`Sandbox.start(nodes=2)` holds a cluster, which `RAY_ADDRESS` names to every program.

    With no nodes, programs start a Ray of their own. Either way it is a context manager.
    """

    def __init__(self, folder):
        """Becomes one more user of a sandbox. The last to leave ends it."""
        self.folder = Path(folder)
        self._user = self.folder / "users" / str(os.getpid())
        self._user.touch()

    @classmethod
    def start(cls, nodes):
        # Not pytest's folder: the paths of Ray's sockets must be short.
        folder = Path(tempfile.mkdtemp(prefix="r"))
        (folder / "users").mkdir()
        (folder / "home").mkdir()
        (folder / "home" / "ray_bootstrap_config.yaml").write_text("{}\n")
        sandbox = cls(folder)
        way = _way_to_isolate()
        command = ["unshare", *way[0]] if way else []
        command += [sys.executable, ROOT / "tests/cluster/keeper.py", folder, nodes, bool(way)]
        with (folder / "keeper.log").open("wb") as log:
            keeper = subprocess.Popen(
                list(map(str, command)),
                env=sandbox.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        (folder / "keeper.pid").write_text(str(keeper.pid))
        while not (folder / "address").exists():
            assert keeper.poll() is None, (folder / "keeper.log").read_text()
            time.sleep(0.05)
        return sandbox

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        keeper = self.keeper
        users = self._user.parent
        is_last = list(users.iterdir()) == [self._user]
        self._user.unlink()
        with contextlib.suppress(psutil.NoSuchProcess):
            while is_last and keeper.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)

    @property
    def is_isolated(self):
        return _way_to_isolate() is not None

    @property
    def keeper(self):
        """Every process of the cluster is below this one."""
        return psutil.Process(int((self.folder / "keeper.pid").read_text()))

    @property
    def address(self):
        """The head's, or "" with no nodes."""
        path = self.folder / "address"
        return path.read_text() if path.exists() else ""

    @property
    def environment(self):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("RAY_") and "API_KEY" not in name
        }
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        return inherited | {
            "HOME": str(self.folder / "home"),
            "HF_HOME": os.environ.get("HF_HOME", str(cache / "huggingface")),
            "HF_HUB_OFFLINE": "1",
            "RAY_TMPDIR": str(self.folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",  # at Ray's 15, workers starve beside the other tests
            # Each node would start an idle worker for each of its CPUs.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            **({"RAY_ADDRESS": self.address, "RAY_AUTH_MODE": "disabled"} if self.address else {}),
        }

    @property
    def prefix(self):
        """Runs the command that follows it in the namespace, under the same process id."""
        way = _way_to_isolate()
        return ["nsenter", f"--target={self.keeper.pid}", *way[1]] if way else []

    def popen(self, *command, environment=None, **options):
        """`environment` adds to the sandbox's. `options` are `subprocess.Popen`'s."""
        return subprocess.Popen(
            [*self.prefix, *map(str, command)],
            env=self.environment | (environment or {}),
            **{"stdin": subprocess.DEVNULL} | options,
        )

    def run(self, *command, environment=None, **options):
        """Waits for the command, and returns its `CompletedProcess`, with the output as text."""
        return subprocess.run(
            [*self.prefix, *map(str, command)],
            env=self.environment | (environment or {}),
            **{"capture_output": True, "text": True, "timeout": PATIENCE} | options,
        )

    def python(self, program, *arguments, **options):
        """Runs the text of a program, which must succeed, and returns what it printed."""
        result = self.run(sys.executable, "-c", textwrap.dedent(program), *arguments, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout
