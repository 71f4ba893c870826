"""Finds the GPU that `--device` names. torch is imported only once the driver has shown one."""

import importlib
import importlib.util
import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ebbtide._blocks import CudaDriver
from ebbtide.platform.children import cause_of_death
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)

# For tests: a library that imitates the driver in host memory. Tensors are then the CPU's, and
# the kernels run in Triton's interpreter.
STAND_IN_VARIABLE = "EBBTIDE_CUDA_STAND_IN"

_DRIVER = "libcuda.so.1"
_LEAST_CAPABILITY = (8, 0)
LEAST_VERSIONS = {"torch": (2, 11), "triton": (3, 6)}  # those of the `cuda` extra
_SELF_CHECK = "ebbtide.backends.cuda.self_check"
_SELF_CHECK_SECONDS = 300  # the first time, it waits for Triton to compile its kernels


@dataclass(frozen=True)
class Gpu:
    driver: CudaDriver
    ordinal: int
    name: str
    is_stand_in: bool


class NoGpuError(SettingsError):
    """The machine has no GPU at all, as against one that cannot be used."""


def find_gpu(device: str) -> Gpu | None:
    """None is the CPU. Raises SettingsError if CUDA is asked for by name and cannot be had."""
    if device == "cpu":
        return None
    try:
        return _usable_gpu(int(device.partition(":")[2] or 0))
    except SettingsError as lack:
        if device != "auto":
            raise type(lack)(f"--device {device} cannot be used: {lack}") from None
        if not isinstance(lack, NoGpuError):
            notice_cpu(str(lack))
        return None


def notice_cpu(reason: str) -> None:
    logger.warning("Running on the CPU, although there is a GPU: %s", reason)


def self_check_failure(gpu: Gpu, meanwhile: Callable[[], str | None]) -> str | None:
    """Why `gpu` should not be used, or None. `meanwhile` may find a reason sooner."""
    # -P keeps the working directory, which may hold a checkpoint's code, off the path.
    command = [sys.executable, "-P", "-m", _SELF_CHECK, str(gpu.ordinal)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as child:
        try:
            if reason := meanwhile():
                return reason
            printed = child.communicate(timeout=_SELF_CHECK_SECONDS)[0]
            if child.returncode == 0:
                return None
            last_line = printed.decode(errors="replace").strip().rpartition("\n")[2]
            cause = last_line if last_line and child.returncode == 1 else cause_of_death(child)
        except subprocess.TimeoutExpired:
            cause = f"it took over {_SELF_CHECK_SECONDS} s"
        finally:
            child.kill()
    return f"a check of the kernels failed on {gpu.name} ({cause}). --device cuda skips the check."


def require_extra() -> None:
    missing = [name for name in ("torch", "triton") if importlib.util.find_spec(name) is None]
    if missing:
        raise SettingsError(
            f"the CUDA backend needs {' and '.join(missing)}. Run pip install 'ebbtide[cuda]'."
        )


def _usable_gpu(ordinal: int) -> Gpu:
    stand_in = os.environ.get(STAND_IN_VARIABLE)
    try:
        driver = _driver_with_device(stand_in or _DRIVER, ordinal)
        name, capability, has_virtual_memory = driver.describe(ordinal)
    except RuntimeError as error:
        raise SettingsError(f"the NVIDIA driver does not work: {error}. See nvidia-smi.") from None
    if capability < _LEAST_CAPABILITY:
        raise SettingsError(
            f"{name} has compute capability {capability[0]}.{capability[1]}, and the kernels need "
            "8.0 (A100, RTX 30) or later."
        )
    if not has_virtual_memory:
        raise SettingsError(f"{name} lacks CUDA's virtual memory calls, which the KV cache needs.")
    require_extra()
    _check_compiler()
    if stand_in:
        os.environ["TRITON_INTERPRET"] = "1"
    for package in LEAST_VERSIONS:
        _check_version(package)
    if not stand_in:
        _check_torch()
    return Gpu(driver, ordinal, name, bool(stand_in))


def _driver_with_device(library: str, ordinal: int) -> CudaDriver:
    driver = CudaDriver.open(library)
    if driver is None:
        raise NoGpuError(f"no NVIDIA driver is installed ({library} cannot be loaded).")
    count = driver.count_devices()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    among = "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible!r}"
    if count == 0:
        raise NoGpuError(f"the NVIDIA driver finds no GPU{among}.")
    if ordinal >= count:
        raise SettingsError(f"the last GPU{among} is cuda:{count - 1}.")
    return driver


def _check_compiler() -> None:
    """Triton builds a Python module in C to launch kernels, and looks for its tools so."""
    named = os.environ.get("CC")
    if not any(map(shutil.which, ["gcc", "clang"] if named is None else [named])):
        lack = "neither gcc nor clang is installed" if named is None else f"CC is {named!r}"
        raise SettingsError(f"Triton needs a C compiler, and {lack}. Install gcc, or set CC.")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    if not (header := Path(sysconfig.get_path("include", scheme), "Python.h")).exists():
        raise SettingsError(
            f"Triton needs Python's headers, and {header} is missing. Install python3-dev."
        )


def _check_version(package: str) -> None:
    try:
        version = importlib.import_module(package).__version__
    except (ImportError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise SettingsError(f"{package} cannot be imported ({cause}). Install it again.") from None
    major, minor = least = LEAST_VERSIONS[package]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < least:
        raise SettingsError(
            f"{package} {version} is installed, and the CUDA backend needs {major}.{minor} or "
            "later. Run pip install 'ebbtide[cuda]'."
        )


def _check_torch() -> None:
    import torch

    if torch.version.cuda is None:
        raise SettingsError(
            f"torch {torch.__version__} is built without CUDA. Uninstall it, and run "
            "pip install 'ebbtide[cuda]'."
        )
    if not torch.cuda.is_available():
        raise SettingsError(
            f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, which the NVIDIA "
            "driver cannot run. Update the driver, or install a torch for an older CUDA."
        )
