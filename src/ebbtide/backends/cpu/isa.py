"""Chooses the kernels: the best that this CPU can run, or those that `EBBTIDE_ISA` names."""

import os

from ebbtide._kernels import Kernels, supported_kernels
from ebbtide.types.errors import SettingsError


def choose_kernels(has_float16: bool = False) -> Kernels:
    """Those that round activations to bf16 leave float16 to the best that do not."""
    chosen = allowed_kernels()[-1]
    if not has_float16 or chosen.takes_float16:
        return chosen
    return [kernels for kernels in supported_kernels() if kernels.takes_float16][-1]


def allowed_kernels() -> list[Kernels]:
    """The best comes last."""
    supported = {kernels.name: kernels for kernels in supported_kernels()}
    wanted = os.environ.get("EBBTIDE_ISA", "").strip()
    if not wanted:
        return list(supported.values())
    name = wanted.lower().replace("avx-", "avx").replace("-", "_")
    if name not in supported:
        raise SettingsError(
            f"EBBTIDE_ISA is {wanted!r}, but this CPU runs only {', '.join(supported)}. "
            "Name one of those, or unset it to get the best."
        )
    return [supported[name]]
