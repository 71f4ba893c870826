"""Compiles the kernels of `variants/` for GPUs that are not there, and prints what each takes.

    python -m tests.backends.cuda.cross_compile [MODULE[.FUNCTION]...] [--gpus 80 90] [--more]

It runs in a process of its own, because a process has either Triton's compiler or its interpreter.
The kernels' own launchers run on CPU tensors, with a driver that launches nothing, so each kernel
is compiled with the very arguments that a GPU would get. Triton's cache is kept in `build/`, so a
second run compiles only what has changed.
"""

import os
from pathlib import Path

os.environ |= {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
# These two change no instruction.
os.environ |= {"TRITON_DISABLE_LINE_INFO": "1", "TRITON_STORE_BINARY_ONLY": "1"}
os.environ["TRITON_CACHE_DIR"] = str(Path(__file__).parents[3] / "build" / "triton")

import argparse
import importlib
import json
import pkgutil
import re
import subprocess
import time
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from ebbtide.backends.cpu.standalone import Chunk
from ebbtide.backends.cuda.kernels.patches import _fill_pending
from ebbtide.types.step import PENDING_TOKEN, SamplerSpec
from tests.backends.cuda import variants


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 1 << 30},
            load_binary=lambda *args: (object(), 0, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_device(self):
        return self.capability  # Triton keeps its kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launcher_cls(self, source, metadata):
        return lambda *args: None


def find_cases(prefix, wanted):
    """By `module.function`."""
    cases = {}
    for _, module, _ in pkgutil.iter_modules(variants.__path__):
        if wanted and not any(each.partition(".")[0] == module for each in wanted):
            continue
        members = vars(importlib.import_module(f"{variants.__name__}.{module}"))
        for name in filter(lambda name: name.startswith(prefix), members):
            if not wanted or module in wanted or f"{module}.{name}" in wanted:
                cases[f"{module}.{name}"] = members[name]
    return cases


def compile_case(name, launch, capability):
    kernels, last = [], time.monotonic()

    def note(*, metadata, metadata_group, **others):
        nonlocal last
        cubin = next(path for file, path in metadata_group.items() if file.endswith(".cubin"))
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = dict(re.findall(r"([A-Z]+):(\d+)", subprocess.check_output(command, text=True)))
        kernels.append(
            {
                "case": name,
                "gpu": capability,
                "name": metadata["name"],
                "warps": metadata["num_warps"],
                "registers": int(usage["REG"]),
                "shared_bytes": metadata["shared"],
                "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),  # by each thread
                "seconds": round(time.monotonic() - last, 1),
            }
        )
        last = time.monotonic()

    triton.runtime.driver.set_active(AbsentGpu(capability))
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = note
        launch()
    return kernels


def late_variants(name, make_rig):
    """Those that a step launches, and the worst case did not."""
    launched = set()

    def note_and_skip(*, key, fn, **others):
        launched.add(f"{name}: {fn.name} {key}")
        return True

    triton.runtime.driver.set_active(AbsentGpu(89))  # for which nothing has been compiled
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = note_and_skip
        rig = make_rig()
        rig.runner.run_worst_case()
        in_time = set(launched)
        take_other_steps(rig)
    assert in_time
    return sorted(launched - in_time)


def take_other_steps(rig):
    """Steps of other sizes and settings than the worst case's."""
    rig.tables.tokens[2, 33] = PENDING_TOKEN
    for chunks, sampler, num_top in [
        ([Chunk(0, 0, 1)], SamplerSpec(0), -1),
        ([Chunk(0, 0, 32, 0)], SamplerSpec(0, presence_penalty=1.0), 0),
        ([Chunk(1, 190, 3, 3), Chunk(0, 7, 19), Chunk(2, 33, 1)], SamplerSpec(0, top_k=1), 1),
        ([Chunk(1, 0, 16)], SamplerSpec(0, logit_bias=((1, 1.0),), repetition_penalty=2.0), 2),
        ([Chunk(1, 170, 20)], SamplerSpec(0), -1),
    ]:
        rig.step(rig.batch(chunks, sampler, num_top))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--gpus", type=int, nargs="+", default=[80, 90])
    parser.add_argument("--more", action="store_true")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    # Torch looks these tokens up, so they must be valid.
    _fill_pending.add_pre_run_hook(lambda tokens, *args, **keywords: tokens.clamp_(min=0))
    prefixes = ("compile_", "more_") if args.more else "compile_"
    compiled = [
        kernel
        for name, launch in find_cases(prefixes, args.cases).items()
        for capability in args.gpus
        for kernel in compile_case(name, launch, capability)
    ]
    rigs = find_cases("steps_", args.cases)
    late = [variant for name, make in rigs.items() for variant in late_variants(name, make)]
    if args.json:
        print(json.dumps({"compiled": compiled, "late": late}))
        return
    for kernel in compiled:
        print(*(f"{field}={value}" for field, value in kernel.items()))
    for variant in late:
        print("compiled late:", variant)


if __name__ == "__main__":
    main()
