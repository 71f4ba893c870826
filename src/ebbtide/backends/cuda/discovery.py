"""Finds the GPU that `--device` names. torch is imported only once the driver has shown one."""

import importlib.util
import logging
import os
from dataclasses import dataclass

from ebbtide._blocks import CudaDriver
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)

# For tests: a library that imitates the driver in host memory. Tensors are then the CPU's, and
# the kernels run in Triton's interpreter.
STAND_IN_VARIABLE = "EBBTIDE_CUDA_STAND_IN"

_DRIVER = "libcuda.so.1"
_LEAST_CAPABILITY = (8, 0)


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
            logger.warning("Running on the CPU, although there is a GPU: %s", lack)
        return None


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
    if stand_in:
        os.environ["TRITON_INTERPRET"] = "1"
    else:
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


def _check_torch() -> None:
    try:
        import torch
    except (ImportError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise SettingsError(f"torch cannot be imported ({cause}). Install it again.") from None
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
