"""`LoRARequest`, under vLLM's module name."""

import os
from dataclasses import dataclass

from ebbtide.config.lora import check_adapter_name
from ebbtide.types.checks import checked_integer, refusal
from ebbtide.types.errors import InvalidRequestError

__all__ = ["LoRARequest"]


@dataclass(unsafe_hash=True)
class LoRARequest:
    """Names the adapter for a prompt. `lora_path` is a folder or a hub id.

    An adapter is known by its content. So ids need not be unique, and files that have changed are
    read again, with or without `load_inplace`. The layout of experts' weights is recognised.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False
    is_3d_lora_weight: bool = False

    def __post_init__(self) -> None:
        try:
            check_adapter_name(self.lora_name)
        except ValueError as problem:
            raise InvalidRequestError(f"lora_name {problem}.", "lora_name") from None
        checked_integer("lora_int_id", self.lora_int_id, 1)
        if isinstance(self.lora_path, os.PathLike):
            self.lora_path = os.fspath(self.lora_path)
        if not isinstance(self.lora_path, str) or not self.lora_path:
            raise refusal("lora_path", "a folder or a hub id", self.lora_path)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
