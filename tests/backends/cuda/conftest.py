"""These tests run on a GPU under `make test-gpu`, and otherwise in Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.cuda.served import serve  # noqa: F401 (a fixture)
from tests.backends.cuda.stand_in import ON_GPU, gpu, stand_in  # noqa: F401 (fixtures)


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Spares the interpreter what takes most of its time and changes no result.

    It patches Triton's language again at each call between kernel functions, where once for each
    launch and module is enough, and it computes overflow checks that only its debug mode reads.
    """
    if ON_GPU:
        return
    from triton.runtime import interpreter

    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    def launch_afresh(*args, **keywords):
        patched.clear()
        with np.errstate(all="ignore"):  # as on a GPU, an overflow or a NaN in padding is no event
            return launch(*args, **keywords)

    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture
def little_padding(monkeypatch):
    """A graph has room for a thousand programs of attention, and the interpreter runs each."""
    if not ON_GPU:
        monkeypatch.setattr("ebbtide.backends.cuda.step.tiles._PROGRAMS", 2)
        monkeypatch.setattr("ebbtide.backends.cuda.step.latent_tiles._PROGRAMS", 2)
