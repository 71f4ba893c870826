"""What a fuzz target is, and the list of them."""

import importlib
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from ebbtide.types.errors import EbbtideError

# By module in `targets/`. Each name is a context manager there that takes an empty folder.
_MODULES = {
    "checkpoints": (
        *("gguf_file", "gguf_metadata", "safetensors", "model_config"),
        *("sentence_files", "tokenizer_files", "tokenizer_model"),
    ),
    "quantized": ("quantization_config", "quantized_weights"),
    "adapters": ("adapter_config", "adapter_weights"),
    "settings": ("config_file", "flags", "sizes"),
    "text": ("model_reply", "response_template", "json_schema", "grammar"),
    "server": ("request_body",),
    "prefix_cache": ("prefix_cache_segment", "prefix_cache_digests"),
    "images": ("image_file", "image_chat"),
    "towers": ("vision_config", "mmproj"),
    "batch": ("batch_input",),
    "benchmarks": ("json_data", "csv_trace", "event_stream"),
}
TARGETS = {name: module for module, names in _MODULES.items() for name in names}


@dataclass(frozen=True)
class Target:
    parse: Callable[[bytes], object]
    seeds: Sequence[bytes]  # inputs that it takes
    sources: Sequence[str]  # patterns under src/ebbtide, whose names and strings mutations insert

    def accepts(self, data: bytes) -> bool:
        """False for a refusal that a user can read. Any exception is a crash."""
        try:
            self.parse(data)
        except EbbtideError as refusal:
            if not str(refusal).strip():
                raise
            return False
        return True


class NotAnInputError(EbbtideError):
    """The bytes describe nothing that the target could hand to its parser."""


def open_target(name: str, folder: Path) -> AbstractContextManager[Target]:
    return getattr(importlib.import_module(f"fuzz.targets.{TARGETS[name]}"), name)(folder)


def as_seeds(*values: object) -> list[bytes]:
    return [json.dumps(value).encode() for value in values]


def as_object(data: bytes) -> dict:
    """For a target whose input describes its parser's, in JSON."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise NotAnInputError("not a JSON object")
    return value
