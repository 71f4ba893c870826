"""Every setting as it is in effect, with where its value came from and why."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import msgspec

from ebbtide.config.choices import Choice, groups_of
from ebbtide.config.declare import Setting
from ebbtide.config.engine import MODEL_GROUPS, EngineSettings
from ebbtide.config.layers import ServeSettings
from ebbtide.config.parsing.arguments import title_of
from ebbtide.config.parsing.checking import COMMAND_LINE, settings_of
from ebbtide.config.server import ADMIN_VARIABLE, KEY_VARIABLES

Source: TypeAlias = Literal["default", "preset", "file", "flag", "derived"]

# Derived values that a saved file states outright. The others follow the machine or the model.
_STEP_SIZES = ("max_num_seqs", "max_num_batched_tokens", "target_step_seconds")


@dataclass(frozen=True)
class Row:
    """Values are plain data, as JSON would give them back."""

    name: str
    group: str
    value: Any  # None if it is a secret
    source: Source
    reason: str
    written: Any  # what a config file needs to get this value; None leaves it to Ebbtide
    is_secret: bool = False


@dataclass(frozen=True)
class Effective:
    shared: Sequence[Row]  # of the process and the server
    models: Sequence[Sequence[Row]]


def effective_settings(
    settings: ServeSettings, choices: Sequence[Mapping[str, Choice]]
) -> Effective:
    """`choices` has an entry for each model."""
    first = settings.models[0]
    process = [group for _, group in groups_of(first) if not isinstance(group, MODEL_GROUPS)]
    shared = rows_of(process, first.sources, choices[0])
    shared += _server_rows(settings, choices)
    shared += rows_of([settings.cluster], first.sources, {})
    return Effective(shared, list(map(_model_rows, settings.models, choices)))


def rows_of(
    groups: Iterable[Any], sources: Mapping[str, str], choices: Mapping[str, Choice]
) -> list[Row]:
    return [
        _row(group, setting, sources.get(name), choices.get(name))
        for group in groups
        for name, setting in settings_of(type(group)).items()
    ]


def plain(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))


def _model_rows(settings: EngineSettings, choices: Mapping[str, Choice]) -> list[Row]:
    own = [group for _, group in groups_of(settings) if isinstance(group, MODEL_GROUPS)]
    rows = {row.name: row for row in rows_of(own, settings.sources, choices)}
    if settings.scheduler.enable_chunked_prefill:  # otherwise they follow the context
        for name in _STEP_SIZES:
            rows[name] = replace(rows[name], written=rows[name].value)
    if not settings.was_set("seed"):  # any seed that is set makes `generate` and `chat` repeat
        rows["seed"] = replace(rows["seed"], written=None)
    return list(rows.values())


def _server_rows(settings: ServeSettings, choices: Sequence[Mapping[str, Choice]]) -> list[Row]:
    server, chosen = settings.server, _from_environment(settings)
    by_preset = [each.get("stream_interval") for each in choices]
    intervals = {
        model.names[0]: server.stream_interval if choice is None else choice.value
        for model, choice in zip(settings.models, by_preset, strict=True)
    }
    if len(set(intervals.values())) > 1:
        chosen["stream_interval"] = Choice(intervals, "derived", "each model's preset has its own")
    elif by_preset[0] is not None:
        chosen["stream_interval"] = by_preset[0]
    rows = rows_of([server], settings.models[0].sources, chosen)
    # Writing the default here would set it for all the models.
    return [replace(row, written=None) if row.value == intervals else row for row in rows]


def _from_environment(settings: ServeSettings) -> dict[str, Choice]:
    server, chosen = settings.server, {}
    for name, variables in KEY_VARIABLES.items():
        variable = next((variable for variable in variables if variable in os.environ), None)
        if variable and not getattr(server, name):
            chosen[name] = Choice(None, "derived", f"from ${variable}")
        elif name in settings.blank_keys:  # or it would be written as [], which is no key
            chosen[name] = Choice(None, "derived", "named without a value; `serve` needs one")
    if server.offers_admin_routes and not server.enable_admin_routes:
        chosen["enable_admin_routes"] = Choice(True, "derived", f"from ${ADMIN_VARIABLE}")
    return chosen


def _row(group: Any, setting: Setting, place: str | None, choice: Choice | None) -> Row:
    name = setting.name
    value = written = plain(getattr(group, name))
    source: Source
    if choice is not None:
        value, source, reason = plain(choice.value), choice.source, choice.reason
        if source == "preset" or choice.replaces:
            written = value
    elif place is None:
        source, reason = "default", setting.why or _first_sentence(setting.help)
    elif place == COMMAND_LINE:
        source, reason = "flag", "given on the command line"
    else:
        source, reason = "file", f"given in {place}"
    is_secret = setting.secret and (bool(value) or choice is not None)
    if is_secret:
        value = written = None
    return Row(name, title_of(type(group)), value, source, reason, written, is_secret)


def _first_sentence(text: str) -> str:
    return re.split(r"\. (?=[A-Z`])", text)[0].removesuffix(".")
