"""A stand-in for CUDA graphs on CPU tensors, with the rules that make real ones go wrong.

A capture keeps each launch with the very tensors and numbers that it had, and a replay repeats
those and runs none of the Python around them. Reading a value on the host, or making a tensor from
the host's data, fails the capture. Memory that the work allocates is NaN before and after a replay.
"""

from functools import partial
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import InterpretedFunction

_FORBIDDEN = {
    *("item", "tolist", "numpy", "cpu", "nonzero", "tensor", "as_tensor"),
    *("__bool__", "__int__", "__float__", "__index__"),
}
_ALLOCATING = {"empty", "empty_like", "new_empty"}


class StrictCapturer:
    def capture(self, work):
        tape = _Tape()
        launch = InterpretedFunction.run

        def record_launch(*args, **keywords):
            tape.launches.append(partial(launch, *args, **keywords))

        with mock.patch.object(InterpretedFunction, "run", record_launch), tape:
            work()
        return tape.replay


class _Tape(TorchFunctionMode):
    """Torch's ops also run as they are recorded, since only that gives their results' shapes."""

    def __init__(self):
        super().__init__()
        self.launches = []
        self._allocated = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name in _FORBIDDEN:
            raise RuntimeError(f"{name} is not permitted while a graph is captured")
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        call = partial(function, *args, **kwargs)
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        if (name.endswith("_") and not name.endswith("__")) or kwargs.get("out") is not None:
            self.launches.append(call)
        elif all(each.untyped_storage() is not result.untyped_storage() for each in given):
            self._allocated.append(result)
            if name not in _ALLOCATING:
                self.launches.append(lambda: result.copy_(call()))
        return result

    def replay(self):
        self._poison()
        for launch in self.launches:
            launch()
        self._poison()

    def _poison(self):
        for tensor in self._allocated:
            tensor.fill_(torch.nan if tensor.is_floating_point() else -(1 << 30))
