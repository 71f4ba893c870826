"""Says what `scripts/test_gpu.sh` lacks, before it spends minutes on the build.

The versions are those of pyproject.toml. A test tool of another version gets only a warning, since
most of the run may still work.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
TEST_TOOLS = (
    *("pytest", "pytest-timeout", "pytest-xdist", "hypothesis"),
    *("peft", "safetensors", "scipy", "transformers"),
)


def requirements() -> tuple[list[Requirement], list[Requirement]]:
    """Those of the build and the product, and those of the tests."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    build = [each for each in project["build-system"]["requires"] if each.startswith("nanobind")]
    needed = map(Requirement, [*build, *project["project"]["dependencies"], *extras["cuda"]])
    tools = [each for each in map(Requirement, extras["test"]) if each.name in TEST_TOOLS]
    return list(needed), tools


def installed(requirement: Requirement) -> str | None:
    try:
        return importlib.metadata.version(requirement.name)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_met(requirement: Requirement) -> bool:
    version = installed(requirement)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def described(requirement: Requirement) -> str:
    return f"{requirement} ({installed(requirement) or 'none'} is installed)"


def lacking_programs() -> Iterator[str]:
    programs = ["cmake", os.environ.get("CXX", "c++").split()[0]]
    programs.append("ninja" if "Ninja" in os.environ.get("CMAKE_GENERATOR", "") else "make")
    if lacking := [name for name in programs if not shutil.which(name)]:
        hint = " With ninja, set CMAKE_GENERATOR=Ninja." if "make" in lacking else ""
        yield f"the build needs {' and '.join(lacking)}.{hint}"
    if "cmake" not in lacking:
        least = _version(r"minimum_required\(VERSION", (ROOT / "CMakeLists.txt").read_text())
        if _version("version", subprocess.check_output(["cmake", "--version"], text=True)) < least:
            yield f"the build needs CMake {least[0]}.{least[1]} or later."


def _version(before: str, text: str) -> tuple[int, int]:
    found = re.search(rf"{before} (\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def lacking_gpu() -> Iterator[str]:
    import torch

    if not torch.cuda.is_available():
        yield f"torch {torch.__version__} sees no GPU. See nvidia-smi, and that it has CUDA."


def problems() -> list[str]:
    needed, tools = requirements()
    unmet = [each for each in needed if not is_met(each)]
    for tool in tools:
        if installed(tool) is None:
            unmet.append(tool)
        elif not is_met(tool):
            print(f"warning: the tests are written for {described(tool)}.", file=sys.stderr)
    found = list(lacking_programs())
    if unmet:
        listed = "".join(f"\n  {described(each)}" for each in unmet)
        found.append(
            f"bring wheels for these and what they import, and pass WHEELS=FOLDER:{listed}"
        )
    return found or list(lacking_gpu())


if __name__ == "__main__":
    if found := problems():
        sys.exit("\n".join(f"error: {problem}" for problem in found))
