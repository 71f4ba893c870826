"""Puts the settings on a command's parser, and reads back its flags and its config file."""

import argparse
import functools
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from ebbtide.config.declare import Setting
from ebbtide.config.engine import ALL_GROUPS, ENGINE_GROUPS, EngineSettings, refuse_process_settings
from ebbtide.config.layers import ServeSettings, merge_layers
from ebbtide.config.parsing.checking import (
    COMMAND_LINE,
    Given,
    Layer,
    flag_of,
    refuse_unknown,
    settings_of,
)
from ebbtide.config.parsing.values import alternatives, parse_bytes, parse_seconds
from ebbtide.config.parsing.vllm_flags import VLLM_FLAGS
from ebbtide.types.errors import SettingsError

# Keeps the settings in a namespace apart from the command's own arguments.
_PREFIX = "setting:"
# Those of `LLM()`. The last is there as in vLLM's, though only 1 will do.
KEYWORDS = (*settings_of(*ENGINE_GROUPS), "data_parallel_size")


def add_engine_arguments(parser: argparse.ArgumentParser, default_model: str | None = None) -> None:
    """For a command that runs one model in its own process."""
    default = f" (default: {default_model})" if default_model else ""
    parser.add_argument(
        "models", nargs="?", metavar="MODEL", help=f"a hub id, a folder or a GGUF file{default}"
    )
    parser.set_defaults(default_model=default_model)
    _add_settings(parser, shown=ENGINE_GROUPS)


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command that takes a server's settings, and any number of models."""
    parser.add_argument("models", nargs="*", metavar="MODEL", help="hub ids, folders or GGUF files")
    parser.set_defaults(default_model=None)
    _add_settings(parser, shown=ALL_GROUPS)


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    """For a command that takes a server's settings, and no model."""
    parser.set_defaults(models=(), default_model=None)
    _add_settings(parser, shown=ENGINE_GROUPS)


def add_keyword_flags(parser: argparse._ActionsContainer) -> None:
    """For another program's parser: the keywords of `LLM()`, each under its own name."""
    for name in KEYWORDS:
        add_keyword_flag(parser, name)
    for name, flag in VLLM_FLAGS.items():
        _add_flag(parser, flag, dest=name, is_shown=False)


def add_keyword_flag(parser: argparse._ActionsContainer, name: str) -> None:
    """One keyword of `LLM()`, under its own name. Its default reads as None."""
    setting = settings_of(*ALL_GROUPS)[name]
    check = {} if "action" in _form(setting) else {"type": functools.partial(_read_flag, setting)}
    _add_flag(parser, setting, dest=name, is_shown=True, default=None, **check)


def read_keyword_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `LLM()` that have a value in a namespace."""
    values = {name: getattr(args, name, None) for name in (*KEYWORDS, *VLLM_FLAGS)}
    return {name: value for name, value in values.items() if value is not None}


def _read_flag(setting: Setting, text: str) -> Any:
    try:
        return Given(text, COMMAND_LINE).read(setting)
    except SettingsError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that the command line has as flags, unchecked."""
    flags = {key: value for key, value in vars(args).items() if key.startswith(_PREFIX)}
    return {key.removeprefix(_PREFIX): value for key, value in flags.items()}


def set_flag(args: argparse.Namespace, name: str, text: str) -> None:
    setattr(args, _PREFIX + name, text)


def read_engine_settings(args: argparse.Namespace) -> EngineSettings:
    flags, shared, entries = _read_layers(args, runs_one=True)
    return EngineSettings.from_given(shared | entries[0] | flags)


def read_serve_settings(
    args: argparse.Namespace, runs_one: bool = False, needs_model: bool = True
) -> ServeSettings:
    flags, shared, entries = _read_layers(args, runs_one, needs_model)
    is_unnamed = entries == [{}] and not ("model" in shared and shared["model"].value)
    return merge_layers(flags, shared, [] if is_unnamed and not needs_model else entries)


def read_server_of_any_models(args: argparse.Namespace) -> ServeSettings:
    """One that offers models on demand need name none."""
    settings = read_serve_settings(args, needs_model=False)
    if not (settings.models or settings.server.offers_models_on_demand):
        _check_no_list_took_the_model(given_flags(args))
        raise SettingsError(
            "no model given. Name a folder or a hub id, such as HuggingFaceTB/SmolLM2-360M-Instruct"
            ", or offer those on disk with --models-dir FOLDER or --cached-models"
        )
    return settings


def _read_layers(
    args: argparse.Namespace, runs_one: bool, needs_model: bool = True
) -> tuple[Layer, Layer, list[Layer]]:
    """Returns the flags, the file's top level, and what was given for each model alone."""
    flags = {name: Given(value, COMMAND_LINE) for name, value in given_flags(args).items()}
    shared, entries = ({}, []) if args.config is None else _read_file(args.config)

    names = [args.models] if isinstance(args.models, str) else list(args.models or ())
    if "model" in flags:
        name = flags.pop("model").value
        if names and names != [name]:
            raise SettingsError(f"the model is given twice: {names[0]!r} and --model {name!r}")
        names = [name]
    if not (names or entries or "model" in shared):
        if args.default_model:
            names = [args.default_model]
        elif needs_model:
            _check_no_list_took_the_model(given_flags(args))
    if names:
        entries = [entry for name in names for entry in _entries_named(name, entries)]
    if runs_one and len(entries) > 1:
        raise SettingsError(
            f"{args.config} lists {len(entries)} models and this command runs one. "
            "Name it on the command line."
        )
    return flags, shared, entries or [{}]


def _read_file(path: str) -> tuple[Layer, list[Layer]]:
    from ebbtide.config.parsing.file import RECORD_KEY, read_config_file  # YAML takes 20 ms

    shared, entries = read_config_file(path)
    for layer in (shared, *entries):  # also those of models that this run leaves out
        layer.pop(RECORD_KEY, None)
        refuse_unknown(layer, [*settings_of(*ALL_GROUPS), "models", "version"])
    for entry in entries:
        refuse_process_settings(entry)
    return shared, entries


def _check_no_list_took_the_model(flags: Mapping[str, Any]) -> None:
    for name, value in flags.items():
        if isinstance(value, list) and len(value) > 1:
            raise SettingsError(
                f"no model given: {flag_of(name)} takes a list, so name the model before it"
            )


def _entries_named(name: str, entries: list[Layer]) -> list[Layer]:
    """A model on the command line takes the settings that the file has for it, if there are any."""
    matching = [entry for entry in entries if entry["model"].value == name]
    return matching or [{"model": Given(name, COMMAND_LINE)}]


def _add_settings(parser: argparse.ArgumentParser, shown: tuple[type[Any], ...]) -> None:
    parser.add_argument(
        "--config", metavar="FILE.yaml", help="settings from a file; flags override them"
    )
    for group in ALL_GROUPS:
        section = parser.add_argument_group(title_of(group).lower())
        for name, setting in settings_of(group).items():
            _add_flag(section, setting, dest=_PREFIX + name, is_shown=group in shown)
    for name, flag in VLLM_FLAGS.items():
        _add_flag(parser, flag, dest=_PREFIX + name, is_shown=False)


def _add_flag(
    parser: argparse._ActionsContainer, setting: Setting, is_shown: bool, **options: Any
) -> None:
    options = {"default": argparse.SUPPRESS, **_form(setting), **options}
    taken = parser._option_string_actions  # a command's own flags come first
    if flag_of(setting.name) not in taken:
        parser.add_argument(
            flag_of(setting.name),
            *(alias for alias in setting.aliases if alias not in taken),
            help=_help(setting) if is_shown else argparse.SUPPRESS,
            **options,
        )


def title_of(group: type[Any]) -> str:
    """ "Cache" for `CacheSettings`."""
    return group.__name__.removesuffix("Settings").replace("Cpu", "CPU").replace("Lora", "LoRA")


def placeholder(setting: Setting) -> str:
    """What stands for a setting's value in the help."""
    if setting.parse is parse_bytes:
        return "BYTES"
    if setting.parse is parse_seconds:
        return "TIME"
    kind, *others = alternatives(setting.annotation)
    if get_origin(kind) is Literal and not others:
        return "{" + ",".join(map(str, get_args(kind))) + "}"
    if get_origin(kind) is Mapping:
        return "JSON"
    return "VALUE" if others else {int: "N", float: "X"}.get(kind, "TEXT")


def _form(setting: Setting) -> dict[str, Any]:
    kinds = alternatives(setting.annotation)
    if kinds == (bool,):
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kinds[0]) in (tuple, list):
        return {"action": "extend", "nargs": "+", "metavar": placeholder(setting)}
    return {"metavar": placeholder(setting)}


def shown_default(setting: Setting) -> str:
    """A setting's default as a user would type it; empty where its help says what happens."""
    default = setting.default
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, tuple):
        return " ".join(map(str, default))
    if setting.parse is parse_bytes and default and default % 2**20 == 0:
        return f"{default >> 20}MiB"
    return "" if default is None else str(default).removesuffix(".0")


def _help(setting: Setting) -> str:
    default = shown_default(setting)
    text = setting.help + (f" Default: {default}." if default else "")
    return text.replace("%", "%%")
