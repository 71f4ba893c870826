"""Settings of LoRA adapters."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ebbtide.config.declare import setting
from ebbtide.config.parsing.checking import notice
from ebbtide.config.parsing.values import as_items, parse_json_object, parse_text
from ebbtide.types.errors import SettingsError

MAX_LORA_RANK = 512
MAX_ADAPTERS = 10_000  # that have a name, for one model
MAX_NAME_CHARACTERS = 256
PLANNED_RANK = 16  # without `max_lora_rank`

_FORM = 'must be NAME=PATH, or a JSON object such as {"name": "sql", "path": "adapters/sql"}'
_IDLE_KEY = "is_3d_lora_weight"  # the layout of experts' weights is recognised


class LoraModule(NamedTuple):
    """An entry of `lora_modules`."""

    name: str
    path: str
    base_model_name: str | None = None

    @property
    def text(self) -> str:
        if self.base_model_name is None and "=" not in self.name and self.name[0] not in "{[":
            return f"{self.name}={self.path}"
        return json.dumps(self._asdict())


def check_adapter_name(name: object) -> None:
    """Raises ValueError as a setting's parser does. The name reaches metrics and terminals."""
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_CHARACTERS):
        raise ValueError(f"must have a name of 1 to {MAX_NAME_CHARACTERS} printable characters")


def _read_module(given: Any) -> LoraModule:
    if isinstance(given, str) and not given.startswith("{"):
        name, _, path = parse_text(given).partition("=")
        given = {"name": name, "path": path}
    if not isinstance(given, str | Mapping):
        raise ValueError(_FORM)
    fields = parse_json_object(given)
    fields.pop(_IDLE_KEY, None)
    is_text = all(isinstance(value, str | None) for value in fields.values())
    if not (is_text and fields.get("path") and fields.keys() <= set(LoraModule._fields)):
        raise ValueError(_FORM)
    check_adapter_name(fields.get("name"))
    return LoraModule(**fields)


def _parse_modules(given: Any) -> tuple[str, ...]:
    modules = [_read_module(item) for item in as_items(given)]
    if len(modules) > MAX_ADAPTERS:
        raise ValueError(f"must be at most {MAX_ADAPTERS:,} adapters")
    if len({module.name for module in modules}) < len(modules):
        raise ValueError("must give each adapter a name of its own")
    return tuple(module.text for module in modules)


@dataclass(frozen=True)
class LoraSettings:
    enable_lora: bool = setting(
        False,
        "Let requests name a LoRA adapter.",
        why="it keeps the memory of one adapter aside",
    )
    lora_modules: tuple[str, ...] = setting(
        (),
        "Adapters that requests pick as their `model`. Each is `NAME=PATH`, with a folder or a hub "
        "id, or a JSON object with `name`, `path` and perhaps `base_model_name`.",
        parse=_parse_modules,
    )
    max_loras: int | None = setting(
        None, "The most adapters in one step. Default: as many as fit in memory.", minimum=1
    )
    max_cpu_loras: int | None = setting(
        None, "The most adapters in memory, idle ones included. Default: as many as fit.", minimum=1
    )
    max_lora_rank: int | None = setting(
        None,
        "Refuse adapters of a higher rank, and keep room for one of this rank. Default: any rank "
        f"that fits is taken, and the room is for rank {PLANNED_RANK}.",
        minimum=1,
        maximum=MAX_LORA_RANK,
    )

    def __post_init__(self) -> None:
        if self.lora_modules and not self.enable_lora:
            raise SettingsError("--lora-modules needs --enable-lora. Give both, or neither.")
        if self.max_loras and self.max_cpu_loras and self.max_cpu_loras < self.max_loras:
            raise SettingsError(
                f"max_cpu_loras is {self.max_cpu_loras}, but a step may have {self.max_loras} "
                "adapters. Raise it to max_loras, or leave it out."
            )

    @property
    def modules(self) -> list[LoraModule]:
        return list(map(_read_module, self.lora_modules))

    @property
    def most_in_step(self) -> int | None:
        return self.max_loras or self.max_cpu_loras

    def notice_unused(self) -> None:
        for name in ("max_loras", "max_cpu_loras", "max_lora_rank"):
            if getattr(self, name) and not self.enable_lora:
                notice(name, "enable_lora is off")
