"""Watches a server's memory from a process of its own, which no busy client can hold up."""

import contextlib
import subprocess
import sys

from ebbtide.platform.system import proportional_bytes
from tests.checkpoints import write_checkpoint

# A proportional size takes milliseconds to read, and is at most the resident size, which does not.
# So it is read only while that is past the limit or at a new height.
_WATCH = """
import contextlib, mmap, select, sys
import psutil
from ebbtide.platform.system import proportional_bytes

def resident(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/statm", "rb") as file:
        return mmap.PAGESIZE * int(file.read().split()[1])
    return 0

pid, limit = map(int, sys.argv[1:])
everyone = set(psutil.pids())
family = {pid, *(each.pid for each in psutil.Process(pid).children(recursive=True))}
peak, height = proportional_bytes(pid), 0
print(flush=True)
while not select.select([sys.stdin], [], [], 0.01)[0]:
    known, everyone = everyone, set(psutil.pids())
    for new in sorted(everyone - known):
        with contextlib.suppress(psutil.Error):
            if psutil.Process(new).ppid() in family:
                family.add(new)
    family &= everyone
    if (total := sum(map(resident, family))) > min(limit, height):
        height = max(height, total)
        peak = max(peak, proportional_bytes(pid))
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
    command = [sys.executable, "-c", _WATCH, str(server.process.pid), str(limit)]
    peaks = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watcher:
        watcher.stdout.readline()
        yield peaks
        peaks.append(int(watcher.communicate()[0]))
    print(f"The peak was {peaks[0] / 2**20:.0f} MiB.")
    assert 0 < peaks[0] <= limit
