"""Finds the processes of the ranks."""

import contextlib

import psutil


def rank_processes(parent=None):
    """Those below a process, by rank."""
    found = {}
    for child in (parent or psutil.Process()).children(recursive=True):
        with contextlib.suppress(psutil.Error, ValueError):
            words = child.cmdline()
            found[child] = int(words[words.index("ebbtide.distributed.rank") + 1])
    return sorted(found, key=found.get)


@contextlib.contextmanager
def new_ranks():
    """Yields a list, which afterwards has the ranks that were started in the block."""
    before, started = rank_processes(), []
    yield started
    started += [each for each in rank_processes() if each not in before]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
