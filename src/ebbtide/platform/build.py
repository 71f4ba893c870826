"""Names the arithmetic of this installation. It is derived, so nobody has a version to raise."""

import functools
import hashlib
import os
import platform
import secrets
import time
from pathlib import Path

import numpy as np

_PACKAGE = Path(__file__).parents[1]
_IMPORTED_NS = time.time_ns()
# They convert weights, or make tables such as RoPE's.
_LIBRARIES = ("numpy", "ml_dtypes", "gguf")


@functools.cache
def build_digest() -> str:
    """Of the native modules, all the Python code, and the libraries that compute for them."""
    import importlib.metadata  # slow, and only a folder of prefixes needs a digest

    from ebbtide import _blocks, _kernels

    native = [Path(module.__file__ or "") for module in (_blocks, _kernels)]
    libraries = (
        [importlib.metadata.version(name) for name in _LIBRARIES],
        np.show_config(mode="dicts").get("SIMD Extensions"),  # by which NumPy picks its code
        platform.libc_ver(),
        platform.python_version(),
    )
    files = [*native, *sorted(_PACKAGE.rglob("*.py"))]
    return hashlib.sha256(repr((code_digest(files, _IMPORTED_NS), libraries)).encode()).hexdigest()


def code_digest(files: list[Path], loaded_ns: int) -> str:
    """Random if a file has changed since the code was loaded: it then says nothing of what runs."""
    digest = hashlib.sha256()
    for path in files:
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
            if loaded_ns < os.fstat(file.fileno()).st_ctime_ns <= time.time_ns():
                return secrets.token_hex()
    return digest.hexdigest()
