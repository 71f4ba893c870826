"""A served model's LoRA adapters on this side of the engine: by name, and by `LoRARequest`."""

import os
import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from ebbtide.config.engine import EngineSettings
from ebbtide.config.lora import MAX_ADAPTERS
from ebbtide.lora.request import LoRARequest
from ebbtide.request import AdapterRef
from ebbtide.types.checks import refusal
from ebbtide.types.errors import InvalidRequestError
from ebbtide.weights.content import Stamps, current_stamps
from ebbtide.weights.layout import local_path


class ReadAdapter(NamedTuple):
    """It has passed the checks that need no model. The engine makes the others."""

    ref: AdapterRef
    stamps: Stamps


class ServedAdapters:
    """Any thread may use it."""

    def __init__(self, settings: EngineSettings, named: Iterable[AdapterRef]) -> None:
        self._settings = settings
        # What requests may give as their `model`. Replaced rather than changed.
        self.named: Mapping[str, AdapterRef] = {ref.name: ref for ref in named}
        self._parents = {each.name: each.base_model_name for each in settings.lora.modules}
        self._by_path: dict[str, ReadAdapter] = {}  # of `LoRARequest`s, the oldest first
        self._changing = threading.Lock()

    def parent_of(self, name: str) -> str:
        parent, names = self._parents.get(name), self._settings.names
        return parent if parent is not None and parent in names else names[0]

    def read(self, name: str, path: str) -> ReadAdapter:
        """It may download, so keep it off an event loop. Raises ModelLoadError."""
        from ebbtide.lora.locate import refer_to  # most servers never need it

        ref, adapter = refer_to(name, path, self._settings.model)
        return ReadAdapter(ref, adapter.stamps)

    def add_name(self, ref: AdapterRef) -> None:
        self.named = {**self.named, ref.name: ref}

    def remove_name(self, name: str) -> None:
        self.named = {other: ref for other, ref in self.named.items() if other != name}
        self._parents.pop(name, None)

    def known(self, request: LoRARequest) -> AdapterRef | None:
        """None if it must be `read`: it is new, or its files have changed but not gone."""
        if not isinstance(request, LoRARequest):
            raise refusal("lora_request", "a LoRARequest", request)
        if not self._settings.lora.enable_lora:
            raise InvalidRequestError("lora_request needs enable_lora=True.", "lora_request")
        if (earlier := self._by_path.get(request.lora_path)) is None:
            return None
        folder = local_path(request.lora_path)
        if str(folder) != earlier.ref.folder and os.path.isdir(folder):
            return None  # the working directory has moved
        stamps = current_stamps(earlier.stamps)
        if any(stamps.values()) and stamps != earlier.stamps:
            return None
        return msgspec.structs.replace(earlier.ref, name=request.lora_name)

    def remember(self, checked: ReadAdapter) -> AdapterRef:
        with self._changing:
            self._by_path[checked.ref.path] = checked
            if len(self._by_path) > MAX_ADAPTERS:
                del self._by_path[next(iter(self._by_path))]
        return checked.ref
