"""The setting that chooses the backend."""

import re
from dataclasses import dataclass
from typing import Any

from ebbtide.config.declare import setting


def _parse_device(value: Any) -> str:
    word = str(value).strip().lower()  # it may be a torch.device
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", word):
        raise ValueError("must be auto, cpu, cuda or cuda:N")
    return word


@dataclass(frozen=True)
class DeviceSettings:
    device: str = setting(
        "auto",
        "Where the models run: `cpu`, `cuda` or `cuda:N`. `auto` is the first NVIDIA GPU if it "
        "can run the models and passes a self-check, and otherwise the CPU.",
        parse=_parse_device,
    )

    @property
    def kind(self) -> str:
        """Without its ordinal."""
        return self.device.partition(":")[0]
