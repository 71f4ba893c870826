"""Ways to give a file other bytes that leave its size and modification time as they were."""

import os


def overwrite(path, source):
    _write_like(path, source.read_bytes(), path.stat())


def rename_over(path, source):
    fresh = path.with_name(".fresh")
    _write_like(fresh, source.read_bytes(), path.stat())
    fresh.replace(path)


def _write_like(path, data, status):
    assert len(data) == status.st_size
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
