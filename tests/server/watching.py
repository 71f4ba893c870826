"""Watches a server's memory from a process of its own, which no busy client can hold up."""

import contextlib
import subprocess
import sys

from ebbtide.platform.system import proportional_bytes
from tests.checkpoints import write_checkpoint

_WATCH = """
import select, sys
from ebbtide.platform.system import proportional_bytes
peak = proportional_bytes(int(sys.argv[1]))
print(flush=True)
while not select.select([sys.stdin], [], [], 0.01)[0]:
    peak = max(peak, proportional_bytes(int(sys.argv[1])))
print(peak)
"""


def write_tiny(folder, smol_135m):
    """Two random layers with SmolLM2's tokenizer, and a context of 32,768."""
    write_checkpoint(folder, vocab_size=49_152, max_position_embeddings=32_768)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((smol_135m / name).read_bytes())
    return folder


def resident(server):
    """The proportional set size of all its processes."""
    return proportional_bytes(server.process.pid)


@contextlib.contextmanager
def within(server, limit):
    """Yields a list, which gets the peak at the end."""
    command = [sys.executable, "-c", _WATCH, str(server.process.pid)]
    peaks = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watcher:
        watcher.stdout.readline()
        yield peaks
        peaks.append(int(watcher.communicate()[0]))
    print(f"The peak was {peaks[0] / 2**20:.0f} MiB.")
    assert 0 < peaks[0] <= limit
