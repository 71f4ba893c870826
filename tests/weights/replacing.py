"""Ways to replace a model's files. The first two leave the size and the modification time."""

import os

from tests.checkpoints import edit_json, write_checkpoint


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


def write_unlike_model(folder):
    """Other shapes, a shorter context, and a tokenizer that gives other ids for the same text."""
    write_checkpoint(folder, hidden_size=128, max_position_embeddings=512, seed=2)
    edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
