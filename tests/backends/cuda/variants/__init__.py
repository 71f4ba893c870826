"""What `cross_compile` checks. It finds three kinds of function in each module here.

`compile_*` launches kernels on CPU tensors, whose contents do not matter. Every variant that it
launches is compiled, which takes from 0.1 to 2 seconds for each GPU. So give each branch on a
constant once, at the sizes that take the most registers and shared memory.

`more_*` does the same for further sizes. The tests leave those to `cross_compile --more`.

`steps_*` returns a `Rig` of `SHAPE` and `CONTEXT`. It takes its worst case and then other steps,
none of which may launch a new variant. Nothing is compiled for that.
"""

import torch

from ebbtide.backends.interface import StepShape

SHAPE = StepShape(max_tokens=40, max_slots=3, block_size=16, max_top_logprobs=5)
CONTEXT = 200
BF16, FP16, FP32, INT32 = torch.bfloat16, torch.float16, torch.float32, torch.int32


def zeros(dtype, *shape):
    return torch.zeros(shape, dtype=dtype)
