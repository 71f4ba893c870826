"""Runs `ebbtide serve` in a sandbox, on a Unix socket, and finds its replicas' processes."""

import contextlib
import os

import httpx2
import openai
import psutil

from tests.cluster.sandbox import PATIENCE
from tests.server.servers import Server, has_ended


class SandboxedServer(Server):
    def __init__(self, sandbox, folder, *arguments, environment=None):
        self.sandbox = sandbox
        self.path = sandbox.folder / f"{os.urandom(4).hex()}.sock"
        super().__init__(
            folder,
            *arguments,
            *("--uds", self.path),
            environment=sandbox.environment | (environment or {}),
            prefix=sandbox.prefix,
        )

    def ready(self):
        self.wait_for_url(PATIENCE)
        return self

    def openai(self, key="none"):
        transport = httpx2.HTTPTransport(uds=str(self.path))
        return openai.OpenAI(
            base_url="http://127.0.0.1/v1",
            api_key=key,
            max_retries=0,
            http_client=httpx2.Client(transport=transport, timeout=120, trust_env=False),
        )

    def by_replica(self, name):
        """A metric's sum for each replica that answers, by rank."""
        totals = {}
        for sample in self.samples(name):
            if sample.name == name:
                rank = sample.labels["engine"]
                totals[rank] = totals.get(rank, 0) + sample.value
        return totals


def processes_with(word, root):
    """Those below `root` whose command line has the word."""
    found = []
    for process in root.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if word in " ".join(process.cmdline()) and not has_ended(process):
                found.append(process)
    return found


def engines_below(root):
    """Each one's parent is its replica."""
    return processes_with("ebbtide.engine_core.child", root)
