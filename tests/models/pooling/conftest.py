import pytest

from ebbtide.backends.cpu.isa import choose_kernels


@pytest.fixture(autouse=True)
def in_float16(monkeypatch):
    """Where the CPU multiplies bf16, that is the default, and its error would hide a fault."""
    monkeypatch.setenv("EBBTIDE_ISA", choose_kernels(has_float16=True).name)
