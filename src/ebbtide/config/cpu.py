"""Settings of the CPU backend, and those of vLLM's CPU variables that stand for a setting."""

import os
from dataclasses import dataclass
from typing import Any

from ebbtide.config.declare import setting
from ebbtide.platform.thread_layout import AUTO, MAX_THREADS, NO_BINDING, parse_binding
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import GIB

BINDING_VARIABLE = "VLLM_CPU_OMP_THREADS_BIND"
KV_SPACE_VARIABLE = "VLLM_CPU_KVCACHE_SPACE"
_MAX_KV_GIB = 1 << 16


def _checked_binding(given: Any) -> str:
    text = str(given).strip().lower()
    if text in ("all", "off", "false"):  # an older vLLM's word; YAML reads off as false
        return NO_BINDING
    try:
        parse_binding(text)
    except ValueError as error:
        raise ValueError(f"must be auto, nobind or lists of CPUs, and {error}") from None
    return text


@dataclass(frozen=True)
class CpuSettings:
    num_threads: int | None = setting(
        None,
        "Threads that run the models. By default, one for each physical core that the CPU affinity "
        "and quota allow, less one for a server with 16 or more.",
        minimum=1,
        maximum=MAX_THREADS,
    )
    cpu_binding: str | None = setting(
        None,
        "Where those threads run: `auto` follows the memory nodes, `nobind` leaves it to the "
        "system, and a list such as `0-15` puts one on each CPU. Default: "
        f"${BINDING_VARIABLE}, else `auto`.",
        parse=_checked_binding,
    )

    @property
    def binding(self) -> str:
        """As given, or else as this process's environment has it."""
        if self.cpu_binding is not None:
            return self.cpu_binding
        text = os.environ.get(BINDING_VARIABLE, "").strip() or AUTO
        try:
            return _checked_binding(text)
        except ValueError as error:
            raise SettingsError(f"${BINDING_VARIABLE} is {text[:80]!r}; it {error}.") from None


def kv_space_from_environment() -> int | None:
    """In bytes, for each rank."""
    text = os.environ.get(KV_SPACE_VARIABLE, "").strip() or "0"
    if not (text.isdecimal() and len(text) < 10 and int(text) <= _MAX_KV_GIB):
        raise SettingsError(
            f"${KV_SPACE_VARIABLE} is {text[:40]!r}; it must be a whole number of GiB, up to "
            f"{_MAX_KV_GIB:,}."
        )
    return int(text) * GIB or None
