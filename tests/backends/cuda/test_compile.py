"""Every kernel through Triton's compiler and ptxas, for GPUs that need not be here."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ebbtide

ROOT = Path(__file__).parents[3]
KERNELS = Path(ebbtide.__file__).parent / "backends" / "cuda" / "kernels"
# The most shared memory that a block can have. sm_86 and sm_89 run sm_80's tiles with less of it.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}


@pytest.fixture(scope="module")
def outcome():
    command = [sys.executable, "-m", "tests.backends.cuda.cross_compile", "--json"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_within_shared_memory_and_without_spills(outcome, capability):
    source = "".join(path.read_text() for path in KERNELS.rglob("*.py"))
    launched = set(re.findall(r"@triton\.jit.*\ndef (\w+)", source))
    launched &= set(re.findall(r"\b(\w+)\[", source))
    kernels = [each for each in outcome["compiled"] if each["gpu"] == capability]
    assert {kernel["name"] for kernel in kernels} >= launched
    assert [each for each in kernels if each["shared_bytes"] > SHARED_BYTES[capability]] == []
    assert [each for each in kernels if each["spilled_bytes"]] == []


def test_no_step_waits_for_the_compiler_after_the_worst_case(outcome):
    assert outcome["late"] == []
