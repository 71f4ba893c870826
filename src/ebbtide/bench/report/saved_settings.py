"""Reads the settings that a benchmark's result, or a config file, has recorded."""

import re
from pathlib import Path
from typing import Any

from ebbtide.bench.data.files import MAX_FILE_BYTES, DataFileError
from ebbtide.bench.report.results import OWN_SETTINGS_KEY, read_results
from ebbtide.config.display.diff import Saved, read_saved_config
from ebbtide.io.user_text import read_user_text
from ebbtide.types.errors import SettingsError


def read_saved_settings(path: str) -> Saved:
    """Of a file with several results, the last."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe could be read only once
        raise SettingsError(f"{path} is not a regular file. Save the settings to one first.")
    if not re.search(r'"format_version"\s*:', read_user_text(path, MAX_FILE_BYTES, "file")):
        return read_saved_config(path)
    try:
        result = read_results(Path(path))[-1].fields
    except DataFileError as error:  # its exit status would say that the settings differ
        raise SettingsError(str(error)) from None
    if settings := _object(result, "settings"):
        own = result.get(OWN_SETTINGS_KEY)
        own = own if isinstance(own, list) else []
        return Saved({}, [{name: value for name, value in settings.items() if name not in own}])
    info = _object(_object(result, "server"), "info")
    models = _object(info, "models")
    if not (models and all(isinstance(each, dict) for each in models.values())):
        raise SettingsError(
            f"{path} records no settings. Those of `bench throughput`, `latency`, `quality` and "
            "`tune` do, and those of `bench serve` if the server was Ebbtide's."
        )
    return Saved(_object(info, "server"), list(models.values()))


def _object(parent: dict[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}
