"""Lists the files that a run reads for its model, so that no output takes the place of one."""

import os
from collections.abc import Iterator
from pathlib import Path

from ebbtide.config.engine import EngineSettings
from ebbtide.weights import layout
from ebbtide.weights.hub.cache import CachedRepository, is_hub_id

_PATTERNS = (
    *(layout.CONFIG, layout.GENERATION_CONFIG, layout.INDEX, layout.EXTRA_TEMPLATES),
    *layout.TOKENIZER_FILES,
    *layout.OLDER_TOKENIZER_FILES,
    "adapter_config.json",
    *("*.safetensors", "*.gguf", "*/*.gguf"),
)


def files_read_for(settings: EngineSettings) -> Iterator[Path]:
    model = settings.model
    speculation = settings.speculation.chosen()
    names = [model.model, settings.text.tokenizer, model.generation_config]
    names += [module.path for module in settings.lora.modules]
    for name in filter(None, [*names, speculation.model if speculation else None]):
        yield from files_of_model(name, model.download_dir)
    yield from template_files(settings)


def template_files(settings: EngineSettings) -> list[Path]:
    """Empty unless --chat-template names a file."""
    path = os.path.expanduser(settings.text.chat_template or "")
    return [Path(path)] if os.path.isfile(path) else []


def files_of_model(name: str, download_dir: str | None = None) -> Iterator[Path]:
    """Those that are on disk. `name` is a folder, a GGUF file or a hub id, with any `:quant`."""
    for place in dict.fromkeys([name, name.rpartition(":")[0] or name]):
        path = Path(os.path.expanduser(place))
        if os.path.isfile(path):
            yield path
            yield from path.parent.glob("*-of-*.gguf")  # its other parts
        elif os.path.isdir(path):
            for pattern in _PATTERNS:
                yield from path.glob(pattern)
        elif is_hub_id(place):
            yield from CachedRepository(place, "main", download_dir).root.glob("snapshots/**/*")
