"""A server's settings from their layers: flags over a model's own keys over the shared ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ebbtide.config.cluster import ClusterSettings
from ebbtide.config.engine import (
    ALL_GROUPS,
    MODEL_GROUPS,
    EngineSettings,
    by_name,
    refuse_process_settings,
)
from ebbtide.config.parsing import checking as resolve
from ebbtide.config.parsing.checking import Checked, Given, Layer
from ebbtide.config.server import KEY_VARIABLES, ServerSettings
from ebbtide.types.errors import SettingsError

MAX_MODELS = 256
NO_MODEL = "(on demand)"  # stands for the model in settings that have none

# A model that is added later never takes these from the top level.
_NAMES = ("model", "served_model_name", "lora_modules")
# Nor these, if the server began with one model: then they were written for that one's files.
_OF_FILES = (
    *("revision", "hf_overrides", "mmproj", "generation_config", "runner", "convert"),
    *("pooler_config", "tokenizer", "tokenizer_revision", "chat_template", "tool_call_parser"),
    *("reasoning_parser", "speculative_config", "speculative_model"),
)


@dataclass(frozen=True)
class ServeSettings:
    server: ServerSettings
    models: tuple[EngineSettings, ...]  # their `cpu`, `budget` and `profile` are equal
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    # Keys that are named without a value, as a saved file has them. Only a server needs them.
    blank_keys: Mapping[str, Given] = field(default_factory=dict, compare=False)
    # The top level's settings of models, for those that are added while serving.
    inherited: Mapping[str, Given] = field(default_factory=dict, compare=False)
    # Has the process's settings where there is no model to have them.
    stand_in: EngineSettings | None = field(default=None, compare=False)

    @property
    def process(self) -> EngineSettings:
        """For the settings that all the models share."""
        return self.stand_in or self.models[0]

    def for_added_model(self, keywords: Mapping[str, Any]) -> EngineSettings:
        return self.process.for_another_model(keywords, self.inherited)


def serve_settings_from(keywords: Mapping[str, Any]) -> ServeSettings:
    """Takes the keys of a config file, `models` included, as plain values."""
    shared = resolve.from_keywords(keywords)
    if "models" not in shared:
        return merge_layers({}, shared, [{}])
    listed = shared.pop("models").value
    if "model" in shared:
        raise SettingsError("give either model or models, not both")
    if not isinstance(listed, list | tuple) or not listed:
        raise SettingsError("models must be a list of one or more names or objects")
    entries = [
        resolve.from_keywords(entry if isinstance(entry, Mapping) else {"model": entry})
        for entry in listed
    ]
    for entry in entries:
        refuse_process_settings(entry)
    return merge_layers({}, shared, entries)


def merge_layers(flags: Layer, shared: Layer, entries: list[Layer]) -> ServeSettings:
    """Without `entries` it has no model."""
    if len(entries) > MAX_MODELS:
        raise SettingsError(f"{len(entries):,} models are given; the limit is {MAX_MODELS}")
    # What the models share is checked once, so that each notice is given once.
    given = shared | flags
    common = resolve.check(given, ALL_GROUPS)
    models = []
    for entry in entries:
        own = {name: item for name, item in entry.items() if name not in flags}
        settings = EngineSettings.from_checked(_override(common, own))
        for_all = common.values.keys() - own.keys() if len(entries) > 1 else ()
        models.append(replace(settings, shared=frozenset(for_all)))
    by_name(models)  # refuses a name that is used twice
    server = common.build(ServerSettings)
    server.notice_unused()
    without_value = given.keys() - common.values.keys()
    blank = {name: given[name] for name in KEY_VARIABLES if name in without_value}
    stand_in = None
    if not models:
        unnamed = {"model": Given(NO_MODEL, resolve.KEYWORD)}
        stand_in = EngineSettings.from_checked(_override(common, unnamed))
    is_for_one = len(entries) == 1 and entries[0].keys() <= {"model"}
    passed_on = resolve.settings_of(*MODEL_GROUPS).keys() - {
        *_NAMES,
        *(_OF_FILES if is_for_one else ()),
    }
    inherited = {name: given[name] for name in given.keys() & passed_on}
    cluster = common.build(ClusterSettings)
    return ServeSettings(server, tuple(models), cluster, blank, inherited, stand_in)


def _override(common: Checked, given: Layer) -> Checked:
    own = resolve.check(given, ALL_GROUPS)
    kept = common.values.keys() - given.keys()
    values = {name: common.values[name] for name in kept} | own.values
    return Checked(values, {name: (common.sources | own.sources)[name] for name in values})
