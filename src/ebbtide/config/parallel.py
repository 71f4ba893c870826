"""Settings of tensor parallelism, which splits each model over several processes."""

from dataclasses import dataclass
from typing import Literal

from ebbtide.config.declare import setting
from ebbtide.types.errors import SettingsError

MAX_RANKS = 128


@dataclass(frozen=True)
class ParallelSettings:
    tensor_parallel_size: int = setting(
        1,
        "Ranks that each hold a part of every model: one for each GPU, or for each share of the "
        "CPU's cores. It must divide the attention heads. Above 1 it needs the `cluster` extra.",
        aliases=("-tp",),
        minimum=1,
        maximum=MAX_RANKS,
    )
    distributed_executor_backend: Literal["mp", "ray", "uni"] = setting(
        "mp",
        "Where the other ranks run: `mp` is processes on this machine, and `ray` is a Ray cluster. "
        "`uni` is vLLM's name for having one rank.",
    )

    @property
    def has_ranks_on_ray(self) -> bool:
        return self.tensor_parallel_size > 1 and self.distributed_executor_backend == "ray"

    def __post_init__(self) -> None:
        if self.distributed_executor_backend == "uni" and self.tensor_parallel_size > 1:
            raise SettingsError(
                f"distributed_executor_backend uni has one rank, but tensor_parallel_size is "
                f"{self.tensor_parallel_size}. Use mp or ray."
            )
