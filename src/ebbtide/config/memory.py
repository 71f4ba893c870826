"""Settings of the KV cache, for each model, and of the memory budget, for the whole process."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ebbtide.config.declare import setting
from ebbtide.config.parsing.values import parse_bytes, parse_seconds
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import GIB

if TYPE_CHECKING:
    from ebbtide.platform.system import HostMemory

# Far more than any machine has, and small enough for the ledger's 64-bit counters.
MAX_BYTES = 1 << 50
_LEAST_BARE_BYTES = 1 << 20  # whoever writes less has left out the unit
_DEFAULT_SHARE = 0.92  # of the host, and of what it has available


def limit_in_bytes(limit: int | float | None, host: "HostMemory") -> int:
    """An int is bytes, a float is a share of the host, and None follows what is available."""
    if limit is None:
        return int(_DEFAULT_SHARE * host.available)
    return int(limit * host.total) if isinstance(limit, float) else limit


def parse_memory_limit(given: Any) -> int | float:
    """Returns bytes as an int, or a share of the host's memory (0.5, "50%") as a float."""
    wrong = ValueError("must be a size such as 1500MiB, or a fraction above 0 and at most 1")
    if isinstance(given, bool):
        raise wrong
    text = str(given).strip()
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        number = None
    if number is not None and 0 < number <= 1:
        return number
    if number is not None and 1 < number < _LEAST_BARE_BYTES and not text.endswith("%"):
        unit = "GiB" if number < 128 else "MiB"
        raise ValueError(f"reads a number above 1 as bytes. Give it a unit: {text}{unit}")
    try:
        size = parse_bytes(given)
    except ValueError:
        raise wrong from None
    if not 1 < size <= MAX_BYTES:
        raise wrong
    return size


@dataclass(frozen=True)
class CacheSettings:
    block_size: Literal[16, 32, 64, 128] = setting(
        16,
        "Tokens in a block of the KV cache.",
        why="prefixes are shared in whole blocks, and larger ones are no faster on a CPU",
    )
    enable_prefix_caching: bool = setting(
        True,
        "Keep the KV of finished requests in free memory, for prompts that begin alike.",
        why="it uses only memory that nothing else wants",
    )
    prefix_cache_ttl: float = setting(
        600.0,
        "Time after which an unused cached prefix gives its memory back; 0 is never.",
        minimum=0,
        parse=parse_seconds,
        why="it outlasts the pauses of a conversation, and an idle server still shrinks",
    )
    prefix_cache_dir: str | None = setting(
        None,
        "Folder that keeps cached prefixes across restarts. Prompts can be recovered from it. By "
        "default they go to a file with no name, which ends with the process.",
    )
    prefix_cache_disk_space: float = setting(
        16.0,
        "GiB of disk for cached prefixes, in that folder or in each model's file; 0 is none. "
        "They take at most half of the disk's free space.",
        minimum=0,
        maximum=1 << 20,
        why="it holds 100,000 tokens of a 4B model, so a pause costs no conversation its prompt",
    )
    kv_cache_memory_bytes: int | None = setting(
        None,
        "Most memory for this model's KV cache. By default, all that the limit leaves.",
        minimum=1,
        maximum=MAX_BYTES,
        parse=parse_bytes,
    )
    num_gpu_blocks_override: int | None = setting(
        None,
        "Most blocks in this model's KV cache, in place of kv_cache_memory_bytes.",
        minimum=1,
        maximum=1 << 30,
    )
    swap_space: float = setting(
        4.0, "GiB of swap file for the KV of preempted requests.", minimum=0, maximum=1 << 20
    )
    swap_dir: str | None = setting(
        None,
        "Folder for swapped KV, unsent output and the file of cached prefixes; by default the "
        "temporary one. On tmpfs the first two count as memory, and the last goes elsewhere.",
    )
    unload_after_idle: float = setting(
        0.0,
        "Unload the weights after this long without a request; 0 is never. Unless it is given, "
        "models on demand get 10m.",
        minimum=0,
        parse=parse_seconds,
    )

    @property
    def disk_bytes(self) -> int:
        """0 if the prefix cache has no disk tier."""
        return int(self.prefix_cache_disk_space * GIB) if self.enable_prefix_caching else 0


@dataclass(frozen=True)
class BudgetSettings:
    memory_limit: int | float | None = setting(
        None,
        "Most resident memory for all of Ebbtide's processes: a size (1500MiB) or a fraction of "
        "the host's or container's memory. On a GPU, it bounds the GPU's memory. Default: 92% of "
        "what is available.",
        parse=parse_memory_limit,
    )
    gpu_memory_utilization: float | None = setting(
        None,
        "vLLM's name for memory_limit as a fraction.",
        minimum=0,
        maximum=1,
        aliases=("--device-memory-utilization",),
    )
    host_memory_limit: int | float | None = setting(
        None,
        "On a GPU, what memory_limit is on the CPU: the most of the host's memory.",
        parse=parse_memory_limit,
    )
    elastic_kv: bool = setting(
        True,
        "Allocate the KV cache as it is used. If off, all of it is allocated at start, in equal "
        "parts for each model.",
        why="memory then follows the load",
    )

    def __post_init__(self) -> None:
        if self.gpu_memory_utilization == 0:
            raise SettingsError("gpu_memory_utilization is 0; it must be above 0 and at most 1.")
        if self.memory_limit is not None and self.gpu_memory_utilization is not None:
            raise SettingsError(
                f"memory_limit ({self.memory_limit}) and gpu_memory_utilization "
                f"({self.gpu_memory_utilization}) set the same limit; give only one of them."
            )

    @property
    def limit(self) -> int | float | None:
        """Bytes as an int, a fraction as a float, or None where the user set neither."""
        if self.gpu_memory_utilization is not None:
            return float(self.gpu_memory_utilization)
        return self.memory_limit
