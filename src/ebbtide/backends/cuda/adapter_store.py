"""Gives LoRA adapters their memory on a GPU, within the cap on torch's allocator."""

import torch

from ebbtide.backends.cuda.device import OpenGpu
from ebbtide.backends.cuda.linear.adapters import Adapters
from ebbtide.backends.interface import AdapterSize
from ebbtide.lora.deltas import Fitted
from ebbtide.request import AdapterRef
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.sizes import MIB, round_up


class CudaAdapterStore:
    """An `AdapterStore`. Each adapter is one tensor, so unloading gives all back.

    On a GPU no step is submitted during a load.
    """

    scratch_bytes = 0  # steps take theirs with or without adapters, and the runner counts it

    def __init__(self, adapters: Adapters, device: OpenGpu | None) -> None:
        """Without a device it can only size them."""
        self._adapters = adapters
        self._device = device
        self._loaded: dict[int, torch.Tensor] = {}

    def size_at_rank(self, rank: int) -> AdapterSize:
        return AdapterSize(_taken_for(self._adapters.bytes_at_rank(rank)), loading=0)

    def size_of(self, fitted: Fitted) -> AdapterSize:
        return AdapterSize(_taken_for(self._adapters.bytes_of(fitted)), loading=0)

    def load(self, number: int, ref: AdapterRef, fitted: Fitted) -> None:
        assert self._device is not None
        allocator, size = self._device.allocator, self.size_of(fitted).resident
        with allocator.current():
            allocator.give_back()  # or it would be cut from the steps' scratch, and pin all of that
            self._device.allow(size)
            try:
                self._loaded[number] = self._adapters.pack(fitted, allocator.device)
            except torch.OutOfMemoryError:
                raise ModelLoadError(
                    f"cannot load the adapter {ref.name!r}: the GPU is out of memory. See "
                    "nvidia-smi for what other programs hold."
                ) from None
            finally:
                if number not in self._loaded:
                    self._device.allow(-size)

    def attach(self, number: int) -> None:
        self._adapters.addresses[number] = self._loaded[number].data_ptr()

    def unload(self, number: int) -> None:
        if number not in self._loaded:
            return
        assert self._device is not None
        self._adapters.addresses.pop(number, None)
        with self._device.allocator.current():
            size = _taken_for(self._loaded.pop(number).numel())
            self._device.allocator.give_back()
            self._device.allow(-size)


def _taken_for(num_bytes: int) -> int:
    """What torch's allocator takes from the driver for a tensor of that size."""
    return 20 * MIB if MIB < num_bytes < 10 * MIB else round_up(num_bytes, 2 * MIB)
