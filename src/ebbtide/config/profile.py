"""Where profiles are written, under our name for it and under vLLM's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ebbtide.config.declare import setting
from ebbtide.config.parsing.checking import notice
from ebbtide.config.parsing.values import parse_json_object
from ebbtide.types.errors import SettingsError

_FOLDER_KEY = "torch_profiler_dir"


def _parse_profiler_config(given: Any) -> dict[str, Any]:
    config = parse_json_object(given)
    if not isinstance(config.get(_FOLDER_KEY), str | None):
        raise ValueError(f"must have a folder's name as its {_FOLDER_KEY}")
    unused = [key for key in config if key != _FOLDER_KEY]
    if config.get("profiler") == "torch":  # whose traces Perfetto opens too
        unused.remove("profiler")
    if unused:
        notice(f"profiler_config's {unused[0][:80]!r}", f"only its {_FOLDER_KEY} is read")
    return config


@dataclass(frozen=True)
class ProfileSettings:
    profile_result_dir: str | None = setting(
        None, "Folder for the traces of profiles. A server offers /start_profile and /stop_profile."
    )
    profiler_config: Mapping[str, Any] | None = setting(
        None,
        f"vLLM's way to give profile_result_dir, as its key {_FOLDER_KEY}.",
        parse=_parse_profiler_config,
    )

    def __post_init__(self) -> None:
        if self.profile_result_dir and self._vllm_folder not in (None, self.profile_result_dir):
            raise SettingsError(
                f"profile_result_dir ({self.profile_result_dir!r}) and profiler_config's "
                f"{_FOLDER_KEY} ({self._vllm_folder!r}) differ; give only one of them."
            )

    @property
    def folder(self) -> str | None:
        return self.profile_result_dir or self._vllm_folder

    @property
    def _vllm_folder(self) -> str | None:
        return (self.profiler_config or {}).get(_FOLDER_KEY) or None
